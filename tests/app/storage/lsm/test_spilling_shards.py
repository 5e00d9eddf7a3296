"""Real shards that spill: killed, replicated, resized, watched, and far beyond their memory."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from prometheus_client.parser import text_string_to_metric_families

import shardwell as sw
from support.faults import Durable, run_faults, sequential
from support.shards import ROOT, http, peak_bytes, run, wait_for
from support.spill import SpillingShards, files_of

TINY = ["--spill", "--cache-bytes=60000", "--snapshot-after=1MB"]
TINIER = [*TINY, "--cache-bytes=5000"]  # for a table that is split between shards


@pytest.mark.slow
@pytest.mark.parametrize("has_replicas", [False, True])
def test_no_fault_loses_or_doubles_a_write(has_replicas, tmp_path, request):
    environment = request.getfixturevalue("shared_plane").environment if has_replicas else None
    with Durable(tmp_path, 1, environment, TINY) as cluster:
        outcome = run_faults(cluster, 3, seed=1)
        assert outcome.injected["kill"] and any(files_of(cluster.data(p)) for p in cluster.places)
    assert (outcome.lost, outcome.doubled) == (0, 0)
    assert outcome.has_equal_bits


@pytest.mark.slow
def test_resizes_keep_the_bits(tmp_path):
    with (
        Durable(tmp_path, 1, flags=TINIER, spares=1, has_wires=False) as cluster,
        sw.connect_sync(cluster.urls[0]) as ps,
        sw.connect_sync("local") as plain,
    ):
        for count in (2, 1):
            for each in (ps, plain):
                sequential(each, lambda step: step < 8, False)
            ps.resize(cluster.all_urls[:count])
            wait_for(lambda count=count: files_of(cluster.data((count - 1, 0))))
            assert ps.table("adam").digest() == plain.table("adam").digest()


@pytest.mark.slow
def test_a_table_far_beyond_memory_stays_within_it(tmp_path):
    """The process is given about 100 MiB for rows, and the table has 400."""
    limit, count, step, dim = 400 << 20, 400_000, 4000, 256
    flags, store = [f"--max-memory={limit}"], tmp_path / "store"

    def rows_of(keys):
        return np.repeat(keys.astype("f4")[:, None], dim, axis=1)

    some = np.arange(0, count, 97)
    with SpillingShards(1, tmp_path, store, flags) as shards, sw.connect_sync(shards.url) as ps:
        table = ps.create_table(sw.SparseSpec("t", dim, sw.Sum(), sw.Zeros(), counts=sw.Counts()))
        for start in range(0, count, step):
            table.push(keys := np.arange(start, start + step), rows_of(keys))
        assert table.shrink() == 0
        assert table.delete(range(1, 1000, 97)) == 11
        assert sum(page.keys.size for page in table.scan()) == count - 11
        digest = table.digest()
        ps.save("all")
        ps.publish("all")
        table = ps.load_table("t", "all")
        assert peak_bytes(shards.processes[0]) < limit
        shards.restart(0)
        assert table.digest() == digest
        assert peak_bytes(shards.processes[0]) < limit
        shards.kill(0)
        refused = run("serve", "--port=0", f"--data-dir={tmp_path / '0'}", *flags, check=False)
        assert "--spill" in refused.stderr
    flags += ["--read-only", "--channel=prod"]
    with SpillingShards(1, tmp_path, store, flags) as shards, sw.connect_sync(shards.url) as ps:
        assert_array_equal(ps.table("t").pull(some), rows_of(some))
        assert peak_bytes(shards.processes[0]) < limit


def test_status_and_the_metrics_show_the_cache_and_the_disk(tmp_path):
    flags = ["--cache-bytes=1", "--max-disk=1Gi"]
    with SpillingShards(1, tmp_path, flags=flags) as shards, sw.connect_sync(shards.url) as ps:
        table = ps.create_table(sw.SparseSpec("t", 4))
        table.set(range(1000), np.ones((1000, 4)))
        table.pull(range(500))
        wait_for(lambda: not ps.shards()[0].disk.rows_in_memory)
        shown = run("status", "--url", shards.url).stdout
        (own,) = json.loads(run("status", "--json", "--url", shards.url).stdout)["shards"]
        families = text_string_to_metric_families(http.get(f"{shards.url}/metrics").text)
    assert re.search(r"0 +0 +1,000 +0\.0% +[\d.]+ ?KiB of 1(\.0)? ?GiB", shown), shown
    assert own["disk"]["used_bytes"] == sum(f.stat().st_size for f in files_of(tmp_path / "0"))
    values = {each.name: each.value for family in families for each in family.samples}
    assert values["shardwell_spill_rows_on_disk"] == 1000
    assert values["shardwell_spill_keys_missed_total"] == 500
    for file in ("dashboard.json", "alerts.yaml"):
        text = (ROOT / "k8s/components/monitoring" / file).read_text()
        assert set() < set(re.findall(r"shardwell_spill_\w+", text)) <= values.keys()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("serve --spill --in-memory", "--spill needs a data folder"),
        ("up --spill --in-memory", "--spill needs a data folder"),
        ("serve --data-dir=d --max-disk=1Gi", "--max-disk needs --spill"),
        ("serve --data-dir=d --spill --max-disk=500", "at least 16"),
        ("serve --channel=a --checkpoints=c", "need --read-only"),
        ("serve --read-only --checkpoints=c", "exactly one of --channel and --follow"),
        ("serve --read-only --channel=a --follow=b --checkpoints=c", "exactly one of"),
        ("serve --read-only --channel=a", "--read-only needs --checkpoints"),
        ("serve --read-only --channel=a --checkpoints=c --save-every=9", "with --save-every"),
        ("serve --replica=1", "need --lease"),
        ("serve --lease=a --in-memory", "--lease needs a --data-dir"),
        ("serve --lease=a", "--peers must list two URLs"),
    ],
)
def test_flags_that_do_not_go_together_are_named(flags, cause, tmp_path):
    refused = run(*flags.split(), check=False, cwd=tmp_path)
    assert cause in " ".join(refused.stderr.replace("│", " ").split())
    assert not list(tmp_path.iterdir())
