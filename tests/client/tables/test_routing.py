import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.protocol.plans import Plan, PlannedTable
from shardwell.tables.routing import has_repeats, route, runs_of

KEYS = st.lists(st.integers(0, 40) | st.integers(0, 2**64 - 1), max_size=200)


@given(
    st.lists(st.tuples(KEYS, st.integers(1, 19)), min_size=1, max_size=4),
    st.sampled_from([1, 2, 3, 16, 64, 100]),
)
def test_shares_are_those_of_plain_python(tables, shards):
    rng, layout = np.random.default_rng(0), ShardLayout.of_size(shards)
    plan = Plan([PlannedTable(f"t{n}", None, dim) for n, (_, dim) in enumerate(tables)])
    keys = [np.array(listed, np.uint64) for listed, _ in tables]
    values = [rng.integers(99, size=(len(listed), dim)).astype("f4") for listed, dim in tables]
    sizes, flat = np.array(list(map(len, keys))), np.concatenate(keys)
    routing = route(plan, sizes, flat, layout)
    last, sums = (routing.combine(runs_of(values), add=add)[0] for add in (False, True))

    bundles = {shard: bundle for shard, bundle, _ in routing.bundles(last)}
    assert list(bundles) == sorted({key % shards for key in flat.tolist()})
    for shard, bundle in bundles.items():
        for (table, run, words), listed, rows in zip(bundle.spans(), keys, values, strict=True):
            own = [key for key in dict.fromkeys(listed.tolist()) if key % shards == shard]
            assert bundle.keys[run].tolist() == own
            expected = np.reshape([rows[listed == key][-1] for key in own], (-1, table.width))
            assert_array_equal(bundle.values[words].reshape(-1, table.width), expected)
        assert not has_repeats(bundle.sizes, bundle.keys)
    assert has_repeats(sizes, flat) == (routing.keys.size < flat.size)

    spread = [np.empty_like(each) for each in values]
    routing.scatter_rows(sums, runs_of(spread))
    for listed, rows, found in zip(keys, values, spread, strict=True):
        assert found.tolist() == [rows[listed == key].sum(0).tolist() for key in listed]
    with pytest.raises(AssertionError, match="beyond the rows"):
        routing.scatter_rows(np.append(sums, np.float32(0)), runs_of(spread))
    strays = [number for number, key in enumerate(flat.tolist()) if key % shards]
    assert ShardPlace(0, layout).first_foreign_key(flat, sizes, plan.blocks) == (*strays, -1)[0]


@given(st.data(), st.integers(1, 19), st.booleans())
def test_a_combination_tells_if_any_row_or_sum_is_not_finite(data, dim, add):
    keys = np.array(data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=12)), np.uint64)
    rows = np.ones((keys.size, dim), np.float32)
    odd = st.sampled_from([np.nan, np.inf, -np.inf, 3e38, 3e38, -0.0, 1e-45])
    column = data.draw(st.integers(0, dim - 1))
    for row in data.draw(st.sets(st.integers(0, keys.size - 1), max_size=3)):
        rows[row, column] = data.draw(odd)
    sums = np.zeros((6, dim), np.float32)
    with np.errstate(all="ignore"):
        np.add.at(sums, keys, rows)
    plan = Plan([PlannedTable("t", None, dim)])
    routing = route(plan, np.array([keys.size]), keys, ShardLayout.of_size(2))
    _, is_finite = routing.combine(runs_of([rows]), add=add)
    assert is_finite == np.isfinite(sums if add else rows).all()
