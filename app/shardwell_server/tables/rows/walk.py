"""A store's rows as they were at one instant, read while other requests change them."""

import tempfile
import threading
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.chunks import CHUNK_BYTES
from shardwell.protocol.errors import DiskFullError

_HELD_BYTES_MAX = 2 * CHUNK_BYTES  # of the rows that all walks have set aside; more wait in files
under_way = weakref.WeakSet["Walk"]()


class Walk:
    """The store calls `set_aside` for rows that are about to change, move or go."""

    def __init__(self, count: int, wanted: NDArray[np.bool_] | None, scratch: Path | None) -> None:
        self._next = 0
        # Zeros are resident only where they are written.
        self._is_done = np.zeros(count, np.bool_) if wanted is None else ~wanted
        self._held: deque[NDArray[np.float32]] = deque()
        self._scratch = scratch
        self._file: BinaryIO | None = None
        self._filed: list[int] = []  # how many rows each write to the file had
        self._filed_rows = 0
        self._failure = ""
        self._held_bytes = 0
        under_way.add(self)

    def __del__(self) -> None:
        _budget.add(-self._held_bytes)
        if self._file is not None:
            with suppress(OSError):
                self._file.close()

    @property
    def is_over(self) -> bool:
        is_empty = not (self._held or self._filed or self._failure)
        return self._next == self._is_done.size and is_empty

    def set_aside(self, slab: NDArray[np.float32], rows: NDArray[np.int64]) -> None:
        rows = rows[(rows >= self._next) & (rows < self._is_done.size)]
        rows = np.sort(rows[~self._is_done[rows]])
        rows = rows[np.diff(rows, prepend=-1) != 0]
        self._is_done[rows] = True
        step = max(1, CHUNK_BYTES // slab.strides[0])
        for start in range(0, rows.size, step):
            self._held.append(slab.take(rows[start : start + step], axis=0))
            self._held_bytes += self._held[-1].nbytes
            if _budget.add(self._held[-1].nbytes):
                self._spill()

    def take(
        self, slab: NDArray[np.float32], count: int
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """About `count` rows, as a matrix and their numbers in it. Copy them within this turn."""
        if self._failure:
            raise DiskFullError(
                f"rows that changed meanwhile could not be set aside: {self._failure}"
            )
        is_last = self._next == self._is_done.size
        if self._held and (is_last or sum(map(len, self._held)) >= count):
            return (rows := self._joined(count)), np.arange(len(rows))
        if is_last and self._filed and self._file is not None:
            rows = np.empty((self._filed.pop(), slab.shape[1]), np.float32)
            self._filed_rows -= len(rows)
            self._file.seek(self._filed_rows * slab.strides[0])
            self._file.readinto(rows.data)  # type: ignore[attr-defined]
            return rows, np.arange(len(rows))
        start = self._next
        found = np.flatnonzero(~self._is_done[start : start + 16 * count])[:count]
        self._next = start + (found[-1] + 1 if found.size == count else 16 * count)
        self._next = min(int(self._next), self._is_done.size)
        return slab, start + found

    def _spill(self) -> None:
        """With no room on disk either, the walk fails, and not the shard."""
        try:
            if self._file is None:
                self._file = cast(BinaryIO, tempfile.TemporaryFile(dir=self._scratch))  # noqa: SIM115
            while self._held:
                rows = self._joined(CHUNK_BYTES // self._held[0].strides[0])
                self._file.seek(self._filed_rows * rows.strides[0])
                self._file.write(rows.data)
                self._file.flush()
                self._filed.append(len(rows))
                self._filed_rows += len(rows)
        except OSError as error:
            self._failure, self._next = error.strerror or "it failed", self._is_done.size
            while self._held:
                self._joined(0)

    def _joined(self, count: int) -> NDArray[np.float32]:
        parts, rows = [self._held.popleft()], 0
        while self._held and (rows := rows + len(parts[-1])) + len(self._held[0]) <= count:
            parts.append(self._held.popleft())
        self._held_bytes -= (size_bytes := sum(part.nbytes for part in parts))
        _budget.add(-size_bytes)
        return np.concatenate(parts) if len(parts) > 1 else parts[0]


class _Budget:
    def __init__(self) -> None:
        self._held_bytes = 0
        self._counting = threading.RLock()  # a finalizer may come at any moment

    def add(self, size_bytes: int) -> bool:
        """Whether all walks together now hold too much."""
        with self._counting:
            self._held_bytes += size_bytes
            return self._held_bytes > _HELD_BYTES_MAX


_budget = _Budget()
