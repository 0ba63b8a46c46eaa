"""Which of a client's rows train, and which test."""

import numpy as np

from unalike.data.groups import Groups


def hold_out(
    groups: Groups, strata: np.ndarray, fraction: float, draw: np.random.Generator
) -> tuple[Groups, Groups]:
    """Each client's rows as (kept, held out), stratified, with at least one kept.

    Rows are lined up by class and every so-manieth is taken, so each class gives its share to
    within one row.
    """
    sizes, owners = groups.sizes, groups.owners
    # Rounding at random keeps the overall share right even if clients have two rows each.
    exact = sizes * fraction
    wanted = np.where(exact < 1, draw.random(len(sizes)) < exact, np.round(exact))
    wanted = np.minimum(wanted, np.maximum(sizes - 1, 0)).astype(np.int64)
    order = np.lexsort((draw.random(len(owners)), strata[groups.rows], owners))
    place = np.arange(len(owners)) - groups.starts[owners]
    offset = draw.integers(np.maximum(sizes, 1))[owners]
    held = np.zeros(len(owners), bool)
    held[order] = (place * wanted[owners] + offset) % sizes[owners] < wanted[owners]
    return groups.where(~held), groups.where(held)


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
