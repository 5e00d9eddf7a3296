"""`RowStore`: a hash table of fixed-width rows, in one slab of memory that grows in place.

A row is its key followed by float32 columns. A new row is all zeros, and goes at the end. When a
row is removed, the last row takes its place, so the slab has no gaps and row numbers are valid only
until the next removal.

Any number of threads may read at once, but a write needs exclusive access. A writer must announce
the rows that it changes, through `writable` or `before_write`, so that snapshots and dirty epochs
stay correct.

The module's functions do for several stores, in one kernel call, what the methods do for one.
`descriptor` explains their parameters.
"""

import mmap
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.limits import ROWS_PER_SHARD_MAX
from shardwell.rows.slab import PREFETCH_ROWS
from shardwell.runtime import buffers
from shardwell.runtime.jit import Int, Ints, IntsOut, Keys, Matrix, MatrixOut, kernel, mix
from shardwell.runtime.simd import (
    copy_floats,
    int64_at,
    prefetch_bytes,
    prefetch_row,
    row_address,
    uint8_at,
    uint64_at,
)
from shardwell.runtime.threads import run_in_parallel
from shardwell_server.storage.rows import index
from shardwell_server.storage.rows.descriptor import (
    CACHE_FLAGS,
    CAPACITY,
    CHANGES,
    COUNT,
    DIRTY_EPOCHS,
    EPOCH,
    KEY_WORDS,
    LENGTH,
    NUMBERING,
    PULLED,
    PULLED_MISSING,
    REFERENCE_MASK,
    RESIDENT,
    SLAB,
    WORDS,
    StoreDescriptors,
)
from shardwell_server.storage.rows.index import ABSENT, HashIndex, count_absent, insert
from shardwell_server.storage.rows.snapshot import SnapshotIterator, StoreSnapshot, active_snapshots

NO_ROWS = np.empty(0, np.float32)
_INDEX_BYTES_PER_ROW = 16  # at most
# A store with this many rows takes huge pages from the start: the unused end of the last one costs
# under 3 bytes per row. A smaller store gathers its rows into a huge page only once they fill it.
_LARGE_ROWS = 800_000

# Called with the bytes that are about to be allocated. It raises if they exceed the memory limit.
ReserveMemory = Callable[[int], None]


def no_limit(size_bytes: int) -> None:
    """Reserve nothing. This `ReserveMemory` is for memory that is already accounted for."""


class LookupResult(NamedTuple):
    row_numbers: NDArray[np.int64]  # each key's row number, or ABSENT
    absent: int  # the number of absent keys
    values: NDArray[np.float32]  # the requested columns; zeros for an absent key


