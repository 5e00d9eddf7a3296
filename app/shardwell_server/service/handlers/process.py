"""Handles requests about this process: its status, its write sessions and its shutdown."""

from collections.abc import Callable

from shardwell.protocol import replies, requests, shard_requests
from shardwell.protocol.errors import InvalidInputError
from shardwell_server.coordinator.shutdown_save import ShutdownSave
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable
from shardwell_server.service.status import StatusReporter
from shardwell_server.wal.commit_pipeline import CommitPipeline


class ProcessHandlers:
    """`request_stop` begins a graceful shutdown. It is None for a shard in a client's process."""

    def __init__(
        self,
        pipeline: CommitPipeline,
        status: StatusReporter,
        shutdown_save: ShutdownSave,
        request_stop: Callable[[], None] | None,
    ) -> None:
        self._pipeline = pipeline
        self._status = status
        self._shutdown_save = shutdown_save
        self._request_stop = request_stop

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._open_session, requests.OpenSession)
        handlers.add(self._describe_shard, shard_requests.DescribeShard)
        handlers.add(self._describe_namespace, shard_requests.DescribeNamespace)
        handlers.add(self._describe_table, shard_requests.DescribePart)
        handlers.add(self._replica_status, shard_requests.GetStanding, runs_on_backup=True)
        handlers.add(self._stop, shard_requests.StopShard, runs_on_backup=True)
        handlers.add(self._save_before_stop, shard_requests.SaveBeforeStop)

    async def _open_session(self, request: requests.OpenSession, _: RequestContext) -> replies.Done:
        await self._pipeline.confirm_primary()  # so that the client learns the current term
        self._pipeline.dedup.open(request.client)
        return replies.Done()

    async def _describe_shard(self, _: object, context: RequestContext) -> replies.ShardInfo:
        return self._status.describe(namespace=context.namespace)

    async def _describe_namespace(
        self, request: shard_requests.DescribeNamespace, _: RequestContext
    ) -> replies.ShardInfo:
        return self._status.describe(namespace=request.namespace)

    async def _describe_table(
        self, request: shard_requests.DescribePart, _: RequestContext
    ) -> replies.ShardInfo:
        return self._status.describe(request.table)

    async def _replica_status(self, *_: object) -> replies.ReplicaStatus:
        return self._status.replica_status

    async def _stop(self, *_: object) -> replies.Done:
        if self._request_stop is None:
            raise InvalidInputError("a local shard stops when its client is closed")
        self._request_stop()
        return replies.Done()

    async def _save_before_stop(self, *_: object) -> replies.Done:
        await self._shutdown_save.take()
        return replies.Done()
