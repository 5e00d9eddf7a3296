"""The hash index from keys to row numbers: linear probing, in partitions that grow one at a time.

`rows.probing` describes a slot. The key itself is stored only in the row, and every match of a tag
is checked against it, so results are exact. A partition is rebuilt without reading any row.

The partitions' sizes are staggered. They therefore fill up at different times, which keeps each
pause short and the bytes per row steady.

A key's partition and tag together are its *position*. That never changes, so a scan by ranges of
positions meets every surviving key exactly once, however rows are added, removed and moved
meanwhile.

Lookups may run concurrently. Any change needs exclusive access.
"""

import mmap

import numpy as np
from numpy.typing import NDArray

from shardwell.rows.probing import ABSENT as ABSENT
from shardwell.rows.probing import delete_slot, guess_row, home_of, row_of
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
    mix_array,
)
from shardwell.runtime.simd import (
    LANES,
    address_of,
    copy_floats,
    int64_at,
    prefetch,
    prefetch_bytes,
    uint8_at,
    uint64_at,
    zero_floats,
)
from shardwell_server.storage.rows.descriptor import (
    CACHE_FLAGS,
    COUNT,
    KEY_WORDS,
    NEEDED,
    PARTITION_BITS,
    PARTITIONS,
    SALT,
    SLAB,
    SLOTS,
    TAG_SHIFT,
    USED,
    WORDS,
)

POSITIONS = PARTITIONS << 32

_LOAD_MAX = 0.8  # the load factor above which a partition grows
_LOAD_MIN = 0.3  # the load factor below which `shrink` rebuilds a partition
_GROWTH = 1.25
# For each partition, the sizes that it grows through, and the rows that each of those may hold.
_STAGGERED = np.arange(PARTITIONS)[:, None] / PARTITIONS + np.arange(88)
_SIZES = (16 * _GROWTH**_STAGGERED).astype(np.int64)
_CAPACITIES = _LOAD_MAX * _SIZES
_PAGE_SLOTS = mmap.PAGESIZE // 8
_MAPPED_SLOTS_MIN = 256  # from this size on, slots are mapped, so that freeing returns them
_CLUSTER_KEYS_MIN = 512  # fewer clustered keys than this probe quickly enough
_CLUSTER_SPREAD_MIN = 1 / 256  # of a partition; it bounds the memory that chosen keys could take
_AHEAD = 24  # how many keys ahead the loops prefetch, so that cache misses overlap


