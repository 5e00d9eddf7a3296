"""The files of sorted runs in a shard's data folder, and their lifetimes.

A file is written once, synced, and only then read. Files are reference counted: a file is deleted
only when no table, running save or snapshot refers to its `RunFile`.

Plain methods block on the disk, and may be called from several worker threads at once. Properties
do no I/O, so the event loop may read them.
"""

import asyncio
import errno
import itertools
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import DiskFullError, UnavailableError
from shardwell.runtime.threads import in_thread

_FILE_NAME = re.compile(r"rows-(\d{12})")
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DELETION_WAIT_S, _DELETION_POLL_S = 60, 0.1


class RunDisk(Protocol):
    """The part of `wal.disk.Disk` that this package uses."""

    def free_bytes(self) -> int: ...

    def list_files(self) -> list[str]: ...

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

    def sync_folder(self) -> None: ...


class RunFile:
    """The open file of a run. Dropping the last reference queues the file for deletion."""

    def __init__(self, number: int, obsolete: list[tuple[str, int]]) -> None:
        self.number = number
        self.name = f"rows-{number:012d}"
        self.handle = -1
        self.size_bytes = 0
        self._obsolete = obsolete

    def __del__(self) -> None:
        # This can run on any thread, including the event loop's, so it only queues the deletion.
        self._obsolete.append((self.name, self.handle))


