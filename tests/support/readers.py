"""A read-only cluster in the test's own process, whose shards move only when they are told to."""

import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from unittest import mock

import shardwell as sw
from shardwell.cluster.options import Dialer
from shardwell.protocol.errors import CheckpointError
from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.transport.cluster import Cluster
from shardwell.transport.peer import RetryPolicy
from shardwell_server.node.config import NodeConfig
from shardwell_server.node.node import Node
from shardwell_server.serving.targets import ChannelSource, CheckpointChainSource
from shardwell_server.shard.maintenance import SpillConfig
from shardwell_server.shard.memory import MemoryBudget
from shardwell_server.stores.folder import FolderStore
from shardwell_server.wal.data_dir import open_empty_run_folder


class WatchedStore(FolderStore):
    """It notes what is read, and fails where `fails` says so of a key."""

    def __init__(self, root):
        super().__init__(root)
        self.read, self.fails = [], lambda key: False

    def get(self, key):
        if self.fails(key):
            raise CheckpointError(f"cannot read {key!r}", "store_failed")
        self.read.append(key)
        return super().get(key)


class _Link:
    bytes_sent = bytes_received = 0

    def __init__(self, nodes, url):
        self._nodes, self.url = nodes, url

    def send(self, request, write_id=None):
        return self._nodes[int(self.url)].link.send(request, write_id)

    async def close(self):
        pass


class Readers:
    def __init__(self, folder, count, follow, disks):
        self._folder, self._follow, self._disks = folder, follow, disks
        self.layout = ShardLayout(0, tuple(map(str, range(count))))
        self.nodes = [None] * count

    def link(self, url):
        return _Link(self.nodes, url)

    async def restart(self, shard):
        store = WatchedStore(self._folder)
        targets = (
            CheckpointChainSource(store, self._follow)
            if self._follow
            else ChannelSource(store, "prod")
        )
        place, memory = ShardPlace(shard, self.layout), MemoryBudget(sys.maxsize)
        duties = NodeConfig(serves=targets)
        if self._disks:
            rows = open_empty_run_folder(self._disks[shard])
            duties = replace(duties, spill=SpillConfig(cache_bytes=1000), rows=rows)
        self.nodes[shard] = Node(place, store, memory, self.link, duties)
        await self.nodes[shard].lifecycle.recover()

    async def catch_up(self, *shards):
        for shard in shards or range(len(self.nodes)):
            await self.nodes[shard].follower.catch_up()

    @property
    def versions(self):
        return [node.status.replica_status.version for node in self.nodes]


@asynccontextmanager
async def reading(folder, count, follow=None, deadline_s=30, disks=()):
    """A client and its cluster, which serves the channel `prod` unless it is to `follow` a name.

    With `disks`, its shards spill to those.
    """
    readers = Readers(folder, count, follow, disks)
    for shard in range(count):
        await readers.restart(shard)
    links = list(map(readers.link, readers.layout.peers))
    with mock.patch.object(
        Dialer, "dial", return_value=Cluster(links, RetryPolicy(deadline_s=deadline_s))
    ):
        client = await sw.connect("local")
    async with client:
        yield client, readers
