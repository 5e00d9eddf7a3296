import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardwell.runtime.jit import mix
from shardwell_server.tables.row_store import RowStore

COUNT = 600_000
PATTERNS = {
    "sequential": np.arange(COUNT, dtype=np.uint64),
    "strided": np.arange(COUNT, dtype=np.uint64) * np.uint64(4096),
    "high bits": np.arange(COUNT, dtype=np.uint64) << np.uint64(44),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_rows_survive_growth(pattern):
    keys, store = PATTERNS[pattern], RowStore(1, lambda size: None)
    for part in np.array_split(np.arange(COUNT), 37):
        store.write(store.find_or_add(keys[part]), 0, part[:, None].astype("f4"))
    _, absent, values = store.find(keys, 1)
    assert (store.count, absent) == (COUNT, 0)
    assert_array_equal(values[:, 0], np.arange(COUNT))
    assert_array_equal(store.keys(0, COUNT), keys)
    assert store.find(~keys)[1] == COUNT
    assert store.nbytes / COUNT < 4 + 24


def unmix(bits):
    def unshift(z, by):
        return z ^ z >> by ^ z >> 2 * by

    bits = unshift(bits, 31) * pow(0x94D049BB133111EB, -1, 2**64) % 2**64
    return unshift(unshift(bits, 27) * pow(0xBF58476D1CE4E5B9, -1, 2**64) % 2**64, 30)


def test_keys_with_one_partition_and_tag_stay_apart():
    store = RowStore(1, lambda size: None)
    hashes = [0xAB << 56 | middle << 32 | 0xFFFFFFFF for middle in range(300)]
    keys = np.array([unmix(each) for each in hashes], np.uint64) ^ store._index._salt
    assert mix(keys ^ store._index._salt).tolist() == hashes
    assert store.find_or_add(np.tile(keys[:200], 2)).tolist() == [*range(200)] * 2
    assert store.find(keys)[0].tolist() == [*range(200), *[-1] * 100]


def test_growth_copies_when_the_slab_cannot_move():
    store = RowStore(8, lambda size: None)
    store.write(store.find_or_add(np.uint64([5])), 0, np.ones((1, 8), "f4"))
    held = store.slab
    store.find_or_add(np.arange(10_000, dtype=np.uint64))
    assert not np.shares_memory(held, store.slab)
    assert store.find(np.uint64([5, 6]), 8).values.sum(1).tolist() == [8, 0]
