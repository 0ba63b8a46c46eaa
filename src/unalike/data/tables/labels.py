"""A table's target columns as a task, its classes and its targets."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unalike.core.errors import InputError
from unalike.core.rows import TaskKind
from unalike.data.tables.columns import FEW, Column
from unalike.data.tables.sheet import fold
from unalike.data.targets import MAX_CLASSES


class Labels(NamedTuple):
    """The task, and each target's name with its classes; a number has none."""

    task: TaskKind
    targets: dict[str, list[str]]
    y: Tensor

    @property
    def classes(self) -> list[str]:
        if self.task == "multi-label":
            return list(self.targets)
        return next(iter(self.targets.values())) if self.task == "classification" else []


def read_labels(columns: dict[str, Column], task: str | None) -> Labels:
    """From the target columns by title. Only several targets may have missing values."""
    if task == "multi-label" and len(columns) == 1:
        (column,) = columns.values()
        if column.kind == "words":
            return listed(column)
    read = {title: _target(title, column, task) for title, column in columns.items()}
    targets = {title: classes for title, (classes, _) in read.items()}
    y = torch.from_numpy(np.stack([values for _, values in read.values()], 1))
    complete = not y.isnan().any()
    if len(read) == 1 and all(targets.values()) and task != "multi-label":
        return Labels("classification", targets, y[:, 0].long())
    if not any(targets.values()) and (complete or len(read) == 1):
        return Labels("regression", targets, y)
    flags = all(len(classes) == 2 for classes in targets.values()) and complete
    if flags and all(
        np.isin(c.values, (0, 1)).all() and c.kind != "words" for c in columns.values()
    ):
        return Labels("multi-label", targets, y.float())
    if task == "multi-label":
        raise InputError("Multi-label targets are columns of yes and no, or one of lists like a|b.")
    return Labels("several", targets, y)


def labels_like(agreed: Labels, columns: dict[str, Column]) -> Labels:
    """One site's targets, under the task and the classes that all sites have agreed on."""

    def places(title: str, names: Sequence[str], classes: Sequence[str]) -> list[int]:
        known = {fold(name): place for place, name in enumerate(classes)}
        for name in (name for name in names if fold(name) not in known):
            raise InputError(
                f"{title} is {name!r} in so few rows that no site has named this class. "
                "Remove those rows, or let it be named with --allow rare."
            )
        return [known[fold(name)] for name in names]

    first, only = next(iter(columns.items()))
    if agreed.task == "multi-label" and only.kind == "words":
        own, y = listed(only), torch.zeros(len(only.values), len(agreed.targets))
        y[:, places(first, own.classes, agreed.classes)] = own.y
        return agreed._replace(y=y)
    values = []
    for title, column in columns.items():
        values.append(column.values)
        if agreed.targets[title] and column.kind != "boolean":
            names, codes = categories(column)
            values[-1] = np.array([*places(title, names, agreed.targets[title]), np.nan])[codes]
    y = torch.from_numpy(np.stack(values, 1)).to(agreed.y.dtype)
    return agreed._replace(y=y[:, 0] if agreed.task == "classification" else y)


def categories(column: Column) -> tuple[list[str], np.ndarray]:
    """The distinct values in order, each in its commonest spelling, and each row's; -1 if none."""
    missing = column.missing
    if column.kind != "words":
        values, codes = np.unique(column.values[~missing], return_inverse=True)
        places = np.full(len(missing), -1)
        places[~missing] = codes
        if column.levels and np.isin(values, (0, 1)).all():
            return [column.levels[int(value)] for value in values], places
        return [f"{value:.15g}" for value in values], places
    counts = np.bincount(column.values[~missing], minlength=len(column.levels))
    folded = [fold(level) for level in column.levels]
    spelt = {
        folded[k]: column.levels[k] for k in np.argsort(-counts, kind="stable")[::-1] if counts[k]
    }
    order = {name: place for place, name in enumerate(sorted(spelt, key=naturally))}
    places = np.array([*(order.get(name, -1) for name in folded), -1])[column.values]
    return [spelt[name] for name in order], places


def naturally(text: str) -> tuple[Sequence[str | tuple[int, str]], str]:
    """A key under which site 2 comes before site 10."""
    pieces = re.split(r"([0-9]+)", text)
    return [(len(p.lstrip("0")), p.lstrip("0")) if k % 2 else p for k, p in enumerate(pieces)], text


def _target(title: str, column: Column, task: str | None) -> tuple[list[str], np.ndarray]:
    present = column.values[~column.missing]
    if column.kind == "date" or not len(present):
        raise InputError(f"The target {title} must hold classes or numbers, but is {column.kind}.")
    if column.kind == "number" and task is None:
        distinct = np.unique(present)
        few = len(distinct) <= np.clip(len(present) / 2, FEW / 2, FEW) and not (distinct % 1).any()
        task = "classification" if few or len(distinct) <= 2 else "regression"
    if task in ("regression", "forecasting") and column.kind != "words":
        return [], column.values
    names, codes = categories(column)
    if len(names) < 2:
        raise InputError(f"The target {title} is {names[0]!r} in every row: nothing to learn.")
    if len(names) > MAX_CLASSES or (task is None and len(names) > max(0.9 * len(present), FEW)):
        raise InputError(
            f"The target {title} has {len(names):,} different values in {len(present):,} rows, "
            f"too many to be classes (the limit is {MAX_CLASSES:,})."
        )
    return names, np.where(codes < 0, np.nan, codes)


def listed(column: Column) -> Labels:
    """Cells that list their labels, with |, ; or a comma between. An empty one has none."""
    lists = [[n.strip() for n in re.split("[|;,]", cell) if n.strip()] for cell in column.levels]
    spelt = {
        fold(n): n for n, _ in Counter(n for names in lists for n in names).most_common()[::-1]
    }
    order = {name: place for place, name in enumerate(sorted(spelt, key=naturally))}
    if len(order) > 10_000:
        raise InputError(f"The target lists {len(order):,} labels; the limit is 10,000.")
    flags = np.zeros((len(lists) + 1, len(order)), np.float32)
    for row, names in enumerate(lists):
        flags[row, [order[fold(name)] for name in names]] = 1
    targets = {spelt[name]: ["0", "1"] for name in order}
    return Labels("multi-label", targets, torch.from_numpy(flags[column.values]))
