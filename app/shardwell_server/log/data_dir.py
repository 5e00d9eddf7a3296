"""The folder of one shard's snapshot and log. Every method blocks; see docs/recovery.md.

`snapshot-N` is the state after record N, and `log-N` has the records after N. `synced` says up to
which record the log has reached the disk. Damage before that stops a start. Beyond it, pages may
have been lost in any order, so the log ends at the first entry that is not whole.
"""

import errno
import logging
import re
import secrets
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import orjson
import xxhash

from shardwell.protocol.errors import DiskFullError, InvalidInputError
from shardwell.protocol.layout import Place
from shardwell_server.log.disk import Disk
from shardwell_server.log.entries import Entry
from shardwell_server.log.log_files import EntryFile
from shardwell_server.tables.spill.folder import RunFolder

VERSION = 2
_IDENTITY, _SYNCED, _DRAFT, _SPARE = "shard.json", "synced", "snapshot.draft", "spare"
_MARK = struct.Struct("<QQ")  # a record's number, and a checksum of that
_PAGE = memoryview(bytes(4096))
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REMEDY = (
    "Move the folder away and start again: a replica then copies from its primary, and a lone "
    "shard needs `shardwell load`"
)
_log = logging.getLogger("shardwell")


def emptied_rows(disk: Disk) -> RunFolder:
    """For a read-only shard that spills. It has no log, and reads its checkpoint at each start."""
    try:
        disk.claim()
    except OSError as error:
        cause = (
            "another shard is using it" if isinstance(error, BlockingIOError) else error.strerror
        )
        raise InvalidInputError(f"cannot keep rows in {disk.path}: {cause}") from None
    rows = RunFolder(disk)
    rows.delete_unlisted()
    return rows


