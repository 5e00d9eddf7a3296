"""Every call that a data folder makes to the operating system. Tests put a failing one here."""

import errno
import fcntl
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwell_server.stores.folder import sync_folder

_PARTS_MAX = 1024  # that one call takes


class Disk:
    """Files by name within one folder. Each method blocks, and fails with an OSError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.scratch: Path | None = path  # for what need not outlive the process
        self._lock = -1

    def claim(self) -> None:
        """Make the folder if need be, and hold it. BlockingIOError says that another does."""
        self.path.mkdir(parents=True, exist_ok=True)
        if self._lock >= 0:
            os.close(self._lock)
        self._lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT)
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def free_bytes(self) -> int:
        with suppress(OSError):
            return shutil.disk_usage(self.path).free
        return 0

    def names(self) -> list[str]:
        return sorted(file.name for file in self.path.iterdir())

    def open(self, name: str) -> int:
        """For reading and writing. It is made if it is not there."""
        return os.open(self.path / name, os.O_RDWR | os.O_CREAT, 0o644)

    def open_blocks(self, name: str) -> int:
        """For reading only whole pages, into memory that starts at one."""
        return self.open(name)

    def close(self, file: int) -> None:
        os.close(file)

    def size(self, file: int) -> int:
        return os.fstat(file).st_size

    def is_deleted(self, file: int) -> bool:
        return os.fstat(file).st_nlink == 0

    def read(self, file: int, into: memoryview, offset: int) -> memoryview:
        """As much of `into` as the file could fill."""
        filled = 0
        while filled < len(into) and (count := os.preadv(file, [into[filled:]], offset + filled)):
            filled += count
        return into[:filled]

    def read_blocks(
        self, files: NDArray[np.int64], offsets: NDArray[np.int64], into: NDArray[np.uint8]
    ) -> None:
        """Fill each row of `into` from its file."""
        for file, offset, block in zip(files.tolist(), offsets.tolist(), into, strict=True):
            if len(self.read(file, block.data, offset)) < block.size:
                raise OSError(errno.EIO, "a read fell short")

    def write(self, file: int, parts: Sequence[memoryview], offset: int) -> None:
        left = [part for part in parts if part]
        while left:
            written = os.pwritev(file, left[:_PARTS_MAX], offset)
            offset, whole = offset + written, 0
            while whole < len(left) and written >= len(left[whole]):
                written, whole = written - len(left[whole]), whole + 1
            left = left[whole:]
            if written:
                left[0] = left[0][written:]

    def truncate(self, file: int, size: int) -> None:
        os.ftruncate(file, size)

    def sync(self, file: int) -> None:
        os.fdatasync(file)

    def rename(self, name: str, new_name: str) -> None:
        (self.path / name).replace(self.path / new_name)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self.path / name).unlink()

    def sync_names(self) -> None:
        sync_folder(self.path)
