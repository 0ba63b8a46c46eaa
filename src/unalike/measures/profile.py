"""A federation's profile."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from unalike.core.errors import InputError
from unalike.core.seeds import generator
from unalike.data.federation import Federation
from unalike.measures import counts

PERMUTATIONS = 199


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Profile:
    """How unalike the clients are.

    Attributes:
        table: The rows of each class (columns) that each client (rows) has.
    """

    ids: list[str]
    class_names: list[str]
    table: np.ndarray
    label: dict[str, float]
    quantity: dict[str, float]

    def __repr__(self) -> str:
        levels = f"label {self.label['level']:.3f}, quantity {self.quantity['level']:.3f}"
        return f"Profile({len(self.ids):,} clients; {levels})"

    def to_dict(self) -> dict[str, Any]:
        """The profile as plain values, ready for JSON."""
        return {
            "format": 1,
            "clients": len(self.ids),
            "rows": int(self.table.sum()),
            "classes": len(self.class_names),
            "ids": self.ids,
            "sizes": self.table.sum(1).tolist(),
            "label": self.label,
            "quantity": self.quantity,
            "class_names": self.class_names,
            "counts": self.table.tolist(),
        }


def measure(federation: Federation) -> Profile:
    """Measure all of each client's rows, less those of an official test split."""
    if not isinstance(federation, Federation):
        raise InputError("measure takes a Federation: call split on the data first.")
    data, members = federation.dataset, federation.members
    strata, width = data.strata[members.rows], len(data.strata_names)
    cells = members.owners * width

    def tabulate(strata: np.ndarray) -> np.ndarray:
        return np.bincount(cells + strata, minlength=len(members) * width).reshape(-1, width)

    table, draw = tabulate(strata), generator("permutations")
    shuffled = [counts.information(tabulate(draw.permutation(strata))) for _ in range(PERMUTATIONS)]
    as_large = np.count_nonzero(np.array(shuffled) >= counts.information(table) - 1e-12)
    label = {
        "level": counts.label_level(table),
        "p_value": (1 + int(as_large)) / (1 + PERMUTATIONS),
        "hellinger": counts.mean_hellinger(table),
        "jensen_shannon": counts.mean_jensen_shannon(table),
    }
    held = [stratum for stratum in data.strata_order if table[:, stratum].any()]
    return Profile(
        ids=federation.ids,
        class_names=[data.strata_names[stratum] for stratum in held],
        table=table[:, held],
        label=label,
        quantity={"level": counts.quantity_level(members.sizes)},
    )
