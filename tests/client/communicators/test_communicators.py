"""The four modes, against sums that are known and against one trainer on the joined batch."""

import asyncio
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shardwell as sw
from shardwell.communicators.batch_queue import BatchQueue
from shardwell.protocol.specs import GeoSpec
from shardwell_server.storage import geo
from support.errors import raises_code
from support.groups import in_group, new_name
from support.proxy import proxy_for
from support.shards import http, wait_for
from support.wire import INTERNAL

MODES = ["sync", "half-async", "async", "geo"]
COUNTS = sw.SparseSpec("counts", 1, sw.Sum(), sw.Zeros())
TOTALS = sw.DenseSpec("totals", (100,), sw.Sum())
KEYS, ONES = np.arange(6), np.ones((6, 1))


@pytest.fixture
def ps(connect):
    return connect(2)


@pytest.fixture
def url(clusters, ps):
    return clusters[2].url


@pytest.mark.parametrize("mode", MODES)
def test_10_10_and_15_batches_all_land(url, ps, mode):
    def work(_, member):
        with member.communicator(mode, deltas="sum", steps_per_round=4) as communicator:
            counts, totals = map(communicator.create_table, (COUNTS, TOTALS))
            reused = np.empty((2, 1))
            for _ in range([10, 10, 15][member.rank]):
                reused[:] = 1
                counts.push([member.rank, 7], reused)
                reused[:] = np.nan
                totals.push(np.ones(100))
                communicator.step()

    in_group(url, 3, work)
    assert ps.table("counts").pull([0, 1, 2, 7])[:, 0].tolist() == [10, 10, 15, 35]
    assert (ps.table("totals").pull() == 35).all()


@pytest.mark.parametrize("mode", MODES)
def test_a_save_is_one_consistent_step_and_all_then_hold_the_same(url, connect, name, mode):
    def work(_, member):
        with member.communicator(mode, deltas="sum") as communicator:
            counts, totals = map(communicator.create_table, (COUNTS, TOTALS))
            for phase in range(2):
                for _ in range(3 + 4 * member.rank):
                    counts.push(KEYS, ONES)
                    totals.push(np.ones(100))
                    communicator.step()
                communicator.barrier() if phase else communicator.save(name)
            return counts.pull(KEYS).tolist(), totals.pull().tolist()

    assert in_group(url, 2, work) == [([[20]] * 6, [20] * 100)] * 2
    other = connect(3)
    other.load(name)
    assert (other.table("counts").pull(KEYS) == 10).all() and (
        other.table("totals").pull() == 10
    ).all()


def test_sync_mode_equals_one_trainer_on_the_joined_batch(clusters, connect, rng):
    specs = [
        sw.SparseSpec("emb", 3, sw.Adam(0.1), sw.Normal(0, 1)),
        sw.DenseSpec("w", (50, 3), sw.Adam(0.1), sw.Normal(0, 1)),
    ]
    batches = [[rng.integers(9, size=rng.integers(5)) for _ in range(3)] for _ in range(20)]

    def learn(emb, dense, keys):
        rows, weights = emb.pull(keys), dense.pull()
        emb.push(keys, np.sin(rows) + weights[0])
        dense.push(np.cos(weights) * rows.sum(0) + len(keys))

    def work(_, member):
        with member.communicator("sync") as communicator:
            tables = list(map(communicator.create_table, specs))
            for step in batches:
                learn(*tables, step[member.rank])
                communicator.step()
            return tables[0].pull(np.arange(9)), tables[1].pull()

    emb, dense = map(connect("local").create_table, specs)
    for step in batches:
        learn(emb, dense, np.concatenate(step))
    found = [in_group(clusters[n].url, 3, work)[0] for n in (1, 3) if connect(n)]
    for one, three, expected in zip(*found, (emb.pull(np.arange(9)), dense.pull()), strict=True):
        assert_array_equal(one, three)
        assert_allclose(one, expected, atol=1e-4)


