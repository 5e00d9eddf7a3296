"""A shard's data folder: its identity, its latest snapshot, and the write-ahead log after that.

`DataDir` has the operations that span several kinds of file. It orders their steps so that a crash
at any point leaves a folder that recovers. docs/formats.md lists the files, and
docs/recovery.md the guarantees.

Every method blocks, so callers run them in threads. `require_present` may run at any time. The
others must not run concurrently with each other.
"""

import errno
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardwell.protocol.errors import DiskFullError, InvalidInputError
from shardwell.protocol.layout import ShardPlace
from shardwell.runtime import checksummed_json
from shardwell_server.storage.lsm.folder import RunFolder
from shardwell_server.wal.disk import Disk
from shardwell_server.wal.entries import LogEntry
from shardwell_server.wal.entry_file import files_by_lsn
from shardwell_server.wal.folder_errors import corrupt_error, translate_os_errors, unusable_error
from shardwell_server.wal.identity import (
    IDENTITY_FILE,
    VERSION,
    FolderIdentity,
    read_identity,
    write_identity,
)
from shardwell_server.wal.log_files import LogFiles
from shardwell_server.wal.marks_file import MarksFile
from shardwell_server.wal.snapshot_files import SnapshotFiles
from shardwell_server.wal.sync_mark import read_sync_mark
from shardwell_server.wal.timeline import Timeline


