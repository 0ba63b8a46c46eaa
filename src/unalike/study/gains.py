"""What one site gains by federating, with an interval that claims no more than its rows allow."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from unalike.core.seeds import generator
from unalike.core.setup import Task
from unalike.data.federation import Federation
from unalike.engine.evaluation import Evidence, rows_in
from unalike.study import statistics

_RESAMPLES = 60
# An interval within this share of the score, each way, is no difference.
_NEGLIGIBLE = 0.01


def gain(
    task: Task, federation: Federation, client: int, pairs: Sequence[tuple[Evidence, Evidence]]
) -> dict[str, Any]:
    """One site's gain, from what it said of its test rows, alone and federated, in each split."""
    pairs = [pair for pair in pairs if rows_in(pair[0])]
    if not pairs:
        return dict.fromkeys(("alone", "federated", "gain", "low", "high")) | {
            "verdict": "can't tell"
        }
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
