"""Saves of one instant, saves of changes, scheduled saves, and clusters that follow them."""

import asyncio
import itertools
import json
import re
import tracemalloc
from unittest.mock import Mock, call

import numpy as np
import pytest

import shardwell as sw
from shardwell_server.serving.targets import CheckpointChainSource
from shardwell_server.storage.rows.row_store import RowStore
from shardwell_server.stores.folder import FolderStore
from support.errors import raises_code
from support.rows import rows_for
from support.shards import Shards, http, run, wait_for

SPEC = sw.SparseSpec("t", 8, sw.Adam(), admission=sw.AdmitByCount(2), counts=sw.Counts(max_idle=1))


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_shard_s_part_is_one_instant_of_all_its_tables(clusters, connect, name):
    connect(1)
    async with sw.connect(clusters[1].url) as ps:
        tables = [await ps.create_table(sw.SparseSpec(n, 256, sw.Sum(), sw.Zeros())) for n in "ab"]
        keys, ones = np.arange(40_000), np.ones((40_000, 256), "f4")
        for table in tables:
            await table.push(keys, 0 * ones)
        saving, rounds = asyncio.create_task(ps.save(name)), 0
        while not saving.done():
            for table in tables:
                await table.push(keys[::10], ones[::10])
            rounds += 1
        await ps.load(name)
        (first,), (second,) = [np.unique(await table.pull(keys[::10])) for table in tables]
        assert 0 <= first - second <= 1 and first < rounds - 1


def test_rows_that_change_during_a_walk_wait_on_disk(tmp_path):
    store, keys = RowStore(254, 1), np.arange(100_000, dtype="u8")
    found, ones = rows_for(store, keys), np.ones((1000, 254), "f4")
    walk, seen = store.snapshot_iterator(scratch_dir=tmp_path), []
    tracemalloc.start()
    for some in np.split(found, 100):
        store.write(some, 0, ones)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    while not walk.is_exhausted:
        rows, numbers = walk.next_batch(store.slab, 5000)
        assert not rows[numbers, 2:].any()
        seen += rows[numbers, :1].view("u4").ravel().tolist()
    assert sorted(seen) == keys.tolist() and peak < store.nbytes / 3


def test_changes_over_a_base_equal_a_whole_save_on_any_shards(connect, store, rng, name):
    ps, other = connect(2), connect(3)
    table, dense = ps.create_table(SPEC), ps.create_table(sw.DenseSpec("d", (200,)))
    table.push(np.arange(5000), np.ones((5000, 8)), shows=1 + np.arange(5000) % 3)
    names, digests = [f"{name}-{n}" for n in range(5)], []
    for base, new in zip([None, *names], names, strict=False):
        saved = ps.save(new, base=base)
        digests.append((table.digest(), dense.digest()))
        assert (
            base is None
            or len(digests) > 3
            or saved.bytes < ps.checkpoints()[-len(digests)].bytes / 8
        )
        table.delete(rng.integers(5000, size=100))
        table.push(rng.integers(6000, size=100), rng.random((100, 8)))
        dense.push(rng.random(200))
        for _ in range(2 * (len(digests) == 3)):
            table.shrink()
    ps.save(f"{name}-apart", base=names[1])
    digests.append((table.digest(), dense.digest()))
    for each, expected in zip([*names, f"{name}-apart"], digests, strict=True):
        other.load(each)
        assert (other.table("t").digest(), other.table("d").digest()) == expected
        assert sum(ps.verify_checkpoint(each).tables.values()) == sum(
            s.rows + s.waiting for s in other.tables().values()
        )
        ps.delete_checkpoint(each)
    assert not list(store.glob(f"{name}-*"))


def test_the_commands_list_verify_and_delete(connect, clusters, store, name):
    ps, url = connect(2), f"--url={clusters[2].url}"
    ps.create_table(SPEC).set(range(9), np.ones((9, 8)))
    ps.save(name)
    ps.save(f"{name}.1", base=name)
    listed = json.loads(run("checkpoints", "list", "--json", url).stdout)["checkpoints"]
    assert (listed[-1]["base"], listed[-1]["bytes"], listed[-1]["tables"]) == (name, 0, {"t": 9})
    run("checkpoints", "delete", name, url)
    piece = next(store.glob(f"{name}/*/*.rows"))
    piece.write_bytes(piece.read_bytes()[:-1] + b"\x55")
    done = run("checkpoints", "verify", f"{name}.1", url, check=False)
    assert done.returncode == 1 and f"{piece.name} does not match" in done.stderr


@pytest.mark.slow
def test_a_restart_does_not_put_off_a_scheduled_save_that_is_due(tmp_path):
    flags = [f"--data-dir={tmp_path}/data", "--save-every=40"]
    with Shards(1, tmp_path / "store", flags) as shards, sw.connect_sync(shards.url) as ps:
        ps.create_table(SPEC)
        shards.restart(0)
        wait_for(ps.checkpoints, timeout_s=30, pause_s=0.2)


def test_a_schedule_fails_aloud_once_shard_0_has_lost_a_namespace(tmp_path):
    with Shards(2, tmp_path, ["--save-every=0.2"]) as shards:
        with sw.connect_sync(shards.url, namespace="ads") as ps:
            ps.create_table(SPEC)
        shards.restart(0)
        failed = re.compile(r"^shardwell_failed_saves_total [1-9]", re.MULTILINE)
        wait_for(lambda: failed.search(http.get(f"{shards.url}/metrics").text))


