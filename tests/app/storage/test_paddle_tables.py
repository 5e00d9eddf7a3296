"""Paddle's click table against what real Paddle recorded, and against its formulas."""

import copy
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shardwell as sw
import shardwell.paddle as swp
from support.golden import GOLDEN, as_keys, assert_rows, read_lines, recorded, write_lines
from support.groups import in_group

CONFIG = recorded("traces/ctr_mixed.json")["config"]


@pytest.fixture
def lines(tmp_path):
    numbers = itertools.count()

    def lines(ps, table, **options):
        folder = tmp_path / f"export-{next(numbers)}"
        ps.export_table(table, folder, **options)
        return read_lines(folder)

    return lines


@pytest.mark.parametrize("name", sorted(path.name for path in (GOLDEN / "traces").iterdir()))
def test_traces(connect, lines, tmp_path, name):
    trace, ps = recorded(f"traces/{name}"), connect(3 if "mixed" in name else "local")
    counts = trace["config"]["accessor_class"] == "CtrCommonAccessor"
    if trace["rows_before"]:
        ps.import_table(
            "t", write_lines(tmp_path / "rows", trace["rows_before"]), config=trace["config"]
        )
    table = ps.create_table(swp.table_spec("t", trace["config"]))
    for step in trace["steps"]:
        keys = as_keys(step["ids"])
        assert_allclose(table.pull(keys, counts=counts), step["pulled"], atol=1e-6)
        table.push(keys, step["grads"], shows=step["shows"], clicks=step["clicks"], slots=7)
        assert_rows(lines(ps, "t"), step["rows_after"])
    end = trace["pulled_at_end"]
    assert_allclose(table.pull(as_keys(end), counts=counts), list(end.values()), atol=1e-6)


# Paddle's saved line for key 7 after three pushes. It has SharedAdam, which the traces lack.
@pytest.mark.parametrize(
    ("rule", "line"),
    [
        ("SparseNaiveSGDRule", "-0.125 -0.05 0.05"),
        ("SparseAdaGradSGDRule", "-0.0721647 0.75 -0.0130726 -0.0107823 7.5"),
        ("StdAdaGradSGDRule", "-0.0721647 0.75 -0.00669873 0.00180195 2 13"),
        (
            "SparseSharedAdamSGDRule",
            "-0.0029418 0.221 0.00224697 0.6561 0.996006 "
            "-0.000573513 0.000641402 0.01 0.0149898 0.729 0.997003",
        ),
    ],
)
def test_the_defaults_are_paddle_s(connect, lines, rule, line):
    group = "naive" if "Naive" in rule else "adam" if "Adam" in rule else "adagrad"
    part, ps = {"name": rule, group: {"initial_range": 0}}, connect("local")
    config = {
        "accessor_class": "SparseAccessor",
        "embedx_dim": 2,
        "embedx_threshold": 0,
        "shard_num": 1,
    }
    table = ps.create_table(
        swp.table_spec("t", config | {"embed_sgd_param": part, "embedx_sgd_param": part})
    )
    for shows, clicks, grad in [(2, 1, [1, 2, -4]), (2, 1, [1, 2, -4]), (1, 0, [0.5, -1, 3])]:
        table.push([7], [grad], shows=shows, clicks=clicks, slots=9)
    assert_rows(lines(ps, "t"), {"7": [9, 0, 2.3, 5, 2, *map(float, line.split())]})


def adagrad_v2(w, g, s):
    s["G"] = s.get("G", 0) + np.mean(g * g)
    return np.clip(w - 0.1 * g / (np.sqrt(s["G"]) + 1e-8), -0.3, 0.3)


def dense_adam(w, g, s):
    s["m"], s["v"] = 0.9 * s.get("m", 0) + 0.1 * g, 0.999 * s.get("v", 0) + 0.001 * g * g
    s["p1"], s["p2"] = 0.9 * s.get("p1", 0.9), 0.999 * s.get("p2", 0.999)
    r = np.sqrt(1 - s["p2"])
    return w - 0.1 * r / (1 - s["p1"]) * s["m"] / (np.sqrt(s["v"]) + 1e-8 * r)


def d2sum(w, g, s):
    s["n"], s["G"] = 0.9999 * s.get("n", 0) + 1, 0.9999 * s.get("G", 0) + g * g
    s["m"] = 0.99 * s.get("m", 0) + 0.01 * g
    return w - 0.1 * s["m"] * np.sqrt((s["n"] + s["n"] * 1e-8) / (s["G"] + s["n"] * 1e-8))


