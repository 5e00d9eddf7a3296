"""Runs a shard under uvicorn until it is told to stop."""

import asyncio
import gc
import logging
import os
import socket
from dataclasses import dataclass
from functools import partial
from typing import cast

import uvicorn

from shardwell.network.credentials import RELOAD_EVERY_S
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.halves import dtype_named
from shardwell.runtime.jit import warm_kernels
from shardwell.runtime.threads import in_thread
from shardwell_server.api.access import Keyring
from shardwell_server.api.app import create_app, endpoint_for
from shardwell_server.api.connection import Connection, Site
from shardwell_server.api.gate import Gate
from shardwell_server.api.heads import Heads
from shardwell_server.api.metrics import Metrics
from shardwell_server.api.tls import Certificate
from shardwell_server.node.node import Node

_KEEP_ALIVE_S = 300
_LAST_REQUESTS_S = 30

_log = logging.getLogger("shardwell")


@dataclass(frozen=True)
class Protection:
    tokens: Keyring | None
    certificate: Certificate | None
    request_timeout_s: float


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, node: Node, protection: Protection) -> None:
        super().__init__(config)
        self._node = node
        node.on_stop = partial(setattr, self, "should_exit", True)
        self._secrets = [each for each in (protection.tokens, protection.certificate) if each]

    async def main_loop(self) -> None:
        reloading = [asyncio.create_task(_keep_fresh(each)) for each in self._secrets]
        await in_thread(warm_kernels)  # /healthz already answers
        await in_thread(dtype_named, "bfloat16")
        await self._node.recover()
        gc.freeze()  # or each full collection would walk the compiler's objects
        gc.enable()
        _log.info("ready")
        self.duties = asyncio.create_task(self._node.do_duties())
        self.duties.add_done_callback(self._on_duties_ended)
        await super().main_loop()
        for task in reloading:
            task.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("stopping")
        if self._node.replica is not None:
            await self._node.replica.hand_over()
        await self._node.journal.sessions.finish_slow_writes()  # a save needs the port to its end
        await super().shutdown(sockets)
        self.duties.cancel()
        await asyncio.wait([self.duties])
        await self._node.close()

    def _on_duties_ended(self, duties: asyncio.Task[None]) -> None:
        """A shard that no longer syncs its log or renews its Lease must not seem to."""
        if not duties.cancelled() and (error := duties.exception()):
            _log.critical("it stops, after a fault of its own", exc_info=error)
            os._exit(1)


async def _keep_fresh(secret: Keyring | Certificate) -> None:
    """Secrets change without a restart, since that would lose the rows."""
    complaint = None
    while True:
        await asyncio.sleep(RELOAD_EVERY_S)
        try:
            await in_thread(secret.reload)
            complaint = None
        except ShardwellError as error:
            if complaint != str(error):
                _log.error("%s; keeping what was read before", error)
            complaint = str(error)


def run(node: Node, listener: socket.socket, protection: Protection, *, is_stock: bool) -> None:
    """If it `is_stock`, uvicorn's own connections take every request to the app."""
    gate, certificate = Gate(protection.tokens, Metrics(node)), protection.certificate
    app = create_app(node, gate)
    site = Site(app, gate, Heads(partial(endpoint_for, app)), protection.request_timeout_s)
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools" if is_stock else cast(type[asyncio.Protocol], partial(Connection, site)),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        ssl_context_factory=(lambda *_: certificate.context) if certificate else None,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_LAST_REQUESTS_S,
    )
    _Server(config, node, protection).run([listener])
