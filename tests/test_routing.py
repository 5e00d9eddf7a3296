import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from shardwell import routing


@given(
    st.lists(st.integers(0, 40) | st.integers(0, 2**64 - 1), max_size=200),
    st.sampled_from([1, 2, 3, 16, 64, 100]),
    st.integers(1, 19),
)
def test_shares_are_those_of_plain_python(listed, shards, dim):
    keys = np.array(listed, np.uint64)
    values = np.random.default_rng(0).integers(99, size=(keys.size, dim)).astype("f4")
    shares, spread = routing.split(keys, shards), np.zeros_like(values)
    assert list(shares) == sorted({key % shards for key in listed})
    for shard, share in shares.items():
        own = [key for key in dict.fromkeys(listed) if key % shards == shard]
        assert share.keys.tolist() == own
        assert_array_equal(share.combine(values, add=False), [values[keys == k][-1] for k in own])
        share.spread(share.combine(values, add=True), spread)
    assert spread.tolist() == [values[keys == key].sum(0).tolist() for key in keys]
    strays = [number for number, key in enumerate(listed) if key % shards]
    assert routing.first_stray(keys, 0, shards) == (*strays, -1)[0]
