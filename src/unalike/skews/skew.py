"""What a skew is, and how a table of counts becomes a split."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from unalike.core.errors import InputError
from unalike.core.registry import Named, Registry
from unalike.core.seeds import generator
from unalike.data.dataset import Dataset
from unalike.data.groups import Groups

Assign = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]
"""From each row's stratum and the number of clients, each row's client; -1 leaves it out."""


@dataclass(frozen=True, kw_only=True)
class Skew(Named):
    assign: Assign
    min_size: int = 2

    def __add__(self, other: "Skew") -> "Skew":
        raise InputError(f"{self.spec} and {other.spec} both deal the labels. Keep one of them.")

    def deal(self, data: Dataset, clients: int, seed: int) -> tuple[Groups, list[str]]:
        """Each client's rows, and a line for each thing that had to be repaired."""
        if clients * self.min_size > len(data):
            raise InputError(
                f"{clients:,} clients with at least {self.min_size} rows each need "
                f"{clients * self.min_size:,} rows, but the data has {len(data):,}. "
                "Ask for fewer clients or a smaller min_size."
            )
        draw = generator(seed, "split")
        owners = self.assign(data.strata, clients, draw)
        notes = []
        if moved := _top_up(owners, clients, self.min_size, draw):
            notes.append(f"{moved:,} rows were moved, so that every client has {self.min_size}.")
        if unused := int((owners < 0).sum()):
            notes.append(f"{unused:,} rows are of classes that no client holds, and are left out.")
        return Groups.of(np.arange(len(data)), owners, clients), notes


SKEWS: Registry[Skew] = Registry("skew")


def apportion(shares: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers in proportion to `shares` that add up to `total`, by largest remainder."""
    exact = shares / shares.sum() * total
    counts = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


def by_counts(strata: np.ndarray, counts: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    """Owners such that client k gets `counts[k, c]` random rows of stratum c."""
    shuffled = draw.permutation(len(strata))
    members = Groups.of(shuffled, strata[shuffled], counts.shape[1])
    owners = np.full(len(strata), -1)
    for stratum, column in enumerate(counts.T):
        owners[members[stratum][: column.sum()]] = np.repeat(np.arange(len(column)), column)
    return owners


def _top_up(owners: np.ndarray, clients: int, least: int, draw: np.random.Generator) -> int:
    """Move rows to clients that have too few, at random from those that can spare them."""
    sizes = np.bincount(owners[owners >= 0], minlength=clients)
    lacking = np.maximum(least - sizes, 0)
    if not lacking.any():
        return 0
    shuffled = draw.permutation(len(owners))
    groups = Groups.of(shuffled, owners[shuffled], clients)
    spare = groups.rows[np.arange(len(groups.rows)) - groups.starts[groups.owners] >= least]
    spare = np.concatenate([draw.permutation(spare), np.flatnonzero(owners < 0)])
    owners[spare[: lacking.sum()]] = np.repeat(np.arange(clients), lacking)
    return int(lacking.sum())
