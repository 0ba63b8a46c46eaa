"""FedNAR."""

from collections.abc import Iterable
from dataclasses import dataclass

from unalike.core.method import Method, method
from unalike.core.options import NonNegative, Positive
from unalike.core.params import Params
from unalike.core.part import Part
from unalike.core.setup import Setup
from unalike.core.training import Step


@dataclass(frozen=True, kw_only=True)
class ClippedWithDecay(Part):
    decay: float
    clip: float | None

    def check(self, setup: Setup) -> Iterable[str]:
        if any(optimizer.weight_decay for optimizer in setup.optimizers):
            yield "the optimiser's own weight decay would escape the clip. Set weight_decay=0."

    def transform(self, grads: Params, step: Step) -> Params:
        direction = grads + self.decay * step.params
        return direction if self.clip is None else direction.clipped(self.clip)


@method(
    family="drift correction",
    paper="Li et al., 2023",
    basis="code: ljb121002/fednar",
    tuned=("decay", "clip"),
)
def fednar(decay: NonNegative = 0.01, clip: Positive | None = 10.0) -> Method:
    """Each step clips the gradient and the weight decay together.

    It descends along g + decay · w, scaled down if need be to a norm of `clip`. Write it last, as
    in `scaffold+fednar`, so that the clip covers other corrections too. The paper also lowers the
    rate in each round, which is `--schedule exponential:factor=0.998`.
    """
    return Method(ClippedWithDecay(decay=decay, clip=clip))
