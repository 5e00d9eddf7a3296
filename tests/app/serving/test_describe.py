"""`describe`, `inspect`, reprs, and errors that name the next step."""

import json

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol.specs import PaddleSpec
from support.shards import http, run

COUNTED = sw.SparseSpec("t", 4, sw.Sum(), sw.Zeros(), counts=sw.Counts())


def test_describe_agrees_with_numpy(ps, rng):
    table, keys = ps.create_table(COUNTED), np.arange(2**63, 2**63 + 1000, dtype=np.uint64)
    rows = (rng.standard_normal((1000, 4)) * 10 ** rng.uniform(-3, 3, (1000, 1))).astype("f4")
    rows[:5] = 0
    table.push(keys, rows, shows=np.arange(1000))
    for _ in range(3):
        table.shrink()
        table.push(keys[:100], np.zeros((100, 4)), shows=0)
    found, norms = table.describe(), np.linalg.norm(rows.astype(float), axis=1)
    assert (found.rows, found.examined, found.non_finite) == (1000, 1000, 0)
    assert found.norms[0] == (0, 5)
    for least, count in found.norms[1:]:
        assert count == ((norms >= least) & (norms < least * 2**0.25)).sum()
    assert found.norm_at(0.5) == pytest.approx(np.median(norms), rel=0.15)
    assert found.idle == [(0, 100), (2, 900)]
    assert found.most_shown == [(2**63 + n, n) for n in range(999, 989, -1)]


@pytest.mark.parametrize(
    "spec",
    [
        sw.SparseSpec("t", 2),
        sw.SparseSpec("t", 2, dtype="float16"),
        sw.SparseSpec("t", 2, admission=sw.AdmitByCount(2)),
        PaddleSpec("t", 2, embedx_threshold=0.25),
    ],
    ids=["plain", "half", "admission", "paddle"],
)
def test_only_pulls_count_towards_the_missing_share(ps, name, spec):
    table = ps.create_table(spec)
    assert table.describe().missing_share is None and table.describe().norm_at(0.5) is None
    table.push([1, 2, 3], np.ones((3, 2)), **({"shows": [2, 3, 3]} if spec.counts else {}))
    if spec.admission:
        table.push([4], np.ones((1, 2)))
    table.contains([1, 9]), table.digest(), list(table.scan()), ps.save(name)
    table.pull([1, 2, 3, 4])
    found = table.describe()
    assert (found.rows, found.examined, found.pulled, found.missing_share) == (3, 3, 4, 0.25)


def test_rows_that_are_not_finite_are_counted(ps):
    table = ps.create_table(sw.SparseSpec("t", 2, sw.Sum()))
    table.set([1, 2, 3], [[3e38, 3e38], [3e38, 0], [1, 1]])
    table.push([2], [[3e38, 0]])
    found = table.describe()
    assert found.non_finite == 1 and sum(count for _, count in found.norms) == 2
    assert "1 not finite" in repr(found)


def test_a_large_table_is_sampled_fairly_when_time_runs_out(connect):
    table, keys = connect("local").create_table(sw.SparseSpec("t", 1)), np.arange(200_000)
    table.set(keys, np.where(keys < 50_000, 1, 4)[:, None])
    found = table.describe(seconds=1e-6)
    assert found.rows == 200_000 and 1000 < found.examined < 50_000
    assert dict(found.norms)[1] / found.examined == pytest.approx(0.25, abs=0.03)


def test_a_dense_table_is_described_by_its_blocks(ps):
    table = ps.create_table(sw.DenseSpec("d", (128,)))
    table.set(np.ones(128))
    assert table.describe().norms == [(8, 2)]


def test_inspect_draws_histograms_and_the_metrics_have_the_missing_keys(connect, clusters):
    table, url = connect(1).create_table(COUNTED), clusters[1].url
    assert "0 rows" in run("inspect", "t", "--url", url).stdout
    rows = [[0, 0, 0, 0], [1e-9, 0, 0, 0], [2, 0, 0, 0], [0, 2, 0, 0]]
    table.push([1, 2, 3, 2**64 - 1], rows, shows=[0, 1, 2, 8])
    table.pull([1, 2, 3, 4])
    lines = [line.split() for line in run("inspect", "t", "--url", url).stdout.splitlines()]
    assert ["pulled", "keys", "with", "no", "row:", "25.0%", "of", "4"] in lines
    assert [str(2**64 - 1), "█" * 40, "8"] in lines and ["3", "█" * 10, "2"] in lines
    assert ["0", "█" * 20, "1"] in lines
    found = json.loads(run("inspect", "t", "--url", url, "--json").stdout)
    assert found["most_shown"][0] == [str(2**64 - 1), 8] and found["missing_share"] == 0.25
    metrics = http.get(f"{url}/metrics").text.splitlines()
    assert 'shardwell_table_keys_pulled_total{table="t"} 4.0' in metrics
    assert 'shardwell_table_keys_missing_total{table="t"} 1.0' in metrics
    absent = run("inspect", "u", "--url", url, check=False)
    assert absent.returncode == 1 and "no table 'u' (tables: t)" in absent.stderr


def test_reprs_are_one_short_line(connect, name):
    ps, scores = connect("local", namespace="exp"), sw.Scores()
    table = ps.create_table(sw.SparseSpec("t", 4))
    table.set(np.arange(1500), np.ones((1500, 4)))
    assert repr(scores).startswith("<Scores of 0 examples")
    scores.add([2.0, -1.0], [1, 0])
    for shown, fact in (
        (ps, "at local, namespace 'exp'"),
        (table, "'t': sparse with dim 4, AdaGrad"),
        (table.stats(), "1,500 rows"),
        (table.describe(), "1,500 of 1,500 rows"),
        (ps.shards()[0], "0 of 1"),
        (ps.save(name), "1,500 rows"),
        (ps.publish(name, name), name),
        (scores, "AUC 1.0000"),
    ):
        assert fact in repr(shown) and len(repr(shown)) < 160 and "\n" not in repr(shown)
    ps.drop_table("t")
    assert "dropped" in repr(table)


@pytest.mark.parametrize("ids", [["ada"], "ada", [b"ada"], np.array(["ada"]), [1, "ada"]])
def test_strings_as_keys_are_sent_to_hash_ids(connect, ids):
    table = connect("local").create_table(COUNTED)
    for attempt in (table.pull, table.delete, lambda ids: table.push(ids, np.ones((1, 4)))):
        with pytest.raises(sw.InvalidInputError, match="hash_ids"):
            attempt(ids)


def test_another_spec_names_both_ways_out(ps):
    ps.create_table(sw.SparseSpec("t", 4, sw.SGD(0.1)))
    with pytest.raises(sw.ConflictError, match=r"seed is 0, not 1.*that it has.*`drop_table`"):
        ps.create_table(sw.SparseSpec("t", 4, sw.SGD(0.1), seed=1))
