"""The file system calls that a data folder makes, behind one class.

Nothing else in a data folder touches the file system, so the simulator can substitute a disk that
fails and loses unsynced pages.
"""

import errno
import fcntl
import os
import shutil
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.buffers import byte_range
from shardwell.runtime.private_files import PRIVATE_FILE_MODE, make_private_folder
from shardwell_server.stores.folder import sync_folder

_IOV_MAX = 1024  # the most buffers that one pwritev takes


class Disk:
    """The files of one folder, by name or descriptor.

    Every method blocks, and raises OSError on failure. Reads and writes give their offsets, so
    threads may share a descriptor.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.scratch_dir: Path | None = path  # for temporary files
        self._lock_file = -1

    def lock_folder(self) -> None:
        """Create the folder if needed and lock it. Raise BlockingIOError if it is in use."""
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        make_private_folder(self.path)
        for folder in created:  # otherwise a power loss could lose it, with its synced files
            sync_folder(folder.parent)
        if self._lock_file >= 0:
            os.close(self._lock_file)
        self._lock_file = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, PRIVATE_FILE_MODE)
        fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def free_bytes(self) -> int:
        with suppress(OSError):
            return shutil.disk_usage(self.path).free
        return 0

    def list_files(self) -> list[str]:
        return sorted(file.name for file in self.path.iterdir())

    def open(self, name: str) -> int:
        """Open a file for reading and writing, and create it if it is missing."""
        file = os.open(self.path / name, os.O_RDWR | os.O_CREAT, PRIVATE_FILE_MODE)
        # Log files are reused, so a world-readable one would expose new records too.
        if (mode := os.fstat(file).st_mode) & stat.S_IRWXO:
            with suppress(OSError):  # another user's file, or a file system without modes
                os.fchmod(file, mode & ~stat.S_IRWXO)
        return file

    def open_blocks(self, name: str) -> int:
        """Open a file for `read_blocks`, whose offsets, sizes and buffers are page-aligned."""
        return self.open(name)

    def close(self, file: int) -> None:
        os.close(file)

    def size(self, file: int) -> int:
        return os.fstat(file).st_size

    def is_deleted(self, file: int) -> bool:
        return os.fstat(file).st_nlink == 0

    def read(self, file: int, into: memoryview, offset: int) -> memoryview:
        """Read into a buffer, and return the filled part, which is short only at the file's end."""
        filled = 0
        while filled < len(into) and (count := os.preadv(file, [into[filled:]], offset + filled)):
            filled += count
        return into[:filled]

    def read_blocks(
        self, files: NDArray[np.int64], offsets: NDArray[np.int64], into: NDArray[np.uint8]
    ) -> None:
        """Fill row `n` of `into` from `files[n]` at `offsets[n]`."""
        for file, offset, block in zip(files.tolist(), offsets.tolist(), into, strict=True):
            if len(self.read(file, block.data, offset)) < block.size:
                raise OSError(errno.EIO, "a block was read only in part")

    def write(self, file: int, parts: Sequence[memoryview], offset: int) -> None:
        """Write all the buffers in order, continuing after short writes."""
        pending = [part for part in parts if part]
        while pending:
            written = os.pwritev(file, pending[:_IOV_MAX], offset)
            offset, pending = offset + written, byte_range(pending, written, sys.maxsize)

    def truncate(self, file: int, size: int) -> None:
        os.ftruncate(file, size)

    def sync(self, file: int) -> None:
        os.fdatasync(file)

    def rename(self, name: str, new_name: str) -> None:
        (self.path / name).replace(self.path / new_name)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self.path / name).unlink()

    def sync_folder(self) -> None:
        """Make the creations, renames and deletions so far durable."""
        sync_folder(self.path)
