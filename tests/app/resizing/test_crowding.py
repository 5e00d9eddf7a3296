"""A resize sends rows in hash order, which must not cause clustering in the receiver's index."""

import numpy as np

import shardwell as sw
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.layout import ONE_SHARD, ShardPlace
from shardwell_server.storage.factory import make_table
from shardwell_server.storage.table import no_limit


def test_a_page_that_is_a_part_of_one_partition_leaves_short_runs_of_slots():
    spec = sw.SparseSpec("t", 1, sw.Sum())
    table = make_table(spec, spec.optimizer, "g", ShardPlace(0, ONE_SHARD), no_limit)
    keys = np.arange(4_000_000, dtype=np.uint64)
    positions = table.positions_of(keys)
    for quarter in range(3):
        page = keys[positions >> 30 == quarter]
        table.prepare_restore(Chunk.of(page, np.ones((page.size, 1), "f4")), None, no_limit)()
        empty = np.flatnonzero(table.full_segment.store._index._slots_of(0) == 0)
        assert np.diff(empty, prepend=0).max() < page.size / 4
    assert table.key_count == np.count_nonzero(positions >> 30 < 3)
