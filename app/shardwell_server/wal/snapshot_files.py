"""The snapshot files of a data folder. `snapshot-N` holds the shard's state after record N.

A snapshot is written as a draft and then renamed, so a file with that name is always complete.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from shardwell_server.wal.disk import Disk
from shardwell_server.wal.entries import LogEntry
from shardwell_server.wal.entry_file import EntryFile, file_name, files_by_lsn
from shardwell_server.wal.folder_errors import corrupt_error, translate_os_errors

_KIND = "snapshot"
_DRAFT = "snapshot.draft"


class SnapshotFiles:
    """Reads and writes snapshots. Its methods block, and must not run concurrently."""

    def __init__(self, disk: Disk) -> None:
        self.current_name: str | None = None  # of the snapshot that a recovery would need
        self.current_bytes = 0  # its size
        self.has_damage = False  # whether `read` has replaced an entry by the record of its loss
        self._disk = disk
        self._draft = -1
        self._draft_bytes = 0

    @property
    def draft_bytes(self) -> int:
        return self._draft_bytes if self._draft >= 0 else 0

    def latest_lsn(self) -> int | None:
        """Return the LSN of the newest snapshot, or None if there is none."""
        return max(files_by_lsn(self._disk, _KIND), default=None)

    def read(self, lsn: int) -> Iterator[LogEntry]:
        """Yield a snapshot's entries. Raise if it ends before its last one."""
        self.current_name = name = file_name(_KIND, lsn)
        with EntryFile(self._disk, name) as file:
            self.current_bytes = file.size
            for entry in file.entries(synced_lsn=lsn):
                self.has_damage |= file.has_salvaged
                yield entry
                if entry.ends_snapshot:
                    return
            damage = "truncated" if file.end == file.size else f"damaged at byte {file.end}"
            raise corrupt_error(self._disk, f"{name} is {damage}")

    def append_to_draft(self, parts: Sequence[memoryview]) -> None:
        """Add an encoded entry to the draft, which the first call creates."""
        with translate_os_errors():
            if self._draft < 0:
                self._disk.delete(_DRAFT)
                self._draft, self._draft_bytes = self._disk.open(_DRAFT), 0
            self._disk.write(self._draft, parts, self._draft_bytes)
            self._draft_bytes += sum(map(len, parts))
            # One fsync of the entire snapshot at the end would stall the log's fsyncs behind it.
            self._disk.sync(self._draft)

    def publish_draft(self, lsn: int) -> None:
        """Durably make the draft the current snapshot. A failure raises OSError."""
        name = file_name(_KIND, lsn)
        self._disk.rename(_DRAFT, name)
        self._disk.sync_folder()
        self.current_name, self.current_bytes = name, self._draft_bytes
        self.discard_draft()

    def discard_draft(self) -> None:
        """Close and delete the draft, if there is one. This never raises."""
        with suppress(OSError):
            if self._draft >= 0:
                self._disk.close(self._draft)
            self._disk.delete(_DRAFT)
        self._draft = -1

    def delete_before(self, lsn: int) -> None:
        """Delete the snapshots that the one at `lsn` supersedes. A failure raises OSError."""
        for snapshot_lsn, name in files_by_lsn(self._disk, _KIND).items():
            if snapshot_lsn < lsn:
                self._disk.delete(name)

    def delete_all(self) -> None:
        """Delete the draft and every snapshot. A failure raises OSError."""
        self.discard_draft()
        for name in files_by_lsn(self._disk, _KIND).values():
            self._disk.delete(name)
        self.current_name, self.current_bytes = None, 0
