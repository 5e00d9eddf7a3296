import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from shardwell.tables import routing


@given(
    st.lists(st.integers(0, 40) | st.integers(0, 2**64 - 1), max_size=200),
    st.sampled_from([1, 2, 3, 16, 64, 100]),
    st.integers(1, 19),
)
def test_shares_are_those_of_plain_python(listed, shards, dim):
    keys = np.array(listed, np.uint64)
    values = np.random.default_rng(0).integers(99, size=(keys.size, dim)).astype("f4")
    routes = routing.split(keys, shards)
    assert list(routes.runs) == sorted({key % shards for key in listed})
    last, sums = routes.combine(values, add=False), routes.combine(values, add=True)
    for shard, run in routes.runs.items():
        own = [key for key in dict.fromkeys(listed) if key % shards == shard]
        assert routes.keys[run].tolist() == own
        assert_array_equal(last[run], [values[keys == key][-1] for key in own])
    spread = routes.spread({shard: sums[run].copy() for shard, run in routes.runs.items()}, dim)
    assert spread.tolist() == [values[keys == key].sum(0).tolist() for key in keys]
    if listed:
        with pytest.raises(ValueError, match="shape"):
            routes.spread({shard: sums[run] for shard, run in routes.runs.items()}, dim + 1)
    strays = [number for number, key in enumerate(listed) if key % shards]
    assert routing.first_stray(keys, 0, shards) == (*strays, -1)[0]
