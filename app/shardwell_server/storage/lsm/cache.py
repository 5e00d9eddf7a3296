"""The top of the LSM tree: an in-memory row store that is both memtable and cache.

A lookup tries the rows in memory, then the tombstones in memory, then the sorted runs from newest
to oldest. A row that is only on disk is cold. A row in memory is dirty until a flush writes it.
Results never depend on where a row is, so moving one needs no record in the write-ahead log.

Rows are updated only in memory, so a writer must first load its cold keys.

Methods that change an `LsmStore` need the table's write lock. The slow disk I/O is split off into
`CacheMiss.read`, `Flush.write` and `Compaction.write`, which need no lock. At most one flush and
one compaction may be in progress on a store at a time.
"""

import copy
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import Ints, kernel
from shardwell.runtime.simd import int64_at, prefetch, uint8_at
from shardwell_server.storage.lsm import bloom, compaction
from shardwell_server.storage.lsm.blocks import (
    PAGE_BYTES,
    TOMBSTONE,
    BlockFormat,
    RecordBatch,
    keys_of,
)
from shardwell_server.storage.lsm.compaction import RUNS_MAX as RUNS_MAX
from shardwell_server.storage.lsm.compaction import Compaction as Compaction
from shardwell_server.storage.lsm.folder import RunFolder
from shardwell_server.storage.lsm.runs import SortedRun, write_run
from shardwell_server.storage.lsm.scattered import CacheRowStore
from shardwell_server.storage.lsm.version import DiskLookup as DiskLookup
from shardwell_server.storage.lsm.version import LsmVersion
from shardwell_server.storage.rows.descriptor import (
    CACHE_FLAGS,
    CHANGES,
    COLD_ROWS,
    KEY_WORDS,
    PULLED_MISSING,
    REFERENCE_MASK,
)
from shardwell_server.storage.rows.index import ABSENT, POSITIONS
from shardwell_server.storage.rows.row_store import ReserveMemory

Keys = NDArray[np.uint64]

REFERENCES_MAX = REFERENCE_MASK
# Every row has a byte of flags. The low bits are its CLOCK reference count. Any write to the row
# clears these two:
_CLEAN = 1 << 6  # the runs have the row's current value
_FLUSHING = 1 << 7  # the flush in progress has the row's current value
_RECENT_FLUSHES_MAX = 16
_PREFETCH_KEYS = 64
_PARTITION_POSITIONS = 1 << 32  # the positions in one partition of the hash index


class CacheMiss:
    """Distinct keys that are not in memory and may have rows on disk.

    A miss pins the version that was current when it was created, so it can be read without a lock.
    """

    def __init__(self, cache: "LsmStore", keys: Keys) -> None:
        self.cache = cache
        self.keys = keys
        self.flush_count = cache.flush_count
        self.reset_count = cache.reset_count
        self._lsm_version = cache.lsm_version

    @property
    def size_bytes(self) -> int:
        """The memory needed to load the rows, including two temporary copies."""
        return 3 * self.cache.bytes_for(self.keys.size)

    def split(self, keys_max: int) -> list["CacheMiss"]:
        """Split into parts by sort key, so that the keys of one block still share a read."""
        keys = self.keys[np.argsort(self._lsm_version.block_format.sort_keys_of(self.keys))]
        parts = [copy.copy(self) for _ in range(0, keys.size, keys_max)]
        for part, part_keys in zip(parts, np.array_split(keys, len(parts)), strict=True):
            part.keys = part_keys
        return parts

    def read(self, words: int | None = None) -> DiskLookup:
        """Read the keys' rows from disk, or only the first `words` of each."""
        words = words or self._lsm_version.block_format.row_words
        return self._lsm_version.look_up(self.keys, words, self.reset_count)


class NotInMemoryError(Exception):
    """Tells the storage engine that a pull needs rows from disk. Clients never see it."""

    def __init__(self, misses: list[CacheMiss]) -> None:
        self.misses = misses


