"""Skews that assign rows by their label."""

from typing import Literal

import numpy as np

from unalike.core.errors import InputError
from unalike.core.options import Count, Positive
from unalike.skews.skew import SKEWS, Skew, apportion, by_counts


@SKEWS.register(family="label")
def iid(min_size: Count = 2) -> Skew:
    """Shuffle the rows and deal them evenly."""

    def assign(strata: np.ndarray, clients: int, draw: np.random.Generator) -> np.ndarray:
        return draw.permutation(len(strata)) % clients

    return Skew(assign=assign, min_size=min_size)


@SKEWS.register(family="label", paper="Yurochkin et al., 2019; Hsu et al., 2019")
def dirichlet(
    alpha: Positive = 0.5,
    by: Literal["class", "client"] = "class",
    balance: bool = False,
    min_size: Count = 2,
) -> Skew:
    """Share each class over the clients by a draw from Dir(alpha); a smaller alpha skews more.

    Sizes then differ too. With `balance`, a client that has its even share of rows gets no further
    class, as in NIID-Bench. With `by=client`, clients of equal size each draw their mix of classes
    from Dir(alpha · prior).
    """
    if balance and by == "client":
        raise InputError("dirichlet: balance applies to by=class; by=client has equal sizes.")

    def assign(strata: np.ndarray, clients: int, draw: np.random.Generator) -> np.ndarray:
        totals = np.bincount(strata)
        if by == "client":
            mixes = log_dirichlet(np.tile(alpha * totals / len(strata), (clients, 1)), draw)
            return by_counts(strata, _fill(mixes, totals, draw), draw)
        counts = np.zeros((clients, len(totals)), np.int64)
        sizes = np.zeros(clients, np.int64)
        for stratum, total in enumerate(totals):
            logs = log_dirichlet(np.full(clients, alpha), draw)
            if balance:
                logs[sizes >= len(strata) / clients] = -np.inf
            counts[:, stratum] = apportion(np.exp(logs - logs.max()), total)
            sizes += counts[:, stratum]
        return by_counts(strata, counts, draw)

    return Skew(assign=assign, min_size=min_size)


@SKEWS.register(family="label", paper="McMahan et al., 2017")
def shards(per_client: Count = 2, min_size: Count = 2) -> Skew:
    """Sort the rows by label, cut them into equal shards, and deal each client `per_client`."""

    def assign(strata: np.ndarray, clients: int, draw: np.random.Generator) -> np.ndarray:
        count, rows = clients * per_client, len(strata)
        if count > rows:
            raise InputError(f"shards: {rows:,} rows cannot be cut into {count:,} shards.")
        owners = np.empty(rows, np.int64)
        holders = draw.permutation(count) % clients
        owners[np.lexsort((draw.random(rows), strata))] = holders[np.arange(rows) * count // rows]
        return owners

    return Skew(assign=assign, min_size=min_size)


@SKEWS.register(family="label", paper="Li et al., 2022")
def pathological(classes: Count = 1, min_size: Count = 2) -> Skew:
    """Each client holds exactly `classes` classes; a class is divided evenly among its holders."""

    def assign(strata: np.ndarray, clients: int, draw: np.random.Generator) -> np.ndarray:
        totals = np.bincount(strata)
        if classes > len(totals):
            raise InputError(f"pathological: the data has {len(totals)} classes, not {classes}.")
        seats = _seats(totals, clients, classes, draw)
        held = np.zeros((clients, len(totals)), bool)
        load = np.zeros(clients)
        for stratum in np.argsort(-seats, kind="stable"):
            # Those with the fewest classes so far take the next, so that all end with as many.
            holders = np.argsort(load + draw.random(clients))[: seats[stratum]]
            held[holders, stratum] = True
            load[holders] += 1
        counts = np.zeros(held.shape, np.int64)
        for stratum in np.flatnonzero(seats):
            counts[:, stratum] = apportion(held[:, stratum].astype(float), totals[stratum])
        return by_counts(strata, counts, draw)

    return Skew(assign=assign, min_size=min_size)


def log_dirichlet(alpha: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    """The logarithm of a Dirichlet draw, up to a constant. It cannot underflow at a tiny alpha."""
    return np.log(draw.gamma(alpha + 1)) - draw.exponential(size=alpha.shape) / alpha


def _fill(log_mixes: np.ndarray, totals: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    """Counts for clients of equal size that draw from their mixes, among the classes left."""
    clients = len(log_mixes)
    room = apportion(np.ones(clients), totals.sum())
    counts, left = np.zeros(log_mixes.shape, np.int64), totals.copy()
    for _ in totals:  # each pass fills every client or uses up a class
        if not room.any():
            break
        logs = np.where(left > 0, log_mixes, -np.inf)
        mixes = np.exp(logs - logs.max(1, keepdims=True))
        asked = draw.multinomial(room, mixes / mixes.sum(1, keepdims=True))
        for stratum in np.flatnonzero(asked.sum(0) > left):
            asked[:, stratum] = apportion(asked[:, stratum], left[stratum])
        counts, room, left = counts + asked, room - asked.sum(1), left - asked.sum(0)
    return counts


def _seats(totals: np.ndarray, clients: int, each: int, draw: np.random.Generator) -> np.ndarray:
    """How many clients hold each class: as even as can be, and never more than it has rows."""
    limits, wanted = np.minimum(totals, clients), clients * each
    if limits.sum() < wanted:
        raise InputError(
            f"pathological: the classes have too few rows for {clients:,} clients to hold "
            f"{each} each. Ask for fewer clients or classes."
        )
    owner = np.repeat(np.arange(len(totals)), limits)
    turn = np.arange(len(owner)) - np.repeat(np.cumsum(limits) - limits, limits)
    taken = np.lexsort((draw.random(len(totals))[owner], turn))[:wanted]
    return np.bincount(owner[taken], minlength=len(totals))