@pytest.mark.parametrize(
    ("optimizer", "formula"),
    [
        (sw.PaddleAdaGradV2(0.1, bounds=(-0.3, 0.3)), adagrad_v2),
        (sw.PaddleDenseAdam(0.1), dense_adam),
        (sw.PaddleD2SumAdam(0.1), d2sum),
        (sw.PaddleSummary(0.9), lambda w, g, s: 0.9 * w + g),
    ],
)
def test_the_other_rules_follow_their_formulas(connect, rng, optimizer, formula):
    table = connect("local").create_table(sw.SparseSpec("t", 6, optimizer))
    weights, state = table.pull(5).astype("f8"), {}
    for grad in rng.standard_normal((30, 6), "f4"):
        table.push(5, grad)
        weights = formula(weights, grad.astype("f8"), state)
    assert_allclose(table.pull(5), weights, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("accessor", ["sparse", "ctr"])
@pytest.mark.parametrize("name", ["emb_a", "emb_b"])
def test_saves_load_export_and_shrink_as_in_paddle(connect, lines, accessor, name):
    ps, model = connect(3), GOLDEN / "checkpoints" / accessor
    expected = recorded(model / "expected.json")["tables"][name]
    config, pulled = expected["config"], expected["pulled"]
    done = ps.import_table(name, model / "mode0" / expected["directory"], config=config)
    table = ps.table(name)
    assert done.rows == table.stats().rows == len(expected["mode0"])
    actual = table.pull(as_keys(pulled), counts=accessor == "ctr")
    assert_array_equal(actual, np.float32(list(pulled.values())))
    assert_rows(lines(ps, name), expected["mode0"])
    assert_rows(lines(ps, name, rows="base"), expected["mode2"])

    ps.import_table(name, model / "mode2" / expected["directory"], config=config, merge=True)
    assert_rows(lines(ps, name), expected["mode0"] | expected["mode2"])
    assert lines(ps, name, rows="delta") == {}
    assert ps.table(name).shrink() == len(expected["mode0"]) - len(expected["after_shrink"]) > 0
    # Paddle leaves embedx out of a line once the decayed score is under the threshold. We keep it.
    after = expected["after_shrink"]
    assert_rows({key: row[: len(after[key])] for key, row in lines(ps, name).items()}, after)


def test_a_checkpoint_keeps_every_kind_of_row(connect, rng, name):
    spec = swp.table_spec("t", CONFIG | {"embedx_threshold": 1, "entry": "count_filter_entry:3"})
    tables = [connect(where).create_table(spec) for where in ("local", 2)]

    def train():
        keys, grads = rng.zipf(1.3, (300, 2)) % 500, rng.standard_normal((300, 2, 5))
        clicks = rng.random((300, 1)) < 0.1
        for table in tables:
            table.push(keys, grads, clicks=clicks)

    train()
    stats = tables[1].stats()
    assert stats.waiting and 0 < stats.short_rows < stats.rows
    connect(2).save(name)
    (other := connect(3)).load(name)
    tables.append(other.table("t"))
    train()
    assert len({(table.shrink(), table.digest()) for table in tables}) == 1
    plain = other.create_table(sw.SparseSpec("plain", 5))
    other.load_table("t", name, into="plain", weights_only=True)
    other.load(name)
    assert plain.stats().rows == stats.rows
    assert_array_equal(plain.pull(range(500), missing="zeros"), tables[2].pull(range(500)))


def test_embedx_starts_within_the_range_and_the_learning_rate_reaches_both_parts(connect):
    rule = {"name": "SparseNaiveSGDRule", "naive": {"learning_rate": 1, "initial_range": 0.1}}
    slow = {"name": "SparseNaiveSGDRule", "naive": {"learning_rate": 0.5}}
    spec = swp.table_spec("t", CONFIG | {"embed_sgd_param": slow, "embedx_sgd_param": rule})
    table, keys = connect("local").create_table(spec), np.arange(1000)
    assert not table.pull(keys).any()
    table.push(keys, np.zeros((1000, 5)), shows=0)
    first = table.pull(keys)
    assert not first[:, 0].any() and 0.099 < np.abs(first[:, 1:]).max() <= 0.1
    table.push(keys, np.ones((1000, 5)), lr=0.2)
    assert_allclose(
        first - table.pull(keys), np.tile([0.1, 0.2, 0.2, 0.2, 0.2], (1000, 1)), atol=1e-6
    )


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_shows_and_clicks_go_through_communicators(clusters, connect, mode):
    def work(ps, member):
        with member.communicator(mode) as communicator:
            table = communicator.create_table(swp.table_spec("t", CONFIG))
            table.push([1, 2, 1], np.ones((3, 5)), shows=[2, 3, 4], clicks=[1, 0, 1])
            table.push([2], np.ones((1, 5)))
            communicator.step()
            communicator.barrier()
            return table.pull([1, 2], counts=True)[:, :2].tolist()

    connect(2)
    assert in_group(clusters[2].url, 2, work) == [[[12, 4], [8, 0]]] * 2


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("table_class", "SSDSparseTable", "table_class"),
        ("accessor_class", "CtrDymfAccessor", "accessor_class"),
        ("enable_revert", True, "enable_revert"),
        ("table_accessor_save_param", [{"param": 1, "converter": "awk"}], "converter"),
        ("fea_dim", 11, "fea_dim is 11"),
        ("entry", "count_filter_entry:many", "entry"),
        ("embedx_dim", None, "embedx_dim"),
        ("embed_sgd_param.name", "SparseFtrlRule", "SparseFtrlRule"),
        ("embed_sgd_param.adam", {"learning_rate": 1}, "would not read"),
        ("embed_sgd_param.adagrad.initial_range", 5, "beyond weight_bounds"),
        ("ctr_accessor_param.load_filter_slots", [3], "load_filter_slots"),
    ],
)
def test_a_setting_that_would_not_be_honoured_is_refused(path, value, cause):
    config = inner = copy.deepcopy(CONFIG)
    *groups, last = path.split(".")
    for group in groups:
        inner = inner[group]
    inner[last] = value
    with pytest.raises(sw.InvalidInputError, match=cause):
        swp.table_spec("t", config)
