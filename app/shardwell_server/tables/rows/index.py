"""Finds a key's row: open addressing, in partitions that grow one at a time.

A slot is 8 bytes: 32 bits of the key's hash (its tag), then its row number plus one. The key
itself is stored once, in the row, and every match is checked against it, so keys never collide.
A tag alone gives a slot's position, so a partition is rebuilt without reading any row.

The partitions' sizes are staggered. They therefore fill up at different times, which keeps each
pause short and the bytes per row level.

A key's partition and tag are together its position. That never changes, so a walk through the
positions meets every key that stays exactly once, however rows come, go and move meanwhile.
"""

import mmap

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime import buffers
from shardwell.runtime.jit import (
    Int,
    Ints,
    IntsOut,
    Keys,
    KeysOut,
    VectorOut,
    inlined,
    kernel,
    mix,
    mix_each,
)
from shardwell.runtime.simd import (
    LANES,
    address_of,
    copy_floats,
    first_with_high_word,
    int64_at,
    prefetch,
    prefetch_bytes,
    uint8_at,
    uint64_at,
    zero_floats,
)
from shardwell_server.tables.rows.card import (
    COUNT,
    KEY_WORDS,
    MARKS,
    PARTITION_BITS,
    PARTITIONS,
    SALT,
    SLAB,
    SLOTS,
    TAG_SHIFT,
    USED,
    WANTED,
    WORDS,
)

ABSENT = -1
POSITIONS = PARTITIONS << 32

_LOAD_MAX = 0.8
_LOAD_MIN = 0.3  # of an index that is asked to shrink
_GROWTH = 1.25
# For each partition, the sizes that it grows through, and the rows that each of those may hold.
_STAGGERED = np.arange(PARTITIONS)[:, None] / PARTITIONS + np.arange(88)
_SIZES = (16 * _GROWTH**_STAGGERED).astype(np.int64)
_CAPACITIES = _LOAD_MAX * _SIZES
_PAGE_SLOTS = mmap.PAGESIZE // 8
_MAPPED_SLOTS_MIN = 256  # or the allocator would keep what they outgrow
_CROWD_MIN = 512
_SPREAD_MIN = 1 / 256  # of a partition; it bounds the memory that chosen keys could take
_AHEAD = 24  # keys whose cache misses overlap


