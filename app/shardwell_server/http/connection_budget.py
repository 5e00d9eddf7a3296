"""Accepts connections, within a budget of file descriptors and memory.

At the limit, a new connection waits in the kernel's backlog while the shard closes others to make
room: first those that never finished a request, and then those that have been idle the longest.
"""

import asyncio
import heapq
import itertools
import logging
import resource
import socket
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from shardwell.protocol.errors import UnavailableError
from shardwell_server.shard.memory import MemoryBudget, resident_bytes

# The memory of one connection: its read buffer, its objects, and a request that is always admitted.
CONNECTION_BYTES = 40 << 10
# uvloop's TLS layer and uvicorn's own connections buffer whole reads, of up to 256 KiB each.
BUFFERING_CONNECTION_BYTES = 512 << 10

_SHARE_OF_HEADROOM = 1 / 4
_SHARE_OF_DESCRIPTORS = 1 / 2  # the rest is for the shard's files, and its calls to other shards
_CONNECTIONS_MIN = 16
_BACKLOG = 4096
_ACCEPTED_AT_ONCE = 64
_GRACE_S = 0.25  # how long a caller may be silent before it can lose its connection to another
_ANSWERED_BONUS_S = 10.0  # how much less idle a connection counts once it has been answered
_SHARE_CLOSED_AT_ONCE = 1 / 8
_POLL_S = 0.01

_log = logging.getLogger("shardwell")


class ClientConnection(ABC):
    """What the budgets need from a connection. It is a `Caller` to the budget for requests."""

    raw_socket: socket.socket  # the budget sets it

    def __init__(self, budget: "ConnectionBudget") -> None:
        self.budget = budget
        self.was_answered = False
        self.active_at = time.monotonic()  # when it was opened, or a transfer last advanced

    @property
    @abstractmethod
    def is_awaited(self) -> bool:
        """Whether the shard is waiting for the caller to send or to receive."""

    @property
    @abstractmethod
    def transferred_bytes(self) -> int:
        """The bytes received and sent so far."""

    @abstractmethod
    def abort(self) -> None:
        """Close now, even in the middle of a request."""

    def drop(self) -> None:
        """Disconnect the caller, because others need what it holds."""
        self.budget.dropped += 1
        self.abort()

    @abstractmethod
    def close_after_response(self) -> None:
        """Close after the response that is due, or else after the next one."""