class RunFolder:
    """Creates, opens and deletes the run files of all of a shard's tables, and limits their size.

    `log_bytes` returns the disk space that the shard's next snapshot frees, apart from run files.
    """

    def __init__(self, disk: RunDisk, log_bytes: Callable[[], int] = lambda: 0) -> None:
        self.disk = disk
        self.log_bytes = log_bytes
        self.used_bytes = 0  # counted before a write and after a deletion, so never too low
        self.limit_bytes: float = math.inf
        self.exempt_writes = 0  # while one is in progress, the limit is not enforced
        self.changed_stores: set[int] = set()  # the ids of stores whose sizes must be read again
        self.written_bytes = 0  # approximate: concurrent threads may lose an update
        self.blocks_read = 0  # by point lookups since the last snapshot
        self.snapshot_at_bytes = 0  # the value of `written_bytes` at the last snapshot
        # These pin the files of the snapshot that a restart would read, and of one in progress.
        self.snapshot_files: frozenset[RunFile] = frozenset()
        self.pending_snapshot_files: frozenset[RunFile] = frozenset()
        self._sizes: dict[str, int] = {}
        self._sizes_lock = threading.Lock()
        self._obsolete: list[tuple[str, int]] = []
        self._file_numbers: Iterator[int] | None = None

    @property
    def has_files(self) -> bool:
        return bool(self._sizes)

    def available_bytes(self) -> int:
        """Return how much the files may still grow, given --max-disk and the free space."""
        return int(max(0, min(self.disk.free_bytes(), self.limit_bytes - self.used_bytes)))

    def create(self) -> RunFile:
        with _translate_write_errors():
            if self._file_numbers is None:
                self._file_numbers = itertools.count(
                    1 + max(self._list_run_files().values(), default=0)
                )
            file = RunFile(next(self._file_numbers), self._obsolete)
            self._sizes[file.name] = 0
            file.handle = self.disk.open(file.name)
        return file

    def append(self, file: RunFile, data: memoryview) -> None:
        offset = file.size_bytes
        with self._sizes_lock:
            if self.used_bytes + len(data) > self.limit_bytes and not self.exempt_writes:
                raise disk_full("--max-disk is reached")
            self._sizes[file.name] = file.size_bytes = offset + len(data)
            self.used_bytes += len(data)
        with _translate_write_errors():
            self.disk.write(file.handle, [data], offset)
            # One large sync at the end would stall the write-ahead log's syncs behind it.
            self.disk.sync(file.handle)
        self.written_bytes += len(data)

    def finish(self, file: RunFile) -> None:
        """Reopen a fully written file for direct reads."""
        with _translate_write_errors():
            write_handle, file.handle = file.handle, self.disk.open_blocks(file.name)
            self.disk.close(write_handle)
            if self.disk.size(file.handle) != file.size_bytes:
                raise OSError(errno.ENOENT, f"{file.name} was deleted")

    def reopen(self, number: int, size_bytes: int) -> RunFile:
        """Open a file that the snapshot lists, during recovery."""
        name = f"rows-{number:012d}"
        with self.translate_read_errors(name):
            handle = self.disk.open_blocks(name)
        file = RunFile(number, self._obsolete)
        file.handle = handle
        with self._sizes_lock:
            self.used_bytes += size_bytes - self._sizes.get(name, 0)
            self._sizes[name] = file.size_bytes = size_bytes
        self.snapshot_files |= {file}
        return file

    def delete_unlisted(self) -> None:
        """Delete the files that the snapshot does not list. Call this once it has been loaded."""
        with suppress(OSError):
            if unlisted := self._list_run_files().keys() - self._sizes.keys():
                # Without this sync, a power loss could restore an older snapshot that needs them.
                self.disk.sync_folder()
                for name in sorted(unlisted):
                    self.disk.delete(name)

    def delete_unused(self) -> None:
        """Close and delete the files whose last reference has been dropped."""
        while self._obsolete:
            # Another thread may empty the queue. A failed deletion is repeated at the next start.
            with suppress(IndexError, OSError):
                name, handle = self._obsolete.pop()
                try:
                    if handle >= 0:
                        self.disk.close(handle)
                    self.disk.delete(name)
                finally:
                    with self._sizes_lock:
                        self.used_bytes -= self._sizes.pop(name, 0)

    async def wait_until_deleted(self, live_files: Callable[[], Iterable[RunFile]]) -> None:
        """Wait until the files that no table has now are gone. A digest may still read one.

        A file that is being written counts too, until it becomes one of the `live_files`.
        """

        def remaining() -> set[str]:
            self.delete_unused()
            with _translate_write_errors():
                names = set(self._list_run_files())
                self.disk.sync_folder()
            return names

        names = await in_thread(remaining)
        for _ in range(int(_DELETION_WAIT_S / _DELETION_POLL_S)):
            names -= {file.name for file in live_files()}
            if not (names := names & await in_thread(remaining)):
                return
            await asyncio.sleep(_DELETION_POLL_S)
        raise UnavailableError(f"{min(names)} in --data-dir is still being read", "busy")

    def has_all(self, files: Iterable[RunFile]) -> bool:
        """Return whether all files are still in the folder.

        A file that was deleted from outside stays readable through its handle, but a snapshot must
        not list it.
        """
        with suppress(OSError):
            return {file.name for file in files} <= set(self.disk.list_files())
        return False

    def set_pending_snapshot_files(self, files: frozenset[RunFile]) -> None:
        """Record which files the snapshot that is being written will list."""
        self.pending_snapshot_files = files

    def pin_for_snapshot(self, files: frozenset[RunFile]) -> None:
        """Make a new snapshot's files durable and pin them, before it replaces the old snapshot."""
        if files:
            with _translate_write_errors():
                if not self.has_all(files):
                    raise OSError(errno.ENOENT, "a file of rows was deleted")
                self.disk.sync_folder()
        self.snapshot_files |= files

    def set_snapshot_files(self, files: frozenset[RunFile]) -> None:
        """Unpin the old snapshot's files, once the new one, which lists `files`, is durable."""
        self.snapshot_files = files
        self.blocks_read = 0
        self.snapshot_at_bytes = self.written_bytes
        self.delete_unused()

    @contextmanager
    def translate_read_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            detail = (
                f"{name} in --data-dir cannot be read: {error.strerror}. If it is gone for good, "
                "put an empty file in its place, restart the shard, and load its table"
            )
            raise DiskFullError(detail, "disk_failed") from error

    def _list_run_files(self) -> dict[str, int]:
        """Return the number of every run file in the folder, by name."""
        matches = map(_FILE_NAME.fullmatch, self.disk.list_files())
        return {match[0]: int(match[1]) for match in matches if match}


def disk_full(cause: str) -> DiskFullError:
    return DiskFullError(
        f"the shard has no disk space for more rows: {cause}. Pulls, saves and deletes still "
        "work. Delete rows, drop a table, or add disk space or shards"
    )


class DamagedRunError(DiskFullError):
    """A part of a run's file fails its checksum, so no later attempt can read it."""

    def __init__(self, file_name: str, part: str) -> None:
        self.file_name = file_name
        self.damage = f"{part} of {file_name} in --data-dir is damaged"
        advice = (
            "Load or drop its table, which `shardwell status` names. Instead, a replica may be "
            "stopped and its folder moved away, and a read-only shard needs only a restart"
        )
        super().__init__(f"{self.damage}. {advice}", "disk_failed")


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NO_SPACE_ERRNOS:
            raise disk_full("the disk is full") from error
        detail = f"the shard cannot write rows to --data-dir: {error.strerror}"
        raise DiskFullError(detail, "disk_failed") from error
