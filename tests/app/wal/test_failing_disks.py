"""Real shards on real folders that fail. tests/simulation has many more cases, on a fake disk."""

import re
import shutil
import signal

import numpy as np
import pytest

import shardwell as sw
from support.faults import Durable
from support.shards import Forked, free_ports, http, wait_for

SPEC = sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros())
ONLY = 0, 0
FAILING_SYNCS = """
import os, sys
from shardwell_server.cli.main import main
failure_flag, sync = sys.argv.pop(1), os.fdatasync
def fdatasync(file):
    if os.path.exists(failure_flag):
        raise OSError(5, "Input/output error")
    sync(file)
os.fdatasync = fdatasync
main()
"""


def disk_failures(url):
    counts = re.findall(r'^shardwell_\w+_total{code="disk_failed"} (\S+)', http.get(url).text, re.M)
    return sum(map(float, counts))


def add_one(table):
    table.push(range(10), np.ones((10, 1)))


def test_a_failed_sync_stops_writes_and_is_counted_until_a_snapshot_is_durable(tmp_path):
    (port,), failure_flag = free_ports(1), tmp_path / "broken"
    flags = [f"--port={port}", f"--data-dir={tmp_path}/data", "--log-level=error"]
    flags.append("--fsync=second")  # so that the write whose sync fails is acknowledged
    shard = Forked([str(failure_flag), "serve", *flags], code=FAILING_SYNCS)
    try:
        with sw.connect_sync(url := f"http://127.0.0.1:{port}", deadline_s=120) as ps:
            table = ps.create_table(SPEC)
            failure_flag.touch()
            add_one(table)  # the next periodic sync fails
            wait_for(lambda: disk_failures(f"{url}/metrics"))
            with pytest.raises(sw.DiskFullError, match="Input/output error"):
                add_one(table)
            assert set(table.pull(range(10)).flat) == {1}
            failure_flag.unlink()
            wait_for(lambda: http.post(f"{url}/v1/tables/t/delete", json={"keys": []}).is_success)
            assert list((tmp_path / "data").glob("snapshot-*"))
    finally:
        shard.kill()
        shard.wait()


def test_a_deleted_data_folder_is_noticed_and_written_again(tmp_path):
    with Durable(tmp_path, 1, has_wires=False) as cluster, sw.connect_sync(cluster.urls) as ps:
        add_one(table := ps.create_table(SPEC))
        shutil.rmtree(cluster.data(ONLY))
        wait_for(lambda: list(cluster.data(ONLY).glob("snapshot-*")))
        assert disk_failures(f"{cluster.urls[0]}/metrics") > 0
        add_one(table)
        cluster.restart()
        assert set(table.pull(range(10)).flat) == {2}


def test_a_shard_that_stops_first_writes_its_deleted_folder_again(tmp_path):
    with Durable(tmp_path, 1, has_wires=False) as cluster, sw.connect_sync(cluster.urls) as ps:
        add_one(table := ps.create_table(SPEC))
        shutil.rmtree(cluster.data(ONLY))
        cluster.stop(ONLY, signal.SIGTERM)
        cluster.start(ONLY)
        assert set(table.pull(range(10)).flat) == {1}


def test_a_store_that_cannot_be_written_fails_saves_and_not_a_restart(tmp_path):
    with Durable(tmp_path, 1, has_wires=False) as cluster, sw.connect_sync(cluster.urls) as ps:
        add_one(table := ps.create_table(SPEC))
        shutil.rmtree(store := tmp_path / "store")
        store.touch()
        cluster.restart()
        add_one(table)
        with pytest.raises(sw.CheckpointError):
            ps.save("a")
        store.unlink()
        assert ps.save("a").tables == {"t": 10}
        assert set(table.pull(range(10)).flat) == {2}
