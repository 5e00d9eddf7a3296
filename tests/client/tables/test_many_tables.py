"""`pull` and `push` of several tables, against each table's own."""

import httpx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwell as sw
from shardwell.protocol.specs import GeoSpec
from support.shards import requests_seen

SPECS = [
    sw.SparseSpec("plain", 5, sw.RowWiseAdaGrad(0.1)),
    sw.DenseSpec("dense", (13, 11), sw.Adam(0.1)),
    sw.SparseSpec("adam", 16, sw.Adam(0.1, weight_decay=0.1)),
    sw.SparseSpec("half", 3, sw.SGD(0.1), dtype="float16"),
    sw.SparseSpec("counted", 2, sw.AdaGrad(0.1), counts=sw.Counts(), admission=sw.AdmitByCount(2)),
    GeoSpec("geo", 4),
]


def batch(rng):
    keys = {spec.name: rng.integers(-20, 60, size=(rng.integers(4), 9)) for spec in SPECS}
    keys["dense"] = None
    return keys


@pytest.mark.parametrize(
    ("where", "options"),
    [
        ("local", {}),
        (1, {}),
        (3, {}),
        (3, {"request_bytes_max": 200}),
        (2, {"transport": httpx.AsyncHTTPTransport}),
    ],
)
def test_they_give_the_bits_of_each_table_s_own_calls(connect, rng, where, options):
    options = {name: each() if callable(each) else each for name, each in options.items()}
    ps, model = connect(where, **options), connect("local")
    tables = {spec.name: model.create_table(spec) for spec in SPECS}
    for spec in SPECS:
        ps.create_table(spec)
    keys = batch(rng)
    rows = ps.pull(keys)
    for step in range(12):
        grads = {name: rng.standard_normal(own.shape) for name, own in rows.items()}
        clicks = rng.integers(2, size=keys["counted"].shape)
        for name, table in tables.items():
            own = [] if name == "dense" else [keys[name]]
            assert_array_equal(rows[name], table.pull(*own), strict=True)
            more = {"adam": {"lr": 0.1 * step}, "counted": {"clicks": clicks}}.get(name, {})
            table.push(*own, grads[name], **more)
        pushed = {
            name: own if name == "dense" else (keys[name], own) for name, own in grads.items()
        }
        keys = batch(rng)
        rows = ps.push(pushed, lr={"adam": 0.1 * step}, clicks={"counted": clicks}, then_pull=keys)
        assert list(rows) == list(keys)
    assert [ps.table(name).digest() for name in tables] == [t.digest() for t in tables.values()]


@pytest.mark.slow
def test_each_call_is_one_request_per_shard(connect, clusters):
    ps = connect(3)
    keys = {f"t{n}": np.arange(9) for n in range(40)}
    for n, name in enumerate(keys):
        ps.create_table(sw.SparseSpec(name, 1 + n, sw.SGD(1)))
    before = list(map(requests_seen, clusters[3].urls))
    rows = ps.pull(keys)
    after = ps.push({name: (keys[name], rows[name]) for name in keys}, then_pull=keys)
    assert not np.concatenate(list(after.values()), 1).any()
    assert list(map(requests_seen, clusters[3].urls)) == [each + 2 for each in before]
    assert not ps.pull({"t0": [99]}, missing="zeros")["t0"].any()
    assert ps.pull({}) == {} and ps.push({}) is None


GOOD = {"a": ([0, 1], np.ones((2, 2)))}


@pytest.mark.parametrize(
    ("grads", "options", "cause"),
    [
        ({"b": ([0, 1], np.ones((2, 3)))}, {}, "'b' needs values of shape"),
        ({"b": ([0, 1], [[1], [np.nan]])}, {}, "'b'.* NaN"),
        ({"b": np.ones((2, 1))}, {}, r"\(keys, grads\)"),
        ({"c": ([0], [[1]])}, {}, "no table 'c'"),
        ({}, {"lr": {"b": 1}}, "'b', which is not pushed"),
        ({}, {"lr": -1}, "lr for table 'a'"),
        ({}, {"clicks": {"a": 1}}, "counts"),
        ({}, {"then_pull": {"b": [0.5]}}, "integers"),
        ({}, {"then_pull": {"c": [0]}}, "no table 'c'"),
        ({}, {"then_pull": {"b": None}}, "needs keys"),
        ({}, {"then_pull": {"b": [0]}, "missing": "none"}, "missing"),
        ({}, {"rate": 1}, "rate"),
    ],
)
def test_a_bad_part_refuses_the_call_before_anything_is_sent(
    connect, clusters, grads, options, cause
):
    ps = connect(2)
    ps.create_table(sw.SparseSpec("a", 2)), ps.create_table(sw.SparseSpec("b", 1))
    before = list(map(requests_seen, clusters[2].urls))
    with pytest.raises(sw.ShardwellError, match=cause):
        ps.push(GOOD | grads, **options)
    assert list(map(requests_seen, clusters[2].urls)) == before
    assert [each.rows for each in ps.tables().values()] == [0, 0]


@pytest.mark.parametrize("plain_keys", [0, 1, 2, 50, 5000])
@pytest.mark.parametrize("counted_keys", [1, 2])
@pytest.mark.parametrize("order", [1, -1])
def test_counts_are_right_beside_a_table_that_has_none(connect, plain_keys, counted_keys, order):
    ps = connect("local")
    counted = ps.create_table(sw.SparseSpec("counted", 1, counts=sw.Counts()))
    ps.create_table(sw.SparseSpec("plain", 1))
    sizes = [("counted", counted_keys), ("plain", plain_keys)][::order]
    grads = {name: (np.arange(size), np.ones((size, 1))) for name, size in sizes}
    ps.push(grads, shows={"counted": 5}, clicks={"counted": 3})
    assert counted.pull(range(counted_keys), counts=True)[:, :2].tolist() == [[5, 3]] * counted_keys
