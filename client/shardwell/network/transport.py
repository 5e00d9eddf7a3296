"""An httpx transport that sends arrays without joining them and reads a body into one buffer."""

import asyncio
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import cast

import httptools
import httpx
import numpy as np

from shardwell.protocol.limits import FRAME_BYTES_MAX
from shardwell.runtime import buffers

_READ_BYTES = 16 << 10
_WRITE_BYTES = 4 << 20  # asyncio copies what the socket does not take at once
_RESPONSE_BYTES_MAX = 2 * FRAME_BYTES_MAX
_CONNECTIONS_PER_SHARD_MAX = 32


class BufferStream(httpx.AsyncByteStream):
    def __init__(self, parts: list[memoryview]) -> None:
        self.parts = parts
        self.size_bytes = sum(map(len, parts))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for part in self.parts:
            yield cast(bytes, part)


async def read_body(response: httpx.Response) -> memoryview:
    stream = response.stream
    if isinstance(stream, BufferStream) and len(stream.parts) == 1:
        return stream.parts[0]
    return memoryview(await response.aread())


class _Exchange:
    """One response as it arrives. httptools calls the `on_` methods."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.response: asyncio.Future[httpx.Response | httpx.TransportError]
        self.response = asyncio.get_running_loop().create_future()
        self.unfilled = memoryview(b"")  # the rest of a body of known length
        self.keep_alive = False
        self._headers: list[tuple[bytes, bytes]] = []
        self._parts: list[memoryview] = []
        self._length: int | None = None

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))
        if name.lower() == b"content-length":
            self._length = int(value)

    def on_headers_complete(self) -> None:
        self.keep_alive = self.parser.should_keep_alive()
        if self._length:
            if self._length > _RESPONSE_BYTES_MAX:
                raise ValueError("the response is too large")
            self.unfilled = buffers.empty((self._length,), np.uint8).data
            self._parts.append(self.unfilled)

    def on_body(self, body: bytes) -> None:
        if self._length is None:
            self._parts.append(memoryview(body))
        else:
            self.unfilled[: len(body)] = body
            self.unfilled = self.unfilled[len(body) :]

    def on_message_complete(self) -> None:
        status, stream = self.parser.get_status_code(), BufferStream(self._parts)
        self.finish(httpx.Response(status, headers=self._headers, stream=stream))

    def finish(self, outcome: httpx.Response | httpx.TransportError) -> None:
        if not self.response.done():
            self.response.set_result(outcome)


class _Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._inbox = memoryview(bytearray(_READ_BYTES))
        self._exchange: _Exchange | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self.closed = asyncio.Event()

    async def exchange(self, request: httpx.Request) -> httpx.Response:
        exchange = self._exchange = _Exchange()
        reusable = False
        try:
            sent_all = await self._send(request, exchange)
            outcome = await exchange.response
            if isinstance(outcome, httpx.TransportError):
                raise outcome
            reusable = (
                sent_all and exchange.keep_alive and not self.transport.get_write_buffer_size()
            )
            return outcome
        finally:
            self._exchange = None
            vars(exchange).clear()  # its cycle with the parser would keep the body alive
            if not reusable:
                self.transport.abort()

    async def _send(self, request: httpx.Request, exchange: _Exchange) -> bool:
        """False if an answer came, or the connection closed, before all was sent."""
        lines = [b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
        lines += [b"%s: %s" % header for header in request.headers.raw]
        head, body = memoryview(b"\r\n".join([*lines, b"", b""])), request.stream
        if not isinstance(body, BufferStream):
            body = BufferStream([memoryview(await request.aread())])
        if body.size_bytes <= _WRITE_BYTES and not self.transport.is_closing():
            self.transport.writelines([head, *body.parts])
            return True
        batches = [[head]]  # one system call each
        for part in body.parts:
            for start in range(0, len(part), _WRITE_BYTES):
                if sum(map(len, batches[-1])) >= _WRITE_BYTES:
                    batches.append([])
                batches[-1].append(part[start : start + _WRITE_BYTES])
        for batch in batches:
            await self._writable.wait()
            if exchange.response.done() or self.transport.is_closing():
                return False
            self.transport.writelines(batch)
        return True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return (self._exchange and self._exchange.unfilled) or self._inbox

    def buffer_updated(self, nbytes: int) -> None:
        exchange = self._exchange
        if exchange is None:
            self.transport.abort()
            return
        if exchange.unfilled:
            exchange.unfilled = exchange.unfilled[nbytes:]
            if not exchange.unfilled:
                exchange.on_message_complete()
        else:
            try:
                exchange.parser.feed_data(self._inbox[:nbytes])
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                exchange.finish(httpx.RemoteProtocolError(f"the reply is not HTTP: {error}"))
        if exchange.response.done():
            self._writable.set()  # a refusal may come before the request has all been sent

    def connection_lost(self, exc: Exception | None) -> None:
        if self._exchange is not None:
            self._exchange.finish(httpx.ReadError(str(exc or "the connection was closed")))
        self._writable.set()
        self.closed.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()


class DirectTransport(httpx.AsyncBaseTransport):
    """Keeps connections open, and looks a name up again for each new one.

    It has no timeouts of its own: callers cancel, and a cancelled exchange closes its connection.
    """

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self._tls = tls
        self._idle: defaultdict[object, list[_Connection]] = defaultdict(list)
        self._turns: defaultdict[object, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CONNECTIONS_PER_SHARD_MAX)
        )
        self._closed = False

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        origin = request.url.scheme, request.url.raw_host, request.url.port
        idle = self._idle[origin]
        async with self._turns[origin]:
            while idle and idle[-1].transport.is_closing():
                idle.pop()
            connection = idle.pop() if idle else await self._connect(request.url)
            try:
                response = await connection.exchange(request)
            except (httpx.TransportError, asyncio.CancelledError):
                # They lead to the same process, which may be gone or have a new address.
                while idle:
                    idle.pop().transport.abort()
                raise
            idle.append(connection)
            if self._closed:
                await _close(idle)
            return response

    async def aclose(self) -> None:
        self._closed = True
        for idle in list(self._idle.values()):
            await _close(idle)

    async def _connect(self, url: httpx.URL) -> _Connection:
        secure = url.scheme == "https"
        if secure and self._tls is None:
            self._tls = ssl.create_default_context()
        try:
            _, connection = await asyncio.get_running_loop().create_connection(
                _Connection,
                url.raw_host.decode(),
                url.port or (443 if secure else 80),
                ssl=self._tls if secure else None,
            )
        except OSError as error:
            raise httpx.ConnectError(str(error) or type(error).__name__) from error
        return connection


async def _close(connections: list[_Connection]) -> None:
    while connections:
        connection = connections.pop()
        connection.transport.abort()
        await connection.closed.wait()
