"""FedSAM."""

from dataclasses import dataclass

from unalike.core.method import Method, method
from unalike.core.options import NonNegative
from unalike.core.params import Params
from unalike.core.part import Part
from unalike.core.training import Step


@dataclass(frozen=True, kw_only=True)
class SharpnessAware(Part):
    rho: float

    def gradient(self, step: Step) -> Params:
        uphill = step.grad(step.params)
        return step.grad(step.params + uphill * (self.rho / (uphill.norm() + 1e-12)))


@method(
    family="drift correction",
    paper="Qu et al., 2022; Caldarola et al., 2022",
    basis="code: makgyver/fluke",
    tuned=("rho",),
)
def fedsam(rho: NonNegative = 0.05) -> Method:
    """Each step descends along the gradient found a distance `rho` uphill, to reach flat minima.

    Both passes use the same batch, and only the first moves running statistics.
    """
    return Method(SharpnessAware(rho=rho))