@pytest.mark.slow
def test_a_serving_cluster_follows_scheduled_saves(tmp_path, rng):
    keys = np.arange(3000)
    with (
        Shards(2, tmp_path, ["--save-every=0.2", "--keep=2"]) as training,
        Shards(3, tmp_path, ["--read-only", "--follow=auto"]) as serving,
        sw.connect_sync(training.url) as ps,
        sw.connect_sync(serving.url) as reader,
    ):
        table, dense = ps.create_table(SPEC), ps.create_table(sw.DenseSpec("d", (200,), sw.Adam()))
        table.push(keys, np.ones((3000, 8)), shows=1 + keys % 2)
        wait_for(lambda: all(len(each.tables) == 2 for each in reader.shards()))
        served, served_dense = reader.table("t"), reader.table("d")
        for _ in range(3):
            table.delete(rng.integers(3000, size=200))
            table.push(rng.integers(3000, size=200), np.ones((200, 8)))
            dense.push(rng.random(200))
            wait_for(
                lambda: (
                    (served.pull(keys) == table.pull(keys)).all()
                    and (served_dense.pull() == dense.pull()).all()
                )
            )
        # Unlike a pull, `stats` sees a switch that has deleted a key and not yet written it again.
        wait_for(lambda: served.stats().rows == table.stats().rows)
        assert served.stats().bytes < table.stats().bytes / 2
        standing = reader.shards()[0].standing
        assert standing.version.startswith("auto-") and 0 < standing.lag_s < 60
        assert len(ps.checkpoints()) <= 3
        with raises_code("read_only", sw.ConflictError):
            served.push([1], np.ones((1, 8)))


def test_a_follower_serves_only_its_line_and_keeps_what_a_partial_save_lacks(tmp_path):
    flags = ["--read-only", "--follow=prod"]

    def served(reader, version):
        wait_for(lambda: reader.shards()[0].standing.version == version, timeout_s=10)
        return {name: reader.table(name).pull([1]).item() for name in reader.tables()}

    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        a, b = (ps.create_table(sw.SparseSpec(name, 1, sw.Sum(), sw.Zeros())) for name in "ab")
        b.set([1], [[1]])
        ps.save("prod")
        a.set([1], [[2]])
        ps.save("part", tables=["a"], base="prod")
        ps.save("prod-2", tables=["b"])
        with Shards(1, tmp_path, flags) as serving, sw.connect_sync(serving.url) as reader:
            assert served(reader, "part") == {"a": 2, "b": 1}
            a.set([1], [[3]])
            ps.save("prod", tables=["a"], base="prod")
            assert served(reader, "prod") == {"a": 3, "b": 1}
            ps.save("prod", tables=["a"])
            wait_for(lambda: list(reader.tables()) == ["a"], timeout_s=10)


def test_a_follower_does_not_keep_reading_other_manifests(tmp_path):
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        ps.create_table(SPEC)
        ps.save("other")
        store = Mock(wraps=FolderStore(tmp_path))
        followed = CheckpointChainSource(store, "prod")
        for number in range(3):
            followed.poll()
            ps.save(f"prod-{number}")
    assert store.get.call_args_list.count(call("other/manifest.json")) == 1


@pytest.mark.parametrize("kept", ["prod", "day-1"])
def test_pruning_does_not_cut_the_line_of_a_followed_name_with_a_base(tmp_path, monkeypatch, kept):
    monkeypatch.setattr("shardwell_server.coordinator.manifest_assembly._RECENT_ANCESTORS", 1)
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        table = ps.create_table(sw.SparseSpec("t", 1))
        ps.save("first")
        ps.save(base := "prod", base="first")
        for day in range(1, 7):
            ps.load(base)  # so the next save is whole, and has no layers
            table.set([1], [[day]])
            ps.save(f"day-{day}", base=base)
            if base != kept:
                ps.delete_checkpoint(base)
            base = f"day-{day}"
        ps.save("a-branch", base="first")
    ancestors = json.loads((tmp_path / "day-6/manifest.json").read_text())["ancestors"]
    assert ancestors == [kept, "day-4"]
    with (
        Shards(1, tmp_path, ["--read-only", "--follow=prod"]) as serving,
        sw.connect_sync(serving.url) as reader,
    ):
        assert (reader.table("t").pull([1]).item(), reader.version) == (6, "day-6")


def test_a_followed_name_that_another_model_takes_leaves_its_old_line(tmp_path):
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        table = ps.create_table(sw.SparseSpec("t", 1))
        ps.save("first")
        for base, name in itertools.pairwise(["first", "prod", "day-1", "day-2"]):
            ps.load(base)
            table.set([1], [[1]])
            ps.save(name, base=base)
        ps.delete_checkpoint("prod"), ps.delete_checkpoint("day-1")
        with sw.connect_sync("local", checkpoints=tmp_path) as other:
            other.create_table(sw.SparseSpec("t", 1)).set([1], [[2]])
            other.save("prod")
        ps.save("day-3", base="day-2")
    with (
        Shards(1, tmp_path, ["--read-only", "--follow=prod"]) as serving,
        sw.connect_sync(serving.url) as reader,
    ):
        assert (reader.table("t").pull([1]).item(), reader.version) == (2, "prod")
