import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardwell.runtime import buffers
from shardwell.runtime.jit import mix
from shardwell_server.storage.rows.index import POSITIONS
from shardwell_server.storage.rows.row_store import RowStore, read_keys
from support.rows import rows_for

COUNT = 600_000
PATTERNS = {
    "sequential": np.arange(COUNT, dtype=np.uint64),
    "strided": np.arange(COUNT, dtype=np.uint64) * np.uint64(4096),
    "high bits": np.arange(COUNT, dtype=np.uint64) << np.uint64(44),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_rows_survive_growth(pattern):
    keys, store = PATTERNS[pattern], RowStore(1, 7)
    for part in np.array_split(np.arange(COUNT), 37):
        store.write(rows_for(store, keys[part]), 0, part[:, None].astype("f4"))
    _, absent, values = store.find(keys, 1)
    assert (store.count, absent) == (COUNT, 0)
    assert_array_equal(values[:, 0], np.arange(COUNT))
    assert_array_equal(read_keys(store.slab, np.arange(COUNT)), keys)
    assert store.find(~keys)[1] == COUNT
    assert store.nbytes / COUNT < 4 + 24


def unmix(bits):
    def unshift(z, by):
        return z ^ z >> by ^ z >> 2 * by

    bits = unshift(bits, 31) * pow(0x94D049BB133111EB, -1, 2**64) % 2**64
    return unshift(unshift(bits, 27) * pow(0xBF58476D1CE4E5B9, -1, 2**64) % 2**64, 30)


def test_keys_with_one_partition_and_tag_stay_apart():
    store = RowStore(1, 7)
    hashes = [0xAB << 56 | middle << 32 | 0xFFFFFFFF for middle in range(300)]
    keys = np.array([unmix(bits) for bits in hashes], np.uint64) ^ np.uint64(7)
    assert mix(keys ^ np.uint64(7)).tolist() == hashes
    assert rows_for(store, np.tile(keys[:200], 2)).tolist() == [*range(200)] * 2
    assert store.find(keys)[0].tolist() == [*range(200), *[-1] * 100]


def test_growth_copies_when_the_slab_cannot_move():
    store = RowStore(8, 7)
    store.write(rows_for(store, np.uint64([5])), 0, np.ones((1, 8), "f4"))
    old_slab = store.slab
    rows_for(store, np.arange(10_000, dtype=np.uint64))
    assert not np.shares_memory(old_slab, store.slab)
    assert store.find(np.uint64([5, 6]), 8).values.sum(1).tolist() == [8, 0]


@pytest.mark.parametrize("seed", range(4))
def test_snapshots_and_scans_meet_each_key_once_while_rows_come_and_go(seed):
    rng, store, model = np.random.default_rng(seed), RowStore(1, seed), set()

    def churn():
        added, removed = (rng.integers(9000, size=size).astype("u8") for size in (400, 300))
        store.write(rows_for(store, added), 0, added[:, None].astype("f4"))
        model.update(added.tolist())
        assert store.remove(removed) == len(model & set(removed.tolist()))
        model.difference_update(removed.tolist())
        survivors.intersection_update(model)

    survivors = set()
    for _ in range(30):
        churn()
    iterator, at_start, survivors, iterated, scanned = (
        store.snapshot_iterator(),
        sorted(model),
        set(model),
        [],
        [],
    )
    edges = [0, *sorted(rng.integers(POSITIONS, size=40).tolist()), POSITIONS]
    for start, stop in itertools.pairwise(edges):
        scanned += read_keys(store.slab, store.rows_at(range(start, stop))).tolist()
        iterated += read_keys(*iterator.next_batch(store.slab, 50)).tolist()
        churn()
    while not iterator.is_exhausted:
        iterated += read_keys(*iterator.next_batch(store.slab, 500)).tolist()
    assert sorted(iterated) == at_start
    assert survivors and survivors <= set(scanned) and len(scanned) == len(set(scanned))
    all_keys = np.arange(9000, dtype="u8")
    assert store.find(all_keys, 1).values[:, 0].tolist() == [k * (k in model) for k in range(9000)]


@pytest.mark.parametrize("expected", [1000, 400_000])
def test_an_index_that_outgrows_what_it_expected_gives_that_memory_back(expected):
    store, keys = RowStore(1, 7), np.arange(2 * expected + 20_000, dtype=np.uint64)
    store.preallocate(expected, lambda _: None)
    first_bytes, block = store.nbytes, np.frombuffer(store._index._block, np.uint64)
    rows_for(store, keys[: expected // 2])
    assert store.nbytes - store.count * store.row_bytes == first_bytes and block.any()
    for part in np.array_split(keys, 9):
        rows_for(store, part)
        assert np.count_nonzero(block) <= store.count
    assert not block.any()  # pages that were given back read as zeros
    assert_array_equal(store.find(keys).row_numbers, keys)


@pytest.mark.parametrize("writes", [1, 7])
@pytest.mark.parametrize("takes_huge_pages", [True, False])
def test_each_full_huge_page_is_gathered_once_by_the_write_that_fills_it(
    monkeypatch, writes, takes_huge_pages
):
    gathered, page = [], buffers.HUGE_PAGE_BYTES
    monkeypatch.setattr(
        buffers,
        "gather_huge_pages",
        lambda _, start, stop: gathered.extend(range(start, stop, page)),
    )
    store = RowStore(254, 7)  # a row of 1 KiB
    store.takes_huge_pages = takes_huge_pages
    for keys in np.array_split(np.arange(7 * 1024, dtype=np.uint64), writes):
        rows_for(store, keys)
    assert gathered == ([0, page, 2 * page] if takes_huge_pages else [])
