"""Faults that are staged one by one in the simulator, each for one promise of docs/recovery.md."""

import asyncio
import tempfile
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import save_file

import shardwell as sw
from simulation.network import API
from simulation.world import Settings, simulate
from support.errors import raises_code

SPEC = sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros())
KEYS = np.arange(600)


def scene(**settings):
    """The test is a story. It gets the world, and a client with a table that has had one push."""

    def decorate(test):
        async def story(world):
            await world.until_whole()
            async with world.connect(deadline_s=60) as world.ps:
                world.table = await world.ps.create_table(SPEC)
                await push(world)
                await asyncio.sleep(1.5)
                await test(world)

        def run():  # pytest cannot put a mark on a lambda
            simulate(story, Settings(**settings))

        return run

    return decorate


async def push(world):
    await world.table.push(KEYS, np.ones((KEYS.size, 1)))


async def pushes(world):
    return set((await world.table.pull(KEYS)).flat)


def pair_of(world, shard=0):
    primary = world.primary_of(shard)
    return primary, world.pairs[shard][primary.replica - 1]


def cut_off_the_primary(world, shard):
    """From the Lease and from the backup, which it gives. Clients and other shards reach it."""
    old, new = pair_of(world, shard)
    world.network.cuts += [(old.name, API), (old.name, new.name), (new.name, old.name)]
    return new


def lose_disk(machine, down_s=0.1):
    machine.kill(down_s)
    machine.drive.delete_folder()


def before(machine, step, action):
    def on_step(what):
        if what == step:
            machine.on_steps.remove(on_step)
            action()

    machine.on_steps.append(on_step)


@scene(shards=1)
async def test_after_a_failed_sync_no_write_is_acknowledged_until_a_snapshot_is_safe(world):
    (machine,) = world.machines
    machine.drive.fault = "sync"
    pushing = asyncio.create_task(push(world))
    await asyncio.sleep(10)
    assert not pushing.done()
    assert machine.node.failures["disk_failed"] > 0
    with raises_code("disk_failed", sw.DiskFullError, match="Input/output error"):
        await push(world)
    assert await pushes(world) == {2}  # pulls go on
    machine.drive.fault = None
    await pushing
    machine.lose_power()
    assert await pushes(world) == {2}


async def change_while_syncs_fail(world, change):
    """A power loss could erase shard 0's record, so no other shard may act on it yet."""
    coordinator, other = world.machines
    tables_before = set(other.node.shard.catalog.tables)
    coordinator.drive.fault = "sync"
    changing = asyncio.create_task(change)
    await asyncio.sleep(10)
    assert set(other.node.shard.catalog.tables) == tables_before
    coordinator.drive.fault = None
    await changing


@scene(shards=2)
async def test_a_create_reaches_no_shard_before_its_transaction_is_durable(world):
    await change_while_syncs_fail(world, world.ps.create_table(SPEC.with_changes({"name": "new"})))
    assert (await world.ps.tables())["new"].problem is None


@scene(shards=2)
async def test_a_drop_reaches_no_shard_before_its_transaction_is_durable(world):
    await change_while_syncs_fail(world, world.ps.drop_table("t"))
    assert not await world.ps.tables()


@scene(shards=1, syncs_always=False)
async def test_a_deleted_folder_is_written_again_even_on_an_idle_shard(world):
    (machine,) = world.machines
    machine.drive.delete_folder()
    await asyncio.sleep(3)
    assert machine.node.failures["disk_failed"] == 1
    machine.lose_power()
    assert await pushes(world) == {1}


@scene(shards=1)
async def test_a_torn_sync_mark_does_not_make_a_reused_log_file_look_damaged(world):
    (machine,) = world.machines
    for _ in range(2):
        for _ in range(3):
            await push(world)
        await machine.node.snapshotter.take_snapshot()
    machine.kill()
    machine.drive.names["synced"].write(b"torn", 0)
    assert await pushes(world) == {7}


@scene(shards=2)
async def test_a_store_that_is_away_fails_saves_and_not_a_restart(world):
    world.machines[1].is_store_away = True
    world.machines[1].kill()
    await push(world)
    with pytest.raises(sw.CheckpointError):
        await world.ps.save("a")
    world.machines[1].is_store_away = False
    assert (await world.ps.save("a")).tables == {"t": KEYS.size}


