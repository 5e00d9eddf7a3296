"""Takes snapshots of a shard, so that its write-ahead log can be truncated.

A snapshot is a sequence of log entries that rebuilds the shard as it was at one LSN. It is private
to one shard's data folder, unlike a checkpoint, which is a user's save of the entire cluster.
Writes are blocked only while that LSN is chosen. The tables are then read copy-on-write.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.limits import ROWS_PER_SHARD_MAX
from shardwell.protocol.requests import Record
from shardwell.protocol.shard_requests import AddPart, LoadRows, NoOpRecord
from shardwell.runtime.threads import in_thread
from shardwell_server.storage.lsm.folder import DamagedRunError
from shardwell_server.storage.lsm.record import DiskRows
from shardwell_server.storage.table import Table
from shardwell_server.wal import entries
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.entries import LogEntry
from shardwell_server.wal.write_ahead_log import WriteAheadLog

_POLL_INTERVAL_S = 0.1
# A busy log overshoots its limit before a snapshot starts, so the recycled segment is this much
# larger than the limit.
_SPARE_SIZE_FACTOR = 1.25
_RETRY_AFTER_S = 10
_REPAIR_RETRY_AFTER_S = 1
_log = logging.getLogger("shardwell")


class Snapshotter:
    """Writes a snapshot when the log is larger than both `log_bytes_min` and the tables.

    It also writes one when the storage engine or the log's budget asks for it, and to repair a
    broken log.
    """

    def __init__(self, pipeline: CommitPipeline, wal: WriteAheadLog, log_bytes_min: int) -> None:
        # Held during a snapshot, a backup's catch-up or a reset. Only its holder starts a segment.
        self.lock = asyncio.Lock()
        self._pipeline = pipeline
        self._storage = pipeline.shard.storage
        self._wal = wal
        assert pipeline.log_budget is not None
        self._log_budget = pipeline.log_budget
        self._log_bytes_min = log_bytes_min

    async def begin_snapshot(
        self, *, lists_files: bool = False, erases_log: bool = False
    ) -> tuple[int, AsyncIterator[LogEntry]]:
        """Start a new log segment. Return the LSN before it, and the snapshot's entries.

        With `lists_files`, the entries refer to the run files of spilled tables instead of copying
        their rows. The caller holds `lock`.
        """
        assert self.lock.locked()
        pipeline, wal, data_dir = self._pipeline, self._wal, self._wal.data_dir
        if not wal.is_broken:
            await wal.sync()  # so that little is left to sync while writes are blocked
        async with pipeline.block_writes():
            await (in_thread(data_dir.repair) if wal.is_broken else wal.sync())
            is_disk_low = self._log_budget.wants_snapshot()
            await in_thread(data_dir.log.start_segment, pipeline.last_lsn)
            if is_disk_low or erases_log:
                await in_thread(data_dir.log.free_recycled_space)
            run_files = self._storage.run_files() if lists_files else frozenset()
            data_dir.run_folder.set_pending_snapshot_files(run_files)
            return pipeline.last_lsn, snapshot_entries(pipeline, lists_files=bool(run_files))

    async def take_snapshot(self, *, erases_log: bool = False) -> None:
        """Write and publish a snapshot, which also repairs the log if it is broken.

        With `erases_log`, no log file is recycled, so none keeps the bytes of an earlier record.
        """
        wal, data_dir = self._wal, self._wal.data_dir
        run_folder = data_dir.run_folder
        async with self.lock:
            if not data_dir.is_complete:  # this backup is still receiving its primary's snapshot
                return
            is_repair = wal.is_broken
            wanted_bytes = _SPARE_SIZE_FACTOR * self._log_bytes_max()
            spare_bytes = int(min(wanted_bytes, self._log_budget.spare_bytes_max()))
            lsn, snapshot = await self.begin_snapshot(
                lists_files=await self._can_list_run_files(), erases_log=erases_log
            )
            try:
                async for entry in snapshot:
                    parts = await in_thread(entries.encode, entry)
                    await in_thread(data_dir.snapshots.append_to_draft, parts)
                    del parts  # free these rows before the next are read
                await in_thread(run_folder.pin_for_snapshot, run_folder.pending_snapshot_files)
                await in_thread(data_dir.publish_snapshot, lsn, 0 if erases_log else spare_bytes)
                await in_thread(run_folder.set_snapshot_files, run_folder.pending_snapshot_files)
            finally:
                run_folder.set_pending_snapshot_files(frozenset())
                await in_thread(data_dir.snapshots.discard_draft)
            if is_repair:
                _log.warning("a new snapshot is durable, so the shard takes writes again")
                wal.start_at(lsn)
            if erases_log:
                await wal.sync_erasure()

    async def snapshot_loop(self) -> None:
        """Take a snapshot whenever one is due or the log is broken, until cancelled."""
        self._log_budget.expects_snapshots = True
        try:
            await self._take_due_snapshots()
        finally:
            self._log_budget.expects_snapshots = False  # or a waiting write would block the stop

    async def _take_due_snapshots(self) -> None:
        wal, clock, retry_at = self._wal, asyncio.get_running_loop().time, None
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            is_due = self._is_due() if retry_at is None else clock() > retry_at
            if not (is_due or wal.is_broken):
                continue
            try:
                await self.take_snapshot()
                retry_at, self._log_budget.expects_snapshots = None, True
            except ShardwellError as error:
                _log.error("a snapshot failed: %s", error)
                retry_at, self._log_budget.expects_snapshots = clock() + _RETRY_AFTER_S, False
                # "not_safe" means that the log broke during this attempt, which was no repair yet.
                if wal.is_broken and error.code != "not_safe":
                    wal.record_failed_repair(error)
                    await asyncio.sleep(_REPAIR_RETRY_AFTER_S)

    def _is_due(self) -> bool:
        log_bytes = self._wal.data_dir.log_bytes
        # The first comparison avoids measuring the tables at every poll.
        is_log_long = log_bytes > self._log_bytes_min and log_bytes > self._log_bytes_max()
        is_wanted = self._storage.wants_snapshot(log_bytes) or self._log_budget.wants_snapshot()
        return is_wanted or is_log_long

    def _log_bytes_max(self) -> int:
        tables = self._pipeline.shard.catalog.tables.values()
        return max(self._log_bytes_min, sum(table.nbytes for table in tables))

    async def _can_list_run_files(self) -> bool:
        """Return whether the tables have run files, and none has been deleted from the folder."""
        run_files = self._storage.run_files()
        return bool(run_files) and await in_thread(self._wal.data_dir.run_folder.has_all, run_files)


def snapshot_entries(
    pipeline: CommitPipeline, *, lists_files: bool = False
) -> AsyncIterator[LogEntry]:
    """Return entries that rebuild the shard as it is now, however late they are read.

    Writes must be blocked during this call, but not while the entries are read.
    """
    shard, lsn, metadata_entries = pipeline.shard, pipeline.last_lsn, list(pipeline.metadata_store)
    assert shard.locks.writes_are_blocked
    placement = shard.placement
    tables: list[tuple[AddPart, AsyncIterator[Chunk | DiskRows], str | None]] = []
    for is_staged, by_name in ((False, shard.catalog.tables), (True, shard.catalog.staged)):
        for table in by_name.values():
            definition = _definition_of(table, is_staged=is_staged)
            stored = table.stored_steps(is_staged, pipeline.scratch_dir) if lists_files else None
            steps: Iterator[Callable[[], Chunk | DiskRows]]
            steps = stored or table.snapshot(pipeline.scratch_dir).steps
            tables.append((definition, shard.run_steps("snapshot", table, steps), table.loss))

    async def generate() -> AsyncIterator[LogEntry]:
        if placement.epoch or placement.resize:
            yield LogEntry(0, placement)
        while tables:
            # Popping releases a finished table's view.
            async for record in _records_of(*tables.pop(0)):
                yield LogEntry(0, record)
        for metadata in metadata_entries:
            yield LogEntry(0, NoOpRecord(), metadata=metadata)
        yield LogEntry(lsn, NoOpRecord(), ends_snapshot=True)

    return generate()


async def _records_of(
    definition: AddPart, chunks: AsyncIterator[Chunk | DiskRows], loss: str | None
) -> AsyncIterator[Record[Any]]:
    """Yield the records that rebuild one table. Damage to its rows costs only this table."""
    name, is_staged, is_unreadable = definition.spec.name, definition.staged, False
    yield definition
    try:
        async for chunk in chunks:
            yield chunk if isinstance(chunk, DiskRows) else LoadRows(name, is_staged, *chunk)
    except DamagedRunError as error:
        _log.error("a snapshot leaves out table %r: %s", name, error)
        loss, is_unreadable = error.damage, True
    if loss is not None:
        yield entries.loss_record(loss, [name], is_staged=is_staged, discards_rows=is_unreadable)


def _definition_of(table: Table, *, is_staged: bool) -> AddPart:
    """Return the record that creates this table again, without its rows."""
    # A table with counts keeps rows of several widths, so its key count does not give its size.
    expected_rows = 0 if table.spec.count_columns else min(table.key_count, ROWS_PER_SHARD_MAX)
    return AddPart(
        spec=table.spec,
        generation=table.generation,
        optimizer=table.optimizer,
        staged=is_staged,
        salt=table.salt,
        expected_rows=expected_rows,
    )
