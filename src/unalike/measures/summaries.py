"""What each client says of its own rows. It is all that the count and moment measures need."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unalike.core.rows import Rows, Schema
from unalike.measures.features import sums_by, vectors

# Features are binned at so many deviations from their pooled mean.
EDGES = np.arange(-2, 2.1, 0.5)
_MOST_VALUES = 2**24


class Moments(NamedTuple):
    """For each client and feature, the sum of the values and of their squares."""

    sizes: np.ndarray
    sums: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, rows: Rows, schema: Schema, owners: np.ndarray, clients: int) -> "Moments":
        """With very many clients, only evenly spaced features are taken: see `stride`."""
        sums = squares = np.zeros((clients, 1))
        done = 0
        for x in vectors(rows, schema):
            x, own = (
                x[:, :: stride(clients, x.shape[1])].astype(float),
                owners[done : done + len(x)],
            )
            sums, squares = sums + sums_by(own, x, clients), squares + sums_by(own, x * x, clients)
            done += len(x)
        return cls(np.bincount(owners, minlength=clients), sums, squares)

    @classmethod
    def join(cls, sites: Sequence[Sequence[np.ndarray]]) -> "Moments":
        return cls(*map(np.concatenate, zip(*sites, strict=True)))

    @property
    def mean(self) -> np.ndarray:
        return np.asarray(self.sums.sum(0) / self.sizes.sum())

    @property
    def deviation(self) -> np.ndarray:
        variance = self.squares.sum(0) / self.sizes.sum() - self.mean**2
        return np.asarray(np.sqrt(np.where(variance > 1e-12 * self.mean**2, variance, 0)))

    def between(self) -> np.ndarray:
        """The share of each feature's variance that lies between clients, less chance (ε²)."""
        rows, clients = self.sizes.sum(), len(self.sizes)
        apart = self.sizes @ (self.sums / self.sizes[:, None] - self.mean) ** 2 / rows
        share = apart / np.where(self.deviation > 0, self.deviation**2, np.inf)
        return np.asarray(
            np.maximum(1 - (1 - share) * (rows - 1) / max(rows - clients, 1), 0) * (rows > clients)
        )


def stride(clients: int, features: int) -> int:
    return clients * features // _MOST_VALUES + 1


def class_counts(labels: np.ndarray, owners: np.ndarray, clients: int, classes: int) -> np.ndarray:
    return np.bincount(owners * classes + labels, minlength=clients * classes).reshape(
        clients, classes
    )


def histograms(
    rows: Rows, schema: Schema, owners: np.ndarray, pooled: Moments, most: int = 64
) -> np.ndarray:
    """A second exchange: counts by (client, feature, bin), of up to `most` features that vary."""
    varying = np.flatnonzero(pooled.deviation > 0)
    chosen = varying[:: len(varying) // (most + 1) + 1] if len(varying) else np.zeros(1, int)
    shape = (int(owners.max()) + 1, len(chosen), len(EDGES) + 1)
    mean, deviation = pooled.mean[chosen], np.maximum(pooled.deviation[chosen], 1e-30)
    counts, done = np.zeros(np.prod(shape), np.int64), 0
    for x in vectors(rows, schema):
        x = x[:, :: stride(len(pooled.sizes), x.shape[1])][:, chosen]
        places = owners[done : (done := done + len(x)), None] * shape[1] + np.arange(shape[1])
        bins = np.searchsorted(EDGES, (x - mean) / deviation)
        counts += np.bincount((places * shape[2] + bins).ravel(), minlength=len(counts))
    return counts.reshape(shape)