def test_sync_mode_goes_on_after_a_rank_dies_between_two_shards(clusters, url, ps):
    name, urls = new_name(), clusters[2].urls
    doomed = {"rank": 1, "member": "doomed"}
    with (
        sw.SyncMember(ps, name, 0, 2) as member,
        member.communicator("sync") as communicator,
        ThreadPoolExecutor() as pool,
    ):
        counts = communicator.create_table(COUNTS)
        for each in urls:
            joining = doomed | {"size": 2, "lease_s": 0.5}
            http.post(
                f"{each}/v1/groups/{name}/join", json=joining, headers=INTERNAL
            ).raise_for_status()
        http.post(
            f"{urls[0]}/v1/groups/{name}/step", json=doomed | {"number": 0}, headers=INTERNAL
        ).raise_for_status()
        counts.push(KEYS, ONES)
        with pytest.raises(sw.GroupError, match=r"ranks \[1\]"):
            communicator.step()
        assert counts.pull(KEYS)[:, 0].tolist() == [1, 0] * 3

        def reborn(_, member):
            with member.communicator("sync") as again:
                again.create_table(COUNTS).push(KEYS, 100 * ONES)
                joined.set()
                again.step()

        joined = threading.Event()
        restarted = pool.submit(in_group, url, 2, reborn, name, [1])
        assert joined.wait(30)
        communicator.step()  # the step that failed
        assert (counts.pull(KEYS) == 1).all()
        counts.push(KEYS, 10 * ONES)
        communicator.step()
        restarted.result()
        assert (counts.pull(KEYS) == 111).all()


def test_half_async_workers_merge_each_step_and_wait_for_no_other_trainer(ps):
    with (
        sw.SyncMember(ps, new_name(), 0, 2) as member,  # rank 1 never comes
        member.communicator("half-async", workers=3) as communicator,
        ThreadPoolExecutor() as pool,
    ):
        # With these betas a step moves a weight by 1, however many gradients it merges.
        table = communicator.create_table(sw.SparseSpec("t", 1, sw.Adam(1, (0, 0)), sw.Zeros()))

        def worker(steps):
            for _ in range(steps):
                table.push([1], [[2]])
                communicator.step()
            communicator.worker_done()

        list(pool.map(worker, [2, 4, 5]))
        assert table.pull(1) == -5


def test_async_mode_sends_by_number_or_by_age(ps):
    for table, options, pushes in (("a", {"age_max_s": 600}, 3), ("b", {"age_max_s": 0.1}, 1)):
        with (
            sw.SyncMember(ps, new_name(), 0, 1) as member,
            member.communicator("async", queue_max=3, **options) as communicator,
        ):
            counts = communicator.create_table(COUNTS.with_changes({"name": table}))
            before = sum(shard.keys_pushed for shard in ps.shards())
            for _ in range(pushes):
                counts.push([1], [[1]])
            wait_for(lambda counts=counts, pushes=pushes: counts.pull(1) == pushes, timeout_s=20)
            assert sum(shard.keys_pushed for shard in ps.shards()) == before + 1  # merged


def test_a_background_failure_surfaces_on_the_next_call(connect, ps):
    with (
        sw.SyncMember(ps, new_name(), 0, 1) as member,
        raises_code("table_lost", sw.ClusterError),  # and again on leaving
        member.communicator("async", age_max_s=0) as communicator,
    ):
        counts = communicator.create_table(COUNTS)
        with pytest.raises(sw.InvalidInputError, match="NaN"):
            counts.push([1], [[np.nan]])
        connect(2).drop_table("counts")
        counts.push([1], [[1]])
        with raises_code("table_lost", sw.ClusterError):
            wait_for(communicator.step, timeout_s=20)


KILLED_IN_A_STEP = """
import sys, shardwell as sw
with sw.connect_sync(sys.argv[1]) as ps, sw.SyncMember(ps, sys.argv[2], 1, 2, timeout_s=0.1) as own:
    communicator = own.communicator("sync").__enter__()
    communicator.create_table(sw.SparseSpec("counts", 1, sw.Sum(), sw.Zeros())).push([0], [[100]])
    try:
        communicator.step()
    except sw.GroupError:
        __import__("os")._exit(9)
"""


