"""The shard behind `connect("local")`: shard 0 of 1, in the caller's process."""

import os

from shardwell.network.link import Link
from shardwell_server.node import Node
from shardwell_server.storage.store import open_store


async def open_local(checkpoints: str | os.PathLike[str] | None) -> Link:
    node = Node(0, ["local"], open_store(checkpoints or "checkpoints"))
    await node.warm()
    return node