class DataDir:
    """If it `is_lone`, its shard has no Lease, so no other folder gets its records."""

    def __init__(self, disk: Disk, place: Place, *, is_lone: bool = False) -> None:
        self.scratch = disk.scratch
        self.rows = RunFolder(disk)
        self.log_bytes = 0  # since the last snapshot's instant
        self.last_file_bytes = 0
        self.version = VERSION  # that it was found in
        self.first_count = place.layout.count  # of shards, until its log says otherwise
        self._disk = disk
        self._place = place
        self._is_lone = is_lone
        self._lone_after: int | None = None  # the last record before it ran without a Lease
        self._is_identity_due = False
        self._file = self._draft = self._mark = -1
        self._draft_bytes = self._reused_bytes = self._last_start = 0
        self._needed: dict[str, str] = {}  # by kind, the newest file that must be there
        self._syncing = threading.Lock()
        try:
            disk.claim()
            self.copy_id, self.is_sealed = self._read_identity() or "", True
            if not self.copy_id:
                self.reset()
                self.seal()
        except BlockingIOError:
            cause = "another shard is using it. Stop that, or give each its own"
            raise self._refusal(cause) from None
        except (OSError, DiskFullError) as error:
            cause = str(error).rpartition("--data-dir: ")[2]
            raise self._refusal(f"{cause}. It must be a folder that can be written") from None

    def not_ours(self, shard: int, shards: int) -> InvalidInputError:
        return self._refusal(
            f"it belongs to shard {shard} of {shards}, not {self._place.shard} of "
            f"{self._place.layout.count}. Give each shard its own folder. To change the count, "
            "use `shardwell resize`; or save with the old one, start on empty folders and load"
        )

    def has_lone_records(self, last: int) -> bool:
        """Whether some up to `last` were written without a Lease, and never sent to a backup."""
        return self._lone_after is not None and last > self._lone_after

    def share_lone_records(self) -> None:
        """Its replica is the primary, so no backup can take over without them."""
        if self._lone_after is not None:
            self._lone_after, self._is_identity_due = None, True
        if self._is_identity_due:
            with self._writing():
                self._write_identity(self.copy_id)

    def reset(self) -> None:
        """Empty it, under a new id. Until it is sealed, a start empties it again."""
        self.copy_id, self.is_sealed = secrets.token_hex(8), False
        self.first_count, self._lone_after = self._place.layout.count, None
        with self._writing():
            self._claim_if_deleted()
            self._write_identity(None)
            self.drop_draft()
            for name in [*self._numbered("snapshot").values(), *self._numbered("log").values()]:
                self._disk.delete(name)
            self._disk.delete(_SPARE)  # its old entries could pass for those of the new log
            self._start_marks(0)
        self._needed.clear()
        self.rows.keep_only(frozenset())
        self.start_log(0)
        self.log_bytes = 0

    def seal(self) -> None:
        with self._writing():
            self._write_identity(self.copy_id)
        self.is_sealed = True

    def recover(self) -> Iterator[tuple[Entry, bool]]:
        """The last snapshot's entries, then the log's; each with whether it ends the last file."""
        self._disk.delete(_DRAFT)
        number = max(self._numbered("snapshot"), default=None)
        if number is not None:
            yield from ((entry, False) for entry in self._read_snapshot(number))
        number, synced = number or 0, self._read_mark()
        logs = {start: name for start, name in self._numbered("log").items() if start >= number}
        if number not in logs:
            raise self._refusal(f"the log after record {number} is missing. {_REMEDY}")
        self._trim(number, spare_bytes=0)
        while True:
            with EntryFile(self._disk, logs.pop(number)) as file:
                for entry in file.entries(after=number):
                    if synced is not None and entry.number > synced:
                        with suppress(OSError):
                            file.write_again()
                    number, self._last_start = entry.number, file.start
                    yield entry, not logs and file.end == file.size
                self.log_bytes += file.end
                if number not in logs:
                    self._end_log(file, number, synced, later=list(logs.values()))
                    return
                self._open(file.name, file.end)
                self._disk.sync(self._file)

    def drop_last_entry(self) -> None:
        """The first release logged a record before it knew whether it would refuse it."""
        self.log_bytes -= self.last_file_bytes - self._last_start
        self._disk.truncate(self._file, self._last_start)
        self.last_file_bytes = self._last_start

    def finish_recovery(self, number: int) -> None:
        if self._is_lone and (self._lone_after is None or number < self._lone_after):
            self._lone_after, self._is_identity_due = number, True
        with self._writing():
            self._disk.sync(self._file)
            self._start_marks(number)
            if self._is_identity_due:
                self._write_identity(self.copy_id)

    def append(self, parts: Sequence[memoryview]) -> None:
        """All of it, or nothing. It has reached the kernel when this returns."""
        start = self.last_file_bytes
        end = start + sum(map(len, parts))
        if end < self._reused_bytes and end // len(_PAGE) != (start - 1) // len(_PAGE):
            # Or the kernel might first read the old page from the disk, only to keep its end.
            parts = [*parts, _PAGE[: -end % len(_PAGE)]]
        try:
            self._disk.write(self._file, parts, start)
        except OSError:
            with self._writing():
                self._disk.truncate(self._file, start)
                self._reused_bytes = 0
                self._disk.delete(_SPARE)
                raise
        self.last_file_bytes, self.log_bytes = end, self.log_bytes + end - start

    def sync(self, number: int) -> None:
        """Every record up to `number` has been appended."""
        with self._syncing, self._writing():
            self._disk.sync(self._file)
            if self._disk.is_deleted(self._file):
                raise OSError(errno.ENOENT, "its log was deleted")
            self._write_mark(number)  # it need not be synced: an older one claims less

    def require_present(self) -> None:
        with self._writing():
            gone = {_IDENTITY, *self._needed.values()} - set(self._disk.names())
            # A snapshot may have replaced one meanwhile.
            if gone := gone & {_IDENTITY, *self._needed.values()}:
                raise OSError(errno.ENOENT, f"{min(gone)} was deleted")

    def mend(self) -> None:
        """Write what a snapshot does not, if the folder was deleted or `finish_recovery` failed."""
        with self._writing():
            if self._claim_if_deleted() or self._mark < 0 or self._is_identity_due:
                self._start_marks(0)
                self._write_identity(self.copy_id)

    def start_log(self, number: int) -> None:
        """Go on in a new file, so that a snapshot of this instant can replace those before it."""
        name = f"log-{number:020d}"
        with self._writing():
            if name not in (names := self._disk.names()) and _SPARE in names:
                self._disk.rename(_SPARE, name)
            try:
                self._disk.close(self._disk.open(name))
                self._disk.sync_names()
                self._open(name, 0)
            except OSError:
                if name not in names:  # the log goes on in the old file
                    self._disk.delete(name)
                raise

    def read_log(self, number: int, offset: int, size: int) -> memoryview:
        with self._writing(), EntryFile(self._disk, f"log-{number:020d}") as file:
            return file.read(offset, size)

    def add_to_snapshot(self, parts: Sequence[memoryview]) -> None:
        with self._writing():
            if self._draft < 0:
                self._disk.delete(_DRAFT)
                self._draft, self._draft_bytes = self._disk.open(_DRAFT), 0
            self._disk.write(self._draft, parts, self._draft_bytes)
            self._draft_bytes += sum(map(len, parts))
            self._disk.sync(
                self._draft
            )  # a little at a time, or the log's syncs would wait for all

    def publish_snapshot(self, number: int, spare_bytes: int = 0) -> None:
        """Up to `spare_bytes` of the old log are kept for reuse: fresh pages cost the most."""
        with self._writing():
            self._disk.rename(_DRAFT, name := f"snapshot-{number:020d}")
            self._disk.sync_names()
            self._needed["snapshot"] = name
            self.drop_draft()
            self._trim(number, spare_bytes)
        self.log_bytes = self.last_file_bytes

    def drop_draft(self) -> None:
        with suppress(OSError):
            if self._draft >= 0:
                self._disk.close(self._draft)
            self._disk.delete(_DRAFT)
        self._draft = -1

    def _claim_if_deleted(self) -> bool:
        with suppress(FileNotFoundError):
            if _IDENTITY in self._disk.names():
                return False
        self._disk.claim()
        return True

    def _read_snapshot(self, number: int) -> Iterator[Entry]:
        self._needed["snapshot"] = name = f"snapshot-{number:020d}"
        with EntryFile(self._disk, name) as file:
            for entry in file.entries():
                yield entry
                if entry.ends_snapshot:
                    return
            state = "cut off" if file.end == file.size else f"damaged at byte {file.end}"
            raise self._refusal(f"{name} is {state}. {_REMEDY}")

    def _end_log(self, file: EntryFile, last: int, synced: int | None, later: list[str]) -> None:
        """It may lack what was not synced, and its very last entry."""
        is_damaged = (
            bool(later or file.has_later_entry(last)) if synced is None else last + 1 < synced
        )
        if is_damaged and file.end == file.size:
            raise self._refusal(f"the log after record {last} is missing. {_REMEDY}")
        if is_damaged:
            raise self._refusal(f"{file.name} is damaged at byte {file.end}. {_REMEDY}")
        if synced is not None and last < synced:
            _log.error("record %d, the log's last, was synced but is damaged, and is lost", synced)
        elif file.end < file.size or later:
            _log.info("the log ends at record %d, at byte %d of %s", last, file.end, file.name)
        for name in later:
            self._disk.delete(name)
        self._disk.sync_names()
        self._open(file.name, file.end)
        # Entries beyond a hole must not come back once the hole is filled.
        self._disk.truncate(self._file, file.end)
        self._reused_bytes = 0

    def _trim(self, number: int, spare_bytes: int) -> None:
        for start, name in self._numbered("snapshot").items():
            if start < number:
                self._disk.delete(name)
        for start, name in self._numbered("log").items():
            if start < number and spare_bytes and _SPARE not in self._disk.names():
                self._disk.rename(name, _SPARE)
                spare = self._disk.open(_SPARE)
                try:
                    self._disk.truncate(spare, min(spare_bytes, self._disk.size(spare)))
                finally:
                    self._disk.close(spare)
            elif start < number:
                self._disk.delete(name)

    def _open(self, name: str, end: int) -> None:
        opened = self._disk.open(name)
        with self._syncing:
            if self._file >= 0:
                self._disk.close(self._file)
            self._file, self.last_file_bytes = opened, end
        self._reused_bytes, self._needed["log"] = self._disk.size(opened), name

    def _numbered(self, kind: str) -> dict[int, str]:
        names = [name for name in self._disk.names() if re.fullmatch(rf"{kind}-\d{{20}}", name)]
        return {int(name[-20:]): name for name in names}

    def _read_mark(self) -> int | None:
        """None if it is not known, as in a folder of version 1."""
        if self.version < 2 or _SYNCED not in self._disk.names():
            return None
        with EntryFile(self._disk, _SYNCED) as file:
            number, checksum = _MARK.unpack(bytes(file.read(0, _MARK.size)).ljust(_MARK.size))
        return number if checksum == _checksum(number) else None

    def _start_marks(self, number: int) -> None:
        with self._syncing:
            if self._mark >= 0:
                self._disk.close(self._mark)
            self._mark = -1
            self._mark = self._disk.open(_SYNCED)
            self._write_mark(number)
            self._disk.sync(self._mark)

    def _write_mark(self, number: int) -> None:
        self._disk.write(self._mark, [memoryview(_MARK.pack(number, _checksum(number)))], 0)

    def _read_identity(self) -> str | None:
        if _IDENTITY not in self._disk.names():
            if self._numbered("log") or self._numbered("snapshot"):
                raise self._refusal(f"{_IDENTITY} is missing. {_REMEDY}")
            return None
        try:
            with EntryFile(self._disk, _IDENTITY) as file:
                facts = orjson.loads(file.read(0, file.size))
            self.version = facts["version"]
            if self.version > VERSION:
                raise self._refusal("it was written by a newer Shardwell. Start that release")
            shard, shards, copy_id = facts["shard"], facts["shards"], facts["copy_id"]
        except (orjson.JSONDecodeError, KeyError, TypeError):
            raise self._refusal(f"{_IDENTITY} is damaged. {_REMEDY}") from None
        self.first_count, self._lone_after = int(shards), facts.get("lone_after")
        self._is_identity_due = self.version < VERSION
        if shard != self._place.shard:
            raise self.not_ours(shard, shards)
        return str(copy_id) if copy_id else None

    def _write_identity(self, copy_id: str | None) -> None:
        shard = self._place.shard
        facts = {"version": VERSION, "shard": shard, "shards": self.first_count, "copy_id": copy_id}
        facts["lone_after"] = self._lone_after
        self._disk.delete(draft := f"{_IDENTITY}.draft")
        file = self._disk.open(draft)
        try:
            self._disk.write(file, [memoryview(orjson.dumps(facts))], 0)
            self._disk.sync(file)
        finally:
            self._disk.close(file)
        self._disk.rename(draft, _IDENTITY)
        self._disk.sync_names()
        self.version, self._is_identity_due = VERSION, False

    def _refusal(self, cause: str) -> InvalidInputError:
        return InvalidInputError(f"--data-dir {self._disk.path} cannot be used: {cause}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            detail = f"it takes no writes while it cannot write to --data-dir: {error.strerror}"
            code = "disk_full" if error.errno in _NO_ROOM else "disk_failed"
            raise DiskFullError(detail, code) from error


def _checksum(number: int) -> int:
    return xxhash.xxh3_64_intdigest(number.to_bytes(8, "little"))
