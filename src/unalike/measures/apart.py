"""Measuring real sites: what each says of its rows, and the evidence that this adds up to."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from scipy.special import ndtri

from unalike.core.message import Message
from unalike.core.rows import Schema
from unalike.data.federation import Federation
from unalike.data.tables.encoding import moments, scaling
from unalike.data.targets import Levels, mean_target
from unalike.measures import features, summaries
from unalike.measures.evidence import Evidence, Unavailable

Ask = Callable[[str, Message], Sequence[Message]]
"""Puts one of a `Census`'s questions to every site."""

_QUANTILES = 999


class Census:
    """A site's side. No answer tells how many rows there are of a kind that has under `fewest`."""

    QUESTIONS = ("targets", "counts", "histograms")

    def __init__(self, federation: Federation, fewest: int) -> None:
        encoded, self._rows = federation.described()
        self._data, self._schema, self._fewest = federation.dataset, encoded.schema, fewest
        self._owners = np.zeros(len(self._rows), np.int64)

    def targets(self) -> Message:
        """What the classes of numbers, and of rows with several labels, are made from."""
        if self._data.task == "multi-label":
            return {"totals": np.maximum((self._rows.y > 0).sum(0).numpy(), self._fewest - 1)}
        ordered = self._data.task != "classification"
        return moments(mean_target(self._rows.y)[:, None]) if ordered else {}

    def counts(self, like: torch.Tensor) -> Message:
        levels = Levels(self._data.task, self._data.classes, like)
        classes = np.bincount(levels.of(self._rows.y), minlength=len(levels.names))
        found = summaries.Moments.of(self._rows, self._schema, self._owners, 1)
        # A feature in which only a few rows stand out is given as if none did.
        usual = np.median(next(features.vectors(self._rows, self._schema)), 0)
        odd = sum((x != usual).sum(0) for x in features.vectors(self._rows, self._schema))
        rare, flat = odd < self._fewest, len(self._rows) * usual.astype(float)
        sums, squares = (
            np.where(rare, flat, found.sums),
            np.where(rare, flat * usual, found.squares),
        )
        blurred = bool(((classes > 0) & (classes < self._fewest)).any())
        moments = [found.sizes, sums, squares]
        return {"classes": self._blurred(classes), "blurred": blurred, "moments": moments}

    def histograms(self, pooled: Sequence[np.ndarray]) -> Message:
        whole = summaries.Moments(*pooled)
        found = summaries.histograms(self._rows, self._schema, self._owners, whole)
        return {"bins": self._blurred(found)}

    def _blurred(self, counts: np.ndarray) -> np.ndarray:
        """A small count as half of `fewest`. The largest makes up the total, which is known."""
        told = np.where((counts > 0) & (counts < self._fewest), self._fewest // 2, counts)
        largest = np.arange(counts.shape[-1]) == counts.argmax(-1)[..., None]
        return np.asarray(
            np.maximum(told + largest * (counts - told).sum(-1, keepdims=True), told > 0)
        )


class Summarised(Evidence):
    """The coordinator's side. Its `federation` has the sites' sizes and encoding, and no row."""

    has_rows = False

    def __init__(self, federation: Federation, ask: Ask) -> None:
        super().__init__(federation, None, None)
        self._ask, data = ask, federation.dataset
        self._like = _like(data.task, ask("targets", {}))
        self._levels = Levels(data.task, data.classes, self._like)
        answers = ask("counts", {"like": self._like})
        table = np.array([answer["classes"] for answer in answers])
        if blurred := sum(bool(answer["blurred"]) for answer in answers):
            self.notes.append(f"{blurred} of the sites have rare classes, whose counts are rough.")
        self._held = np.flatnonzero(table.any(0))
        joined = summaries.Moments.join([answer["moments"] for answer in answers])
        vars(self).update(table=table[:, self._held], moments=joined)

    @property
    def schema(self) -> Schema:
        return self.federation.encoded.schema

    @property
    def class_names(self) -> list[str]:
        return [self._levels.names[level] for level in self._held]

    @property
    def class_values(self) -> np.ndarray | None:
        if self.federation.dataset.task != "regression":
            return None
        bins = self._levels.of(self._like)
        means = np.bincount(bins, self._like.numpy()) / np.maximum(np.bincount(bins), 1)
        return np.asarray(means[np.minimum(self._held, len(means) - 1)])

    @cached_property
    def histograms(self) -> np.ndarray:
        pooled = [values.sum(0, keepdims=True) for values in self.moments]
        return np.concatenate([s["bins"] for s in self._ask("histograms", {"pooled": pooled})])

    def _needs_rows(self) -> NoReturn:
        raise Unavailable("This measure needs pooled rows, and real sites send only summaries.")

    rows: Any = property(_needs_rows)
    targets: Any = property(_needs_rows)
    models: Any = property(_needs_rows)


def _like(task: str, answers: Sequence[Message]) -> torch.Tensor:
    """Made-up targets that give all sites the same classes. Numbers are taken to be normal."""
    if task == "classification":
        return torch.zeros(0)
    if task == "multi-label":
        ranks = np.argsort(np.argsort(sum(answer["totals"] for answer in answers), kind="stable"))
        return torch.from_numpy(np.arange(len(ranks))[:, None] <= ranks).float()
    pooled, shares = scaling(answers), np.arange(1, _QUANTILES + 1) / (_QUANTILES + 1)
    return torch.from_numpy(pooled["mean"][0] + pooled["scale"][0] * ndtri(shares))
