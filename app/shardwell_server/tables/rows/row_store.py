"""Fixed-width rows by key, in one slab that grows in place.

A row is its key followed by float32 columns. New rows are zeros, and go at the end. The last row
takes the place of one that is removed, so the slab has no gaps.
Callers take turns: nothing here is safe to call from two threads at once.
"""

import mmap
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.limits import ROWS_PER_SHARD_MAX
from shardwell.runtime import buffers
from shardwell.runtime.jit import Int, Ints, Matrix, MatrixOut, kernel
from shardwell.runtime.recent import RecentBatches
from shardwell.runtime.simd import copy_floats, prefetch_bytes, prefetch_row, row_address
from shardwell.runtime.threads import in_parts
from shardwell_server.tables.rows.index import ABSENT, KEY_WORDS, Index
from shardwell_server.tables.rows.walk import Walk

PREFETCH_ROWS = 16
_INDEX_BYTES_PER_ROW = 16  # at most
# From here on, the unused end of a huge page costs a row under 3 bytes. Until then, rows move
# to one only once they fill it.
_LARGE_ROWS = 800_000
_SPARE_BYTES_MAX = 4 << 20  # of freed rows, kept resident for the next new ones

# Told how many bytes are about to be taken, and raises if they may not be.
Claim = Callable[[int], None]

# Shared by all tables, so that its memory does not grow with their number.
recent_lookups = RecentBatches[NDArray[np.int64]]()


class Found(NamedTuple):
    found: NDArray[np.int64]  # row numbers, or ABSENT
    absent: int
    values: NDArray[np.float32]  # zeros for an absent key


