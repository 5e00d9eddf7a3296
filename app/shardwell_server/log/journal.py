"""The one order of a shard's writes.

Every record takes the same steps, on a lone shard, a primary, a backup and in a recovery:

1. It waits for its turn at its tables.
2. It is checked whole, and its memory is reserved. Only here can it be refused.
3. It gets the next number, and goes to the log and then to the backup.
4. It is applied, and gives up its turn.

Only the third step is one at a time. Records of different tables overlap in the others, and a
writer then waits for the disk and the backup together with those that came meanwhile.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Protocol

from shardwell.protocol.bundles import PushBundle, SetBundle
from shardwell.protocol.errors import ClusterError, ShardwellError, UnavailableError
from shardwell.protocol.replies import Done, Removed
from shardwell.protocol.requests import Record, Restore, WriteId
from shardwell.protocol.shard_requests import Note, Order
from shardwell.runtime.threads import by_size, start_now, uninterrupted
from shardwell_server.log import entries
from shardwell_server.log.entries import Entry, Memo
from shardwell_server.log.log import Log
from shardwell_server.log.memos import Memos
from shardwell_server.shard import changes, version_1
from shardwell_server.shard.memory import Reservation
from shardwell_server.shard.sessions import Sessions
from shardwell_server.shard.shard import Shard
from shardwell_server.shard.turns import Turn

_MEMOS = frozenset(["/memos"])  # records with memos take turns, so that those keep their order
_NO_RESIZE = dict.fromkeys(["resize", "stage", "target"])


class Backup(Protocol):
    """Where a replica's records go after its own log."""

    @property
    def reads(self) -> int:
        """The newest version of entries that may be sent."""

    def require_primary(self) -> None: ...

    def send(self, parts: list[memoryview], *, is_synced: bool = False) -> None: ...

    async def until_sent(self) -> None:
        """Until the backup has all that was sent, or the Lease says that there is no backup."""