@pytest.mark.slow
def test_a_job_that_starts_again_gets_no_gradient_of_the_one_that_was_killed(url, ps):
    name = new_name()
    assert subprocess.run([sys.executable, "-c", KILLED_IN_A_STEP, url, name]).returncode == 9
    time.sleep(2)  # far less than its lease
    with sw.SyncMember(ps, name, 0, 2, timeout_s=0.1) as first, first.communicator("sync") as own:
        own.create_table(COUNTS).push([0], [[1]])
        with pytest.raises(sw.GroupError, match=r"ranks \[1\]"):
            own.step()
        with sw.SyncMember(ps, name, 1, 2):
            pass
        own.step()
    assert ps.table("counts").pull(0) == 1


def test_a_geo_table_that_is_opened_again_after_a_load_has_the_loaded_rows(ps):
    name = new_name()
    with sw.SyncMember(ps, name, 0, 1) as member, member.communicator("geo") as communicator:
        communicator.create_table(COUNTS).push(KEYS, ONES)
        communicator.save(name)
        communicator.create_table(COUNTS).push(KEYS, ONES)
        communicator.barrier()
        communicator.create_table(COUNTS).push(KEYS, 100 * ONES)  # which is not sent
        ps.load(name)
        assert_array_equal(communicator.create_table(COUNTS).pull(KEYS), ONES)


@pytest.mark.parametrize("mode", MODES)
def test_the_advice_about_a_replaced_table_works(url, ps, name, mode):
    def load():
        with sw.connect_sync(url) as other:
            other.load(name)

    with (
        pytest.raises(sw.ClusterError, match="This communicator has failed: join"),
        sw.SyncMember(ps, new_name(), 0, 1) as member,
        member.communicator(mode) as communicator,
    ):
        (counts := communicator.create_table(COUNTS)).push(KEYS, ONES)
        communicator.save(name), load()
        with pytest.raises(sw.ClusterError, match="with the communicator's create_table"):
            counts.pull([99])
        communicator.create_table(COUNTS)
        assert_array_equal(counts.pull(KEYS), ONES)
        load(), counts.push(KEYS, ONES)
    with sw.SyncMember(ps, new_name(), 0, 1) as member, member.communicator(mode) as communicator:
        communicator.create_table(COUNTS).push(KEYS, ONES)
    assert_array_equal(ps.table("counts").pull(KEYS), 2 * ONES)


@pytest.mark.parametrize(("deltas", "expected"), [("sum", -4), ("mean", -2)])
def test_geo_holds_none_of_a_delta_back(url, deltas, expected):
    def work(_, member):
        with member.communicator("geo", deltas=deltas) as communicator:
            table = communicator.create_table(GeoSpec("g", 1, sw.SGD(lr=1), sw.Zeros()))
            table.pull([5])
            member.barrier()
            if member.rank == 0:
                table.push([5], [[4]])
                assert (table.pull(5), table.table.pull(5)) == (-4, 0)
            return [communicator.barrier() and table.pull(5).item() for _ in range(2)]

    assert in_group(url, 2, work) == [[expected] * 2] * 2


@pytest.mark.slow
@pytest.mark.anyio
async def test_geo_pulls_only_changed_rows_that_it_holds_and_loses_none(clusters, connect):
    other, chance = connect(1), random.Random(0)
    async with (
        proxy_for(clusters[1].ports[0]) as proxy,
        sw.connect(proxy.url) as ps,
        sw.Member(ps, new_name(), 0, 1) as member,
        member.communicator("geo") as communicator,
    ):
        table = await communicator.create_table(GeoSpec("g", 1, sw.SGD(), sw.Zeros()))
        shared, expected = other.table("g"), np.zeros(1000)
        await table.pull(np.arange(1000))
        shared.push([3, 4, 5000], [[1], [1], [1]])
        before, expected[3:5] = other.shards()[0].keys_pulled, 1
        await communicator.flush()
        await communicator.flush()
        assert other.shards()[0].keys_pulled - before == 2
        proxy.fate = lambda _: chance.choice(["pass", "lose reply"])
        for key in range(20):
            shared.push([key], [[1]])
            expected[key] += 1
            await communicator.flush()
        assert_array_equal((await table.pull(np.arange(1000)))[:, 0], expected)


