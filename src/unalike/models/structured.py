"""The loss and the scores of tasks with several targets for each row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from unalike.core.rows import Target
from unalike.models import scores
from unalike.models.tasks import Classification, Differentiable, Evidence, Regression, misshapen


@dataclass(frozen=True)
class MultiLabel(Differentiable):
    """A logit for each label, and the mean of their binary cross-entropies."""

    labels: int
    main_score = "f1"
    higher_is_better = True

    def check(self, logits: Tensor) -> None:
        if logits.shape[1:] != (self.labels,):
            raise misshapen(logits, f"a logit for each of its {self.labels} labels")

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return (F.softplus(logits) - logits * y.to(logits.dtype)).mean(1)

    def evidence(self, logits: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"y": y > 0, "logits": logits.float(), "loss": self.loss(logits.float(), y)}

    def main(self, evidence: Evidence) -> float:
        y, guess = evidence["y"].numpy(), evidence["logits"].numpy() > 0
        found = scores.f1((y & guess).sum(0), guess.sum(0), y.sum(0))
        return 1.0 if math.isnan(found) else found  # no label occurs, and none is predicted

    def scores(self, evidence: Evidence) -> dict[str, float]:
        y, logits = evidence["y"].numpy(), evidence["logits"].numpy()
        return {
            "f1": self.main(evidence),
            "loss": float(evidence["loss"].double().mean()),
            "auc": scores.macro_auc(logits, y),
            "accuracy": float(np.mean((logits > 0) == y)),
        }


@dataclass(frozen=True)
class _Positions(Differentiable):
    """Cross-entropy at each position, averaged within a row. A negative target is ignored."""

    classes: int

    def by_position(self, logits: Tensor) -> Tensor:
        """The logits as (rows, positions, classes)."""
        return logits

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        total, count = self._totals(logits, y)
        return total / count.clamp(min=1)

    def _totals(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        logits, y = self.by_position(logits), y.flatten(1).long()
        each = F.cross_entropy(logits.flatten(0, 1), y.flatten().clamp(min=0), reduction="none")
        return (each.reshape(y.shape) * (y >= 0)).sum(1), (y >= 0).sum(1)


@dataclass(frozen=True)
class NextToken(_Positions):
    main_score = "perplexity"
    higher_is_better = False

    def check(self, logits: Tensor) -> None:
        if logits.ndim != 3 or logits.shape[2] < self.classes:
            raise misshapen(logits, f"steps × {self.classes} logits. Try --model text")

    def evidence(self, logits: Tensor, y: Tensor) -> dict[str, Tensor]:
        total, count = self._totals(logits.float(), y)
        return {"loss": total.double(), "count": count, "hits": (logits.argmax(2) == y).sum(1)}

    def main(self, evidence: Evidence) -> float:
        return float((evidence["loss"].sum() / evidence["count"].sum()).exp())

    def scores(self, evidence: Evidence) -> dict[str, float]:
        means = {
            name: float(evidence[name].double().sum() / evidence["count"].sum())
            for name in ("loss", "hits")
        }
        return {"perplexity": self.main(evidence), "loss": means["loss"], "accuracy": means["hits"]}


@dataclass(frozen=True)
class Segmentation(_Positions):
    main_score = "iou"
    higher_is_better = True

    def by_position(self, logits: Tensor) -> Tensor:
        return logits.flatten(2).mT

    def check(self, logits: Tensor) -> None:
        if logits.ndim != 4 or logits.shape[1] != self.classes:
            raise misshapen(logits, f"{self.classes} × height × width logits. Try --model unet")

    def evidence(self, logits: Tensor, y: Tensor) -> dict[str, Tensor]:
        total, count = self._totals(logits.float(), y)
        guess, y = logits.argmax(1).flatten(1), y.flatten(1).long()

        def tally(classes: Tensor, counted: Tensor) -> Tensor:
            return y.new_zeros(len(y), self.classes).scatter_add_(1, classes, counted.long())

        return {
            "loss": total.double(),
            "count": count,
            "hits": tally(guess, guess == y),
            "predicted": tally(guess, y >= 0),
            "actual": tally(y.clamp(min=0), y >= 0),
        }

    def main(self, evidence: Evidence) -> float:
        return self.scores(evidence)["iou"]

    def scores(self, evidence: Evidence) -> dict[str, float]:
        hits, predicted, actual = (
            evidence[k].sum(0).numpy() for k in ("hits", "predicted", "actual")
        )
        union = predicted + actual - hits
        return {
            "iou": float((hits[union > 0] / union[union > 0]).mean()) if union.any() else math.nan,
            "loss": float(evidence["loss"].sum() / evidence["count"].sum()),
            "dice": scores.f1(hits, predicted, actual),
            "accuracy": float(hits.sum() / max(actual.sum(), 1)),
        }


@dataclass(frozen=True)
class Several(Differentiable):
    """Targets side by side, each with outputs of its own. A row need not have all of them."""

    targets: tuple[Target, ...]
    main_score = "loss"
    higher_is_better = False

    def check(self, logits: Tensor) -> None:
        if logits.shape[1:] != (outputs := sum(target.classes or 1 for target in self.targets),):
            raise misshapen(logits, f"{outputs}: one for each class and each number, in order")

    def pieces(
        self, logits: Tensor
    ) -> Iterator[tuple[Target, Classification | Regression, Tensor]]:
        """Each target with its own task and its share of the logits."""
        shares = logits.split([target.classes or 1 for target in self.targets], 1)
        for target, share in zip(self.targets, shares, strict=True):
            number = Regression(1, (target.mean,), (target.scale,))
            yield target, Classification(target.classes) if target.classes else number, share

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        known, losses = ~y.isnan(), []
        for (target, task, share), values in zip(self.pieces(logits), y.unbind(1), strict=True):
            values = values.nan_to_num(target.mean)
            losses.append(task.loss(share, values.long() if target.classes else values))
        return (torch.stack(losses, 1) * known).sum(1) / known.sum(1).clamp(min=1)

    def evidence(self, logits: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"loss": self.loss(logits.float(), y), "logits": logits.float(), "y": y}

    def main(self, evidence: Evidence) -> float:
        return float(evidence["loss"].double().mean())

    def scores(self, evidence: Evidence) -> dict[str, float]:
        found = {"loss": self.main(evidence)}
        columns = evidence["y"].unbind(1)
        for (target, task, share), y in zip(self.pieces(evidence["logits"]), columns, strict=True):
            share, y = share[~y.isnan()], y[~y.isnan()]
            own = (
                task.scores(task.evidence(share, y.long() if target.classes else y))
                if len(y)
                else {}
            )
            for name in ("accuracy", "auc") if target.classes else ("rmse", "r2"):
                found[f"{target.name}: {name}"] = own.get(name, math.nan)
        return found
