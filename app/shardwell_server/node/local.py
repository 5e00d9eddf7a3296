"""The shard behind `connect("local")`: shard 0 of 1, in the caller's process."""

import os
import sys
from typing import NoReturn, cast

from shardwell.network.link import Link
from shardwell.protocol.layout import Layout, Place
from shardwell.protocol.requests import R, Request, WriteId
from shardwell_server.node import namespaces
from shardwell_server.node.node import Node
from shardwell_server.shard.memory import Memory
from shardwell_server.stores.locations import open_store


class LocalLink:
    """A client's way to a node in its own process."""

    lossy = False
    bytes_sent = bytes_received = 0

    def __init__(self, node: Node, namespace: str = "") -> None:
        self.node = node
        self.url = node.url
        self._namespace = namespace

    async def send(self, request: Request[R], write_id: WriteId | None = None) -> R:
        reply = await self.node.send(namespaces.inward(request, self._namespace), write_id)
        return cast(R, namespaces.outward(reply, self._namespace))

    def start(self, *_: object) -> None:
        """It has no quicker way than `send`."""

    pull_here = start

    async def close(self) -> None:
        await self.node.close()


async def open_local(checkpoints: str | os.PathLike[str] | None, namespace: str) -> Link:
    """It compiles each kernel when that is first used, since most runs need only a few."""
    store = open_store(checkpoints or "checkpoints")
    no_limit = Memory(sys.maxsize)  # the process's memory is the caller's business
    node = Node(Place(0, Layout(0, ("local",))), store, no_limit, _no_peers)
    await node.recover()
    return LocalLink(node, namespace)


def _no_peers(url: str) -> NoReturn:
    raise AssertionError(f"a local shard has no peer {url}")
