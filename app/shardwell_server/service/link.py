"""The transport for callers in the shard's own process."""

from collections.abc import Callable

from shardwell.protocol.model import EVERY_NAMESPACE
from shardwell.protocol.requests import R, Request, WriteId
from shardwell.protocol.routes import ADMIN
from shardwell_server.service.context import RequestContext
from shardwell_server.service.in_flight import Claim
from shardwell_server.service.service import Service


class ServiceLink:
    """A `Link` that calls the service directly. Its callers are trusted with every scope.

    It takes a function that returns the service, because a shard's handlers need its link to
    itself, and so that link is created first.
    """

    bytes_sent = bytes_received = 0

    def __init__(
        self, url: str, get_service: Callable[[], Service], namespace: str = EVERY_NAMESPACE
    ) -> None:
        self.url = url
        self._get_service = get_service
        self._namespace = namespace

    async def send(self, request: Request[R], write_id: WriteId | None = None) -> R:
        service = self._get_service()
        claim = Claim(service.lane_of(type(request)))
        try:
            context = RequestContext(claim, ADMIN, self._namespace, write_id)
            return await service.handle(request, context)
        finally:
            claim.release()

    async def close(self) -> None:
        """Do nothing: the link holds no connection."""
