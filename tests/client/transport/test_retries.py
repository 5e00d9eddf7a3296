"""Lost replies, stalls and cancellation, through a proxy in front of a real shard."""

import asyncio
import random

import httpx
import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol.replies import Done
from shardwell.protocol.requests import WriteId
from shardwell_server.shard import dedup
from support.proxy import proxy_for
from support.shards import http

pytestmark = pytest.mark.anyio
COUNTER = sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros())
KEYS, ONES = np.arange(10), np.ones((10, 1))


@pytest.fixture
async def proxy(clusters, connect):
    """In front of shard 1 of 2."""
    connect(2)
    async with proxy_for(clusters[2].ports[1]) as proxy:
        proxy.urls = [clusters[2].url, proxy.url]
        yield proxy


def on(word, fate):
    return lambda head: fate if word in head.split("\r\n")[0] else "pass"


@pytest.mark.slow
async def test_pushes_whose_replies_are_lost_apply_once(proxy):
    chance = random.Random(0)
    async with sw.connect(proxy.urls) as ps:
        proxy.fate = lambda _: chance.choice(["pass", "pass", "lose reply", "lose request"])
        table = await ps.create_table(COUNTER)
        await asyncio.gather(*(table.push(KEYS, ONES) for _ in range(50)))
        for _ in range(20):
            await table.push(KEYS, ONES)
        assert (await table.pull(KEYS) == 70).all()
    assert proxy.count("/push") > 100


async def test_a_load_whose_reply_is_lost_does_not_undo_later_pushes(clusters, connect, name):
    other = connect(1)
    other.create_table(COUNTER).push(KEYS, ONES)
    other.save(name)

    def fate(head):
        if "/load" in head and proxy.count("/load") == 2:
            other.table("t").push(KEYS, ONES)
        return "lose reply" if "/load" in head and proxy.count("/load") == 1 else "pass"

    async with proxy_for(clusters[1].ports[0]) as proxy, sw.connect(proxy.url) as ps:
        proxy.fate = fate
        await ps.load(name)
        assert (await (await ps.table("t")).pull(KEYS) == 2).all()


async def test_a_stalled_reply_times_out_and_is_retried(proxy):
    async with sw.connect(proxy.urls, timeout_s=0.5) as ps:
        table = await ps.create_table(COUNTER)
        proxy.fate = lambda head: "stall" if proxy.count("/push") == 1 else "pass"
        await table.push(KEYS, ONES)
        assert (await table.pull(KEYS) == 1).all()
    assert proxy.count("/push") >= 2


@pytest.mark.slow
async def test_a_push_that_reached_some_shards_says_which(proxy):
    async with sw.connect(proxy.urls, deadline_s=3) as ps:
        table = await ps.create_table(COUNTER)
        proxy.fate = on("/push", "lose request")
        with pytest.raises(sw.PartialWriteError, match=r"applied on shards \[0\]") as raised:
            await table.push(KEYS, ONES)
        assert (raised.value.applied, list(raised.value.failed)) == ([0], [1])
        assert f"shard 1 ({proxy.url})" in str(raised.value)
        assert (await table.pull(KEYS))[:, 0].tolist() == [1, 0] * 5
    assert 3 <= proxy.count("/push") <= 12  # with backoff


@pytest.mark.slow
async def test_a_split_push_that_stopped_half_way_says_so(proxy):
    async with sw.connect(proxy.urls, deadline_s=3, request_bytes_max=12) as ps:
        table = await ps.create_table(COUNTER)
        proxy.fate = lambda _: "lose request" if proxy.count("/push") > 1 else "pass"
        with pytest.raises(sw.PartialWriteError, match="after 1 of its 3 requests"):
            await table.push([1, 3, 5], ONES[:3])


async def test_each_shard_gets_one_request_of_distinct_keys(proxy):
    async with sw.connect(proxy.urls) as ps:
        table = await ps.create_table(COUNTER)
        proxy.seen.clear()
        await table.pull([0, 2])
        await table.push([], [])
        assert proxy.seen == []
        await table.pull(np.tile(KEYS, 10_000))
    (head,) = proxy.seen
    assert int(head.split("content-length: ")[1].split()[0]) < 512


@pytest.mark.parametrize("call", ["pull", "push"])
async def test_cancelling_in_mid_reply_leaves_the_client_usable(proxy, call):
    async with sw.connect(proxy.urls) as ps:
        table = await ps.create_table(COUNTER)
        await table.push(KEYS, ONES)
        before = asyncio.all_tasks()
        proxy.fate = on(f"/{call}", "stall")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.5):
                await (table.pull(KEYS) if call == "pull" else table.push(KEYS, ONES))
        assert asyncio.all_tasks() - proxy.tasks <= before
        proxy.fate = lambda _: "pass"
        await table.push(KEYS, ONES)
        assert (await table.pull(KEYS) == (2 if call == "pull" else 3)).all()