def test_geo_catches_up_when_the_change_log_has_moved_on(connect, monkeypatch):
    monkeypatch.setattr(geo, "_LOGGED_WRITES_MAX", 2)
    with (
        sw.SyncMember(connect("local"), "g", 0, 1) as member,
        member.communicator("geo") as communicator,
    ):
        table = communicator.create_table(COUNTS)
        table.pull(KEYS)
        for key in KEYS:
            table.table.push([key], [[1]])
        communicator.flush()
        assert (table.pull(KEYS) == 1).all()


@pytest.mark.anyio
async def test_a_channel_holds_back_writers_and_drains_when_closed():
    channel = BatchQueue(2)
    await channel.put(1)
    await channel.put(2)
    third = asyncio.create_task(channel.put(3))
    await asyncio.sleep(0.01)
    assert not third.done()
    assert await channel.get_batch(5, 600, lambda _: False) == [1, 2]
    await third
    await channel.close()
    with pytest.raises(sw.InvalidInputError):
        await channel.put(4)
    assert [await channel.get_batch(5, 600, lambda _: False) for _ in range(2)] == [[3], []]


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_cancelled_geo_pull_sends_no_false_delta():
    async with (
        sw.connect("local") as ps,
        sw.Member(ps, "g", 0, 1) as member,
        member.communicator("geo") as communicator,
    ):
        table = await communicator.create_table(COUNTS)
        for attempt, keys in enumerate(np.arange(600_000).reshape(20, -1)):
            await table.table.set(keys, np.full((len(keys), 1), 5))
            pulling = asyncio.create_task(table.pull(keys))
            await asyncio.sleep(attempt / 1000)
            pulling.cancel()
            await asyncio.wait([pulling])
            await table.push(keys, np.zeros((len(keys), 1)))
            await communicator.flush()
            assert (await table.table.pull(keys) == 5).all()


@pytest.mark.parametrize("mode", MODES)
def test_a_barrier_may_be_called_again_and_a_save_skips_who_has_finished(url, name, mode):
    timed_out = threading.Event()

    def work(_, member):
        with member.communicator(mode) as communicator:
            communicator.create_table(COUNTS)
            if member.rank == 0:
                member.wrapped.timeout_s = 0.1
                with pytest.raises(sw.GroupError, match=r"ranks \[1\]"):
                    communicator.barrier()
                member.wrapped.timeout_s = 30
                timed_out.set()
            timed_out.wait(30)
            assert communicator.barrier() == [0, 1]
            if member.rank == 1:
                communicator.save(name)
        return member.barrier()

    assert in_group(url, 2, work) == [[0, 1]] * 2


def test_a_worker_that_never_comes_is_an_error_not_a_hang(ps):
    with ThreadPoolExecutor() as pool, sw.SyncMember(ps, new_name(), 0, 1, timeout_s=0.5) as member:
        with member.communicator("half-async", workers=2) as communicator:
            for _ in range(2):  # the first try must not count as the other worker
                with raises_code("group_timeout", sw.GroupError, match="1 of this rank's workers"):
                    communicator.step()
            waiting = pool.submit(communicator.step)
        with pytest.raises(sw.InvalidInputError, match="closed"):
            waiting.result()


@pytest.mark.parametrize("mode", ["async", "geo"])
def test_finished_steps_land_when_the_loop_raises(ps, mode):
    with (
        pytest.raises(KeyError),
        sw.SyncMember(ps, new_name(), 0, 1) as member,
        member.communicator(mode, age_max_s=600) as communicator,
    ):
        communicator.create_table(COUNTS).push([1], [[1]])
        communicator.step()
        raise KeyError
    assert ps.table("counts").pull(1) == 1


