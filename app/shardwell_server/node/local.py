"""The shard behind `connect("local")`: shard 0 of 1, in the caller's process."""

import os
import sys

from shardwell.network.http import HttpClient
from shardwell.network.link import Link
from shardwell.network.transport import DirectTransport
from shardwell_server.node.node import Node
from shardwell_server.shard.memory import Memory
from shardwell_server.stores.locations import open_store


async def open_local(checkpoints: str | os.PathLike[str] | None) -> Link:
    store = open_store(checkpoints or "checkpoints")
    no_limit = Memory(sys.maxsize)  # the process's memory is the caller's business
    node = Node(0, ["local"], store, no_limit, HttpClient(DirectTransport(), lambda: None))
    await node.warm()
    return node
