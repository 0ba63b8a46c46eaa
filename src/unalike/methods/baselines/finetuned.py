"""FedAvg with local fine-tuning."""

from unalike.core.method import Method, method
from unalike.core.options import Positive, Whole
from unalike.methods.blocks.finetuning import FineTune


@method(
    family="baselines",
    paper="Wang et al., 2019",
    basis="recalled",
    scenario={"options": {"epochs": 1}},
)
def fedavg_ft(epochs: Whole = 5, head_only: bool = False, lr: Positive | None = None) -> Method:
    """Each client predicts with a copy of the shared model that it has tuned on its own rows.

    The copy trains for `epochs`, at the round's rate unless `lr` is given, and is then thrown away.
    So the shared model is FedAvg's, or that of any method that this is joined to.
    """
    return Method(FineTune(epochs=epochs, head_only=head_only, lr=lr))
