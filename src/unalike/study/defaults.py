"""Settings that follow from the size of the data when the user leaves them open."""

import math

import numpy as np

from unalike.core.model import Model
from unalike.study.settings import Experiment

BATCH_SIZES = (32, 256)
ROUNDS = (20, 100)
# The most steps in a client's epoch; and the steps in all, one after another, that a run aims at.
_STEPS_IN_AN_EPOCH, _STEPS = 100, 600
_FLOPS = 1e12


def batch_size(sizes: np.ndarray) -> int:
    """The smallest power of two with which a typical client's epoch stays short."""
    needed = 2 ** math.ceil(math.log2(_typical(sizes) / _STEPS_IN_AN_EPOCH))
    return int(np.clip(needed, *BATCH_SIZES))


def rounds(sizes: np.ndarray, settings: Experiment, model: Model) -> int:
    """Enough for clients with few rows to learn, unless that would be much work."""
    steps = settings.epochs * math.ceil(_typical(sizes) / (settings.batch_size or 1))
    rows = settings.epochs * sizes.mean() * (settings.cohort or len(sizes))
    affordable = _FLOPS / (3 * model.architecture.flops * rows)
    return int(np.clip(10 * math.ceil(min(_STEPS / steps, affordable) / 10), *ROUNDS))


def _typical(sizes: np.ndarray) -> float:
    """The size of the client that the mean row belongs to."""
    return float(sizes @ sizes / sizes.sum())
