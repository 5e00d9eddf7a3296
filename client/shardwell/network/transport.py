"""An httpx transport that sends arrays without joining them and reads a body into one buffer."""

import asyncio
import math
import ssl
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import NamedTuple, cast

import httptools
import httpx
import numpy as np

from shardwell.network.addresses import connect_to_any
from shardwell.network.blocking import BlockingConnection
from shardwell.network.link import NO_REPLY_IN_TIME
from shardwell.protocol.limits import FRAME_BYTES_MAX
from shardwell.runtime import buffers

_READ_BYTES = 16 << 10
_WRITE_BYTES = 4 << 20  # asyncio copies what the socket does not take at once
_RESPONSE_BYTES_MAX = 2 * FRAME_BYTES_MAX
_CONNECTIONS_PER_SHARD_MAX = 32
_NOTHING = memoryview(b"")


class BufferStream(httpx.AsyncByteStream):
    def __init__(self, parts: list[memoryview]) -> None:
        self.parts = parts
        self.size_bytes = sum(map(len, parts))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for part in self.parts:
            yield cast(bytes, part)


class Answer(NamedTuple):
    status: int
    headers: dict[bytes, bytes]  # by their names in lower case
    body: memoryview


async def read_answer(response: httpx.Response) -> Answer:
    stream = response.stream
    body = stream.parts[0] if isinstance(stream, BufferStream) else await response.aread()
    headers = {name.lower(): value for name, value in response.headers.raw}
    return Answer(response.status_code, headers, memoryview(body))


OnEnd = Callable[[Answer | httpx.TransportError], None]


