"""What a table lease refuses, what recalls it and what revokes it, on "local" and real shards."""

import asyncio

import numpy as np
import pytest

import shardwell as sw
from support.errors import raises_code
from support.groups import new_name
from support.leases import CachingJob, counter_spec
from support.shards import http, run

pytestmark = pytest.mark.anyio
KEYS = np.arange(12)


@pytest.fixture
async def own(clusters):
    async with sw.connect(clusters[2].url, namespace=new_name()) as ps:
        for table in "tu":
            await ps.create_table(counter_spec(table))
        yield ps
        for table in await ps.tables():
            await ps.drop_table(table)


@pytest.fixture
async def other(clusters, own):
    async with sw.connect(clusters[2].url, namespace=own.namespace) as ps:
        yield ps


@pytest.fixture(params=["another client", "the holder", "local"])
async def pair(request, own, other, store):
    """The holder's client, and the one that makes a call."""
    if request.param != "local":
        yield own, own if request.param == "the holder" else other
        return
    async with sw.connect("local", checkpoints=store) as ps:
        for table in "tu":
            await ps.create_table(counter_spec(table))
        yield ps, ps


async def weights(ps, table="t"):
    return (await (await ps.table(table)).pull(KEYS))[:, 0].tolist()


async def test_every_other_writer_is_refused_by_name_until_the_release(clusters, own, other):
    table, ones = await other.table("t"), np.ones((12, 1))
    async with CachingJob(own, holder="the nightly run"):
        for write in (table.push, table.set):
            with raises_code("table_leased", sw.ConflictError, match="'t'.*the nightly run"):
                await write(KEYS, ones)
        with raises_code("table_leased"):
            await other.push({"u": (KEYS, ones), "t": (KEYS, ones)})
        headers = {"Shardwell-Namespace": own.namespace}
        for path, body in (
            ("tables/t/push", {"keys": [0], "values": [[1]]}),
            ("push", {"pushes": [{"table": "t"}], "arrays": {"0.keys": [0], "0.values": [[1]]}}),
        ):
            answer = http.post(f"{clusters[2].url}/v1/{path}", json=body, headers=headers)
            assert (answer.status_code, answer.json()["code"]) == (409, "table_leased")
        assert await weights(other) == await weights(other, "u") == [0] * 12
        await other.push({"u": (KEYS, ones)})
    await table.push(KEYS, ones)
    assert await weights(other) == await weights(other, "u") == [1] * 12


@pytest.mark.slow
async def test_a_second_job_is_refused_and_holds_nothing(own, other):
    async with CachingJob(own, holder="first") as first:
        with raises_code("table_leased", match="'t'.*first"):
            await CachingJob(other, ["u", "t"]).lease.acquire()
        async with CachingJob(other, ["u"]) as second:
            for job in first, second:
                await job.step()
                await job.flush()
    assert await weights(other) == await weights(other, "u") == [1] * 12


async def test_a_lease_stays_in_its_namespace_and_ends_with_its_client(clusters, own):
    await CachingJob(own, job="same", holder="ours").lease.acquire()
    async with sw.connect(clusters[2].url, namespace=new_name()) as neighbor:
        await neighbor.create_table(counter_spec("t"))
        await CachingJob(neighbor, job="same", holder="theirs").lease.acquire()
        namespace = neighbor.namespace
        assert (await neighbor.tables())["t"].leased_to == "theirs"
    assert {name: t.leased_to for name, t in (await own.tables()).items()} == {
        "t": "ours",
        "u": None,
    }
    async with sw.connect(clusters[2].url, namespace=namespace) as neighbor:
        assert (await neighbor.tables())["t"].leased_to is None
        await neighbor.drop_table("t")


@pytest.mark.slow
async def test_status_shows_the_holder(clusters, own):
    async with CachingJob(own, holder="[/nightly]"):
        arguments = "status", "--url", clusters[2].url, "--namespace", own.namespace
        shown = (await asyncio.to_thread(run, *arguments)).stdout
    assert "leased to" in shown and "[/nightly]" in shown


async def test_a_save_has_an_idle_job_s_steps_and_leaves_it_its_rows(pair, name):
    own, other = pair
    async with CachingJob(own, "tu") as job:
        await job.step(3)
        await other.save(name)
        await job.step()
        await job.flush()
        assert job.recalls == [False] and await weights(other) == [4] * 12
    await other.load(name)
    assert await weights(other) == await weights(other, "u") == [3] * 12


async def test_a_deleted_row_starts_again_and_no_write_back_revives_it(pair):
    own, other = pair
    async with CachingJob(own) as job:
        await job.step(3)
        assert await (await other.table("t")).delete([0, 1, 99]) == 2
        await job.flush()
        assert (await (await other.table("t")).stats()).rows == 10
        await job.step()
        await job.flush()
    assert await weights(other) == [1, 1] + [4] * 10


async def test_a_shrink_evicts_rows_that_only_the_job_had(pair):
    own, other = pair
    async with CachingJob(own) as job:
        await job.step(3)
        assert await (await other.table("t")).shrink(min_score=1) == 12
        await job.step()
        await job.flush()
    assert await weights(other) == [1] * 12


async def test_new_settings_reach_the_job_before_it_reads_again(pair):
    own, other = pair
    table = await other.create_table(sw.SparseSpec("sgd", 1, sw.SGD(0.5)))
    async with CachingJob(own, ["sgd"]) as job:
        await job.step()
        assert job.lease.optimizers == [sw.SGD(0.5)]
        await table.configure(lr=0.25)
        await job.step()
        assert job.lease.optimizers == [sw.SGD(0.25)]


async def test_the_holder_s_own_set_and_push_come_between_two_steps(own):
    table = await own.table("t")
    async with CachingJob(own) as job:
        await job.step(3)
        await table.set([0, 1], [[10], [10]])
        await job.step()
        await table.push([1, 2], [[100], [100]])
        await job.step()
        await job.flush()
    assert await weights(own) == [12, 112, 105] + [5] * 9


@pytest.mark.parametrize("change", ["load", "merge", "clear", "drop"])
async def test_replacing_a_table_fails_the_next_step_and_the_others_lose_nothing(
    pair, name, change
):
    own, other = pair
    await (await other.table("t")).set(KEYS, np.full((12, 1), 7))
    await other.save(name, tables=["t"])
    async with CachingJob(own, "tu") as job:
        await job.step(3)
        if change == "drop":
            await other.drop_table("t")
            await other.create_table(counter_spec("t"))
        elif change == "clear":
            await (await other.table("t")).clear()
        else:
            await other.load(name, merge=change == "merge")
        with raises_code("lease_revoked", sw.ConflictError):
            job.lease.check()
        assert [table.leased_to for table in (await other.tables()).values()] == [None, None]
    assert await weights(other) == [0 if change in ("clear", "drop") else 7] * 12
    assert await weights(other, "u") == [3] * 12


async def test_ranks_share_a_lease_and_a_recall_waits_for_all(own, other):
    table = await other.table("t")
    async with CachingJob(own, keys=range(6), job="ddp") as first:
        async with CachingJob(other, keys=range(6, 12), job="ddp") as second:
            await first.step(2)
            await second.step(3)
            assert await table.delete([0, 11]) == 2
            assert await weights(other) == [0] + [2] * 5 + [3] * 5 + [0]
        with raises_code("table_leased"):
            await table.push([0], [[1]])
        await first.step()
        await first.flush()
    await table.push([0], [[1]])
    assert (await weights(other))[0] == 2