class Index:
    """It owns the partitions, and keeps the card's account of them."""

    def __init__(self, card: NDArray[np.int64], salt: int) -> None:
        # Results do not depend on it, and without it chosen keys could make probing quadratic.
        card.view(np.uint64)[SALT] = salt
        self._card, self._salt = card.ctypes.data, salt
        self._addresses, self._sizes = card[SLOTS:USED:2], card[SLOTS + 1 : USED : 2]
        self._used, self._wanted = card[USED:WANTED], card[WANTED:]
        self.expect(0)

    @property
    def nbytes(self) -> int:
        return 8 * int(self._sizes.sum())

    def make_room(self) -> None:
        """Grow the partitions that the keys last given to `count_absent` would overfill."""
        self._grow(self._wanted)

    def expect(self, rows: int) -> None:
        """Size an empty index for about this many rows in all.

        Its partitions start in one block, since making each would hold the GIL for milliseconds.
        """
        assert not self._used.any(), "its slots would be lost"
        steps = np.count_nonzero(rows // PARTITIONS > _CAPACITIES, axis=1)
        self._sizes[:] = _SIZES[np.arange(PARTITIONS), steps]
        unit = LANES if self._sizes.min() < _MAPPED_SLOTS_MIN else _PAGE_SLOTS
        lengths = -(-(self._sizes + 2 * LANES) // unit) * unit
        self._edges = np.append(0, lengths.cumsum())
        self._block = buffers.map_memory(8 * int(self._edges[-1]), takes_huge_pages=False)
        self._moved: dict[int, NDArray[np.uint64]] = {}  # the partitions that have left it
        slots = np.frombuffer(self._block, np.uint64)
        self._addresses[:] = slots.ctypes.data + 8 * self._edges[:-1]
        if rows:  # or the first few inserts would fault in a page for each key
            slots[::_PAGE_SLOTS] = 0

    def spread_for(self, keys: NDArray[np.uint64]) -> None:
        """Absent keys may be one page of a walk through positions, as in a resize.

        They then fill only a part of their first and last partitions, whose counts do not show
        how crowded that part gets. Probing there would be quadratic.
        """
        if keys.size < _CROWD_MIN:
            return
        positions = positions_of(keys, self._salt)
        start, stop = int(positions.min()), int(positions.max()) + 1
        needed = np.zeros(PARTITIONS, np.int64)
        for partition in {start >> 32, (stop - 1) >> 32}:
            low, high = np.clip(np.array([start, stop]) / 2**32 - partition, 0, 1)
            new = keys.size * (high - low) * 2**32 / (stop - start)
            if new >= _CROWD_MIN and _SPREAD_MIN < high - low < 0.9:
                slots = self._slots_of(partition)
                held = np.count_nonzero(slots[int(low * slots.size) : int(high * slots.size)])
                needed[partition] = (held + new) / (high - low)
        self._grow(needed)

    def shrink(self) -> None:
        """Those partitions that have become mostly empty."""
        is_sparse = (self._used < _LOAD_MIN * self._sizes) & (self._sizes > 2 * _SIZES[:, 0])
        for partition in np.flatnonzero(is_sparse).tolist():
            self._fit(partition, self._used[partition] * _GROWTH)

    def remove(self, keys: NDArray[np.uint64]) -> None:
        """Fill each key's row with the last one, and zero that."""
        _remove(self._card, keys)

    def rows_at(self, positions: range) -> NDArray[np.int64]:
        """The rows whose keys have these positions."""
        partitions = slice(positions.start >> 32, ((positions.stop - 1) >> 32) + 1)
        found = buffers.flat(int(self._used[partitions].sum()), np.int64)
        return found[: _rows_at(self._card, positions.start, positions.stop, found)]

    def _grow(self, needed: NDArray[np.int64]) -> None:
        for partition in np.flatnonzero(needed > _LOAD_MAX * self._sizes).tolist():
            self._fit(partition, needed[partition])

    def _fit(self, partition: int, rows: float) -> None:
        slots = _zeroed_slots(int(_SIZES[partition, _CAPACITIES[partition].searchsorted(rows)]))
        _rebuild(self._slots_of(partition), slots)
        was_in_block, self._moved[partition] = partition not in self._moved, slots
        self._sizes[partition], self._addresses[partition] = slots.size, slots.ctypes.data
        if was_in_block:
            self._give_back(partition)

    def _slots_of(self, partition: int) -> NDArray[np.uint64]:
        if partition in self._moved:
            return self._moved[partition]
        size, start = self._sizes[partition], self._edges[partition]
        return np.frombuffer(self._block, np.uint64, size, 8 * start)

    def _give_back(self, partition: int) -> None:
        """Its pages of the block. Small partitions share theirs, until the last has left."""
        start, stop = (8 * self._edges[partition : partition + 2]).tolist()
        if len(self._moved) == PARTITIONS:
            self._block.madvise(mmap.MADV_DONTNEED)
        elif not (start | stop) % mmap.PAGESIZE:
            self._block.madvise(mmap.MADV_DONTNEED, start, stop - start)


def positions_of(keys: NDArray[np.uint64], salt: int) -> NDArray[np.int64]:
    bits = mix_each(keys ^ np.uint64(salt))
    partitions = bits >> np.uint64(64 - PARTITION_BITS)
    return np.asarray(partitions << np.uint64(32) | bits & np.uint64(0xFFFFFFFF)).view(np.int64)


def _zeroed_slots(size: int) -> NDArray[np.uint64]:
    """They start at a cache line. Zeros follow, so that two lines can be read from any slot."""
    if size < _MAPPED_SLOTS_MIN:
        slots = np.zeros(size + 3 * LANES, np.uint64)
        return slots[-slots.ctypes.data // 8 % LANES :][:size]
    return np.frombuffer(buffers.map_memory(8 * (size + 2 * LANES)), np.uint64, size)


@inlined
def row_at(card: int, row: int) -> int:
    """The address of a row, where its key is."""
    return int(int64_at(card)[SLAB] + 4 * int64_at(card)[WORDS] * row)


@inlined
def _locate(card: int, key: np.uint64) -> tuple[int, np.uint64]:
    """The key's partition and tag."""
    bits = mix(key ^ uint64_at(card)[SALT])
    tag = bits >> uint64_at(card)[TAG_SHIFT] & np.uint64(0xFFFFFFFF)
    return int(np.int64(bits >> np.uint64(64 - PARTITION_BITS))), tag


@inlined
def _home(tag: np.uint64, size: int) -> int:
    """The start of a cache line, so that most keys are found in one."""
    return int(np.int64((tag * np.uint64(size)) >> np.uint64(32))) & -LANES


@inlined
def _row_of(slot: np.uint64) -> int:
    return int(np.int64(slot & np.uint64(0xFFFFFFFF))) - 1  # ABSENT for an empty slot


@inlined
def _home_address(card: int, key: np.uint64) -> int:
    partition, tag = _locate(card, key)
    facts = int64_at(card)
    return int(facts[SLOTS + 2 * partition] + 8 * _home(tag, facts[SLOTS + 2 * partition + 1]))


@inlined
def _probe(card: int, key: np.uint64) -> int:
    """The address of the slot that holds `key`, or of the empty one that would."""
    partition, tag = _locate(card, key)
    start, size = int64_at(card)[SLOTS + 2 * partition], int64_at(card)[SLOTS + 2 * partition + 1]
    at = _home(tag, size)
    while uint64_at(start)[at]:
        slot = uint64_at(start)[at]
        if slot >> np.uint64(32) == tag and uint64_at(row_at(card, _row_of(slot)))[0] == key:
            break
        at = at + 1 if at + 1 < size else 0
    return int(start + 8 * at)


@inlined
def _find_in(card: int, keys: Keys, found: IntsOut, out: int, columns: int) -> int:
    """Three stages, each some keys ahead of the next: fetch the slots, the row, then compare.

    The second takes the first of a vector of slots that has the tag. That needs no branch, and is
    seldom wrong.
    """
    absent, salt, shift = 0, uint64_at(card)[SALT], uint64_at(card)[TAG_SHIFT]
    slab, row_bytes = int64_at(card)[SLAB], 4 * int64_at(card)[WORDS]
    for line in range(PARTITIONS // 4 if keys.size > _AHEAD else 0):
        prefetch(card + 8 * SLOTS + 64 * line)
    for lead in range(keys.size + 2 * _AHEAD):
        if lead < keys.size:
            found[lead] = home = _home_address(card, keys[lead])
            prefetch(home)
        if _AHEAD <= lead < keys.size + _AHEAD:
            i = np.uint64(lead - _AHEAD)
            tag = mix(keys[i] ^ salt) >> shift & np.uint64(0xFFFFFFFF)
            lane, slots = first_with_high_word(found[i], tag), uint64_at(found[i])
            if lane == LANES and slots[LANES - 1] != 0:  # the line is full, so try the next
                lane += first_with_high_word(found[i] + 8 * LANES, tag)
            found[i] = _row_of(slots[lane])
            prefetch_bytes(slab + row_bytes * found[i], 4 * (KEY_WORDS + columns))
        if lead >= 2 * _AHEAD:
            i = np.uint64(lead - 2 * _AHEAD)
            row = found[i]
            if row == ABSENT or uint64_at(slab + row_bytes * row)[0] != keys[i]:
                found[i] = row = _row_of(uint64_at(_probe(card, keys[i]))[0])
            if row == ABSENT:
                absent += 1
                zero_floats(out, columns)
            else:
                copy_floats(out, slab + row_bytes * row + 4 * KEY_WORDS, columns)
            out += 4 * columns
    return absent


@kernel
def find(
    start: Int,
    stop: Int,
    cards: Ints,
    sizes: Ints,
    widths: Ints,
    keys: Keys,
    found: IntsOut,
    out: VectorOut,
) -> int:
    """For the keys from `start` to `stop`: each one's row number or ABSENT, and how many are that.

    While a row is in cache, its first `widths` columns go to the flat `out`, unless that is empty.
    """
    absent = first = word = 0
    for table in range(cards.size):
        low, high = max(first, start), min(first + sizes[table], stop)
        width = widths[table] if out.size else 0
        if cards[table] and low < high:
            target = address_of(out) + 4 * (word + (low - first) * width)
            absent += _find_in(cards[table], keys[low:high], found[low:high], target, width)
        first, word = first + sizes[table], word + sizes[table] * width
    return absent


@inlined
def count_absent(card: int, keys: Keys, found: Ints) -> tuple[int, bool]:
    """How many keys are absent, and whether they would overfill a partition."""
    facts, absent, is_crowded = int64_at(card), 0, False
    for i in range(keys.size):
        if found[i] == ABSENT:
            if not absent:
                for partition in range(PARTITIONS):
                    facts[WANTED + partition] = facts[USED + partition]
            absent += 1
            partition = _locate(card, keys[i])[0]
            facts[WANTED + partition] += 1
            is_crowded |= facts[WANTED + partition] > _LOAD_MAX * facts[SLOTS + 2 * partition + 1]
    return absent, is_crowded


@inlined
def insert(card: int, keys: Keys, found: IntsOut) -> None:
    """Give absent keys the rows after the last, and update `found`. There must be room."""
    facts = int64_at(card)
    for i in range(keys.size):
        if i + _AHEAD < keys.size and found[i + _AHEAD] == ABSENT:
            prefetch(_home_address(card, keys[i + _AHEAD]))
        if found[i] == ABSENT:
            slot = uint64_at(_probe(card, keys[i]))
            if slot[0] == 0:
                partition, tag = _locate(card, keys[i])
                uint64_at(row_at(card, facts[COUNT]))[0] = keys[i]
                facts[COUNT] += 1
                facts[USED + partition] += 1
                slot[0] = (tag << np.uint64(32)) | np.uint64(facts[COUNT])
            found[i] = _row_of(slot[0])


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
def _remove(card: Int, keys: Keys) -> None:
    facts = int64_at(card)
    for i in range(keys.size):
        if i + _AHEAD < keys.size and facts[COUNT] > _AHEAD:
            prefetch(_home_address(card, keys[i + _AHEAD]))
            prefetch(_home_address(card, uint64_at(row_at(card, facts[COUNT] - _AHEAD))[0]))
        address = _probe(card, keys[i])
        row = _row_of(uint64_at(address)[0])
        if row == ABSENT:
            continue
        partition = _locate(card, keys[i])[0]
        start, size = facts[SLOTS + 2 * partition], facts[SLOTS + 2 * partition + 1]
        _vacate(uint64_at(start), size, (address - start) // 8)
        facts[USED + partition] -= 1
        facts[COUNT] -= 1
        last = row_at(card, facts[COUNT])
        if row != facts[COUNT]:
            slot = uint64_at(_probe(card, uint64_at(last)[0]))
            slot[0] = (slot[0] >> np.uint64(32) << np.uint64(32)) | np.uint64(row + 1)
            copy_floats(row_at(card, row), last, facts[WORDS])
        zero_floats(last, facts[WORDS])
        if facts[MARKS]:
            marks = uint8_at(facts[MARKS])
            marks[row] = marks[facts[COUNT]]
            marks[facts[COUNT]] = 0


@kernel
def _rows_at(card: Int, start: Int, stop: Int, found: IntsOut) -> int:
    facts, count = int64_at(card), 0
    for partition in range(start >> 32, ((stop - 1) >> 32) + 1):
        slots, size = uint64_at(facts[SLOTS + 2 * partition]), facts[SLOTS + 2 * partition + 1]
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
