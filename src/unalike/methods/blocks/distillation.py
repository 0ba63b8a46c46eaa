"""Learning from another model's outputs."""

from dataclasses import dataclass

from torch import Tensor

from unalike.core.part import Part
from unalike.core.training import Step
from unalike.models.tasks import class_logits


def distillation(teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
    """τ² · KL(teacher ‖ student) for each row of two sets of logits. The teacher does not learn."""
    wanted = (class_logits(teacher).detach() / temperature).log_softmax(1)
    found = (class_logits(student) / temperature).log_softmax(1)
    return temperature**2 * (wanted.exp() * (wanted - found)).sum(1)


@dataclass(frozen=True, kw_only=True)
class Imitate(Part):
    """In place of the labels, learn the logits in the phase's column `teacher`."""

    temperature: float = 1.0

    def objective(self, step: Step) -> Tensor:
        return distillation(step.columns["teacher"], step.output.logits, self.temperature)
