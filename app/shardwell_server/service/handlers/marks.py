"""Handles another shard's request to compare how far their logs had come."""

from shardwell.protocol import replies, shard_requests
from shardwell_server.coordinator.witness import LogWitness
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable


class MarkHandlers:
    """`witness` is None on a replica, and on a shard without a log."""

    def __init__(self, witness: LogWitness | None) -> None:
        self._witness = witness

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._compare, shard_requests.CompareMarks)

    async def _compare(
        self, request: shard_requests.CompareMarks, _: RequestContext
    ) -> replies.Marks:
        return replies.Marks() if self._witness is None else await self._witness.answer(request)