class RowStore:
    """Rows of `columns` floats by key.

    `slab` is the matrix of rows, of which `count` are in use.
    """

    _spare_bytes_max = 4 << 20  # memory of removed rows that stays resident for reuse

    def __init__(self, columns: int, salt: int) -> None:
        self.row_bytes = 4 * (KEY_WORDS + columns)
        self._descriptor = np.zeros(LENGTH, np.int64)
        self._descriptor[WORDS] = KEY_WORDS + columns
        self._descriptor[NUMBERING] = secrets.randbits(62)
        self.descriptors = np.array([self._descriptor.ctypes.data])
        self.takes_huge_pages = True
        self._is_large = False
        self._gathered_bytes = 0
        self._index = HashIndex(self._descriptor, salt)
        self._snapshots = weakref.WeakSet[StoreSnapshot]()
        self._dirty_epochs = np.zeros(0, np.uint8)
        self._memory = buffers.map_memory(mmap.PAGESIZE)
        self._view()

    @property
    def count(self) -> int:
        return int(self._descriptor[COUNT])

    @property
    def key_count(self) -> int:
        """The number of keys, including any that a subclass keeps on disk."""
        return self.count

    @property
    def nbytes(self) -> int:
        return self.row_bytes * self.count + self._index.nbytes

    @property
    def changes(self) -> int:
        """A counter that grows whenever a row is written or removed."""
        return int(self._descriptor[CHANGES])

    @property
    def pulled(self) -> tuple[int, int]:
        """How many keys' weights were read, and how many of those keys were absent."""
        return int(self._descriptor[PULLED]), int(self._descriptor[PULLED_MISSING])

    @property
    def epoch(self) -> int:
        """The dirty epoch that a written row gets, or 0 if none are tracked. See `change_feed`."""
        return int(self._descriptor[EPOCH])

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._descriptor[EPOCH] = epoch
        self._resize_dirty_epochs()

    def clear_dirty_epochs(self) -> None:
        self.epoch = 0

    @contextmanager
    def without_dirty_tracking(self) -> Iterator[None]:
        """Leave dirty epochs alone, for a change that incremental saves record another way."""
        epoch, self._descriptor[EPOCH] = self.epoch, 0
        try:
            yield
        finally:
            self._descriptor[EPOCH] = epoch

    def find(self, keys: NDArray[np.uint64], columns: int = 0) -> LookupResult:
        """Look up each key's row number, and copy the row's first `columns`."""
        values = buffers.flat(keys.size * columns, np.float32)
        rows, absent = find(
            self.descriptors, np.array([keys.size]), np.array([columns]), keys, values
        )
        if columns:
            self._descriptor[PULLED] += keys.size
            self._descriptor[PULLED_MISSING] += absent
        return LookupResult(rows, absent, values.reshape(keys.size, columns))

    def reserve(self, keys: NDArray[np.uint64], reserve_memory: ReserveMemory) -> LookupResult:
        """Look up the keys, and reserve memory for the absent ones. It adds no row."""
        if (lookup := self.find(keys)).absent:
            reserve(
                [self],
                self.descriptors,
                np.array([keys.size]),
                keys,
                lookup.row_numbers,
                reserve_memory,
            )
        return lookup

    def grow_for_clustered(self, keys: NDArray[np.uint64], reserved: LookupResult) -> None:
        """Grow the index further if the reserved keys are from a narrow range of positions."""
        if reserved.absent:
            self._index.grow_for_clustered(keys[reserved.row_numbers == ABSENT])

    def add(self, keys: NDArray[np.uint64], reserved: LookupResult) -> NDArray[np.int64]:
        """Give the reserved keys rows, and return every key's row number. This cannot fail."""
        if reserved.absent:
            add(self.descriptors, np.array([keys.size]), keys, reserved.row_numbers)
            # Gather huge pages now, since a table that one write filled may never grow again.
            self._grow(self.count)
        return reserved.row_numbers

    def put_rows(
        self, rows: NDArray[np.float32], reserve_memory: ReserveMemory = no_limit
    ) -> NDArray[np.int64]:
        """Insert raw rows, keys included, that were stored elsewhere. Return their row numbers.

        This does not count as a change, for snapshots or for dirty epochs.
        """
        keys = read_keys(rows, np.arange(len(rows)))
        with self.relocating():
            row_numbers = self.add(keys, self.reserve(keys, reserve_memory))
        _scatter(self.slab, row_numbers, 0, rows)
        return row_numbers

    def bytes_for(self, new_rows: int) -> int:
        """Return an upper bound on the memory for this many new rows."""
        return new_rows * (self.row_bytes + _INDEX_BYTES_PER_ROW)

    def grow_for(self, new_rows: int) -> None:
        """Grow the slab and the index for the absent keys that `reserve` has just counted."""
        self._grow(self.count + new_rows)
        self._index.grow_for_counted()

    def remove(self, keys: NDArray[np.uint64]) -> int:
        """Remove the keys' rows, and return how many there were."""
        rows, old_count = self.find(keys).row_numbers, self.count  # this also warms the CPU cache
        is_present = rows != ABSENT
        if not is_present.any():
            return 0
        tail = np.arange(max(0, old_count - is_present.sum()), old_count)  # it fills the holes
        self.copy_on_write(np.concatenate([rows[is_present], tail]))
        if self.epoch:
            tail_keys, tail_epochs = read_keys(self.slab, tail), self._dirty_epochs[tail]
        self._descriptor[NUMBERING] += 1
        self._descriptor[CHANGES] += 1
        self._index.remove(keys[is_present])
        if self.epoch:  # a row that moved takes its dirty epoch along
            moved_to = self.find(tail_keys).row_numbers
            self._dirty_epochs[moved_to[moved_to != ABSENT]] = tail_epochs[moved_to != ABSENT]
        if (self._descriptor[RESIDENT] - self.count) * self.row_bytes > self._spare_bytes_max:
            used_bytes = self.count * self.row_bytes
            self._memory.madvise(mmap.MADV_DONTNEED, used_bytes + -used_bytes % mmap.PAGESIZE)
            self._descriptor[RESIDENT] = self.count
        return old_count - self.count

    def rows_at(self, positions: range) -> NDArray[np.int64]:
        return self._index.rows_at(positions)

    def snapshot_iterator(
        self,
        after_epoch: int | None = None,
        scratch_dir: Path | None = None,
        among: NDArray[np.bool_] | None = None,
    ) -> SnapshotIterator:
        """Take a snapshot to iterate over.

        It has only the rows that changed after `after_epoch`, and only those in the mask `among`,
        if these are given.
        """
        wanted = None if after_epoch is None else self._dirty_epochs[: self.count] > after_epoch
        if among is not None:
            wanted = among if wanted is None else wanted & among
        iterator = SnapshotIterator(self.count, wanted, scratch_dir)
        self.attach(iterator)
        return iterator

    def attach(self, snapshot: StoreSnapshot) -> None:
        """Call the snapshot's `copy_on_write` before every change, for as long as it exists."""
        self._snapshots.add(snapshot)

    @property
    def live_table_snapshots(self) -> list[StoreSnapshot]:
        """The snapshots that rely on this store for their unchanged rows, even those on disk."""
        return [snapshot for snapshot in self._snapshots if snapshot.reads_live_table]

    @contextmanager
    def relocating(self) -> Iterator[None]:
        """Mark a block that moves rows between memory and disk, and changes none.

        The `live_table_snapshots` must not take a loaded row for a new one, nor preserve an
        evicted one. They are detached meanwhile, and then told that the rows have other numbers.
        """
        snapshots = self.live_table_snapshots
        self._snapshots.difference_update(snapshots)
        try:
            yield
        finally:
            for snapshot in snapshots:
                snapshot.renumber(self.count)
                self.attach(snapshot)

    def copy_on_write(self, rows: NDArray[np.int64]) -> None:
        """Let the snapshots preserve these rows, which are about to change or move."""
        for snapshot in self._snapshots:
            snapshot.copy_on_write(self.slab, rows)

    def writable(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Announce that these rows are about to change, and return the slab to write to."""
        before_write([self], self.descriptors, np.array([rows.size]), rows)
        return self.slab

    def preallocate(self, row_count: int, reserve_memory: ReserveMemory) -> None:
        """Size an empty store for about this many rows. Raise if they will not fit."""
        reserve_memory(row_count * self.row_bytes)
        self._index.preallocate(row_count)
        self._is_large = self.takes_huge_pages and row_count >= _LARGE_ROWS

    def write(self, rows: NDArray[np.int64], column: int, values: NDArray[np.float32]) -> None:
        """Overwrite these rows with `values`, from `column` on."""
        if values.size:
            _scatter(self.writable(rows), rows, KEY_WORDS + column, values)

    def _grow(self, row_count: int) -> None:
        """Make the slab hold `row_count` rows, and set the capacity that kernels check."""
        if row_count > ROWS_PER_SHARD_MAX:
            raise InvalidInputError(
                f"a table is limited to {ROWS_PER_SHARD_MAX} rows per shard", "too_large"
            )
        next_gather = (
            self._move_to_huge_pages(row_count) if self.takes_huge_pages else ROWS_PER_SHARD_MAX
        )
        if row_count > len(self.slab):
            self._enlarge(row_count)
        self._descriptor[CAPACITY] = min(len(self.slab), next_gather)

    def _move_to_huge_pages(self, row_count: int) -> int:
        """Gather full huge pages, and return the row count at which to call this again."""
        full_page_bytes = (
            self.count * self.row_bytes // buffers.HUGE_PAGE_BYTES * buffers.HUGE_PAGE_BYTES
        )
        if self._gathered_bytes < full_page_bytes and not self._is_large:
            buffers.gather_huge_pages(self._memory, self._gathered_bytes, full_page_bytes)
            self._gathered_bytes = full_page_bytes
        if row_count >= _LARGE_ROWS and not self._is_large:
            self._is_large = True
            buffers.prefer_huge_pages(self._memory)
        next_page = (self._gathered_bytes + buffers.HUGE_PAGE_BYTES) // self.row_bytes
        return ROWS_PER_SHARD_MAX if self._is_large else min(next_page, _LARGE_ROWS)

    def _enlarge(self, row_count: int) -> None:
        # Pages beyond the last row are never touched, so the slack is not resident.
        size_bytes = max(self.row_bytes * row_count, len(self._memory) * 5 // 4)
        size_bytes += -size_bytes % buffers.HUGE_PAGE_BYTES
        del self.slab
        try:
            self._memory.resize(size_bytes)  # moves page tables, not rows
            if self._is_large:
                buffers.prefer_huge_pages(self._memory)
        except (BufferError, SystemError):  # a view is still held, or the system has no mremap
            larger = buffers.map_memory(size_bytes)
            larger.write(memoryview(self._memory)[: self.row_bytes * self.count])
            self._memory = larger
        finally:
            self._view()

    def _view(self) -> None:
        """Point `slab` and the descriptor at the memory, which may have moved."""
        row_count = len(self._memory) // self.row_bytes
        cells = np.frombuffer(self._memory, np.float32, row_count * self.row_bytes // 4)
        self.slab: NDArray[np.float32] = cells.reshape(row_count, self.row_bytes // 4)
        self._descriptor[SLAB] = cells.ctypes.data
        self._resize_dirty_epochs()

    def _resize_dirty_epochs(self) -> None:
        if self._dirty_epochs.size != (size := len(self.slab) if self.epoch else 0):
            dirty_epochs = np.zeros(size, np.uint8)  # resident only where they are written
            copied = min(size, self._dirty_epochs.size, self.count)
            dirty_epochs[:copied] = self._dirty_epochs[:copied]
            self._dirty_epochs = dirty_epochs
            self._descriptor[DIRTY_EPOCHS] = dirty_epochs.ctypes.data


Stores = Sequence[RowStore | None]


def find(
    descriptors: StoreDescriptors,
    sizes: NDArray[np.int64],
    widths: NDArray[np.int64],
    keys: NDArray[np.uint64],
    out: NDArray[np.float32],
) -> tuple[NDArray[np.int64], int]:
    """Return each key's row number or ABSENT, and the number of absent keys.

    Unless it is empty, `out` gets the first `widths` columns of every row.
    """
    rows, work_bytes = buffers.flat(keys.size, np.int64), 128 * keys.size + out.nbytes
    absent_counts = run_in_parallel(
        keys.size, work_bytes, index.find, descriptors, sizes, widths, keys, rows, out
    )
    return rows, sum(absent_counts)


def reserve(
    stores: Stores,
    descriptors: StoreDescriptors,
    sizes: NDArray[np.int64],
    keys: NDArray[np.uint64],
    rows: NDArray[np.int64],
    reserve_memory: ReserveMemory,
) -> None:
    """Reserve memory for the absent keys, and grow the stores so that `add` cannot fail."""
    growth = np.zeros(descriptors.size, np.int64)
    if size_bytes := _measure_growth(descriptors, sizes, keys, rows, growth):
        reserve_memory(size_bytes)
    for number in growth.nonzero()[0].tolist():
        store = stores[number]
        assert store is not None, "a skipped table cannot need to grow"
        store.grow_for(int(growth[number]))


def add(
    descriptors: StoreDescriptors,
    sizes: NDArray[np.int64],
    keys: NDArray[np.uint64],
    rows: NDArray[np.int64],
) -> NDArray[np.int64]:
    """Add the reserved keys, and fill in their `rows`. Return each store's first new row number."""
    first_new_rows = np.zeros(descriptors.size, np.int64)
    _add(descriptors, sizes, keys, rows, first_new_rows)
    return first_new_rows


def before_write(
    stores: Stores,
    descriptors: StoreDescriptors,
    sizes: NDArray[np.int64],
    rows: NDArray[np.int64],
) -> None:
    """Announce that these rows are about to change: preserve them, and mark them dirty."""
    if active_snapshots:
        for store, store_rows in zip(stores, np.split(rows, sizes.cumsum()), strict=False):
            if store is not None:
                store.copy_on_write(store_rows)
    _mark_written(descriptors, sizes, rows)


def read(slab: NDArray[np.float32], rows: NDArray[np.int64], columns: range) -> NDArray[np.float32]:
    """Copy a range of columns out of these rows. Column 0 is the first after the key."""
    out = buffers.empty((rows.size, len(columns)), np.float32)
    if out.size:
        run_in_parallel(rows.size, out.nbytes, _gather, slab, rows, KEY_WORDS + columns.start, out)
    return out


def read_keys(slab: NDArray[np.float32], rows: NDArray[np.int64]) -> NDArray[np.uint64]:
    return read(slab, rows, range(-KEY_WORDS, 0)).view(np.uint64).reshape(-1)


@kernel
def numbering_of(descriptors: Ints) -> np.uint64:
    """Return a hash that stays the same for as long as these stores' rows keep their numbers."""
    total = np.uint64(0)
    for descriptor in descriptors:
        total = mix(total + (uint64_at(descriptor)[NUMBERING] if descriptor else np.uint64(1)))
    return total


@kernel
def _measure_growth(descriptors: Ints, sizes: Ints, keys: Keys, rows: Ints, growth: IntsOut) -> int:
    """Return the bytes that the absent keys will add to resident memory.

    For each store whose slab or index must grow, `growth` gets its number of absent keys.
    """
    size_bytes = start = 0
    for table in range(descriptors.size):
        stop = start + sizes[table]
        if descriptors[table]:
            fields = int64_at(descriptors[table])
            absent, is_crowded = count_absent(
                descriptors[table], keys[start:stop], rows[start:stop]
            )
            untouched_rows = max(0, fields[COUNT] + absent - fields[RESIDENT])
            size_bytes += untouched_rows * (4 * fields[WORDS] + _INDEX_BYTES_PER_ROW)
            if is_crowded or fields[COUNT] + absent > fields[CAPACITY]:
                growth[table] = absent
        start = stop
    return size_bytes


@kernel
def _add(
    descriptors: Ints, sizes: Ints, keys: Keys, rows: IntsOut, first_new_rows: IntsOut
) -> None:
    start = 0
    for table in range(descriptors.size):
        stop = start + sizes[table]
        if descriptors[table]:
            fields = int64_at(descriptors[table])
            first_new_rows[table] = fields[COUNT]
            insert(descriptors[table], keys[start:stop], rows[start:stop])
            fields[RESIDENT] = max(fields[RESIDENT], fields[COUNT])
        start = stop


@kernel
def _mark_written(descriptors: Ints, sizes: Ints, rows: Ints) -> None:
    """Count the writes, set the rows' dirty epochs, and clear a cache's clean flags."""
    start = 0
    for table in range(descriptors.size):
        epoch = int64_at(descriptors[table])[EPOCH] if descriptors[table] else 0
        if descriptors[table]:
            int64_at(descriptors[table])[CHANGES] += sizes[table]
        if epoch:
            dirty_epochs = uint8_at(int64_at(descriptors[table])[DIRTY_EPOCHS])
            for i in range(start, start + sizes[table]):
                dirty_epochs[rows[i]] = epoch
        if descriptors[table] and int64_at(descriptors[table])[CACHE_FLAGS]:
            flags = uint8_at(int64_at(descriptors[table])[CACHE_FLAGS])
            for row in rows[start : start + sizes[table]]:
                flags[row] &= REFERENCE_MASK
        start += sizes[table]


@kernel
def _gather(start: Int, stop: Int, slab: Matrix, rows: Ints, column: Int, out: MatrixOut) -> None:
    """Copy `slab[rows[i]]`, from word `column` on, into `out[i]`, for i from `start` to `stop`."""
    size = 4 * out.shape[1]
    for i in range(start, stop):
        if i + PREFETCH_ROWS < rows.size:
            prefetch_bytes(row_address(slab, rows[i + PREFETCH_ROWS]) + 4 * column, size)
        copy_floats(row_address(out, i), row_address(slab, rows[i]) + 4 * column, out.shape[1])


@kernel
def _scatter(slab: MatrixOut, rows: Ints, column: Int, values: Matrix) -> None:
    """Copy `values[i]` into `slab[rows[i]]`, from word `column` on."""
    for i in range(rows.size):
        if i + PREFETCH_ROWS < rows.size:
            prefetch_row(slab, rows[i + PREFETCH_ROWS])
        target = row_address(slab, rows[i]) + 4 * column
        copy_floats(target, row_address(values, i), values.shape[1])