class ConnectionBudget:
    """Counts a connection from when it is accepted, and so also during its TLS handshake.

    Connections have a share of the headroom, and may also use the memory that rows leave free.
    """

    def __init__(self, memory: MemoryBudget, connection_bytes: int, timeout_s: float) -> None:
        self._memory = memory
        self._connection_bytes = connection_bytes
        self._timeout_s = timeout_s
        self._open: dict[ClientConnection, int] = {}  # with the memory of each
        self._used_bytes = 0
        self._openings: dict[ClientConnection, asyncio.Task[None]] = {}
        self._relaying = 0
        self.dropped = 0

    @property
    def count(self) -> int:
        return len(self._open)

    @property
    def limit(self) -> int:
        """How many connections may be open, with the memory that is free now."""
        by_memory = self.count + self._free_bytes() // self._connection_bytes
        descriptors = int(resource.getrlimit(resource.RLIMIT_NOFILE)[0] * _SHARE_OF_DESCRIPTORS)
        return min(descriptors, max(_CONNECTIONS_MIN, by_memory))

    @property
    def request_timeout_s(self) -> float:
        """The time in which a request must arrive. It is shorter while connections crowd rows."""
        is_crowded = self._used_bytes > self._memory.headroom_bytes * _SHARE_OF_HEADROOM > 0
        return self._timeout_s / 3 if is_crowded else self._timeout_s

    async def accept_loop(
        self,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        new_connection: Callable[[], ClientConnection],
    ) -> None:
        """Accept connections until cancelled. Each must call `remove` when it has closed."""
        listener.listen(_BACKLOG)
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        for accepted in itertools.count(1):
            try:
                client = await _accept(listener)
            except OSError as error:
                _log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(_GRACE_S)
                continue
            client.setblocking(False)
            while self.count >= (limit := self.limit):
                self._close_least_active(1 + int(limit * _SHARE_CLOSED_AT_ONCE))
                await asyncio.sleep(_POLL_S)
            connection = new_connection()
            connection.raw_socket = client
            self._open[connection] = self._connection_bytes
            self._used_bytes += self._connection_bytes
            self._openings[connection] = asyncio.create_task(self._start(connection, tls))
            if not accepted % _ACCEPTED_AT_ONCE:  # so that a flood cannot hold up requests
                await asyncio.sleep(0)

    def remove(self, connection: ClientConnection) -> None:
        self._used_bytes -= self._open.pop(connection, 0)

    def grow(self, connection: ClientConnection, size_bytes: int) -> None:
        """Count more memory for a connection until it closes, or raise `busy`."""
        if size_bytes > self._free_bytes():
            raise UnavailableError("the shard has no memory for such long headers", "busy")
        self._open[connection] += size_bytes
        self._used_bytes += size_bytes

    def begin_relay(self) -> None:
        """Count a request that calls other shards until `end_relay`, or raise `busy`.

        If such requests took every connection of two shards, neither could reach the other.
        """
        if 2 * self._relaying >= _CONNECTIONS_MIN and 2 * self._relaying >= self.limit:
            raise UnavailableError("half of the shard's connections wait for other shards", "busy")
        self._relaying += 1

    def end_relay(self) -> None:
        self._relaying -= 1

    def _free_bytes(self) -> int:
        own_bytes = int(self._memory.headroom_bytes * _SHARE_OF_HEADROOM)
        unused_by_rows = max(0, self._memory.rows_limit_bytes - resident_bytes())
        return own_bytes + unused_by_rows - self._used_bytes

    async def _start(self, connection: ClientConnection, tls: ssl.SSLContext | None) -> None:
        loop, is_started = asyncio.get_running_loop(), False
        timeout_s = self.request_timeout_s if tls else None
        try:
            with suppress(OSError):  # the handshake failed or timed out, or the caller has left
                await loop.connect_accepted_socket(
                    lambda: cast(asyncio.BaseProtocol, connection),
                    connection.raw_socket,
                    ssl=tls,
                    ssl_handshake_timeout=timeout_s,
                    ssl_shutdown_timeout=timeout_s,
                )
                is_started = True
        finally:
            del self._openings[connection]
            if not is_started:
                self.remove(connection)

    def _close_least_active(self, count: int) -> None:
        def rank(connection: ClientConnection) -> tuple[bool, float]:
            bonus_s = _ANSWERED_BONUS_S if connection.was_answered else 0
            return not connection.is_awaited, connection.active_at + bonus_s

        silent_since = time.monotonic() - _GRACE_S
        for connection in heapq.nsmallest(count, self._open, rank):
            is_opening = connection in self._openings
            # Unread data shows that the shard is late, and not the caller.
            is_awaited = connection.is_awaited and not _has_unread_data(connection.raw_socket)
            if is_awaited and connection.active_at <= silent_since:
                if not is_opening:
                    connection.drop()
                    continue
                with suppress(OSError):  # this fails its TLS handshake
                    connection.raw_socket.shutdown(socket.SHUT_RDWR)
            elif not is_opening and (connection.was_answered or not connection.is_awaited):
                connection.close_after_response()


def _has_unread_data(client: socket.socket) -> bool:
    try:
        return bool(client.recv(1, socket.MSG_PEEK))
    except OSError:
        return False


async def _accept(listener: socket.socket) -> socket.socket:
    """Wait only if the backlog is empty, since a turn of a busy event loop takes milliseconds."""
    try:
        return listener.accept()[0]
    except BlockingIOError:
        return (await asyncio.get_running_loop().sock_accept(listener))[0]


def timed_out(timeout_s: float) -> UnavailableError:
    return UnavailableError(f"the request did not arrive within {timeout_s:g} s", "request_timeout")
