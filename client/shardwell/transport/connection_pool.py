"""A small HTTP/1.1 client with connection pooling, made for sending and receiving large arrays.

It writes a request's arrays without concatenating them, and reads a response body directly into
the caller's buffer. It reports failures as httpx's errors, so that any httpx transport can take
its place.
"""

import asyncio
import math
import os
import ssl
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

import httptools
import httpx
import numpy as np

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.limits import FRAME_BYTES_MAX
from shardwell.runtime import buffers
from shardwell.transport.addresses import connect_to_any
from shardwell.transport.blocking import BlockingConnection
from shardwell.transport.submission import Cancel, OnDone, await_submission, submit_task

NO_BUFFER = memoryview(b"")

_READ_BYTES = 16 << 10
_WRITE_BYTES = 4 << 20  # bounds the copy that asyncio makes of what the socket cannot take at once
_UNLOCKED_BYTES_MIN = 64 << 10
_RESPONSE_BYTES_MAX = 2 * FRAME_BYTES_MAX

# Requests that may wait on the shard have pools of their own, so that they hold up no others.
Traffic = Literal["default", "peer pulls", "long polls"]
_CONNECTIONS_MAX: dict[Traffic, int] = {"default": 32, "peer pulls": 32, "long polls": 1024}


class BufferStream(httpx.AsyncByteStream):
    """An httpx body that is a list of buffers."""

    def __init__(self, parts: list[memoryview]) -> None:
        self.parts = parts
        self.size_bytes = sum(map(len, parts))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for part in self.parts:
            yield cast(bytes, part)


@dataclass(slots=True)
class HttpResponse:
    status: int
    headers: dict[bytes, bytes]  # with lower-case names
    body: memoryview


