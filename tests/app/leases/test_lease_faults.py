"""Table leases when real processes are killed, stopped, restarted, failed over and resized."""

import asyncio
import signal
import time

import numpy as np
import pytest

import shardwell as sw
from support.errors import raises_code
from support.faults import Durable
from support.groups import new_name
from support.leases import CachingJob, counter_spec
from support.shards import Forked, Shards, wait_for
from support.spill import SpillingShards

pytestmark = [pytest.mark.slow, pytest.mark.anyio]
KEYS = np.arange(12)

TRAINER = """
import asyncio, sys
import shardwell as sw
from support.leases import CachingJob

async def train(url, namespace):
    async with sw.connect(url, namespace=namespace) as ps, CachingJob(ps, duration_s=2) as job:
        while True:
            await job.step()
            await job.flush()
            await asyncio.sleep(0.02)

try:
    asyncio.run(train(*sys.argv[1:]))
except sw.ConflictError as error:
    sys.exit(3 if error.code == "lease_expired" else 4)
"""


@pytest.fixture
def trained(clusters):
    """A table, and another process that trains it under a lease of 2 s."""
    with sw.connect_sync(clusters[2].url, namespace=new_name()) as ps:
        table = ps.create_table(counter_spec("t"))
        trainer = Forked([clusters[2].url, ps.namespace], code=TRAINER)
        try:
            wait_for(lambda: table.pull(KEYS).min() > 2)
            assert str(trainer.pid) in table.stats().leased_to
            yield table, trainer
        finally:
            trainer.kill()
            trainer.wait()
            ps.drop_table("t")


def test_the_lease_of_a_killed_trainer_ends_by_itself(trained):
    table, trainer = trained
    trainer.kill()
    wait_for(lambda: table.stats().leased_to is None)
    left = table.pull(KEYS)
    assert np.ptp(left) <= 1 and np.ptp(left[::2]) == np.ptp(left[1::2]) == 0
    table.push(KEYS, np.ones((12, 1)))
    assert (table.pull(KEYS) == left + 1).all()


def test_a_trainer_that_was_stopped_past_its_lease_can_write_nothing(trained):
    table, trainer = trained
    trainer.send_signal(signal.SIGSTOP)
    assert table.delete([0, 1]) == 2  # it waits for the lease to end
    table.set(KEYS[2:], np.full((10, 1), -1))
    trainer.send_signal(signal.SIGCONT)
    assert trainer.wait(60) == 3
    assert table.pull(KEYS)[:, 0].tolist() == [0, 0] + [-1] * 10


async def train_through(url, events, keys=KEYS):
    """Step and write back all the while. After each event, the lease must hold and be recalled."""
    async with sw.connect(url) as own, sw.connect(url) as other:
        table = await other.create_table(counter_spec("t"))
        async with CachingJob(own, keys=keys, holder="the job") as job:
            for event in events:
                happening = asyncio.create_task(asyncio.to_thread(event))
                while not happening.done():
                    await job.step()
                    await job.flush()
                    await asyncio.sleep(0.01)
                await happening
                for key in KEYS[:4]:  # one on each shard
                    with raises_code("table_leased", match="the job"):
                        await table.push([key], [[1]])
                await job.step()
                assert await table.delete(KEYS[:4]) == 4
            await job.step()
            await job.flush()
        assert (await table.pull(keys))[:, 0].tolist() == [1] * 4 + [job.steps] * (len(keys) - 4)


async def test_a_job_trains_through_restarts_and_resizes(tmp_path):
    with (
        Durable(tmp_path, 2, spares=1, has_wires=False) as cluster,
        sw.connect_sync(cluster.urls[0]) as ps,
    ):
        events = [
            lambda: ps.resize(cluster.all_urls),
            cluster.restart,
            lambda: ps.resize(cluster.all_urls[:1]),
        ]
        await train_through(cluster.urls[0], events, np.arange(5000))


async def test_a_job_trains_through_a_failover(shared_plane, tmp_path):
    with Durable(
        tmp_path, 1, shared_plane.environment, ["--lease-seconds=2"], has_wires=False
    ) as cluster:
        primary = cluster.with_role(0, "primary")
        await train_through(cluster.urls[0], [lambda: cluster.stop(primary)])


async def test_a_job_trains_on_a_spilling_shard(tmp_path):
    with SpillingShards(1, tmp_path, flags=["--cache-bytes=1000000"]) as shards:
        events = [lambda: time.sleep(0.3), lambda: shards.restart(0)]
        await train_through(shards.url, events, np.arange(200_000))
        with sw.connect_sync(shards.url) as ps:
            assert ps.shards()[0].disk.rows_on_disk


async def test_the_last_save_of_an_in_memory_shard_has_the_cached_steps(tmp_path):
    with Shards(2, tmp_path, ["--save-every=3600"]) as shards:
        async with sw.connect(shards.url) as ps:
            await ps.create_table(counter_spec("t"))
            async with CachingJob(ps) as job:
                await job.step(3)
                for process in shards.processes:
                    process.terminate()
                for process in shards.processes:
                    await asyncio.to_thread(process.wait)
    async with sw.connect("local", checkpoints=tmp_path) as ps:
        await ps.load((await ps.checkpoints())[-1].name)
        assert ((await (await ps.table("t")).pull(KEYS)) == 3).all()


async def test_a_scheduled_save_has_an_idle_job_s_steps(tmp_path):
    with Shards(2, tmp_path, ["--save-every=0.5", "--keep=100"]) as shards:
        async with sw.connect(shards.url) as ps:
            table = await ps.create_table(counter_spec("t"))
            async with CachingJob(ps) as job:
                await job.step(3)
                while len(saves := await ps.checkpoints()) < 2:
                    await asyncio.sleep(0.1)
            await ps.load(saves[-1].name)
            assert ((await (await ps.table(table.name)).pull(KEYS)) == 3).all()
