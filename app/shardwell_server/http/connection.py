"""The shard's HTTP/1.1 connection, which uvicorn runs in place of its own because it is faster.

A request for a route in `ROUTES` goes straight to its endpoint, and its body is read from the
socket directly into the request's arrays. A pull or push gets a task only if it has to wait. Any
other request goes to the FastAPI app. A connection serves one request at a time, in order.

A request must arrive within the timeout, and so must a stalled response make progress. A client
may half-close once it has sent its requests.
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import cast

from starlette.types import ASGIApp, Message
from uvicorn.server import ServerState

from shardwell.protocol.errors import (
    InvalidInputError,
    ShardwellError,
    UnavailableError,
    from_problem,
)
from shardwell.protocol.limits import HEAD_BYTES_MAX
from shardwell.runtime.threads import resume
from shardwell_server.http import problems
from shardwell_server.http.call import Headers, truncated_body
from shardwell_server.http.connection_budget import ClientConnection, ConnectionBudget, timed_out
from shardwell_server.http.middleware import RequestMiddleware
from shardwell_server.http.request_heads import RequestHeadParser, invalid_http, is_http_prefix
from shardwell_server.http.socket_call import SocketCall, content_headers

_BUFFER_BYTES = 16 << 10
_TLS_WRITE_BYTES = 128 << 10
_IDLE_S = 300
_NO_BUFFER = memoryview(b"")
_STATUS_LINES = {int(code): f"HTTP/1.1 {code:d} {code.phrase}".encode() for code in HTTPStatus}


@dataclass(frozen=True)
class ServerContext:
    """The objects and settings that all of a shard's connections share."""

    app: ASGIApp
    middleware: RequestMiddleware
    head_parser: RequestHeadParser
    budget: ConnectionBudget


