"""After a purge, no file of a data folder has a deleted row, and the folder still recovers."""

import asyncio
import errno
import itertools
import shutil
from contextlib import suppress

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol.routes import NAMESPACE_HEADER
from shardwell.protocol.shard_requests import PurgePart
from shardwell.protocol.version import PROTOCOL_HEADER, PROTOCOL_VALUE
from shardwell_server.shard.maintenance import SpillConfig
from shardwell_server.wal import snapshots
from support.erasure import files_with
from support.faults import Durable
from support.nodes import in_process
from support.readers import reading
from support.shards import http
from support.spill import TINY, HastyDisk, do_step, evict_all, spilling

SPEC = sw.SparseSpec("t", 8, sw.AdaGrad())
KEYS = np.arange(3000)
ROWS = np.random.default_rng(0).random((KEYS.size, 8), np.float32)
DELETED, RECREATED = KEYS[::100], KEYS[::200]


async def fill_and_delete(ps, node):
    """Leave the deleted rows in a snapshot, in the log, and in runs if the shard spills."""
    table = await ps.create_table(SPEC)
    await table.set(KEYS, ROWS)
    await node.snapshotter.take_snapshot()
    await table.set(KEYS, ROWS)
    if node.shard.storage.describe_disk():
        await evict_all(node)
    await table.delete(DELETED)
    await table.set(RECREATED, np.ones((RECREATED.size, 8)))
    return table


@pytest.mark.anyio
@pytest.mark.parametrize("later_snapshots", [0, 1, 2])
async def test_no_recycled_log_keeps_a_deleted_row(tmp_path, later_snapshots):
    async with in_process(tmp_path / "data") as (ps, node):
        table = await fill_and_delete(ps, node)
        for _ in range(later_snapshots):
            await table.set([1], ROWS[1:2])
            await node.snapshotter.take_snapshot()
        assert files_with(tmp_path, ROWS[DELETED])
        await ps.purge()
        assert files_with(tmp_path, ROWS[DELETED]) == []
        await table.push([1], ROWS[:1])
        digest = await table.digest()
        shutil.copytree(tmp_path / "data", tmp_path / "copy")
    async with in_process(tmp_path / "copy") as (ps, _):
        assert await (await ps.table("t")).digest() == digest


@pytest.mark.anyio
@pytest.mark.parametrize("restarts_with", [TINY, None], ids=["spill", "no spill"])
async def test_no_run_keeps_a_deleted_row_or_one_of_a_dropped_table(tmp_path, restarts_with):
    async with spilling(tmp_path) as (ps, node):
        await (await ps.create_table(sw.SparseSpec("dropped", 8))).set(KEYS, -ROWS)
        digest = await (await fill_and_delete(ps, node)).digest()
        await ps.drop_table("dropped")
    erased = [*ROWS[DELETED], *-ROWS[::50]]
    assert any(name.startswith("rows-") for name in files_with(tmp_path, erased))
    for _ in range(2):
        async with spilling(tmp_path, spill=restarts_with) as (ps, _):
            await ps.purge()
            assert files_with(tmp_path, erased) == []
            assert await (await ps.table("t")).digest() == digest


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_purge_that_dies_at_any_step_loses_nothing(tmp_path):
    steps, last_step = itertools.count(), -1

    class DyingDisk(HastyDisk):
        is_dead = False

    def dying(method):
        def step(disk, *arguments):
            disk.is_dead |= next(steps) == last_step
            if disk.is_dead:
                raise OSError(errno.EIO, "the process is dead")
            return method(disk, *arguments)

        return step

    for name in ("write", "truncate", "rename", "delete"):
        setattr(DyingDisk, name, dying(getattr(HastyDisk, name)))
    roomy = SpillConfig(cache_bytes=1 << 20)
    async with spilling(tmp_path / "original", spill=roomy) as (ps, node):
        digest = await (await fill_and_delete(ps, node)).digest()
    for number in itertools.count():
        data, last_step = shutil.copytree(tmp_path / "original", tmp_path / str(number)), -1
        async with spilling(data, spill=roomy, kind=DyingDisk) as (_, node):
            steps, last_step = itertools.count(), number
            with suppress(sw.ShardwellError):
                await node.link.send(PurgePart())
            has_died = next(steps) > number
        async with spilling(data, spill=roomy) as (ps, _):
            assert await (await ps.table("t")).digest() == digest
            await ps.purge()
        assert files_with(data, ROWS[DELETED]) == []
        if not has_died:
            break
    assert number > 8


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("counts", [None, sw.Counts(max_idle=1)], ids=["plain", "counted"])
async def test_purges_beside_training_change_no_result(tmp_path, monkeypatch, counts):
    monkeypatch.setattr(snapshots, "_POLL_INTERVAL_S", 0.01)
    spec = sw.SparseSpec("t", 8, sw.Adam(), counts=counts, admission=counts and sw.AdmitByCount(2))
    async with sw.connect("local", checkpoints=tmp_path / "unused") as plain:
        twin = await plain.create_table(spec)
        expected = [await do_step(twin, step) for step in range(80)], await twin.digest()
    async with spilling(tmp_path / "data", has_duties=True) as (ps, _):
        table, answers, purges = await ps.create_table(spec), [], []
        for step in range(80):
            if all(purge.done() for purge in purges):
                purges.append(asyncio.create_task(ps.purge()))
            answers.append(await do_step(table, step))
        await asyncio.gather(*purges)
        assert (answers, await table.digest()) == expected and len(purges) > 1
    async with spilling(tmp_path / "data") as (ps, _):
        assert await (await ps.table("t")).digest() == expected[1]


