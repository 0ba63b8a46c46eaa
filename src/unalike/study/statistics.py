"""What a comparison's runs add up to."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95
_SHARE_OF_THE_FIRST = 0.95

Outcome = Mapping[str, Any]
"""One run's `summary`, `history` and `clients`."""


def margin(error: float, samples: int) -> float:
    """Half the width of the t interval of a mean with this standard error."""
    return float(stdtrit(samples - 1, (1 + CONFIDENCE) / 2) * error) if samples > 1 else math.nan


def scores(outcomes: Sequence[Outcome], key: str | None = None) -> np.ndarray:
    """Each run's last personal score, by default the main one; NaN for a run that failed."""
    found = []
    for summary in (outcome["summary"] for outcome in outcomes):
        own = (summary["personal"] or {}) if summary["status"] == "finished" else {}
        found.append(own.get(key or summary["score"]))
    return np.array(found, float)


def default_goal(first: Sequence[Outcome], higher_is_better: bool) -> float:
    mean = float(scores(first).mean())
    return mean * _SHARE_OF_THE_FIRST if higher_is_better else mean / _SHARE_OF_THE_FIRST


def row(
    outcomes: Sequence[Outcome],
    first: Sequence[Outcome] | None,
    goal: float,
    higher_is_better: bool,
) -> dict[str, Any]:
    """If any seed failed, the means are undefined: leaving it out would flatter the method."""
    summaries, own = [outcome["summary"] for outcome in outcomes], scores(outcomes)
    failed = [summary["status"] for summary in summaries if summary["status"] != "finished"]
    curves = [_curve(outcome) for outcome in outcomes]
    reached = np.mean([_reaching(curve, goal, higher_is_better) for curve in curves], axis=0)
    shortest = np.stack([curve[: min(map(len, curves))] for curve in curves])
    spent = [promise["epsilon"] for summary in summaries for promise in summary["privacy"]]
    found = {
        "runs": summaries,
        "status": failed[0] if failed else "finished",
        "failed": len(failed),
        "mean": own.mean(),
        "deviation": _deviation(own),
        "difference": None,
        "worst": scores(outcomes, "worst").mean(),
        "goal": goal,
        "to_goal": dict(
            zip(("rounds", "bytes", "simulated_seconds"), reached.tolist(), strict=True)
        ),
        "epsilon": max(math.inf if e is None else e for e in spent) if spent else None,
        "curve": dict(
            zip(
                ("rounds", "bytes", "simulated_seconds", "mean"),
                shortest.mean(0).T.tolist(),
                strict=True,
            )
        )
        | {"low": shortest[..., 3].min(0).tolist(), "high": shortest[..., 3].max(0).tolist()},
        "clients": [outcome["clients"] for outcome in outcomes],
    }
    if first is not None:
        gaps = own - scores(first)
        half = margin(_deviation(gaps) / math.sqrt(len(gaps)), len(gaps))
        found["difference"] = {
            "mean": gaps.mean(),
            "low": gaps.mean() - half,
            "high": gaps.mean() + half,
        }
    return found


def _deviation(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else math.nan


def _curve(outcome: Outcome) -> np.ndarray:
    """At each evaluation: the round, the bytes and the simulated seconds so far, and the score."""
    history, name = outcome["history"], outcome["summary"]["score"]
    costs = np.array(
        [[r[k] for k in ("bytes_up", "bytes_down", "simulated_seconds")] for r in history], float
    )
    costs = costs.reshape(-1, 3).cumsum(0)
    points = [
        (record["round"], up + down, seconds, record["personal"][name])
        for record, (up, down, seconds) in zip(history, costs, strict=True)
        if record.get("personal")
    ]
    return np.array(points, float).reshape(-1, 4)


def _reaching(curve: np.ndarray, goal: float, higher_is_better: bool) -> np.ndarray:
    there = curve[:, 3] >= goal if higher_is_better else curve[:, 3] <= goal
    return np.asarray(curve[there.argmax(), :3] if there.any() else np.full(3, math.nan))
