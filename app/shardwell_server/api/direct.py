"""uvicorn's HTTP connection, with bodies that go straight between the socket and their arrays."""

import asyncio
from typing import cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle


class DirectConnection(HttpToolsProtocol):
    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self.scope["extensions"] = {"shardwell": {"read_rest": self._read_rest}}
        self.cycle.body = cast(bytearray, b"")  # adding to which copies nothing
        if self.scope["method"] != "HEAD":
            self.cycle.transport = cast(asyncio.Transport, _WholeAnswer(self.cycle))

    async def _read_rest(self, rest: memoryview) -> bool:
        """Have the socket fill in what `receive` has not given of a body. False if it was cut off.

        uvicorn would copy each byte four times.
        """
        reader = _BodyReader(self, rest)
        self.transport.set_protocol(reader)
        self.flow.resume_reading()
        return await asyncio.shield(reader.is_whole)

    def end_body(self) -> None:
        self.transport.set_protocol(self)
        self.on_message_complete()
        self.parser = httptools.HttpRequestParser(self)  # the old one still waits for the body
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does


class _BodyReader(asyncio.BufferedProtocol):
    def __init__(self, connection: DirectConnection, rest: memoryview) -> None:
        self._connection = connection
        self._rest = rest
        self.is_whole: asyncio.Future[bool] = connection.loop.create_future()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._rest

    def buffer_updated(self, nbytes: int) -> None:
        self._rest = self._rest[nbytes:]
        if not self._rest:
            self._rest = memoryview(b"")  # even an empty view would keep the body
            self._connection.end_body()
            self.is_whole.set_result(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)
        self.is_whole.set_result(False)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()


class _WholeAnswer:
    """Stands in for the transport until an answer is complete: each write wakes the client."""

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle
        self._transport = transport = cycle.transport
        self._parts: list[bytes] = []
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        self._parts.append(data)
        if not self._cycle.expected_content_length:
            self._cycle.transport = self._transport
            self._transport.writelines(self._parts)
