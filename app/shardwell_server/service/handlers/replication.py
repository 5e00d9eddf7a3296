"""Handles the requests of this shard's other replica."""

from collections.abc import Awaitable

from shardwell.protocol import replies, shard_requests
from shardwell.protocol.errors import InvalidInputError
from shardwell_server.replication.replica import Replica
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable


class ReplicationHandlers:
    def __init__(self, replica: Replica | None) -> None:
        self._replica = replica

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._replicate, shard_requests.Replicate, runs_on_backup=True)
        handlers.add(self._nudge, shard_requests.Nudge, runs_on_backup=True)

    def _replicate(self, request: shard_requests.Replicate, _: RequestContext) -> Awaitable[object]:
        return self._require_replica().receive(request)

    async def _nudge(self, *_: object) -> replies.ReplicationProgress:
        return self._require_replica().wake()

    def _require_replica(self) -> Replica:
        if self._replica is None:
            raise InvalidInputError("this shard has no replicas")
        return self._replica