class HashIndex:
    """The owner of the partitions' memory. It keeps their fields in the descriptor up to date."""

    def __init__(self, descriptor: NDArray[np.int64], salt: int) -> None:
        # Results do not depend on the salt. Without it, chosen keys could make probing quadratic.
        descriptor.view(np.uint64)[SALT] = salt
        self._descriptor, self._salt = descriptor.ctypes.data, salt
        self._addresses, self._sizes = descriptor[SLOTS:USED:2], descriptor[SLOTS + 1 : USED : 2]
        self._used, self._needed = descriptor[USED:NEEDED], descriptor[NEEDED:]
        self.preallocate(0)

    @property
    def nbytes(self) -> int:
        return 8 * int(self._sizes.sum())

    def grow_for_counted(self) -> None:
        """Grow the partitions that the keys last given to `count_absent` would overfill."""
        self._grow(self._needed)

    def preallocate(self, row_count: int) -> None:
        """Size an empty index for about this many rows in all.

        Its partitions start in one block, since making each would hold the GIL for milliseconds.
        """
        assert not self._used.any(), "the index must be empty"
        growth_steps = np.count_nonzero(row_count // PARTITIONS > _CAPACITIES, axis=1)
        self._sizes[:] = _SIZES[np.arange(PARTITIONS), growth_steps]
        alignment = LANES if self._sizes.min() < _MAPPED_SLOTS_MIN else _PAGE_SLOTS
        lengths = -(-(self._sizes + 2 * LANES) // alignment) * alignment
        self._block_offsets = np.append(0, lengths.cumsum())
        self._block = buffers.map_memory(8 * int(self._block_offsets[-1]), takes_huge_pages=False)
        self._outgrown: dict[int, NDArray[np.uint64]] = {}  # partitions no longer in the block
        slots = np.frombuffer(self._block, np.uint64)
        self._addresses[:] = slots.ctypes.data + 8 * self._block_offsets[:-1]
        if row_count:  # touch the pages now, or the first inserts would take a page fault per key
            slots[::_PAGE_SLOTS] = 0

    def grow_for_clustered(self, keys: NDArray[np.uint64]) -> None:
        """Grow partitions for absent keys that all lie in one range of positions.

        A resize sends such pages. They fill only part of their first and last partitions, so a
        partition's overall load understates how crowded that part gets, and probing there would be
        quadratic.
        """
        if keys.size < _CLUSTER_KEYS_MIN:
            return
        positions = positions_of(keys, self._salt)
        start, stop = int(positions.min()), int(positions.max()) + 1
        needed = np.zeros(PARTITIONS, np.int64)
        for partition in {start >> 32, (stop - 1) >> 32}:
            low, high = np.clip(np.array([start, stop]) / 2**32 - partition, 0, 1)
            new_keys = keys.size * (high - low) * 2**32 / (stop - start)
            if new_keys >= _CLUSTER_KEYS_MIN and _CLUSTER_SPREAD_MIN < high - low < 0.9:
                slots = self._slots_of(partition)
                occupied = np.count_nonzero(slots[int(low * slots.size) : int(high * slots.size)])
                needed[partition] = (occupied + new_keys) / (high - low)
        self._grow(needed)

    def shrink(self) -> None:
        """Rebuild the partitions that have become mostly empty, at a smaller size."""
        is_sparse = (self._used < _LOAD_MIN * self._sizes) & (self._sizes > 2 * _SIZES[:, 0])
        for partition in np.flatnonzero(is_sparse).tolist():
            self._resize(partition, self._used[partition] * _GROWTH)

    def remove(self, keys: NDArray[np.uint64]) -> None:
        """Remove the keys. Each one's row is replaced by the slab's last row, which is zeroed."""
        _remove(self._descriptor, keys)

    def rows_at(self, positions: range) -> NDArray[np.int64]:
        """Return the row numbers of the keys that have these positions."""
        partitions = slice(positions.start >> 32, ((positions.stop - 1) >> 32) + 1)
        rows = buffers.flat(int(self._used[partitions].sum()), np.int64)
        return rows[: _rows_at(self._descriptor, positions.start, positions.stop, rows)]

    def _grow(self, needed: NDArray[np.int64]) -> None:
        for partition in np.flatnonzero(needed > _LOAD_MAX * self._sizes).tolist():
            self._resize(partition, needed[partition])

    def _resize(self, partition: int, row_count: float) -> None:
        """Rebuild a partition at the smallest of its sizes that holds this many rows."""
        slots = _zeroed_slots(
            int(_SIZES[partition, _CAPACITIES[partition].searchsorted(row_count)])
        )
        _rebuild(self._slots_of(partition), slots)
        was_in_block, self._outgrown[partition] = partition not in self._outgrown, slots
        self._sizes[partition], self._addresses[partition] = slots.size, slots.ctypes.data
        if was_in_block:
            self._release_block_pages(partition)

    def _slots_of(self, partition: int) -> NDArray[np.uint64]:
        if partition in self._outgrown:
            return self._outgrown[partition]
        size, start = self._sizes[partition], self._block_offsets[partition]
        return np.frombuffer(self._block, np.uint64, size, 8 * start)

    def _release_block_pages(self, partition: int) -> None:
        """Return a partition's pages of the initial block to the operating system.

        Small partitions share pages, which are released when the last partition has left the block.
        """
        start, stop = (8 * self._block_offsets[partition : partition + 2]).tolist()
        if len(self._outgrown) == PARTITIONS:
            self._block.madvise(mmap.MADV_DONTNEED)
        elif not (start | stop) % mmap.PAGESIZE:
            self._block.madvise(mmap.MADV_DONTNEED, start, stop - start)


def positions_of(keys: NDArray[np.uint64], salt: int) -> NDArray[np.int64]:
    """Return each key's position: its partition, followed by the low 32 bits of its hash."""
    bits = mix_array(keys ^ np.uint64(salt))
    partitions = bits >> np.uint64(64 - PARTITION_BITS)
    return np.asarray(partitions << np.uint64(32) | bits & np.uint64(0xFFFFFFFF)).view(np.int64)


def _zeroed_slots(size: int) -> NDArray[np.uint64]:
    """Allocate empty slots, aligned to a cache line.

    They are padded with zeros, so that a vector load may read two lines from any slot.
    """
    if size < _MAPPED_SLOTS_MIN:
        slots = np.zeros(size + 3 * LANES, np.uint64)
        return slots[-slots.ctypes.data // 8 % LANES :][:size]
    return np.frombuffer(buffers.map_memory(8 * (size + 2 * LANES)), np.uint64, size)


@inlined
def row_at(descriptor: int, row: int) -> int:
    """Return the address of a row, which starts with its key."""
    return int(int64_at(descriptor)[SLAB] + 4 * int64_at(descriptor)[WORDS] * row)


@inlined
def _locate(descriptor: int, key: np.uint64) -> tuple[int, np.uint64]:
    """Return the key's partition and tag."""
    bits = mix(key ^ uint64_at(descriptor)[SALT])
    tag = bits >> uint64_at(descriptor)[TAG_SHIFT] & np.uint64(0xFFFFFFFF)
    return int(np.int64(bits >> np.uint64(64 - PARTITION_BITS))), tag


@inlined
def _home_address(descriptor: int, key: np.uint64) -> int:
    partition, tag = _locate(descriptor, key)
    fields = int64_at(descriptor)
    return int(fields[SLOTS + 2 * partition] + 8 * home_of(tag, fields[SLOTS + 2 * partition + 1]))


@inlined
def _probe(descriptor: int, key: np.uint64) -> int:
    """Return the address of the slot that holds `key`, or of the empty one that would."""
    partition, tag = _locate(descriptor, key)
    start, size = (
        int64_at(descriptor)[SLOTS + 2 * partition],
        int64_at(descriptor)[SLOTS + 2 * partition + 1],
    )
    index = home_of(tag, size)
    while uint64_at(start)[index]:
        slot = uint64_at(start)[index]
        if slot >> np.uint64(32) == tag and uint64_at(row_at(descriptor, row_of(slot)))[0] == key:
            break
        index = index + 1 if index + 1 < size else 0
    return int(start + 8 * index)


@inlined
def _find_in(descriptor: int, keys: Keys, rows: IntsOut, out: int, columns: int) -> int:
    """Look up one store's keys, copy their first `columns` to `out`, and count the absent.

    A lookup costs two cache misses, for the slot and for the row. To overlap them, the loop is a
    software pipeline of three stages, each `_AHEAD` keys behind the one before. `rows[i]` carries a
    key's state between them:

    1. Prefetch the home slots, and store their address.

    2. Guess the row number from the slots there, store it, and prefetch that row.

    3. Compare the row's key. If the guess was wrong, or found nothing, fall back to `_probe`.
    """
    absent, salt, shift = 0, uint64_at(descriptor)[SALT], uint64_at(descriptor)[TAG_SHIFT]
    slab, row_bytes = int64_at(descriptor)[SLAB], 4 * int64_at(descriptor)[WORDS]
    # The partitions' addresses and sizes, four to a cache line, are needed in random order.
    for line in range(PARTITIONS // 4 if keys.size > _AHEAD else 0):
        prefetch(descriptor + 8 * SLOTS + 64 * line)
    for newest in range(keys.size + 2 * _AHEAD):
        if newest < keys.size:
            rows[newest] = home = _home_address(descriptor, keys[newest])
            prefetch(home)
        if _AHEAD <= newest < keys.size + _AHEAD:
            i = np.uint64(newest - _AHEAD)
            tag = mix(keys[i] ^ salt) >> shift & np.uint64(0xFFFFFFFF)
            rows[i] = guess_row(rows[i], tag)
            prefetch_bytes(slab + row_bytes * rows[i], 4 * (KEY_WORDS + columns))
        if newest >= 2 * _AHEAD:
            i = np.uint64(newest - 2 * _AHEAD)
            row = rows[i]
            if row == ABSENT or uint64_at(slab + row_bytes * row)[0] != keys[i]:
                rows[i] = row = row_of(uint64_at(_probe(descriptor, keys[i]))[0])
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
    descriptors: Ints,
    sizes: Ints,
    widths: Ints,
    keys: Keys,
    rows: IntsOut,
    out: VectorOut,
) -> int:
    """Fill in `rows` for the keys from `start` to `stop`, and return how many are absent.

    Unless it is empty, the flat `out` gets each row's first `widths` columns while the row is in
    the CPU cache, or zeros for an absent key. Threads call this with disjoint ranges, which may
    span several tables.
    """
    absent = first = word = 0  # a table starts at `keys[first]` and at `out[word]`
    for table in range(descriptors.size):
        low, high = max(first, start), min(first + sizes[table], stop)
        width = widths[table] if out.size else 0
        if descriptors[table] and low < high:
            target = address_of(out) + 4 * (word + (low - first) * width)
            absent += _find_in(descriptors[table], keys[low:high], rows[low:high], target, width)
        first, word = first + sizes[table], word + sizes[table] * width
    return absent


@inlined
def count_absent(descriptor: int, keys: Keys, rows: Ints) -> tuple[int, bool]:
    """Return the number of absent keys, and whether they would overfill a partition.

    If any is absent, the descriptor's NEEDED fields get each partition's count with those keys.
    """
    fields, absent, is_crowded = int64_at(descriptor), 0, False
    for i in range(keys.size):
        if rows[i] == ABSENT:
            if not absent:
                for partition in range(PARTITIONS):
                    fields[NEEDED + partition] = fields[USED + partition]
            absent += 1
            partition = _locate(descriptor, keys[i])[0]
            fields[NEEDED + partition] += 1
            is_crowded |= fields[NEEDED + partition] > _LOAD_MAX * fields[SLOTS + 2 * partition + 1]
    return absent, is_crowded


@inlined
def insert(descriptor: int, keys: Keys, rows: IntsOut) -> None:
    """Append a row for each absent key, and fill in `rows`. The store must have grown for them."""
    fields = int64_at(descriptor)
    for i in range(keys.size):
        if i + _AHEAD < keys.size and rows[i + _AHEAD] == ABSENT:
            prefetch(_home_address(descriptor, keys[i + _AHEAD]))
        if rows[i] == ABSENT:
            slot = uint64_at(_probe(descriptor, keys[i]))
            if slot[0] == 0:
                partition, tag = _locate(descriptor, keys[i])
                uint64_at(row_at(descriptor, fields[COUNT]))[0] = keys[i]
                fields[COUNT] += 1
                fields[USED + partition] += 1
                slot[0] = (tag << np.uint64(32)) | np.uint64(fields[COUNT])
            rows[i] = row_of(slot[0])


@kernel
def _remove(descriptor: Int, keys: Keys) -> None:
    """Delete each key's slot, move the last row into its place, and update that row's slot."""
    fields = int64_at(descriptor)
    for i in range(keys.size):
        if i + _AHEAD < keys.size and fields[COUNT] > _AHEAD:
            prefetch(_home_address(descriptor, keys[i + _AHEAD]))
            prefetch(
                _home_address(descriptor, uint64_at(row_at(descriptor, fields[COUNT] - _AHEAD))[0])
            )
        address = _probe(descriptor, keys[i])
        row = row_of(uint64_at(address)[0])
        if row == ABSENT:
            continue
        partition = _locate(descriptor, keys[i])[0]
        start, size = fields[SLOTS + 2 * partition], fields[SLOTS + 2 * partition + 1]
        delete_slot(uint64_at(start), size, (address - start) // 8)
        fields[USED + partition] -= 1
        fields[COUNT] -= 1
        last = row_at(descriptor, fields[COUNT])
        if row != fields[COUNT]:
            slot = uint64_at(_probe(descriptor, uint64_at(last)[0]))
            slot[0] = (slot[0] >> np.uint64(32) << np.uint64(32)) | np.uint64(row + 1)
            copy_floats(row_at(descriptor, row), last, fields[WORDS])
        zero_floats(last, fields[WORDS])
        if fields[CACHE_FLAGS]:  # a row that moved takes its flags along
            flags = uint8_at(fields[CACHE_FLAGS])
            flags[row] = flags[fields[COUNT]]
            flags[fields[COUNT]] = 0


@kernel
def _rows_at(descriptor: Int, start: Int, stop: Int, rows: IntsOut) -> int:
    """Put the row numbers for positions `start` to `stop` in `rows`, and return their count.

    Homes are in the order of tags, so it scans only from the first tag's home to the first empty
    slot after the last one's.
    """
    fields, count = int64_at(descriptor), 0
    for partition in range(start >> 32, ((stop - 1) >> 32) + 1):
        slots, size = uint64_at(fields[SLOTS + 2 * partition]), fields[SLOTS + 2 * partition + 1]
        low = np.uint64(max(start - (partition << 32), 0))
        high = np.uint64(min(stop - (partition << 32), 1 << 32) - 1)
        first, last = home_of(low, size), home_of(high, size)
        for step in range(first, first + size):
            slot = slots[step if step < size else step - size]
            if slot == 0 and step >= last:  # no probe from these homes goes further
                break
            if slot != 0 and low <= slot >> np.uint64(32) <= high:
                rows[count] = row_of(slot)
                count += 1
    return count


@kernel
def _rebuild(old: Keys, new: KeysOut) -> None:
    """Insert every occupied slot of `old` into the empty partition `new`."""
    for i in range(old.size):
        if old[i] != 0:
            index = home_of(old[i] >> np.uint64(32), new.size)
            while new[index] != 0:
                index = index + 1 if index + 1 < new.size else 0
            new[index] = old[i]
