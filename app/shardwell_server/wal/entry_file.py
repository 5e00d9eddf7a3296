"""Names, lists and reads the files of a data folder, above all log segments and snapshots."""

import re
from collections.abc import Iterator

import numpy as np

from shardwell.runtime import buffers
from shardwell_server.wal import entries
from shardwell_server.wal.disk import Disk
from shardwell_server.wal.entries import LogEntry

_SEARCH_STEP_BYTES = 16 << 20


def file_name(kind: str, lsn: int) -> str:
    """Return the name of a "log" or "snapshot" file. Names of one kind sort by LSN."""
    return f"{kind}-{lsn:020d}"


def files_by_lsn(disk: Disk, kind: str) -> dict[int, str]:
    """Return the names of the folder's files of one kind, in LSN order."""
    names = [name for name in disk.list_files() if re.fullmatch(rf"{kind}-\d{{20}}", name)]
    return {int(name[-20:]): name for name in names}


def read_small_file(disk: Disk, name: str) -> bytes:
    with EntryFile(disk, name) as file:
        return bytes(file.read(0, file.size))


def replace_small_file(disk: Disk, name: str, content: bytes) -> None:
    """Replace a file atomically and durably. A failure raises OSError."""
    draft_name = f"{name}.draft"
    disk.delete(draft_name)
    file = disk.open(draft_name)
    try:
        disk.write(file, [memoryview(content)], 0)
        disk.sync(file)
    finally:
        disk.close(file)
    disk.rename(draft_name, name)
    disk.sync_folder()


class EntryFile:
    """A sequential reader, used with `with`. Its methods block.

    `start` and `end` are the byte offsets of the entry that `entries` yielded last.
    """

    def __init__(self, disk: Disk, name: str) -> None:
        self.name = name
        self.start = self.end = 0
        self.has_salvaged = False
        self._disk = disk
        self._file = disk.open(name)
        self.size = disk.size(self._file)

    def __enter__(self) -> "EntryFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._disk.close(self._file)

    def entries(
        self, after: int | None = None, synced_lsn: int | None = None
    ) -> Iterator[LogEntry]:
        """Yield entries until the end of the file, or the first that is truncated or damaged.

        If `after` is given, LSNs must also be consecutive from `after + 1`. That stops at the stale
        entries which a recycled segment has beyond its new ones.

        An entry up to `synced_lsn` cannot be torn. If its rows are damaged, the record of their
        loss is yielded in its place, and reading goes on.
        """
        previous_lsn = after
        while size := entries.size_of(prefix := self.read(self.end, entries.PREFIX_BYTES)):
            if previous_lsn is not None:
                if entries.lsn_of(prefix) != previous_lsn + 1:
                    return
                previous_lsn += 1
            entry = entries.decode(data := self.read(self.end, min(size, self.size - self.end)))
            if entry is None and synced_lsn is not None and entries.lsn_of(prefix) <= synced_lsn:
                entry = entries.salvage(data, f"{self.name} is damaged at byte {self.end}")
                self.has_salvaged |= entry is not None
            if entry is None:
                return
            self.start, self.end = self.end, self.end + size
            yield entry

    def has_later_entry(self, lsn: int) -> bool:
        """Return whether a head with a higher LSN lies beyond the entry that stopped `entries`."""
        bad_entry_bytes = entries.size_of(self.read(self.end, entries.PREFIX_BYTES)) or 1
        for offset in range(self.end + bad_entry_bytes, self.size, _SEARCH_STEP_BYTES):
            # The reads overlap, so that a head which crosses their boundary is found.
            data = self.read(offset, _SEARCH_STEP_BYTES + entries.PREFIX_BYTES)
            if entries.contains_entry_after(bytes(data), lsn):
                return True
        return False

    def rewrite_last_entry(self) -> None:
        """Write the entry that was yielded last over itself, so that the next fsync covers it.

        After a failed fsync, Linux keeps the unwritten pages in its cache but marks them clean.
        Such an entry can be read, although it is not on the disk.
        """
        self._disk.write(self._file, [self.read(self.start, self.end - self.start)], self.start)

    def read(self, offset: int, size: int) -> memoryview:
        """Read up to `size` bytes into a new buffer."""
        return self._disk.read(self._file, buffers.flat(size, np.uint8).data, offset)