@pytest.mark.parametrize("where", ["local", 1])
async def test_a_push_cancelled_at_any_moment_applies_whole_or_not_at_all(clusters, connect, where):
    connect(1)
    keys, ones = np.arange(100_000), np.ones((100_000, 8), "f4")
    async with sw.connect("local" if where == "local" else clusters[1].url) as ps:
        table = await ps.create_table(sw.SparseSpec("t", 8, sw.Sum(), sw.Zeros()))
        await table.push(keys, ones)
        for delay_ms in range(25):
            tasks = asyncio.gather(table.push(keys, ones), table.pull(keys))
            await asyncio.sleep(delay_ms / 1000)
            tasks.cancel()
            await asyncio.gather(tasks, return_exceptions=True)
        await table.push(keys, ones)
        (count,) = np.unique(await table.pull(keys))
        assert 2 <= count <= 27


async def test_many_clients_push_new_keys_at_once(clusters, connect):
    table = connect(2).create_table(sw.SparseSpec("t", 4, sw.SGD(lr=1), sw.Zeros()))
    batches = np.random.default_rng(0).integers(300_000, size=(4, 10, 40_000))

    async def trainer(own):
        async with sw.connect(clusters[2].urls[::-1]) as ps:
            mine = await ps.create_table(table.spec)
            await ps.create_table(sw.DenseSpec("raced", (500,)))
            await asyncio.gather(*(mine.push(keys, np.ones((len(keys), 4))) for keys in own))

    await asyncio.gather(*map(trainer, batches))
    expected = np.bincount(batches.ravel(), minlength=300_000)
    assert (table.pull(np.arange(300_000)) == -expected[:, None]).all()


async def test_httpx_s_own_transport_works(clusters, connect):
    connect(2)
    async with sw.connect(clusters[2].url, transport=httpx.AsyncHTTPTransport()) as ps:
        table = await ps.create_table(COUNTER)
        await table.push(np.arange(100_000), np.arange(100_000)[:, None])
        assert (await table.pull(np.arange(100_000)))[:, 0].tolist() == [*range(100_000)]


def test_write_ids_over_plain_http(clusters, connect):
    table, url = connect(1).create_table(COUNTER), clusters[1].url

    def push(write_id):
        headers = {"shardwell-write-id": write_id} if write_id else {}
        body = {"keys": [1], "values": [[1]]}
        return http.post(f"{url}/v1/tables/t/push", json=body, headers=headers).json().get("code")

    assert push("me:0:0") == "unknown_client"
    http.put(f"{url}/v1/clients/me")
    assert [push(each) for each in ("me:1:0", "me:0:0", "me:1:0", "me:2:2")] == [None] * 4
    assert push("me:1:1") == "write_abandoned"
    assert table.pull(1) == 3
    assert [push(None), push(None)] == [None, None]
    assert table.pull(1) == 5


async def test_a_duplicate_in_flight_waits_for_the_original():
    memory, release, runs = dedup.DedupTable(), asyncio.Event(), []

    async def work():
        runs.append(1)
        await release.wait()
        return Done()

    memory.open("me")
    copies = [
        asyncio.create_task(memory.run_once(WriteId("me", 0, 0), work, slow=False)) for _ in "ab"
    ]
    await asyncio.sleep(0.01)
    assert not any(copy.done() for copy in copies)
    release.set()
    assert (await asyncio.gather(*copies), runs) == ([Done(), Done()], [1])


async def test_a_forgotten_client_starts_a_new_session(monkeypatch):
    monkeypatch.setattr(dedup, "SESSIONS_MAX", 1)
    async with sw.connect("local") as ps:
        table = await ps.create_table(COUNTER)
        for _ in range(3):
            await table.push(KEYS, ONES)
            ps._connection.cluster.peers[0].link.node.pipeline.dedup.open("someone-else")
        assert (await table.pull(KEYS) == 3).all()


@pytest.mark.parametrize("seed", range(3))
async def test_calls_that_are_cancelled_while_they_wait_for_a_connection_lose_none(proxy, seed):
    rng = random.Random(seed)
    async with sw.connect(proxy.urls) as ps:
        table = await ps.create_table(COUNTER)
        await table.push(KEYS, ONES)
        pulls = [asyncio.create_task(table.pull(KEYS)) for _ in range(200)]
        for cancelled in rng.sample(pulls, 150):
            await asyncio.sleep(0)
            cancelled.cancel()
        await asyncio.wait(pulls)
        assert all((each.result() == 1).all() for each in pulls if not each.cancelled())
        proxy.fate, before = lambda head: "stall", proxy.count("/pull")
        stalled = [asyncio.create_task(table.pull(KEYS)) for _ in range(40)]
        async with asyncio.timeout(8):
            while proxy.count("/pull") < before + 32:
                await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        assert proxy.count("/pull") == before + 32
        for each in stalled:
            each.cancel()
        await asyncio.wait(stalled)
