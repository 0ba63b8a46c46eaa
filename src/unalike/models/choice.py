"""The task for a data set, with the user's own loss and scores if there are any."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from unalike.core.errors import InputError
from unalike.core.rows import Schema
from unalike.core.setup import Task
from unalike.models import structured
from unalike.models.tasks import Classification, Differentiable, Evidence, Regression

Scorer = Callable[[Tensor, Tensor], Any]


def task_for(schema: Schema) -> Task:
    if schema.task == "regression":
        mean, scale = (
            tuple(getattr(t, name) for t in schema.targets) for name in ("mean", "scale")
        )
        return Regression(schema.outputs, mean, scale)
    if schema.task == "several":
        return structured.Several(schema.targets)
    kinds: dict[str, Callable[[int], Task]] = {
        "classification": Classification,
        "multi-label": structured.MultiLabel,
        "segmentation": structured.Segmentation,
        "next-token": structured.NextToken,
    }
    return kinds[schema.task](schema.outputs)


class Own(Differentiable):
    """A task with another loss, or further scores. Both are given (outputs, targets).

    For regression the outputs are in the targets' units and have their shape.
    """

    def __init__(self, usual: Task, loss: Scorer | None, scores: Mapping[str, Scorer]) -> None:
        self._usual, self._loss, self._scores = usual, loss, scores
        self.main_score, self.higher_is_better = usual.main_score, usual.higher_is_better

    def check(self, logits: Tensor) -> None:
        self._usual.check(logits)

    def try_on(self, logits: Tensor, y: Tensor) -> None:
        """Refuse, before any training, a loss that does not work."""
        try:
            losses = self.loss(logits.detach().requires_grad_(), y)
        except Exception as error:
            raise InputError(
                f"The loss fails on {tuple(logits.shape)} and {tuple(y.shape)}: {error}"
            ) from error
        if not losses.requires_grad:
            raise InputError("The loss must be computed from the outputs, with torch.")

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        if self._loss is None:
            return self._usual.loss(logits, y)
        found: Tensor = self._loss(*self._shown(logits, y))
        return found.expand(len(y)) if found.ndim == 0 else found.reshape(len(y), -1).mean(1)

    def evidence(self, logits: Tensor, y: Tensor) -> dict[str, Tensor]:
        outputs, targets = self._shown(logits, y)
        own = {"own loss": self.loss(logits, y) if len(y) else torch.zeros(0, device=y.device)}
        kept = {"outputs": outputs, "targets": targets} if self._scores else {}
        return self._usual.evidence(logits, y) | own | kept

    def main(self, evidence: Evidence) -> float:
        return self._usual.main(evidence)

    def scores(self, evidence: Evidence) -> dict[str, float]:
        found = self._usual.scores(evidence)
        if self._loss is not None and self.main_score != "loss":
            found["loss"] = float(evidence["own loss"].double().mean())
        for name, score in self._scores.items():
            try:
                value = float(score(evidence["outputs"], evidence["targets"]))
            except Exception as error:
                raise InputError(f"The score {name} fails: {error}") from error
            found[f"own_{name}" if name in (*found, "mean", "worst") else name] = value
        return found

    def _shown(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self._usual, Regression):
            return self._usual.values(logits).reshape(y.shape).to(logits.dtype), y.to(logits.dtype)
        return logits, y
