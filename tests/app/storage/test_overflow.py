"""Weights that overflow: half precision saturates, and JSON spells out NaN and infinity."""

import ml_dtypes
import numpy as np
import pytest

import shardwell as sw
from support.shards import http

LARGEST = {"float16": 65504.0, "bfloat16": float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)}
HUGE = 3e38
OPTIMIZERS = [
    sw.Sum(),
    *(kind(lr=1e30) for kind in (sw.SGD, sw.AdaGrad, sw.RowWiseAdaGrad, sw.Adam)),
]


@pytest.mark.parametrize("dtype", LARGEST)
def test_a_step_that_overflows_float32_stops_at_the_largest_half(connect, dtype):
    table = connect("local").create_table(sw.SparseSpec("t", 2, sw.SGD(lr=10), dtype=dtype))
    table.push([1], [[HUGE, -HUGE]])
    assert table.pull([1]).tolist() == [[-LARGEST[dtype], LARGEST[dtype]]]


@pytest.mark.parametrize("counts", [None, sw.Counts()])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: type(optimizer).__name__)
@pytest.mark.parametrize("dtype", LARGEST)
def test_no_write_makes_a_half_infinite(connect, dtype, optimizer, counts, rng):
    spec = sw.SparseSpec("t", 5, optimizer, dtype=dtype, counts=counts)
    table, keys = connect("local").create_table(spec), np.arange(50)
    for step in range(12):
        values = rng.choice([-3.4e38, -1e20, -7e4, 0, 1e-30, 1, 65520, 3.4e38], (keys.size, 5))
        (table.push if step % 5 else table.set)(keys, values)
        assert np.isfinite(table.pull(keys)).all()


def test_json_never_gives_null_for_a_weight(clusters, connect):
    ps, url = connect(1), clusters[1].url
    sparse = ps.create_table(sw.SparseSpec("t", 3, sw.SGD(lr=10), sw.Zeros()))
    sparse.push([1], [[HUGE, -HUGE, HUGE]])
    sparse.push([1], [[0, 0, -HUGE]])
    ps.create_table(sw.DenseSpec("d", (2,), sw.SGD(lr=10), sw.Zeros())).push([HUGE, -0.5])
    row = ["-Infinity", "Infinity", "NaN"]
    for route in "pull", "lookup":
        assert http.post(f"{url}/v1/tables/t/{route}", json={"keys": [1]}).json()["values"] == [row]
    assert row in http.post(f"{url}/v1/tables/t/scan", json={}).json()["arrays"]["0.weights"]
    assert http.post(f"{url}/v1/tables/d/pull", json={}).json()["values"] == ["-Infinity", 5]