class RowStore:
    def __init__(self, columns: int, salt: int, claim: Claim) -> None:
        self.claim = claim
        self.count = 0
        self.row_bytes = 4 * (KEY_WORDS + columns)
        self._resident_rows = 0
        self._is_large = False
        self._gathered_bytes = 0
        self._index = Index(salt)
        self._walks = weakref.WeakSet[Walk]()
        self._numbering = object()  # replaced when rows move
        self.epoch = 0  # while it is above 0, each row that changes is stamped with it
        self._stamps = np.zeros(0, np.uint8)
        self._memory = buffers.map_memory(mmap.PAGESIZE)
        self._view()

    @property
    def nbytes(self) -> int:
        return self.row_bytes * self.count + self._index.nbytes

    def find(self, keys: NDArray[np.uint64], columns: int = 0) -> Found:
        """Each key's row number, and a copy of the row's first `columns`."""
        values = buffers.empty((keys.size, columns), np.float32)
        found, absent = self._index.find(keys, self.slab, values)
        if columns and not absent:
            recent_lookups.put(recent_lookups.name(keys, self._numbering), found)
        return Found(found, absent, values)

    def find_or_add(self, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Each key's row number. Memory is found first, so a failure adds no row."""
        if (found := recent_lookups.get(recent_lookups.name(keys, self._numbering))) is not None:
            return found
        lookup = self.find(keys)
        if lookup.absent:
            self.claim(self.bytes_for(lookup.absent))
        self.make_room(keys, lookup)
        return self.add(keys, lookup)

    def bytes_for(self, new_rows: int) -> int:
        fresh = max(0, self.count + new_rows - self._resident_rows)
        return fresh * (self.row_bytes + _INDEX_BYTES_PER_ROW)

    def make_room(self, keys: NDArray[np.uint64], lookup: Found) -> None:
        if lookup.absent:
            self._reserve(self.count + lookup.absent)
            self._index.make_room(keys, lookup.found)

    def add(self, keys: NDArray[np.uint64], lookup: Found) -> NDArray[np.int64]:
        """After `make_room`, this cannot fail."""
        if lookup.absent:
            self.count = self._index.insert(keys, lookup.found, self.slab, self.count)
            self._resident_rows = max(self._resident_rows, self.count)
        return lookup.found

    def remove(self, keys: NDArray[np.uint64]) -> int:
        """Returns how many of the keys had a row."""
        found, before = self.find(keys).found, self.count  # which also brings them into cache
        held = found != ABSENT
        if not held.any():
            return 0
        last = np.arange(max(0, before - held.sum()), before)
        for walk in self._walks:
            walk.set_aside(self.slab, np.concatenate([found[held], last]))
        moving = (read_keys(self.slab, last), self._stamped()[last]) if self.epoch else None
        self._numbering = object()
        self.count = self._index.remove(keys[held], self.slab, before)
        if moving is not None:
            places = self.find(moving[0]).found
            self._stamps[places[places != ABSENT]] = moving[1][places != ABSENT]
        if (self._resident_rows - self.count) * self.row_bytes > _SPARE_BYTES_MAX:
            used_bytes = self.count * self.row_bytes
            self._memory.madvise(mmap.MADV_DONTNEED, used_bytes + -used_bytes % mmap.PAGESIZE)
            self._resident_rows = self.count
        return before - self.count

    def rows_at(self, positions: range) -> NDArray[np.int64]:
        return self._index.rows_at(positions)

    def walk(self, after_epoch: int | None = None, scratch: Path | None = None) -> Walk:
        """The rows as they are now; perhaps only those changed after an epoch."""
        wanted = None if after_epoch is None else self._stamped()[: self.count] > after_epoch
        self._walks.add(walk := Walk(self.count, wanted, scratch))
        return walk

    def writable(self, found: NDArray[np.int64]) -> NDArray[np.float32]:
        """The slab, for changing these rows."""
        for walk in self._walks:
            walk.set_aside(self.slab, found)
        if self.epoch:
            self._stamped()[found] = self.epoch
        return self.slab

    def forget_stamps(self) -> None:
        self._stamps = np.zeros(0, np.uint8)

    def _stamped(self) -> NDArray[np.uint8]:
        if self._stamps.size < self.count:
            stamps = np.zeros(len(self.slab), np.uint8)
            stamps[: self._stamps.size] = self._stamps
            self._stamps = stamps
        return self._stamps

    def expect(self, rows: int) -> None:
        """Prepare an empty store for about this many rows, or refuse at once."""
        self.claim(rows * self.row_bytes)
        self._index.expect(rows)
        self._is_large = rows >= _LARGE_ROWS

    def write(self, found: NDArray[np.int64], column: int, values: NDArray[np.float32]) -> None:
        if values.size:
            _scatter(self.writable(found), found, KEY_WORDS + column, values)

    def _reserve(self, rows: int) -> None:
        written = self.count * self.row_bytes // buffers.HUGE_PAGE_BYTES * buffers.HUGE_PAGE_BYTES
        if self._gathered_bytes < written and not self._is_large:
            buffers.gather_huge_pages(self._memory, self._gathered_bytes, written)
            self._gathered_bytes = written
        if rows >= _LARGE_ROWS and not self._is_large:
            self._is_large = True
            buffers.prefer_huge_pages(self._memory)
        if rows <= len(self.slab):
            return
        if rows > ROWS_PER_SHARD_MAX:
            raise InvalidInputError(
                f"a table is limited to {ROWS_PER_SHARD_MAX} rows per shard", "too_large"
            )
        # Pages beyond the last row are never touched, so the slack is not resident.
        size_bytes = max(self.row_bytes * rows, len(self._memory) * 5 // 4)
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
        rows = len(self._memory) // self.row_bytes
        cells = np.frombuffer(self._memory, np.float32, rows * self.row_bytes // 4)
        self.slab: NDArray[np.float32] = cells.reshape(rows, self.row_bytes // 4)


def read(
    slab: NDArray[np.float32], found: NDArray[np.int64], columns: range
) -> NDArray[np.float32]:
    """A copy of some columns of some rows."""
    out = buffers.empty((found.size, len(columns)), np.float32)
    if out.size:
        start = KEY_WORDS + columns.start
        in_parts(
            found.size, out.strides[0], lambda some: _gather(slab, found[some], start, out[some])
        )
    return out


def read_keys(slab: NDArray[np.float32], found: NDArray[np.int64]) -> NDArray[np.uint64]:
    return read(slab, found, range(-KEY_WORDS, 0)).view(np.uint64).reshape(-1)


@kernel
def _gather(slab: Matrix, found: Ints, column: Int, out: MatrixOut) -> None:
    size = 4 * out.shape[1]
    for i in range(found.size):
        if i + PREFETCH_ROWS < found.size:
            prefetch_bytes(row_address(slab, found[i + PREFETCH_ROWS]) + 4 * column, size)
        copy_floats(row_address(out, i), row_address(slab, found[i]) + 4 * column, out.shape[1])


@kernel
def _scatter(slab: MatrixOut, found: Ints, column: Int, values: Matrix) -> None:
    for i in range(found.size):
        if i + PREFETCH_ROWS < found.size:
            prefetch_row(slab, found[i + PREFETCH_ROWS])
        target = row_address(slab, found[i]) + 4 * column
        copy_floats(target, row_address(values, i), values.shape[1])
