"""One request on the shard's own connection: reads its body, sized or chunked, and responds."""

import re
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from shardwell.protocol.errors import InvalidInputError
from shardwell.runtime import buffers
from shardwell_server.http.call import Headers, StreamedCall
from shardwell_server.http.request_heads import RequestHead, invalid_http

_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*(;.*)?")
_SINK = memoryview(bytearray(256 << 10))  # all refused bodies are read into this one buffer


class HttpStream(Protocol):
    """The operations that a call needs from its connection."""

    @property
    def buffered_bytes(self) -> int:
        """How many bytes have arrived and are unread."""

    def take_buffered(self, size: int) -> memoryview | None:
        """Return a copy of the next `size` bytes, or None unless all of them have arrived."""

    async def fill(self, target: memoryview) -> None:
        """Read the next bytes into all of `target`."""

    async def read_line(self) -> bytes:
        """Return the next line, without its line break."""

    def cancel_request_timer(self) -> None:
        """Cancel the timeout within which the request must arrive. A wait for data restarts it."""

    def close_after_response(self) -> None: ...

    def write(self, parts: Sequence[bytes | memoryview]) -> None: ...

    async def respond(self, status: int, headers: Headers, parts: Sequence[memoryview]) -> None:
        """Write a response, and wait while the client's window is full."""


class SocketCall(StreamedCall):
    def __init__(
        self,
        connection: HttpStream,
        head: RequestHead,
        size: int | None,
        client: str | None,
    ) -> None:
        super().__init__(head.method, head.headers, size, client)
        self.head = head
        self.is_read = False
        self._connection = connection
        # A client that sent `Expect: 100-continue` holds its body back until it is asked for it.
        self._body_is_coming = not head.expects_continue
        self._unread_bytes = size or 0  # of the body, or if that is chunked, of the current chunk
        if size == 0:
            self._end_body()

    async def read(self, size: int) -> memoryview:
        if not self._body_is_coming and not self.is_read:
            self._body_is_coming = True
            self._connection.write([b"HTTP/1.1 100 Continue\r\n\r\n"])
        if self.size is not None and (body := self._connection.take_buffered(size)) is not None:
            self._end_body()
            return body
        if not self.try_hold_whole_body(self._connection.buffered_bytes):
            return await self.read_growing(size)
        await self._connection.fill(body := buffers.flat(size, np.uint8).data)
        self._end_body()
        return body

    async def wait_for_memory(self, size_bytes: int) -> None:
        self._connection.cancel_request_timer()  # this wait is not the caller's fault
        await super().wait_for_memory(size_bytes)

    async def read_into(self, target: memoryview) -> int:
        filled = 0
        while filled < len(target) and not self.is_read:
            if not self._unread_bytes:
                await self._start_chunk()
                continue
            part = target[filled : filled + self._unread_bytes]
            await self._connection.fill(part)
            filled += len(part)
            self._unread_bytes -= len(part)
            if self._unread_bytes:
                break
            if self.size is not None:
                self._end_body()
            elif await self._connection.read_line():  # a chunk ends with a line break
                raise self._invalid_chunk()
        return filled

    async def respond(self, status: int, media_type: bytes, parts: Sequence[memoryview]) -> None:
        self.status = status
        if not self._body_is_coming and not self.is_read:  # its body may or may not follow
            self._connection.close_after_response()
        headers = content_headers(media_type, sum(map(len, parts))) + self.response_headers
        await self._connection.respond(status, headers, () if self.method == "HEAD" else parts)

    async def discard_body(self) -> None:
        """Skip a refused request's body. Closing with unread data could lose the response."""
        if not self._body_is_coming:
            self._connection.close_after_response()
            return
        while not self.is_read:
            await self.read_into(_SINK)

    async def _start_chunk(self) -> None:
        """Read the size of the next chunk. After the last, read the trailers and end the body."""
        if (size := _CHUNK_SIZE.fullmatch(await self._connection.read_line())) is None:
            raise self._invalid_chunk()
        self._unread_bytes = int(size[1], 16)
        if not self._unread_bytes:
            while await self._connection.read_line():
                pass
            self._end_body()

    def _invalid_chunk(self) -> InvalidInputError:
        self._end_body()
        self._connection.close_after_response()
        return invalid_http()

    def _end_body(self) -> None:
        self.is_read = True
        self._connection.cancel_request_timer()


def content_headers(media_type: bytes, size: int) -> Headers:
    return [(b"content-type", media_type), (b"content-length", b"%d" % size)]