class HttpConnection(asyncio.BufferedProtocol):
    """A keep-alive connection that carries one exchange (a request and its response) at a time.

    It calls `release` whenever an exchange ends, with whether it ended in a response. The methods
    named `on_...` are callbacks of the httptools parser.
    """

    transport: asyncio.Transport

    def __init__(
        self,
        release: Callable[["HttpConnection", bool], None],
        on_close: Callable[["HttpConnection"], None],
    ) -> None:
        self.closed = asyncio.Event()
        self._release = release
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._on_done: OnDone[HttpResponse] | None = None  # None while idle
        self._exchange_number = 0
        # A timer is left running between exchanges, and checks the current deadline when it fires.
        # That is cheaper than creating and cancelling one for every request.
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = self._timer_deadline = math.inf
        self._read_buffer = memoryview(bytearray(_READ_BYTES))
        self._parser = httptools.HttpResponseParser(self)
        self._unsent: deque[memoryview] = deque()
        self._is_paused = self._keeps_alive = self._is_complete = False
        self._status = 0  # 0 until the headers of the final (not 1xx) response have arrived
        self._headers: dict[bytes, bytes] = {}
        self._into = self._body = self._unfilled = NO_BUFFER
        self._unsized_body: bytearray | None = None  # for a response without Content-Length

    @property
    def is_idle(self) -> bool:
        return self._on_done is None

    def submit(
        self,
        parts: list[memoryview],
        size_bytes: int,
        into: memoryview,
        timeout_s: float,
        on_done: OnDone[HttpResponse],
    ) -> Cancel:
        """Start an exchange on this idle connection. See `ConnectionPool.submit`."""
        self._on_done, self._into = on_done, into
        self._exchange_number += 1
        if size_bytes >= _UNLOCKED_BYTES_MIN:
            parts = self._send_without_gil(parts)
        if size_bytes <= _WRITE_BYTES:
            self.transport.writelines(parts)
        else:
            self._unsent += (
                part[start : start + _WRITE_BYTES]
                for part in parts
                for start in range(0, len(part), _WRITE_BYTES)
            )
            self._write_more()
        self._deadline = self._loop.time() + timeout_s
        if self._deadline < self._timer_deadline:
            self._set_timer(self._deadline)
        return partial(self._cancel, self._exchange_number)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        # Once the body's size is known, the socket is read straight into the body's buffer.
        return self._unfilled or self._read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._on_done is None:  # the server sent data that no request asked for
            self.transport.abort()
        elif self._unfilled:
            self._unfilled = self._unfilled[nbytes:]
            if not self._unfilled:
                # The body bypassed the parser, which still expects it and so cannot be reused.
                self._parser = httptools.HttpResponseParser(self)
                self._finish()
        else:
            try:
                self._parser.feed_data(self._read_buffer[:nbytes])
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                self._fail(httpx.RemoteProtocolError(f"the reply is not HTTP: {error}"))
            if self._is_complete:
                self._finish()

    def connection_lost(self, exc: Exception | None) -> None:
        close_ends_body = (
            self._unsized_body is not None and b"transfer-encoding" not in self._headers
        )
        if close_ends_body and exc is None:
            self._finish()
        else:
            self._fail(httpx.ReadError(str(exc or "the connection was closed")))
        self._set_timer(math.inf)
        self._on_close(self)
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
            raise ValueError("the server sent two responses to one request")
        if (status := self._parser.get_status_code()) < 200:  # informational: another follows
            self._headers = {}
            return
        self._status, self._keeps_alive = status, self._parser.should_keep_alive()
        if (length := int(self._headers.get(b"content-length", -1))) < 0:
            self._unsized_body = bytearray()
        elif length == len(self._into) and status == 200:
            self._body = self._unfilled = self._into
        elif length <= _RESPONSE_BYTES_MAX:
            self._body = self._unfilled = buffers.flat(length, np.uint8).data
        else:
            raise ValueError("the response is too large")

    def on_body(self, body: bytes) -> None:
        if self._unsized_body is not None:
            self._unsized_body += body
        else:
            self._unfilled[: len(body)] = body
            self._unfilled = self._unfilled[len(body) :]

    def on_message_complete(self) -> None:
        self._is_complete = self._status > 0

    def _set_timer(self, deadline: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_at(deadline, self._on_timer) if deadline < math.inf else None
        self._timer_deadline = deadline

    def _on_timer(self) -> None:
        if self._deadline <= self._timer_deadline:
            self._fail(TimeoutError())
        self._set_timer(self._deadline)

    def _send_without_gil(self, parts: list[memoryview]) -> list[memoryview]:
        """Send what the socket takes at once, and return the rest.

        uvloop would hold the GIL during this copy, and so stall the thread that trains.
        """
        transport, sent = self.transport, 0
        if not (transport.is_closing() or transport.get_extra_info("sslcontext")):
            with suppress(OSError):  # the transport meets the error too, and reports it
                sent = os.writev(transport.get_extra_info("socket").fileno(), parts)
        return buffers.byte_range(parts, sent, sys.maxsize)

    def _write_more(self) -> None:
        while self._unsent and not self._is_paused and not self.transport.is_closing():
            batch = [self._unsent.popleft()]  # small parts share one system call
            while self._unsent and sum(map(len, batch)) < _WRITE_BYTES:
                batch.append(self._unsent.popleft())
            self.transport.writelines(batch)

    def _finish(self) -> None:
        if (on_done := self._on_done) is None:
            return
        body = self._body if self._unsized_body is None else memoryview(self._unsized_body)
        response = HttpResponse(self._status, self._headers, body)
        # An error response can arrive while part of the request is still unsent.
        is_sent = not self._unsent and not self.transport.get_write_buffer_size()
        self._reset(keep_open=self._keeps_alive and is_sent)
        self._release(self, True)
        on_done(response)

    def _fail(self, error: Exception) -> None:
        if (on_done := self._on_done) is not None:
            self._cancel(self._exchange_number)
            on_done(error)

    def _cancel(self, exchange_number: int) -> None:
        """Close the connection without calling `on_done`, unless that exchange is already over."""
        if self._on_done is not None and exchange_number == self._exchange_number:
            self._reset(keep_open=False)
            self._release(self, False)

    def _reset(self, *, keep_open: bool) -> None:
        self._on_done = self._unsized_body = None
        self._into = self._body = self._unfilled = NO_BUFFER
        self._status, self._headers, self._is_complete, self._deadline = 0, {}, False, math.inf
        if not keep_open:
            self._unsent.clear()
            self.transport.abort()


class ConnectionPool:
    """The connections to one host and port. The host is resolved again for every new connection."""

    def __init__(self, url: httpx.URL, tls: ssl.SSLContext | None, size: int) -> None:
        self._address = url.raw_host.decode(), url.port or (443 if tls else 80)
        self._tls = tls
        self._is_closed = False
        self._connections: set[HttpConnection] = set()
        # An exchange needs a slot, which limits the number of connections. A free slot holds an
        # idle connection, a closed one, or None. In the last two cases its taker connects.
        self._free_slots: list[HttpConnection | None] = [None] * size
        self._slot_waiters = deque[asyncio.Future[HttpConnection | None]]()
        # Any thread may use these two, so they change only by atomic operations.
        self._idle_blocking: list[BlockingConnection] = []
        self._last_reached: tuple[int, object] | None = None  # a socket family and address

    def submit(
        self,
        parts: list[memoryview],
        size_bytes: int,
        into: memoryview,
        timeout_s: float,
        on_done: OnDone[HttpResponse],
    ) -> Cancel:
        """Send an encoded request, whose body has `size_bytes`.

        A 200 response whose body is exactly as long as `into` is read into that buffer. The outcome
        is the response, an `httpx.TransportError` or a `TimeoutError`.
        """
        slots = self._free_slots
        if slots and (connection := slots[-1]) and not connection.transport.is_closing():
            slots.pop()
            return connection.submit(parts, size_bytes, into, timeout_s, on_done)
        exchange = partial(self._acquire_and_send, parts, size_bytes, into)
        return submit_task(exchange, on_done, timeout_s)

    def acquire_blocking(self, timeout_s: float) -> BlockingConnection | None:
        """Return a blocking connection to the address that the event loop last connected to.

        Return None if there is no such address, or the pool uses TLS.
        """
        try:
            return self._idle_blocking.pop()
        except IndexError:
            address = self._last_reached
            return None if address is None else BlockingConnection(*address, timeout_s)

    def release_blocking(self, connection: BlockingConnection) -> None:
        self._idle_blocking.append(connection)

    async def close(self) -> None:
        """Close the idle connections now. A busy one closes when its exchange ends."""
        self._is_closed = True
        self._close_idle()
        for connection in list(self._connections):
            if connection.transport.is_closing():
                await connection.closed.wait()

    async def _acquire_and_send(
        self, parts: list[memoryview], size_bytes: int, into: memoryview
    ) -> HttpResponse:
        connection = self._free_slots.pop() if self._free_slots else await self._wait_for_slot()
        if connection is None or connection.transport.is_closing():
            try:
                connection = await self._connect()
            except BaseException:
                self._free_slot(None)
                raise
        return await await_submission(partial(connection.submit, parts, size_bytes, into, math.inf))

    def _release(self, connection: HttpConnection, got_response: bool) -> None:
        # After a failure the server may have died or moved, which makes the idle ones useless too.
        if self._is_closed or not got_response:
            self._close_idle()
        self._free_slot(connection)

    def _free_slot(self, slot: HttpConnection | None) -> None:
        while self._slot_waiters:
            if not (waiter := self._slot_waiters.popleft()).cancelled():
                waiter.set_result(slot)
                return
        self._free_slots.append(slot)

    def _close_idle(self) -> None:
        self._last_reached = None
        self._idle_blocking.clear()
        for connection in self._connections:
            if connection.is_idle:
                connection.transport.abort()

    async def _wait_for_slot(self) -> HttpConnection | None:
        self._slot_waiters.append(waiter := asyncio.Future[HttpConnection | None]())
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter.done() and not waiter.cancelled():  # it had just been given a slot
                self._free_slot(waiter.result())
            raise

    async def _connect(self) -> HttpConnection:
        if self._is_closed:
            raise InvalidInputError("the client is closed")
        try:
            sock = await connect_to_any(*self._address)
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: HttpConnection(self._release, self._connections.discard),
                sock=sock,
                ssl=self._tls,
                server_hostname=self._address[0] if self._tls else None,
            )
        except OSError as error:
            raise httpx.ConnectError(str(error) or type(error).__name__) from error
        if connection.transport.is_closing():
            raise httpx.ConnectError("the server closed the connection as soon as it was opened")
        self._connections.add(connection)
        if self._tls is None:
            self._last_reached = sock.family, connection.transport.get_extra_info("peername")
        return connection


