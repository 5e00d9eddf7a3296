"""Finds a key's row: open addressing, in partitions that grow one at a time.

A slot is 8 bytes: 32 bits of the key's hash (its tag), then its row number plus one. The key
itself is stored once, in the row, and every match is checked against it, so keys never collide.
A tag alone gives a slot's position, so a partition is rebuilt without reading any row.

The partitions' sizes are staggered. They therefore fill up at different times, which keeps each
pause short and the bytes per row level.

A key's partition and tag are together its position. That never changes, so a walk through the
positions meets every key that stays exactly once, however rows come, go and move meanwhile.
"""

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime import buffers
from shardwell.runtime.jit import (
    Bits,
    Int,
    Ints,
    IntsOut,
    Keys,
    KeysOut,
    MatrixOut,
    Words,
    WordsOut,
    inlined,
    kernel,
    mix,
)
from shardwell.runtime.simd import (
    LANES,
    address_of,
    copy_floats,
    first_with_high_word,
    prefetch,
    prefetch_bytes,
    row_address,
    uint64_at,
)
from shardwell.runtime.threads import in_parts

KEY_WORDS = 2  # a row starts with its key, as two 32-bit words
ABSENT = -1

_PARTITION_BITS = 8
_PARTITIONS = 1 << _PARTITION_BITS
POSITIONS = _PARTITIONS << 32
_LOAD_MAX = 0.8
_GROWTH = 1.25
_FIRST_SIZES = 16 * _GROWTH ** (np.arange(_PARTITIONS) / _PARTITIONS)
_MAPPED_SLOTS_MIN = 256  # or the allocator would keep what they outgrow
_AHEAD = 24  # keys whose cache misses overlap


