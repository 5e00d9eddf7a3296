"""`doctor` finds each risk on real shards, and none on a cluster that is run well."""

import json
import os
import shutil
import signal
from contextlib import contextmanager

import numpy as np
import pytest

import shardwell as sw
from shardwell_server.cli.doctor import CheckName
from shardwell_server.monitoring.checks import CHECKS
from support.disks import small_disk
from support.shards import Forked, Shards, free_ports, run, status_of, wait_for

SPEC = sw.SparseSpec("emb", 1, sw.Sum(), sw.Zeros())
TOKEN = "admin-token-0123456789"


def risks(url, *flags, **options):
    """Return the findings' messages by check."""
    done = run("doctor", "--url", url, "--json", *flags, check=False, **options)
    report = json.loads(done.stdout)
    found = [entry for entry in report["checks"] if entry["level"] == "risk"]
    assert done.returncode == bool(found) and report["risks"] == len(found)
    assert all(entry["remedy"] for entry in found)
    return {entry["check"]: entry["message"] for entry in found}


@contextmanager
def lone_shard(folder, *flags):
    flags = [f"--data-dir={folder / 'data'}", *flags]
    with Shards(1, folder / "store", flags) as shards, sw.connect_sync(shards.url) as ps:
        yield shards, ps


def test_the_flag_ignore_knows_every_check():
    assert list(CheckName) == list(CHECKS)


@pytest.mark.slow
def test_unsaved_rows_and_an_old_checkpoint_are_found_until_a_save(tmp_path):
    with lone_shard(tmp_path) as (shards, ps):
        assert risks(shards.url) == {}
        (table := ps.create_table(SPEC)).push([1], [[1]])
        assert risks(shards.url) == {"unsaved": "no checkpoint has table emb"}
        ps.save("monday")
        assert risks(shards.url, "--max-age=0") == {}  # an old checkpoint that lacks nothing
        table.push([1], [[1]])
        assert risks(shards.url) == {}
        assert "monday" in risks(shards.url, "--max-age=0")["checkpoint-age"]
        ps.load("monday")
        ps.table("emb").push([1], [[1]])
        assert risks(shards.url) == {}  # it is still the model of that checkpoint
        ps.drop_table("emb")
        ps.create_table(SPEC).push([1], [[1]])
        assert list(risks(shards.url)) == ["unsaved"]  # a new model of the same name
        assert risks(shards.url, "--ignore=unsaved") == {}


@pytest.mark.slow
def test_changes_still_count_as_unsaved_after_a_restart_from_a_snapshot(tmp_path):
    with lone_shard(tmp_path, "--snapshot-after=1kB") as (shards, ps):
        ps.create_table(SPEC).push([1], [[1]])
        ps.save("monday")
        ps.load("monday")
        ps.table("emb").push([1], [[1]])
        earlier, other = set(tmp_path.rglob("snapshot-0*")), SPEC.with_changes({"name": "other"})
        table = ps.create_table(other)
        wait_for(lambda: table.push([1], [[1]]) or set(tmp_path.rglob("snapshot-0*")) - earlier)
        ps.drop_table("other")
        shards.restart(0)
        assert list(risks(shards.url, "--max-age=0")) == ["checkpoint-age"]


def test_a_cluster_with_no_log_is_found(cluster):
    assert "no write-ahead log on shards 0, 1" in risks(cluster.url)["durability"]
    text = cluster.run("doctor", check=False).stdout
    assert "RISK    durability" in text and "To do: save a checkpoint" in text


@pytest.mark.slow
def test_a_dead_shard_0_is_found_through_a_list_of_urls(tmp_path):
    with Shards(2, tmp_path) as shards:
        shards.kill(0)
        assert f"shard 0 at {shards.url} is down" in risks(",".join(shards.urls))["shards"]
        assert list(risks(shards.url, "--ignore=shards")) == ["connection"]


@pytest.mark.slow
def test_weak_settings_are_found(tmp_path):
    with lone_shard(tmp_path, "--fsync=second", "--allow-host=proxy.test") as (shards, _):
        found = risks(shards.url)
        assert (
            "once a second" in found["durability"] and "without a token" in found["authentication"]
        )
    (tmp_path / "admin").write_text(TOKEN)
    flags = [f"--tokens={tmp_path}", "--allow-host=proxy.test"]
    with Shards(2, flags=flags) as shards:
        assert "needs a token" in risks(shards.url)["connection"]
        found = risks(shards.url, env=os.environ | {"SHARDWELL_TOKEN": TOKEN})
        assert "clear text" in found["authentication"] and "without --checkpoints" in found["store"]


@pytest.mark.slow
def test_a_damaged_or_unusable_store_is_found(tmp_path):
    with lone_shard(tmp_path) as (shards, ps):
        ps.create_table(SPEC)
        ps.save("monday")
        (shards.store / "monday/manifest.json").write_text("{")
        assert "'monday' is damaged" in risks(shards.url)["store"]
        shutil.rmtree(shards.store)
        shards.store.write_text("a file in the store's place")
        assert "cannot write" in risks(shards.url)["store"]