@scene(shards=1)
async def test_a_shard_whose_first_sync_failed_takes_writes_once_the_disk_does(world):
    (machine,) = world.machines
    machine.kill()
    before(machine, "truncate", lambda: setattr(machine.drive, "fault", "sync"))  # the log's end
    assert await pushes(world) == {1}
    assert machine.node.pipeline.wal.is_broken
    machine.drive.fault = None
    await asyncio.sleep(10)
    await push(world)
    machine.lose_power()
    assert await pushes(world) == {2}


@scene(shards=1)
async def test_a_load_that_took_effect_is_not_refused_when_it_is_retried(world):
    (machine,) = world.machines
    await world.ps.save("a")
    await push(world)

    def lose_the_answer_and_the_store():
        machine.is_store_away = True
        machine.kill()

    before(machine, "answer Load", lose_the_answer_and_the_store)
    with pytest.raises(sw.PartialWriteError, match="'a' was loaded, but"):
        await world.ps.load("a")
    world.table = await world.ps.table("t")
    assert await pushes(world) == {1}


@scene(shards=1, has_replicas=True)
async def test_a_handover_to_a_backup_that_has_just_died_does_not_strand_the_lease(world):
    primary, backup = pair_of(world)
    before(backup, "request Nudge", lambda: lose_disk(backup, 1000))
    primary.terminate()
    await world.until(lambda: world.leases.states[0].holder == "", "it has handed over")
    await push(world)
    assert world.primary_of(0) is primary
    assert await pushes(world) == {2}


@scene(shards=1, has_replicas=True)
async def test_a_backup_that_refuses_its_copy_is_sent_few_until_it_restarts(world):
    primary, backup = pair_of(world)
    snapshots = primary.node.snapshotter
    with patch.object(snapshots, "begin_snapshot", wraps=snapshots.begin_snapshot) as cut:
        backup.drive.fault = "full"
        await push(world)
        await asyncio.sleep(150)
    assert 5 < cut.call_count < 15
    backup.drive.fault = None
    backup.kill(1)
    await asyncio.sleep(5)
    assert primary.node.status.replica_status.in_step


@scene(shards=1, has_replicas=True)
async def test_a_lease_that_is_deleted_under_a_primary_comes_back(world):
    del world.leases.states[0]
    await push(world)
    await asyncio.sleep(3)
    await world.until_whole()
    world.primary_of(0).kill(1000)
    assert await pushes(world) == {2}


@scene(shards=1, has_replicas=True)
async def test_replicas_that_both_lost_their_disks_wait_and_say_what_to_do(world):
    for machine in world.machines:
        lose_disk(machine)
    await asyncio.sleep(30)
    assert world.primary_of(0) is None
    assert sum("delete the shard's Lease" in line for line in world.history) == 2
    del world.leases.states[0]
    await world.until_whole()
    with raises_code("table_lost", sw.ClusterError):
        await push(world)


@scene(shards=1, has_replicas=True)
async def test_deleting_the_lease_helps_a_backup_that_was_left_with_half_a_copy(world):
    if world.primary_of(0).replica == 0:  # which would win a tie
        world.primary_of(0).terminate()
        await asyncio.sleep(1)
        await world.until_whole()
    primary, backup = pair_of(world)
    before(backup, "create snapshot.draft", lambda: lose_disk(primary))
    backup.kill()
    await asyncio.sleep(20)
    assert not backup.log.data_dir.is_complete
    del world.leases.states[0]
    await world.until_whole()


@pytest.mark.slow
@scene(shards=2, has_replicas=True, syncs_always=False)
async def test_a_change_to_the_cluster_survives_a_power_cut_of_every_replica(world):
    for count in (1, 2) * 3:
        await world.ps.resize(count)
        for machine in world.machines:
            machine.lose_power()
        assert await pushes(world) == {1}
        await world.until_whole()
        await world.until_settled()
        assert len(await world.ps.shards()) == count


@pytest.mark.slow
@scene(shards=3, peer_deadline_s=3)
async def test_a_retired_shard_that_misses_two_resizes_does_not_serve_again(world):
    last, cuts = world.machines[2], world.network.cuts
    async with world.connect() as unaware:
        table = await unaware.table("t")
        apart = [("shard-0a", last.name), (last.name, "shard-0a")]
        before(last, "request EndResize", lambda: (last.kill(), cuts.extend(apart)))
        await world.ps.resize(2)
        await world.ps.resize(1)
        cuts.clear()
        await asyncio.sleep(15)
        await table.push(KEYS, np.ones((KEYS.size, 1)))
    assert await pushes(world) == {2}
    await world.ps.resize(3)
    assert await pushes(world) == {2}


