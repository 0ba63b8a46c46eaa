"""Skews that decide how many rows each client has."""

from collections.abc import Callable

import numpy as np

from unalike.core.errors import InputError
from unalike.core.options import Count, NonNegative, Positive, Share
from unalike.measures.counts import quantity_level
from unalike.skews.fitting import apportion, dial
from unalike.skews.skew import MIN_SIZE, SKEWS, Deal, Skew, dirichlet_shares

TOLERANCE = 0.02


def _by_shares(shares: Callable[[Deal], np.ndarray], min_size: int) -> Skew:
    return Skew(quantity=lambda deal: apportion(shares(deal), len(deal.data)), min_size=min_size)


def _growing(name: str, log_size: Callable[[np.ndarray], np.ndarray], min_size: int) -> Skew:
    def sizes(deal: Deal) -> np.ndarray:
        logs = log_size(np.arange(1.0, deal.clients + 1))
        shares = np.exp(logs - logs.max())
        found = np.floor(shares / shares.sum() * len(deal.data) + 1e-9).astype(np.int64)
        found[-1] += len(deal.data) - found.sum()
        if name == "exponential" and found[0] < 1:
            raise InputError(
                f"exponential: {len(deal.data):,} rows leave the first of {deal.clients:,} clients "
                f"none. They serve up to {np.count_nonzero(found)} clients."
            )
        return found

    return Skew(quantity=sizes, min_size=min_size)


@SKEWS.register(family="quantity")
def quantity(level: Share = 0.5, min_size: Count = MIN_SIZE) -> Skew:
    """Reach a quantity `level`, the scaled Gini coefficient, with log-normal sizes."""

    def sizes(deal: Deal) -> np.ndarray:
        logs, spare = (
            deal.draw.normal(size=deal.clients),
            len(deal.data) - deal.clients * deal.min_size,
        )

        def make(strength: float) -> np.ndarray:
            steepness = 2 * strength / (1.001 - strength)
            return deal.min_size + apportion(np.exp(steepness * (logs - logs.max())), spare)

        return dial(make, quantity_level, level, "quantity:level", TOLERANCE)

    return Skew(quantity=sizes, min_size=min_size)


@SKEWS.register(family="quantity", paper="Li et al., 2022")
def quantity_dirichlet(alpha: Positive = 0.5, min_size: Count = MIN_SIZE) -> Skew:
    """Sizes follow a draw from Dir(alpha)."""
    return _by_shares(lambda deal: dirichlet_shares(alpha, deal.clients, deal.draw), min_size)


@SKEWS.register(family="quantity", paper="Jimenez et al., 2024")
def min_size_dirichlet(alpha: Positive = 0.5, min_size: Count = MIN_SIZE) -> Skew:
    """Sizes follow a draw from Dir(alpha), with small shares first raised to `min_size`."""

    def shares(deal: Deal) -> np.ndarray:
        return np.maximum(
            dirichlet_shares(alpha, deal.clients, deal.draw), deal.min_size / len(deal.data)
        )

    return _by_shares(shares, min_size)


@SKEWS.register(family="quantity")
def linear(min_size: Count = MIN_SIZE) -> Skew:
    """Client k's size grows as k, counting from 1. What rounding leaves goes to the largest."""
    return _growing("linear", np.log, min_size)


@SKEWS.register(family="quantity")
def square(min_size: Count = MIN_SIZE) -> Skew:
    """Client k's size grows as k². What rounding leaves goes to the largest."""
    return _growing("square", lambda k: 2 * np.log(k), min_size)


@SKEWS.register(family="quantity")
def exponential(min_size: Count = MIN_SIZE) -> Skew:
    """Client k's size grows as eᵏ. What rounding leaves goes to the largest."""
    return _growing("exponential", lambda k: k, min_size)


@SKEWS.register(family="quantity")
def lognormal(sigma: NonNegative = 1.0, min_size: Count = MIN_SIZE) -> Skew:
    """The logarithms of the sizes are normal, with deviation `sigma`."""

    def shares(deal: Deal) -> np.ndarray:
        logs = deal.draw.normal(0, sigma, deal.clients)
        return np.asarray(np.exp(logs - logs.max()))

    return _by_shares(shares, min_size)


@SKEWS.register(family="quantity")
def power_law(alpha: Positive = 1.5, min_size: Count = MIN_SIZE) -> Skew:
    """Sizes are Pareto: the share of clients above a size falls as size^−alpha."""

    def shares(deal: Deal) -> np.ndarray:
        logs = deal.draw.exponential(1 / alpha, deal.clients)
        return np.asarray(np.exp(logs - logs.max()))

    return _by_shares(shares, min_size)