class ServerConnection(ClientConnection, asyncio.BufferedProtocol):
    def __init__(self, context: ServerContext, server_state: ServerState) -> None:
        super().__init__(context.budget)
        self._context = context
        self._server = server_state
        self._loop = asyncio.get_running_loop()
        self._buffer = bytearray(_BUFFER_BYTES)
        self._view = memoryview(self._buffer)
        self._start = self._end = 0  # the range of the buffer that is received but unread
        self._unfilled = _NO_BUFFER  # the rest of a body, which the socket fills directly
        self._wakeup: asyncio.Future[None] | None = None
        self._request_timer: asyncio.TimerHandle | None = None  # for the request that is arriving
        self._stall_timer: asyncio.TimerHandle | None = None  # runs while writing is paused
        self._failure: ShardwellError | None = None  # the reason why no more data will arrive
        self._is_serving = self._is_closing = self._is_full = self._was_used = False
        self._task: asyncio.Task[None] | None = None  # serves a request that had to wait
        self._keeps_alive = True
        self._transferred_bytes = 0  # with the write buffer, but not the answers that left at once

    # What the budgets need.

    @property
    def is_awaited(self) -> bool:
        return not self._is_serving or (self._wakeup is not None and not self._wakeup.done())

    @property
    def transferred_bytes(self) -> int:
        return self._transferred_bytes - self._transport.get_write_buffer_size()

    def abort(self) -> None:
        self._fail(UnavailableError("the caller was too slow", "request_timeout"))
        self._transport.abort()

    def close_after_response(self) -> None:
        self._keeps_alive = False
        self._is_closing |= self._is_serving

    # Callbacks of the event loop and of uvicorn.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._client: str | None = (transport.get_extra_info("peername") or [None])[0]
        self._is_tls = transport.get_extra_info("sslcontext") is not None
        self._server.connections.add(self)  # type: ignore[arg-type]
        self._idle_timer = self._loop.call_later(_IDLE_S, self._close_if_idle)
        self._start_request_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self.budget.remove(self)
        for timer in filter(None, (self._idle_timer, self._request_timer, self._stall_timer)):
            timer.cancel()
        self._request_timer = self._stall_timer = None
        self._fail(truncated_body())

    def eof_received(self) -> bool:
        """Stay open to answer the complete requests of a client that has half-closed."""
        self._failure = self._failure or truncated_body()
        if self._stall_timer is None:
            self._wake()
        return self._task is not None and not self._is_tls

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled or (self._view[self._end :] if self._end else self._view)

    def buffer_updated(self, nbytes: int) -> None:
        self._transferred_bytes += nbytes
        if self._unfilled:
            self._unfilled = self._unfilled[nbytes:]
            if not self._unfilled:
                self._unfilled = _NO_BUFFER  # even an empty view would keep the body in memory
                self.active_at = time.monotonic()
                self._wake()
            return
        self._end += nbytes
        if self._is_serving:
            self._wake()
        else:
            self._serve_buffered()
        if self._end == len(self._buffer):
            self._compact_buffer()

    def pause_writing(self) -> None:
        self._stall_timer = self._loop.call_later(self.budget.request_timeout_s, self.abort)

    def resume_writing(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()
        self._stall_timer = None
        self._wake()

    def shutdown(self) -> None:
        self._is_closing = True
        if not self._is_serving:
            self._transport.close()

    # The `HttpStream` protocol.

    @property
    def buffered_bytes(self) -> int:
        return self._end - self._start

    def take_buffered(self, size: int) -> memoryview | None:
        if (end := (start := self._start) + size) > self._end:
            return None
        self._start = end
        return memoryview(self._buffer[start:end])

    async def fill(self, target: memoryview) -> None:
        count = min(len(target), self._end - self._start)
        target[:count] = self._view[self._start : self._start + count]
        self._start += count
        if count < len(target):
            self._unfilled = target[count:]
            try:
                while self._unfilled:
                    await self._wait_for_data()
            finally:
                self._unfilled = _NO_BUFFER

    async def read_line(self) -> bytes:
        while (end := self._buffer.find(b"\r\n", self._start, self._end)) < 0:
            if self._end - self._start >= _BUFFER_BYTES:
                raise invalid_http()
            await self._wait_for_data()
        line, self._start = bytes(self._view[self._start : end]), end + 2
        return line

    def cancel_request_timer(self) -> None:
        if self._request_timer is not None:
            self._request_timer.cancel()
            self._request_timer = None

    def write(self, parts: Sequence[bytes | memoryview]) -> None:
        if not self._transport.is_closing():
            self._transport.writelines(parts)

    async def respond(self, status: int, headers: Headers, parts: Sequence[memoryview]) -> None:
        unsent: list[bytes | memoryview] = [self._response_head(status, headers), *parts]
        # Use a single write, because every write wakes the client. TLS, though, would encrypt all
        # of it into a buffer that its flow control does not see.
        for batch in _in_batches(unsent) if self._is_tls else (unsent,):
            self.write(batch)
            if self._is_tls or self._stall_timer is not None:
                self._transferred_bytes += sum(map(len, batch))
                self.active_at = time.monotonic()
            while self._stall_timer is not None:
                await self._wait_for_wakeup()

    # Private methods.

    def _serve_buffered(self) -> None:
        """Serve the buffered requests in order, until one has to wait or is incomplete."""
        while not self._is_serving and self._start < self._end and not self._is_closing:
            try:
                if (call := self._next_call()) is None:
                    return
            except ShardwellError as error:
                self._refuse(error)
                return
            self._is_serving = self._was_used = True
            serving = self._serve(call)
            if call.head.endpoint is None or not call.head.endpoint.starts_eagerly:
                self._track_task(self._loop.create_task(serving))
                return
            try:
                awaited = serving.send(None)
            except StopIteration:  # it never had to wait, and so needed no task
                continue
            self._track_task(self._loop.create_task(resume(serving, awaited)))

    def _next_call(self) -> SocketCall | None:
        """Parse the next request's head, or return None if it has not fully arrived."""
        end = self._buffer.find(b"\r\n\r\n", self._start, self._end)
        if (self._end if end < 0 else end) - self._start > HEAD_BYTES_MAX:
            detail = f"the headers are over the limit of {HEAD_BYTES_MAX} bytes"
            raise InvalidInputError(detail, "too_large")
        if end < 0:
            if not is_http_prefix(bytes(self._view[self._start : self._end][:256])):
                raise invalid_http()
            if self._end - self._start == len(self._buffer):
                self._grow_buffer()
            self._start_request_timer()
            return None
        head, size = self._context.head_parser.read(bytes(self._view[self._start : end]))
        self._start = end + 4
        self._is_closing |= not (head.keeps_alive and self._keeps_alive)
        call = SocketCall(self, head, size, self._client)
        call.connection = self
        return call

    async def _serve(self, call: SocketCall) -> None:
        try:
            if call.head.endpoint is not None:
                await self._context.middleware.guard(call, call.head.endpoint.serve)
            else:
                await self._serve_with_app(call)
            if not call.is_read:
                await call.discard_body()
            self.was_answered, self.active_at = True, time.monotonic()
        except BaseException as error:
            self._is_closing = True
            if not isinstance(error, ShardwellError):
                raise
        finally:
            self._is_serving = False
            if self._is_closing:
                self._transport.close()
            elif self._start == self._end:
                self._start = self._end = 0
                if self._is_full:
                    self._compact_buffer()

    def _track_task(self, task: asyncio.Task[None]) -> None:
        self._task = task
        self._server.tasks.add(task)
        task.add_done_callback(self._on_served)

    def _on_served(self, task: asyncio.Task[None]) -> None:
        self._server.tasks.discard(task)
        if self._task is task:
            self._task = None
        if self._start < self._end and not self._transport.is_closing():
            self._serve_buffered()
            self._compact_buffer()
        if self._failure is not None and not self._is_serving:  # the client has half-closed
            self._transport.close()

    async def _serve_with_app(self, call: SocketCall) -> None:
        """Serve a call through the ASGI app. None of the routes that only it has takes a body."""
        head, messages = call.head, list[Message]()

        async def receive() -> Message:
            return {"type": "http.request", "body": b""}

        async def send(message: Message) -> None:
            messages.append(message)

        scope = {
            "type": "http",
            "http_version": "1.1",
            "method": head.method,
            "scheme": "https" if self._is_tls else "http",
            "path": head.path,
            "query_string": head.query,
            "headers": list(head.headers.items()),
            "client": (self._client, 0),
        }
        await self._context.app(scope, receive, send)
        start, *rest = messages
        parts = [memoryview(part.get("body", b"")) for part in rest if head.method != "HEAD"]
        await self.respond(start["status"], start["headers"], parts)

    def _response_head(self, status: int, headers: Headers) -> bytes:
        ending = b"connection: close\r\n\r\n" if self._is_closing else b"\r\n"
        return b"\r\n".join([_STATUS_LINES[status], *map(b": ".join, headers), ending])

    def _grow_buffer(self) -> None:
        """Double the buffer, for a long head. The parsed head takes as much again."""
        self.budget.grow(self, 2 * len(self._buffer))
        self._buffer = self._buffer + bytes(len(self._buffer))
        self._view = memoryview(self._buffer)

    def _compact_buffer(self) -> None:
        """Move the unread bytes to the buffer's start, and pause reading while it is full."""
        unread = bytes(self._view[self._start : self._end])
        self._view[: len(unread)], self._start, self._end = unread, 0, len(unread)
        was_full, self._is_full = self._is_full, len(unread) == len(self._buffer)
        if was_full != self._is_full and not self._transport.is_closing():
            if self._is_full:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    async def _wait_for_data(self) -> None:
        if self._failure is not None:
            raise from_problem(
                self._failure.to_problem()
            )  # a copy, since a traceback holds the body
        self._start_request_timer()
        self._compact_buffer()
        await self._wait_for_wakeup()

    async def _wait_for_wakeup(self) -> None:
        self._wakeup = self._loop.create_future()
        await self._wakeup

    def _wake(self) -> None:
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)

    def _start_request_timer(self) -> None:
        if self._request_timer is None:
            timeout_s = self.budget.request_timeout_s
            self._request_timer = self._loop.call_later(timeout_s, self._time_out, timeout_s)

    def _time_out(self, timeout_s: float) -> None:
        error = timed_out(timeout_s)
        if self._is_serving:
            self._fail(error)
        else:
            self._refuse(error)

    def _fail(self, error: ShardwellError) -> None:
        self._failure, self._is_closing = self._failure or error, True
        self._wake()

    def _refuse(self, error: ShardwellError) -> None:
        """Respond with an error and close, for input that could not be parsed as a request."""
        self._is_closing, problem = True, error.to_problem()
        body = problem.model_dump_json(exclude_none=True).encode()
        headers = content_headers(problems.MEDIA_TYPE.encode(), len(body))
        self.write([self._response_head(problem.status, headers), body])
        self._context.middleware.metrics.refused(error.code)
        self._transport.close()

    def _close_if_idle(self) -> None:
        if self._was_used or self._is_serving:
            self._was_used, self._idle_timer = (
                False,
                self._loop.call_later(_IDLE_S, self._close_if_idle),
            )
        else:
            self._transport.close()


def _in_batches(parts: Sequence[bytes | memoryview]) -> Iterator[list[bytes | memoryview]]:
    """Cut parts into writes of about `_TLS_WRITE_BYTES`."""
    batch: list[bytes | memoryview] = []
    for part in parts:
        for start in range(0, len(part), _TLS_WRITE_BYTES):
            batch.append(part[start : start + _TLS_WRITE_BYTES])
            if sum(map(len, batch)) >= _TLS_WRITE_BYTES:
                yield batch
                batch = []
    if batch:
        yield batch
