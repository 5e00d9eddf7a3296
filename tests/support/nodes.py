"""A shard with a log in the test's own process, where its parts can be looked at."""

import sys
from contextlib import asynccontextmanager
from unittest import mock

import shardwell as sw
from shardwell.cluster.options import Dialer
from shardwell.network.cluster import Cluster
from shardwell.network.peer import Patience
from shardwell.protocol.layout import Layout, Place
from shardwell_server.log.data_dir import DataDir
from shardwell_server.log.disk import Disk
from shardwell_server.log.log import Log
from shardwell_server.node.local import LocalLink
from shardwell_server.node.node import Duties, Node
from shardwell_server.shard.memory import Memory
from shardwell_server.stores.locations import open_store


@asynccontextmanager
async def in_process(data, store=None, *, syncs_always=False):
    """A client, and its node."""
    place = Place(0, Layout(0, ("local",)))
    log = Log(DataDir(Disk(data), place), syncs_always=syncs_always)
    node = Node(place, store and open_store(store), Memory(sys.maxsize), None, Duties(log))
    await node.recover()
    with mock.patch.object(Dialer, "dial", return_value=Cluster([LocalLink(node)], Patience())):
        ps = await sw.connect("local")
    async with ps:
        yield ps, node
