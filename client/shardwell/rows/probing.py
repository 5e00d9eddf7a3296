"""Linear probing over 8-byte slots, for the hash indexes of shards and of a trainer's cache.

A slot has 32 bits of the key's hash (its *tag*), then its row number plus one. An empty slot is 0.
The tag alone gives a key's *home*, the slot at which probing starts.
"""

import numpy as np

from shardwell.runtime.jit import KeysOut, inlined
from shardwell.runtime.simd import LANES, first_with_high_word, uint64_at

ABSENT = -1


@inlined
def home_of(tag: np.uint64, size: int) -> int:
    """Return the slot at which probing for a tag starts, among `size` slots.

    It grows with the tag, so a range of tags can be scanned. It is the start of a cache line, so
    that most keys are found in one line.
    """
    return int(np.int64((tag * np.uint64(size)) >> np.uint64(32))) & -LANES


@inlined
def row_of(slot: np.uint64) -> int:
    return int(np.int64(slot & np.uint64(0xFFFFFFFF))) - 1  # ABSENT for an empty slot


@inlined
def guess_row(home: int, tag: np.uint64) -> int:
    """Return the row of the first slot that has this tag, in the two lines at the address `home`.

    Vector comparisons find it, with no branch per slot. The guess is seldom wrong, but the caller
    must compare the row's key. The slots must be followed by two lines of zeros.
    """
    lane, slots = first_with_high_word(home, tag), uint64_at(home)
    if lane == LANES and slots[LANES - 1] != 0:  # the line is full, so try the next
        lane += first_with_high_word(home + 8 * LANES, tag)
    return row_of(slots[lane])


@inlined
def delete_slot(slots: KeysOut, size: int, hole: int) -> None:
    """Empty the slot `hole` by backward-shift deletion, which needs no tombstones.

    A later slot moves into the hole if its probe sequence passes through it.
    """
    index = hole + 1 if hole + 1 < size else 0
    while slots[index] != 0:
        home = home_of(slots[index] >> np.uint64(32), size)
        if np.uint64(index - home) >= np.uint64(index - hole):  # unsigned, so a wrap is the longest
            slots[hole], hole = slots[index], index
        index = index + 1 if index + 1 < size else 0
    slots[hole] = 0
