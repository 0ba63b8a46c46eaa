"""Rows as vectors, and the cells into which they fall."""

import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from scipy.cluster.vq import kmeans2, vq
from torch.nn import functional as F

from unalike.core.rows import Rows, Schema
from unalike.core.seeds import generator

CENTRES, RINGS, COMPONENTS = 8, 3, 16
# A wider row is averaged down to so many values, and a text is a bag of so many hashed tokens.
WIDEST, BAG = 1024, 256
_SAMPLE, _VALUES_AT_ONCE = 10_000, 2**22


class Embedding(NamedTuple):
    """Each row's leading principal components, and its squared distance from their subspace."""

    points: np.ndarray
    residuals: np.ndarray


def vectors(rows: Rows, schema: Schema, view: slice = slice(None)) -> Iterator[np.ndarray]:
    """The rows' inputs as flat vectors, some at a time; or only one modality's values."""
    size = max(_VALUES_AT_ONCE // math.prod(schema.shape), 1)
    for start in range(0, len(rows), size):
        x = rows[start : start + size].x.flatten(1)[:, view]
        if schema.inputs == "tokens":
            x = torch.zeros(len(x), BAG).scatter_add_(1, x.long() % BAG, (x > 0).float()).sqrt()
        elif x.shape[1] > WIDEST:
            x = F.adaptive_avg_pool1d(x.float(), WIDEST)
        yield x.float().nan_to_num(0, 0, 0).numpy()


def sample_of(count: int, size: int = _SAMPLE) -> np.ndarray:
    return np.sort(generator("sample").permutation(count)[:size])


def sums_by(
    groups: np.ndarray, values: np.ndarray, count: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """The rows of `values` added up within each of `count` groups, in double precision."""
    entries = np.ones(len(groups)) if weights is None else weights
    adder = scipy.sparse.csc_array(
        (entries, groups, np.arange(len(groups) + 1)), (count, len(groups))
    )
    return np.asarray(adder @ values)


def embed(
    rows: Rows, schema: Schema, labels: np.ndarray | None = None, view: slice = slice(None)
) -> Embedding:
    """With `labels`, each row is first taken relative to the mean of its class.

    Plain arrays are standardised, since their columns may have any units.
    """
    labels = np.zeros(len(rows), np.int64) if labels is None else labels
    chosen, classes = sample_of(len(rows)), int(labels.max()) + 1
    sample = np.concatenate(list(vectors(rows[chosen], schema, view)))
    plain = schema.inputs == "array" and len(schema.shape) == 1
    scale = np.where((spread := sample.std(0)) > 0, spread, 1) if plain else np.float32(1)
    # The overall mean counts as one more row of each class, so that none lacks a mean.
    sums = sums_by(labels[chosen], sample, classes) + sample.mean(0)
    means = (sums / (np.bincount(labels[chosen], minlength=classes) + 1)[:, None]).astype("f")
    sample = (sample - means[labels[chosen]]) / scale
    axes = np.linalg.eigh((sample.T @ sample).astype(float))[1][:, ::-1][:, :COMPONENTS].astype("f")
    points, lengths, done = [], [], 0
    for x in vectors(rows, schema, view):
        x = (x - means[labels[done : (done := done + len(x))]]) / scale
        points.append(x @ axes)
        lengths.append(np.einsum("ij,ij->i", x, x))
    found = np.concatenate(points)
    return Embedding(found, np.maximum(np.concatenate(lengths) - np.square(found).sum(1), 0))


def clusters(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each point's k-means centre, and its distance from it."""
    sample = points[sample_of(len(points), max(_SAMPLE, 10 * count))].astype(float)
    distinct = np.unique(sample, axis=0)
    first = distinct[generator("centres").permutation(len(distinct))[:count]]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a centre that loses its points simply stays empty
        centres = kmeans2(sample, first, 20, minit="matrix")[0]
    nearest, distances = vq(points.astype(float), centres)
    return nearest.astype(np.int64), distances


def cells(embedding: Embedding) -> np.ndarray:
    """Each row's centre, and the third of that centre's rows in which its distance puts it.

    The distance takes in all dimensions, so it shows noise that the components would miss.
    """
    nearest, distances = clusters(embedding.points, CENTRES)
    distances = (distances**2 + embedding.residuals).astype(np.float32)
    found = nearest * RINGS
    for centre in np.unique(nearest):
        own = distances[nearest == centre]
        # The margin keeps rows that differ only by rounding together.
        edges = np.quantile(own, np.arange(1, RINGS) / RINGS) + 1e-4 * own.mean() + 1e-9
        found[nearest == centre] += np.searchsorted(edges, own)
    return found
