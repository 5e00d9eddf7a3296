"""Saves that are killed, run out of disk or go to stores that are not shared."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwell as sw
from support import needs
from support.shards import Shards, run, status_of, wait_for

SPEC = sw.SparseSpec("t", 256, sw.Sum(), sw.Zeros())


def fill(table, rows):
    table.push(np.arange(rows), np.ones((rows, 256), "f4"))


def save_under_way(pool, ps, store, name):
    """Returns once the save has written its first piece, of about fifty."""
    earlier = set(store.glob(f"{name}/save-*/*"))
    fill(ps.table("t"), 400_000)
    saving = pool.submit(ps.save, name)
    wait_for(lambda: set(store.glob(f"{name}/save-*/*.rows")) - earlier, pause_s=0.001)
    return saving


@pytest.mark.slow
@pytest.mark.parametrize("victims", [(0, 1), (1,)])
def test_kill_9_during_a_save_leaves_the_earlier_one_whole(tmp_path, victims):
    with (
        Shards(2, tmp_path) as shards,
        ThreadPoolExecutor() as pool,
        sw.connect_sync(shards.url) as ps,
    ):
        fill(ps.create_table(SPEC), 10)
        ps.save("model")
        saving = save_under_way(pool, ps, tmp_path, "model")
        shards.restart(*victims)
        with pytest.raises(sw.ClusterError, match="restarted"):
            saving.result()
        ps.load("model")
        assert ps.table("t").stats().rows == 10
        assert (ps.table("t").pull(np.arange(10)) == 1).all()


def test_probes_answer_during_a_save_and_sigterm_lets_it_finish(tmp_path):
    with Shards(2, tmp_path) as shards, ThreadPoolExecutor() as pool:
        with sw.connect_sync(shards.url) as ps:
            ps.create_table(SPEC)
            saving = save_under_way(pool, ps, tmp_path, "model")
            assert [status_of(f"{url}/healthz") for url in shards.urls] == [200, 200]
            assert not (tmp_path / "model/manifest.json").exists()
            for process in shards.processes:
                process.terminate()
            assert saving.result().tables == {"t": 400_000}
        assert [process.wait(60) for process in shards.processes] == [0, 0]


@pytest.mark.slow
def test_a_full_disk_fails_the_save_and_nothing_else(tmp_path):
    mount = f'mount -t tmpfs -o size=12m none "{tmp_path}" && exec "$@"'
    own_small_disk = [
        needs.program("unshare"),
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        mount,
        "-",
    ]
    if subprocess.run([*own_small_disk, "true"], capture_output=True).returncode:
        needs.lacking("permission to mount a small file system")
    with Shards(1, tmp_path, prefix=own_small_disk) as shards, sw.connect_sync(shards.url) as ps:
        table = ps.create_table(SPEC)
        fill(table, 10)
        ps.save("model")
        fill(table, 20_000)
        with pytest.raises(sw.CheckpointError, match=r"shard 0 .*No space left"):
            ps.save("model")
        assert table.stats().rows == 20_000
        ps.load("model")
        assert (table.stats().rows, table.pull(0)[0]) == (10, 1)
        fill(table, 9_000)
        ps.save("model")  # fits only if the failed save's first piece is gone


def test_shards_with_stores_of_their_own_cannot_save(tmp_path):
    with Shards(2, tmp_path / "a") as shards:
        shards.store = tmp_path / "b"
        shards.restart(1)
        with sw.connect_sync(shards.url) as ps:
            fill(ps.create_table(SPEC), 10)
            with pytest.raises(sw.CheckpointError, match="must share one checkpoint store"):
                ps.save("model")
            assert ps.checkpoints() == []


@pytest.mark.parametrize("command", ["serve", "up", "train"])
def test_a_store_that_cannot_be_written_stops_the_start(tmp_path, command):
    (tmp_path / "file").touch()
    done = run(command, "--checkpoints", tmp_path / "file", check=False)
    assert done.returncode == 1 and "file is not usable" in done.stderr
