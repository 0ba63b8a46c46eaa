"""Rows with their targets, before they belong to any client."""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unalike.core.errors import InputError
from unalike.core.rows import Schema, Source, TaskKind

MAX_CLASSES = 100_000
TARGET_BINS = 10


class Dataset:
    """Inputs and targets, used as given.

    Floating-point targets make a regression task. Whole numbers from 0 are class indices. Any
    other labels are numbered in sorted order, which `classes` lists.

    Args:
        x: An array or tensor with a row for each example.
        y: One target for each row.
        test: An official test split, as `(x, y)`.
    """

    def __init__(self, x: Any, y: Any, *, test: tuple[Any, Any] | None = None) -> None:
        if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
            raise InputError("test must be a pair, (x, y).")
        pairs = [(_inputs(x), _array(y))]
        if test is not None:
            pairs.append((_inputs(test[0]), _array(test[1])))
        for (inputs, targets), name in zip(pairs, ("", "test "), strict=False):
            _check(inputs, targets, name, like=pairs[0])
        task, classes, targets_by_split = _targets([targets for _, targets in pairs])
        sources = [
            Source(inputs, t) for (inputs, _), t in zip(pairs, targets_by_split, strict=True)
        ]
        self.train: Source = sources[0]
        self.test: Source | None = sources[1] if test is not None else None
        self.task: TaskKind = task
        self.classes: list[str] = classes
        # The settings that load it again; empty for arrays.
        self.origin: Mapping[str, Any] = {}

    def __len__(self) -> int:
        return len(self.train)

    def __repr__(self) -> str:
        what = f"{len(self.classes)} classes" if self.classes else self.task
        return f"Dataset({len(self):,} rows of shape {self.schema.shape}, {what})"

    @property
    def schema(self) -> Schema:
        outputs = len(self.classes) or self.train.y[0].numel()
        return Schema(shape=tuple(self.train.x.shape[1:]), task=self.task, outputs=outputs)

    @functools.cached_property
    def checksum(self) -> str:
        digest = hashlib.sha256()
        for source in (self.train, self.test):
            for tensor in (source.x, source.y) if source is not None else ():
                digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
                digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @functools.cached_property
    def strata(self) -> np.ndarray:
        """What label skews and measures take as each training row's class.

        Continuous targets are cut into quantile bins. Strata are numbered in order of first
        appearance, so that nothing depends on what the labels are called.
        """
        return self.strata_of(self.train)

    @functools.cached_property
    def strata_names(self) -> list[str]:
        levels = self._first_seen
        if self.classes:
            return [self.classes[level] for level in levels]
        edges = [-np.inf, *self._edges, np.inf]
        return [f"{edges[level]:.3g} to {edges[level + 1]:.3g}" for level in levels]

    @property
    def strata_order(self) -> np.ndarray:
        """The strata in their natural order: by class index, or by rising target."""
        return np.argsort(self._first_seen)

    def strata_of(self, source: Source) -> np.ndarray:
        """Each row's stratum; -1 for a class that no training row has."""
        lookup = np.full(len(self.classes) or TARGET_BINS, -1)
        lookup[self._first_seen] = np.arange(len(self._first_seen))
        return np.asarray(lookup[self._levels(source)])

    @functools.cached_property
    def _first_seen(self) -> np.ndarray:
        levels, first = np.unique(self._levels(self.train), return_index=True)
        return np.asarray(levels[np.argsort(first)])

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        quantiles = np.linspace(0, 1, TARGET_BINS + 1)[1:-1]
        return np.unique(
            np.quantile(np.nan_to_num(_mean_target(self.train), posinf=0, neginf=0), quantiles)
        )

    def _levels(self, source: Source) -> np.ndarray:
        if self.classes:
            return source.y.numpy()
        return np.searchsorted(self._edges, _mean_target(source))


def _mean_target(source: Source) -> np.ndarray:
    return source.y.reshape(len(source), -1).double().mean(1).numpy()


def _array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"Rows must all have one shape: {error}") from error


def _inputs(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        x = values.detach().cpu()
    elif (array := _array(values)).dtype.kind in "biuf":
        x = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    else:
        raise InputError(f"x must hold numbers, not {array.dtype}.")
    return x.unsqueeze(1) if x.ndim == 1 else x


def _check(x: Tensor, y: np.ndarray, name: str, *, like: tuple[Tensor, np.ndarray]) -> None:
    if x.ndim == 0 or y.ndim == 0 or not len(x):
        raise InputError(f"The {name}data has no rows.")
    if len(x) != len(y):
        raise InputError(f"The {name}x has {len(x):,} rows, but its y has {len(y):,}.")
    if x.shape[1:] != like[0].shape[1:] or y.shape[1:] != like[1].shape[1:]:
        raise InputError(
            f"Test rows have shapes {tuple(x.shape[1:])} and {y.shape[1:]}, but training rows "
            f"{tuple(like[0].shape[1:])} and {like[1].shape[1:]}."
        )


def _targets(splits: list[np.ndarray]) -> tuple[TaskKind, list[str], list[Tensor]]:
    if splits[0].dtype.kind == "f":
        return "regression", [], [torch.tensor(y.astype(splits[0].dtype)) for y in splits]
    if splits[0][0:1].size != 1:
        raise InputError("y must have one class for each row, or floating-point targets.")
    labels = np.concatenate([y.reshape(-1) for y in splits])
    if labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < MAX_CLASSES:
        classes, codes = np.arange(max(int(labels.max()) + 1, 2)), labels
    else:
        if missing := [
            k for k, label in enumerate(labels.tolist()) if label is None or label != label
        ]:
            raise InputError(f"Row {missing[0]} has no label.")
        text = labels.dtype.kind == "O"
        classes, codes = np.unique(labels.astype(str) if text else labels, return_inverse=True)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"There are {len(classes):,} classes; the limit is {MAX_CLASSES:,}.")
    pieces = torch.from_numpy(codes.astype(np.int64)).split([len(y) for y in splits])
    return "classification", [str(name) for name in classes], list(pieces)
