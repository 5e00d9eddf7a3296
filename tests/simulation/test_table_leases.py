"""Table leases under faults: staged one by one, and in seeded storms."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np
import pytest

import shardwell as sw
from shardwell.tables.full_rows import write_full_rows
from shardwell_server.service.recalls import RecallManager
from shardwell_server.service.writer_check import WriterCheck
from shardwell_server.shard.maintenance import SpillConfig
from simulation.clock import Process
from simulation.table_leases import KEYS, Run, lease_storm
from simulation.world import BrokenPromiseError, Settings, simulate
from support.errors import raises_code
from support.leases import CachingJob, counter_spec


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 29, 31])
def test_no_storm_breaks_a_promise(seed):
    assert lease_storm(seed)["steps"] > 0


@pytest.mark.slow
def test_nor_does_one_on_shards_that_spill():
    assert lease_storm(4, duties={"spill": SpillConfig(cache_bytes=1)})["steps"] > 0


BUGS = {
    "others may push": (WriterCheck, "_check_write", lambda *_: None),
    "a delete does not wait for its recall": (RecallManager, "_unanswered", lambda *_: []),
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_a_storm_finds_a_bug_that_is_put_in(bug, monkeypatch):
    monkeypatch.setattr(*BUGS[bug])
    with pytest.raises(BrokenPromiseError, match="the weights are"):
        for seed in range(200):
            lease_storm(seed, kinds=["partition", "late messages"], has_replicas=False)


def scene(**settings):
    """The test is a story. It gets the world, a client, and that client's table."""

    def decorate(test):
        async def story(world):
            await world.until_whole()
            async with world.connect() as ps:
                await test(world, ps, await ps.create_table(counter_spec("t")))

        def run():
            simulate(story, Settings(**settings))

        return run

    return decorate


async def running_job(world, **options):
    run = Run(world, **options)
    await world.until(lambda: run.written_steps, "the job has written")
    return run


async def weights(table):
    return set((await table.pull(KEYS)).flat)


def cut_off_clients(world, machine):
    world.network.cuts += [("client", machine.name), (machine.name, "client")]


@scene(shards=3)
async def test_a_save_has_one_step_on_all_shards_though_it_reaches_them_apart(world, ps, table):
    async def train(job):
        while True:
            await job.step()
            await job.flush()

    recalls = world.machines[2].node._recalls
    for_save = recalls.for_save

    @asynccontextmanager
    async def late(*arguments):
        await asyncio.sleep(1)
        async with for_save(*arguments):
            yield

    recalls.for_save = late
    async with world.connect() as own, CachingJob(own) as job:
        training = asyncio.create_task(train(job))
        await asyncio.sleep(0.1)
        await ps.save("one")
        training.cancel()
    await ps.load("one")
    assert len(await weights(table)) == 1


@scene()
async def test_a_restarted_job_waits_for_its_dead_predecessor_s_lease(world, ps, table):
    run = await running_job(world)
    run.process.kill()
    killed_at = world.now
    async with CachingJob(ps, holder="the heir"):
        assert 13 < world.now - killed_at < 17
        assert (await table.stats()).leased_to == "the heir"


@scene()
async def test_a_dead_job_holds_up_no_save_or_load_and_a_load_frees_its_tables(world, ps, table):
    run = await running_job(world)
    run.process.kill()
    killed_at = world.now
    await ps.save("last")
    await ps.load("last")
    async with CachingJob(ps):
        assert world.now - killed_at < 5


@scene()
async def test_all_ranks_lose_the_lease_when_one_dies(world, ps, table):
    run = await running_job(world, job="ddp", keys=range(6))
    async with CachingJob(ps, job="ddp", keys=range(6, 12)) as survivor:
        run.process.kill()
        await asyncio.sleep(18)
        with raises_code("lease_expired"):
            await survivor.step()


@scene()
async def test_a_lease_outlasts_a_longer_pause_or_outage_of_the_shards(world, ps, table):
    async with CachingJob(ps, duration_s=4) as job:
        for machine in world.machines:
            await job.step()
            machine.process.is_paused = True
            asyncio.get_running_loop().call_later(20, machine.process.resume)
            await job.flush()
            await job.step()
            machine.kill(20)
            await job.flush()
    assert await weights(table) == {4}


@scene(shards=1)
async def test_a_write_past_the_deadline_ends_the_lease(world, ps, table):
    async with world.connect(deadline_s=3) as own, CachingJob(own) as job:
        await job.step()
        cut_off_clients(world, world.machines[0])
        for work in job.flush, job.step:
            with pytest.raises(sw.UnavailableError):
                await work()
        world.network.cuts.clear()


@scene(shards=1)
async def test_a_job_that_never_answers_a_recall_loses_its_lease(world, ps, table):
    async with world.connect() as own, CachingJob(own) as job:
        await job.step()
        async with job._between_steps:
            await ps.save("without-it")
            job.lease.check()
            assert await table.delete([0]) == 0
        await asyncio.sleep(2)
        with raises_code("lease_expired"):
            await job.step()


@scene(shards=2, spares=1)
async def test_a_lease_that_ended_on_one_shard_does_not_return_in_a_resize(world, ps, table):
    run = await running_job(world, duration_s=4)
    run.process.is_paused = True
    await asyncio.sleep(3.5)
    world.machines[0].kill(0)  # which would give the job another 4 s there
    await asyncio.sleep(2.5)
    await table.set(KEYS[1::2], np.full((6, 1), -1))
    await ps.resize(1)
    run.process.resume()
    await asyncio.wait([run.task])
    assert run.error.code == "lease_expired"
    assert (await table.pull(KEYS[1::2]) == -1).all()


@scene()
async def test_a_job_paused_past_its_lease_writes_nothing_even_where_it_lingers(world, ps, table):
    async def step_sleep_and_flush():
        async with world.connect() as own, CachingJob(own, duration_s=4) as job:
            await job.step()
            process.is_paused = True
            await asyncio.sleep(0)
            await job.flush()

    task = (process := Process("job")).spawn(step_sleep_and_flush())
    await asyncio.sleep(3.5)
    world.machines[1].kill(0)  # which gives the job another 4 s there
    await asyncio.sleep(2)
    process.resume()
    with raises_code("lease_expired"):
        await task
    assert await weights(table) == {0}


@scene()
async def test_a_job_closes_promptly_though_a_shard_is_down(world, ps, table):
    async with world.connect() as own:
        await CachingJob(own).lease.acquire()
        world.machines[1].kill(20)
        killed_at = world.now
    assert world.now - killed_at < 6
    await asyncio.sleep(35)
    await table.push(KEYS, np.ones((12, 1)))


@scene(shards=1)
async def test_the_shard_refuses_a_write_back_that_outlived_its_lease(world, ps, table):
    run = await running_job(world, duration_s=4)
    run.process.kill()
    await asyncio.sleep(6)
    await table.set(KEYS, np.full((12, 1), -1))
    rows = run.job._rows.flatten()
    with raises_code("lease_expired"):
        await write_full_rows(
            ps.planner, run.job.lease._plan, np.array([12]), KEYS.astype(np.uint64), rows
        )
    assert await weights(table) == {-1}