class DataDir:
    """An open data folder, which this process has locked. A new one is created if need be.

    `is_standalone` means that the shard runs without a Lease, so no backup gets its records.
    """

    def __init__(self, disk: Disk, place: ShardPlace, *, is_standalone: bool = False) -> None:
        self.log = LogFiles(disk)
        self.snapshots = SnapshotFiles(disk)
        self.marks = MarksFile(disk)
        self.timeline = Timeline(disk)
        # For rows that spill to disk.
        self.run_folder = RunFolder(disk, lambda: self.log.disk_bytes + self.snapshots.draft_bytes)
        self.scratch_dir = disk.scratch_dir
        # The next five mirror `FolderIdentity`. The version is the stored one until it is upgraded.
        self.version = VERSION
        self.initial_shard_count = place.layout.count
        self.copy_id = ""
        self._standalone_after_lsn: int | None = None
        self.is_damaged = False
        self.is_complete = True  # False while a backup is receiving its primary's snapshot
        self._is_identity_stale = False  # whether the file has yet to be rewritten
        self._disk = disk
        self._place = place
        self.is_standalone = is_standalone
        try:
            disk.lock_folder()
            self._load_identity()
            if not self.copy_id:  # the folder is new, or holds an unfinished copy
                self.reset()
                self.mark_complete()
        except BlockingIOError:
            cause = "another shard is using it. Stop that shard, or give each its own folder"
            raise unusable_error(disk, cause) from None
        except (OSError, DiskFullError) as error:
            reason = error.__cause__.strerror if isinstance(error.__cause__, OSError) else error
            cause = f"{reason}. It must be a folder that can be written"
            raise unusable_error(disk, cause) from None

    @property
    def log_bytes(self) -> int:
        """The size of the log that a recovery would replay."""
        return self.log.total_bytes

    @property
    def has_salvaged_entries(self) -> bool:
        """Whether recovery has replaced a damaged entry by the record of its loss."""
        return self.log.has_damage or self.snapshots.has_damage

    def wrong_shard_error(self, shard: int, shard_count: int) -> InvalidInputError:
        """Build the error for a folder that was written by this other shard or shard count."""
        return unusable_error(
            self._disk,
            f"it belongs to shard {shard} of {shard_count}, not {self._place.shard} of "
            f"{self._place.layout.count}. Give each shard its own folder. To change the count, "
            "use `shardwell resize`; or save with the old one, start on empty folders and load. "
            "If it is an old copy from before a resize, start the other shards first",
        )

    def recover(self) -> Iterator[tuple[LogEntry, bool]]:
        """Yield the latest snapshot's entries and then the log's, and delete obsolete files.

        Each entry comes with whether it is the very last thing in the log.
        """
        self.snapshots.discard_draft()
        snapshot_lsn = self.snapshots.latest_lsn()
        if snapshot_lsn is not None:
            yield from ((entry, False) for entry in self.snapshots.read(snapshot_lsn))
        start_lsn, synced_lsn = snapshot_lsn or 0, self._read_mark()
        segments = self.log.segments_from(start_lsn)
        self.snapshots.delete_before(start_lsn)
        self.log.delete_before(start_lsn)
        yield from self.log.recover(segments, synced_lsn)

    def finish_recovery(self, last_lsn: int) -> None:
        """Make the recovered state durable, and upgrade the folder to this release's format."""
        if self.is_standalone and (
            self._standalone_after_lsn is None or last_lsn < self._standalone_after_lsn
        ):
            self._standalone_after_lsn, self._is_identity_stale = last_lsn, True
        with translate_os_errors():
            self.log.finish_recovery(last_lsn)
            if self._is_identity_stale:
                self._write_identity(self.copy_id)

    def publish_snapshot(self, lsn: int, spare_bytes: int = 0) -> None:
        """Make the draft the current snapshot, and delete the files that it replaces.

        Up to `spare_bytes` of the old log are kept for recycling.
        """
        with translate_os_errors():
            self.snapshots.publish_draft(lsn)
            self.snapshots.delete_before(lsn)
            self.log.delete_before(lsn, spare_bytes)

    def reset(self) -> None:
        """Empty the folder, and give it a new copy id.

        The id is not stored until `mark_complete`, so a restart before then empties the folder
        again. An unfinished copy can therefore never pass for one that the Lease names.
        """
        self.copy_id, self.is_complete = secrets.token_hex(8), False
        self.initial_shard_count, self._standalone_after_lsn = self._place.layout.count, None
        self.is_damaged = False
        with translate_os_errors():
            self._recreate_if_deleted()
            self._write_identity(None)
            self.snapshots.delete_all()
            self.log.delete_all()
        self.run_folder.set_snapshot_files(frozenset())
        self.log.start_segment(0)

    def mark_complete(self) -> None:
        """Store the copy id, once the folder holds a consistent state again after `reset`."""
        with translate_os_errors():
            self._write_identity(self.copy_id)
        self.is_complete = True

    def mark_damaged(self) -> None:
        """Record that recovery has lost writes, so that a replica leaves the Lease to its peer."""
        if not self.is_standalone:
            self.is_damaged = self._is_identity_stale = True
            with translate_os_errors():
                self._write_identity(self.copy_id)

    def has_unreplicated_records(self, last_lsn: int) -> bool:
        """Return whether any record was written without a Lease, and never sent to a backup."""
        return self._standalone_after_lsn is not None and last_lsn > self._standalone_after_lsn

    def mark_records_replicated(self) -> None:
        """Stop protecting records that were written without a Lease.

        The primary calls this as it starts to copy itself. From then on, no backup can take over
        without those records, and none has the writes that damage has cost this folder.
        """
        if self._standalone_after_lsn is not None or self.is_damaged:
            self._standalone_after_lsn, self.is_damaged, self._is_identity_stale = None, False, True
        if self._is_identity_stale:
            with translate_os_errors():
                self._write_identity(self.copy_id)

    def require_present(self) -> None:
        """Raise `DiskFullError` if a file that recovery needs has been deleted."""
        with translate_os_errors():
            missing = self._required_names() - set(self._disk.list_files())
            missing &= self._required_names()  # a snapshot may have replaced a file meanwhile
            if missing:
                raise OSError(errno.ENOENT, f"{min(missing)} was deleted")

    def repair(self) -> None:
        """Rewrite the identity and sync mark, if they were deleted or `finish_recovery` failed.

        A new snapshot restores everything else.
        """
        with translate_os_errors():
            if self._recreate_if_deleted() or not self.log.has_mark or self._is_identity_stale:
                self.log.reset_mark(0)
                self._write_identity(self.copy_id)

    def _required_names(self) -> set[str]:
        return set(
            filter(None, [IDENTITY_FILE, self.snapshots.current_name, self.log.current_name])
        )

    def _recreate_if_deleted(self) -> bool:
        """If the identity file is gone, create and lock the folder again, and return True."""
        with suppress(FileNotFoundError):
            if IDENTITY_FILE in self._disk.list_files():
                return False
        self._disk.lock_folder()
        return True

    def _read_mark(self) -> int | None:
        """Return the LSN of the sync mark, or None if it is unknown. Version 1 had no mark."""
        return read_sync_mark(self._disk) if self.version > 1 else None

    def _load_identity(self) -> None:
        """Adopt the stored identity, if there is one. Raise if it is another shard's."""
        if IDENTITY_FILE not in self._disk.list_files():
            if files_by_lsn(self._disk, "log") or files_by_lsn(self._disk, "snapshot"):
                raise corrupt_error(self._disk, f"{IDENTITY_FILE} is missing")
            return
        identity = read_identity(self._disk)
        if identity.shard != self._place.shard:
            raise self.wrong_shard_error(identity.shard, identity.shards)
        self.version, self._is_identity_stale = identity.version, identity.version < VERSION
        self.initial_shard_count, self.copy_id = identity.shards, identity.copy_id or ""
        self._standalone_after_lsn, self.is_damaged = identity.lone_after, identity.is_damaged

    def _write_identity(self, copy_id: str | None) -> None:
        identity = FolderIdentity(
            version=VERSION,
            shard=self._place.shard,
            shards=self.initial_shard_count,
            copy_id=copy_id,
            lone_after=self._standalone_after_lsn,
            is_damaged=self.is_damaged,
        )
        write_identity(self._disk, identity)
        self.version, self._is_identity_stale = VERSION, False


def first_shard_count(path: Path) -> int | None:
    """Return the shard count that a data folder was created with, or None if that is unknown."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # the shard reports any damage
        return int(checksummed_json.decode((path / IDENTITY_FILE).read_bytes())["shards"])
    return None


def open_empty_run_folder(disk: Disk) -> RunFolder:
    """Lock and empty the folder in which a read-only shard spills its rows.

    Such a shard needs no log or snapshot, because it reads its checkpoint at every start.
    """
    try:
        disk.lock_folder()
    except OSError as error:
        is_locked = isinstance(error, BlockingIOError)
        cause = "another shard is using it" if is_locked else error.strerror
        raise InvalidInputError(f"cannot keep rows in {disk.path}: {cause}") from None
    run_folder = RunFolder(disk)
    run_folder.delete_unlisted()
    return run_folder