@pytest.mark.slow
@scene(shards=2, spares=1, has_replicas=True)
async def test_a_replaced_primary_of_shard_0_cannot_talk_a_shard_out_of_a_resize(world):
    new = cut_off_the_primary(world, 0)
    await push(world)
    second = world.primary_of(1)
    # Between its last word and the commit, shard 1 fails over and asks about the resize.

    def hold_up():
        new.process.is_paused = True
        second.terminate()

    before(second, "answer ConfirmResize", hold_up)
    resizing = asyncio.create_task(world.ps.resize(3))
    await world.until(lambda: new.process.is_paused, "the resize is about to commit")
    await asyncio.sleep(2.5)
    new.process.resume()
    await resizing
    world.network.cuts.clear()
    await world.until_settled()
    assert [shard.shards for shard in await world.ps.shards()] == [3, 3, 3]
    assert await pushes(world) == {2}


@scene(shards=2, has_replicas=True)
async def test_a_replaced_primary_of_another_shard_does_not_get_a_table_fenced(world):
    cut_off_the_primary(world, 1)
    table = await world.ps.create_table(SPEC.with_changes({"name": "later"}))
    world.primary_of(0).terminate()
    await asyncio.sleep(10)
    await table.push(KEYS, np.ones((KEYS.size, 1)))


@scene(shards=1, has_replicas=True)
async def test_a_request_that_waits_while_its_primary_becomes_the_backup_is_sent_again(world):
    (old, new), cuts = pair_of(world), world.network.cuts
    cuts.append((old.name, API))
    await world.until(lambda: new.node.availability.is_primary(), "the backup has taken over")
    old.node.shard.ownership.throttle.block_all()  # as for a resize
    cuts.clear()
    assert await pushes(world) == {1}


@scene(shards=2, has_replicas=True)
async def test_an_order_does_not_wait_for_ever_at_a_primary_that_was_cut_off(world):
    before(world.primary_of(1), "request DropPart", lambda: cut_off_the_primary(world, 1))
    await asyncio.wait_for(world.ps.drop_table("t"), 20)


@scene(shards=1, has_replicas=True)
async def test_ranks_do_not_wait_for_each_other_at_two_replicas(world):
    async with (
        world.connect() as other,
        sw.Member(world.ps, "g", 0, 2) as first,
        sw.Member(other, "g", 1, 2) as second,
    ):
        cut_off_the_primary(world, 0)
        await push(world)  # which takes only the first rank to the new primary
        await asyncio.wait_for(asyncio.gather(first.barrier(), second.barrier()), 20)


@scene(shards=2, spares=1)
async def test_a_push_that_a_resize_cuts_in_two_is_never_said_to_have_changed_nothing(world):
    async with world.connect() as unaware:
        table = await unaware.table("t")
        await world.ps.resize(3)
        world.machines[2].drive.fault = "full"
        # Shard 0 still owns key 0, and takes it. Key 5 is refused by shard 1, and then by shard 2.
        with pytest.raises(sw.PartialWriteError):
            await table.push([0, 5], [[1], [1]])
    assert (await world.table.pull([0, 5])).tolist() == [[2], [1]]


@pytest.mark.slow
@scene(shards=2, spares=1)
async def test_an_incremental_save_after_a_resize_there_and_back_loads_on_any_count(world):
    for there in 1, 3:
        await world.ps.save("a")
        await world.ps.resize(there)
        await world.table.delete([there])
        await world.ps.resize(2)
        digest = await world.table.digest()
        await world.ps.save("b", base="a")
        for count in 1, 3, 2:
            await world.ps.resize(count)
            await world.ps.load("b")
            assert await world.table.digest() == digest


async def import_rows(world):
    with tempfile.TemporaryDirectory() as folder:
        save_file({"weight": np.full((KEYS.size, 1), 7, "f4")}, path := f"{folder}/t.safetensors")
        await world.ps.import_table("t", path)


@scene(shards=2, syncs_always=False)
async def test_a_power_cut_in_an_import_never_leaves_a_part_of_its_rows(world):
    before(world.machines[1], "request StageImport", world.machines[1].lose_power)
    await import_rows(world)
    assert await pushes(world) == {7}


@scene(shards=2)
async def test_an_import_that_is_undone_leaves_no_table_behind(world):
    drive = world.machines[1].drive
    before(world.machines[1], "request StageImport", lambda: setattr(drive, "fault", "full"))
    with pytest.raises(sw.DiskFullError):
        await import_rows(world)
    drive.fault = None
    await world.until_settled()
    assert list(await world.ps.tables()) == ["t"]
    assert await pushes(world) == {1}
