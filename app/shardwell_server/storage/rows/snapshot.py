"""Copy-on-write snapshots of a `RowStore`: its rows as of one instant, while writes continue.

Taking a snapshot copies nothing. Before the store overwrites, moves or removes a row, it calls
`copy_on_write` on its snapshots, and they preserve the row unless they are done with it. A snapshot
ends when its last reference is dropped.

`StoreSnapshot` decides which rows to preserve. Its subclasses differ in how they are read:
`SnapshotIterator` yields every row once, and `indexed_snapshot` looks rows up by key.

`copy_on_write` runs under the table's write lock, and reads need its read lock.
"""

import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwell.protocol.chunks import CHUNK_BYTES
from shardwell.protocol.errors import DiskFullError
from shardwell.runtime import buffers

_QUEUED_BYTES_MAX = 2 * CHUNK_BYTES  # in memory, for all iterators; the rest overflows to files
_SCAN_FACTOR = 16  # a batch of n rows examines at most this many times n row numbers

# While this is empty, a push skips copy-on-write without asking each of its stores.
active_snapshots = weakref.WeakSet["StoreSnapshot"]()


class StoreSnapshot(ABC):
    """The copy-on-write bookkeeping for a store of `row_count` rows."""

    # Whether unchanged rows are read through the live table, which finds them in memory or on
    # disk. If so, a row that a cache evicts need not be preserved.
    reads_live_table = False

    def __init__(self, row_count: int) -> None:
        self.renumber(row_count)
        active_snapshots.add(self)

    def renumber(self, row_count: int) -> None:
        """Treat the store's first `row_count` rows as unchanged. Later ones count as new."""
        # By row number, whether the snapshot no longer needs what is there. Mapped memory starts
        # as zeros, and becomes resident only where it is written.
        flags = buffers.map_memory(max(1, row_count), takes_huge_pages=False)
        self._is_done = np.frombuffer(flags, np.bool_, row_count)
        self._cursor = 0  # it is also done with all row numbers below this

    def copy_on_write(self, slab: NDArray[np.float32], rows: NDArray[np.int64]) -> None:
        """Preserve those of these rows that are still needed. Row numbers may repeat."""
        rows = rows[(rows >= self._cursor) & (rows < self._is_done.size)]
        rows = np.sort(rows[~self._is_done[rows]])
        rows = rows[np.diff(rows, prepend=-1) != 0]
        self._is_done[rows] = True
        batch_rows = max(1, CHUNK_BYTES // slab.strides[0])
        for start in range(0, rows.size, batch_rows):
            self._preserve(slab.take(rows[start : start + batch_rows], axis=0))

    @abstractmethod
    def _preserve(self, copies: NDArray[np.float32]) -> None:
        """Keep copies of rows, each of which starts with its key."""


class SnapshotIterator(StoreSnapshot):
    """A snapshot that yields each row once, in no particular order, for saves and digests.

    It scans the slab by row number. Preserved rows wait in a queue, which overflows to a temporary
    file in `scratch_dir`. If `wanted` is given, it selects the row numbers to yield.
    """

    def __init__(
        self, row_count: int, wanted: NDArray[np.bool_] | None, scratch_dir: Path | None
    ) -> None:
        self._queue: deque[NDArray[np.float32]] = deque()
        self._queued_bytes = 0
        self._scratch_dir = scratch_dir
        self._file: BinaryIO | None = None
        # The row count and the checksum of each batch. The file is read as a stack.
        self._file_batches: list[tuple[int, int]] = []
        self._file_rows = 0
        self._failure = ""
        super().__init__(row_count)
        if wanted is not None:
            self._is_done = ~wanted

    def __del__(self) -> None:
        _queue_budget.add(-self._queued_bytes)
        if self._file is not None:
            with suppress(OSError):
                self._file.close()

    @property
    def is_exhausted(self) -> bool:
        is_empty = not (self._queue or self._file_batches or self._failure)
        return self._cursor == self._is_done.size and is_empty

    def next_batch(
        self, slab: NDArray[np.float32], count: int
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Return about `count` rows, as a matrix and their row numbers in it.

        The matrix may be the live slab, so copy the rows before releasing the table's lock.
        """
        if self._failure:
            raise DiskFullError(
                "rows that changed while the table was being read could not be written to a "
                f"temporary file: {self._failure}. Free some disk space and try again"
            )
        is_scanned = self._cursor == self._is_done.size
        if self._queue and (is_scanned or sum(map(len, self._queue)) >= count):
            copies = self._dequeue(count)
            return copies, np.arange(len(copies))
        if is_scanned and self._file_batches and self._file is not None:
            row_count, checksum = self._file_batches.pop()
            copies = np.empty((row_count, slab.shape[1]), np.float32)
            self._file_rows -= len(copies)
            self._file.seek(self._file_rows * slab.strides[0])
            self._file.readinto(copies.data)  # type: ignore[attr-defined]
            if xxhash.xxh3_64_intdigest(copies.data) != checksum:
                detail = "a temporary file of rows is damaged. Check the disk, and try again"
                raise DiskFullError(detail, "disk_failed")
            return copies, np.arange(len(copies))
        start = self._cursor
        stop = min(start + count, self._is_done.size)
        if not self._is_done[start:stop].any():  # the usual case, and several times faster
            self._cursor = stop
            return slab, np.arange(start, stop)
        stop = min(start + _SCAN_FACTOR * count, self._is_done.size)
        rows = start + np.flatnonzero(~self._is_done[start:stop])[:count]
        self._cursor = int(rows[-1]) + 1 if rows.size == count else stop
        return slab, rows

    def _preserve(self, copies: NDArray[np.float32]) -> None:
        self._queue.append(copies)
        self._queued_bytes += copies.nbytes
        if _queue_budget.add(copies.nbytes):
            self._overflow_to_file()

    def _overflow_to_file(self) -> None:
        """Move the queue to the file. A disk error fails the iterator, never the write."""
        try:
            if self._file is None:
                self._file = cast(BinaryIO, tempfile.TemporaryFile(dir=self._scratch_dir))  # noqa: SIM115
            while self._queue:
                copies = self._dequeue(CHUNK_BYTES // self._queue[0].strides[0])
                self._file.seek(self._file_rows * copies.strides[0])
                self._file.write(copies.data)
                self._file.flush()
                self._file_batches.append((len(copies), xxhash.xxh3_64_intdigest(copies.data)))
                self._file_rows += len(copies)
        except OSError as error:
            self._failure = error.strerror or "the write failed"
            self._cursor = self._is_done.size  # nothing more needs preserving
            while self._queue:
                self._dequeue(0)

    def _dequeue(self, rows_max: int) -> NDArray[np.float32]:
        """Remove the oldest batch, and as many more as fit in `rows_max`. Return them joined."""
        batches = [self._queue.popleft()]
        row_count = len(batches[0])
        while self._queue and row_count + len(self._queue[0]) <= rows_max:
            batches.append(self._queue.popleft())
            row_count += len(batches[-1])
        size_bytes = sum(batch.nbytes for batch in batches)
        self._queued_bytes -= size_bytes
        _queue_budget.add(-size_bytes)
        return np.concatenate(batches) if len(batches) > 1 else batches[0]


class _QueueBudget:
    """The bytes that all of this process's iterators have queued in memory."""

    def __init__(self) -> None:
        self._queued_bytes = 0
        self._lock = threading.RLock()  # reentrant, since `__del__` may run while it is held

    def add(self, size_bytes: int) -> bool:
        """Adjust the total, and return whether it is now over the limit."""
        with self._lock:
            self._queued_bytes += size_bytes
            return self._queued_bytes > _QUEUED_BYTES_MAX


_queue_budget = _QueueBudget()
