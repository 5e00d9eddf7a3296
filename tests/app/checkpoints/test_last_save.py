"""An in-memory shard with scheduled saves takes a last one on an orderly stop."""

import signal
import threading

import numpy as np
import pytest

import shardwell as sw
from support.shards import Forked, Shards, free_ports, wait_for

COUNTS = sw.SparseSpec("counts", 1, sw.Sum(), sw.Zeros())
KEYS, ONES = np.arange(30), np.ones((30, 1))
HOURLY = ["--save-every=3600"]


def saved_counts(store, namespace=""):
    with sw.connect_sync("local", checkpoints=store, namespace=namespace) as ps:
        ps.load(ps.checkpoints()[-1].name)
        return ps.table("counts").pull(KEYS).ravel().tolist()


@pytest.mark.parametrize(("count", "stopped"), [(1, [0]), (3, [0, 1, 2]), (2, [1]), (2, [0])])
def test_a_stop_saves_every_namespace(tmp_path, count, stopped):
    with Shards(count, tmp_path, HOURLY) as shards:
        for factor, namespace in enumerate(["", "team"], 1):
            with sw.connect_sync(shards.url, namespace=namespace) as ps:
                ps.create_table(COUNTS).push(KEYS, factor * ONES)
        for shard in stopped:
            shards.processes[shard].terminate()
        assert [shards.processes[shard].wait(60) for shard in stopped] == [0] * len(stopped)
    assert (saved_counts(tmp_path), saved_counts(tmp_path, "team")) == ([1] * 30, [2] * 30)


def test_a_closed_terminal_is_an_orderly_stop(tmp_path):
    # The tests themselves may run under nohup.
    code = "from signal import *; signal(SIGHUP, SIG_DFL); import shardwell_server.__main__"
    (port,) = free_ports(1)
    shard = Forked(["serve", f"--port={port}", "--in-memory", *HOURLY], folder=tmp_path, code=code)
    try:
        with sw.connect_sync(f"http://127.0.0.1:{port}") as ps:
            ps.create_table(COUNTS).push(KEYS, ONES)
        shard.send_signal(signal.SIGHUP)
        assert shard.wait(60) == 0
    finally:
        shard.kill()
    assert saved_counts(tmp_path / "checkpoints") == [1] * 30


@pytest.mark.slow
def test_no_write_is_acknowledged_after_the_last_save(tmp_path):
    acknowledged = []

    def train(table):
        with pytest.raises(sw.ShardwellError):
            while True:
                acknowledged.append(table.push(KEYS, ONES))

    with Shards(1, tmp_path, HOURLY) as shards, sw.connect_sync(shards.url, deadline_s=2) as ps:
        trainer = threading.Thread(target=train, args=[ps.create_table(COUNTS)])
        trainer.start()
        wait_for(lambda: len(acknowledged) > 10)
        shards.processes[0].terminate()
        trainer.join()
    assert saved_counts(tmp_path) == [len(acknowledged)] * 30


@pytest.mark.slow
def test_a_shard_stops_although_another_is_gone(tmp_path):
    with Shards(2, tmp_path, [*HOURLY, "--deadline=600"]) as shards:
        shards.kill(0)
        shards.processes[1].terminate()
        assert shards.processes[1].wait(120) == 0
