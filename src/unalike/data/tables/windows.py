"""Runs of consecutive rows, for forecasting."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Series(NamedTuple):
    """Rows sorted by series and then by time.

    Attributes:
        order: Where each came from.
        series: The number of the series to which each belongs.
        stretch: The same, but counting up also at each gap in time.
    """

    order: np.ndarray
    series: np.ndarray
    stretch: np.ndarray

    @classmethod
    def of(cls, keys: Sequence[np.ndarray], times: np.ndarray) -> "Series":
        """Rows that agree in all `keys` form a series."""
        order = np.lexsort((times, *keys))
        new = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
        steps = np.diff(times[order])
        usual = np.median(steps[~new]) if (~new).any() else 0
        # Months differ in length, and markets close for a long weekend.
        gap = (steps > 4.5 * usual) & (usual > 0)
        return cls(order, np.append(0, new).cumsum(), np.append(0, new | gap).cumsum())

    def starts(self, reach: int) -> np.ndarray:
        """The rows that are followed by `reach` more in their stretch."""
        first = np.arange(max(len(self.order) - reach, 0))
        return first[self.stretch[first] == self.stretch[first + reach]]