class DirectTransport(httpx.AsyncBaseTransport):
    """The built-in transport: `ConnectionPool`s for every origin.

    `HttpLink` uses the pools directly, because building httpx's request and response objects is
    slow. When used as an httpx transport, this class ignores httpx's timeouts.
    """

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self._tls = tls
        self._pools: dict[object, ConnectionPool] = {}

    def pool(self, url: httpx.URL, traffic: Traffic = "default") -> ConnectionPool:
        """Return the origin's pool for this kind of traffic."""
        if (origin := (url.scheme, url.raw_host, url.port, traffic)) not in self._pools:
            if url.scheme == "https" and self._tls is None:
                self._tls = ssl.create_default_context()
            tls = self._tls if url.scheme == "https" else None
            self._pools[origin] = ConnectionPool(url, tls, _CONNECTIONS_MAX[traffic])
        return self._pools[origin]

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        body = await request.aread()
        head = encode_head(request.method, request.url, request.headers.raw) + b"\r\n"
        parts, pool = [memoryview(head), memoryview(body)], self.pool(request.url)
        response: HttpResponse = await await_submission(
            partial(pool.submit, parts, len(body), NO_BUFFER, math.inf)
        )
        headers, stream = list(response.headers.items()), BufferStream([response.body])
        return httpx.Response(response.status, headers=headers, stream=stream)

    async def aclose(self) -> None:
        for pool in list(self._pools.values()):
            await pool.close()


def encode_head(method: str, url: httpx.URL, headers: list[tuple[bytes, bytes]]) -> bytes:
    """Encode the request line and headers, without the blank line that ends them."""
    return b"%s %s HTTP/1.1\r\n%s" % (method.encode(), url.raw_path, encode_headers(headers))


def encode_headers(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%s: %s\r\n" % header for header in headers])
