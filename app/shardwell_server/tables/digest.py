"""A fingerprint of rows that depends on neither their order nor their shards."""

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import Int, Words, kernel, mix


def digest_rows(rows: NDArray[np.float32]) -> int:
    """The sum, modulo 2**64, of a hash of each row's bits: key, weights and state."""
    return int(_sum_of_hashes(rows.reshape(-1).view(np.uint32), rows.shape[1]))


@kernel
def _sum_of_hashes(words: Words, width: Int) -> np.uint64:
    total = np.uint64(0)
    for start in range(0, words.size, width):
        state = np.uint64(width)
        for j in range(start, start + width):
            state = mix(state ^ np.uint64(words[j]))
        total += state
    return total
