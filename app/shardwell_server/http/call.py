"""One HTTP request and its response, whether it came by the shard's own connection or by ASGI."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from shardwell.protocol.errors import InvalidInputError, Problem
from shardwell.protocol.routes import Scope
from shardwell.runtime import buffers
from shardwell_server.http.connection_budget import ClientConnection
from shardwell_server.service.admission import body_too_large
from shardwell_server.service.in_flight import Claim

Headers = list[tuple[bytes, bytes]]

_FIRST_BUFFER_BYTES = 8 << 10
_GROWTH = 4


class HttpCall(ABC):
    """The names in `headers` are in lower case. `size` is the body's, or None if it is chunked."""

    # The middleware and the endpoint fill these in, for the response, the metrics and the log.
    scope: Scope | None = None  # None until the middleware has authenticated the request
    operation = "other"
    is_routine = False
    parsed_request: object = None
    namespace = ""
    error: Problem | None = None
    status = 500
    claim: Claim  # the endpoint sets it before it reads the body
    connection: ClientConnection | None = None  # None under an ASGI server that is not ours

    def __init__(
        self, method: str, headers: dict[bytes, bytes], size: int | None, client: str | None
    ) -> None:
        self.method = method
        self.headers = headers
        self.size = size
        self.client = client
        self.response_headers: Headers = []  # sent with a reply or an error alike

    @abstractmethod
    async def read(self, size: int) -> memoryview:
        """Return the body. Raise if it has more than `size` bytes, or is truncated."""

    @abstractmethod
    async def respond(self, status: int, media_type: bytes, parts: Sequence[memoryview]) -> None:
        """Send the response, and wait until the socket has accepted most of it."""


class StreamedCall(HttpCall):
    """A call whose body comes from a socket, into a buffer that grows with what has arrived.

    A caller that announces a large body and then stalls therefore holds next to nothing.
    """

    @abstractmethod
    async def read_into(self, target: memoryview) -> int:
        """Fill `target`, unless the body ends first. Return the number of bytes read."""

    async def wait_for_memory(self, size_bytes: int) -> None:
        await self.claim.hold(size_bytes)

    def try_hold_whole_body(self, arrived_bytes: int) -> bool:
        """Claim a body that is on its way while memory is plentiful. Growing would cost copies."""
        return (
            self.size is not None
            and _GROWTH * arrived_bytes > _FIRST_BUFFER_BYTES
            and self.claim.lane.is_ample_for(self.size)
            and self.claim.try_hold(self.size)
        )

    async def read_growing(self, size_max: int) -> memoryview:
        """Implement `read`."""
        body, filled = memoryview(b""), 0
        self.claim.announced_bytes = self.size or 0
        while filled == len(body) != self.size:
            if filled > size_max:
                raise body_too_large(size_max)
            capacity = self._capacity(filled, size_max)
            if not self.claim.try_hold(capacity):
                await self.wait_for_memory(capacity)
            grown = buffers.flat(capacity, np.uint8).data
            grown[:filled] = body
            body = grown
            filled += await self.read_into(body[filled:])
        return body[:filled]

    def _capacity(self, arrived_bytes: int, size_max: int) -> int:
        capacity_max = max(_FIRST_BUFFER_BYTES, _GROWTH * arrived_bytes)
        if (capacity := self.size) is None:
            return min(capacity_max, size_max + 1)  # one more byte shows that it is too large
        if self.try_hold_whole_body(arrived_bytes):
            return capacity
        while capacity > capacity_max:
            capacity = -(-capacity // _GROWTH)
        return capacity


def headers_by_name(headers: Iterable[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Index headers, whose names are in lower case. A repeated header's last value wins.

    Differing values of `Host` or `Origin` are joined instead, which no check accepts: a proxy
    might have acted on the first.
    """
    by_name: dict[bytes, bytes] = {}
    for name, value in headers:
        is_conflict = name in (b"host", b"origin") and by_name.get(name, value) != value
        by_name[name] = by_name[name] + b", " + value if is_conflict else value
    return by_name


def truncated_body() -> InvalidInputError:
    return InvalidInputError("the body was cut off", "malformed_body")
