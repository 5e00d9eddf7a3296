"""The file `synced`, which holds an LSN up to which the log is known to be on the disk.

Recovery uses the mark to tell corruption from a torn tail. Damage before the mark means that
acknowledged writes were lost. Beyond it, a power loss may have dropped pages in any order.
"""

import struct

import xxhash

from shardwell_server.wal.disk import Disk
from shardwell_server.wal.entry_file import EntryFile

_NAME = "synced"
_FORMAT = struct.Struct("<QQ")  # the LSN and its checksum


class SyncMark:
    """The writer of the mark. Its methods block, raise OSError, and must not run concurrently."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._file = -1

    @property
    def is_open(self) -> bool:
        return self._file >= 0

    def reopen(self, lsn: int) -> None:
        """Open or create the file, and durably set the mark, which may move it back."""
        if self.is_open:
            self._disk.close(self._file)
        self._file = -1  # in case opening fails
        self._file = self._disk.open(_NAME)
        self.advance(lsn)
        self._disk.sync(self._file)

    def advance(self, lsn: int) -> None:
        """Move the mark forward. It needs no fsync, because an older mark only claims less."""
        self._disk.write(self._file, [memoryview(_FORMAT.pack(lsn, _checksum(lsn)))], 0)


def read_sync_mark(disk: Disk) -> int | None:
    """Return the marked LSN, or None if the file is missing or damaged."""
    if _NAME not in disk.list_files():
        return None
    with EntryFile(disk, _NAME) as file:
        lsn, checksum = _FORMAT.unpack(bytes(file.read(0, _FORMAT.size)).ljust(_FORMAT.size))
    return lsn if checksum == _checksum(lsn) else None


def _checksum(lsn: int) -> int:
    return xxhash.xxh3_64_intdigest(lsn.to_bytes(8, "little"))
