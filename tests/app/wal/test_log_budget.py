"""Writes that wait for a snapshot to free the log's space. test_small_disks.py has real disks."""

import asyncio
from contextlib import suppress

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol.shard_requests import LoadRows
from support.errors import raises_code
from support.spill import HastyDisk, spilling

pytestmark = pytest.mark.anyio

KEYS, ONES = np.arange(1000, dtype=np.uint64), np.ones((1000, 128), np.float32)


class TightDisk(HastyDisk):
    def free_bytes(self):
        return (4 << 20) - sum(path.stat().st_size for path in self.path.iterdir())


async def test_a_write_that_waits_for_a_snapshot_does_not_outlast_the_snapshotter(tmp_path):
    async def load_rows():
        (chunk,), _ = node.shard.catalog.tables["t"].chunks_of(KEYS)
        for _ in range(10):
            await node.pipeline.commit(LoadRows("t", False, *chunk, None, False))

    async with spilling(tmp_path, spill=None, kind=TightDisk) as (ps, node):
        await (await ps.create_table(sw.SparseSpec("t", 128, sw.Sum()))).set(KEYS, ONES)
        async with node.snapshotter.lock:  # as a backup's catch-up holds it
            snapshots = asyncio.create_task(node.snapshotter.snapshot_loop())
            loading = asyncio.create_task(load_rows())
            assert not (await asyncio.wait([loading], timeout=0.3))[0]
            snapshots.cancel()
            with suppress(asyncio.CancelledError):
                await snapshots
            with raises_code("disk_full", sw.DiskFullError):
                await asyncio.wait_for(loading, 60)


@pytest.mark.parametrize("remedy", ["drop", "delete"])
async def test_a_drop_or_delete_frees_a_disk_that_another_program_has_filled(tmp_path, remedy):
    class SharedDisk(HastyDisk):
        size_bytes = 1 << 30

        def free_bytes(self):
            return self.size_bytes - sum(path.stat().st_size for path in self.path.iterdir())

    data, keys = tmp_path / "data", np.arange(8 * KEYS.size)
    async with spilling(data, tmp_path / "store", None, kind=SharedDisk) as (ps, node):
        await (await ps.create_table(sw.SparseSpec("small", 128))).set(KEYS, ONES)
        await ps.save("saved")
        big = await ps.create_table(sw.SparseSpec("big", 128))
        await big.set(keys, np.tile(ONES, (8, 1)))
        await node.snapshotter.take_snapshot()
    (data / "spare").unlink(missing_ok=True)
    SharedDisk.size_bytes = sum(path.stat().st_size for path in data.iterdir()) + (5 << 18)
    async with spilling(data, tmp_path / "store", None, kind=SharedDisk) as (ps, node):
        snapshots = asyncio.create_task(node.snapshotter.snapshot_loop())
        with raises_code("disk_full", sw.DiskFullError):
            await ps.load("saved")
        await (ps.drop_table("big") if remedy == "drop" else (await ps.table("big")).delete(keys))
        await ps.load("saved")
        assert set((await (await ps.table("small")).pull(KEYS)).flat) == {1}
        snapshots.cancel()
