"""The in-memory hash table under an `LsmStore`, adapted to rows that keep entering and leaving."""

import numpy as np
from numpy.typing import NDArray

from shardwell.rows.slab import PREFETCH_ROWS
from shardwell.runtime.jit import Int, IntsOut, kernel
from shardwell.runtime.simd import prefetch, uint64_at
from shardwell_server.storage.lsm.blocks import TIEBREAK_BITS, sort_key_of
from shardwell_server.storage.rows.descriptor import (
    GROWN_INDEX_BYTES,
    NEEDED,
    SALT,
    TAG_SHIFT,
    USED,
)
from shardwell_server.storage.rows.index import row_at
from shardwell_server.storage.rows.row_store import LookupResult, RowStore, read_keys


class CacheRowStore(RowStore):
    """A row store whose index scatters adjacent positions, and shrinks when rows leave.

    Rows are loaded from disk by ranges of positions. In a plain `RowStore` the position chooses the
    slot, so those rows would all probe the same few slots. This store chooses slots by other bits
    of the hash. In exchange, finding the rows in a range means scanning its index partitions.
    """

    _spare_bytes_max = 256 << 10

    def __init__(self, columns: int, salt: int) -> None:
        super().__init__(columns, salt)
        self._descriptor[TAG_SHIFT] = TIEBREAK_BITS
        self._empty_index_bytes = self._index.nbytes

    def keys(self) -> NDArray[np.uint64]:
        return read_keys(self.slab, np.arange(self.count))

    def count_in_partitions(self, positions: range) -> int:
        """Count the rows in all index partitions that overlap `positions`."""
        partitions = _partitions_of(positions)
        row_counts = self._descriptor[USED:NEEDED]
        return int(row_counts[partitions.start >> 32 : partitions.stop >> 32].sum())

    def rows_at(self, positions: range) -> NDArray[np.int64]:
        rows = super().rows_at(_partitions_of(positions))
        count = _filter_by_position(self.descriptors[0], positions.start, positions.stop, rows)
        return rows[:count]

    def grow_for(self, new_rows: int) -> None:
        super().grow_for(new_rows)
        self._measure_index()

    def grow_for_clustered(self, keys: NDArray[np.uint64], reserved: LookupResult) -> None:
        """Do nothing: keys with adjacent positions do not cluster in this index."""

    def discard(self, keys: NDArray[np.uint64]) -> None:
        """Remove keys from memory, leaving no tombstones, and shrink the index to fit."""
        with self.relocating():
            RowStore.remove(self, keys)
        self._index.shrink()
        self._measure_index()

    def _measure_index(self) -> None:
        self._descriptor[GROWN_INDEX_BYTES] = self._index.nbytes - self._empty_index_bytes


def _partitions_of(positions: range) -> range:
    """Widen a range of positions to the boundaries of index partitions."""
    return range(positions.start >> 32 << 32, -(-positions.stop >> 32) << 32)


@kernel
def _filter_by_position(descriptor: Int, start: Int, stop: Int, rows: IntsOut) -> int:
    """Move the rows with a position in [start, stop) to the front, and return their count."""
    count = 0
    for i in range(rows.size):
        if i + PREFETCH_ROWS < rows.size:
            prefetch(row_at(descriptor, rows[i + PREFETCH_ROWS]))
        key = uint64_at(row_at(descriptor, rows[i]))[0]
        sort_key = sort_key_of(key, uint64_at(descriptor)[SALT])
        if start <= np.int64(sort_key >> np.uint64(TIEBREAK_BITS)) < stop:
            rows[count] = rows[i]
            count += 1
    return count
