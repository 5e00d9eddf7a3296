"""A `RowCache` beside plain pushes to real shards. Digests cover weights, state and counts."""

import signal
import time
import typing
from contextlib import closing

import numpy as np
import pytest

import shardwell as sw
from shardwell.cache import write_back
from shardwell.protocol.optimizers import Optimizer
from support.cached import (
    CachedStep,
    create,
    digests,
    draw_batches,
    gradient_of,
    open_cache,
    renamed,
    train_cached,
    train_uncached,
)
from support.errors import raises_code
from support.shards import Shards, wait_for

OPTIMIZERS = typing.get_args(typing.get_args(Optimizer)[0])
EVERY_OPTIMIZER = [
    *(sw.SparseSpec(kind.__name__, 3 + 2 * n, kind(), seed=n) for n, kind in enumerate(OPTIMIZERS)),
    sw.SparseSpec("decayed", 16, sw.AdaGrad(0.1, weight_decay=0.1, clip_value=0.5), sw.Normal()),
]
COUNTED = [
    sw.SparseSpec("plain", 8),
    sw.SparseSpec("counted", 5, sw.Adam(), counts=sw.Counts(max_idle=0)),
    sw.SparseSpec("also_counted", 9, sw.SGD(), counts=sw.Counts(max_idle=0)),
    sw.SparseSpec("by_count", 4, admission=sw.AdmitByCount(3)),
    sw.SparseSpec("by_score", 4, sw.PaddleAdam(), admission=sw.AdmitByScore(1.5)),
    sw.SparseSpec("by_chance", 4, seed=1, admission=sw.AdmitByProbability(0.3)),
    sw.SparseSpec("by_other_chance", 4, seed=2, admission=sw.AdmitByProbability(0.3)),
    sw.SparseSpec("divided", 6, sw.PaddleAdaGrad(), counts=sw.Counts()),
]
TWO = [sw.SparseSpec("a", 8, counts=sw.Counts(max_idle=0)), sw.SparseSpec("b", 16, sw.Adam())]


def twins(ps, specs):
    """Create the tables to cache, and return their twins, which are trained without a cache."""
    return create(ps, renamed(create(ps, specs), "twin_"))


@pytest.mark.parametrize(
    "specs, tight", [(EVERY_OPTIMIZER, 220_000), (COUNTED, 50_000)], ids=["optimizers", "counts"]
)
@pytest.mark.parametrize(
    "where, room, ahead",
    [("local", 1, 0), (1, 1, 3), (2, 100, 0), (2, 3, 1), (3, 3, 16), (3, 2, 0), (2, 100, 16)],
)
def test_rows_have_the_bits_of_an_uncached_run(connect, specs, tight, where, room, ahead):
    """`room` is about how many steps' rows fit."""
    ps, batches = connect(where), draw_batches(specs, 25)
    train_uncached(ps, plain := twins(ps, specs), batches)
    with closing(open_cache(ps, specs, room * tight)) as cache:
        train_cached(ps, cache, specs, batches, ahead)
        assert cache.usage()[1] <= room * tight
    assert digests(ps, specs) == digests(ps, plain)


@pytest.mark.parametrize("seed", range(4))
def test_lookups_of_any_tables_in_any_order_match(connect, seed):
    """The tables' shares of a full cache keep changing, and their rows differ in size."""
    ps, rng = connect("local"), np.random.default_rng(seed)
    specs = [sw.SparseSpec(f"t{n}", dim) for n, dim in enumerate((1, 1, 7, 30))]
    plain = twins(ps, specs)
    with closing(open_cache(ps, specs, 50_000)) as cache:
        for step in range(40):
            chosen = rng.permutation(4)[: rng.integers(1, 5)]
            batches = draw_batches(chosen, 2, rng.integers(1, 90), 3000, seed=100 * seed + step)
            train_cached(ps, cache, [specs[n] for n in chosen], batches, step % 2)
            train_uncached(ps, [plain[n] for n in chosen], batches)
    assert digests(ps, specs) == digests(ps, plain)


