import json
import subprocess

import numpy as np
import psutil
import pytest

import shardwell as sw
from support.shards import SHARDWELL, free_ports, run


def test_status_save_and_load(clusters, connect, name):
    connect(2).create_table(sw.SparseSpec("emb", 2)).push([1, 2, 3], [[1, 1]] * 3)
    other = connect(3)
    assert "emb" in run("status", "--url", clusters[2].url).stdout
    saved = json.loads(run("save", name, "--url", clusters[2].urls[1], "--json").stdout)
    assert saved["tables"] == {"emb": 3}
    assert "into 3 shards" in run("load", name, "--url", ",".join(clusters[3].urls)).stdout
    status = json.loads(run("status", "--url", clusters[3].url, "--json").stdout)
    assert status["tables"]["emb"]["rows_per_shard"] == [1, 1, 1]
    assert other.table("emb").contains(3)
    run("drop", "emb", "--url", clusters[3].url)
    assert other.tables() == {}
    failed = run("load", "never", "--url", clusters[2].url, check=False)
    assert (failed.returncode, failed.stderr) == (1, "error: there is no checkpoint 'never'\n")


@pytest.mark.parametrize("suffix", ["", "@"])
def test_load_speaks_only_of_its_own_checkpoint(clusters, connect, store, name, suffix):
    ps = connect(2)
    ps.create_table(sw.SparseSpec("emb", 2))
    ps.save(name, attachments={"torch": b"dense weights"})
    ps.save(f"{name}-damaged")
    (store / f"{name}-damaged" / "manifest.json").write_text("{")
    loaded = run("load", name + suffix, "--url", clusters[2].url)
    ps.delete_checkpoint(f"{name}-damaged")
    (notice,) = loaded.stderr.splitlines()
    assert notice.startswith(f"{name}{suffix} also has dense weights")


@pytest.mark.slow
def test_bench_measures_every_workload_and_cleans_up(clusters, connect):
    ps = connect(2)
    flags = ["--keys=50000", "--seconds=0.1", "--dim=16", "--json", "--url", clusters[2].url]
    results = json.loads(run("bench", *flags).stdout)["results"]
    assert [(each["batch"], each["distribution"]) for each in results] == [
        (batch, ids) for batch in (4096, 512) for ids in ("uniform", "zipf")
    ]
    for each in results:
        assert each["ids_per_second"] > 0 and each["raw_socket_ids_per_second"] > 0
        assert 0 < each["pull_p50_ms"] < each["step_p50_ms"] <= each["step_p99_ms"]
        assert 68 < each["bytes_per_row"] <= 68 + 24
    assert ps.tables() == {}


@pytest.mark.slow
def test_up_restarts_a_killed_shard_and_ends_when_one_cannot_start(tmp_path):
    port = free_ports(2)[0]
    flags = [f"--port={port}", f"--checkpoints={tmp_path}", f"--data-dir={tmp_path / 'data'}"]
    flags += ["--spill", "--max-disk=1Gi"]
    with subprocess.Popen([SHARDWELL, "up", "--shards=1", *flags], stdout=subprocess.PIPE) as up:
        try:
            assert b"ready" in up.stdout.readline()
            with sw.connect_sync(f"http://127.0.0.1:{port}", deadline_s=120) as ps:
                table = ps.create_table(sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros()))
                table.push([1], [[1]])
                psutil.Process(up.pid).children()[0].kill()
                table.push([1], [[1]])
                assert table.pull([1]) == 2
                assert ps.shards()[0].disk.limit_bytes == 1 << 30
        finally:
            up.terminate()
    failed = run("up", "--shards=2", *flags, check=False, timeout=120)
    assert failed.returncode == 1 and "shard 0 of 1" in failed.stderr


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda: sw.SparseSpec("t", 4, sw.Adam), r"optimizer: .* such as Adam\(\)"),
        (lambda: sw.SparseSpec("t", 4, "adam"), r"optimizer: .* such as Adam\(\)"),
        (lambda: sw.SparseSpec("a/b", 4), "name: a name is 1 to 128 letters"),
        (lambda: sw.Adam(learning_rate=0.1), "learning_rate: .*there are lr, "),
        (lambda: sw.connect("local", timeout=3), "^connect: timeout: .*there are timeout_s, "),
    ],
)
def test_common_mistakes_get_a_hint(call, hint):
    with pytest.raises(sw.InvalidInputError, match=hint):
        call()


def test_home_folders_and_numpy_metadata(connect, name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ps = connect("local")
    ps.create_table(sw.SparseSpec("t", 1)).set([1], [[2]])
    ps.export_table("t", "~/new/t.parquet")
    assert (tmp_path / "new/t.parquet").exists()
    assert ps.import_table("copy", "~/new/t.parquet").rows == 1
    ps.save(name, metadata={"loss": np.float32(0.5)})
    assert ps.load(name) == {"loss": 0.5}
