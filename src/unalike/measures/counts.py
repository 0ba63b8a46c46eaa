"""Measures of a table of counts, with a row for each client. All are linear in the clients."""

import math

import numpy as np
from scipy.special import entr, gammaln


def entropy(counts: np.ndarray) -> np.ndarray:
    """The entropy in bits along the last axis."""
    return np.asarray(entr(counts / counts.sum(-1, keepdims=True)).sum(-1) / math.log(2))


def information(table: np.ndarray) -> float:
    """The mutual information of client and class, in bits."""
    sizes = table.sum(1)
    return float(entropy(table.sum(0)) - sizes @ entropy(table) / sizes.sum())


def chance_information(sizes: np.ndarray, totals: np.ndarray) -> float:
    """The mean of `information` over all tables with these margins.

    Each cell is hypergeometric, and cells with the same margins are computed once.
    """
    rows, expected = int(sizes.sum()), 0.0
    log_factorial = gammaln(np.arange(rows + 1) + 1)
    a, repeats = (values[:, None] for values in np.unique(sizes, return_counts=True))
    for b, times in zip(*np.unique(totals[totals > 0], return_counts=True), strict=True):
        mean = a * b / rows
        # Beyond twelve deviations, and a margin for small means, lies no mass worth adding.
        reach = int(12 * np.sqrt(mean.max())) + 12
        n = np.maximum(np.maximum(1, a + b - rows), mean.astype(int) - reach) + np.arange(2 * reach)
        possible = n <= np.minimum(a, b)
        n = np.where(possible, n, np.minimum(a, b))
        log_chance = log_factorial[[b, rows - b]].sum() - log_factorial[rows]
        log_chance = log_chance + log_factorial[a] + log_factorial[rows - a] - log_factorial[n]
        log_chance -= log_factorial[a - n] + log_factorial[b - n] + log_factorial[rows - a - b + n]
        terms = n / rows * np.log2(n / mean) * np.exp(log_chance) * possible
        expected += times * float((terms * repeats).sum())
    return expected


def label_level(table: np.ndarray) -> float:
    """The share of a label's entropy that knowing the client removes, corrected for chance."""
    totals = table.sum(0)
    chance = chance_information(table.sum(1), totals)
    room = float(entropy(totals)) - chance
    return float(np.clip((information(table) - chance) / room, 0, 1)) if room > 1e-9 else 0.0


def quantity_level(sizes: np.ndarray) -> float:
    """The Gini coefficient of the sizes, scaled to reach 1 when one client has everything."""
    clients = len(sizes)
    ranks = 2 * np.arange(clients) - clients + 1
    return float(ranks @ np.sort(sizes) / sizes.sum() / (clients - 1)) if clients > 1 else 0.0


def mean_hellinger(table: np.ndarray) -> float:
    """The root mean square of the Hellinger distances between all pairs of clients."""
    roots = np.sqrt(table / table.sum(1, keepdims=True))
    return float(np.sqrt(roots.var(0, ddof=1).sum())) if len(table) > 1 else 0.0


def mean_jensen_shannon(table: np.ndarray) -> float:
    """√([H(mean p) − mean H(p)] / log₂ K), with clients counted equally."""
    if len(table) == 1:
        return 0.0
    mixes = table / table.sum(1, keepdims=True)
    divergence = float(entropy(mixes.mean(0)) - entropy(mixes).mean())
    return math.sqrt(max(divergence, 0) / math.log2(len(table)))


def shuffled_table(table: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    """The table after dealing the same rows at random to clients of the same sizes."""
    clients, width = table.shape
    starts = np.repeat(np.arange(clients) * width, table.sum(1))
    classes = draw.permutation(np.repeat(np.arange(width), table.sum(0)))
    return np.bincount(starts + classes, minlength=table.size).reshape(table.shape)
