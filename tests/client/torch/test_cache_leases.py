"""A trainer with `cache=` while other clients save and delete, and while processes fail."""

import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from support import needs

torch = needs.module("torch")

import shardwell as sw  # noqa: E402
import shardwell.torch as swt  # noqa: E402
from support.cached_models import Run, draw_ids  # noqa: E402
from support.errors import raises_code  # noqa: E402
from support.faults import Durable  # noqa: E402
from support.shards import Shards, free_ports, wait_for  # noqa: E402

pytestmark = pytest.mark.slow
PROGRAM = Path(__file__).parent / "programs/leased.py"
TIGHT, ROOMY = 80_000, "4Mi"


@pytest.fixture
def other(clusters):
    with sw.connect_sync(clusters[2].url) as ps:
        yield ps


def digests(ps):
    return {name: ps.table(name).digest() for name in ps.tables()}


def train_during(run, event):
    """Train with look-ahead for as long as `event` runs in a thread, and return the batches."""
    batches = []

    def until_done():
        for ids in itertools.cycle(draw_ids(50)):
            if happening.done() and len(batches) % 4 == 0:
                return
            batches.append(ids)
            yield ids
            time.sleep(0.005)

    with ThreadPoolExecutor(1) as thread:
        happening = thread.submit(event)
        run.train(until_done(), prefetches=True)
        happening.result()
    return batches


@contextmanager
def trainer(*arguments, ranks=0, folder=None):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    command = [sys.executable, *(launcher if ranks else []), PROGRAM, *arguments]
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "cwd": folder}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate() if ranks else process.kill()  # torchrun stops its ranks


@pytest.mark.parametrize("cache", [TIGHT, ROOMY])
def test_another_client_s_saves_each_have_one_step_of_the_run(connect, other, name, cache):
    def save():
        for number in range(3):
            time.sleep(0.1)
            other.save(f"{name}-{number}")

    def recording(batches):
        for ids in batches:
            yield ids
            steps.append(plain.digests())

    run, plain = Run(connect(2), "collection", cache), Run(connect("local"), "collection", None)
    for each in run, plain:
        each.train(draw_ids(4))
    steps = [plain.digests()]
    plain.train(recording(train_during(run, save)))
    assert run.digests() == steps[-1]
    for number in range(3):
        plain.ps.load(f"{name}-{number}")
        assert plain.digests() in steps


@pytest.mark.parametrize("cache", [TIGHT, ROOMY])
def test_another_client_s_changes_act_as_they_do_without_a_cache(connect, other, cache):
    def train(run, operator):
        def interrupted():
            for number, ids in enumerate(draw_ids(24)):
                yield ids
                if number % 6 == 1:
                    counts.append(operator.table("users").delete(range(0, 400, 3)))
                elif number % 6 == 3:
                    counts.append(operator.table("items").shrink(decay=0.5, min_score=0.3))
                elif number == 10:
                    operator.table("tags").configure(clip_value=0.001)

        counts = []
        return run.train(interrupted()), counts, run.digests()

    plain = Run(connect("local"), "collection", None)
    expected = train(plain, plain.ps)
    assert train(Run(connect(2), "collection", cache), other) == expected
    assert all(expected[1])


def test_others_read_recent_rows_and_no_write_back_revives_what_they_delete(connect, other):
    table = swt.Embedding(connect(2).create_table(sw.SparseSpec("t", 1, sw.SGD(1), sw.Zeros())))
    optimizer, theirs, steps = swt.TableOptimizer(table, cache=ROOMY), other.table("t"), 0

    def delete_one_by_one():
        bounds = []
        for key in range(20):
            wait_for(lambda seen=steps: steps > seen + 1, pause_s=0.001)
            before = steps
            assert theirs.delete([key]) == 1
            bounds.append((before, steps + 1))
        return np.array(bounds).T

    with ThreadPoolExecutor(1) as thread:
        deleting = thread.submit(delete_one_by_one)
        while not deleting.done():
            (-table(torch.arange(30))).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
        earliest, latest = deleting.result()
    wait_for(lambda: (theirs.pull(range(20, 30)) == steps).all(), timeout_s=5)  # with no flush
    deleted_at = steps - theirs.pull(range(20))[:, 0]
    assert ((earliest <= deleted_at) & (deleted_at <= latest)).all()


@pytest.mark.parametrize("change", ["clear", "drop"])
def test_the_step_after_a_clear_or_drop_raises_and_other_tables_are_whole(connect, other, change):
    run, plain = Run(connect(2), "collection", ROOMY), Run(connect("local"), "collection", None)
    for each in run, plain:
        each.train(draw_ids(4))
    other.table("users").clear() if change == "clear" else other.drop_table("users")
    with raises_code("lease_revoked"):
        run.train(draw_ids(1))
    for table in "items", "tags":
        assert other.table(table).digest() == plain.digests()[table]
    assert change == "drop" or other.table("users").stats().rows == 0


def test_it_trains_through_a_failover(connect, shared_plane, tmp_path):
    def fail_over():
        time.sleep(0.3)
        cluster.stop(primary)
        ps.checkpoints()

    with (
        Durable(tmp_path, 1, shared_plane.environment, ["--lease-seconds=2"]) as cluster,
        sw.connect_sync(cluster.urls[0]) as own,
        sw.connect_sync(cluster.urls[0]) as ps,
    ):
        run, primary = Run(own, "collection", TIGHT), cluster.with_role(0, "primary")
        plain = Run(connect("local"), "collection", None)
        plain.train(train_during(run, fail_over))
        assert run.digests() == plain.digests()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
def test_a_job_that_resumes_after_a_lost_trainer_gives_the_undisturbed_run(
    connect, tmp_path, fault
):
    plain = Run(connect("local"), "collection", None)
    plain.train(draw_ids(8))
    saved = plain.digests()
    plain.train(draw_ids(8, seed=1))
    with (
        Shards(2, tmp_path) as shards,
        sw.connect_sync(shards.url) as ps,
        trainer("resume", shards.url) as lost,
    ):
        assert lost.stdout.readline() == "saved\n"
        wait_for(lambda: digests(ps) != saved)
        lost.send_signal(fault)
        run = Run(ps, "collection", ROOMY)  # which waits for the lease to end
        if fault == signal.SIGSTOP:
            left = digests(ps)
            lost.send_signal(signal.SIGCONT)
            assert lost.stdout.read() == "lease_expired\n"
            assert digests(ps) == left
        swt.load(ps, "day-1", run.state)
        run.train(draw_ids(8, seed=1))
        assert run.digests() == plain.digests()


def test_ranks_answer_another_client_s_saves_and_deletes(connect, clusters, name, tmp_path):
    ps, local = connect(2), connect("local")
    with trainer("ranks", clusters[2].url, ranks=2, folder=tmp_path) as ranks:
        wait_for(lambda: ranks.poll() is not None or any(t.rows for t in ps.tables().values()))
        table = ps.table("count")
        with raises_code("table_leased"):
            table.set([0], [[0]])
        for key in range(10):
            ps.save(name)
            saved = local.load_table("count", name).pull(range(key, 100))
            assert np.ptp(saved) == 0
            assert table.delete([key]) == 1
        (tmp_path / "stop").touch()
        steps = int(ranks.stdout.read())
        assert ranks.wait() == 0
    rows = table.pull(range(100))[:, 0]
    assert (rows[10:] == steps).all() and (np.diff(rows[:10]) <= 0).all() and rows[0] < steps
