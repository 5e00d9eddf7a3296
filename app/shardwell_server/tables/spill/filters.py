"""Bloom filters over orders, so that a key which is not in a run seldom costs a read.

All of a key's bits lie in one cache line.
"""

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import BytesOut, Keys, KeysOut, inlined, kernel, mix
from shardwell.runtime.simd import address_of, uint64_at

LINE_WORDS = 8
_PROBES = 7


def words_for(keys: int, bits_per_key: int) -> int:
    return LINE_WORDS * (1 + keys * bits_per_key // (64 * LINE_WORDS))


def may_hold(words: NDArray[np.uint64], orders: NDArray[np.uint64]) -> NDArray[np.bool_]:
    _test(words, orders, passed := np.empty(orders.size, np.uint8))
    return passed.view(np.bool_)


@inlined
def line_of(address: int, words: int, order: np.uint64) -> int:
    chosen = (mix(~order) >> np.uint64(32)) * np.uint64(words // LINE_WORDS) >> np.uint64(32)
    return int(address + 8 * LINE_WORDS * np.int64(chosen))


@inlined
def passes(line: int, order: np.uint64) -> bool:
    bits, all_set = mix(order), np.uint64(1)
    for _ in range(_PROBES):
        all_set &= uint64_at(line)[bits & np.uint64(7)] >> (bits >> np.uint64(3) & np.uint64(63))
        bits >>= np.uint64(9)
    return bool(all_set)


@kernel
def add(words: KeysOut, orders: Keys) -> None:
    for i in range(orders.size):
        line, bits = uint64_at(line_of(address_of(words), words.size, orders[i])), mix(orders[i])
        for _ in range(_PROBES):
            line[bits & np.uint64(7)] |= np.uint64(1) << (bits >> np.uint64(3) & np.uint64(63))
            bits >>= np.uint64(9)


@kernel
def _test(words: Keys, orders: Keys, passed: BytesOut) -> None:
    for i in range(orders.size):
        passed[i] = passes(line_of(address_of(words), words.size, orders[i]), orders[i])
