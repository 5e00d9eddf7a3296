"""The shard behind `connect("local")`: shard 0 of 1, in the caller's process."""

import os
import sys
from typing import NoReturn

from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.transport.link import Link
from shardwell_server.node.node import Node
from shardwell_server.service.link import ServiceLink
from shardwell_server.shard.memory import MemoryBudget
from shardwell_server.stores.locations import open_store


class LocalLink(ServiceLink):
    """A client's link to a node that it owns. Closing the link closes the node."""

    def __init__(self, node: Node, namespace: str = "") -> None:
        super().__init__(node.url, lambda: node.service, namespace)
        self.node = node

    async def close(self) -> None:
        await self.node.lifecycle.close()


async def open_local(checkpoints: str | os.PathLike[str] | None, namespace: str) -> Link:
    """Start a local shard. Each kernel is compiled on first use, since most runs need few."""
    store = open_store(checkpoints or "checkpoints")
    unlimited = MemoryBudget(sys.maxsize)  # the caller manages its own process's memory
    node = Node(ShardPlace(0, ShardLayout(0, ("local",))), store, unlimited, _no_peers)
    await node.lifecycle.recover()
    return LocalLink(node, namespace)


def _no_peers(url: str) -> NoReturn:
    raise AssertionError(f"a local shard has no peer {url}")
