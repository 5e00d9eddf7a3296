"""The one order of a shard's writes. Each is logged, applied, replicated and then answered."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from shardwell.protocol import requests, shard_requests
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.limits import GROUPS_MAX, TABLES_MAX
from shardwell.protocol.replies import Done, Removed
from shardwell.runtime.threads import by_size, in_thread, uninterrupted
from shardwell_server.log import entries
from shardwell_server.log.data_dir import DataDir
from shardwell_server.log.entries import Entry, Memo
from shardwell_server.shard.guarded_table import take_turn
from shardwell_server.shard.sessions import Sessions
from shardwell_server.shard.shard import HalfAppliedError, Shard
from shardwell_server.tables.rows.shelf import Shelf

_TOPICS_MAX = GROUPS_MAX + TABLES_MAX
_SESSIONS = "sessions"  # the topic under which a snapshot carries them
_RETRY_SNAPSHOT_S = 10
_log = logging.getLogger("shardwell")


@dataclass(frozen=True)
class Durability:
    folder: DataDir
    syncs_always: bool
    log_bytes_min: int  # a snapshot is taken once the log is longer than this, and than the tables


class Journal:
    def __init__(self, shard: Shard, sessions: Sessions, durability: Durability | None) -> None:
        self.shard = shard
        self.sessions = sessions
        self.durability = durability
        self.folder = durability.folder if durability else None
        self.scratch = durability.folder.path if durability else None  # for what a walk sets aside
        self.number = 0  # of the last record
        self.memos: OrderedDict[str, dict[str, dict[str, Any]]] = OrderedDict()
        self.turn = asyncio.Lock()
        self.snapshot_turn = asyncio.Lock()
        # A replica's: the first raises unless it may write, the second returns once it may answer.
        self.require_primary: Callable[[], None] = lambda: None
        self.replicate: Callable[[list[memoryview]], Awaitable[None]] | None = None

    async def apply(
        self, record: requests.Record[Any], *, patient: bool = False, memo: Memo | None = None
    ) -> Done | Removed:
        await take_turn(self.turn, "its log", patient=patient)
        try:
            self.require_primary()
            entry = Entry(self.number + 1, record, record.write_id, memo)
            if self.folder is None:
                return await self._enact(entry)
            return await uninterrupted(self._commit(self.folder, entry))
        finally:
            self.turn.release()

    async def note(self, memo: Memo) -> None:
        if self.folder is not None:
            await self.apply(shard_requests.Note(), patient=True, memo=memo)

    async def confirm_primary(self) -> None:
        """A paused primary does not know that it was replaced, until it tries to write."""
        if self.replicate is not None:
            async with self.turn:
                self.require_primary()
                await self.replicate([])

    async def copy(self, entry: Entry) -> None:
        """Take in an entry that has been accepted before, here or by the primary."""
        self.shard.is_copying = True
        try:
            await self._enact(entry)
        finally:
            self.shard.is_copying = False

    async def recover(self) -> None:
        if self.folder is None:
            return
        self.sessions.is_complete, refused = True, None
        found = self.folder.recover()
        while entry := await in_thread(next, found, None):
            if refused is not None:
                raise refused
            try:
                await self.copy(entry)
            except ShardwellError as error:
                if error.code == "load_too_large" or not entry.number:
                    raise
                refused = error  # the last record may have been about to be taken back
        if refused is not None:
            await in_thread(self.folder.take_back)

    async def empty(self) -> None:
        await self.shard.empty()
        self.sessions.forget_all()
        self.memos.clear()
        self.number = 0

    async def keep_up(self) -> None:
        """Sync each second, and snapshot when the log is long. It runs until it is cancelled."""
        if self.durability is not None:
            await asyncio.gather(
                self._keep_synced(self.durability.folder), self._keep_short(self.durability)
            )

    def state(self) -> AsyncIterator[Entry]:
        """Entries that rebuild the shard as it is now. The caller has the turn for this call."""
        shard, number = self.shard, self.number
        memos = [Memo(topic, *pair) for topic, held in self.memos.items() for pair in held.items()]
        memos += [Memo(_SESSIONS, *pair) for pair in self.sessions.remembered().items()]
        walks = [
            (
                shard_requests.AddPart(
                    table.spec,
                    table.generation,
                    table.optimizer,
                    tables is shard.staged,
                    table.salt,
                    table.full.store.count,
                ),
                guard.steps(
                    "snapshot",
                    table.walk(Shelf.read, scratch=self.scratch),
                ),
            )
            for tables in (shard.tables, shard.staged)
            for guard in tables.values()
            if (table := guard.table)
        ]

        async def produce() -> AsyncIterator[Entry]:
            for add, chunks in walks:
                yield Entry(0, add)
                async for chunk in chunks:
                    yield Entry(0, shard_requests.LoadRows(add.spec.name, add.staged, *chunk))
            for memo in memos:
                yield Entry(0, shard_requests.Note(), memo=memo)
            yield Entry(number, shard_requests.Note(), ends_snapshot=True)

        return produce()

    async def cut(self, folder: DataDir) -> tuple[int, AsyncIterator[Entry]]:
        """Start a new file of the log, and give the number and the state that it follows."""
        await in_thread(folder.sync)  # most of it, before writes have to wait
        async with self.turn:
            await in_thread(folder.start_log, self.number)
            return self.number, self.state()

    async def snapshot(self, folder: DataDir) -> None:
        async with self.snapshot_turn:
            if not folder.is_sealed:  # it is receiving one
                return
            number, state = await self.cut(folder)
            try:
                async for entry in state:
                    await in_thread(folder.add_to_snapshot, await in_thread(entries.encode, entry))
                await in_thread(folder.publish_snapshot, number)
            finally:
                await in_thread(folder.drop_draft)

    async def log(self, folder: DataDir, parts: list[memoryview], *, sync: bool = False) -> None:
        await by_size(sum(map(len, parts)), folder.append, parts)
        if sync or (self.durability and self.durability.syncs_always):
            try:
                await in_thread(folder.sync)
            except ShardwellError:
                folder.take_back()
                raise

    async def _commit(self, folder: DataDir, entry: Entry) -> Done | Removed:
        size_bytes = requests.array_bytes(entry.record)
        parts = await by_size(size_bytes // 2, entries.encode, entry)
        await self.log(folder, parts, sync=isinstance(entry.record, shard_requests.CommitLoad))
        try:
            reply = await self._enact(entry)
        except HalfAppliedError as error:
            folder.take_back()
            entry = entry._replace(record=error.done, problem=error.to_problem())
            await self.log(folder, parts := entries.encode(entry))
            self._remember(entry, Done())
            if self.replicate is not None:
                await self.replicate(parts)
            raise
        except BaseException:
            folder.take_back()
            raise
        if self.replicate is not None:
            await self.replicate(parts)
        return reply

    async def _enact(self, entry: Entry) -> Done | Removed:
        reply = await self.shard.apply(entry.record)
        self._remember(entry, reply)
        return reply

    def _remember(self, entry: Entry, reply: Done | Removed) -> None:
        self.number = entry.number or self.number
        if entry.write_id is not None and self.folder is not None:
            self.sessions.remember(entry.write_id, entry.problem or reply)
        match entry.memo:
            case Memo(topic, str(key), dict(content)) if topic == _SESSIONS:
                self.sessions.recall(key, content)
            case Memo(topic, str(key), dict(content)):
                self.memos.setdefault(topic, {})[key] = content
                self.memos.move_to_end(topic)
                if len(self.memos) > _TOPICS_MAX:
                    self.memos.popitem(last=False)
            case Memo(topic):
                self.memos.pop(topic, None)

    async def _keep_synced(self, folder: DataDir) -> None:
        while True:
            await asyncio.sleep(1)
            try:
                await in_thread(folder.sync)
            except ShardwellError as error:
                _log.error("%s", error)

    async def _keep_short(self, durability: Durability) -> None:
        is_due = False
        while True:
            await asyncio.sleep(0.1)
            tables_bytes = sum(each.table.nbytes for each in self.shard.tables.values())
            if is_due or durability.folder.log_bytes > max(durability.log_bytes_min, tables_bytes):
                try:
                    await self.snapshot(durability.folder)
                    is_due = False
                except ShardwellError as error:
                    _log.error("no snapshot was taken: %s", error)
                    is_due = True
                    await asyncio.sleep(_RETRY_SNAPSHOT_S)
