"""`TableOptimizer(cache=)` beside the same program without it. Every comparison is of bits."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import needs

torch = needs.module("torch")

import shardwell as sw  # noqa: E402
import shardwell.torch as swt  # noqa: E402
from support.cached_models import Run, draw_ids  # noqa: E402
from support.errors import raises_code  # noqa: E402
from support.faults import Durable  # noqa: E402
from support.shards import Shards, free_ports, wait_for  # noqa: E402

PROGRAM = Path(__file__).parent / "programs/cached.py"
TIGHT, ROOMY = 40_000, "4Mi"


@pytest.mark.parametrize("kind", ["collection", "mixed", "offloaded"])
@pytest.mark.parametrize(
    "where, cache, prefetches", [("local", ROOMY, False), (2, TIGHT, True), (3, 3 * TIGHT, True)]
)
def test_a_run_has_the_bits_of_an_uncached_one(connect, kind, where, cache, prefetches):
    """It has bags, tied and counted tables, accumulation, clipping, a scheduler and evaluation."""
    batches, plain = draw_ids(24), Run(connect(1), kind, None)
    cached = Run(connect(where), kind, cache)
    assert cached.train(batches, prefetches) == plain.train(batches)
    assert cached.digests() == plain.digests()
    stats = cached.optimizer.cache_stats
    assert 0 < stats.hit_rate < 1 and stats.bytes_fetched and stats.bytes_written


def test_the_stats_count_each_key_of_a_lookup_once(ps):
    table = swt.Embedding(ps.create_table(sw.SparseSpec("t", 4, sw.SGD())))
    optimizer = swt.TableOptimizer(table, cache="1Mi")
    for ids in ([1, 2, 2], [2, 3, 1]):
        table(torch.tensor(ids)).sum().backward()
        optimizer.step()
    optimizer.flush()
    stats = optimizer.cache_stats
    assert (stats.hits, stats.misses, stats.hit_rate, stats.rows) == (2, 3, 0.4, 3)
    assert stats.bytes_fetched == 3 * (8 + 4 * 5) and stats.rows_written >= 3


@pytest.mark.parametrize("kind", ["collection", "offloaded"])
def test_a_resume_gives_the_undisturbed_run(connect, name, kind):
    batches, plain, cached = draw_ids(16), Run(connect(1), kind, None), Run(connect(2), kind, ROOMY)
    plain.train(batches[:8]), cached.train(batches[:8], True)
    swt.save(cached.ps, name, cached.state)
    cached.train(draw_ids(4, seed=1), True)
    swt.load(cached.ps, name, cached.state)
    assert cached.train(batches[8:], True) == plain.train(batches[8:])
    assert cached.digests() == plain.digests()


def test_its_own_client_and_the_full_matrix_see_and_change_its_rows(connect):
    runs, batches = (
        [Run(connect(1), "offloaded", None), Run(connect(2), "offloaded", ROOMY)],
        draw_ids(12),
    )
    seen = []
    for run in runs:
        losses, users = run.train(batches[:4]), run.model.users
        before = users.weight.detach().clone(), users.table.pull([1, 2]).tolist()
        with torch.no_grad():
            users.weight[1:5] *= 2
        losses += run.train(batches[4:8])
        users.table.set([3], [[1, 2, 3, 4]])
        users.table.delete([2])
        losses += run.train(batches[8:])
        seen.append((losses, before[0].tolist(), before[1], run.digests()))
    assert seen[0] == seen[1]


def test_other_writers_are_refused_until_a_new_optimizer_has_no_cache(connect):
    run, other = Run(ps := connect(2), "collection", ROOMY), sw.connect_sync(ps.shards()[0].peers)
    with other:
        run.train(draw_ids(2))
        with raises_code("table_leased"):
            other.table("users").set([1], [[0] * 4])
        with raises_code("table_leased"):
            Run(other, "collection", ROOMY)
        before = run.digests()
        swt.TableOptimizer(run.model)
        assert other.table("users").digest() == before["users"]
        other.table("users").set([1], [[0] * 4])
        assert not run.model.features["users"](torch.tensor([1])).any()


def test_after_another_client_s_load_steps_raise_until_it_loads_too(connect, name):
    run, batches = Run(ps := connect(2), "collection", ROOMY), draw_ids(4)
    swt.save(ps, name, run.state)
    losses = run.train(batches)
    with sw.connect_sync(ps.shards()[0].peers) as other:
        other.load(name)
    for _ in range(2):
        with raises_code("lease_revoked"):
            run.train(batches)
    swt.load(ps, name, run.state)
    assert run.train(batches) == losses


def test_a_cache_too_small_for_a_step_still_evaluates(connect):
    table = swt.Embedding(
        connect("local").create_table(sw.SparseSpec("t", 4, sw.SGD(1), sw.Zeros()))
    )
    optimizer, ids = swt.TableOptimizer(table, cache=10_000), torch.arange(1000)
    table(ids[:2]).sum().backward()
    optimizer.step()
    assert table(ids).sum() == -8
    table(ids).sum().backward()
    with raises_code("too_large", match="1,000 distinct keys"):
        optimizer.step()
    assert table.table.stats().rows == 2


def test_a_backward_pass_cannot_read_rows_that_a_step_has_changed(connect):
    bag = swt.EmbeddingBag(connect("local").create_table(sw.SparseSpec("t", 4)), "sum")
    optimizer, weights = swt.TableOptimizer(bag, cache=ROOMY), torch.ones(1, 2, requires_grad=True)
    late, early = (bag(torch.tensor([[1, 2]]), None, weights).sum() for _ in range(2))
    early.backward()
    optimizer.step()
    with raises_code("invalid_input", match="before the step"):
        late.backward()


@pytest.mark.parametrize("cache", [0, -1, True, "lots", "65Gi"])
def test_a_bad_size_is_refused(connect, cache):
    table = swt.Embedding(connect("local").create_table(sw.SparseSpec("t", 4)))
    with raises_code("invalid_input", match="2Gi"):
        swt.TableOptimizer(table, cache=cache)


def test_half_precision_transfer_and_communicators_are_refused(connect):
    spec, ps = sw.SparseSpec("t", 4), connect(2, transfer="float16")
    with raises_code("invalid_input", match="transfer"):
        swt.TableOptimizer(swt.Embedding(ps.create_table(spec)), cache=ROOMY)
    with (
        sw.SyncMember(connect("local"), "group", 0, 1) as member,
        member.communicator("async") as communicator,
        raises_code("invalid_input", match="communicator"),
    ):
        swt.TableOptimizer(swt.Embedding(communicator.create_table(spec)), cache=ROOMY)


@pytest.mark.slow
def test_it_trains_while_spilling_shards_are_resized(connect, tmp_path):
    def resize():
        with sw.connect_sync(cluster.urls[0]) as other:
            for count in (3, 1):
                other.resize(cluster.all_urls[:count])

    with (
        Durable(tmp_path, 2, spares=1, has_wires=False, flags=["--spill"]) as cluster,
        sw.connect_sync(cluster.urls[0]) as ps,
        ThreadPoolExecutor(1) as thread,
    ):
        run, rounds = Run(ps, "collection", 2 * TIGHT), 1
        run.train(draw_ids(8))
        resizing = thread.submit(resize)
        while not resizing.done():
            run.train(draw_ids(8, seed=rounds), prefetches=True)
            rounds += 1
        resizing.result()
        plain = Run(connect(1), "collection", None)
        for seed in range(rounds):
            plain.train(draw_ids(8, seed))
        assert run.digests() == plain.digests()


def start(*arguments, ranks=0):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    command = [sys.executable, *(launcher if ranks else []), PROGRAM, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


@pytest.mark.slow
def test_a_clean_exit_writes_back_and_frees_the_tables(connect, clusters):
    ps, plain = connect(2), Run(connect(1), "collection", None)
    plain.train(2 * draw_ids(8))
    with start("exit", clusters[2].url) as trainer:
        assert trainer.wait() == 0
    assert {name: ps.table(name).digest() for name in ps.tables()} == plain.digests()
    assert [table.leased_to for table in ps.tables().values()] == [None] * len(ps.tables())


@pytest.mark.slow
def test_after_kill_9_every_row_is_as_of_the_end_of_a_recent_step():
    with Shards(2) as shards, sw.connect_sync(shards.url) as ps:
        with start("count", shards.url) as trainer:
            steps = [line.split() for line in map(next, 150 * [trainer.stdout])]
            wait_for(lambda: ps.table("count").stats().rows)
            trainer.send_signal(signal.SIGKILL)
            steps += [line.split() for line in trainer.stdout]
        rows = ps.table("count").pull(range(50_000))
    recent = [int(step) for step, at in steps if float(at) > float(steps[-1][1]) - 4]
    assert (rows == rows[:, :1]).all(), "each step adds 1 to every weight"
    assert recent[0] - 1 <= rows.min() and 0 < rows.max() <= recent[-1] + 1


@pytest.mark.slow
def test_ranks_under_ddp_have_the_bits_of_uncached_ranks(connect, clusters):
    connect(1), connect(2)
    with start("ranks", clusters[1].url, clusters[2].url, ranks=2) as trainers:
        assert trainers.stdout.read().count("checked") == 2 and trainers.wait() == 0


@pytest.mark.slow
def test_the_trainer_s_memory_stays_within_the_size_given(connect, clusters):
    connect(2)
    with start("memory", clusters[2].url) as trainer:
        grown, held, size = map(int, trainer.stdout.read().split())
    assert 0.75 * size < held and grown <= size


def cached_module(ps, name):
    module = swt.Embedding(ps.create_table(sw.SparseSpec(name, 2, sw.SGD(1), sw.Zeros())))
    optimizer = swt.TableOptimizer(module, cache="1Mi")
    module(torch.tensor([7])).sum().backward()
    optimizer.step()
    return optimizer


def test_the_cache_of_a_freed_optimizer_ends_when_another_is_built(connect):
    ps = connect(2)
    kept = [cached_module(ps, "kept")]
    cached_module(ps, "freed")
    kept.append(cached_module(ps, "last"))
    assert {name for name, stats in ps.tables().items() if stats.leased_to} == {"kept", "last"}
    assert ps.table("freed").pull([7]).tolist() == [[-1, -1]]