class Flush(NamedTuple):
    """Copies of one slice's dirty eviction victims and tombstones, to be written as a new run."""

    positions: range
    rows: NDArray[np.float32]
    dirty_epochs: NDArray[np.uint8]
    tombstones: Keys
    reset_count: int

    def file_bytes(self, block_format: BlockFormat) -> int:
        """Estimate the size of its run."""
        block_count = 1 + len(self.rows) // block_format.block_rows
        key_count = len(self.rows) + self.tombstones.size
        index_bytes = PAGE_BYTES + 8 * block_count + key_count * compaction.NEWER_BITS_PER_KEY // 8
        tombstone_bytes = 4 * (1 + KEY_WORDS) * self.tombstones.size
        return block_count * block_format.block_bytes + tombstone_bytes + index_bytes

    def write(self, lsm_version: LsmVersion) -> SortedRun | None:
        block_format = lsm_version.block_format
        tombstones = self.tombstones.view(np.float32).reshape(-1, KEY_WORDS)
        parts = [
            RecordBatch.of(block_format, self.dirty_epochs, self.rows),
            RecordBatch.of(block_format, TOMBSTONE, tombstones),
        ]
        records = RecordBatch.newest_of(parts)
        words = bloom.words_for(records.sort_keys.size, compaction.NEWER_BITS_PER_KEY)
        return write_run(
            lsm_version.folder, block_format, self.positions, [records], words, self.reset_count
        )


