"""Tables of counts with given margins, and the search for one that has a given level."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from unalike.core.errors import InputError
from unalike.core.seeds import generator

T = TypeVar("T")

_STEEPEST, _SWEEPS, _HALVINGS = 12.0, 60, 18


def apportion(shares: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers in proportion to `shares` that add up to `total`, by largest remainder."""
    exact = shares / shares.sum() * total
    counts = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


def balanced(weights: np.ndarray, sizes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The weights, scaled by row and by column (Sinkhorn) to add up to `sizes` and `totals`."""
    weights = weights + 1e-12 * weights.max()
    down = np.ones(len(totals))
    for _ in range(_SWEEPS):
        across = sizes / np.maximum(weights @ down, 1e-300)
        down = totals / np.maximum(across @ weights, 1e-300)
    table = weights * across[:, None] * down
    # What the sweeps leave unplaced is spread evenly, which makes both margins exact.
    table *= np.minimum(sizes / np.maximum(table.sum(1), 1e-300), 1)[:, None]
    short, spare = np.maximum(sizes - table.sum(1), 0), np.maximum(totals - table.sum(0), 0)
    return np.asarray(table + np.outer(short, spare) / max(spare.sum(), 1e-9))


def by_columns(table: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Whole numbers near a table whose columns add up to `totals`, with the same totals.

    In each column, the rows that rounding has cost most so far round up. An empty cell never does.
    """
    counts, owed = np.floor(table + 1e-6).astype(np.int64), np.zeros(len(table))
    for column in np.flatnonzero(totals):
        fraction = table[:, column] - counts[:, column]
        claims = np.where(fraction > 1e-6, fraction + owed, -np.inf)
        raised = np.argsort(-claims, kind="stable")[: totals[column] - counts[:, column].sum()]
        counts[raised, column] += 1
        owed += table[:, column] - counts[:, column]
    return counts


def rounded(table: np.ndarray, sizes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Whole numbers near a table with these margins, with the same margins."""
    counts = by_columns(table, totals)
    for _ in range(len(totals) + 1):  # no row is off by more than one in each column
        over = counts.sum(1) - sizes
        if not len(givers := np.flatnonzero(over > 0)):
            break
        columns = np.where(counts[givers] > 0, (counts - table)[givers], -np.inf).argmax(1)
        counts[givers, columns] -= 1
        takers = np.repeat(np.arange(len(over)), np.maximum(-over, 0))[: len(givers)]
        np.add.at(
            counts,
            (takers[np.argsort(table[takers].argmax(1), kind="stable")], np.sort(columns)),
            1,
        )
    return counts


def skewed(
    affinity: np.ndarray, sizes: np.ndarray, totals: np.ndarray, strength: float
) -> np.ndarray:
    """Counts with these margins that follow a random affinity: not at all at 0, most at 1.

    Up to a half, the affinity gets steeper. From there the table turns into one in which clients,
    lined up by their favourite column, each take one run of rows.
    """
    steepness = _STEEPEST * min(2 * strength, 1) ** 2
    table = balanced(np.exp(steepness * (affinity - affinity.max(1, keepdims=True))), sizes, totals)
    if strength > 0.5:
        order = np.argsort(np.where(totals > 0, affinity, -np.inf).argmax(1), kind="stable")
        ends, bounds = np.cumsum(sizes[order])[:, None], np.cumsum(totals)
        runs = np.minimum(ends, bounds) - np.maximum(ends - sizes[order, None], bounds - totals)
        table[order] += (2 * strength - 1) * (np.maximum(runs, 0) - table[order])
    return rounded(table, sizes, totals)


def blurred(table: np.ndarray, share: float) -> np.ndarray:
    """The counts after this share of the rows has swapped clients in pairs. The margins stay."""
    owners, columns = np.divmod(np.repeat(np.arange(table.size), table.ravel()), table.shape[1])
    pairs = generator("swaps").permutation(len(owners))[: 2 * int(share * len(owners) / 2)]
    owners[pairs] = owners[pairs.reshape(-1, 2)[:, ::-1].ravel()]
    cells = owners * table.shape[1] + columns
    return np.bincount(cells, minlength=table.size).reshape(table.shape)


def dial(
    make: Callable[[float], T],
    read: Callable[[T], float],
    wanted: float,
    name: str,
    tolerance: float,
    blur: Callable[[T, float], T] | None = None,
) -> T:
    """What `make` gives, at the strength in [0, 1] at which `read` comes nearest to `wanted`.

    Small counts round all at once, so a reading can leap over what is wanted. `blur` then brings
    the one above it down by degrees.
    """
    tried: list[tuple[float, T]] = []

    def search(make: Callable[[float], T]) -> tuple[float, T]:
        tried.append((read(made := make(1.0)), made))
        low, high = 0.0, 1.0
        for _ in range(_HALVINGS):
            made = make(middle := (low + high) / 2)
            tried.append((found := read(made), made))
            if abs(found - wanted) < tolerance / 20:
                break
            low, high = (middle, high) if found < wanted else (low, middle)
        return min(tried, key=lambda pair: abs(pair[0] - wanted))

    nearest, made = search(make)
    above = [pair for pair in tried if pair[0] > wanted]
    if blur and above and abs(max(nearest, 0) - wanted) > tolerance / 4:
        start = min(above, key=lambda pair: pair[0])[1]
        nearest, made = search(lambda strength: blur(start, 1 - strength))
    if abs(max(nearest, 0) - wanted) > tolerance:
        raise InputError(
            f"{name}={wanted:g} cannot be reached with these rows and clients. "
            f"The nearest that can is {max(nearest, 0):.2f}."
        )
    return made
