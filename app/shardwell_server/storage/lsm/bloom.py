"""Blocked Bloom filters over sort keys, which let a lookup skip the runs that lack its key.

All bits of a key lie in one 64-byte cache line, so a test costs one cache miss. A filter is filled
once, while its run is written. After that, any number of threads may test it.
"""

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import BytesOut, Keys, KeysOut, inlined, kernel, mix
from shardwell.runtime.simd import address_of, uint64_at

LINE_WORDS = 8
_PROBES = 7  # each takes 9 bits of the hash: 3 choose a word of the line, and 6 a bit of the word


def words_for(key_count: int, bits_per_key: int) -> int:
    """Return the size of a filter for this many keys, in 64-bit words."""
    return LINE_WORDS * (1 + key_count * bits_per_key // (64 * LINE_WORDS))


def may_contain(words: NDArray[np.uint64], sort_keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
    matches = np.empty(sort_keys.size, np.uint8)
    _may_contain(words, sort_keys, matches)
    return matches.view(np.bool_)


@inlined
def line_of(address: int, words: int, sort_key: np.uint64) -> int:
    """Return the address of a key's cache line in the filter of `words` words at `address`."""
    line_number = (mix(~sort_key) >> np.uint64(32)) * np.uint64(words // LINE_WORDS) >> np.uint64(
        32
    )
    return int(address + 8 * LINE_WORDS * np.int64(line_number))


@inlined
def line_may_contain(line: int, sort_key: np.uint64) -> bool:
    """Return whether all of the key's bits are set in its cache line."""
    bits, all_set = mix(sort_key), np.uint64(1)
    for _ in range(_PROBES):
        all_set &= uint64_at(line)[bits & np.uint64(7)] >> (bits >> np.uint64(3) & np.uint64(63))
        bits >>= np.uint64(9)
    return bool(all_set)


@kernel
def add(words: KeysOut, sort_keys: Keys) -> None:
    for i in range(sort_keys.size):
        line = uint64_at(line_of(address_of(words), words.size, sort_keys[i]))
        bits = mix(sort_keys[i])
        for _ in range(_PROBES):
            line[bits & np.uint64(7)] |= np.uint64(1) << (bits >> np.uint64(3) & np.uint64(63))
            bits >>= np.uint64(9)


@kernel
def _may_contain(words: Keys, sort_keys: Keys, matches: BytesOut) -> None:
    for i in range(sort_keys.size):
        matches[i] = line_may_contain(
            line_of(address_of(words), words.size, sort_keys[i]), sort_keys[i]
        )