class Index:
    def __init__(self, salt: int) -> None:
        # Results do not depend on it, and without it chosen keys could make probing quadratic.
        self._salt = np.uint64(salt)
        self._sizes = _FIRST_SIZES.astype(np.int64)
        self._used = np.zeros(_PARTITIONS, np.int64)
        self._partitions = [_zeroed_slots(size) for size in self._sizes]
        self._addresses = np.array([each.ctypes.data for each in self._partitions], np.int64)

    @property
    def nbytes(self) -> int:
        return 8 * int(self._sizes.sum())

    def find(
        self, keys: NDArray[np.uint64], slab: NDArray[np.float32], out: NDArray[np.float32]
    ) -> tuple[NDArray[np.int64], int]:
        """Each key's row number or ABSENT, and how many are absent.

        While a row is in cache its first columns are copied to `out`, which may have none.
        """
        found = buffers.empty(keys.shape, np.int64)
        words = slab.reshape(-1).view(np.uint32)
        table = self._addresses, self._sizes, self._salt, words, slab.shape[1]

        def find_some(some: slice) -> int:
            return _find(*table, keys[some], found[some], out[some])

        return found, sum(in_parts(keys.size, 128 + out.strides[0], find_some))

    def make_room(self, keys: NDArray[np.uint64], found: NDArray[np.int64]) -> None:
        """Grow the partitions that the absent keys would overfill."""
        needed = self._used.copy()
        _count_absent(self._salt, keys, found, needed)
        self._grow(needed)

    def expect(self, rows: int) -> None:
        """Grow once, in place of many times, for about this many rows in all."""
        self._grow(np.full(_PARTITIONS, rows // _PARTITIONS))

    def insert(
        self,
        keys: NDArray[np.uint64],
        found: NDArray[np.int64],
        slab: NDArray[np.float32],
        count: int,
    ) -> int:
        """Give absent keys the rows from `count` on, update `found`, and return the new count."""
        words = slab.reshape(-1).view(np.uint32)
        table = self._addresses, self._sizes, self._used, self._salt, words, slab.shape[1]
        return _insert(*table, count, keys, found)

    def remove(self, keys: NDArray[np.uint64], slab: NDArray[np.float32], count: int) -> int:
        """Fill each key's row with the last one, zero that, and return the new count."""
        words = slab.reshape(-1).view(np.uint32)
        table = self._addresses, self._sizes, self._used, self._salt, words, slab.shape[1]
        return _remove(*table, count, keys)

    def rows_at(self, positions: range) -> NDArray[np.int64]:
        """The rows whose keys have these positions."""
        partitions = slice(positions.start >> 32, ((positions.stop - 1) >> 32) + 1)
        found = buffers.empty((int(self._used[partitions].sum()),), np.int64)
        count = _rows_at(self._addresses, self._sizes, positions.start, positions.stop, found)
        return found[:count]

    def _grow(self, needed: NDArray[np.int64]) -> None:
        for partition in np.flatnonzero(needed > _LOAD_MAX * self._sizes):
            size = _FIRST_SIZES[partition]
            while needed[partition] > _LOAD_MAX * int(size):
                size *= _GROWTH
            slots = _zeroed_slots(int(size))
            _rebuild(self._partitions[partition], slots)
            self._partitions[partition] = slots
            self._sizes[partition], self._addresses[partition] = slots.size, slots.ctypes.data


def _zeroed_slots(size: int) -> NDArray[np.uint64]:
    """Zeros follow the last, so that two lines of slots can be read from any."""
    if size < _MAPPED_SLOTS_MIN:
        return np.zeros(size + 2 * LANES, np.uint64)[:size]
    return np.frombuffer(buffers.map_memory(8 * (size + 2 * LANES)), np.uint64, size)


@inlined
def key_of(rows: Words, start: int) -> np.uint64:
    return np.uint64(rows[start]) | (np.uint64(rows[start + 1]) << np.uint64(32))


@inlined
def _hash(key: np.uint64, salt: np.uint64) -> tuple[np.uint64, np.uint64]:
    """The key's partition and tag."""
    bits = mix(key ^ salt)
    return bits >> np.uint64(64 - _PARTITION_BITS), bits & np.uint64(0xFFFFFFFF)


@inlined
def _home(tag: np.uint64, size: int) -> int:
    """The start of a cache line, so that most keys are found in one."""
    return int(np.int64((tag * np.uint64(size)) >> np.uint64(32))) & -LANES


@inlined
def _row_of(slot: np.uint64) -> int:
    return int(np.int64(slot & np.uint64(0xFFFFFFFF))) - 1  # ABSENT for an empty slot


@inlined
def _next_match(slots: Keys, size: int, tag: np.uint64, at: int) -> int:
    """From `at` on, the first slot that is empty or has this tag."""
    while slots[at] != 0 and slots[at] >> np.uint64(32) != tag:
        at = at + 1 if at + 1 < size else 0
    return at


@inlined
def _probe(slots: Keys, size: int, tag: np.uint64, key: np.uint64, rows: Words, width: int) -> int:
    """The slot that holds `key`, or the empty one that would."""
    at = _next_match(slots, size, tag, _home(tag, size))
    while slots[at] != 0 and key_of(rows, _row_of(slots[at]) * width) != key:
        at = _next_match(slots, size, tag, at + 1 if at + 1 < size else 0)
    return at


@inlined
def _prefetch_slot(addresses: Ints, sizes: Ints, salt: np.uint64, key: np.uint64) -> None:
    partition, tag = _hash(key, salt)
    prefetch(addresses[partition] + 8 * _home(tag, sizes[partition]))


@kernel
def _find(
    addresses: Ints,
    sizes: Ints,
    salt: Bits,
    rows: Words,
    width: Int,
    keys: Keys,
    found: IntsOut,
    out: MatrixOut,
) -> int:
    """Three stages, each some keys ahead of the next: fetch the slots, the row, then compare.

    The second takes the first of a vector of slots that has the tag. That needs no branch, and is
    seldom wrong.
    """
    absent = 0
    base, columns, low = address_of(rows), out.shape[1], np.uint64(0xFFFFFFFF)
    for lead in range(keys.size + 2 * _AHEAD):
        if lead < keys.size:
            partition, tag = _hash(keys[lead], salt)
            found[lead] = home = addresses[partition] + 8 * _home(tag, sizes[partition])
            prefetch(home)
        if _AHEAD <= lead < keys.size + _AHEAD:
            i = np.uint64(lead - _AHEAD)
            lane = first_with_high_word(found[i], mix(keys[i] ^ salt) & low)
            slots = uint64_at(found[i])
            if lane == LANES and slots[LANES - 1] != 0:  # the line is full, so try the next
                lane += first_with_high_word(found[i] + 8 * LANES, mix(keys[i] ^ salt) & low)
            found[i] = _row_of(slots[lane])
            prefetch_bytes(base + 4 * width * found[i], 4 * (KEY_WORDS + columns))
        if lead >= 2 * _AHEAD:
            i = np.uint64(lead - 2 * _AHEAD)
            row = found[i]
            if row == ABSENT or uint64_at(base + 4 * width * row)[0] != keys[i]:
                partition, tag = _hash(keys[i], salt)
                slots, size = uint64_at(addresses[partition]), sizes[partition]
                found[i] = row = _row_of(slots[_probe(slots, size, tag, keys[i], rows, width)])
            if row == ABSENT:
                absent += 1
                out[i] = 0
            else:
                source = base + 4 * (width * row + KEY_WORDS)
                copy_floats(row_address(out, lead - 2 * _AHEAD), source, columns)
    return absent


@kernel
def _count_absent(salt: Bits, keys: Keys, found: Ints, counts: IntsOut) -> None:
    for i in range(keys.size):
        if found[i] == ABSENT:
            counts[_hash(keys[i], salt)[0]] += 1


@kernel
def _insert(
    addresses: Ints,
    sizes: Ints,
    used: IntsOut,
    salt: Bits,
    rows: WordsOut,
    width: Int,
    count: Int,
    keys: Keys,
    found: IntsOut,
) -> int:
    for i in range(keys.size):
        if i + _AHEAD < keys.size and found[i + _AHEAD] == ABSENT:
            _prefetch_slot(addresses, sizes, salt, keys[i + _AHEAD])
        if found[i] == ABSENT:
            partition, tag = _hash(keys[i], salt)
            slots = uint64_at(addresses[partition])
            at = _probe(slots, sizes[partition], tag, keys[i], rows, width)
            if slots[at] == 0:
                rows[count * width] = keys[i] & np.uint64(0xFFFFFFFF)
                rows[count * width + 1] = keys[i] >> np.uint64(32)
                count += 1
                slots[at] = (tag << np.uint64(32)) | np.uint64(count)
                used[partition] += 1
            found[i] = _row_of(slots[at])
    return count


@inlined
def _vacate(slots: KeysOut, size: int, hole: int) -> None:
    """Move later slots back over the hole where their probes pass it, so no marker is needed."""
    at = hole + 1 if hole + 1 < size else 0
    while slots[at] != 0:
        home = _home(slots[at] >> np.uint64(32), size)
        if (at - home) % size >= (at - hole) % size:
            slots[hole], hole = slots[at], at
        at = at + 1 if at + 1 < size else 0
    slots[hole] = 0


@kernel
def _remove(
    addresses: Ints,
    sizes: Ints,
    used: IntsOut,
    salt: Bits,
    rows: WordsOut,
    width: Int,
    count: Int,
    keys: Keys,
) -> int:
    for i in range(keys.size):
        if i + _AHEAD < keys.size and count > _AHEAD:
            _prefetch_slot(addresses, sizes, salt, keys[i + _AHEAD])
            _prefetch_slot(addresses, sizes, salt, key_of(rows, (count - _AHEAD) * width))
        partition, tag = _hash(keys[i], salt)
        slots = uint64_at(addresses[partition])
        at = _probe(slots, sizes[partition], tag, keys[i], rows, width)
        if slots[at] == 0:
            continue
        row, count = _row_of(slots[at]), count - 1
        _vacate(slots, sizes[partition], at)
        used[partition] -= 1
        if row != count:
            last = key_of(rows, count * width)
            partition, tag = _hash(last, salt)
            slots = uint64_at(addresses[partition])
            at = _probe(slots, sizes[partition], tag, last, rows, width)
            slots[at] = (tag << np.uint64(32)) | np.uint64(row + 1)
        for j in range(width):
            rows[row * width + j] = rows[count * width + j]
            rows[count * width + j] = 0
    return count


@kernel
def _rows_at(addresses: Ints, sizes: Ints, start: Int, stop: Int, found: IntsOut) -> int:
    count = 0
    for partition in range(start >> 32, ((stop - 1) >> 32) + 1):
        slots, size = uint64_at(addresses[partition]), sizes[partition]
        low = np.uint64(max(start - (partition << 32), 0))
        high = np.uint64(min(stop - (partition << 32), 1 << 32) - 1)
        first, last = _home(low, size), _home(high, size)
        for step in range(first, first + size):
            slot = slots[step if step < size else step - size]
            if slot == 0 and step >= last:  # no probe from these homes goes further
                break
            if slot != 0 and low <= slot >> np.uint64(32) <= high:
                found[count] = _row_of(slot)
                count += 1
    return count


@kernel
def _rebuild(old: Keys, new: KeysOut) -> None:
    for i in range(old.size):
        if old[i] != 0:
            at = _home(old[i] >> np.uint64(32), new.size)
            while new[at] != 0:
                at = at + 1 if at + 1 < new.size else 0
            new[at] = old[i]
