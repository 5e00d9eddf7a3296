"""Crash recovery of real shard processes that are killed, and of damaged data folders."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import orjson
import pytest

import shardwell as sw
import shardwell.paddle as swp
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import ONE_SHARD, ShardPlace
from shardwell.protocol.specs import GeoSpec
from shardwell.runtime import checksummed_json
from shardwell_server.wal import entries
from shardwell_server.wal.data_dir import DataDir
from shardwell_server.wal.disk import Disk
from support import needs
from support.errors import raises_code
from support.faults import Durable, run_faults
from support.golden import GOLDEN, recorded
from support.groups import in_group
from support.shards import ROOT, Shards, free_ports, http, run, wait_for
from support.wire import AS_A_SHARD

ONES = sw.SparseSpec("t", 64, sw.Sum(), sw.Zeros())
FIRST = (0, 0)


def folder_at(path):
    return DataDir(Disk(path), ShardPlace(0, ONE_SHARD))


def state(ps):
    return {
        name: (ps.table(name).digest(), stats.optimizer, stats.generation)
        for name, stats in ps.tables().items()
    }


@pytest.mark.slow
def test_every_kind_of_write_survives_from_the_log_and_from_a_snapshot(tmp_path, rng):
    config = recorded("checkpoints/ctr/expected.json")["tables"]["emb_a"]["config"]
    with (
        Durable(tmp_path, flags=["--snapshot-after=3MB", "--fsync=always"]) as cluster,
        sw.connect_sync(cluster.urls) as ps,
    ):
        ps.import_table("clicks", GOLDEN / "checkpoints/ctr/mode0/000", config=config)
        clicks, dense = ps.table("clicks"), ps.create_table(sw.DenseSpec("d", (200,), sw.Adam()))
        ps.create_table(GeoSpec("gone", 2)).push([1], [[1, 1]])
        dense.push(rng.random(200))
        ps.save("base")
        clicks.push(range(50), rng.random((50, 8)), clicks=1)
        ps.load("base", merge=True)
        ps.load_table("clicks", "base", into="copy").set([3], np.ones((1, 8)))
        ps.delete_checkpoint("base")
        clicks.shrink(), clicks.delete([1, 2]), dense.configure(lr=0.5), ps.drop_table("gone")
        for snapshots in (False, True):
            while snapshots and not list(cluster.data(FIRST).glob("snapshot-*")):
                ps.create_table(ONES).push(range(5000), np.ones((5000, 64)))
            before = state(ps)
            cluster.restart()
            assert state(ps) == before
            dense.push(rng.random(200))
        assert ps.table("clicks").spec == swp.table_spec("clicks", config)


def test_a_push_is_remembered_across_a_restart_and_the_folder_stays_small(tmp_path):
    def push():
        headers = {"shardwell-write-id": "someone:0:0"}
        body = {"keys": [0], "values": [[1] * 64]}
        http.post(
            f"{cluster.urls[0]}/v1/tables/t/push", json=body, headers=headers
        ).raise_for_status()

    with (
        Durable(tmp_path, 1, flags=["--snapshot-after=2MB"]) as cluster,
        sw.connect_sync(cluster.urls) as ps,
    ):
        table = ps.create_table(ONES)
        for pushes in (0, 300):
            push()
            for _ in range(pushes):
                table.push(range(1, 1001), np.ones((1000, 64)))
            wait_for(
                lambda: sum(file.stat().st_size for file in cluster.data(FIRST).glob("*-*")) < 3e6
            )
            cluster.restart()
            cluster.wait_until_whole()
            push()
            assert table.pull([0, 1])[:, 0].tolist() == [1, pushes]


@pytest.fixture(scope="module")
def folder_of_three_pushes(tmp_path_factory):
    with (
        Durable(tmp_path_factory.mktemp("three"), 1, flags=["--fsync=always"]) as cluster,
        sw.connect_sync(cluster.urls) as ps,
    ):
        for _ in range(3):
            ps.create_table(ONES).push(range(9), np.ones((9, 64)))
        with pytest.raises(InvalidInputError, match="another shard is using it"):
            folder_at(cluster.data(FIRST))
    return cluster.data(FIRST)


@pytest.mark.parametrize(
    ("damage", "pushes"),
    [
        (lambda log: log[:-100], 2),
        (lambda log: log + b"SWL1junk" * 20, 3),
        (lambda log: log[:-500] + bytes(4096), 2),
    ],
)
def test_a_torn_tail_is_truncated(folder_of_three_pushes, tmp_path, damage, pushes):
    (log,) = shutil.copytree(folder_of_three_pushes, tmp_path / "data-0-0").glob("log-*")
    log.write_bytes(damage(log.read_bytes()))
    with Durable(tmp_path, 1) as cluster, sw.connect_sync(cluster.urls) as ps:
        if pushes < 3:  # the third was synced and acknowledged, so its loss is never silent
            cluster.restart()
            with raises_code("table_lost", sw.ClusterError):
                ps.table("t")
            ps.accept_loss("t")
        ps.table("t").push([0], np.ones((1, 64)))
        cluster.restart()
        assert ps.table("t").pull([0, 1])[:, 0].tolist() == [pushes + 1, pushes]


@pytest.mark.parametrize(
    ("damage", "flags", "cause"),
    [
        (
            lambda log: log.write_bytes(log.read_bytes().replace(b"PushBundle", b"PushBundld", 1)),
            [],
            "damaged at byte",
        ),
        (lambda log: log.write_bytes(b"X" + log.read_bytes()[1:]), [], "damaged at byte 0"),
        (lambda log: log.unlink(), [], "log after record 0 is missing"),
        (
            lambda log: None,
            ["--peers=" + ",".join(f"http://127.0.0.1:{port}" for port in free_ports(2))],
            "shard 0 of 1, not 0 of 2",
        ),
    ],
)
def test_other_damage_stops_the_start_and_says_what_to_do(
    folder_of_three_pushes, tmp_path, damage, flags, cause
):
    damage(*shutil.copytree(folder_of_three_pushes, tmp_path / "data").glob("log-*"))
    done = run("serve", "--port=0", f"--data-dir={tmp_path}/data", *flags, check=False, timeout=120)
    assert done.returncode == 1 and cause in done.stderr and "load" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_folder_of_format_version_1_opens(tmp_path):
    shutil.copytree(ROOT / "tests/formats/data-dir-1", tmp_path / "data-0-0")
    with Durable(tmp_path, 1) as cluster, sw.connect_sync(cluster.urls) as ps:
        assert ps.table("t").pull([1, 2, 3], counts=True).tolist() == [
            [2, 1, -3, -3],
            [1, 0, -1, -1],
            [0, 0, 0, 0],
        ]


@pytest.mark.parametrize("stored_version", [2, 3, 4])
def test_an_older_format_is_upgraded_and_a_newer_one_is_refused(tmp_path, stored_version):
    folder_at(tmp_path / "first")
    identity = shutil.copytree(tmp_path / "first", tmp_path / "data") / "shard.json"
    fields = checksummed_json.decode(identity.read_bytes()) | {"version": stored_version}
    identity.write_bytes((checksummed_json.encode if stored_version > 2 else orjson.dumps)(fields))
    if stored_version == 4:
        with pytest.raises(InvalidInputError, match="newer Shardwell"):
            folder_at(identity.parent)
    else:
        folder = folder_at(identity.parent)
        assert list(folder.recover()) == []
        folder.finish_recovery(0)
    assert json.loads(identity.read_text())["version"] == max(3, stored_version)


@pytest.mark.slow
def test_a_full_disk_refuses_writes_and_serves_pulls(tmp_path):
    if os.geteuid():
        needs.lacking("root, to mount a small disk")
    script = f'mount -t tmpfs -o size=1m none {tmp_path} && exec "$@"'
    prefix = [needs.program("unshare"), "--mount", "sh", "-c", script, "-"]
    with (
        Shards(1, None, [f"--data-dir={tmp_path}"], prefix) as shards,
        sw.connect_sync(shards.url) as ps,
    ):
        table = ps.create_table(ONES)
        table.push(range(3000), np.ones((3000, 64)))
        with pytest.raises(sw.ShardwellError, match="No space left") as caught:
            table.push(range(3000), np.ones((3000, 64)))
        assert caught.value.code == "disk_full"
        table.push([0], np.ones((1, 64)))
        assert table.pull([0, 1])[:, 0].tolist() == [2, 1]


def test_a_barrier_survives_a_restart_and_messages_fail_loudly(tmp_path):
    def work(ps, member):
        if member.rank == 0:
            member.send(1, "note")
        member.barrier()
        if member.rank == 1:
            cluster.restart()
        total = member.sum(member.rank + 1)
        with pytest.raises(sw.ClusterError, match="may have lost messages"):
            member.receive("note")
        return total

    with Durable(tmp_path, 1) as cluster:
        assert in_group(cluster.urls, 2, work) == [3, 3]


@pytest.mark.slow
def test_no_fault_loses_or_doubles_a_write(tmp_path):
    with Durable(tmp_path, flags=["--snapshot-after=1MB"]) as cluster:
        outcome = run_faults(cluster, 12, seed=1)
    assert outcome.lost == 0
    assert outcome.doubled == 0
    assert outcome.has_equal_bits


def test_a_shrink_that_is_asked_for_twice_decays_each_row_once(tmp_path):
    with (
        Durable(tmp_path, 1) as cluster,
        sw.connect_sync(cluster.urls) as ps,
        ThreadPoolExecutor() as pool,
    ):
        table = ps.create_table(sw.SparseSpec("t", 1, counts=sw.Counts(0.5)))
        table.push(np.arange(300_000), np.ones((300_000, 1)))
        command = {
            "table": "t",
            "generation": table.stats().generation,
            "counts": {"decay": 0.5},
            "id": "one",
        }

        def ask(_=None):
            url = f"{cluster.urls[0]}/v1/shard/shrink"
            http.post(url, json=command, headers=AS_A_SHARD).raise_for_status()

        list(pool.map(ask, range(2)))
        cluster.restart()
        cluster.wait_until_whole()
        ask()
        assert set(table.pull(np.arange(300_000), counts=True)[:, 0]) == {0.5}


def test_a_folder_counts_all_log_segments_and_an_unfinished_copy_is_discarded(tmp_path):
    folder = folder_at(tmp_path / "first")
    for lsn in (1, 2):
        folder.log.append([memoryview(bytes(100))])
        folder.log.start_segment(lsn)  # as a catch-up does, which may then fail
    assert folder.log_bytes == 200
    folder.reset()
    folder.log.start_segment(7)
    after_a_crash = folder_at(shutil.copytree(tmp_path / "first", tmp_path / "second"))
    assert list(after_a_crash.recover()) == [] and after_a_crash.copy_id != folder.copy_id


def test_the_log_s_kinds_of_record_keep_their_names():
    assert entries._RECORD_CLASSES.keys() >= {
        *("Push", "Pushes", "Set", "Delete", "Restore", "LoadRows", "Note", "ShrinkRange"),
        *("AddPart", "DropPart", "ConfigurePart", "ClearPart"),
        *("StageImport", "CommitLoad", "DiscardLoad"),
        *("PushBundle", "SetBundle", "MergeRange", "Placement", "CleanRange", "DiskRows"),
        "PushSequence",
    }
