"""The folder of one shard's snapshot and log. Every method blocks; see docs/recovery.md."""

import fcntl
import logging
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import orjson

from shardwell.protocol.errors import InvalidInputError, MemoryLimitError
from shardwell.protocol.layout import Place
from shardwell.runtime import buffers
from shardwell_server.log import entries
from shardwell_server.log.entries import Entry
from shardwell_server.stores.folder import FolderStore, sync_folder

VERSION = 1
_IDENTITY, _DRAFT = "shard.json", "snapshot.draft"
_SEARCHED_BYTES = 16 << 20
_REMEDY = (
    "Move the folder away and start again: a replica then copies from its primary, and a lone "
    "shard needs `shardwell load`"
)
_log = logging.getLogger("shardwell")


class DataDir:
    """`snapshot-N` is the state after record N, and `log-N` has the records after N."""

    def __init__(self, path: Path, place: Place) -> None:
        self.path = path
        self._place = place
        self._file = self._draft = -1
        self._size = self._last_start = 0
        self.log_bytes = 0  # since the last snapshot's instant
        self._is_synced = True
        self._syncing = threading.Lock()
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.copy_id, self.is_sealed = self._read_identity() or "", True
            if not self.copy_id:
                self.reset()
                self.seal()
        except BlockingIOError:
            raise self._refusal(
                "another shard is using it. Stop that, or give each its own"
            ) from None
        except OSError as error:
            raise self._refusal(
                f"{error.strerror}. It must be a folder that can be written"
            ) from None

    def reset(self) -> None:
        """Empty it, under a new id. Until it is sealed, a start empties it again."""
        self.copy_id, self.is_sealed = secrets.token_hex(8), False
        self._write_identity(None)
        for file in (*self._numbered("snapshot").values(), *self._numbered("log").values()):
            file.unlink()
        self.start_log(0)
        self.log_bytes = 0

    def seal(self) -> None:
        self._write_identity(self.copy_id)
        self.is_sealed = True

    def recover(self) -> Iterator[Entry]:
        """The last snapshot's entries, then the log's. Afterwards it can be appended to."""
        (self.path / _DRAFT).unlink(missing_ok=True)
        snapshots, number = self._numbered("snapshot"), 0
        if snapshots:
            number, last = max(snapshots), None
            for last in self._read(snapshots[number], may_be_torn=False):
                yield last
            if last is None or not last.ends_snapshot:
                raise self._refusal(f"{snapshots[number].name} is cut off. {_REMEDY}")
        logs = {start: file for start, file in self._numbered("log").items() if start >= number}
        self._trim(number)
        for start, file in logs.items() or [(-1, self.path)]:
            if start != number:
                raise self._refusal(f"the log after record {number} is missing. {_REMEDY}")
            for entry in self._read(file, may_be_torn=start == max(logs)):
                if entry.number != (number := number + 1):
                    raise self._refusal(f"{file.name} lacks record {number}. {_REMEDY}")
                yield entry
            self.log_bytes += file.stat().st_size
        self._open(logs[max(logs)])

    def append(self, parts: Sequence[memoryview]) -> None:
        """All of it, or nothing. It has reached the kernel when this returns."""
        self._last_start = self._size
        with self._writing():
            try:
                self._size += _write(self._file, parts, self._size)
            except OSError:
                os.ftruncate(self._file, self._size)
                raise
        self._is_synced = False  # only now, or a sync in between would count for this too
        self.log_bytes += self._size - self._last_start

    def take_back(self) -> None:
        """Remove what was appended last."""
        os.ftruncate(self._file, self._last_start)
        self.log_bytes -= self._size - self._last_start
        self._size = self._last_start

    def sync(self) -> None:
        with self._syncing, self._writing():
            if not self._is_synced:
                self._is_synced = True
                try:
                    os.fdatasync(self._file)
                except OSError:
                    self._is_synced = False
                    raise

    def start_log(self, number: int) -> None:
        """Go on in a new file, so that a snapshot of this instant can replace those before it."""
        self.sync()
        with self._writing():
            self._open(self.path / f"log-{number:020d}")
            sync_folder(self.path)

    @property
    def last_file_bytes(self) -> int:
        return self._size

    def read_log(self, number: int, offset: int, size: int) -> bytes:
        with (self.path / f"log-{number:020d}").open("rb") as file:
            return os.pread(file.fileno(), size, offset)

    def add_to_snapshot(self, parts: Sequence[memoryview]) -> None:
        with self._writing():
            if self._draft < 0:
                self._draft = os.open(
                    self.path / _DRAFT, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644
                )
            _write(self._draft, parts, os.fstat(self._draft).st_size)
            os.fdatasync(self._draft)  # a little at a time, or the log's syncs would wait for all

    def publish_snapshot(self, number: int) -> None:
        with self._writing():
            (self.path / _DRAFT).replace(self.path / f"snapshot-{number:020d}")
            sync_folder(self.path)
        self.drop_draft()
        self._trim(number)
        self.log_bytes = self._size

    def drop_draft(self) -> None:
        if self._draft >= 0:
            os.close(self._draft)
        self._draft = -1
        (self.path / _DRAFT).unlink(missing_ok=True)

    def _trim(self, number: int) -> None:
        for kind in ("snapshot", "log"):
            for start, file in self._numbered(kind).items():
                if start < number:
                    file.unlink()

    def _open(self, file: Path) -> None:
        opened = os.open(file, os.O_WRONLY | os.O_CREAT, 0o644)
        with self._syncing:
            if self._file >= 0:
                os.close(self._file)
            self._file, self._size = opened, os.fstat(opened).st_size

    def _read(self, file: Path, *, may_be_torn: bool) -> Iterator[Entry]:
        with file.open("rb", buffering=0) as source:
            at, end = 0, file.stat().st_size
            while at < end:
                size = entries.size_of(memoryview(os.pread(source.fileno(), 64, at))) or 0
                data = buffers.empty((min(size, end - at),), np.uint8).data
                os.preadv(source.fileno(), [data], at)
                if (entry := entries.decode(data)) is None:
                    break
                self._last_start = at
                yield entry
                at += size
            if at == end:
                return
            later = range(at + max(1, size), end, _SEARCHED_BYTES)
            blocks = (os.pread(source.fileno(), _SEARCHED_BYTES + 64, start) for start in later)
            if not may_be_torn or any(True for block in blocks for _ in entries.starts_in(block)):
                raise self._refusal(f"{file.name} is damaged at byte {at}. {_REMEDY}")
        _log.warning("cut a torn tail of %d bytes off %s", end - at, file.name)
        os.truncate(file, at)

    def _numbered(self, kind: str) -> dict[int, Path]:
        files = sorted(self.path.glob(f"{kind}-{'[0-9]' * 20}"))
        return {int(file.name[-20:]): file for file in files}

    def _read_identity(self) -> str | None:
        if not (self.path / _IDENTITY).exists():
            if self._numbered("log") or self._numbered("snapshot"):
                raise self._refusal(f"{_IDENTITY} is missing. {_REMEDY}")
            return None
        try:
            facts = orjson.loads((self.path / _IDENTITY).read_bytes())
            if facts["version"] > VERSION:
                raise self._refusal("it was written by a newer Shardwell. Start that release")
            owner, copy_id = Place(facts["shard"], facts["shards"]), facts["copy_id"]
        except (orjson.JSONDecodeError, KeyError, TypeError):
            raise self._refusal(f"{_IDENTITY} is damaged. {_REMEDY}") from None
        if owner != self._place:
            raise self._refusal(
                f"it belongs to shard {owner.shard} of {owner.shards}, not {self._place.shard} of "
                f"{self._place.shards}. Give each shard its own folder. To change the count, save "
                "with the old one, start on empty folders and load"
            )
        return str(copy_id) if copy_id else None

    def _write_identity(self, copy_id: str | None) -> None:
        facts = {"version": VERSION, **self._place._asdict(), "copy_id": copy_id}
        FolderStore(self.path).put(_IDENTITY, [memoryview(orjson.dumps(facts))])

    def _refusal(self, cause: str) -> InvalidInputError:
        return InvalidInputError(f"--data-dir {self.path} cannot be used: {cause}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            detail = f"it takes no writes while it cannot write to --data-dir: {error.strerror}"
            raise MemoryLimitError(detail, "disk_full") from error


def _write(file: int, parts: Sequence[memoryview], offset: int) -> int:
    written = 0
    for part in [memoryview(b"".join(parts))] if sum(map(len, parts)) < 1 << 16 else parts:
        while part:
            count = os.pwrite(file, part, offset + written)
            part, written = part[count:], written + count
    return written
