"""Large arrays live in a temporary file, and are mapped into memory."""

import math
import tempfile

import numpy as np

from unalike.data.downloads import cache

IN_MEMORY_BYTES = 2**30


def allocate(shape: tuple[int, ...], dtype: np.dtype | type) -> np.ndarray:
    """An array to fill. Its file, if it has one, has no name and goes when the array does."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    # The system's temporary folder is often itself in memory.
    cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache()) as file:
        return np.memmap(file, dtype, "w+", shape=shape)
