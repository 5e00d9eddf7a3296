"""A read-only cluster in the test's own process, whose shards move only when they are told to."""

import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from unittest import mock

import shardwell as sw
from shardwell.cluster.options import Dialer
from shardwell.network.cluster import Cluster
from shardwell.network.peer import Patience
from shardwell.protocol.errors import CheckpointError
from shardwell.protocol.layout import Layout, Place
from shardwell_server.log.data_dir import emptied_rows
from shardwell_server.node.node import Duties, Node
from shardwell_server.serving.targets import Followed, Published
from shardwell_server.shard.memory import Memory
from shardwell_server.shard.upkeep import Spilling
from shardwell_server.stores.folder import FolderStore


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
    lossy = False
    bytes_sent = bytes_received = 0

    def __init__(self, nodes, url):
        self._nodes, self.url = nodes, url

    def send(self, request, write_id=None):
        return self._nodes[int(self.url)].send(request, write_id)

    def start(self, *_):
        pass

    pull_here = start

    async def close(self):
        pass


class Readers:
    def __init__(self, folder, count, follow, disks):
        self._folder, self._follow, self._disks = folder, follow, disks
        self.layout = Layout(0, tuple(map(str, range(count))))
        self.nodes = [None] * count

    def link(self, url):
        return _Link(self.nodes, url)

    async def restart(self, shard):
        store = WatchedStore(self._folder)
        targets = Followed(store, self._follow) if self._follow else Published(store, "prod")
        place, memory = Place(shard, self.layout), Memory(sys.maxsize)
        duties = Duties(serves=targets)
        if self._disks:
            rows = emptied_rows(self._disks[shard])
            duties = replace(duties, spill=Spilling(cache_bytes=1000), rows=rows)
        self.nodes[shard] = Node(place, store, memory, self.link, duties)
        await self.nodes[shard].recover()

    async def catch_up(self, *shards):
        for shard in shards or range(len(self.nodes)):
            await self.nodes[shard].follower.catch_up()

    @property
    def versions(self):
        return [node.standing.version for node in self.nodes]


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
        Dialer, "dial", return_value=Cluster(links, Patience(deadline_s=deadline_s))
    ):
        client = await sw.connect("local")
    async with client:
        yield client, readers
