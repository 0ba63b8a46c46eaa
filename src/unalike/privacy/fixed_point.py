"""Real numbers as 64-bit words that add up exactly, whatever masks are laid over them."""

import numpy as np

STEP = 2.0**-26
_ROOM = 2.0**62


def encode(values: np.ndarray, summands: int) -> np.ndarray | None:
    """The words, or None if a sum of `summands` such vectors could overflow.

    Values are rounded toward zero, so that a vector that was clipped stays within its bound.
    """
    steps = np.trunc(values.astype(np.float64) / STEP)
    if not np.abs(steps).max(initial=0) * summands < _ROOM:
        return None
    return steps.astype(np.int64).view(np.uint64)


def decode(words: np.ndarray) -> np.ndarray:
    return words.view(np.int64) * STEP
