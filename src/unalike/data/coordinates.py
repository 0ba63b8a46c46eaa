"""Columns that say where or when a row was made."""

import re

import numpy as np

from unalike.core.errors import InputError
from unalike.data.dataset import Dataset


def coordinates(data: Dataset, columns: str) -> np.ndarray:
    """Each row's values in these columns, named with commas, or as a list like latxlon."""
    names = re.split("[,;|]", columns)
    try:
        found = [data.column(name.strip()) for name in names]
    except InputError:
        if len(names := columns.split("x")) < 2 or not all(names) or re.search("[,;|]", columns):
            raise
        found = [data.column(name) for name in names]
    for name, (values, words) in zip(names, found, strict=True):
        if words is not None or np.isnan(values).any():
            raise InputError(f"The column {name} must hold a number or a date in every row.")
    return np.stack([values for values, _ in found], 1)


def regions(points: np.ndarray, count: int, shares: np.ndarray | None = None) -> np.ndarray:
    """Each point's region, of `count` boxes with even or the given shares of the points.

    A box is cut across its longest side. With even shares, points at one spot stay together.
    """
    found = np.zeros(len(points), np.int64)
    ends = np.append(0, np.cumsum(np.ones(count) if shares is None else shares))
    boxes = [(np.arange(len(points)), 0, count)]
    while boxes:
        rows, first, last = boxes.pop()
        found[rows] = first
        if last - first > 1 and len(rows):
            middle, along = (first + last) // 2, points[rows, np.ptp(points[rows], axis=0).argmax()]
            order = np.argsort(along, kind="stable")
            cut = round(
                len(rows) * (ends[middle] - ends[first]) / max(ends[last] - ends[first], 1e-9)
            )
            if shares is None and cut < len(rows):
                sides = [
                    int(along[order].searchsorted(along[order[cut]], side))
                    for side in ("left", "right")
                ]
                cut = min(
                    sides, key=lambda side: abs(side - cut) + len(rows) * (side in (0, len(rows)))
                )
            boxes += [(rows[order[:cut]], first, middle), (rows[order[cut:]], middle, last)]
    return found
