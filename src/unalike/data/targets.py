"""Arrays of targets: their task, their classes, and the strata that label skews deal."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unalike.core.errors import InputError
from unalike.core.rows import TaskKind

MAX_CLASSES = 100_000
TARGET_BINS = 10
IGNORED = -1
"""The target of a position that is only padding, or of a public row that has no known class."""


class Targets(NamedTuple):
    task: TaskKind
    classes: list[str]
    splits: list[Tensor]


def read_targets(splits: list[np.ndarray], inputs: tuple[int, ...], task: str | None) -> Targets:
    """The targets of each split as a model's loss takes them; `inputs` is one input's shape."""
    first = splits[0]
    task = task or _task_of(first, inputs)
    if task == "regression":
        if first.dtype.kind not in "biuf":
            raise InputError(f"Regression needs numbers as targets, not {first.dtype}.")
        kind = first.dtype if first.dtype.kind == "f" else np.float32
        return Targets("regression", [], [torch.tensor(y.astype(kind)) for y in splits])
    if task == "classification":
        return _classes(splits)
    if task == "multi-label":
        if first.ndim != 2 or not all(np.isin(y, (0, 1)).all() for y in splits):
            raise InputError(
                "Multi-label targets are a matrix of 0 and 1, a column for each label."
            )
        names = [str(label) for label in range(first.shape[1])]
        return Targets("multi-label", names, [torch.tensor(y.astype("f")) for y in splits])
    if task not in ("segmentation", "next-token"):
        raise InputError(f"Arrays cannot have the task {task!r}.")
    if first.dtype.kind not in "biu" or first.ndim != (3 if task == "segmentation" else 2):
        raise InputError(f"For {task}, y holds a whole number for each position of a row of x.")
    count = max(2, *(int(y.max()) + 1 for y in splits))
    _check_count(count)
    masks = [torch.tensor(y if y.dtype == np.uint8 else y.astype(np.int64)) for y in splits]
    kind_of: TaskKind = "segmentation" if task == "segmentation" else "next-token"
    return Targets(kind_of, [str(k) for k in range(count)], masks)


class Levels:
    """One class for each row, whatever the task.

    Numbers are cut into quantile bins. A row with several labels counts under its rarest, and a
    sequence under its first target.
    """

    def __init__(self, task: TaskKind, classes: list[str], y: Tensor) -> None:
        self._task, self.names = task, classes
        if task in ("regression", "several"):
            quantiles = np.linspace(0, 1, TARGET_BINS + 1)[1:-1]
            self._edges = np.unique(np.quantile(mean_target(y), quantiles))
            ends = [-np.inf, *self._edges, np.inf]
            self.names = [f"{ends[k]:.3g} to {ends[k + 1]:.3g}" for k in range(len(ends) - 1)]
        elif task in ("multi-label", "segmentation"):
            self._totals = self._held(y).sum(0)
            self.names = [*classes, "(none)"]

    def of(self, y: Tensor) -> np.ndarray:
        if self._task in ("regression", "several"):
            return np.searchsorted(self._edges, mean_target(y))
        if self._task in ("multi-label", "segmentation"):
            held = self._held(y)
            rarest = np.where(held, self._totals, np.inf).argmin(1)
            return np.where(held.any(1), rarest, len(self._totals))
        return y.reshape(len(y), -1)[:, 0].clamp(min=0).numpy()

    def _held(self, y: Tensor) -> np.ndarray:
        if self._task == "multi-label":
            return y.numpy() > 0
        count = len(getattr(self, "_totals", self.names))
        masks = y.flatten(1).numpy()
        return np.array([np.bincount(m[m >= 0], minlength=count) > 0 for m in masks])


def mean_target(y: Tensor) -> np.ndarray:
    return y.reshape(len(y), -1).double().nanmean(1).nan_to_num(0, 0, 0).numpy()


def _task_of(y: np.ndarray, inputs: tuple[int, ...]) -> str:
    if y.dtype.kind == "f":
        return "regression"
    if y[0:1].size == 1:
        return "classification"
    if y.ndim == 3:
        return "segmentation"
    return "next-token" if y.shape[1:] == inputs and y.max() > 1 else "multi-label"


def _classes(splits: list[np.ndarray]) -> Targets:
    if splits[0][0:1].size != 1:
        raise InputError("For classification, y must have one class for each row.")
    labels = np.concatenate([y.reshape(-1) for y in splits])
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any():
        labels = labels.astype(np.int64)
    if labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < MAX_CLASSES:
        classes, codes = np.arange(max(int(labels.max()) + 1, 2)), labels
    else:
        for row, label in enumerate(labels.tolist()):
            if label is None or label != label:
                raise InputError(f"Row {row} has no label.")
        text = labels.dtype.kind == "O"
        classes, codes = np.unique(labels.astype(str) if text else labels, return_inverse=True)
    _check_count(len(classes))
    pieces = torch.from_numpy(codes.astype(np.int64)).split([len(y) for y in splits])
    return Targets("classification", [str(name) for name in classes], list(pieces))


def _check_count(classes: int) -> None:
    if classes > MAX_CLASSES:
        raise InputError(f"There are {classes:,} classes; the limit is {MAX_CLASSES:,}.")
