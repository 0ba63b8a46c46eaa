"""How much knowing a row's client says of it, beyond what chance would give."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from unalike.core.seeds import generator

# Fewer permutations are drawn of more rows.
_PERMUTATIONS, _ROWS_PERMUTED = (39, 199), 15_000_000
# So many of them give each client's own share of chance.
_BY_CLIENT = 10
# Where clients hardly ever have two comparable rows, a level would be all noise. Its denominator is
# therefore never taken to be under so many bits.
_LEAST_ROOM = 0.5


class Dependence(NamedTuple):
    """In bits for each row.

    Attributes:
        information: I(client; cell | given).
        chance: Its mean when cells are shuffled among rows that agree in what is given.
        entropy: H(cell | given).
        clients: Each client's own information, less its chance.
    """

    information: float
    chance: float
    entropy: float
    p_value: float
    clients: np.ndarray

    @property
    def bits(self) -> float:
        return max(self.information - self.chance, 0.0)

    @property
    def room(self) -> float:
        return max(self.entropy - self.chance, min(_LEAST_ROOM, self.entropy), 1e-9)

    @property
    def level(self) -> float:
        return min(self.bits / self.room, 1.0)

    def to_dict(self) -> dict[str, object]:
        return {
            "level": self.level,
            "p_value": self.p_value,
            "bits": self.bits,
            "clients": np.clip(self.clients / self.room, 0, 1).tolist(),
        }


def dependence(
    owners: np.ndarray,
    cells: np.ndarray,
    given: np.ndarray | None = None,
    permutations: int | None = None,
) -> Dependence:
    """From each row's client, cell and stratum. It needs only the counts of their combinations."""
    rows, draw = len(owners), generator("permutations")
    given = np.zeros(rows, np.int64) if given is None else joint(given)
    order = np.lexsort((cells, owners, given))
    owners, cells, given = owners[order], cells[order], given[order]
    width, sizes = int(cells.max()) + 1, np.bincount(owners)
    groups, kinds = joint(given, owners), given * width + cells
    totals, group_sizes = np.bincount(given), np.bincount(groups)
    holders = np.zeros(len(group_sizes), np.int64)
    holders[groups] = owners
    surprise = -np.log2(np.bincount(kinds)[kinds] / totals[given])
    entropy, starts = float(surprise.mean()), groups * width
    nlogn = xlogy(np.arange(group_sizes.max() + 1), np.arange(group_sizes.max() + 1)) / math.log(2)
    spread = np.bincount(holders, nlogn[group_sizes])

    def information(arrangement: np.ndarray, *, by_client: bool = False) -> np.ndarray:
        keys, counts = _counted(starts + cells[arrangement], len(group_sizes) * width)
        if not by_client:
            return np.asarray(entropy + (nlogn[counts].sum() - spread.sum()) / rows)
        sure = np.bincount(holders[keys // width], nlogn[counts], len(sizes)) - spread
        return np.asarray(
            (np.bincount(owners, surprise[arrangement]) + sure) / np.maximum(sizes, 1)
        )

    def shuffle() -> np.ndarray:
        order = draw.permutation(rows)
        return order if len(totals) == 1 else order[np.argsort(small[order], kind="stable")]

    small = given.astype(np.min_scalar_type(len(totals)))  # NumPy sorts these in linear time
    count = permutations or int(np.clip(_ROWS_PERMUTED // rows, *_PERMUTATIONS))
    found, each = float(information(np.arange(rows))), information(np.arange(rows), by_client=True)
    chances = []
    for turn in range(count):
        chances.append(float(information(arrangement := shuffle())))
        if turn < _BY_CLIENT:
            each -= information(arrangement, by_client=True) / min(count, _BY_CLIENT)
    p_value = (1 + sum(chance >= found - 1e-12 for chance in chances)) / (1 + count)
    return Dependence(found, float(np.mean(chances)), entropy, p_value, each)


def joint(*columns: np.ndarray) -> np.ndarray:
    """One number from 0 for each combination of values that occurs."""
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        codes = np.unique(codes * (int(column.max()) + 1) + column, return_inverse=True)[1]
    return codes


def quantile_bins(values: np.ndarray, bins: int) -> np.ndarray:
    """Each value's bin, of about equal ones; a missing value gets one more."""
    edges = np.unique(np.nanquantile(values, np.linspace(0, 1, bins + 1)[1:-1]))
    return np.where(np.isnan(values), len(edges) + 1, np.searchsorted(edges, values))


def _counted(keys: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    if bound > 8 * len(keys):
        return np.unique(keys, return_counts=True)
    return np.arange(bound), np.bincount(keys, minlength=bound)
