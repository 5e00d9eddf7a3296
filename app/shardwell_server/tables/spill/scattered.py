"""A store that rows pass through. Its index takes them in any order, and shrinks again."""

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import Int, IntsOut, kernel
from shardwell.runtime.simd import prefetch, uint64_at
from shardwell_server.tables.rows.card import SALT, TAG_SHIFT, USED, WANTED
from shardwell_server.tables.rows.index import row_at
from shardwell_server.tables.rows.row_store import PREFETCH_ROWS, Found, RowStore, read_keys
from shardwell_server.tables.spill.blocks import REST_BITS, order_of


class ScatteredStore(RowStore):
    """Its tags are other bits of the hash than positions are.

    Rows come from the disk by ranges of positions, which would otherwise all probe the same slots.
    """

    _spare_bytes_max = 256 << 10

    def __init__(self, columns: int, salt: int) -> None:
        super().__init__(columns, salt)
        self._card[TAG_SHIFT] = REST_BITS
        self._empty_bytes = self.nbytes

    @property
    def grown_bytes(self) -> int:
        return self.nbytes - self._empty_bytes

    def keys(self) -> NDArray[np.uint64]:
        return read_keys(self.slab, np.arange(self.count))

    def count_near(self, positions: range) -> int:
        """The rows of all partitions that have any of these positions."""
        partitions = _partitions_of(positions)
        return int(self._card[USED:WANTED][partitions.start >> 32 : partitions.stop >> 32].sum())

    def rows_at(self, positions: range) -> NDArray[np.int64]:
        rows = super().rows_at(_partitions_of(positions))
        return rows[: _keep_within(self.cards[0], positions.start, positions.stop, rows)]

    def spread_for(self, keys: NDArray[np.uint64], reserved: Found) -> None:
        """A page of positions is spread over its partition already."""

    def drop(self, keys: NDArray[np.uint64]) -> None:
        """Remove them, and give back what the index no longer needs."""
        RowStore.remove(self, keys)
        self._index.shrink()


def _partitions_of(positions: range) -> range:
    return range(positions.start >> 32 << 32, -(-positions.stop >> 32) << 32)


@kernel
def _keep_within(card: Int, start: Int, stop: Int, rows: IntsOut) -> int:
    count = 0
    for i in range(rows.size):
        if i + PREFETCH_ROWS < rows.size:
            prefetch(row_at(card, rows[i + PREFETCH_ROWS]))
        order = order_of(uint64_at(row_at(card, rows[i]))[0], uint64_at(card)[SALT])
        if start <= np.int64(order >> np.uint64(REST_BITS)) < stop:
            rows[count] = rows[i]
            count += 1
    return count
