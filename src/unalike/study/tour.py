"""What `unalike demo` does."""

from typing import Any

SPLIT: dict[str, Any] = {"data": "digits", "skew": "dirichlet:alpha=0.3", "clients": 20}
COMPARISON: dict[str, Any] = SPLIT | {
    "method": ["fedavg", "scaffold", "fedadam", "ditto"],
    "model": "mlp:hidden=64",
    "rounds": 40,
    "cohort": 10,
    "batch_size": 10,
    "lr": 0.1,
}
