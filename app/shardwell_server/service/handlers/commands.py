"""Handles the coordinator's commands, each of which is this shard's part of a cluster write."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from shardwell.protocol import replies, shard_requests
from shardwell.protocol.errors import MemoryLimitError
from shardwell.protocol.requests import Record
from shardwell_server.checkpoints import pieces
from shardwell_server.coordinator import table_jobs
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import ExecutionMode, HandlerTable
from shardwell_server.service.recalls import RecallManager
from shardwell_server.stores.store import CheckpointStore
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.snapshots import Snapshotter


class CommandHandlers:
    """Commands that take many steps run one at a time, under `long_job_lock`.

    The coordinator sends them one at a time too, but after a failover its successor may repeat
    one that is still running here.
    """

    def __init__(
        self,
        pipeline: CommitPipeline,
        get_store: Callable[[], CheckpointStore],
        snapshotter: Snapshotter | None,
        long_job_lock: asyncio.Lock,
        recalls: RecallManager,
    ) -> None:
        self._pipeline = pipeline
        self._shard = pipeline.shard
        self._get_store = get_store
        self._snapshotter = snapshotter
        self._long_job_lock = long_job_lock
        self._recalls = recalls

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._commit, shard_requests.AddPart, shard_requests.AcceptPart)
        handlers.add(self._drop, shard_requests.DropPart)
        handlers.add(self._configure, shard_requests.ConfigurePart)
        handlers.add(self._quarantine, shard_requests.Fence, mode=ExecutionMode.AWAITED)
        handlers.add(self._save, shard_requests.SavePart)
        handlers.add(self._clear, shard_requests.ClearPart)
        handlers.add(self._shrink, shard_requests.ShrinkPart)
        handlers.add(self._stage_load, shard_requests.StageLoad)
        handlers.add(self._replace_staged, shard_requests.StageImport, shard_requests.DiscardLoad)
        handlers.add(self._commit_load, shard_requests.CommitLoad)

    def _commit(self, record: Record[Any], context: RequestContext) -> Awaitable[replies.Reply]:
        return self._pipeline.commit(record, context.write_id, wait_forever=False)

    async def _drop(self, record: shard_requests.DropPart, context: RequestContext) -> object:
        # The lock, because a merge into the table may be between two steps.
        async with self._long_job_lock, self._recalls.for_revocation([record.table]):
            return await self._commit(record, context)

    async def _configure(
        self, record: shard_requests.ConfigurePart, context: RequestContext
    ) -> object:
        async with self._recalls.for_change([record.table]):
            return await self._commit(record, context)

    async def _quarantine(self, request: shard_requests.Fence, _: RequestContext) -> replies.Done:
        self._shard.catalog.quarantine(request.problems, request.generations)
        return replies.Done()

    def _save(
        self, request: shard_requests.SavePart, _: RequestContext
    ) -> Awaitable[replies.SavedPieces]:
        recall = self._recalls.for_save(request.tables, request.save_id)
        return pieces.save(self._pipeline, self._get_store(), request, recall)

    async def _clear(
        self, request: shard_requests.ClearPart, context: RequestContext
    ) -> replies.RowCountReply:
        async with self._long_job_lock, self._recalls.for_revocation([request.table]):
            return await table_jobs.clear(self._pipeline, request, context.write_id)

    async def _shrink(
        self, request: shard_requests.ShrinkPart, _: RequestContext
    ) -> replies.RowCountReply:
        async with self._long_job_lock, self._recalls.for_change([request.table]):
            return await table_jobs.shrink(self._pipeline, request)

    async def _stage_load(
        self, request: shard_requests.StageLoad, _: RequestContext
    ) -> replies.Done:
        async with self._long_job_lock:
            try:
                await pieces.stage(self._pipeline, self._get_store(), request)
                return replies.Done()
            except MemoryLimitError:
                if self._snapshotter is None or not self._snapshotter.lock.locked():
                    raise
            # A running snapshot may still hold tables that were dropped to make room for this
            # load. Wait for it to end, and try once more.
            names = [table_load.spec.name for table_load in request.tables]
            await self._pipeline.commit(shard_requests.DiscardLoad(names))
            async with self._snapshotter.lock:
                self._shard.memory.schedule_trim()
            await pieces.stage(self._pipeline, self._get_store(), request)
        return replies.Done()

    async def _replace_staged(self, record: Record[Any], context: RequestContext) -> replies.Reply:
        async with self._long_job_lock:
            if isinstance(record, shard_requests.DiscardLoad) and record.tables is None:
                await table_jobs.finish_merge(self._pipeline)  # only its own load gives one up
            return await self._pipeline.commit(record, context.write_id)

    async def _commit_load(
        self, request: shard_requests.CommitLoad, context: RequestContext
    ) -> replies.Done:
        catalog = self._shard.catalog
        async with self._long_job_lock, self._recalls.for_revocation(catalog.staged):
            # After a restart, the shard may already have finished a merge by itself.
            is_staged, is_live = (
                any(table.generation == request.generation for table in tables.values())
                for tables in (catalog.staged, catalog.tables)
            )
            if is_staged or not is_live:
                await table_jobs.commit_load(self._pipeline, request, context.write_id)
        await self._pipeline.wait_durable(is_synced=True)
        return replies.Done()