@pytest.mark.slow
def test_a_last_checkpoint_or_a_release_that_lacks_files_is_found(tmp_path):
    with lone_shard(tmp_path) as (shards, ps):
        (table := ps.create_table(SPEC)).push(np.arange(100), np.ones((100, 1)))
        ps.save("monday")
        table.push([1], [[1]])
        ps.save("tuesday", base="monday")
        assert risks(shards.url) == {}
        shutil.rmtree(shards.store / "monday")
        assert "'tuesday' is damaged: monday/save-" in risks(shards.url)["store"]

        ps.save("wednesday")
        ps.publish("wednesday")
        ps.save("thursday")
        assert risks(shards.url) == {}  # nothing depends on tuesday now
        next(shards.store.glob("wednesday/*/*.rows")).write_bytes(b"")
        assert ".rows is missing or truncated" in risks(shards.url)["store"]
        shutil.rmtree(shards.store / "wednesday")
        assert "'wednesday', which is no longer in the store" in risks(shards.url)["store"]


@pytest.mark.slow
def test_shards_with_different_stores_or_releases_are_found(tmp_path):
    ports = free_ports(2)
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    older = "import shardwell_server.service.status as s; s.RELEASE = '0.2.9'"
    older += "; import shardwell_server.cli.main as m; m.main()"
    flags = ["serve", f"--peers={','.join(urls)}", "--in-memory", "--log-level=error"]
    processes = [
        Forked(
            [*flags, f"--shard={n}", f"--port={port}", f"--checkpoints={tmp_path}/{n}"], code=code
        )
        for n, (port, code) in enumerate(zip(ports, [None, older], strict=True))
    ]
    try:
        wait_for(lambda: all(status_of(f"{url}/readyz") == 200 for url in urls))
        found = risks(urls[0])
        assert (
            "do not see the same store" in found["store"]
            and "0.2.9 on shard 1" in found["versions"]
        )
    finally:
        for process in processes:
            process.send_signal(signal.SIGKILL)
            process.wait()


@pytest.mark.slow
def test_low_memory_is_found(tmp_path):
    with Shards(1, tmp_path, ["--max-memory=400Mi"]) as shards, sw.connect_sync(shards.url) as ps:
        assert "memory" not in risks(shards.url)
        table = ps.create_table(sw.SparseSpec("wide", 1024, sw.Sum()))
        with pytest.raises(sw.MemoryLimitError):
            for first in range(0, 200_000, 1000):
                table.set(np.arange(first, first + 1000), np.ones((1000, 1024), "f4"))
        assert "refuses new rows" in risks(shards.url)["memory"]


@pytest.mark.slow
def test_a_small_disk_is_found(tmp_path):
    with small_disk(tmp_path, 16) as folder, lone_shard(folder) as (shards, ps):
        table = ps.create_table(sw.SparseSpec("wide", 1024, sw.Sum()))
        table.set(np.arange(500), np.ones((500, 1024), "f4"))
        (folder / "filler").write_bytes(bytes(shutil.disk_usage(folder).free - (1 << 20)))
        found = risks(shards.url)
        assert "of disk free" in found["disk"] and "a full checkpoint takes" in found["store"]


@pytest.mark.slow
def test_the_note_on_a_shared_disk_goes_when_its_advice_is_followed(tmp_path):
    def store_notes(url):
        checks = json.loads(run("doctor", "--url", url, "--json").stdout)["checks"]
        return [entry for entry in checks if (entry["check"], entry["level"]) == ("store", "note")]

    with lone_shard(tmp_path) as (shards, ps):
        ps.create_table(SPEC).push([1], [[1]])
        ps.save("monday")
        (note,) = store_notes(shards.url)
        assert "another disk" in note["remedy"] and "--checkpoints" in note["remedy"]
    with small_disk(tmp_path, 16) as other_disk:
        store = shutil.move(tmp_path / "store", other_disk / "store")
        with Shards(1, store, [f"--data-dir={tmp_path / 'data'}"]) as shards:
            assert store_notes(shards.url) == []


@pytest.mark.slow
def test_a_serving_cluster_needs_no_log_but_a_release(tmp_path):
    with Shards(1, tmp_path, ["--read-only", "--channel=prod"]) as shards:
        assert risks(shards.url) == {"shards": "the cluster serves nothing"}
        with sw.connect_sync("local", checkpoints=tmp_path) as ps:
            ps.create_table(SPEC).push([1], [[1]])
            ps.publish(ps.save("monday").name)
        wait_for(lambda: risks(shards.url) == {})


@pytest.mark.slow
@pytest.mark.parametrize("source", ["--channel=prod", "--follow=monday"])
def test_a_serving_cluster_whose_store_is_gone_is_found(tmp_path, source):
    store = tmp_path / "store"
    with sw.connect_sync("local", checkpoints=store, namespace="shop") as ps:
        ps.create_table(SPEC).push([1], [[1]])
        ps.publish(ps.save("monday").name)
    with Shards(1, store, ["--read-only", "--namespace=shop", source]) as shards:
        wait_for(lambda: risks(shards.url) == {})
        store.rename(tmp_path / "elsewhere")
        lost = "shard 0 serves 'monday', which is no longer in the store"
        wait_for(lambda: risks(shards.url).get("store") == lost)
        (tmp_path / "elsewhere").rename(store)
        wait_for(lambda: risks(shards.url) == {})
