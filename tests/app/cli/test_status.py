"""What an operator sees: status, metrics and digests."""

import json
import os
import re
import signal
import subprocess
from importlib.metadata import version

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import shardwell as sw
from shardwell.protocol.lease_requests import AcquireTables
from shardwell_server.cli.inventory import call
from support.shards import ROOT, SHARDWELL, Shards, http, run
from support.terminal import run_on_terminal


def test_status_shows_shards_and_warns_of_skew(clusters, connect):
    ps, url = connect(2), clusters[2].url
    for name, keys in {"even": np.arange(0, 2000, 2), "fair": np.arange(999), "few": [0]}.items():
        ps.create_table(sw.SparseSpec(name, 1)).push(keys, np.ones((len(keys), 1)))
    found = json.loads(run("status", "--url", url, "--json", "--digest").stdout)
    assert [shard["rows"] for shard in found["shards"]] == [1501, 499]
    assert all(0 < shard["resident_bytes"] < shard["limit_bytes"] for shard in found["shards"])
    (warning,) = found["warnings"]
    assert "'even' has skewed keys: shard 0 holds 2.0 times" in warning
    assert found["tables"]["fair"]["digest"] == ps.table("fair").digest()


def test_status_shows_the_rest_when_a_shard_is_down(clusters):
    shard = clusters[2].processes[1]
    os.kill(shard.pid, signal.SIGSTOP)
    try:
        done = run("status", "--url", clusters[2].url, check=False)
    finally:
        os.kill(shard.pid, signal.SIGCONT)
    assert done.returncode == 1
    assert (
        clusters[2].url in done.stdout
        and f"problem: shard 1 ({clusters[2].urls[1]})" in done.stdout
    )


@pytest.mark.slow
def test_watch_shows_rates(clusters, connect):
    table = connect(2).create_table(sw.SparseSpec("t", 1))
    command = [SHARDWELL, "status", "--watch", "--json", "--url", clusters[2].url]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            views = [json.loads(process.stdout.readline())]
            table.pull(np.arange(0, 20_000, 2))
            views += [json.loads(process.stdout.readline()) for _ in range(2)]
        finally:
            process.terminate()
    pulled = np.array([[s["keys_pulled_per_second"] for s in view["shards"]] for view in views[1:]])
    seconds = np.diff([view["time"] for view in views])
    np.testing.assert_allclose(seconds @ pulled, [10_000, 0], atol=5)


def test_metrics_count_what_happened(clusters, connect, name):
    def read():
        families = text_string_to_metric_families(http.get(f"{clusters[1].url}/metrics").text)
        return {
            (sample.name.removeprefix("shardwell_"), *sorted(sample.labels.values())): sample.value
            for family in families
            for sample in family.samples
        }

    ps, before = connect(1), read()
    table = ps.create_table(sw.SparseSpec("t", 1))
    table.push([1, 2, 2], np.ones((3, 1)))
    table.pull([1, 2, 3])
    http.post(f"{clusters[1].url}/v1/tables/t/pull", content="{")
    ps.save(name)
    after = read()
    for series, grown in {
        ("keys_total", "push"): 2,
        ("keys_total", "pull"): 3,
        ("request_seconds_count", "Pull"): 1,
        ("refusals_total", "malformed_body"): 1,
        ("table_rows", "sparse", "t"): 2,
        ("table_bytes", "t"): table.stats().bytes,
    }.items():
        assert after[series] - before.get(series, 0) == grown
    assert after["checkpoint_age_seconds",] <= 5
    manual = (ROOT / "docs/monitoring.md").read_text()
    names = {series[0] for series in after if not series[0].startswith(("process_", "request_s"))}
    assert [name for name in names if f"`{name}" not in manual and "_created" not in name] == []


def test_a_digest_sees_every_change_and_no_shard_count(connect, rng):
    keys, grads = rng.integers(2**63, size=500), rng.normal(size=(500, 3))
    digests = set()
    for where, order in (("local", 1), (2, -1), (3, 1)):
        ps = connect(where)
        table = ps.create_table(sw.SparseSpec("t", 3, sw.Adam()))
        table.push(keys[::order], grads[::order])
        dense = ps.create_table(sw.DenseSpec("d", (500,)))
        dense.push(grads[:, 0])
        digests.add((table.digest(), dense.digest()))
    assert len(digests) == 1

    seen, rows = [table.digest()], table.pull(keys[:2])
    for change in (
        lambda: table.set(keys[:2], rows[::-1]),  # the same rows under other keys
        lambda: table.set(keys[:2], np.nextafter(rows, np.float32(9))),
        lambda: table.push(keys[:1], grads[:1], lr=0),  # optimizer state alone
        lambda: table.set([5], [[0, 0, 0]]),
    ):
        change()
        seen.append(table.digest())
    assert len(set(seen)) == 5


def test_status_shows_the_essentials(cluster):
    def essentials():
        lines = cluster.run("status").stdout.partition("\n\n")[0].splitlines()
        return dict(re.split(" {2,}", line) for line in lines)

    cluster.write(1)
    assert essentials() == {
        "version": version("shardwell"),
        "durability": "NONE: rows are in memory only",
        "access": "no tokens, loopback only",
        "last save": "none; no schedule",
        "unsaved": "emb",
    }
    cluster[""].save("monday")
    facts = essentials()
    assert facts["unsaved"] == "nothing" and re.match(r"monday, \d+ s ago", facts["last save"])


@pytest.mark.slow
def test_a_dead_shard_is_shown_as_down_and_nothing_is_cut_on_a_narrow_terminal(tmp_path):
    with Shards(2, tmp_path) as shards:
        shards.kill(0)
        urls = ",".join(shards.urls)
        report = json.loads(run("status", "--url", urls, "--json", check=False).stdout)
        assert [(each["url"], each["state"]) for each in report["down"]] == [(shards.url, "down")]
        screen, _ = run_on_terminal(
            "status", "--watch", "--url", shards.urls[1], columns=50, until=lambda s: "problem" in s
        )
        assert re.search(rf"0 +{shards.url} +\S*DOWN", screen)
        assert "Connect call failed" in " ".join(screen.split())
        assert f"<td>{shards.url}</td><td>DOWN</td>" in http.get(shards.urls[1]).text


def test_the_home_page_shows_the_cluster_and_users_text_stays_text(cluster):
    cluster.write(1)
    cluster[""].publish(cluster[""].save("monday").name)
    tables = {"emb": cluster[""].tables()["emb"].generation}
    lease = AcquireTables("job", "token", tables, "<script>x</script>", 60)
    call(cluster[""], lease)
    page = http.get(cluster.shards.urls[1])
    assert "default-src 'none'" in page.headers["content-security-policy"]
    for cell in *cluster.shards.urls, "emb", "monday", "prod", "&lt;script&gt;x&lt;/script&gt;":
        assert f"<td>{cell}</td>" in page.text