class Journal:
    def __init__(
        self, shard: Shard, sessions: Sessions, log: Log | None, backup: Backup | None = None
    ) -> None:
        assert log is not None or backup is None, "a replica has a log"
        self.shard = shard
        self.sessions = sessions
        self.memos = Memos(sessions)
        self.log = log
        self.scratch = log.folder.scratch if log else None  # for rows that a save sets aside
        self.number = 0  # of the last record
        self._backup = backup
        self._lock = asyncio.Lock()
        self._fault: BaseException | None = None
        self._has_fault = asyncio.Event()

    async def commit(
        self,
        record: Record[Any],
        write_id: WriteId | None = None,
        memo: Memo | None = None,
        *,
        patient: bool = True,
        is_synced: bool | None = None,
    ) -> Done | Removed:
        """A write of this shard's own. It returns once that is as safe as the shard promises.

        By default, only an order from shard 0 waits for the disk whatever `--fsync` says, and so
        do an import's rows, or a power cut could leave a part of them to be adopted.
        """
        entry = Entry(0, record, write_id, memo)
        if self.log is None:
            return await self._enact(entry, self._number, patient=patient, is_replay=False)
        enacting = self._enact(entry, self._log_own, patient=patient, is_replay=False)
        reply = await uninterrupted(start_now(enacting))
        if is_synced is None:
            is_synced = isinstance(record, (Order, Restore))
        await self.until_safe(is_synced=is_synced)
        return reply

    async def note(self, memo: Memo) -> None:
        """Remember it, and with a log across restarts."""
        await self.commit(Note(), memo=memo)

    async def accept(self, entry: Entry, data: memoryview) -> None:
        """A write of the primary's, which has numbered it and encoded it as `data`."""

        async def log(_: Entry) -> None:
            assert self.log is not None
            async with self._lock:
                await self.log.append(entry.number, [data])
                self.number = entry.number

        await uninterrupted(start_now(self._enact(entry, log, patient=True, is_replay=True)))

    async def replay(self, entry: Entry, *, was_checked: bool = True) -> None:
        """An entry of a snapshot, or one that is in the log already."""

        async def count(_: Entry) -> None:
            self.number = entry.number or self.number

        await self._enact(entry, count, patient=True, is_replay=was_checked)

    async def until_safe(self, *, is_synced: bool = False) -> None:
        """Until every record so far may be answered."""
        if is_synced and self._backup is not None:  # which takes over if both lose their power
            self._backup.send([], is_synced=True)
        if self.log is not None and (is_synced or self.log.syncs_always or self.log.is_broken):
            await self.log.sync()
        if self._backup is not None:
            await self._backup.until_sent()

    async def confirm_primary(self) -> None:
        """A paused primary does not know that it was replaced, until it tries to write."""
        if self._backup is not None:
            self._backup.require_primary()
            self._backup.send([])
            await self._backup.until_sent()

    def frozen(self) -> Turn:
        """With `async with`: the tables are those after record `number`, and only reads go on."""
        return self.shard.turns.reading(None)

    async def reset(self) -> None:
        """Forget everything, as a backup does before it copies its primary."""
        shard = self.shard
        async with shard.turns.writing(None):
            assert self.log is not None
            await self.log.reset()
            self.memos.clear()
            shard.fence({}, {})
            shard.take_placement(shard.placement.changed(_NO_RESIZE))
            self.number = 0
            tables = [
                each.pop(name) for each in (shard.tables, shard.staged) for name in list(each)
            ]
            await changes.retire(shard, tables)  # type: ignore[arg-type]

    async def watch(self) -> None:
        """It raises once the tables are no longer what the log says. Only a restart mends that."""
        await self._has_fault.wait()
        raise RuntimeError("a record was logged, and could not be applied") from self._fault

    def _enact(
        self,
        entry: Entry,
        log: Callable[[Entry], Awaitable[None]],
        *,
        patient: bool,
        is_replay: bool,
    ) -> Coroutine[Any, Any, Done | Removed]:
        if (spill := self.shard.spill) is None:
            return self._take_turn(entry, log, patient=patient, is_replay=is_replay)
        take_turn = partial(self._take_turn, entry, log, patient=patient, is_replay=is_replay)
        return spill.write(entry.record, take_turn, is_clients=not patient, is_replay=is_replay)

    async def _take_turn(
        self,
        entry: Entry,
        log: Callable[[Entry], Awaitable[None]],
        *,
        patient: bool,
        is_replay: bool,
    ) -> Done | Removed:
        kind, room = changes.kind_of(entry.record), Reservation(self.shard.memory, is_replay)
        names = kind.tables(entry.record)
        if names is not None and (entry.memo is not None or not names):
            names |= _MEMOS
        async with self.shard.turns.writing(names, patient=patient):
            if self._fault is not None:
                raise UnavailableError("it is about to restart, after a fault", "not_ready")
            try:
                change = await kind.prepare(self.shard, entry.record, room)
                await log(entry)
                try:
                    reply = await change()
                except Exception as error:
                    raise self._not_applied(error) from error
            finally:
                room.release()
            if entry.write_id is not None and self.log is not None:
                self.sessions.remember(entry.write_id, entry.problem or reply)
            if entry.memo is not None:
                self.memos.keep(entry.memo)
        return reply

    async def _number(self, _: Entry) -> None:
        self.number += 1

    async def _log_own(self, entry: Entry) -> None:
        assert self.log is not None
        while True:
            version = entries.VERSION if self._backup is None else self._backup.reads
            stored = entry if version == entries.VERSION else self._in_version_1(entry)
            work_bytes = entries.array_bytes(entry.record) // 2
            body = await by_size(work_bytes, entries.encode_body, stored)
            async with self._lock:
                if self._backup is not None:
                    self._backup.require_primary()
                    if self._backup.reads < version:  # an older backup has come meanwhile
                        continue
                await self.log.append(self.number + 1, parts := body.numbered(self.number + 1))
                self.number += 1
                if self._backup is not None:
                    self._backup.send(parts)
                return

    def _in_version_1(self, entry: Entry) -> Entry:
        record: Record[Any] | None = entry.record
        if isinstance(entry.record, PushBundle | SetBundle):
            record = version_1.as_record(self.shard, entry.record)
        if record is None or not entries.fits_version_1(entry := entry._replace(record=record)):
            detail = (
                "its backup runs an older Shardwell, which cannot take this: upgrade that first"
            )
            raise ClusterError(detail, "upgrade_needed")
        return entry

    def _not_applied(self, error: Exception) -> ShardwellError:
        if self.log is None:
            return ShardwellError(f"it failed with {error!r}, and may have applied a part of this")
        self._fault = error
        self._has_fault.set()
        return UnavailableError("it is about to restart, and will then apply this", "not_safe")
