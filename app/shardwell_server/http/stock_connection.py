"""uvicorn's own HTTP connection, as `--stock-http` runs it: within the shard's budgets."""

import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from shardwell_server.http.connection_budget import ClientConnection, ConnectionBudget


class StockConnection(HttpToolsProtocol, ClientConnection):
    """The app finds this connection in the ASGI scope, as `scope["state"]["connection"]`."""

    def __init__(
        self, budget: ConnectionBudget, config: uvicorn.Config, server_state: ServerState
    ) -> None:
        # The reference is weak, because a cycle would keep a closed connection's buffers in memory.
        HttpToolsProtocol.__init__(self, config, server_state, {"connection": weakref.proxy(self)})
        ClientConnection.__init__(self, budget)
        self._transferred_bytes = 0
        self._is_transferring = False

    @property
    def is_awaited(self) -> bool:
        is_idle = self.cycle is None or self.cycle.response_complete
        return is_idle or self._is_transferring or self.flow.write_paused

    @property
    def transferred_bytes(self) -> int:
        return self._transferred_bytes

    def abort(self) -> None:
        self.transport.abort()

    def close_after_response(self) -> None:
        self.retire(within=0)

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Mark the time for which the app waits for a part of the body."""
        self._is_transferring = True
        try:
            yield
        finally:
            self._is_transferring = False

    def count_transfer(self, size_bytes: int) -> None:
        self._transferred_bytes += size_bytes
        self.active_at = time.monotonic()

    # Callbacks of the event loop and of uvicorn's parser.

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.budget.remove(self)

    def eof_received(self) -> bool:  # type: ignore[override]
        """Stay open to answer the complete requests of a client that has half-closed."""
        last = self.cycle
        if last is None or last.more_body or last.response_complete or self.scheme == "https":
            return False
        last.keep_alive = False
        return True

    def on_headers_complete(self) -> None:
        # HTTP/1.0 has no interim responses (RFC 9110, section 15.2).
        self.expect_100_continue &= self.parser.get_http_version() != "1.0"
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        self.was_answered, self.active_at = True, time.monotonic()
        super().on_response_complete()
