"""Learning from another model's outputs."""

from dataclasses import dataclass

from torch import Tensor

from unalike.core.part import Part
from unalike.core.training import Step
from unalike.models.tasks import class_logits


def distillation(teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
    """τ² · KL(teacher ‖ student) for each row of two sets of logits. The teacher does not learn."""
    return temperature**2 * divergence(teacher.detach(), student, temperature)


def divergence(first: Tensor, second: Tensor, temperature: float = 1.0) -> Tensor:
    """KL(first ‖ second) for each row of two sets of logits, softened. Both sides learn."""
    wanted, found = ((class_logits(z) / temperature).log_softmax(1) for z in (first, second))
    return (wanted.exp() * (wanted - found)).sum(1)


def soft_cross_entropy(chances: Tensor, logits: Tensor) -> Tensor:
    """Each row's cross-entropy against probabilities, in place of a label."""
    return -(chances * class_logits(logits).log_softmax(1)[:, : chances.shape[1]]).sum(1)


@dataclass(frozen=True, kw_only=True)
class Imitate(Part):
    """In place of the labels, learn the logits in the phase's column `teacher`."""

    temperature: float = 1.0

    def objective(self, step: Step) -> Tensor:
        return distillation(step.columns["teacher"], step.output.logits, self.temperature)
