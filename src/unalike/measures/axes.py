"""The axes that only some data has: modality, time, place and participation."""

import itertools
import math

import numpy as np
from scipy.spatial import KDTree

from unalike.core.options import Count
from unalike.core.seeds import generator
from unalike.data.coordinates import coordinates, regions
from unalike.measures import counts, distances, features
from unalike.measures.evidence import (
    MEASURES,
    ROWS,
    RUN,
    Evidence,
    Measure,
    Result,
    Unavailable,
    result,
)
from unalike.measures.information import dependence, joint, quantile_bins

PERIODS, REGIONS = 10, 16
_SHUFFLES = 199


def modalities_held(evidence: Evidence) -> np.ndarray:
    """For each row and modality, whether it has any value but zero."""
    if not evidence.schema.views:
        raise Unavailable("This measure needs data with several modalities.")
    size, views = max(2**22 // evidence.schema.shape[0], 1), [view for _, view in evidence.views()]
    pieces = (evidence.rows[start : start + size].x for start in range(0, len(evidence.rows), size))
    return np.concatenate([np.stack([x[:, v].any(1).numpy() for v in views], 1) for x in pieces])


def periods(evidence: Evidence, column: str | None = None) -> np.ndarray:
    return quantile_bins(_times(evidence, column), PERIODS)


def places(evidence: Evidence, columns: str | None = None) -> np.ndarray:
    if columns is None and "place" not in evidence.context:
        raise Unavailable("This measure needs coordinates: spatial:columns='lat,lon'.")
    data = evidence.federation.dataset
    return (evidence.context["place"] if columns is None else coordinates(data, columns))[
        evidence.numbers
    ]


def _times(evidence: Evidence, column: str | None) -> np.ndarray:
    if column is not None:
        return coordinates(evidence.federation.dataset, column)[evidence.numbers, 0]
    if "time" not in evidence.context:
        raise Unavailable("This measure needs times: --time-column, or temporal:column=NAME.")
    return np.asarray(evidence.context["time"][evidence.numbers])


@MEASURES.register(family="axes", paper="Kornblith et al., 2019", basis=ROWS)
def modality() -> Measure:
    """The level of the modalities held, and each modality's own feature level.

    Also, as spreads over clients: how alike two modalities are (linear CKA of their principal
    components, averaged over pairs), and each one's importance (the share of its variance that
    lies between classes).
    """

    def take(evidence: Evidence) -> Result:
        held, own = modalities_held(evidence), evidence.by_client()
        points, found = [], {}
        for (name, view), has in zip(evidence.views(), held.T, strict=True):
            points.append(features.embed(evidence.rows, evidence.schema, view=view).points)
            if not has.any():
                continue
            labels = evidence.labels[has]
            cells = features.cells(
                features.embed(evidence.rows[has], evidence.schema, labels, view)
            )
            shares = [
                _between_classes(points[-1][rows[has[rows]]], evidence.labels[rows[has[rows]]])
                for rows in own
            ]
            apart = dependence(evidence.owners[has], cells, labels).level
            found[name] = {"feature_level": apart, "importance": _spread(shares)}
        pairs = list(itertools.combinations(range(len(points)), 2))
        alike = [
            _defined(
                [
                    cka(points[a][both], points[b][both])
                    for a, b in pairs
                    for both in [rows[held[rows, a] & held[rows, b]]]
                ]
            )
            for rows in own
        ]
        level = dependence(evidence.owners, joint(*held.T.astype(int))).to_dict()
        return result(
            level.pop("level"),
            **level,
            modalities=found,
            correlation=_spread([float(np.mean(each or np.nan)) for each in alike]),
        )

    return Measure(take=take)


def cka(a: np.ndarray, b: np.ndarray) -> float:
    """Linear centred kernel alignment of two descriptions of the same rows."""
    if len(a) < 2:
        return math.nan
    a, b = (x.astype(float) - x.mean(0) for x in (a, b))
    scale = np.linalg.norm(a.T @ a) * np.linalg.norm(b.T @ b)
    return float(np.square(a.T @ b).sum() / scale) if scale else math.nan


@MEASURES.register(family="axes", basis=ROWS)
def temporal(column: str | None = None) -> Measure:
    """The level over ten periods: whether clients' rows date from different times.

    `drift` is the level of the label over those periods, within each client. `autocorrelation` is
    that of one row's target with the next one's; for classes, how often they agree beyond chance.
    """

    def take(evidence: Evidence) -> Result:
        times, bins = _times(evidence, column), periods(evidence, column)
        level = dependence(evidence.owners, bins).to_dict()
        drift = dependence(bins, evidence.labels, evidence.owners)
        series = (rows[np.argsort(times[rows], kind="stable")] for rows in evidence.by_client())
        each = [_autocorrelation(evidence, rows) for rows in series]
        width = evidence.table.shape[1]
        mixes = np.bincount(joint(bins) * width + evidence.labels, minlength=len(set(bins)) * width)
        return result(
            level.pop("level"),
            **level,
            drift={"level": drift.level, "p_value": drift.p_value},
            autocorrelation=result(np.mean(_defined(each) or np.nan), each),
            counts=mixes.reshape(-1, width),
        )

    return Measure(take=take)


@MEASURES.register(family="axes", paper="Moran, 1950", basis=ROWS)
def spatial(columns: str | None = None, neighbours: Count = 4) -> Measure:
    """The level over 16 regions, and Moran's I: whether nearby clients have like classes.

    A client lies at the mean of its rows' coordinates, and its nearest `neighbours` count equally.
    """

    def take(evidence: Evidence) -> Result:
        where, draw = places(evidence, columns), generator("shuffles")
        level = dependence(evidence.owners, regions(where, REGIONS)).to_dict()
        moran: Result = result(math.nan)
        if (count := min(neighbours, evidence.clients - 1)) > 0:
            centres = (
                features.sums_by(evidence.owners, where, evidence.clients) / evidence.sizes[:, None]
            )
            near = KDTree(centres).query(centres, count + 1)[1]
            itself = near == np.arange(len(near))[:, None]
            near = np.take_along_axis(near, np.argsort(itself, axis=1, kind="stable")[:, :count], 1)
            mixes = evidence.table / evidence.sizes[:, None]
            mixes = (mixes - mixes.mean(0)) / (np.sqrt(mixes.var(0).sum()) or np.nan)

            def local(z: np.ndarray) -> np.ndarray:
                return np.asarray((z * z[near].mean(1)).sum(1))

            chances = [local(draw.permutation(mixes)).mean() for _ in range(_SHUFFLES)]
            beyond = sum(not chance < local(mixes).mean() - 1e-12 for chance in chances)
            moran = result(
                local(mixes).mean(), local(mixes), p_value=(1 + beyond) / (1 + _SHUFFLES)
            )
        return result(level.pop("level"), **level, morans_i=moran)

    return Measure(take=take)


@MEASURES.register(family="axes", basis=RUN)
def participation() -> Measure:
    """How unevenly clients took part in a run: a level, 0 under uniform cohorts, and the Gini.

    `label_distance` is the Hellinger distance between the classes that trained and all classes.
    """

    def take(evidence: Evidence) -> Result:
        if evidence.attended is None or not evidence.attended[0].any():
            raise Unavailable("participation needs a run in which clients trained.")
        attended, rounds = evidence.attended
        draw, clients, total = generator("shuffles"), len(attended), int(attended.sum())

        def shortfall(times: np.ndarray) -> float:
            return math.log2(clients) - float(counts.entropy(times))

        # A client can come once a round, unless the run was asynchronous.
        seats = np.full(clients, max(rounds, int(attended.max())))
        chances = [
            shortfall(draw.multivariate_hypergeometric(seats, total)) for _ in range(_SHUFFLES)
        ]
        bits = max(shortfall(attended) - float(np.mean(chances)), 0.0)
        room = math.log2(clients) - math.log2(max(total / seats[0], 1)) - float(np.mean(chances))
        trained, held = attended @ evidence.table, evidence.table.sum(0)
        return result(
            min(bits / room, 1.0) if room > 1e-9 else 0.0,
            attended,
            p_value=(1 + sum(chance >= shortfall(attended) - 1e-12 for chance in chances))
            / (1 + _SHUFFLES),
            bits=bits,
            gini=counts.quantity_level(attended),
            label_distance=distances.hellinger_distance(trained / trained.sum(), held / held.sum()),
        )

    return Measure(take=take)


def _autocorrelation(evidence: Evidence, rows: np.ndarray) -> float:
    if evidence.values is not None:
        centred = evidence.values[rows] - evidence.values[rows].mean()
        return float(centred[1:] @ centred[:-1] / (centred @ centred or np.nan))
    labels = evidence.labels[rows]
    chance = float(np.square(np.bincount(labels) / len(labels)).sum())
    return (
        float((np.mean(labels[1:] == labels[:-1]) - chance) / (1 - chance))
        if chance < 1
        else math.nan
    )


def _between_classes(points: np.ndarray, labels: np.ndarray) -> float:
    if len(points) < 2:
        return math.nan
    points, sizes = points.astype(float) - points.mean(0), np.maximum(np.bincount(labels), 1)
    between = (np.square(features.sums_by(labels, points, len(sizes))).sum(1) / sizes).sum()
    return float(between / (np.square(points).sum() or np.nan))


def _defined(values: list[float]) -> list[float]:
    return [value for value in values if not math.isnan(value)]


def _spread(values: list[float]) -> Result:
    return result(np.std(_defined(values) or np.nan), [float(value) for value in values])
