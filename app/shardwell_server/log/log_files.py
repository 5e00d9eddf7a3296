"""Reads the entries of a log or a snapshot from its file, as far as they are whole."""

from collections.abc import Iterator

import numpy as np

from shardwell.runtime import buffers
from shardwell_server.log import entries
from shardwell_server.log.disk import Disk
from shardwell_server.log.entries import Entry

_SEARCHED_BYTES = 16 << 20


class EntryFile:
    """`end` is where the last entry that was given ends, and `start` where it begins."""

    def __init__(self, disk: Disk, name: str) -> None:
        self.name = name
        self.start = self.end = 0
        self._disk = disk
        self._file = disk.open(name)
        self.size = disk.size(self._file)

    def __enter__(self) -> "EntryFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._disk.close(self._file)

    def entries(self, after: int | None = None) -> Iterator[Entry]:
        """With `after`, only while their numbers count on from it: a reused file has older ones."""
        while size := entries.size_of(head := self.read(self.end, entries.PREFIX_BYTES)):
            if after is not None and entries.number_of(head) != (after := after + 1):
                return
            entry = entries.decode(self.read(self.end, min(size, self.size - self.end)))
            if entry is None:
                return
            self.start, self.end = self.end, self.end + size
            yield entry

    def has_later_entry(self, after: int) -> bool:
        """Whether anything beyond the entry that stopped `entries` looks like a newer one."""
        first = self.end + max(1, entries.size_of(self.read(self.end, entries.PREFIX_BYTES)) or 0)
        return any(
            entries.has_start(
                bytes(self.read(start, _SEARCHED_BYTES + entries.PREFIX_BYTES)), after
            )
            for start in range(first, self.size, _SEARCHED_BYTES)
        )

    def write_again(self) -> None:
        """The last entry. After a failed sync, Linux holds pages that it will never write."""
        self._disk.write(self._file, [self.read(self.start, self.end - self.start)], self.start)

    def read(self, offset: int, size: int) -> memoryview:
        return self._disk.read(self._file, buffers.flat(size, np.uint8).data, offset)
