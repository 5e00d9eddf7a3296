"""The files of rows within a data folder. Its methods block, and its properties do not.

A file is written once and synced, and only then read. It lasts for as long as anything refers to
it: a table, a save that is under way, or the snapshot that a restart would read.
"""

import errno
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import DiskFullError

_NAME = re.compile(r"rows-(\d{12})")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Files(Protocol):
    """As much of `log.disk.Disk` as is used here."""

    def free_bytes(self) -> int: ...

    def names(self) -> list[str]: ...

    def open(self, name: str) -> int: ...

    def open_blocks(self, name: str) -> int: ...

    def close(self, file: int) -> None: ...

    def size(self, file: int) -> int: ...

    def read(self, file: int, into: memoryview, offset: int) -> memoryview: ...

    def read_blocks(
        self, files: NDArray[np.int64], offsets: NDArray[np.int64], into: NDArray[np.uint8]
    ) -> None: ...

    def write(self, file: int, parts: Sequence[memoryview], offset: int) -> None: ...

    def sync(self, file: int) -> None: ...

    def delete(self, name: str) -> None: ...

    def sync_names(self) -> None: ...


class RunFile:
    def __init__(self, number: int, unused: list[tuple[str, int]]) -> None:
        self.number = number
        self.name = f"rows-{number:012d}"
        self.handle = -1
        self.size_bytes = 0
        self._unused = unused

    def __del__(self) -> None:
        self._unused.append((self.name, self.handle))  # on any thread, so it only leaves a note


class RunFolder:
    def __init__(self, disk: Files) -> None:
        self.disk = disk
        self.limit_bytes: float = math.inf
        self.written_bytes = 0  # threads that overlap may lose a count
        self.blocks_read = 0  # for single keys, since the last snapshot
        self.snapshot_at_bytes = 0  # what had been written by then
        self.kept: frozenset[RunFile] = frozenset()  # for a restart
        self.listed: frozenset[RunFile] = frozenset()  # by the snapshot that is being taken
        self._sizes: dict[str, int] = {}
        self._unused: list[tuple[str, int]] = []
        self._numbers: Iterator[int] | None = None

    @property
    def used_bytes(self) -> int:
        return sum(list(self._sizes.values()))

    @property
    def has_files(self) -> bool:
        return bool(self._sizes)

    def room_bytes(self) -> int:
        return int(max(0, min(self.disk.free_bytes(), self.limit_bytes - self.used_bytes)))

    def create(self) -> RunFile:
        with _writing():
            if self._numbers is None:
                self._numbers = itertools.count(1 + max(self._found().values(), default=0))
            file = RunFile(next(self._numbers), self._unused)
            self._sizes[file.name] = 0
            file.handle = self.disk.open(file.name)
        return file

    def append(self, file: RunFile, data: memoryview) -> None:
        offset = file.size_bytes
        self._sizes[file.name] = file.size_bytes = offset + len(data)
        with _writing():
            self.disk.write(file.handle, [data], offset)
            self.disk.sync(file.handle)  # a little at a time, or the log's syncs would wait for all
        self.written_bytes += len(data)

    def finish(self, file: RunFile) -> None:
        with _writing():
            written, file.handle = file.handle, self.disk.open_blocks(file.name)
            self.disk.close(written)
            if self.disk.size(file.handle) != file.size_bytes:
                raise OSError(errno.ENOENT, f"{file.name} was deleted")

    def reopen(self, number: int, size_bytes: int) -> RunFile:
        """One that the snapshot lists."""
        name = f"rows-{number:012d}"
        with self.reading(name):
            handle = self.disk.open_blocks(name)
        file = RunFile(number, self._unused)
        file.handle = handle
        self._sizes[name] = file.size_bytes = size_bytes
        self.kept |= {file}
        return file

    def delete_unlisted(self) -> None:
        """Once a start has read the snapshot: the files that were written after it."""
        with suppress(OSError):
            if unlisted := self._found().keys() - self._sizes.keys():
                self.disk.sync_names()  # or an older snapshot could come back, and need them
                for name in sorted(unlisted):
                    self.disk.delete(name)

    def delete_unused(self) -> None:
        while self._unused:
            with suppress(IndexError, OSError):  # another thread took it; or a start deletes it
                name, handle = self._unused.pop()
                self._sizes.pop(name, None)
                if handle >= 0:
                    self.disk.close(handle)
                self.disk.delete(name)

    def has_all(self, files: Iterable[RunFile]) -> bool:
        """One that somebody has deleted can still be read, but no snapshot can list it."""
        with suppress(OSError):
            return {file.name for file in files} <= set(self.disk.names())
        return False

    def keep_also(self, files: frozenset[RunFile]) -> None:
        """A snapshot that lists them is about to replace the last one."""
        if files:
            with _writing():
                if not self.has_all(files):
                    raise OSError(errno.ENOENT, "a file of rows was deleted")
                self.disk.sync_names()
        self.kept |= files

    def keep_only(self, files: frozenset[RunFile]) -> None:
        """That snapshot is safe."""
        self.kept, self.blocks_read, self.snapshot_at_bytes = files, 0, self.written_bytes
        self.delete_unused()

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            detail = f"{name} in --data-dir cannot be read: {error.strerror}"
            raise DiskFullError(detail, "disk_failed") from error

    def _found(self) -> dict[str, int]:
        matches = map(_NAME.fullmatch, self.disk.names())
        return {match[0]: int(match[1]) for match in matches if match}


def no_room(cause: str) -> DiskFullError:
    return DiskFullError(
        f"it has no room on disk for more rows: {cause}. It still serves pulls, saves and "
        "deletes. Delete rows, or add disk or shards"
    )


def damaged(name: str, part: str) -> DiskFullError:
    detail = f"{part} of {name} in --data-dir is damaged. Load the table from a checkpoint"
    return DiskFullError(f"{detail}, or let a replica take over", "disk_failed")


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise no_room("the disk is full") from error
        detail = f"it cannot write rows to --data-dir: {error.strerror}"
        raise DiskFullError(detail, "disk_failed") from error
