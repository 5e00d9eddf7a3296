"""An HTTP connection with limits on how long and how large a client may make it wait."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import ClassVar

from shardwell.protocol.errors import InvalidInputError, ShardwellError, UnavailableError
from shardwell.protocol.limits import HEAD_BYTES_MAX
from shardwell_server.api import problems
from shardwell_server.api.direct import DirectConnection


class LimitedConnection(DirectConnection):
    """A request must arrive, and a stalled answer move on, within `timeout_s`."""

    timeout_s: ClassVar[float]
    on_refusal: ClassVar[Callable[[str], None]]

    _receiving: asyncio.TimerHandle | None = None
    _sending: asyncio.TimerHandle | None = None
    _head_bytes: int | None = 0  # None while a body is being read

    _is_between_requests = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_receiving()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._receiving, self._sending)):
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._is_between_requests = False
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if not self._is_between_requests:  # most come whole, and need no timer
            self._start_receiving()
        if (self._head_bytes or 0) > HEAD_BYTES_MAX:
            detail = f"the headers are over the limit of {HEAD_BYTES_MAX} bytes"
            self._refuse(InvalidInputError(detail, "too_large"))

    def on_message_begin(self) -> None:
        self._is_between_requests = False  # it may have come with the end of the one before
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._head_bytes = None

    def on_message_complete(self) -> None:
        if self._receiving is not None:
            self._receiving.cancel()
        self._receiving, self._head_bytes, self._is_between_requests = None, 0, True
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._sending = self.loop.call_later(self.timeout_s, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._sending is not None:
            self._sending.cancel()
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._refuse(InvalidInputError("the request is not valid HTTP", "malformed_body"))

    def _start_receiving(self) -> None:
        if self._receiving is None:
            self._receiving = self.loop.call_later(self.timeout_s, self._time_out)

    def _time_out(self) -> None:
        detail = f"the request did not arrive within {self.timeout_s:g} s"
        self._refuse(UnavailableError(detail, "request_timeout"))

    def _refuse(self, error: ShardwellError) -> None:
        # In the head, the last request's answer is over; in a body, this one's must not have begun.
        in_head = self._head_bytes is not None
        if self.transport.is_closing():
            return
        if not self.cycle or (
            self.cycle.response_complete if in_head else not self.cycle.response_started
        ):
            problem = error.to_problem()
            body = problem.model_dump_json(exclude_none=True)
            self.transport.write(
                f"HTTP/1.1 {problem.status} {HTTPStatus(problem.status).phrase}\r\n"
                f"content-type: {problems.MEDIA_TYPE}\r\ncontent-length: {len(body)}\r\n"
                f"connection: close\r\n\r\n{body}".encode()
            )
            type(self).on_refusal(error.code)
        self.transport.close()


def limited_connection(
    timeout_s: float, on_refusal: Callable[[str], None]
) -> type[asyncio.Protocol]:
    settings = {"timeout_s": timeout_s, "on_refusal": staticmethod(on_refusal)}
    return type(LimitedConnection.__name__, (LimitedConnection,), settings)
