"""Callers on raw sockets, which can stall, trickle, or never read their answer."""

import re
import resource
import socket
from contextlib import ExitStack, suppress

from support.shards import http
from support.wire import FRAME


def metric(url, series, client=http):
    text = client.get(f"{url}/metrics").text
    return float(re.search(rf"^shardwell_{re.escape(series)} (.*)", text, re.MULTILINE)[1])


def head(path, size, *more):
    """The head of a POST of a frame. With a `size` of None, the body is chunked."""
    length = "transfer-encoding: chunked" if size is None else f"content-length: {size}"
    lines = [f"POST {path} HTTP/1.1", f"content-type: {FRAME['content-type']}", *more, length]
    return "\r\n".join([*lines, "", ""]).encode()


def post(path, body, *more):
    return head(path, len(body), *more) + body


def status_on(connection):
    return int(connection.recv(12)[9:])


class Crowd(ExitStack):
    """Connections to one shard on loopback, which close together."""

    def __init__(self, port, tls=None):
        super().__init__()
        self._port, self._tls = port, tls
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    def connect(self):
        connection = socket.create_connection(("127.0.0.1", self._port), 60)
        if self._tls:
            connection = self._tls.wrap_socket(connection, server_hostname="127.0.0.1")
        return self.enter_context(connection)

    def send(self, data):
        """Open a connection, and send all of `data` on it."""
        (connection := self.connect()).sendall(data)
        return connection

    def stall(self, data, count):
        """Open connections that each send as much of `data` as is taken at once, and no more."""
        for _ in range(count):
            (connection := self.connect()).setblocking(False)
            with suppress(BlockingIOError, ConnectionError):
                connection.send(data)
