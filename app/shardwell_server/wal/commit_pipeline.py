"""The commit pipeline, which puts all writes to a shard into one order.

Every record takes the same steps on a standalone shard, on a primary, on a backup and in recovery:

1. It takes the write locks of its tables.
2. It is validated, and its memory is reserved. A record that is rejected here leaves no trace.
3. It gets the next log sequence number (LSN), is appended to the write-ahead log, and is queued
   for the backup.
4. It is applied, and releases its locks.

Any number of tasks may commit concurrently. Only step 3 is serialized, so records of different
tables overlap in the other steps. A writer then waits for the disk and the backup together with all
that arrived meanwhile (group commit). Before and after these steps, with no lock held, the storage
engine may prefetch the record's rows and evict others.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from shardwell.protocol.errors import MemoryLimitError, ShardwellError, UnavailableError
from shardwell.protocol.replies import Done, RowCountReply
from shardwell.protocol.requests import Record, Restore, WriteId
from shardwell.protocol.shard_requests import Command, NoOpRecord
from shardwell.runtime.threads import run_by_size, run_to_completion, start_eagerly
from shardwell_server.shard import record_handlers
from shardwell_server.shard.dedup import DedupTable
from shardwell_server.shard.locks import TableLock
from shardwell_server.shard.records import adds_rows
from shardwell_server.shard.shard import Shard
from shardwell_server.wal import entries
from shardwell_server.wal.entries import LogEntry, MetadataEntry
from shardwell_server.wal.log_budget import LogBudget, LogFullError
from shardwell_server.wal.metadata import MetadataStore
from shardwell_server.wal.write_ahead_log import WriteAheadLog

# Step 3, which differs between a new record, a replicated one and a replayed one.
_LogStep = Callable[[LogEntry], Awaitable[None]]
# Records that carry metadata also take this lock, so that updates are applied in LSN order.
_METADATA_LOCK = frozenset(["/metadata"])
_NO_RESIZE = dict.fromkeys(["resize", "stage", "target"])


class ReplicationSink(Protocol):
    """Where a primary sends each entry after appending it to its write-ahead log."""

    def require_primary(self) -> None:
        """Raise unless this replica is the primary."""

    def send(self, parts: list[memoryview], *, is_synced: bool = False) -> None:
        """Queue an entry, or a probe if `parts` is empty. With `is_synced`, the backup fsyncs."""

    async def wait_replicated(self) -> None:
        """Wait until the backup has all that was sent, or the Lease names no backup."""


class CommitPipeline:
    """The only way to change a shard's tables and metadata. An in-memory shard has no `wal`."""

    def __init__(
        self,
        shard: Shard,
        dedup: DedupTable,
        wal: WriteAheadLog | None,
        backup: ReplicationSink | None = None,
    ) -> None:
        assert wal is not None or backup is None, "a replica has a write-ahead log"
        self.shard = shard
        self.dedup = dedup
        self.metadata_store = MetadataStore(dedup)
        self.wal = wal
        self.log_budget = LogBudget(wal.data_dir, self._reserved_disk_bytes) if wal else None
        # Where saves and snapshots keep the old values of rows that are overwritten while they run.
        self.scratch_dir = wal.data_dir.scratch_dir if wal else None
        self.last_lsn = 0
        # It is given each new record under that record's locks, and raises to refuse it.
        self.check_record: Callable[[Record[Any]], None] = lambda record: None
        self._backup = backup
        self._append_lock = asyncio.Lock()
        self._fault: BaseException | None = None  # what a logged record raised as it was applied
        self._has_fault = asyncio.Event()

    async def commit(
        self,
        record: Record[Any],
        write_id: WriteId | None = None,
        metadata: MetadataEntry | None = None,
        *,
        wait_forever: bool = True,
        is_synced: bool | None = None,
    ) -> Done | RowCountReply:
        """Log and apply a new record, and return once it may be acknowledged.

        `write_id` and `metadata` are committed atomically with the record. Clients' writes pass
        `wait_forever=False`, so that a long wait for a lock ends in a retryable error.

        `is_synced` forces an fsync whatever `--fsync` says. It is the default for the coordinator's
        commands, and for an import's rows, since a power loss could otherwise drop some of the rows
        of an import that is then committed.
        """
        entry = LogEntry(0, record, write_id, metadata)
        if self.wal is None:
            return await self._execute(
                entry, self._advance_lsn, wait_forever=wait_forever, is_replay=False
            )
        # A logged record must also be applied, even if the caller is cancelled.
        execution = self._execute(entry, self._log_new, wait_forever=wait_forever, is_replay=False)
        reply = await run_to_completion(start_eagerly(execution))
        if is_synced is None:
            is_synced = isinstance(record, (Command, Restore))
        await self.wait_durable(is_synced=is_synced)
        return reply

    async def commit_metadata(self, metadata: MetadataEntry) -> None:
        """Commit a metadata update that accompanies no change to the tables."""
        await self.commit(NoOpRecord(), metadata=metadata)

    async def apply_replicated(self, entry: LogEntry, encoded: memoryview) -> None:
        """On a backup, log and apply an entry that the primary has numbered and encoded."""

        async def append(_: LogEntry) -> None:
            async with self._append_lock:
                await self._append(entry.record, entry.lsn, [encoded])
                self.last_lsn = entry.lsn

        await run_to_completion(
            start_eagerly(self._execute(entry, append, wait_forever=True, is_replay=True))
        )

    async def replay(self, entry: LogEntry, *, was_validated: bool = True) -> None:
        """Apply an entry from a snapshot or from the log, without logging it again.

        An entry that is not known to have been accepted before gets the checks of a new record.
        """

        async def adopt_lsn(_: LogEntry) -> None:
            self.last_lsn = entry.lsn or self.last_lsn  # a snapshot's rows have LSN 0

        await self._execute(entry, adopt_lsn, wait_forever=True, is_replay=was_validated)

    async def wait_durable(self, *, is_synced: bool = False) -> None:
        """Wait until every record so far may be acknowledged. `is_synced` forces an fsync."""
        if is_synced and self._backup is not None:
            # The backup must sync too, because it may take over after both replicas lose power.
            self._backup.send([], is_synced=True)
        if self.wal is not None and (is_synced or self.wal.syncs_always or self.wal.is_broken):
            await self.wal.sync()
        if self._backup is not None:
            await self._backup.wait_replicated()

    async def confirm_primary(self) -> None:
        """Raise if this replica is no longer the primary.

        A primary that was paused may have been replaced without knowing it. It finds out by the
        same round trip to the backup as a write makes.
        """
        if self._backup is not None:
            self._backup.require_primary()
            self._backup.send([])
            await self._backup.wait_replicated()

    def block_writes(self) -> TableLock:
        """Return a lock that holds the shard at exactly `last_lsn`. Reads continue under it."""
        return self.shard.locks.read_lock(None)

    async def reset(self) -> None:
        """Discard all tables, metadata and files, as a backup does before it copies its primary."""
        shard = self.shard
        async with shard.locks.write_lock(None):
            assert self.wal is not None
            await self.wal.reset()
            self.metadata_store.clear()
            shard.catalog.quarantine({}, {})
            shard.catalog.set_serving(False)
            shard.set_placement(shard.placement.with_changes(_NO_RESIZE))
            self.last_lsn = 0
            await record_handlers.drop_all_tables(shard)

    async def wait_for_fault(self) -> None:
        """Raise once a logged record has failed to apply, so that the process ends.

        The tables then disagree with the log, and only a replay can repair them.
        """
        await self._has_fault.wait()
        raise RuntimeError("a record was logged, and could not be applied") from self._fault

    async def _execute(
        self, entry: LogEntry, log_step: _LogStep, *, wait_forever: bool, is_replay: bool
    ) -> Done | RowCountReply:
        """Run a record through all steps, again if memory or disk space can be freed for it."""
        storage, record, attempt = self.shard.storage, entry.record, 1
        if not is_replay:
            await storage.before_write(record, is_from_client=not wait_forever)
        while True:
            try:
                reply = await self._log_and_apply(entry, log_step, wait_forever, is_replay)
                break
            except LogFullError:
                assert self.log_budget is not None
                await self.log_budget.wait_for_snapshot(wait_forever=wait_forever)
                if not wait_forever:
                    self.shard.ownership.throttle.require_unblocked()
                continue
            except MemoryLimitError as error:
                if not storage.can_evict_for(error, attempt):
                    raise
            await storage.evict_for(record, attempt, is_from_client=not wait_forever)
            attempt += 1
        await storage.after_write(record)
        return reply

    async def _log_and_apply(
        self, entry: LogEntry, log_step: _LogStep, wait_forever: bool, is_replay: bool
    ) -> Done | RowCountReply:
        handler = record_handlers.handler_for(entry.record)
        reservation = self.shard.storage.new_reservation(is_replay=is_replay)
        lock_names = handler.locks(entry.record)
        # A record with no table needs some lock too, or `block_writes` would not exclude it.
        if lock_names is not None and (entry.metadata is not None or not lock_names):
            lock_names |= _METADATA_LOCK
        async with self.shard.locks.write_lock(lock_names, wait_forever=wait_forever):
            if self._fault is not None:
                raise UnavailableError("the shard is about to restart after a fault", "not_ready")
            if not is_replay:
                self.check_record(entry.record)
            try:
                apply = await handler.prepare(self.shard, entry.record, reservation)
                await log_step(entry)
                try:
                    reply = await apply()
                except Exception as error:
                    raise self._record_fault(error) from error
            finally:
                reservation.release()
            if entry.write_id is not None and self.wal is not None:
                self.dedup.record_result(entry.write_id, entry.problem or reply)
            if entry.metadata is not None:
                self.metadata_store.apply(entry.metadata)
        return reply

    async def _advance_lsn(self, _: LogEntry) -> None:
        self.last_lsn += 1

    async def _log_new(self, entry: LogEntry) -> None:
        """Assign the next LSN, append the entry to the log, and queue it for the backup."""
        assert self.wal is not None
        work_bytes = entries.array_bytes(entry.record) // 2
        body = await run_by_size(work_bytes, entries.encode_body, entry)
        async with self._append_lock:
            if self._backup is not None:
                self._backup.require_primary()
            lsn = self.last_lsn + 1
            parts = body.with_lsn(lsn)
            await self._append(entry.record, lsn, parts)
            self.last_lsn = lsn
            if self._backup is not None:
                self._backup.send(parts)

    def _append(self, record: Record[Any], lsn: int, parts: list[memoryview]) -> Awaitable[None]:
        assert self.wal is not None and self.log_budget is not None
        self.log_budget.admit(sum(map(len, parts)), adds_rows=adds_rows(record))
        return self.wal.append(lsn, parts)

    def _reserved_disk_bytes(self) -> int:
        return self.shard.storage.reserved_disk_bytes(self.shard.catalog.tables.values())

    def _record_fault(self, cause: Exception) -> ShardwellError:
        """Handle a failure in step 4, and return the error for the writer.

        A shard with a log restarts to replay the record. An in-memory shard would lose every row
        by restarting, so it only reports the failure.
        """
        if self.wal is None:
            return ShardwellError(f"the write failed with {cause!r}, and may be partly applied")
        self._fault = cause
        self._has_fault.set()
        return UnavailableError(
            "the shard is about to restart, and will then apply this write", "not_safe"
        )
