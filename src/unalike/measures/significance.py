"""Tests of whether a client differs from all the others, with p-values corrected across clients."""

import numpy as np
from scipy.spatial.distance import pdist
from scipy.special import chdtrc

from unalike.core.options import Count
from unalike.core.seeds import generator
from unalike.measures import features
from unalike.measures.evidence import (
    MEASURES,
    ROWS,
    SUMMARIES,
    Evidence,
    Measure,
    Result,
    Unavailable,
    result,
)

_MMD_ROWS, _PERMUTATIONS = 20_000, 199


def holm(p_values: np.ndarray) -> np.ndarray:
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)


def _others(evidence: Evidence) -> np.ndarray:
    if evidence.clients < 2:
        raise Unavailable("This measure needs at least two clients.")
    return np.asarray(evidence.sizes.sum() - evidence.sizes)


@MEASURES.register(family="tests", basis=SUMMARIES)
def chi_squared() -> Measure:
    """Pearson's test of the table of clients and classes, and of each client against the rest.

    Its p-values are approximate where clients have few rows of a class.
    """

    def take(evidence: Evidence) -> Result:
        table, rows = evidence.table, evidence.sizes.sum()
        expected = np.outer(evidence.sizes, table.sum(0)) / rows
        terms, freedom = (np.square(table - expected) / expected).sum(1), max(table.shape[1] - 1, 1)
        each = terms * rows / _others(evidence)
        overall = chdtrc(freedom * (len(table) - 1), terms.sum())
        return result(terms.sum(), each, p_value=overall, p_values=holm(chdtrc(freedom, each)))

    return Measure(take=take)


@MEASURES.register(family="tests", basis=ROWS)
def ks(column: str | None = None) -> Measure:
    """The Kolmogorov-Smirnov test of each client against the rest, on one number for each row.

    That is `column`; by default a numeric target, or else the features' first principal component.
    The federation's value is the largest statistic.
    """

    def take(evidence: Evidence) -> Result:
        from scipy.stats import kstwo

        values = evidence.values
        if column is not None:
            values = np.nan_to_num(
                evidence.federation.dataset.column(column)[0][evidence.numbers], nan=np.inf
            )
        elif values is None:
            values = evidence.embedding.points[:, 0]
        pooled, others, gaps = np.sort(values), _others(evidence), []
        for positions in evidence.by_client():
            own = np.sort(values[positions])
            before = own.searchsorted(own, "left") / len(own) - pooled.searchsorted(
                own, "left"
            ) / len(pooled)
            after = own.searchsorted(own, "right") / len(own) - pooled.searchsorted(
                own, "right"
            ) / len(pooled)
            gaps.append(max(np.abs(before).max(), np.abs(after).max()))
        each = np.minimum(np.array(gaps) * len(pooled) / others, 1)
        effective = np.maximum(np.round(evidence.sizes * others / len(pooled)), 1)
        p_values = holm(kstwo.sf(each, effective))
        return result(each.max(), each, p_value=p_values.min(), p_values=p_values)

    return Measure(take=take)


@MEASURES.register(family="tests", paper="Gretton et al., 2012; Rahimi and Recht, 2007", basis=ROWS)
def mmd(waves: Count = 128) -> Measure:
    """The maximum mean discrepancy between each client's features and the others'.

    The kernel is Gaussian at the median distance, approximated by so many random `waves`, on up to
    20,000 rows. A client's p-value is that of the largest statistic under permutation.
    """

    def take(evidence: Evidence) -> Result:
        _others(evidence)
        chosen, draw = features.sample_of(len(evidence.owners), _MMD_ROWS), generator("waves")
        x = np.concatenate(list(features.vectors(evidence.rows[chosen], evidence.schema)))
        width = np.median(pdist(x[features.sample_of(len(x), 1000)])) or 1.0
        angles = x @ (draw.normal(size=(x.shape[1], waves)) / width).astype("f")
        mapped = np.hstack([np.cos(angles), np.sin(angles)]).astype(float) / np.sqrt(waves)
        mapped -= mapped.mean(0)
        owners = evidence.owners[chosen]
        sizes = np.bincount(owners, minlength=evidence.clients)
        effective = np.where(
            (sizes > 0) & (sizes < len(x)), sizes * (len(x) - sizes) / len(x), np.nan
        )

        def distances(owners: np.ndarray) -> np.ndarray:
            return np.asarray(
                np.linalg.norm(features.sums_by(owners, mapped, len(sizes)), axis=1) / effective
            )

        each = distances(owners)
        chances = np.array([distances(draw.permutation(owners)) for _ in range(_PERMUTATIONS)])
        largest = np.sort(np.nanmax(chances**2 * effective, axis=1))
        beyond = len(largest) - largest.searchsorted(
            np.nan_to_num(each**2 * effective) * (1 - 1e-9)
        )
        p_values = (1 + beyond) / (1 + len(largest))
        return result(
            np.nanmean(each),
            each,
            shuffled=np.nanmean(chances),
            p_value=p_values.min(),
            p_values=p_values,
        )

    return Measure(take=take)
