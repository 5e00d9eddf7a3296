"""Snapshots: entries that rebuild a shard as it was at one record, so that the log can be cut."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.limits import ROWS_PER_SHARD_MAX
from shardwell.protocol.shard_requests import AddPart, LoadRows, Note
from shardwell.runtime.threads import in_thread
from shardwell_server.log import entries
from shardwell_server.log.entries import Entry
from shardwell_server.log.journal import Journal
from shardwell_server.log.log import Log
from shardwell_server.tables.spill.folder import RunFile
from shardwell_server.tables.spill.record import DiskRows

_LOOK_EVERY_S = 0.1
_OVERRUN = 1.25  # a busy log grows past its limit until the cut, and the next will do so too
_RETRY_AFTER_S = 10
_MEND_AGAIN_AFTER_S = 1
_log = logging.getLogger("shardwell")


class Snapshots:
    """One is taken once the log is longer than both `log_bytes_min` and the tables."""

    def __init__(self, journal: Journal, log: Log, log_bytes_min: int) -> None:
        self.turn = asyncio.Lock()  # for as long as it is held, the log stays in one file
        self._journal = journal
        self._log = log
        self._log_bytes_min = log_bytes_min

    async def cut(self, *, lists_files: bool = False) -> tuple[int, AsyncIterator[Entry]]:
        """Start a new file of the log, and give the number and the state that it follows.

        If it `lists_files`, the state has no copy of the rows that are on disk already.
        """
        assert self.turn.locked()
        journal, log = self._journal, self._log
        if not log.is_broken:
            await log.sync()  # most of it, before writes have to wait
        async with journal.frozen():
            await (in_thread(log.folder.mend) if log.is_broken else log.sync())
            await in_thread(log.folder.start_log, journal.number)
            log.folder.rows.listed = listed = self._files() if lists_files else frozenset()
            return journal.number, state_of(journal, lists_files=bool(listed))

    async def take(self) -> None:
        log, folder = self._log, self._log.folder
        async with self.turn:
            if not folder.is_sealed:  # it is receiving one
                return
            is_mending = log.is_broken
            has_files = bool(self._files()) and await in_thread(folder.rows.has_all, self._files())
            number, state = await self.cut(lists_files=has_files)
            try:
                async for entry in state:
                    await in_thread(folder.add_to_snapshot, await in_thread(entries.encode, entry))
                await in_thread(folder.rows.keep_also, folder.rows.listed)
                spare_bytes = int(_OVERRUN * self._log_bytes_max())
                await in_thread(folder.publish_snapshot, number, spare_bytes)
                await in_thread(folder.rows.keep_only, folder.rows.listed)
            finally:
                folder.rows.listed = frozenset()
                await in_thread(folder.drop_draft)
            if is_mending:
                _log.warning("a new snapshot is safe, and it takes writes again")
                log.start_at(number)

    async def keep_log_short(self) -> None:
        """Until it is cancelled. A snapshot also mends a broken log."""
        log, clock, retry_at = self._log, asyncio.get_running_loop().time, None
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            is_due = log.folder.log_bytes > self._log_bytes_min and (
                log.folder.log_bytes > self._log_bytes_max()
            )
            is_due |= self._would_free_rows()
            if not (log.is_broken or (is_due if retry_at is None else clock() > retry_at)):
                continue
            try:
                await self.take()
                retry_at = None
            except ShardwellError as error:
                _log.error("no snapshot was taken: %s", error)
                retry_at = clock() + _RETRY_AFTER_S
                if log.is_broken and error.code != "not_safe":
                    log.cannot_mend = error
                    log.on_failure(error.code)
                    await asyncio.sleep(_MEND_AGAIN_AFTER_S)

    def _files(self) -> frozenset[RunFile]:
        spill = self._journal.shard.spill
        return spill.upkeep.room.files() if spill else frozenset()

    def _would_free_rows(self) -> bool:
        spill, folder = self._journal.shard.spill, self._log.folder
        return spill.upkeep.wants_snapshot(folder.log_bytes) if spill else bool(folder.rows.kept)

    def _log_bytes_max(self) -> int:
        tables = self._journal.shard.tables.values()
        return max(self._log_bytes_min, sum(table.nbytes for table in tables))


def state_of(journal: Journal, *, lists_files: bool = False) -> AsyncIterator[Entry]:
    """Entries that rebuild the shard as it is now, however late they are read."""
    shard, number, memos = journal.shard, journal.number, list(journal.memos)
    assert shard.turns.is_still, "the journal must be frozen"
    tables: list[tuple[AddPart, AsyncIterator[Chunk | DiskRows]]] = []
    placement = shard.placement
    for is_staged, held in ((False, shard.tables), (True, shard.staged)):
        for table in held.values():
            add = AddPart(
                spec=table.spec,
                generation=table.generation,
                optimizer=table.optimizer,
                staged=is_staged,
                salt=table.salt,
                expected_rows=0
                if table.spec.count_columns
                else min(table.keys_held, ROWS_PER_SHARD_MAX),
            )
            stored = table.stored_steps(is_staged, journal.scratch) if lists_files else None
            steps: Iterator[Callable[[], Chunk | DiskRows]]
            steps = stored or table.freeze(journal.scratch).steps
            tables.append((add, shard.take_steps("snapshot", table, steps)))

    async def produce() -> AsyncIterator[Entry]:
        if placement.epoch or placement.resize:
            yield Entry(0, placement)
        while tables:
            add, chunks = tables.pop(0)
            yield Entry(0, add)
            async for chunk in chunks:
                if isinstance(chunk, DiskRows):
                    yield Entry(0, chunk)
                else:
                    yield Entry(0, LoadRows(add.spec.name, add.staged, *chunk))
        for memo in memos:
            yield Entry(0, Note(), memo=memo)
        yield Entry(number, Note(), ends_snapshot=True)

    return produce()
