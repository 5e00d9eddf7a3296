"""Flipped bits, old folders and stuck changes: seeded runs, and some cases staged one by one."""

import asyncio
import copy
from collections import Counter

import numpy as np
import pytest

import shardwell as sw
from shardwell_server.coordinator.witness import LogWitness
from shardwell_server.shard.maintenance import SpillConfig
from shardwell_server.wal import recovery
from simulation.remedy import remedy_run
from simulation.test_scenes import KEYS, SPEC, before, lose_disk, pair_of, push, pushes, scene
from simulation.world import BrokenPromiseError
from support.errors import raises_code

SPILL = {"spill": SpillConfig(cache_bytes=3000)}


@pytest.mark.slow
def test_the_remedy_brings_the_cluster_back_after_any_faults():
    counts = sum((remedy_run(seed)[0] for seed in range(16)), Counter())
    flips = {f"flipped bit in {file}" for file in ("log", "snapshot", "rows", "the store")}
    assert {*flips, "old copy", "folder moved away", "the ledger was refused"} <= set(counts)


async def _notice_nothing(*_):
    pass


def _give_up(shard, entry, error):
    raise error


BUGS = {
    "an old copy passes": ((LogWitness, "_record_loss", _notice_nothing), "ledger was served"),
    "a damaged run stops a start": ((recovery, "_loss_of_rows", _give_up), "no way on"),
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_it_finds_a_bug_that_is_put_back(bug, monkeypatch):
    patch, symptom = BUGS[bug]
    monkeypatch.setattr(*patch)
    with pytest.raises(BrokenPromiseError, match=symptom):
        for seed in range(100):
            remedy_run(seed, spills="run" in bug, has_replicas=False)


def copy_folder(machine):
    return copy.deepcopy(machine.drive.names)


def put_back(machine, names, down_s=0.1):
    machine.kill(down_s)
    machine.drive.names, machine.drive.histories = names, [dict(names)]


async def require_refused(world):
    """Both by a client that knows nothing, and in what the cluster says about the table."""
    async with world.connect() as stranger:
        with pytest.raises(sw.ClusterError, match="old copy"):
            await stranger.table("t")
        assert "old copy" in (await stranger.tables())["t"].problem


async def load(world, name):
    await world.ps.load(name)
    world.table = await world.ps.table("t")


@scene(shards=3)
async def test_any_shard_s_old_folder_is_noticed_when_the_whole_cluster_restarts(world):
    for machine in world.machines:
        old = copy_folder(machine)
        await push(world)
        await world.ps.save("good")
        expected = await pushes(world)
        await asyncio.sleep(3)
        for other in world.machines:
            other.lose_power(world.rng.uniform(0.1, 3))
        put_back(machine, old)
        await require_refused(world)
        machine.kill()  # which does not make it forget
        await require_refused(world)
        await load(world, "good")
        assert await pushes(world) == expected


@scene(shards=2)
async def test_no_shard_serves_a_table_that_another_has_from_an_old_folder(world):
    old = copy_folder(world.machines[1])
    await push(world)
    await asyncio.sleep(2)
    put_back(world.machines[1], old)
    await asyncio.sleep(3)
    with raises_code("table_lost", sw.ClusterError):
        await world.table.pull([0])
    await world.ps.accept_loss("t")
    assert (await world.table.pull([0, 1])).tolist() == [[2], [1]]
    world.machines[1].kill()
    await push(world)  # although this client still knows of the write that was lost
    assert await pushes(world) == {2, 3}


@scene(shards=1)
async def test_the_client_of_a_single_shard_notices_one_lost_write(world):
    old = copy_folder(machine := world.machines[0])
    await push(world)
    put_back(machine, old)
    with raises_code("table_lost", sw.ClusterError):
        await pushes(world)
    await require_refused(world)


async def push_as_a_stranger(world, count):
    async with world.connect() as stranger:
        table = await stranger.table("t")
        for _ in range(count):
            await table.push([10_000], [[1]])


@pytest.mark.parametrize("is_of_same_process", [False, True])
def test_a_client_notices_after_the_old_copy_has_overtaken_its_write(is_of_same_process):
    @scene(shards=1)
    async def story(world):
        old = copy_folder(machine := world.machines[0])
        if not is_of_same_process:
            machine.kill()
        await push(world)
        put_back(machine, old)
        for _ in range(2):
            await push_as_a_stranger(world, 5)
            machine.kill()
        with raises_code("table_lost", sw.ClusterError):
            await pushes(world)

    story()


@pytest.mark.parametrize("fault", [None, "full", "sync"])
def test_an_idle_client_finds_no_loss_after_many_restarts(fault):
    @scene(shards=2)
    async def story(world):
        machine = world.machines[0]
        for count in range(2, 5):
            machine.kill()
            machine.drive.fault = fault  # so that the start cannot be stored at first
            await asyncio.sleep(3)
            machine.drive.fault = None
            await push(world)
            for writes in 0, 2, 2:
                machine.lose_power()
                await push_as_a_stranger(world, writes)
            assert await pushes(world) == {count}

    story()


@pytest.mark.parametrize("restarts", [False, True])
def test_a_client_that_returns_late_does_not_condemn_what_was_loaded_since(restarts):
    @scene(shards=1)
    async def story(world):
        old = copy_folder(machine := world.machines[0])
        for _ in range(30):  # more records than the load writes
            await push(world)
        await world.ps.save("good")
        put_back(machine, old)
        async with world.connect() as operator:
            await operator.load("good")
        if restarts:
            machine.kill()
        world.table = await world.ps.table("t")
        assert await pushes(world) == {31}

    story()


@scene(shards=2, syncs_always=False)
async def test_the_last_second_that_a_power_loss_may_take_is_no_old_copy(world):
    for machine in world.machines * 3:
        await push(world)
        machine.lose_power()
        await asyncio.sleep(3)
    assert (await world.ps.tables())["t"].problem is None


@pytest.mark.parametrize(
    ("shards", "resized", "number"), [(2, 3, 1), (2, 3, 0), (1, 2, 0), (3, 2, 1), (3, 2, 2)]
)
def test_a_load_mends_a_folder_from_before_a_resize(shards, resized, number):
    @scene(shards=shards, spares=1)
    async def story(world):
        dense = await world.ps.create_table(sw.DenseSpec("dense", (500,)))
        old = copy_folder(world.machines[number])
        await world.ps.resize(resized)
        await push(world)
        await world.ps.save("good")
        digest = await dense.digest()
        await asyncio.sleep(2)
        put_back(world.machines[number], old)
        await asyncio.sleep(3)
        if number < resized:
            await require_refused(world)
            await load(world, "good")
        await world.ps.resize(shards)
        assert await pushes(world) == {2}
        assert await (await world.ps.table("dense")).digest() == digest

    story()


@scene(shards=2)
async def test_a_load_works_after_the_only_shard_that_a_resize_left_has_lost_its_folder(world):
    await world.ps.resize(1)
    await world.ps.save("good")
    lose_disk(world.machines[0])  # and it restarts with the flags of two shards
    await asyncio.sleep(12)
    await load(world, "good")
    assert await pushes(world) == {1}


@scene(shards=2)
async def test_an_old_shard_0_does_not_repeat_the_drop_that_it_was_making(world):
    copies = []
    before(
        world.machines[1], "request DropPart", lambda: copies.append(copy_folder(world.machines[0]))
    )
    await world.ps.drop_table("t")
    await world.ps.create_table(SPEC)
    await asyncio.sleep(2)
    put_back(world.machines[0], copies[0])
    await asyncio.sleep(5)
    assert "t" in world.machines[1].node.shard.catalog.tables


def flip_in_last_push(machine):
    log = machine.drive.names[max(name for name in machine.drive.names if name.startswith("log-"))]
    log.cached[log.cached.rindex(b"PushBundle") + 999] ^= 1


@scene(shards=1, has_replicas=True)
async def test_a_damaged_replica_never_erases_the_intact_one(world):
    for damaged in 1, 0:
        pair, expected = pair_of(world), await pushes(world)
        pair[damaged].kill()
        pair[1 - damaged].kill(30)
        flip_in_last_push(pair[damaged])
        await asyncio.sleep(1)
        assert await pushes(world) == expected
        await world.until_whole()
        await push(world)


async def evict_all(machine):
    await machine.node.shard.storage.maintenance.evictor.evict_to(0)


def flip_in_runs(machine):
    for name, inode in machine.drive.names.items():
        if name.startswith("rows-"):
            inode.cached[99] ^= 1


async def other_table(world):
    table = await world.ps.create_table(sw.DenseSpec("other", (500,), sw.Sum(), sw.Zeros()))
    await table.push(np.ones(500))
    return table


@scene(shards=1, has_replicas=True, duties=SPILL)
async def test_a_damaged_table_does_not_keep_the_others_from_getting_a_backup(world):
    other, (primary, backup) = await other_table(world), pair_of(world)
    await evict_all(primary)
    flip_in_runs(primary)
    backup.kill()
    await asyncio.sleep(1)
    await world.until_whole()
    await world.table.push([10_000], [[1]])  # which the backup must be able to apply
    primary.kill(1000)
    assert set(await other.pull()) == {1}
    with raises_code("table_lost", sw.ClusterError):
        await pushes(world)


@pytest.mark.parametrize("remedy", ["load", "drop"])
def test_a_resize_that_cannot_clean_a_damaged_table_holds_up_nothing(remedy):
    @scene(shards=2, spares=1, duties=SPILL)
    async def story(world):
        other, machine = await other_table(world), world.machines[1]
        await world.ps.save("good")
        await evict_all(machine)
        before(machine, "request ConfirmResize", lambda: flip_in_runs(machine))
        await world.ps.resize(3)
        assert machine.node.shard.placement.stage == "cleaning"
        await other.push(np.ones(500))
        assert (await world.ps.save("healthy", tables=["other"])).tables == {"other": 8}
        await (
            world.ps.load("good", tables=["t"]) if remedy == "load" else world.ps.drop_table("t")
        )
        await world.until_settled()
        await world.ps.resize(1)
        await world.ps.load("healthy")
        assert set(await (await world.ps.table("other")).pull()) == {2}

    story()


@scene(shards=2, spares=1)
async def test_checkpoints_go_on_during_a_long_resize(world):
    await other_table(world)
    await world.ps.save("0")
    resizing, digests = asyncio.create_task(world.ps.resize(3, rows_per_second=20)), {}
    while not resizing.done():
        await push(world)
        name, started_at = str(len(digests) + 1), world.now
        saved = await world.ps.save(name, base=str(len(digests)))
        assert saved.tables == {"other": 8, "t": KEYS.size}
        assert world.now - started_at < 3
        digests[name] = await world.table.digest()
        await asyncio.sleep(1)
    await resizing
    assert len(digests) > 10
    for name, digest in digests.items():
        await load(world, name)
        assert await world.table.digest() == digest


@scene(shards=2, spares=1, peer_deadline_s=3)
async def test_a_save_goes_on_while_a_full_disk_keeps_a_resize_from_being_undone(world):
    drive = world.machines[1].drive
    before(world.machines[1], "request CopyRows", lambda: setattr(drive, "fault", "full"))
    with raises_code("disk_full", sw.DiskFullError):
        await world.ps.resize(3)
    assert (await world.ps.save("a")).tables == {"t": KEYS.size}
    drive.fault = None
    await world.until_settled()
    await load(world, "a")
    assert await pushes(world) == {1}


@pytest.mark.parametrize("fault", ["dies", "is full"])
def test_a_resize_whose_spare_fails_for_good_lets_a_drop_and_a_load_through(fault):
    @scene(shards=2, spares=1, peer_deadline_s=3)
    async def story(world):
        await world.ps.save("good")
        await other_table(world)
        resizing, spare = (
            asyncio.create_task(world.ps.resize(3, rows_per_second=20)),
            world.machines[2],
        )
        await asyncio.sleep(2)
        if fault == "dies":
            spare.kill(10_000)
        else:
            spare.drive.fault = "full"
        await asyncio.wait_for(world.ps.drop_table("other"), 15)
        await asyncio.wait_for(load(world, "good"), 15)
        assert await pushes(world) == {1}
        with pytest.raises(sw.ShardwellError):
            await resizing

    story()
