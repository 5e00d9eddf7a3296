"""A fingerprint of rows that depends on neither their order nor their shards."""

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import Int, Ints, Words, kernel, mix


def digest_rows(slab: NDArray[np.float32], rows: NDArray[np.int64]) -> int:
    """Return the sum, modulo 2**64, of a hash of each row's key, weights, state and counts."""
    return int(_sum_of_hashes(slab.reshape(-1).view(np.uint32), slab.shape[1], rows))


@kernel
def _sum_of_hashes(words: Words, width: Int, rows: Ints) -> np.uint64:
    """Hash and add up these `rows` of a flattened slab, which has `width` words per row."""
    total = np.uint64(0)
    for row in rows:
        state = np.uint64(width)
        for j in range(row * width, (row + 1) * width):
            state = mix(state ^ np.uint64(words[j]))
        total += state
    return total
