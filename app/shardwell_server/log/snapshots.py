"""Snapshots: entries that rebuild a shard as it was at one record, so that the log can be cut."""

import asyncio
import logging
from collections.abc import AsyncIterator

from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.shard_requests import AddPart, LoadRows, Note
from shardwell.runtime.threads import in_thread
from shardwell_server.log import entries
from shardwell_server.log.entries import Entry
from shardwell_server.log.journal import Journal
from shardwell_server.log.log import Log

_LOOK_EVERY_S = 0.1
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

    async def cut(self) -> tuple[int, AsyncIterator[Entry]]:
        """Start a new file of the log, and give the number and the state that it follows."""
        assert self.turn.locked()
        journal, log = self._journal, self._log
        if not log.is_broken:
            await log.sync()  # most of it, before writes have to wait
        async with journal.frozen():
            await (in_thread(log.folder.mend) if log.is_broken else log.sync())
            await in_thread(log.folder.start_log, journal.number)
            return journal.number, state_of(journal)

    async def take(self) -> None:
        log, folder = self._log, self._log.folder
        async with self.turn:
            if not folder.is_sealed:  # it is receiving one
                return
            is_mending = log.is_broken
            number, state = await self.cut()
            try:
                async for entry in state:
                    await in_thread(folder.add_to_snapshot, await in_thread(entries.encode, entry))
                await in_thread(folder.publish_snapshot, number, self._log_bytes_max())
            finally:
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

    def _log_bytes_max(self) -> int:
        tables = self._journal.shard.tables.values()
        return max(self._log_bytes_min, sum(table.nbytes for table in tables))


def state_of(journal: Journal) -> AsyncIterator[Entry]:
    """Entries that rebuild the shard as it is now, however late they are read."""
    shard, number, memos = journal.shard, journal.number, list(journal.memos)
    assert shard.turns.is_still, "the journal must be frozen"
    tables, placement = [], shard.placement
    for is_staged, held in ((False, shard.tables), (True, shard.staged)):
        for table in held.values():
            add = AddPart(
                spec=table.spec,
                generation=table.generation,
                optimizer=table.optimizer,
                staged=is_staged,
                salt=table.salt,
                expected_rows=0 if table.spec.count_columns else table.keys_held,
            )
            tables.append(
                (add, shard.take_steps("snapshot", table, table.freeze(journal.scratch).steps))
            )

    async def produce() -> AsyncIterator[Entry]:
        if placement.epoch or placement.resize:
            yield Entry(0, placement)
        while tables:
            add, chunks = tables.pop(0)
            yield Entry(0, add)
            async for chunk in chunks:
                yield Entry(0, LoadRows(add.spec.name, add.staged, *chunk))
        for memo in memos:
            yield Entry(0, Note(), memo=memo)
        yield Entry(number, Note(), ends_snapshot=True)

    return produce()
