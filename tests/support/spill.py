"""An in-process spilling shard, and a workload to compare it with an in-memory one."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager, suppress
from unittest import mock

import numpy as np

import shardwell as sw
from shardwell.cluster.options import Dialer
from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.transport.cluster import Cluster
from shardwell.transport.peer import RetryPolicy
from shardwell_server.node.config import NodeConfig
from shardwell_server.node.local import LocalLink
from shardwell_server.node.node import Node
from shardwell_server.shard.maintenance import SpillConfig
from shardwell_server.shard.memory import MemoryBudget
from shardwell_server.stores.locations import open_store
from shardwell_server.wal.data_dir import DataDir
from shardwell_server.wal.direct_disk import DirectDisk
from shardwell_server.wal.write_ahead_log import WriteAheadLog
from support.shards import Shards, wait_for

TINY = SpillConfig(cache_bytes=30_000)


class HastyDisk(DirectDisk):
    """A disk that skips syncs, which only a power loss needs. `leave` acts like kill -9."""

    def __init__(self, path):
        super().__init__(path)
        self.files = set()

    def open(self, name):
        self.files.add(file := super().open(name))
        return file

    def open_blocks(self, name):
        self.files.add(file := super().open_blocks(name))
        return file

    def close(self, file):
        if self.files is not None:  # else its number may be another file's by now
            self.files.remove(file)
            super().close(file)

    def sync(self, file):
        pass

    def sync_folder(self):
        pass

    def leave(self):
        for file in [*self.files, self._lock_file]:
            os.close(file)
        self.files = None


@asynccontextmanager
async def spilling(data, store=None, spill=TINY, *, kind=HastyDisk, has_duties=False, memory=None):
    """Yield a client and its node. Without `has_duties`, maintenance runs only after requests."""
    place, disk = ShardPlace(0, ShardLayout(0, ("local",))), kind(data)
    duties = NodeConfig(WriteAheadLog(DataDir(disk, place), syncs_always=False), spill=spill)
    node = Node(
        place, store and open_store(store), memory or MemoryBudget(sys.maxsize), None, duties
    )
    running = []
    try:
        await node.lifecycle.recover()
        if has_duties:
            jobs = node.shard.storage.maintenance.run(), node.snapshotter.snapshot_loop()
            running = list(map(asyncio.create_task, jobs))
        with mock.patch.object(
            Dialer, "dial", return_value=Cluster([LocalLink(node)], RetryPolicy())
        ):
            ps = await sw.connect("local")
        async with ps:
            yield ps, node
    finally:
        for task in running:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
        disk.leave()


def files_of(data):
    return sorted(data.glob("rows-*"))


async def evict_all(node):
    await node.shard.storage.maintenance.evictor.evict_to(0)


async def scanned(table):
    pages = [page async for page in table.scan(page_rows=500)]
    keys = np.concatenate([np.empty(0, np.uint64), *(page.keys for page in pages)])
    rows = np.concatenate([np.empty((0, table.spec.dim), "f4"), *(page.rows for page in pages)])
    return np.sort(keys), rows[np.argsort(keys)]


async def facts_of(table):
    stats = await table.stats()
    return await table.digest(), stats.rows, stats.waiting, stats.short_rows


async def do_step(table, step, key_count=3000):
    """One seeded operation, whose answer it returns. Gradients depend on what was pulled."""
    rng, spec = np.random.default_rng(step), table.spec
    keys = rng.integers(key_count, size=rng.choice([1, 40, 700])) * 7919
    kind = rng.choice(
        ["push", "set", "delete", "contains", "shrink"], p=[0.7, 0.08, 0.1, 0.08, 0.04]
    )
    if kind == "set":
        return await table.set(keys, rng.normal(size=(keys.size, spec.dim)))
    if kind == "delete":
        return await table.delete(keys[:200])
    if kind == "contains":
        return (await table.contains(keys)).tobytes()
    if kind == "shrink" and spec.counts:
        return await table.shrink()
    rows = await table.pull(keys, counts=bool(spec.counts))
    seen = {"clicks": rng.integers(2, size=keys.size)} if spec.counts else {}
    await table.push(keys, np.sin(rows[:, -spec.dim :] + step), **seen)
    return rows.tobytes()


class SpillingShards(Shards):
    """Real processes, each with its own folder under `data`."""

    def __init__(self, count, data, store=None, flags=(), **options):
        self.data, self.more_flags = data, ["--spill", *flags]
        super().__init__(count, store, **options)

    def start(self, *shards, wait=True):
        for shard in shards:
            self.flags = [f"--data-dir={self.data / str(shard)}", *self.more_flags]
            super().start(shard, wait=False)
        for shard in shards if wait else ():
            wait_for(lambda shard=shard: self._is_ready(shard))
