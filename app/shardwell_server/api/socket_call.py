"""One request on the shard's own connection: its body, whole or in chunks, and its answer."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from shardwell.protocol.errors import InvalidInputError
from shardwell.runtime import buffers
from shardwell_server.api.call import Call, Headers, too_large
from shardwell_server.api.heads import Head, not_http

if TYPE_CHECKING:
    from shardwell_server.api.connection import Connection

_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*(;.*)?")
_SCRATCH_BYTES = 256 << 10


class SocketCall(Call):
    def __init__(
        self, connection: "Connection", head: Head, size: int | None, client: str | None
    ) -> None:
        super().__init__(head.method, head.headers, size, client)
        self.head = head
        self.is_read = False
        self._connection = connection
        # A client that sent `Expect: 100-continue` holds its body back until it is asked for it.
        self._is_invited = b"expect" not in head.headers
        self._chunk_bytes = 0  # of a chunk whose size has been read, and no more
        if size == 0:
            self._end_body()

    async def read(self, size: int) -> memoryview:
        if not self._is_invited and not self.is_read:
            self._is_invited = True
            self._connection.write([b"HTTP/1.1 100 Continue\r\n\r\n"])
        if self.size is not None and (body := self._connection.take(size)) is not None:
            self._end_body()
            return body
        body = buffers.flat(size, np.uint8).data
        if self.size is not None:
            await self._connection.fill(body)
            self._end_body()
            return body
        filled = 0
        while count := await self._next_chunk():
            if filled + count > size:
                raise too_large(size)
            await self._connection.fill(body[filled : filled + count])
            await self._end_chunk()
            filled += count
        return body[:filled]

    async def answer(self, status: int, media_type: bytes, parts: Sequence[memoryview]) -> None:
        self.status = status
        if not self._is_invited and not self.is_read:  # its body may or may not follow
            self._connection.close_after_this()
        headers = describing(media_type, sum(map(len, parts))) + self.more_headers
        await self._connection.respond(status, headers, () if self.method == "HEAD" else parts)

    async def pass_over_body(self) -> None:
        """Of a request that was refused: closing now could destroy the answer on its way."""
        if not self._is_invited:
            self._connection.close_after_this()
            return
        if self.size is not None:
            await self._skip(self.size)
            self._end_body()
            return
        while count := await self._next_chunk():
            await self._skip(count)
            await self._end_chunk()

    async def _skip(self, count: int) -> None:
        scratch = memoryview(bytearray(min(count, _SCRATCH_BYTES)))
        while count:
            await self._connection.fill(part := scratch[:count])
            count -= len(part)

    async def _next_chunk(self) -> int:
        """Its size, or 0 after the last."""
        if not self._chunk_bytes:
            if (size := _CHUNK_SIZE.fullmatch(await self._connection.line())) is None:
                raise self._not_chunks()
            self._chunk_bytes = int(size[1], 16)
        if not self._chunk_bytes:
            while await self._connection.line():  # trailers
                pass
            self._end_body()
        return self._chunk_bytes

    async def _end_chunk(self) -> None:
        if await self._connection.line():
            raise self._not_chunks()
        self._chunk_bytes = 0

    def _not_chunks(self) -> InvalidInputError:
        self._end_body()
        self._connection.close_after_this()
        return not_http()

    def _end_body(self) -> None:
        self.is_read = True
        self._connection.has_arrived()


def describing(media_type: bytes, size: int) -> Headers:
    return [(b"content-type", media_type), (b"content-length", b"%d" % size)]
