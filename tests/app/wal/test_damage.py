"""Damage stays within its table, and blocks no drop, load or save of another."""

import asyncio

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol.shard_requests import MarkLoss
from shardwell_server.checkpoints import channels
from shardwell_server.coordinator.schedule import SaveSchedule
from shardwell_server.stores.folder import FolderStore
from shardwell_server.wal.disk import Disk
from shardwell_server.wal.entry_file import EntryFile
from support.errors import raises_code
from support.spill import evict_all, files_of, spilling

pytestmark = pytest.mark.anyio

KEYS = np.arange(2000)
ONES = np.ones((KEYS.size, 16), np.float32)


def flip(path, offset):
    with path.open("r+b") as file:
        byte = file.read()[offset]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def end_of_entry(path, is_wanted):
    with EntryFile(Disk(path.parent), path.name) as file:
        return next(file.end for entry in file.entries() if is_wanted(entry.record))


async def two_tables(ps, node):
    """Fill `bad` and then `good` with ones, and save them."""
    for name in "bad", "good":
        await (await ps.create_table(sw.SparseSpec(name, 16, sw.Sum()))).set(KEYS, ONES)
        if node.status.describe().spills:
            await evict_all(node)
    await ps.save("saved")


async def rows(ps, name):
    return set((await (await ps.table(name)).pull(KEYS)).flat)


async def require_only_bad_is_lost(ps, good_rows):
    assert [name for name, stats in (await ps.tables()).items() if stats.problem] == ["bad"]
    for attempt in ps.table("bad"), ps.save("all"):
        with raises_code("table_lost", sw.ClusterError):
            await attempt
    assert await rows(ps, "good") == good_rows
    assert (await ps.save("healthy", tables=["good"])).tables == {"good": KEYS.size}


@pytest.mark.parametrize("spill", [{}, {"spill": None}], ids=["on", "off"])
async def test_a_push_that_meets_a_damaged_block_is_replayed_on_its_other_table(tmp_path, spill):
    folders = tmp_path / "data", tmp_path / "store"
    async with spilling(*folders) as (ps, node):
        await two_tables(ps, node)
        await node.snapshotter.take_snapshot()
        oldest = files_of(folders[0])[0]
        await ps.push(dict.fromkeys(("bad", "good"), (KEYS, ONES)))
    flip(oldest, 100)
    for takes_snapshot in False, True, False:  # the loss is found again, and then remembered
        async with spilling(*folders, **spill) as (ps, node):
            await require_only_bad_is_lost(ps, {2})
            if takes_snapshot:
                await node.snapshotter.take_snapshot()
    async with spilling(*folders, **spill) as (ps, _):
        await ps.load("saved", tables=["bad"])
    async with spilling(*folders, **spill) as (ps, _):
        assert (await rows(ps, "bad"), await rows(ps, "good")) == ({1}, {2})


@pytest.mark.parametrize("remedy", ["load", "drop", "accept"])
@pytest.mark.parametrize("file", ["log", "snapshot"])
async def test_damaged_rows_in_a_log_or_a_snapshot_cost_only_their_table(tmp_path, file, remedy):
    folders = tmp_path / "data", tmp_path / "store", None
    async with spilling(*folders) as (ps, node):
        await two_tables(ps, node)
        if file == "snapshot":
            await node.snapshotter.take_snapshot()
        await (await ps.table("bad")).set([0], 5 * ONES[:1])
        await (await ps.table("good")).push(KEYS, ONES)
        await node.pipeline.wal.sync()
    (path,) = folders[0].glob(f"{file}-*")
    flip(path, end_of_entry(path, lambda r: hasattr(r, "bundle") or hasattr(r, "keys")) - 999)
    async with spilling(*folders) as (ps, _):
        await require_only_bad_is_lost(ps, {2})
        remedies = {"load": ps.load_table, "drop": ps.drop_table, "accept": ps.accept_loss}
        await remedies[remedy]("bad", *(["saved"] if remedy == "load" else []))
    async with spilling(*folders) as (ps, _):
        expected = {"load": {"bad": KEYS.size}, "drop": {}, "accept": {"bad": 1}}[remedy]
        assert (await ps.save("all")).tables == expected | {"good": KEYS.size}


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("remedy", ["load", "drop"])
async def test_a_merge_that_meets_damage_holds_up_nothing_else(tmp_path, remedy, restarts):
    folders = tmp_path / "data", tmp_path / "store"

    async def recover(ps, node):
        await (await ps.table("good")).push(KEYS, ONES)  # its half of the merge has been committed
        assert await rows(ps, "good") == {2}
        await ps.save("healthy", tables=["good"])
        await ps.load_table("good", "healthy", into="copy")
        await ps.load_table("good", "saved", into="copy", merge=True)
        with pytest.raises(sw.ShardwellError):
            await ps.load("saved", tables=["bad"], merge=True)
        await (ps.load("saved", tables=["bad"]) if remedy == "load" else ps.drop_table("bad"))
        await node.coordinator.transactions.finish_pending()
        assert not node.shard.catalog.staged
        assert (await rows(ps, "copy"), await rows(ps, "good")) == ({1}, {2})
        assert len((await ps.save("all")).tables) == 2 + (remedy == "load")

    async with spilling(*folders) as (ps, node):
        await two_tables(ps, node)
        await node.snapshotter.take_snapshot()
        flip(files_of(folders[0])[0], 100)
        with pytest.raises(sw.PartialWriteError):
            await ps.load("saved", merge=True)
        assert files_of(folders[0])[0].name in (await ps.tables())["bad"].problem
        if not restarts:
            await recover(ps, node)
    if restarts:
        async with spilling(*folders) as (ps, node):
            await recover(ps, node)


