"""A connection that the caller's own thread works, since waking the event loop's costs more.

It is only for reads, which can be dropped at any point: whatever goes wrong here, the request is
then sent in the usual way.
"""

import socket
from typing import Any

import httptools

_FIRST_BYTES = 32 << 10  # the head, and all of a small answer


class BlockingConnection:
    """It carries one exchange at a time, whose answer must be a body of a known size."""

    def __init__(self, family: int, address: Any, timeout_s: float) -> None:
        self._socket = socket.socket(family, socket.SOCK_STREAM)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.settimeout(timeout_s)
        self._address = address  # until it is connected
        self.headers: dict[bytes, bytes] = {}

    def __del__(self) -> None:
        self._socket.close()

    def send(self, parts: list[memoryview]) -> None:
        if self._address is not None:
            self._socket.connect(self._address)
            self._address = None
        self._socket.sendall(b"".join(parts))

    def receive(self, into: memoryview) -> bool:
        """Whether the answer was a good one that just fills `into`. Else this is of no more use."""
        head, end, begun = self._socket.recv(_FIRST_BYTES).partition(b"\r\n\r\n")
        self.headers = {}
        parser = httptools.HttpResponseParser(self)
        try:
            parser.feed_data(head + end)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return False
        is_good = bool(end) and parser.get_status_code() == 200 and len(begun) <= len(into)
        if not is_good or self.headers.get(b"content-length") != b"%d" % len(into):
            return False
        into[: len(begun)] = begun
        left = into[len(begun) :]
        while left and (count := self._socket.recv_into(left)):
            left = left[count:]
        return not left

    def on_header(self, name: bytes, value: bytes) -> None:
        """httptools calls this."""
        self.headers[name.lower()] = value
