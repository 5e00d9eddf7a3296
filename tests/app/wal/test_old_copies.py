"""Real shard processes that start on an old copy of a data folder, or on a damaged one."""

import json
import shutil
import signal

import numpy as np
import pytest

import shardwell as sw
from support.errors import raises_code
from support.faults import Durable
from support.shards import http, run, wait_for
from support.spill import SpillingShards

pytestmark = pytest.mark.slow

KEYS = np.arange(600)
FIRST, SECOND = (0, 0), (1, 0)


def fill(ps, value):
    ps.create_table(sw.SparseSpec("t", 2)).set(KEYS, np.full((KEYS.size, 2), value))


def values(ps):
    return set(ps.table("t").pull(KEYS).flat)


def put_back(cluster, place, copy):
    shutil.rmtree(cluster.data(place))
    shutil.copytree(copy, cluster.data(place))


def wait_until_witnessed(cluster):
    """Wait until shard 0 has stored how far shard 1's log has come."""
    path, records = cluster.data(FIRST) / "marks.json", cluster.standing(SECOND)["records"]
    wait_for(lambda: path.exists() and json.loads(path.read_text())["marks"]["1"]["lsn"] >= records)


def test_after_a_stop_of_the_whole_cluster_an_old_folder_needs_the_override(tmp_path):
    with Durable(tmp_path, 2, has_wires=False) as cluster:
        with sw.connect_sync(cluster.urls) as ps:
            fill(ps, 1)
            shutil.copytree(cluster.data(SECOND), tmp_path / "copy")
            fill(ps, 2)
        for place in SECOND, FIRST:
            cluster.stop(place, signal.SIGTERM)
        put_back(cluster, SECOND, tmp_path / "copy")
        cluster.restart()
        cluster.wait_until_whole()
        reply = http.post(f"{cluster.urls[1]}/v1/tables/t/pull", json={"keys": [1]})
        assert reply.json()["code"] == "table_lost"
        assert "\nshardwell_damaged_tables 1" in http.get(f"{cluster.urls[1]}/metrics").text
        assert "old copy" in run("status", "--url", cluster.urls[0], check=False).stdout
        run("accept-loss", "t", "--url", cluster.urls[0])
        with sw.connect_sync(cluster.urls) as ps:
            assert values(ps) == {1, 2}


@pytest.mark.parametrize("updates_flags", [False, True])
def test_a_load_mends_a_folder_from_before_a_resize(tmp_path, updates_flags):
    with Durable(tmp_path, 2, spares=1, has_wires=False) as cluster:
        with sw.connect_sync(cluster.urls[0]) as ps:
            fill(ps, 1)
            shutil.copytree(cluster.data(SECOND), tmp_path / "copy")
            ps.resize(cluster.all_urls)
            fill(ps, 2)
            ps.save("good")
        wait_until_witnessed(cluster)
        cluster.stop(SECOND)
        put_back(cluster, SECOND, tmp_path / "copy")
        cluster.shards += updates_flags
        cluster.start(SECOND)
        cluster.wait_until_whole()
        with sw.connect_sync(cluster.urls[0]) as ps:
            with raises_code("table_lost", sw.ClusterError):
                values(ps)
            ps.load("good")
            assert values(ps) == {2}


def test_the_trainer_of_a_single_shard_notices(tmp_path):
    with Durable(tmp_path, 1, has_wires=False) as cluster, sw.connect_sync(cluster.urls) as ps:
        fill(ps, 1)
        shutil.copytree(cluster.data(FIRST), tmp_path / "copy")
        (table := ps.table("t")).push([0], [[1, 1]])
        cluster.stop(FIRST)
        put_back(cluster, FIRST, tmp_path / "copy")
        cluster.start(FIRST)
        with raises_code("table_lost", sw.ClusterError):
            table.pull([0])


def test_a_shard_with_a_damaged_block_restarts_with_its_other_table(tmp_path):
    flags, ones = ["--max-memory=512Mi", "--snapshot-after=1Mi"], np.ones((20_000, 128), "f4")
    with (
        SpillingShards(1, tmp_path, tmp_path / "store", flags) as shards,
        sw.connect_sync(shards.url) as ps,
    ):
        big, keys = ps.create_table(sw.SparseSpec("big", 128)), np.arange(20_000)
        while not ps.shards()[0].disk.rows_on_disk:
            big.set(keys := keys + keys.size, ones)
        ps.save("good")
        digest = big.digest()
        ps.create_table(sw.DenseSpec("t", (4,))).set(np.ones(4))  # which never spills
        first = max((tmp_path / "0").glob("snapshot-*"), default=None)
        while max((tmp_path / "0").glob("snapshot-*"), default=None) == first:  # which lists runs
            big.set(keys := keys + keys.size, ones)
        big.push(np.arange(20_000, 40_000), ones)
        shards.kill(0)
        for path in (tmp_path / "0").glob("rows-*"):
            with path.open("r+b") as file:
                file.write(bytes(16 * 4096))
        shards.start(0)
        assert set(ps.table("t").pull()) == {1}
        assert "is damaged" in ps.tables()["big"].problem
        ps.load("good")
        assert ps.table("big").digest() == digest