async def test_a_half_merged_table_is_neither_saved_nor_served_as_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwell_server.coordinator.table_jobs.STEP_ROWS", 100)
    async with spilling(tmp_path / "data", tmp_path / "store") as (ps, node):
        await two_tables(ps, node)
        run = files_of(tmp_path / "data")[0]

        def damage_after_the_first_step(record):
            if getattr(record, "start", 0):
                run.write_bytes(bytes(run.stat().st_size))

        node.pipeline.check_record = damage_after_the_first_step
        with pytest.raises(sw.PartialWriteError):
            await ps.load("saved", tables=["bad"], merge=True)
        with raises_code("shards_disagree", sw.ClusterError):
            await ps.save("half")
        flip(min((tmp_path / "store").glob("saved/*/table0-*")), 999)
        with raises_code("checkpoint_damaged", sw.CheckpointError):
            await ps.load("saved", tables=["bad"])  # which gives up the merge, and then fails
        await require_only_bad_is_lost(ps, {1})


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["lost writes", "damaged block", "stuck merge"])
async def test_scheduled_saves_go_on_for_the_healthy_tables(tmp_path, fault):
    schedule = SaveSchedule(1, "auto", keep=2, channel="prod")
    async with spilling(tmp_path / "data", tmp_path / "store") as (ps, node):
        await two_tables(ps, node)
        assert await schedule.save_all(node.cluster) == []
        whole = (await ps.checkpoints())[-1].name
        if fault == "lost writes":
            await node.pipeline.commit(MarkLoss("a test", ["bad"], []))
        else:
            flip(files_of(tmp_path / "data")[0], 100)
        if fault == "stuck merge":
            with pytest.raises(sw.PartialWriteError):
                await ps.load("saved", tables=["bad"], merge=True)
        for _ in range(4):
            await asyncio.sleep(0.002)  # names have milliseconds
            await (await ps.table("good")).push(KEYS, ONES)
            assert len(await schedule.save_all(node.cluster)) == 1  # which fires the alert
        _, kept, *partial = await ps.checkpoints()
        assert [list(each.tables) for each in partial] == [["good"]] * 2
        releases = channels.read(FolderStore(tmp_path / "store"), "prod").releases
        assert [release.name for release in releases] == [kept.name] == [whole]
        await ps.load(whole)
        await ps.load(partial[-1].name)
        assert (await rows(ps, "bad"), await rows(ps, "good")) == ({1}, {5})
        assert await schedule.save_all(node.cluster) == []


async def test_an_empty_file_in_place_of_a_lost_one_lets_its_table_be_loaded(tmp_path):
    folders = tmp_path / "data", tmp_path / "store"
    async with spilling(*folders) as (ps, node):
        await two_tables(ps, node)
        await node.snapshotter.take_snapshot()
    (lost := files_of(folders[0])[0]).unlink()
    with pytest.raises(sw.ShardwellError, match="an empty file"):
        async with spilling(*folders):
            pass
    lost.touch()
    async with spilling(*folders) as (ps, _):
        await ps.load("saved", tables=["bad"])
        assert await rows(ps, "bad") == await rows(ps, "good") == {1}
