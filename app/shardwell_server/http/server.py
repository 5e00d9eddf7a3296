"""Runs a shard under uvicorn until it is told to stop."""

import asyncio
import gc
import logging
import os
import socket
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import uvicorn
from uvicorn.server import ServerState

from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.half_precision import dtype_named
from shardwell.runtime.jit import warm_kernels
from shardwell.runtime.threads import in_thread
from shardwell.transport.credentials import RELOAD_EVERY_S
from shardwell_server.http.access import TokenStore
from shardwell_server.http.app import create_app, endpoint_for
from shardwell_server.http.connection import ServerConnection, ServerContext
from shardwell_server.http.connection_budget import (
    BUFFERING_CONNECTION_BYTES,
    CONNECTION_BYTES,
    ClientConnection,
    ConnectionBudget,
)
from shardwell_server.http.metrics import Metrics
from shardwell_server.http.middleware import RequestMiddleware
from shardwell_server.http.request_heads import RequestHeadParser
from shardwell_server.http.stock_connection import StockConnection
from shardwell_server.http.tls import Certificate
from shardwell_server.node.lifecycle import Lifecycle
from shardwell_server.node.node import Node
from shardwell_server.service import turns

_KEEP_ALIVE_S = 300
_GRACEFUL_SHUTDOWN_S = 30
# Python's default number of threads, and those that long reads and the store may occupy.
_THREADS_MAX = min(32, (os.cpu_count() or 1) + 4) + turns.THREADS_MAX

_log = logging.getLogger("shardwell")


@dataclass(frozen=True)
class SecurityConfig:
    tokens: TokenStore | None
    certificate: Certificate | None
    request_timeout_s: float
    allowed_hosts: Collection[str] = ()


class _Server(uvicorn.Server):
    """Ties the node's lifecycle to uvicorn's. The port is open before the node is ready."""

    def __init__(
        self,
        config: uvicorn.Config,
        lifecycle: Lifecycle,
        security: SecurityConfig,
        stop_requested: threading.Event,
        budget: ConnectionBudget,
        new_connection: Callable[[ServerState], ClientConnection],
    ) -> None:
        super().__init__(config)
        self._budget = budget
        self._new_connection = partial(new_connection, self.server_state)
        self._tls = security.certificate.context if security.certificate else None
        self._lifecycle = lifecycle
        self._stop_requested = stop_requested
        self._secrets = [secret for secret in (security.tokens, security.certificate) if secret]

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start without uvicorn's listener, which would accept any number of connections."""
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS_MAX))
        await super().startup([])
        assert sockets is not None
        self._accepting = asyncio.create_task(
            self._budget.accept_loop(sockets[0], self._tls, self._new_connection)
        )
        self._accepting.add_done_callback(_exit_if_failed)

    async def main_loop(self) -> None:
        reloaders = [asyncio.create_task(_reload_loop(secret)) for secret in self._secrets]
        await in_thread(warm_kernels)  # in a thread, so that /healthz answers meanwhile
        await in_thread(dtype_named, "bfloat16")  # imports its library ahead of the first request
        await self._lifecycle.recover()
        gc.freeze()  # otherwise every full collection would traverse the compiler's objects
        gc.enable()
        _log.info("ready")
        self._background = asyncio.create_task(self._lifecycle.run_background_tasks())
        self._background.add_done_callback(_exit_if_failed)
        await super().main_loop()
        for task in reloaders:
            task.cancel()

    async def on_tick(self, counter: int) -> bool:
        self.should_exit |= self._stop_requested.is_set()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("stopping")
        await self._lifecycle.drain()
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown(sockets)
        self._background.cancel()
        await asyncio.wait([self._background])
        await self._lifecycle.close()


def _exit_if_failed(background: asyncio.Task[None]) -> None:
    """Exit at once: a shard that no longer syncs its log or renews its Lease must not answer."""
    if not background.cancelled() and (error := background.exception()):
        _log.critical("the shard stops, because a background task failed", exc_info=error)
        os._exit(1)


async def _reload_loop(secret: TokenStore | Certificate) -> None:
    """Reload a secret periodically, so that it can be rotated without a restart."""
    last_error = None
    while True:
        await asyncio.sleep(RELOAD_EVERY_S)
        try:
            await in_thread(secret.reload)
            last_error = None
        except ShardwellError as error:
            if last_error != str(error):
                _log.error("%s; keeping what was read before", error)
            last_error = str(error)


def run(
    node: Node,
    listener: socket.socket,
    security: SecurityConfig,
    stop_requested: threading.Event,
    *,
    use_stock_http: bool,
) -> None:
    """Serve until a signal arrives or `stop_requested` is set.

    With `use_stock_http`, uvicorn's own connections take every request to the ASGI app.
    """
    is_buffering = use_stock_http or security.certificate is not None
    budget = ConnectionBudget(
        node.shard.memory,
        BUFFERING_CONNECTION_BYTES if is_buffering else CONNECTION_BYTES,
        security.request_timeout_s,
    )
    middleware = RequestMiddleware(
        security.tokens, Metrics(node, budget), node, allowed_hosts=security.allowed_hosts
    )
    app = create_app(node, middleware)
    config = uvicorn.Config(
        app,
        loop="uvloop",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_S,
    )
    new_connection: Callable[[ServerState], ClientConnection]
    if use_stock_http:
        new_connection = partial(StockConnection, budget, config)
    else:
        head_parser = RequestHeadParser(partial(endpoint_for, app))
        new_connection = partial(
            ServerConnection, ServerContext(app, middleware, head_parser, budget)
        )
    _Server(config, node.lifecycle, security, stop_requested, budget, new_connection).run(
        [listener]
    )
