"""A store's rows as they were at one instant, read while other requests change them."""

import tempfile
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.chunks import CHUNK_BYTES

_HELD_BYTES_MAX = CHUNK_BYTES  # of rows set aside; more wait in a file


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

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    @property
    def is_over(self) -> bool:
        return self._next == self._is_done.size and not self._held and not self._filed

    def set_aside(self, slab: NDArray[np.float32], rows: NDArray[np.int64]) -> None:
        rows = rows[(rows >= self._next) & (rows < self._is_done.size)]
        rows = np.sort(rows[~self._is_done[rows]])
        rows = rows[np.diff(rows, prepend=-1) != 0]
        self._is_done[rows] = True
        step = max(1, CHUNK_BYTES // slab.strides[0])
        for start in range(0, rows.size, step):
            self._held.append(slab.take(rows[start : start + step], axis=0))
            if sum(each.nbytes for each in self._held) > 2 * _HELD_BYTES_MAX:
                self._spill()

    def take(
        self, slab: NDArray[np.float32], count: int
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """About `count` rows, as a matrix and their numbers in it. Copy them within this turn."""
        is_last = self._next == self._is_done.size
        if self._held and (is_last or sum(map(len, self._held)) >= count):
            return (rows := self._joined(count)), np.arange(len(rows))
        if is_last and self._filed and self._file is not None:
            rows = np.empty((self._filed.pop(), slab.shape[1]), np.float32)
            self._file.seek(sum(self._filed) * slab.strides[0])
            self._file.readinto(rows.data)  # type: ignore[attr-defined]
            return rows, np.arange(len(rows))
        start = self._next
        found = np.flatnonzero(~self._is_done[start : start + 16 * count])[:count]
        self._next = start + (found[-1] + 1 if found.size == count else 16 * count)
        self._next = min(int(self._next), self._is_done.size)
        return slab, start + found

    def _spill(self) -> None:
        with suppress(OSError):  # with no room on disk, they stay in memory
            if self._file is None:
                self._file = cast(BinaryIO, tempfile.TemporaryFile(buffering=0, dir=self._scratch))  # noqa: SIM115
            rows = self._joined(CHUNK_BYTES // self._held[0].strides[0])
            self._held.appendleft(rows)
            self._file.seek(sum(self._filed) * rows.strides[0])
            if self._file.write(rows.data) == rows.nbytes:
                self._filed.append(len(rows))
                self._held.popleft()

    def _joined(self, count: int) -> NDArray[np.float32]:
        parts = [self._held.popleft()]
        while self._held and sum(map(len, parts)) + len(self._held[0]) <= count:
            parts.append(self._held.popleft())
        return np.concatenate(parts) if len(parts) > 1 else parts[0]