class Connection(asyncio.BufferedProtocol):
    """It carries one exchange at a time, then returns to its pool. httptools calls `on_...`."""

    transport: asyncio.Transport

    def __init__(self, pool: "Pool") -> None:
        self.closed = asyncio.Event()
        self.on_end: OnEnd | None = None  # while an exchange is under way
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        # The timer outlasts an exchange, since a new one for each would cost more than looking.
        self._timer: asyncio.TimerHandle | None = None
        self._due = self._timer_due = math.inf
        self._inbox = memoryview(bytearray(_READ_BYTES))
        self._parser = httptools.HttpResponseParser(self)
        self._unsent: deque[memoryview] = deque()
        self._is_paused = self._keeps_alive = self._is_complete = False
        self._status = 0  # until the head of the final answer has come
        self._headers: dict[bytes, bytes] = {}
        self._into = self._body = self._unfilled = _NOTHING
        self._chunks: bytearray | None = None  # of a body whose length is not given

    def start(self, parts: list[memoryview], size: int, into: memoryview, on_end: OnEnd) -> None:
        """Send a request of about `size` bytes. A good answer that just fits goes to `into`."""
        self.on_end, self._into = on_end, into
        if size <= _WRITE_BYTES:
            self.transport.writelines(parts)
            return
        self._unsent += (
            part[start : start + _WRITE_BYTES]
            for part in parts
            for start in range(0, len(part), _WRITE_BYTES)
        )
        self._write_more()

    def fail_after(self, timeout_s: float) -> None:
        """Unless the exchange that is under way has ended by then."""
        self._due = self._loop.time() + timeout_s
        if self._due < self._timer_due:
            self._set_timer(self._due)

    def abandon(self) -> None:
        """Give the exchange up. `on_end` is not called."""
        if self.on_end is not None:
            self._release(is_reusable=False)
            self._pool.drop_idle()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled or self._inbox

    def buffer_updated(self, nbytes: int) -> None:
        if self.on_end is None:
            self.transport.abort()
        elif self._unfilled:
            self._unfilled = self._unfilled[nbytes:]
            if not self._unfilled:
                self._parser = httptools.HttpResponseParser(self)  # the old one awaits the body
                self._finish()
        else:
            try:
                self._parser.feed_data(self._inbox[:nbytes])
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                self._fail(httpx.RemoteProtocolError(f"the reply is not HTTP: {error}"))
            if self._is_complete:
                self._finish()

    def connection_lost(self, exc: Exception | None) -> None:
        ends_by_closing = self._chunks is not None and b"transfer-encoding" not in self._headers
        if ends_by_closing and exc is None:
            self._finish()
        else:
            self._fail(httpx.ReadError(str(exc or "the connection was closed")))
        self._set_timer(math.inf)
        self._pool.connections.discard(self)
        self.closed.set()

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._loop.call_soon(self._write_more)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._status:
            raise ValueError("a second answer follows the first")
        if (status := self._parser.get_status_code()) < 200:  # the real answer is yet to come
            self._headers = {}
            return
        self._status, self._keeps_alive = status, self._parser.should_keep_alive()
        if (length := int(self._headers.get(b"content-length", -1))) < 0:
            self._chunks = bytearray()
        elif length == len(self._into) and status == 200:
            self._body = self._unfilled = self._into
        elif length <= _RESPONSE_BYTES_MAX:
            self._body = self._unfilled = buffers.flat(length, np.uint8).data
        else:
            raise ValueError("the response is too large")

    def on_body(self, body: bytes) -> None:
        if self._chunks is not None:
            self._chunks += body
        else:
            self._unfilled[: len(body)] = body
            self._unfilled = self._unfilled[len(body) :]

    def on_message_complete(self) -> None:
        self._is_complete = self._status > 0

    def _set_timer(self, due: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_at(due, self._on_timer) if due < math.inf else None
        self._timer_due = due

    def _on_timer(self) -> None:
        if self._due <= self._timer_due:
            self._fail(httpx.ReadTimeout(NO_REPLY_IN_TIME))
        self._set_timer(self._due)

    def _write_more(self) -> None:
        while self._unsent and not self._is_paused and not self.transport.is_closing():
            batch = [self._unsent.popleft()]  # one system call
            while self._unsent and sum(map(len, batch)) < _WRITE_BYTES:
                batch.append(self._unsent.popleft())
            self.transport.writelines(batch)

    def _finish(self) -> None:
        body = self._body if self._chunks is None else memoryview(self._chunks)
        on_end, answer = self.on_end, Answer(self._status, self._headers, body)
        if on_end is not None:
            # A refusal may come before the request has all been sent.
            is_sent = not self._unsent and not self.transport.get_write_buffer_size()
            self._release(is_reusable=self._keeps_alive and is_sent)
            on_end(answer)

    def _fail(self, error: httpx.TransportError) -> None:
        if (on_end := self.on_end) is not None:
            self.abandon()
            on_end(error)

    def _release(self, *, is_reusable: bool) -> None:
        self.on_end = self._chunks = None
        self._into = self._body = self._unfilled = _NOTHING
        self._status, self._headers, self._is_complete, self._due = 0, {}, False, math.inf
        if not is_reusable or self._pool.is_closed:
            self._unsent.clear()
            self.transport.abort()
        self._pool.give_back(self)


class Pool:
    """The connections to one process. A name is looked up again for each new one."""

    def __init__(self, url: httpx.URL, tls: ssl.SSLContext | None) -> None:
        self.is_closed = False
        self.connections: set[Connection] = set()
        # A place is free for a new connection if it has none, or one that has closed.
        self._places: list[Connection | None] = [None] * _CONNECTIONS_PER_SHARD_MAX
        self._waiting = deque[asyncio.Future[Connection | None]]()
        self._address = url.raw_host.decode(), url.port or (443 if tls else 80)
        self._tls = tls
        self.blocking: list[BlockingConnection] = []  # that are idle; any thread may take one
        self._reached: tuple[int, object] | None = None  # the family and address that last worked

    def take_blocking(self, timeout_s: float) -> BlockingConnection | None:
        """None with TLS, or while the usual connections have not reached the shard."""
        try:
            return self.blocking.pop()
        except IndexError:
            reached = self._reached
            return None if reached is None else BlockingConnection(*reached, timeout_s)

    def take_idle(self) -> Connection | None:
        if self._places and (last := self._places[-1]) and not last.transport.is_closing():
            return self._places.pop()
        return None

    async def take(self) -> Connection:
        connection = self._places.pop() if self._places else await self._next_place()
        if connection is not None and not connection.transport.is_closing():
            return connection
        try:
            return await self._connect()
        except BaseException:
            self.give_back(None)
            raise

    def give_back(self, place: Connection | None) -> None:
        while self._waiting:
            if not (first := self._waiting.popleft()).cancelled():
                first.set_result(place)
                return
        self._places.append(place)

    def drop_idle(self) -> None:
        """They lead to a process that may be gone, or have a new address."""
        self._reached = None
        self.blocking.clear()
        for connection in self.connections:
            if connection.on_end is None:
                connection.transport.abort()

    async def close(self) -> None:
        self.is_closed = True
        self.drop_idle()
        for connection in [each for each in self.connections if each.on_end is None]:
            await connection.closed.wait()

    async def _next_place(self) -> Connection | None:
        self._waiting.append(given := asyncio.Future[Connection | None]())
        try:
            return await given
        except asyncio.CancelledError:
            if given.done() and not given.cancelled():
                self.give_back(given.result())
            raise

    async def _connect(self) -> Connection:
        try:
            sock = await connect_to_any(*self._address)
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(self),
                sock=sock,
                ssl=self._tls,
                server_hostname=self._address[0] if self._tls else None,
            )
        except OSError as error:
            raise httpx.ConnectError(str(error) or type(error).__name__) from error
        if connection.transport.is_closing():
            raise httpx.ConnectError("the connection was closed at once")
        self.connections.add(connection)
        if self._tls is None:
            self._reached = sock.family, connection.transport.get_extra_info("peername")
        return connection


