"""A shard with a log in the test's own process, where its parts can be looked at."""

import sys
from contextlib import asynccontextmanager
from unittest import mock

import shardwell as sw
from shardwell.cluster.options import Dialer
from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.transport.cluster import Cluster
from shardwell.transport.peer import RetryPolicy
from shardwell_server.node.config import NodeConfig
from shardwell_server.node.local import LocalLink
from shardwell_server.node.node import Node
from shardwell_server.shard.memory import MemoryBudget
from shardwell_server.stores.locations import open_store
from shardwell_server.wal.data_dir import DataDir
from shardwell_server.wal.disk import Disk
from shardwell_server.wal.write_ahead_log import WriteAheadLog


@asynccontextmanager
async def in_process(data, store=None, *, syncs_always=False):
    """A client, and its node."""
    place = ShardPlace(0, ShardLayout(0, ("local",)))
    log = WriteAheadLog(DataDir(Disk(data), place), syncs_always=syncs_always)
    node = Node(
        place, store and open_store(store), MemoryBudget(sys.maxsize), None, NodeConfig(log)
    )
    await node.lifecycle.recover()
    with mock.patch.object(Dialer, "dial", return_value=Cluster([LocalLink(node)], RetryPolicy())):
        ps = await sw.connect("local")
    async with ps:
        yield ps, node