@pytest.mark.parametrize("mode", ["half-async", "async", "geo"])
@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_queued_pushes_land_after_ctrl_c_or_exit(ps, mode, interrupt):
    with (
        pytest.raises(interrupt),
        sw.SyncMember(ps, new_name(), 0, 1) as member,
        member.communicator(mode, age_max_s=600) as communicator,
    ):
        communicator.create_table(COUNTS).push([1], [[1]])
        raise interrupt
    assert ps.table("counts").pull(1) == 1


@pytest.mark.anyio
@pytest.mark.parametrize("is_reachable", [True, False])
async def test_a_cancelled_trainer_delivers_its_queue_or_soon_says_that_it_could_not(
    clusters, connect, monkeypatch, caplog, is_reachable
):
    other, pushed = connect(1), asyncio.Event()
    if not is_reachable:
        monkeypatch.setattr(
            "shardwell.communicators.communicator._INTERRUPTED_FLUSH_TIMEOUT_S", 0.1
        )

    async def train(ps):
        async with (
            sw.Member(ps, new_name(), 0, 1) as member,
            member.communicator("async", age_max_s=600) as communicator,
        ):
            await (await communicator.create_table(COUNTS)).push([1], [[1]])
            pushed.set()
            await asyncio.Event().wait()

    async with proxy_for(clusters[1].ports[0]) as proxy, sw.connect(proxy.url) as ps:
        proxy.fate = lambda head: "lose request" if "/push" in head and not is_reachable else "pass"
        training = asyncio.create_task(train(ps))
        await pushed.wait()
        training.cancel()
        await asyncio.wait([training], timeout=15)  # half of the deadline for retries
        assert training.cancelled()
    assert other.table("counts").pull(1) == is_reachable
    assert ("may have been lost" in caplog.text) != is_reachable


@pytest.mark.parametrize("mode", ["half-async", "async", "geo"])
def test_each_queued_push_keeps_its_learning_rate(ps, mode):
    rates = [2, 2, None, 8, 0]
    with (
        sw.SyncMember(ps, new_name(), 0, 1) as member,
        member.communicator(mode, queue_max=20, age_max_s=600) as communicator,
    ):
        sparse = communicator.create_table(sw.SparseSpec("s", 1, sw.SGD(1), sw.Zeros()))
        dense = communicator.create_table(sw.DenseSpec("d", (1,), sw.SGD(1), sw.Zeros()))
        for key, rate in enumerate(rates):
            sparse.push([key], [[1]], lr=rate)
            dense.push([1], lr=rate)
        communicator.step()
    assert ps.table("s").pull(range(5))[:, 0].tolist() == [-2, -2, -1, -8, 0]
    assert ps.table("d").pull() == -13


def test_a_save_does_not_overwrite_the_user_s_positions(connect, name):
    with sw.SyncMember(connect("local"), "g", 0, 1) as member, member.communicator("sync") as comm:
        comm.create_table(sw.SparseSpec("t", 1))
        with pytest.raises(sw.InvalidInputError, match="'positions' is taken"):
            comm.save(name, metadata={"positions": "mine"}, position=[1])


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("rates", [(2, 4), (None, 4), (2, None)])
def test_the_lowest_rank_s_rate_holds_also_where_it_has_no_keys(connect, clusters, shards, rates):
    specs = [sw.SparseSpec(name, 1, sw.SGD(1), sw.Zeros()) for name in "ab"]

    def work(ps, member):
        with member.communicator("sync") as communicator:
            a, b = map(communicator.create_table, specs)
            keys = KEYS if member.rank else KEYS[:1]
            a.push(keys, ONES[keys], lr=rates[member.rank])
            if member.rank:
                b.push(KEYS, ONES, lr=8)
            communicator.step()

    ps = connect(shards)
    in_group(clusters[shards].url, 2, work)
    rows, rate = ps.pull({"a": KEYS, "b": KEYS}), rates[0] or 1
    assert rows["a"][:, 0].tolist() == [-2 * rate] + [-rate] * 5
    assert rows["b"][:, 0].tolist() == [-8] * 6
