"""Which of a client's rows train, and which test."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unalike.core.errors import InputError
from unalike.core.seeds import GOLDEN, derive, hashed, mixed
from unalike.data.dataset import Dataset, Natural
from unalike.data.groups import Groups
from unalike.data.targets import mean_target

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")
_BINS = 10


class Sites(NamedTuple):
    """For each file or object: its client, and whether it is of an official test split."""

    ids: list[str]
    tested: list[bool]
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, names: Sequence[str], ids: Sequence[str]) -> "Sites":
        """By `names` such as north_train and north/test; without a test split, the clients `ids`.

        Validation rows test if no others do. A name like blood_test is no split, unless another
        is blood or says train.
        """
        parted = [split_in(name) for name in names]
        trained = any(split == "train" for split, _ in parted)
        splits = [split if trained or rest in ("", *names) else None for split, rest in parted]
        held = "test" if "test" in splits else "val"
        tested = [split == held for split in splits]
        if all(tested) or not any(tested):
            return cls.plain(ids)
        owners = [
            (rest or "train") if split else name
            for name, split, (_, rest) in zip(names, splits, parted, strict=True)
        ]
        listed = ", ".join(name for name, test in zip(names, tested, strict=True) if test)
        notes = [f"Kept for testing, as the name says: {listed}."]
        if held == "test" and "val" in splits:
            notes.append("The validation rows count as training rows.")
        return cls(owners, tested, tuple(notes))

    @classmethod
    def plain(cls, ids: Sequence[str]) -> "Sites":
        """Clients with no test split."""
        return cls(list(ids), [False] * len(ids))

    @classmethod
    def splits(cls, count: int) -> "Sites":
        """A training split, and a test split if there are two."""
        return cls(["train"] * count, [False, True][:count])

    def natural(self, sizes: Sequence[int]) -> Natural | None:
        """The clients in the order given, where each file or object has so many rows."""
        if not self.several:
            return None
        places = {name: k for k, name in enumerate(self.clients)}
        owners = np.repeat([places[name] for name in self.ids], sizes)
        held, names = np.repeat(self.tested, sizes), list(places)
        found = Natural.of(owners[~held], owners[held] if held.any() else None)
        return found._replace(ids=[names[int(k)] for k in found.ids])

    @property
    def clients(self) -> list[str]:
        """Each client once, in the order of their training rows."""
        return list(dict.fromkeys(self.ids[k] for k in np.argsort(self.tested, kind="stable")))

    @property
    def several(self) -> bool:
        """Whether more than one client trains."""
        return len({name for name, test in zip(self.ids, self.tested, strict=True) if not test}) > 1


def split_in(name: str) -> tuple[str | None, str]:
    """The split that a word of the name states, if any, and the name without that word."""
    pieces = re.split(r"([\W_]+)", name)
    for place in reversed(range(0, len(pieces), 2)):
        if split := SPLITS.get(pieces[place].lower()):
            rest = pieces[: place - 1] + pieces[place + 1 :] if place else pieces[2:]
            return split, "".join(rest)
    return None, name


def hold_out(
    groups: Groups, data: Dataset, fraction: float, *key: int | str
) -> tuple[Groups, Groups]:
    """Each client's rows as (kept, held out), with at least one kept.

    What a client holds out follows from its own rows and the `key`, so a real site can do the same.
    """
    rows, owners = groups.rows, groups.owners
    unused = np.zeros(len(rows), bool)
    if not fraction:
        return groups, Groups.empty(len(groups))
    seeds = mixed(derive(*key) + np.arange(len(groups), dtype=np.uint64) * GOLDEN)
    if data.overlap and data.groups is not None and data.times is not None:
        # Windows of one series overlap, whoever holds them. Those next to the test rows go unused.
        series, times = data.groups[rows], data.times[rows]
        held = _last(series, times, np.ones(len(rows)), fraction)
        first = np.full(series.max() + 1, np.inf)
        np.minimum.at(first, series[held], times[held])
        unused = ~held & (times >= first[series] - data.overlap)
    elif data.groups is not None:
        held = _whole_groups(groups, data.groups[rows], data.times, fraction, seeds)
    elif data.times is not None:
        held = _last(owners, data.times[rows], np.ones(len(rows)), fraction)
    else:
        held = _stratified(groups, _own_strata(groups, data), fraction, seeds)
    kept = groups.where(~held & ~unused)
    if (starved := (kept.sizes == 0) & (groups.sizes > 0)).any():
        raise InputError(
            f"Holding out the latest windows leaves client {starved.argmax()} none to train on. "
            "Use a shorter --window, fewer clients or --test-fraction 0."
        )
    return kept, groups.where(held)


def _last(owners: np.ndarray, order: np.ndarray, sizes: np.ndarray, fraction: float) -> np.ndarray:
    """Which items lie mostly in the last `fraction` of their owner's; never an owner's first."""
    lined = np.lexsort((order, owners))
    totals = np.bincount(owners, sizes)
    before = np.cumsum(sizes[lined]) - sizes[lined] - (np.cumsum(totals) - totals)[owners[lined]]
    held = np.zeros(len(owners), bool)
    held[lined] = (before > 0) & (
        before + sizes[lined] / 2 > (1 - fraction) * totals[owners[lined]]
    )
    return held


def _whole_groups(
    clients: Groups,
    groups: np.ndarray,
    times: np.ndarray | None,
    fraction: float,
    seeds: np.ndarray,
) -> np.ndarray:
    """A group is held out at every client or at none: the latest, if there are times."""
    _, first, member, sizes = np.unique(groups, True, True, True)
    order = _uniform(seeds, clients.sizes)[first]
    if times is not None:
        order = np.bincount(member, times[clients.rows]) / sizes
    held = _last(clients.owners[first], order, sizes, fraction)
    starved = np.bincount(clients.owners, ~held[member], len(clients)) == 0
    held[member[clients.starts[:-1][starved & (clients.sizes > 0)]]] = False
    return np.asarray(held[member])


def _uniform(seeds: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """So many numbers between 0 and 1 from each seed."""
    return np.asarray((hashed(seeds, counts, 0) >> 11) / 2.0**53)


def _own_strata(groups: Groups, data: Dataset) -> np.ndarray:
    """Each row's class, numbered as its client meets them; of a number, the client's decile."""
    owners = groups.owners
    if data.task in ("regression", "several"):
        ranks = np.empty(len(owners), np.int64)
        ranks[np.lexsort((mean_target(data.train.y)[groups.rows], owners))] = np.arange(len(owners))
        return np.asarray((ranks - groups.starts[owners]) * _BINS // groups.sizes[owners])
    cells = owners * (int(data.strata.max()) + 1) + data.strata[groups.rows]
    _, first, cell = np.unique(cells, return_index=True, return_inverse=True)
    return np.asarray(first[cell])


def _stratified(
    groups: Groups, strata: np.ndarray, fraction: float, seeds: np.ndarray
) -> np.ndarray:
    """Every so-manieth of rows lined up by class, so each class gives its share to within one."""
    sizes, owners = groups.sizes, groups.owners
    coin, start = _uniform(mixed(seeds), np.full(len(sizes), 2)).reshape(-1, 2).T
    # Rounding at random keeps the overall share right even if clients have two rows each.
    exact = sizes * fraction
    wanted = np.where(exact < 1, coin < exact, np.round(exact))
    wanted = np.minimum(wanted, np.maximum(sizes - 1, 0)).astype(np.int64)
    order = np.lexsort((_uniform(seeds, sizes), strata, owners))
    place = np.arange(len(owners)) - groups.starts[owners]
    offset = (start * sizes).astype(np.int64)[owners]
    held = np.zeros(len(owners), bool)
    held[order] = (place * wanted[owners] + offset) % sizes[owners] < wanted[owners]
    return held


def deal_like(
    train: Groups, strata: np.ndarray, test_strata: np.ndarray, draw: np.random.Generator
) -> Groups:
    """Deal every official test row to one client, so that each gets its own mix of classes."""
    classes = int(strata.max()) + 1
    holders = Groups.of(train.owners, strata[train.rows], classes)
    shuffled = draw.permutation(len(test_strata))
    tests = Groups.of(shuffled, test_strata[shuffled] + 1, classes + 1)
    owners = np.zeros(len(test_strata), np.int64)
    for stratum in range(-1, classes):
        rows = tests[stratum + 1]
        # A class that nobody trains on goes to all, by their size.
        among = holders[stratum] if stratum >= 0 and holders.sizes[stratum] else train.owners
        evenly = (np.arange(len(rows)) + draw.random()) * len(among) / max(len(rows), 1)
        owners[rows] = among[np.minimum(evenly.astype(np.int64), len(among) - 1)]
    return Groups.of(np.arange(len(owners)), owners, len(train))