@pytest.mark.anyio
async def test_a_read_from_before_a_purge_brings_no_deleted_row_back(tmp_path):
    async with spilling(tmp_path) as (ps, node):
        table = await ps.create_table(SPEC)
        await table.set([1], ROWS[:1])
        await evict_all(node)
        (miss,) = node.shard.catalog.find("t").misses(np.array([1], np.uint64))
        stale = miss.read()
        await table.set([1], ROWS[1:2])
        await node.shard.storage.rewrite_runs()
        await table.delete([1])
        miss.cache.insert_fetched(miss, stale)
        assert not (await table.contains([1])).any()


@pytest.mark.anyio
async def test_a_read_only_shard_that_spills_is_purged_and_leaves_the_store_alone(tmp_path):
    disk, store = HastyDisk(tmp_path / "rows"), tmp_path / "store"
    async with sw.connect("local", checkpoints=store) as ps:
        table = await ps.create_table(SPEC)
        await table.set(KEYS[:500], ROWS[:500])
        await ps.publish((await ps.save("v0")).name)
        async with reading(store, 1, disks=[disk]) as (client, readers):
            await table.delete(DELETED)
            for number in (1, 2):
                await ps.publish((await ps.save(f"v{number}", base=f"v{number - 1}")).name)
                await readers.catch_up()
            await ps.delete_checkpoint("v0")
            assert files_with(tmp_path / "rows", ROWS[DELETED])
            await client.purge()
            assert files_with(tmp_path / "rows", ROWS[DELETED]) == []
            assert files_with(store, ROWS[DELETED])
            np.testing.assert_equal((await client.pull({"t": KEYS}))["t"], await table.pull(KEYS))
    disk.leave()


@pytest.mark.slow
def test_both_replicas_are_purged_and_a_missing_backup_is_an_error(shared_plane, tmp_path):
    flags = ["--lease-seconds=2", "--spill"]
    with (
        Durable(tmp_path, 1, shared_plane.environment, flags, has_wires=False) as cluster,
        sw.connect_sync(cluster.urls, deadline_s=60) as ps,
    ):
        table = ps.create_table(SPEC)
        table.set(KEYS, ROWS)
        table.delete(DELETED)
        holders = {name.partition("/")[0] for name in files_with(tmp_path, ROWS[DELETED])}
        assert holders == {"data-0-0", "data-0-1"}
        ps.purge()
        assert files_with(tmp_path, ROWS[DELETED]) == []
        digest = table.digest()
        cluster.restart()
        cluster.wait_until_whole()
        assert table.digest() == digest

        primary = cluster.direct(cluster.with_role(0, "primary"))
        cluster.stop(cluster.with_role(0, "backup"))
        table.delete([1])
        headers = {NAMESPACE_HEADER: b"*", PROTOCOL_HEADER: PROTOCOL_VALUE}
        refusal = http.post(f"{primary}/v1/shard/purge", json={}, headers=headers)
        assert "backup replica is not in sync" in refusal.json()["detail"]


@pytest.mark.slow
def test_the_rows_that_a_resize_has_moved_are_purged_too(tmp_path):
    with (
        Durable(tmp_path, 1, spares=1, has_wires=False) as cluster,
        sw.connect_sync(cluster.urls) as ps,
    ):
        table = ps.create_table(SPEC)
        table.set(KEYS, ROWS)
        ps.resize(cluster.all_urls)
        table.delete(deleted := KEYS[::99])
        ps.purge()
        assert files_with(tmp_path, ROWS[deleted]) == []
        digest = table.digest()
        cluster.restart()
        cluster.wait_until_whole()
        assert table.digest() == digest
