"""Runs a shard under uvicorn until it is told to stop."""

import asyncio
import gc
import socket

import uvicorn

from shardwell_server.api.app import create_app
from shardwell_server.node import Node

_KEEP_ALIVE_S = 300
_LAST_REQUESTS_S = 30


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, node: Node) -> None:
        super().__init__(config)
        self._node = node

    async def main_loop(self) -> None:
        # /healthz already answers. If compiling fails, so does the process.
        async with asyncio.TaskGroup() as group:
            group.create_task(self._warm())
            await super().main_loop()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._node.finish_slow_writes()  # a save needs the port open to its end
        await super().shutdown(sockets)
        await self._node.close()

    async def _warm(self) -> None:
        await self._node.warm()
        gc.freeze()  # or each full collection would walk the compiler's objects


def run(node: Node, listener: socket.socket) -> None:
    config = uvicorn.Config(
        create_app(node),
        loop="uvloop",
        http="httptools",
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_LAST_REQUESTS_S,
    )
    _Server(config, node).run([listener])
