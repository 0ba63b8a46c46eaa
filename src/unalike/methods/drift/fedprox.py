"""FedProx."""

from unalike.core.method import Method, method
from unalike.core.options import NonNegative
from unalike.methods.blocks.proximal import Proximal


@method(
    family="drift correction",
    paper="Li et al., 2020",
    basis="code: TsingZ0/PFLlib",
    suits=("label",),
    tuned=("mu",),
)
def fedprox(mu: NonNegative = 0.01) -> Method:
    """Clients add mu/2 · ‖w − w₀‖² to their loss, where w₀ is the model that they received."""
    return Method(Proximal(mu=mu))
