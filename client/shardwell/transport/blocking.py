"""A blocking HTTP connection, with which a trainer's thread pulls rows without the event loop.

Handing a request to the event loop's thread and back takes two thread switches. A model that pulls
once per table pays for them on every table: see "modules swapped" in bench/model_step.py.

Only reads use this path, because a read is safe to abandon and repeat. There is no error handling
here: after any failure, the caller sends the request again through `NetworkLink.submit`.
"""

import socket
from typing import Any

import httptools

_FIRST_READ_BYTES = 32 << 10  # enough for the headers, and for the body of a small response


class BlockingConnection:
    """Carries one request at a time. The size of the response body must be known in advance."""

    def __init__(self, family: int, address: Any, timeout_s: float) -> None:
        self._socket = socket.socket(family, socket.SOCK_STREAM)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.settimeout(timeout_s)
        self._address = address  # None once connected
        self.headers: dict[bytes, bytes] = {}  # of the last response

    def __del__(self) -> None:
        self._socket.close()

    def send(self, parts: list[memoryview]) -> None:
        if self._address is not None:
            self._socket.connect(self._address)
            self._address = None
        self._socket.sendall(b"".join(parts))

    def receive(self, into: memoryview) -> bool:
        """Read the response body into `into`.

        Return True if the status was 200 and the body filled `into` exactly. After False, the
        connection must be discarded.
        """
        head, separator, body_start = self._socket.recv(_FIRST_READ_BYTES).partition(b"\r\n\r\n")
        self.headers = {}
        parser = httptools.HttpResponseParser(self)
        try:
            parser.feed_data(head + separator)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return False
        is_ok = bool(separator) and parser.get_status_code() == 200 and len(body_start) <= len(into)
        if not is_ok or self.headers.get(b"content-length") != b"%d" % len(into):
            return False
        into[: len(body_start)] = body_start
        unfilled = into[len(body_start) :]
        while unfilled and (count := self._socket.recv_into(unfilled)):
            unfilled = unfilled[count:]
        return not unfilled

    def on_header(self, name: bytes, value: bytes) -> None:
        """Record a response header. The httptools parser calls this."""
        self.headers[name.lower()] = value