class DirectTransport(httpx.AsyncBaseTransport):
    """It keeps connections open.

    Its requests have no timeouts: callers cancel, and a cancelled exchange closes its connection.
    """

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self._tls = tls
        self._pools: dict[object, Pool] = {}

    def pool(self, url: httpx.URL) -> Pool:
        if (origin := (url.scheme, url.raw_host, url.port)) not in self._pools:
            if url.scheme == "https" and self._tls is None:
                self._tls = ssl.create_default_context()
            self._pools[origin] = Pool(url, self._tls if url.scheme == "https" else None)
        return self._pools[origin]

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        body = request.stream
        if not isinstance(body, BufferStream):
            body = BufferStream([memoryview(await request.aread())])
        head = head_of(request.method, request.url, request.headers.raw)
        ended: asyncio.Future[Answer | httpx.TransportError] = asyncio.Future()

        def on_end(outcome: Answer | httpx.TransportError) -> None:
            with suppress(asyncio.InvalidStateError):  # it has just been cancelled
                ended.set_result(outcome)

        connection = await self.pool(request.url).take()
        try:
            connection.start([memoryview(head), *body.parts], body.size_bytes, _NOTHING, on_end)
            outcome = await ended
        finally:
            if connection.on_end is on_end:
                connection.abandon()
        if isinstance(outcome, httpx.TransportError):
            raise outcome
        headers = list(outcome.headers.items())
        return httpx.Response(outcome.status, headers=headers, stream=BufferStream([outcome.body]))

    async def aclose(self) -> None:
        for pool in list(self._pools.values()):
            await pool.close()


def head_of(method: str, url: httpx.URL, headers: list[tuple[bytes, bytes]]) -> bytes:
    lines = [b"%s %s HTTP/1.1" % (method.encode(), url.raw_path)]
    return b"\r\n".join([*lines, *(b"%s: %s" % header for header in headers), b"", b""])
