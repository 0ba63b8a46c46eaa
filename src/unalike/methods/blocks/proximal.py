"""The pull toward a model."""

from dataclasses import dataclass

from unalike.core.params import Params
from unalike.core.part import Part
from unalike.core.training import Step


@dataclass(frozen=True, kw_only=True)
class Proximal(Part):
    """Pull each step toward the model received: adds mu/2 · ‖w − w₀‖² to the loss."""

    mu: float

    def transform(self, grads: Params, step: Step) -> Params:
        return grads + self.mu * (step.params - step.received)
