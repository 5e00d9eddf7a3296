"""How kernels find the rows of a slab: through a descriptor, an int64 array at a fixed address."""

import numpy as np
from numpy.typing import NDArray

KEY_WORDS = 2  # a row starts with its key, as two 32-bit words
PREFETCH_ROWS = 16  # how far ahead a loop over random rows prefetches, so that misses overlap

# The fields that every descriptor starts with.
SLAB = 0  # the address of the first row
WORDS = 1  # 32-bit words from one row number to the next


def descriptor_of(matrix: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return the descriptor of a matrix of rows, which the caller must keep alive."""
    return np.array([matrix.ctypes.data, matrix.shape[1]], np.int64)
