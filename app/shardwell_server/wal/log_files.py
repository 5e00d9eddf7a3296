"""The segment files of the write-ahead log. `log-N` holds the records that follow record N.

A snapshot starts a new segment, and makes the earlier ones obsolete. One of those is kept under the
name `spare` and recycled as the next segment, since overwriting pages is cheaper than allocating
them. A segment may therefore have stale entries beyond its end, which their LSNs give away.
"""

import errno
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress

from shardwell_server.wal.disk import Disk
from shardwell_server.wal.entries import LogEntry
from shardwell_server.wal.entry_file import EntryFile, file_name, files_by_lsn
from shardwell_server.wal.folder_errors import corrupt_error, translate_os_errors
from shardwell_server.wal.sync_mark import SyncMark

_KIND = "log"
_SPARE = "spare"
_PAGE_BYTES = 4096
_ZERO_PAGE = memoryview(bytes(_PAGE_BYTES))
_log = logging.getLogger("shardwell")


class LogFiles:
    """Appends to the newest segment, and reads the log back in recovery.

    Its methods block. `sync` and `read` may run in other threads during an `append`. The caller
    must block appends while it starts a segment or deletes the log.
    """

    def __init__(self, disk: Disk) -> None:
        self.current_name: str | None = None  # of the segment that is appended to
        self.segment_bytes = 0  # of the entries in that segment
        self.total_bytes = 0  # of all entries since the current snapshot
        self.has_damage = False  # whether `recover` has replaced an entry by the record of its loss
        self.has_lost_last = False  # whether it has dropped the last entry that was synced
        self._disk = disk
        self._file = -1
        self._mark = SyncMark(disk)
        self._sync_lock = threading.Lock()  # so that no file is closed while `sync` uses it
        self._recycled_bytes = 0  # the size that the segment's file had when it was opened
        self._spare_bytes = 0
        self._last_entry_offset = 0  # of the last entry that `recover` has yielded

    @property
    def disk_bytes(self) -> int:
        """The space that the log takes, with what it keeps for recycling."""
        unused_bytes = max(0, self._recycled_bytes - self.segment_bytes)
        return self.total_bytes + unused_bytes + self._spare_bytes

    # Writing.

    def append(self, parts: Sequence[memoryview]) -> None:
        """Write an encoded entry without syncing it, entirely or not at all."""
        start = self.segment_bytes
        end = start + sum(map(len, parts))
        if end < self._recycled_bytes and end // _PAGE_BYTES != (start - 1) // _PAGE_BYTES:
            # Fill up the last page. To overwrite only a part of an old page, the kernel might first
            # have to read it from the disk.
            parts = [*parts, _ZERO_PAGE[: -end % _PAGE_BYTES]]
        try:
            self._disk.write(self._file, parts, start)
        except OSError:
            with translate_os_errors():
                # Remove the partial entry, and free what space we can in case the disk is full.
                self.free_recycled_space()
                raise
        self.segment_bytes = end
        self.total_bytes += end - start

    def sync(self, lsn: int) -> None:
        """Fsync the log, and advance the sync mark to `lsn`, which must have been appended."""
        with self._sync_lock, translate_os_errors():
            self._disk.sync(self._file)
            if self._disk.is_deleted(self._file):
                raise OSError(errno.ENOENT, "the write-ahead log was deleted")
            self._mark.advance(lsn)

    def sync_erasure(self) -> None:
        """Fsync the segment's size and the folder's names."""
        with self._sync_lock, translate_os_errors():
            self._disk.sync(self._file)
            self._disk.sync_folder()

    def start_segment(self, lsn: int) -> None:
        """Append to a new segment from now on, so that a snapshot at `lsn` can replace the rest."""
        name = file_name(_KIND, lsn)
        with translate_os_errors():
            existing_names = self._disk.list_files()
            is_new = name not in existing_names
            if is_new and _SPARE in existing_names:
                self._disk.rename(_SPARE, name)
                self._spare_bytes = 0
            try:
                self._disk.close(self._disk.open(name))
                self._disk.sync_folder()
                self._switch_to(name, 0)
            except OSError:
                if is_new:  # appends continue in the old segment
                    self._disk.delete(name)
                raise

    def free_recycled_space(self) -> None:
        """Truncate the segment after its last entry, and delete the spare. Appends must wait."""
        with translate_os_errors():
            self._disk.truncate(self._file, self.segment_bytes)
            self._recycled_bytes = 0
            self._delete_spare()

    def read(self, segment_lsn: int, offset: int, size: int) -> memoryview:
        """Return raw bytes of a segment, for a backup that is catching up."""
        with translate_os_errors(), EntryFile(self._disk, file_name(_KIND, segment_lsn)) as file:
            return file.read(offset, size)

    # Steps of the data folder's operations. A failure raises OSError.

    @property
    def has_mark(self) -> bool:
        """Whether the sync mark is open for writing."""
        return self._mark.is_open

    def reset_mark(self, lsn: int) -> None:
        """Durably set the sync mark, and create its file if that is missing."""
        with self._sync_lock:
            self._mark.reopen(lsn)

    def delete_before(self, lsn: int, spare_bytes: int = 0) -> None:
        """Delete the segments that a snapshot at `lsn` replaces, but keep `spare_bytes` of one."""
        for segment_lsn, name in files_by_lsn(self._disk, _KIND).items():
            if segment_lsn >= lsn:
                continue
            if spare_bytes and _SPARE not in self._disk.list_files():
                self._disk.rename(name, _SPARE)
            else:
                self._disk.delete(name)
        if spare_bytes and _SPARE in self._disk.list_files():
            self._truncate_spare(spare_bytes)
        else:
            self._delete_spare()
        self.total_bytes = self.segment_bytes

    def delete_all(self) -> None:
        """Delete the log. The caller then starts a segment at LSN 0."""
        for name in files_by_lsn(self._disk, _KIND).values():
            self._disk.delete(name)
        self._delete_spare()  # its stale entries could pass for those of the new log
        self.reset_mark(0)
        self.current_name, self.total_bytes = None, 0

    # Recovery.

    def segments_from(self, lsn: int) -> dict[int, str]:
        """Return the segments that follow a snapshot at `lsn`. Raise if the first is missing."""
        segments = files_by_lsn(self._disk, _KIND)
        if lsn not in segments:
            raise corrupt_error(self._disk, f"the log after record {lsn} is missing")
        return {start: name for start, name in segments.items() if start >= lsn}

    def recover(
        self, segments: dict[int, str], synced_lsn: int | None
    ) -> Iterator[tuple[LogEntry, bool]]:
        """Yield the segments' entries, then drop any torn tail and open the log for appends.

        Each entry comes with whether it is the very last thing in the last segment. `synced_lsn` is
        the sync mark, or None if that is unknown.
        """
        unread, lsn = dict(segments), min(segments)
        self.total_bytes = 0
        while True:
            with EntryFile(self._disk, unread.pop(lsn)) as file:
                for entry in file.entries(after=lsn, synced_lsn=synced_lsn):
                    self.has_damage |= file.has_salvaged
                    if synced_lsn is not None and entry.lsn > synced_lsn:
                        with suppress(OSError):
                            file.rewrite_last_entry()
                    lsn, self._last_entry_offset = entry.lsn, file.start
                    yield entry, not unread and file.end == file.size
                self.total_bytes += file.end
                if lsn not in unread:  # no segment continues from here
                    self._require_only_torn_tail(file, lsn, synced_lsn, has_later=bool(unread))
                    self._truncate_tail(file, later_names=list(unread.values()))
                    return
                self._switch_to(file.name, file.end)
                self._disk.sync(self._file)

    def drop_last_entry(self) -> None:
        """Truncate the log before the last entry that `recover` has yielded."""
        self.total_bytes -= self.segment_bytes - self._last_entry_offset
        self._disk.truncate(self._file, self._last_entry_offset)
        self.segment_bytes = self._last_entry_offset

    def finish_recovery(self, lsn: int) -> None:
        """Make the recovered log durable up to `lsn`, its last record."""
        self._disk.sync(self._file)
        self.reset_mark(lsn)

    def _require_only_torn_tail(
        self, file: EntryFile, last_lsn: int, synced_lsn: int | None, *, has_later: bool
    ) -> None:
        """Raise if the log, which is readable up to `last_lsn`, has lost more than its tail.

        It may lack whatever was not synced, and also the last synced entry, for which it sets
        `has_lost_last`. Without a sync mark, any sign of a later entry counts as corruption.
        """
        if synced_lsn is None:
            is_corrupt = has_later or file.has_later_entry(last_lsn)
        else:
            is_corrupt = last_lsn + 1 < synced_lsn
        if is_corrupt and file.end == file.size:
            raise corrupt_error(self._disk, f"the log after record {last_lsn} is missing")
        if is_corrupt:
            raise corrupt_error(self._disk, f"{file.name} is damaged at byte {file.end}")
        if synced_lsn is not None and last_lsn < synced_lsn:
            self.has_lost_last = True
        elif file.end < file.size or has_later:
            _log.info("the log ends at record %d, at byte %d of %s", last_lsn, file.end, file.name)

    def _truncate_tail(self, file: EntryFile, later_names: list[str]) -> None:
        """Remove everything after the last valid entry.

        Otherwise, intact entries beyond a hole would reappear once new ones had filled the hole.
        """
        for name in later_names:
            self._disk.delete(name)
        self._disk.sync_folder()
        self._switch_to(file.name, file.end)
        self._disk.truncate(self._file, file.end)
        self._recycled_bytes = 0

    def _delete_spare(self) -> None:
        self._disk.delete(_SPARE)
        self._spare_bytes = 0

    def _truncate_spare(self, size_bytes_max: int) -> None:
        spare = self._disk.open(_SPARE)
        try:
            self._spare_bytes = min(size_bytes_max, self._disk.size(spare))
            self._disk.truncate(spare, self._spare_bytes)
        finally:
            self._disk.close(spare)

    def _switch_to(self, name: str, offset: int) -> None:
        """Make appends continue at this offset of this segment."""
        file = self._disk.open(name)
        with self._sync_lock:
            if self._file >= 0:
                self._disk.close(self._file)
            self._file, self.segment_bytes = file, offset
        self._recycled_bytes, self.current_name = self._disk.size(file), name
