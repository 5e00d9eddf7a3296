"""The shard behind `connect("local")`: shard 0 of 1, in the caller's process."""

import os
import sys
from typing import NoReturn

from shardwell.network.link import Link
from shardwell.protocol.layout import Layout, Place
from shardwell_server.node.node import Node
from shardwell_server.shard.memory import Memory
from shardwell_server.stores.locations import open_store


async def open_local(checkpoints: str | os.PathLike[str] | None) -> Link:
    """It compiles each kernel when that is first used, since most runs need only a few."""
    store = open_store(checkpoints or "checkpoints")
    no_limit = Memory(sys.maxsize)  # the process's memory is the caller's business
    node = Node(Place(0, Layout(0, ("local",))), store, no_limit, _no_peers)
    await node.recover()
    return node


def _no_peers(url: str) -> NoReturn:
    raise AssertionError(f"a local shard has no peer {url}")
