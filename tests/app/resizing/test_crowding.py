"""A resize sends rows in the order of their places in the index, which must not crowd it."""

import numpy as np

import shardwell as sw
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.layout import ONE_SHARD, Place
from shardwell_server.tables.kinds import make_table
from shardwell_server.tables.table import no_limit


def test_a_page_that_is_a_part_of_one_partition_leaves_short_runs_of_slots():
    spec = sw.SparseSpec("t", 1, sw.Sum())
    table = make_table(spec, spec.optimizer, "g", Place(0, ONE_SHARD), no_limit)
    keys = np.arange(4_000_000, dtype=np.uint64)
    positions = table.positions_of(keys)
    for quarter in range(3):
        page = keys[positions >> 30 == quarter]
        table.prepare_restore(Chunk.of(page, np.ones((page.size, 1), "f4")), None, no_limit)()
        empty = np.flatnonzero(table.full.store._index._slots_of(0) == 0)
        assert np.diff(empty, prepend=0).max() < page.size / 4
    assert table.keys_held == np.count_nonzero(positions >> 30 < 3)
