"""The shard's HTTP/1.1 connection, which uvicorn runs in place of its own.

It takes a route of the table straight to its endpoint, with no task unless that has to wait, and
its body goes straight between the socket and its arrays. Anything else goes to the FastAPI app.
A request must arrive, and a stalled answer move on, within the time limit.
"""

import asyncio
from collections.abc import Sequence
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
from shardwell_server.api import problems
from shardwell_server.api.call import Headers, cut_off
from shardwell_server.api.gate import Gate
from shardwell_server.api.heads import Heads, could_begin_a_head, not_http
from shardwell_server.api.socket_call import SocketCall, describing

_INBOX_BYTES = 16 << 10
_IDLE_S = 300
_NOTHING = memoryview(b"")
_STATUS_LINES = {int(each): f"HTTP/1.1 {each:d} {each.phrase}".encode() for each in HTTPStatus}


@dataclass(frozen=True)
class Site:
    """What all of a shard's connections share."""

    app: ASGIApp
    gate: Gate
    heads: Heads
    timeout_s: float


class Connection(asyncio.BufferedProtocol):
    def __init__(self, site: Site, server_state: ServerState, **_: object) -> None:
        self._site = site
        self._server = server_state
        self._loop = asyncio.get_running_loop()
        self._inbox = bytearray(_INBOX_BYTES)
        self._view = memoryview(self._inbox)
        self._start = self._end = 0  # of what has been received and not used
        self._unfilled = _NOTHING  # the rest of a body, which the socket fills
        self._woken: asyncio.Future[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None  # for the request that is arriving
        self._stalled: asyncio.TimerHandle | None = None  # while the client takes no more
        self._failure: ShardwellError | None = None  # why no more will arrive
        self._is_serving = self._is_closing = self._is_full = self._was_used = False

    # What the event loop and uvicorn call.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._client: str | None = (transport.get_extra_info("peername") or [None])[0]
        self._server.connections.add(self)  # type: ignore[arg-type]
        self._idle = self._loop.call_later(_IDLE_S, self._close_if_idle)
        self._expect_more()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        for timer in filter(None, (self._idle, self._deadline, self._stalled)):
            timer.cancel()
        self._deadline = self._stalled = None
        self._fail(cut_off())

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled or (self._view[self._end :] if self._end else self._view)

    def buffer_updated(self, nbytes: int) -> None:
        if self._unfilled:
            self._unfilled = self._unfilled[nbytes:]
            if not self._unfilled:
                self._unfilled = _NOTHING  # even an empty view would keep the body
                self._wake()
            return
        self._end += nbytes
        if self._is_serving:
            self._wake()
        else:
            self._serve_what_has_come()
        if self._end == len(self._inbox):
            self._make_room()

    def pause_writing(self) -> None:
        self._stalled = self._loop.call_later(self._site.timeout_s, self._transport.abort)

    def resume_writing(self) -> None:
        if self._stalled is not None:
            self._stalled.cancel()
        self._stalled = None
        self._wake()

    def shutdown(self) -> None:
        self._is_closing = True
        if not self._is_serving:
            self._transport.close()

    # What a call uses.

    def take(self, size: int) -> memoryview | None:
        """A copy of the next bytes, if they have all come."""
        if (end := (start := self._start) + size) > self._end:
            return None
        self._start = end
        return memoryview(self._inbox[start:end])

    async def fill(self, target: memoryview) -> None:
        count = min(len(target), self._end - self._start)
        target[:count] = self._view[self._start : self._start + count]
        self._start += count
        if count < len(target):
            self._unfilled = target[count:]
            try:
                while self._unfilled:
                    await self._until_more()
            finally:
                self._unfilled = _NOTHING

    async def line(self) -> bytes:
        while (end := self._inbox.find(b"\r\n", self._start, self._end)) < 0:
            if self._end - self._start >= _INBOX_BYTES:
                raise not_http()
            await self._until_more()
        line, self._start = bytes(self._view[self._start : end]), end + 2
        return line

    def has_arrived(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def close_after_this(self) -> None:
        self._is_closing = True

    def write(self, parts: Sequence[bytes | memoryview]) -> None:
        if not self._transport.is_closing():
            self._transport.writelines(parts)

    async def respond(self, status: int, headers: Headers, parts: Sequence[memoryview]) -> None:
        """In one write, since each wakes the client."""
        self.write([self._head_for(status, headers), *parts])
        while self._stalled is not None:
            await self._until_woken()

    # The rest.

    def _serve_what_has_come(self) -> None:
        while not self._is_serving and self._start < self._end and not self._is_closing:
            try:
                if (call := self._next_call()) is None:
                    return
            except InvalidInputError as error:
                self._refuse(error)
                return
            self._is_serving = self._was_used = True
            serving = self._serve(call)
            if call.head.endpoint is None or not call.head.endpoint.starts_at_once:
                self._keep(self._loop.create_task(serving))
                return
            try:
                awaited = serving.send(None)
            except StopIteration:  # it never had to wait, and so needed no task
                continue
            self._keep(self._loop.create_task(resume(serving, awaited)))

    def _next_call(self) -> SocketCall | None:
        end = self._inbox.find(b"\r\n\r\n", self._start, self._end)
        if (self._end if end < 0 else end) - self._start > HEAD_BYTES_MAX:
            detail = f"the headers are over the limit of {HEAD_BYTES_MAX} bytes"
            raise InvalidInputError(detail, "too_large")
        if end < 0:
            if not could_begin_a_head(bytes(self._view[self._start : self._end][:256])):
                raise not_http()
            self._expect_more()
            return None
        head, size = self._site.heads.read(bytes(self._view[self._start : end]))
        self._start = end + 4
        self._is_closing |= not head.keeps_alive
        return SocketCall(self, head, size, self._client)

    async def _serve(self, call: SocketCall) -> None:
        try:
            if call.head.endpoint is not None:
                await self._site.gate.guard(call, call.head.endpoint.serve)
            else:
                await self._ask_app(call)
            if not call.is_read:
                await call.pass_over_body()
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
                    self._make_room()

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._server.tasks.add(task)
        task.add_done_callback(self._on_served)

    def _on_served(self, task: asyncio.Task[None]) -> None:
        self._server.tasks.discard(task)
        if self._start < self._end and not self._transport.is_closing():
            self._serve_what_has_come()
            self._make_room()

    async def _ask_app(self, call: SocketCall) -> None:
        """None of the app's own routes takes a body."""
        head, messages = call.head, list[Message]()

        async def receive() -> Message:
            return {"type": "http.request", "body": b""}

        async def send(message: Message) -> None:
            messages.append(message)

        scope = {
            "type": "http",
            "http_version": "1.1",
            "method": head.method,
            "scheme": "https" if self._transport.get_extra_info("sslcontext") else "http",
            "path": head.path,
            "query_string": head.query,
            "headers": list(head.headers.items()),
            "client": (self._client, 0),
        }
        await self._site.app(scope, receive, send)
        start, *rest = messages
        parts = [memoryview(each.get("body", b"")) for each in rest if head.method != "HEAD"]
        await self.respond(start["status"], start["headers"], parts)

    def _head_for(self, status: int, headers: Headers) -> bytes:
        last = b"connection: close\r\n\r\n" if self._is_closing else b"\r\n"
        return b"\r\n".join([_STATUS_LINES[status], *map(b": ".join, headers), last])

    def _make_room(self) -> None:
        """Reading pauses while the inbox is full of what cannot be used yet."""
        unused = bytes(self._view[self._start : self._end])
        if len(unused) == len(self._inbox) <= HEAD_BYTES_MAX and not self._is_serving:
            self._inbox = bytearray(2 * len(self._inbox))  # for a long head
            self._view = memoryview(self._inbox)
        self._view[: len(unused)], self._start, self._end = unused, 0, len(unused)
        was_full, self._is_full = self._is_full, len(unused) == len(self._inbox)
        if was_full != self._is_full and not self._transport.is_closing():
            if self._is_full:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    async def _until_more(self) -> None:
        if self._failure is not None:
            raise from_problem(self._failure.to_problem())  # a copy, which holds no body
        self._expect_more()
        self._make_room()
        await self._until_woken()

    async def _until_woken(self) -> None:
        self._woken = self._loop.create_future()
        await self._woken

    def _wake(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def _expect_more(self) -> None:
        if self._deadline is None:
            self._deadline = self._loop.call_later(self._site.timeout_s, self._time_out)

    def _time_out(self) -> None:
        detail = f"the request did not arrive within {self._site.timeout_s:g} s"
        error = UnavailableError(detail, "request_timeout")
        if self._is_serving:
            self._fail(error)
        else:
            self._refuse(error)

    def _fail(self, error: ShardwellError) -> None:
        self._failure, self._is_closing = self._failure or error, True
        self._wake()

    def _refuse(self, error: ShardwellError) -> None:
        """For what never became a request."""
        self._is_closing, problem = True, error.to_problem()
        body = problem.model_dump_json(exclude_none=True).encode()
        headers = describing(problems.MEDIA_TYPE.encode(), len(body))
        self.write([self._head_for(problem.status, headers), body])
        self._site.gate.metrics.refused(error.code)
        self._transport.close()

    def _close_if_idle(self) -> None:
        if self._was_used or self._is_serving:
            self._was_used, self._idle = False, self._loop.call_later(_IDLE_S, self._close_if_idle)
        else:
            self._transport.close()