def test_a_read_stores_nothing_and_can_give_zeros_for_unseen_keys(connect):
    ps, keys = connect(2), np.arange(4, dtype=np.uint64)
    specs = create(ps, [sw.SparseSpec("t", 2, sw.SGD(1.0), sw.Uniform(1, 1))])
    ps.table("t").set([0], [[7, 7]])
    with closing(open_cache(ps, specs, 1 << 20)) as cache:
        CachedStep(ps, cache, specs, [keys[1:2]]).update([np.full((1, 2), -2, "f4")], rate=2)
        for _ in range(2):  # before the write-back, and after it
            assert CachedStep(ps, cache, specs, [keys]).read()[0][:, 0].tolist() == [7, 5, 1, 1]
            (rows,) = CachedStep(ps, cache, specs, [keys], "zeros").read()
            assert rows[:, 0].tolist() == [7, 5, 0, 0]
            cache.flush()
    assert ps.table("t").stats().rows == 2


def test_a_table_may_come_twice_in_a_read(connect):
    ps, keys = connect("local"), np.arange(50, dtype=np.uint64)
    specs = create(ps, TWO[:1])
    with closing(open_cache(ps, specs, 1 << 20)) as cache:
        first, second = CachedStep(ps, cache, 2 * specs, [keys, keys[::-1]]).read()
        assert cache.usage()[0] == 50
    assert (first == ps.table("a").pull(keys)).all() and (second[::-1] == first).all()


def test_a_refused_step_changes_nothing(connect):
    ps, (batch,) = connect("local"), draw_batches(TWO, 1)
    with closing(open_cache(ps, create(ps, TWO), 20_000)) as cache:
        step = CachedStep(ps, cache, TWO, batch)
        grads = [gradient_of(rows, 0) for rows in step.read()]
        with raises_code("invalid_input", match="lr"):
            step.update(grads, rate=-1)
        grads[1][-1, -1] = np.inf
        with raises_code("invalid_input", match="'b'"):
            step.update(grads)
        too_many = CachedStep(ps, cache, TWO, 2 * [np.arange(100, dtype=np.uint64)])
        with raises_code("too_large", match="20,000 bytes"):
            too_many.read()
    assert [table.rows for table in ps.tables().values()] == [0, 0]


def test_hot_rows_survive_a_stream_of_cold_ones(connect):
    ps, hot = connect("local"), np.arange(300, dtype=np.uint64)
    specs = create(ps, [sw.SparseSpec("t", 16, sw.SGD())])
    batches = [[np.r_[hot[n % 3 :: 3], hot[:150] + np.uint64(150 * n + 300)]] for n in range(60)]
    with closing(open_cache(ps, specs, 1700 * 112)) as cache:
        train_cached(ps, cache, specs, batches)
        assert (cache._stats.misses, cache._stats.hits) == (300 + 60 * 150, 57 * 100)


@pytest.mark.parametrize("ahead", [0, 4])
def test_another_client_saves_deletes_shrinks_and_configures(connect, name, ahead):
    ps, other, batches = connect(2), connect(2), draw_batches(TWO, 20)
    plain = twins(ps, TWO)

    def interrupt(part, specs):
        a, b = (other.table(spec.name) for spec in specs)
        [
            lambda: other.save(name + a.name, tables=[a.name, b.name]),
            lambda: b.delete(batches[0][1]),
            lambda: (a.shrink(), a.shrink()),
            lambda: b.configure(lr=0.5),
            lambda: None,
        ][part]()
        return a.digest(), b.digest()

    with closing(open_cache(ps, TWO, 1 << 20)) as cache:
        for part in range(5):
            train_cached(ps, cache, TWO, batches[4 * part :][:4], ahead)
            train_uncached(ps, plain, batches[4 * part :][:4])
            assert (interrupt(part, TWO) == interrupt(part, plain)) or part == 4
    assert digests(ps, TWO) == digests(ps, plain)
    for table in ps.tables():
        other.drop_table(table)


def test_a_delete_between_read_and_update_restarts_the_row(connect):
    ps, key = connect(2), np.array([5], np.uint64)
    specs = create(ps, [sw.SparseSpec("t", 1, sw.SGD(1.0), sw.Zeros())])
    with closing(open_cache(ps, specs, 1 << 20)) as cache:
        CachedStep(ps, cache, specs, [key]).update([np.float32([[-10]])])
        step = CachedStep(ps, cache, specs, [key])
        assert step.read()[0] == 10 and connect(2).table("t").delete(key) == 1
        step.update([np.float32([[-1]])])
    assert ps.table("t").pull(key) == 1


