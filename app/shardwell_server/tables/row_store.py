"""Fixed-width rows by key, in one slab that grows in place.

A row is its key followed by float32 columns. Rows stay in order of arrival and start as zeros.
Callers take turns: nothing here is safe to call from two threads at once.
"""

import mmap
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.limits import ROWS_PER_SHARD_MAX
from shardwell.runtime import buffers
from shardwell.runtime.jit import (
    Int,
    Ints,
    Matrix,
    MatrixOut,
    copy_bytes,
    kernel,
    prefetch_row,
    row_address,
)
from shardwell.runtime.recent import RecentBatches
from shardwell_server.tables.index import KEY_WORDS, Index

PREFETCH_ROWS = 16
_INDEX_BYTES_PER_ROW = 16  # at most

# Told how many bytes are about to be taken, and raises if they may not be.
Claim = Callable[[int], None]

# Shared by all tables, so that its memory does not grow with their number.
_recent = RecentBatches[NDArray[np.int64]]()


class Lookup(NamedTuple):
    found: NDArray[np.int64]  # row numbers, or ABSENT
    absent: int
    values: NDArray[np.float32]  # zeros for an absent key


class RowStore:
    def __init__(self, columns: int, claim: Claim) -> None:
        self.claim = claim
        self.count = 0
        self._width = KEY_WORDS + columns
        self._index = Index()
        self._numbering = object()  # to be replaced if rows ever move
        self._memory = buffers.map_memory(mmap.PAGESIZE)
        self._view()

    @property
    def nbytes(self) -> int:
        return 4 * self._width * self.count + self._index.nbytes

    def find(self, keys: NDArray[np.uint64], columns: int = 0) -> Lookup:
        """Each key's row number, and a copy of the row's first `columns`."""
        values = buffers.empty((keys.size, columns), np.float32)
        found, absent = self._index.find(keys, self.slab, values)
        if columns and not absent:
            _recent.put(keys, found, self._numbering)
        return Lookup(found, absent, values)

    def find_or_add(self, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Each key's row number. Memory is found first, so a failure adds no row."""
        if (found := _recent.get(keys, self._numbering)) is not None:
            return found
        found, absent, _ = self.find(keys)
        if absent:
            self.claim_rows(absent)
            self._reserve(self.count + absent)
            self._index.make_room(keys, found)
            self.count = self._index.insert(keys, found, self.slab, self.count)
        return found

    def claim_rows(self, rows: int) -> None:
        self.claim(rows * (4 * self._width + _INDEX_BYTES_PER_ROW))

    def expect(self, rows: int) -> None:
        """Prepare an empty store for about this many rows, or refuse at once."""
        self.claim(rows * 4 * self._width)
        self._index.expect(rows)

    def keys(self, start: int, stop: int) -> NDArray[np.uint64]:
        return self.columns(start, stop, -KEY_WORDS, KEY_WORDS).view(np.uint64).reshape(-1)

    def columns(self, start: int, stop: int, first: int, count: int) -> NDArray[np.float32]:
        """A copy of some columns of a run of rows."""
        out = buffers.empty((stop - start, count), np.float32)
        out[:] = self.slab[start:stop, KEY_WORDS + first : KEY_WORDS + first + count]
        return out

    def write(self, found: NDArray[np.int64], column: int, values: NDArray[np.float32]) -> None:
        _scatter(self.slab, found, KEY_WORDS + column, values)

    def _reserve(self, rows: int) -> None:
        if rows <= len(self.slab):
            return
        if rows > ROWS_PER_SHARD_MAX:
            raise InvalidInputError(
                f"a table is limited to {ROWS_PER_SHARD_MAX} rows per shard", "too_large"
            )
        # Pages beyond the last row are never touched, so the slack is not resident.
        size_bytes = max(4 * self._width * rows, len(self._memory) * 5 // 4)
        size_bytes += -size_bytes % buffers.HUGE_PAGE_BYTES
        del self.slab
        try:
            self._memory.resize(size_bytes)  # moves page tables, not rows
            buffers.prefer_huge_pages(self._memory)
        except (BufferError, SystemError):  # a view is still held, or the system has no mremap
            larger = buffers.map_memory(size_bytes)
            larger.write(memoryview(self._memory)[: 4 * self._width * self.count])
            self._memory = larger
        finally:
            self._view()

    def _view(self) -> None:
        rows = len(self._memory) // (4 * self._width)
        cells = np.frombuffer(self._memory, np.float32, rows * self._width)
        self.slab: NDArray[np.float32] = cells.reshape(rows, self._width)


@kernel
def _scatter(slab: MatrixOut, found: Ints, column: Int, values: Matrix) -> None:
    for i in range(found.size):
        if i + PREFETCH_ROWS < found.size:
            prefetch_row(slab, found[i + PREFETCH_ROWS])
        target = row_address(slab, found[i]) + 4 * column
        copy_bytes(target, row_address(values, i), 4 * values.shape[1])
