import json

import shardwell as sw
from support.shards import run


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