def test_a_clear_ends_the_cache_and_revives_no_row(connect):
    ps, batches = connect(2), draw_batches(TWO, 2)
    with closing(open_cache(ps, create(ps, TWO), 1 << 20)) as cache:
        train_cached(ps, cache, TWO, batches)
        connect(2).table("a").clear()
        with raises_code("lease_revoked"):
            train_cached(ps, cache, TWO, batches)
    assert ps.table("a").stats().rows == 0 < ps.table("b").stats().rows


def test_a_refused_write_back_stops_the_next_step_and_loses_nothing(connect, monkeypatch):
    async def refuse(*_):
        raise sw.MemoryLimitError("the shard is full")

    ps, batches = connect(2), draw_batches(TWO, 6)
    train_uncached(ps, plain := twins(ps, TWO), batches)
    with closing(open_cache(ps, TWO, 1 << 20)) as cache:
        train_cached(ps, cache, TWO, batches[:3])
        with monkeypatch.context() as patch:
            patch.setattr(cache._write_back, "_write", refuse)
            train_cached(ps, cache, TWO, batches[3:4], first_step=3)
            with raises_code("out_of_memory"):
                cache.flush()
            with raises_code("out_of_memory"):
                train_cached(ps, cache, TWO, batches[4:], first_step=4)
        train_cached(ps, cache, TWO, batches[4:], first_step=4)
    assert digests(ps, TWO) == digests(ps, plain)


@pytest.mark.slow
def test_an_idle_cache_writes_back_by_itself_and_only_once(connect):
    ps, batches = connect(2), draw_batches(TWO, 3)
    train_uncached(ps, plain := twins(ps, TWO), batches)
    with closing(open_cache(ps, TWO, 1 << 20)) as cache:
        train_cached(ps, cache, TWO, batches)
        wait_for(lambda: digests(ps, TWO) == digests(ps, plain), timeout_s=20)
        wait_for(lambda: not cache.has_unwritten_steps)
        written = cache._stats.rows_written
        time.sleep(1.2 * write_back.PERIOD_S)
        assert cache._stats.rows_written == written


@pytest.mark.slow
def test_training_waits_for_a_stopped_shard(monkeypatch):
    monkeypatch.setattr(write_back, "LAG_MAX_S", 1.0)
    batches = draw_batches(TWO, 1)
    with Shards(2) as shards, sw.connect_sync(shards.url) as ps:
        plain, steps = twins(ps, TWO), 0
        with closing(open_cache(ps, TWO, 1 << 20)) as cache:
            train_cached(ps, cache, TWO, batches)
            shards.processes[1].send_signal(signal.SIGSTOP)
            resume = shards.processes[1].send_signal, signal.SIGCONT
            start, ends = time.monotonic(), [0]
            ps.thread._loop.call_soon_threadsafe(ps.thread._loop.call_later, 3, *resume)
            while ends[-1] < 2.9:
                train_cached(ps, cache, TWO, batches)
                ends.append(time.monotonic() - start)
                time.sleep(0.05)
                steps += 1
        assert ends[-2] < 2.5, "no step may end while the shard is stopped and the lag is too long"
        for _ in range(steps + 1):
            train_uncached(ps, plain, batches)
        assert digests(ps, TWO) == digests(ps, plain)


@pytest.mark.slow
def test_it_trains_through_kill_9_of_a_shard(tmp_path):
    batches = draw_batches(TWO, 30)
    with Shards(1, flags=[f"--data-dir={tmp_path}"]) as shards, sw.connect_sync(shards.url) as ps:
        train_uncached(ps, plain := twins(ps, TWO), batches)
        with closing(open_cache(ps, TWO, 40_000)) as cache:
            train_cached(ps, cache, TWO, batches[:15], 2)
            shards.kill(0)
            shards.start(0, wait=False)
            train_cached(ps, cache, TWO, batches[15:], 2, first_step=15)
        assert digests(ps, TWO) == digests(ps, plain)
