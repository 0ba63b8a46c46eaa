"""What one site gains by federating, with an interval that claims no more than its rows allow."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, ValidationError

from unalike.backends.sites.backend import SiteBackend
from unalike.core.seeds import generator
from unalike.core.setup import Task
from unalike.data.federation import Federation
from unalike.engine.scoring import ByRow, Evidence
from unalike.study import statistics
from unalike.study.simulation import Simulation

_RESAMPLES = 60
# An interval within this share of the score, each way, is no difference.
_NEGLIGIBLE = 0.01


class _Gain(BaseModel):
    """As a real site states it."""

    alone: float | None = None
    federated: float | None = None
    gain: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: Literal["gains", "loses", "no difference", "can't tell"] = "can't tell"


def evidence_of(built: Simulation) -> Mapping[int, Any]:
    """What clients said at the last evaluation. Real sites keep it, and give a token for it."""
    if not isinstance(backend := built.backend, SiteBackend):
        return built.rounds.evidence
    letter = {"ask": "keep", "round": built.server.round}
    kept = backend.tell(dict.fromkeys(range(len(built.federation)), letter))
    return {k: kept.get(k, {}).get("token") for k in range(len(built.federation))}


def of_sites(
    alone: Simulation, pairs: Sequence[tuple[Mapping[int, Any], Mapping[int, Any]]]
) -> list[dict[str, Any]]:
    """Each site's gain, from the evidence of training alone and federated in each split."""
    own = [[(a[k], b[k]) for a, b in pairs] for k in range(len(alone.federation))]
    if not isinstance(backend := alone.backend, SiteBackend):
        task = alone.server.setup.task
        return [gain(task, alone.federation, k, each) for k, each in enumerate(own)]
    letters = [{"ask": "gain", "pairs": [pair for pair in each if all(pair)]} for each in own]
    found = [_Gain() for _ in own]
    for site, answer in backend.tell(dict(enumerate(letters))).items():
        with contextlib.suppress(ValidationError):
            found[site] = _Gain.model_validate(answer)
    return [each.model_dump() for each in found]


def gain(
    task: Task, federation: Federation, client: int, pairs: Sequence[tuple[Evidence, Evidence]]
) -> dict[str, Any]:
    """One site's gain, from what it said of its test rows, alone and federated, in each split."""
    rows_in = ByRow(task).rows
    pairs = [pair for pair in pairs if rows_in(pair[0])]
    if not pairs:
        return _Gain().model_dump()
    both = np.array([[task.main(evidence) for evidence in pair] for pair in pairs])
    gains = (both[:, 1] - both[:, 0]) * (1 if task.higher_is_better else -1)
    tested, rows = rows_in(pairs[0][0]), int(federation.members.sizes[client])
    draws = torch.as_tensor(
        generator("resamples", client).integers(tested, size=(_RESAMPLES, tested))
    )
    first, second = (
        [task.main({k: v[at] for k, v in side.items()}) for at in draws] for side in pairs[0]
    )
    scale = 1.0 if task.higher_is_better else abs(both[:, 0].mean())
    # Two models that agree on every test row may still differ on the next.
    of_rows = max(float(np.var(np.subtract(second, first))), (scale / tested) ** 2 / 4)
    of_splits = float(gains.var(ddof=1)) if len(gains) > 1 else math.nan
    if (
        federation.dataset.test is not None or federation.dataset.times is not None
    ):  # the same test rows
        variance = of_splits / len(gains) + of_rows
    else:  # splits share rows, for which Nadeau and Bengio's correction allows
        variance = max(
            of_splits * (1 / len(gains) + tested / max(rows - tested, 1)), of_rows * tested / rows
        )
    half = statistics.margin(math.sqrt(variance), len(gains))
    low, high = gains.mean() - half, gains.mean() + half
    verdict = "gains" if low > 0 else "loses" if high < 0 else "can't tell"
    if max(-low, high) <= _NEGLIGIBLE * scale:
        verdict = "no difference"
    found = {
        "alone": both[:, 0].mean(),
        "federated": both[:, 1].mean(),
        "gain": gains.mean(),
        "low": low,
        "high": high,
    }
    return {key: float(value) for key, value in found.items()} | {"verdict": verdict}
