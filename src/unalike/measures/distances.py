"""Distances between each client's distribution and the pooled one. Logarithms are base 2."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
from scipy.special import rel_entr

from unalike.core.errors import InputError
from unalike.core.seeds import generator
from unalike.measures import counts, summaries
from unalike.measures.evidence import MEASURES, SUMMARIES, Evidence, Measure, Result, result

On = Literal["label", "feature", "size"]
Distance = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Between distributions along the last axis."""

MOST_PAIRED = 2_000
_SHUFFLED_VALUES = 400_000


def hellinger_distance(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.square(np.sqrt(p) - np.sqrt(q)).sum(-1) / 2))


def divergence(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    return np.asarray(rel_entr(p, q).sum(-1) / math.log(2))


def jensen_shannon_distance(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    middle = (p + q) / 2
    return np.asarray(np.sqrt(np.maximum(divergence(p, middle) + divergence(q, middle), 0) / 2))


def variation(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(p - q).sum(-1) / 2)


def compare(
    evidence: Evidence,
    distance: Distance,
    on: On,
    pairs: bool,
    overall: Callable[[np.ndarray], float] | None = None,
) -> Result:
    """The federation's value is the clients' mean, unless `overall` takes it from a table."""
    if on == "size":
        even = np.full(evidence.clients, 1 / evidence.clients)
        return result(
            distance(evidence.sizes / evidence.sizes.sum(), even),
            evidence.sizes * len(even) / evidence.sizes.sum(),
        )
    tables = evidence.histograms if on == "feature" else evidence.table[:, None]

    def each(tables: np.ndarray) -> np.ndarray:
        return np.asarray(distance(_shares(tables), _shares(tables.sum(0))).mean(1))

    def value(tables: np.ndarray) -> float:
        by_feature = tables.swapaxes(0, 1)
        return float(np.mean([overall(t) for t in by_feature] if overall else each(tables)))

    draw, rows = generator("shuffles"), int(tables.sum())
    shuffles = (
        np.stack([counts.shuffled_table(table, draw) for table in tables.swapaxes(0, 1)], 1)
        for _ in range(np.clip(_SHUFFLED_VALUES // rows, 1, 20))
    )
    found = result(value(tables), each(tables), shuffled=np.mean(list(map(value, shuffles))))
    if pairs:
        if evidence.clients > MOST_PAIRED:
            raise InputError(
                f"pairs takes up to {MOST_PAIRED:,} clients, not {evidence.clients:,}."
            )
        mixes = _shares(tables)
        found["pairs"] = [distance(mix, mixes).mean(1).tolist() for mix in mixes]
    return found


def _shares(tables: np.ndarray) -> np.ndarray:
    return np.asarray(tables / tables.sum(-1, keepdims=True))


@MEASURES.register(family="distances", paper="Jimenez et al., 2024", basis=SUMMARIES)
def hellinger(on: On = "label", pairs: bool = False) -> Measure:
    """The Hellinger distance from the pooled distribution: of labels, binned features or sizes.

    The federation's value is the root mean square over all pairs of clients, as in FedArtML.
    """
    return Measure(take=lambda e: compare(e, hellinger_distance, on, pairs, counts.mean_hellinger))


@MEASURES.register(family="distances", paper="Jimenez et al., 2024", basis=SUMMARIES)
def jensen_shannon(on: On = "label", pairs: bool = False) -> Measure:
    """The Jensen-Shannon distance from the pooled distribution.

    The federation's value is √([H(mean p) − mean H(p)] / log₂ K), as in FedArtML.
    """
    overall = counts.mean_jensen_shannon
    return Measure(take=lambda e: compare(e, jensen_shannon_distance, on, pairs, overall))


@MEASURES.register(family="distances", basis=SUMMARIES)
def kl(on: On = "label", pairs: bool = False) -> Measure:
    """The Kullback-Leibler divergence of each client's distribution from the pooled one."""
    return Measure(take=lambda evidence: compare(evidence, divergence, on, pairs))


@MEASURES.register(family="distances", basis=SUMMARIES)
def total_variation(on: On = "label", pairs: bool = False) -> Measure:
    """Half the summed absolute difference from the pooled distribution."""
    return Measure(take=lambda evidence: compare(evidence, variation, on, pairs))


@MEASURES.register(family="distances", basis=SUMMARIES)
def emd(on: On = "label", pairs: bool = False) -> Measure:
    """The earth mover's distance from the pooled distribution.

    Any two classes are 1 apart. On ordered values it is Wasserstein-1 between their bins: in the
    target's units, or in a feature's deviations.
    """

    def take(evidence: Evidence) -> Result:
        gaps: np.ndarray | float = float(np.diff(summaries.EDGES)[0])
        if on == "label" and evidence.class_values is not None:
            gaps = np.diff(evidence.class_values)
        elif on != "feature":
            return compare(evidence, variation, on, pairs)
        return compare(
            evidence, lambda p, q: (np.abs((p - q).cumsum(-1)[..., :-1]) * gaps).sum(-1), on, pairs
        )

    return Measure(take=take)


@MEASURES.register(family="similarities", basis=SUMMARIES)
def cosine(pairs: bool = False) -> Measure:
    """The cosine of each client's class counts and the pooled ones; 1 is alike."""

    def similarity(p: np.ndarray, q: np.ndarray) -> np.ndarray:
        return np.asarray((p * q).sum(-1) / np.linalg.norm(p, axis=-1) / np.linalg.norm(q, axis=-1))

    return Measure(take=lambda evidence: compare(evidence, similarity, "label", pairs))


@MEASURES.register(family="similarities", basis=SUMMARIES)
def jaccard(pairs: bool = False) -> Measure:
    """Of the classes that either of two holds, the share that both do; 1 is alike."""

    def similarity(p: np.ndarray, q: np.ndarray) -> np.ndarray:
        return np.asarray((p * q > 0).sum(-1) / (p + q > 0).sum(-1))

    return Measure(take=lambda evidence: compare(evidence, similarity, "label", pairs))