class LsmStore(CacheRowStore):
    """A row store that keeps its recently used rows in memory, and the rest in sorted runs.

    Inherited members, such as `find` and `count`, see only the rows in memory.
    """

    def __init__(self, folder: RunFolder, columns: int, salt: int) -> None:
        self._flags = np.zeros(0, np.uint8)
        super().__init__(columns, salt)
        self.lsm_version = LsmVersion(folder, BlockFormat.of(KEY_WORDS + columns, salt))
        self.due_compactions: list[Compaction] = []
        # Deleted keys. It also caches Bloom filter false positives, to avoid reading them again.
        self.tombstones = CacheRowStore(0, salt)
        self.reset_count = 0  # how often the dirty epochs have been cleared; see `SortedRun`
        self.flush_count = 0
        self.clock_hand = 0  # the position that eviction has reached in its current lap
        self._recent_flush_filters = deque[NDArray[np.uint64]](maxlen=_RECENT_FLUSHES_MAX)

    @property
    def key_count(self) -> int:
        return self.count + self.cold_rows

    @property
    def cold_rows(self) -> int:
        return int(self._descriptor[COLD_ROWS])

    @cold_rows.setter
    def cold_rows(self, count: int) -> None:
        self._descriptor[COLD_ROWS] = count

    def clear_dirty_epochs(self) -> None:
        super().clear_dirty_epochs()
        self.reset_count += 1

    def remove(self, keys: Keys) -> int:
        """Delete those of the keys that are in memory, and return their count."""
        keys = keys[self.find(keys).row_numbers != ABSENT]
        self.add_tombstones(keys[self.lsm_version.may_contain(keys)])
        return super().remove(keys)

    def remove_cold(self, keys: Keys) -> None:
        """Delete cold rows. The keys must be distinct, and each must have a cold row."""
        self.add_tombstones(keys)
        self.cold_rows -= keys.size
        self._descriptor[CHANGES] += bool(keys.size)

    def add_tombstones(self, keys: Keys) -> None:
        if keys.size:
            self.tombstones.put_rows(
                np.ascontiguousarray(keys).view(np.float32).reshape(-1, KEY_WORDS)
            )

    def count_disk_hits(self, count: int) -> None:
        """Correct the pull statistics for keys that were counted as missing but were on disk."""
        self._descriptor[PULLED_MISSING] -= count

    # Loading rows from disk.

    def miss_of(self, absent_keys: Keys) -> CacheMiss | None:
        """Given keys that have no row in memory, return those that may have one on disk."""
        keys = absent_keys[self.lsm_version.may_contain(absent_keys)]
        if keys.size and self.tombstones.count:
            keys = keys[self.tombstones.find(keys).row_numbers == ABSENT]
        if not keys.size:
            return None
        keys.sort()
        return CacheMiss(self, keys[np.append(True, keys[1:] != keys[:-1])])

    def insert_fetched(self, miss: CacheMiss, disk_lookup: DiskLookup) -> None:
        """Cache the result of `miss.read`, except for keys that were written in the meantime.

        The read held no lock, so it may be stale. A key written since then is either in memory or
        in a newer flush, which the Bloom filters of recent flushes reveal. If there were too many
        flushes to check, nothing is cached.
        """
        filters, new_flushes = self._recent_flush_filters, self.flush_count - miss.flush_count
        if new_flushes > len(filters):
            return
        is_current = self._is_uncached(miss.keys)
        sort_keys = self.lsm_version.block_format.sort_keys_of(miss.keys)
        for bloom_filter in list(filters)[len(filters) - new_flushes :]:
            is_current &= ~bloom.may_contain(bloom_filter, sort_keys)
        self.add_tombstones(miss.keys[is_current & ~disk_lookup.has_row])
        is_live = is_current & disk_lookup.has_row
        dirty_epochs = disk_lookup.dirty_epochs[is_live]
        if miss.reset_count != self.reset_count:  # the epochs were renumbered during the read
            dirty_epochs = np.zeros_like(dirty_epochs)
        self.insert_cold(disk_lookup.rows[is_live], dirty_epochs, _CLEAN | 1)  # referenced once

    def read_cold_rows(
        self, positions: range
    ) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.float32]]]:
        """Yield the dirty epochs and values of the cold rows in a range, blocking on the disk."""
        for records in self.lsm_version.live_records_at(positions, self.reset_count):
            tags, rows = records.copy_out(self.lsm_version.block_format.row_words)
            is_cold = self._is_uncached(keys_of(rows))
            yield tags[is_cold].astype(np.uint8), rows[is_cold]

    def load_range(self, positions: range, reserve_memory: ReserveMemory) -> None:
        """Load all cold rows in a range. They start unreferenced, so they are evicted first."""
        for dirty_epochs, rows in self.read_cold_rows(positions):
            reserve_memory(self.bytes_for(len(rows)))
            self.insert_cold(rows, dirty_epochs, _CLEAN)

    def insert_cold(
        self, rows: NDArray[np.float32], dirty_epochs: NDArray[np.uint8] | int, flags: int
    ) -> None:
        """Insert rows that were counted in `cold_rows` until now."""
        row_numbers = self.put_rows(rows)
        self._flags[row_numbers] = flags
        if self.epoch:
            self._dirty_epochs[row_numbers] = dirty_epochs
        self.cold_rows -= len(rows)

    def dirty_mask(self) -> NDArray[np.bool_]:
        """Return, by row number, whether the runs lack the row's current value."""
        return np.asarray(self._flags[: self.count] & _CLEAN == 0)

    # Eviction, flushes and compaction.

    def evict_next_slice(self, step_bytes: int, references_max: int) -> Flush | None:
        """Advance the CLOCK hand over one slice, and halve its rows' reference counts.

        The victims are the rows whose count was at most `references_max`. Clean victims are evicted
        at once. Dirty ones are returned as a flush, along with the slice's tombstones, and stay in
        memory until `finish_flush`. A negative `references_max` flushes only the tombstones.
        """
        positions, rows_max = self._next_slice(step_bytes), max(1, step_bytes // self.row_bytes)
        self.clock_hand = positions.stop
        rows = self.rows_at(positions)
        flags = self._flags[rows]
        references = flags & REFERENCE_MASK
        if references_max >= 0:
            self._flags[rows] = flags - references + (references >> 1)
        is_victim = references.astype(np.int8) <= references_max
        dirty_rows = rows[is_victim & (flags & _CLEAN == 0)][:rows_max]
        self._flags[dirty_rows] |= _FLUSHING
        dirty_epochs = (
            self._dirty_epochs[dirty_rows] if self.epoch else np.zeros(dirty_rows.size, np.uint8)
        )
        tombstones = keys_of(self.tombstones.slab[self.tombstones.rows_at(positions)])
        values = self.slab.take(dirty_rows, axis=0)
        flush = Flush(positions, values, dirty_epochs, tombstones, self.reset_count)
        self._evict(rows[is_victim & (flags & _CLEAN != 0)][:rows_max])
        return flush if dirty_rows.size or tombstones.size else None

    def finish_flush(self, flush: Flush, run: SortedRun | None) -> None:
        """Install a flush's run, and evict its rows unless they were used while it was written."""
        assert run is not None, "a flush has records"
        self.install_version(self.lsm_version.replace_runs(flush.positions, (), run))
        self.flush_count += 1
        self._recent_flush_filters.append(run.filter)
        keys = keys_of(flush.rows)
        rows = self.find(keys).row_numbers
        self.tombstones.discard(np.concatenate([flush.tombstones, keys]))
        self.add_tombstones(keys[rows == ABSENT])  # these were deleted during the flush
        rows = rows[rows != ABSENT]
        rows = rows[
            self._flags[rows] & _FLUSHING != 0
        ]  # the others were written to, and stay dirty
        self._flags[rows] ^= _FLUSHING | _CLEAN
        self._evict(rows[self._flags[rows] == _CLEAN])  # clean, with a reference count of 0

    def restore_version(self, lsm_version: LsmVersion, key_count: int) -> None:
        """Give an empty store the runs of a snapshot. All of its keys start out as cold."""
        self.cold_rows = key_count
        self.install_version(lsm_version)

    def install_version(self, lsm_version: LsmVersion) -> None:
        self.lsm_version = lsm_version
        self.plan_compactions()

    def plan_compactions(self) -> None:
        self.due_compactions = compaction.due_compactions(self.lsm_version, is_disk_low=False)
        self.lsm_version.folder.changed_stores.add(id(self))

    def compactions_to_free_disk(self) -> list[Compaction]:
        return compaction.due_compactions(self.lsm_version, is_disk_low=True)

    def purging_compaction(self, position: int) -> Compaction:
        """Plan to rewrite the slice at a position with only the records that are still current."""
        key_slice = self.lsm_version.slice_at(position)
        rows = self.rows_at(key_slice.positions)
        dirty_keys = keys_of(self.slab[rows[self._flags[rows] & _CLEAN == 0], :KEY_WORDS])
        deleted_keys = keys_of(self.tombstones.slab[self.tombstones.rows_at(key_slice.positions)])
        keys = np.concatenate([dirty_keys, deleted_keys])
        return Compaction(key_slice, True, self.lsm_version.block_format.sort_keys_of(keys))

    def split(self, positions: range) -> None:
        self.install_version(self.lsm_version.split(positions))

    def write_compaction(self, compaction: Compaction) -> SortedRun | None:
        lsm_version = self.lsm_version
        live_share = min(1, self.key_count / max(1, lsm_version.record_count))
        return compaction.write(lsm_version, self.reset_count, live_share)

    def finish_compaction(self, compaction: Compaction, run: SortedRun | None) -> None:
        positions, inputs = compaction.key_slice
        self.install_version(self.lsm_version.replace_runs(positions, inputs, run))
        if compaction.shadowed is not None:
            # A key whose record is gone gets no tombstone when it is deleted, so a read that began
            # earlier could bring that record back. This keeps `insert_fetched` from caching it.
            self.flush_count += 1
            self._recent_flush_filters.clear()

    def _next_slice(self, step_bytes: int) -> range:
        """Return the next slice that has anything in memory, or else the last slice.

        A slice with more than `step_bytes` in memory is split first, to bound the size of a flush.
        """
        while True:
            positions = self.lsm_version.slice_at(self.clock_hand % POSITIONS).positions
            size_bytes = sum(
                store.count_in_partitions(positions) * store.row_bytes
                for store in (self, self.tombstones)
            )
            if size_bytes > step_bytes and len(positions) > _PARTITION_POSITIONS:
                self.split(positions)
            elif size_bytes or positions.stop == POSITIONS:
                return positions
            else:
                self.clock_hand = positions.stop

    def _evict(self, rows: NDArray[np.int64]) -> None:
        if rows.size:
            changes = self.changes
            self.discard(keys_of(self.slab[rows, :KEY_WORDS]))
            self._descriptor[CHANGES] = changes  # an eviction does not change the table
            self.cold_rows += rows.size

    def _is_uncached(self, keys: Keys) -> NDArray[np.bool_]:
        """Return, for each key, whether memory has neither a row nor a tombstone for it."""
        return np.asarray(
            (self.find(keys).row_numbers == ABSENT)
            & (self.tombstones.find(keys).row_numbers == ABSENT)
        )

    def _view(self) -> None:
        """Resize the flags along with the slab."""
        super()._view()
        flags = np.zeros(len(self.slab) + 1, np.uint8)  # untouched pages take no memory
        flags[: self.count] = self._flags[: self.count]
        self._flags, self._descriptor[CACHE_FLAGS] = flags, flags.ctypes.data


@kernel
def mark_referenced(descriptors: Ints, sizes: Ints, rows: Ints) -> None:
    """Increment the saturating reference counts of `rows`, of which table n has `sizes[n]`.

    A read lock is enough: concurrent readers can lose an increment, but do no other harm.
    """
    start = 0
    for table in range(descriptors.size):
        if descriptors[table] and int64_at(descriptors[table])[CACHE_FLAGS]:
            flags = uint8_at(int64_at(descriptors[table])[CACHE_FLAGS])
            for i in range(start, start + sizes[table]):
                later_row = rows[min(i + _PREFETCH_KEYS, rows.size - 1)]
                prefetch(int64_at(descriptors[table])[CACHE_FLAGS] + later_row)
                if rows[i] != ABSENT:
                    flags[rows[i]] += flags[rows[i]] & REFERENCE_MASK != REFERENCE_MASK
        start += sizes[table]
