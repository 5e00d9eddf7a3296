"""`RowSegment`: the rows of a table that have one width, and the layout of their columns.

A row has the weights of each weight group, then each group's optimizer state, then the counts. A
plain table has one segment. Keys that wait for admission, and Paddle's short rows, are in narrower
segments, whose weight groups are a prefix of the full row's.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import INITIAL_COUNTS
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import WeightGroup
from shardwell.rows import initial_values
from shardwell.rows.counting import CountFormat
from shardwell.rows.rules import Updater, UpdateTarget
from shardwell_server.storage.rows.descriptor import KEY_WORDS
from shardwell_server.storage.rows.index import ABSENT
from shardwell_server.storage.rows.row_store import LookupResult, RowStore, read, read_keys
from shardwell_server.storage.rows.weight_block import WeightBlock

NewStore = Callable[[int, int], RowStore]  # builds a store from its column count and its salt


class RowSegment:
    """A `RowStore`, and the meaning of its columns.

    `weights` has a range of columns for each weight group, and `state` is the range of all
    optimizer state. Columns are counted from the end of the key. A parameter `rows` has row numbers
    in the store.
    """

    def __init__(
        self,
        weight_groups: Sequence[WeightGroup],
        count_columns: int,
        salt: int,
        new_store: NewStore,
    ) -> None:
        self.weight_groups = weight_groups
        self.initial_counts = INITIAL_COUNTS[:count_columns]
        states = [self._initial_state_of(weight_group) for weight_group in weight_groups]
        self.weights = _consecutive_ranges(
            0, [weight_group.width for weight_group in weight_groups]
        )
        self.dim = sum(map(len, self.weights))
        words = self._words_for(self.dim)
        self._state_columns = _consecutive_ranges(words, [state.size for state in states])
        self.state = range(words, words + sum(map(len, self._state_columns)))
        self.count_format = CountFormat(count_columns)
        self._count_columns = range(self.state.stop, self.state.stop + self.count_format.words)
        # Everything that follows the weights in a new row: the optimizer's state, then the counts.
        self.initial_state = np.concatenate(
            [*states, self.count_format.pack(self.initial_counts[None])[0]]
        )
        self.store = new_store(self._count_columns.stop, salt)

    def ensure_rows(
        self, keys: NDArray[np.uint64], reserved: LookupResult, *, draw: bool = True
    ) -> NDArray[np.int64]:
        """Add the `reserved` keys, and return each key's row number.

        A new row gets its initial state and, if `draw`, its initial weights.
        """
        store, old_count = self.store, self.store.count
        rows = store.add(keys, reserved)
        if store.count > old_count and self.initial_state.any():
            store.slab[old_count : store.count, KEY_WORDS + self.state.start :] = self.initial_state
        if store.count > old_count and draw:
            new_rows = np.arange(old_count, store.count)
            self._draw(read_keys(store.slab, new_rows), new_rows)
        return rows

    def weights_of(self, keys: NDArray[np.uint64], *, draw: bool) -> NDArray[np.float32]:
        """Return the keys' weights. An absent key gets zeros or, if `draw`, its initial weights."""
        rows, absent, weights = self.store.find(keys, self.dim)
        if absent and draw:
            absent_indexes = np.flatnonzero(rows == ABSENT)
            initial_values.fill(
                self.weight_groups[0], keys[absent_indexes], weights, absent_indexes
            )
        return weights

    def write_weights(self, rows: NDArray[np.int64], weights: NDArray[np.float32]) -> None:
        self.store.write(rows, 0, weights)

    def as_stored(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the values that these weights would have if they were written and read."""
        return weights

    def weight_block(self, slab: NDArray[np.float32], rows: NDArray[np.int64]) -> WeightBlock:
        """Return these rows of a matrix with the slab's layout, for a search."""
        return WeightBlock(slab, rows, self.dim)

    def update(
        self,
        weight_group: int,
        optimizer: Optimizer,
        rows: NDArray[np.int64],
        grads: NDArray[np.float32],
    ) -> None:
        """Apply gradients to one weight group of these rows, which must be distinct."""
        self.store.writable(rows)
        updater = Updater([self.target(weight_group, optimizer)], np.array([grads.shape[1]]))
        updater.run(np.array([rows.size]), rows, grads.reshape(-1))

    def target(self, weight_group: int, optimizer: Optimizer) -> UpdateTarget:
        """Describe one weight group's columns to an `Updater`."""
        descriptor = int(self.store.descriptors[0])
        return UpdateTarget(
            descriptor,
            optimizer,
            self.weights[weight_group].start,
            self._state_columns[weight_group],
        )

    def read(
        self,
        rows: NDArray[np.int64],
        slab: NDArray[np.float32] | None = None,
        *,
        state: bool = True,
    ) -> Chunk:
        """Copy rows into a chunk, from the store's slab or from a matrix with the same layout."""
        slab = self.store.slab if slab is None else slab
        return Chunk(
            read_keys(slab, rows),
            self._read_weights(slab, rows),
            read(slab, rows, self.state if state else range(0)),
            self.count_format.unpack(read(slab, rows, self._count_columns)),
        )

    def write(self, rows: NDArray[np.int64], chunk: Chunk) -> None:
        """Overwrite rows with a chunk's values.

        Columns that the chunk lacks are left as they are.
        """
        self.write_weights(rows, chunk.weights)
        self.store.write(rows, self.state.start, chunk.state)
        self.write_counts(rows, chunk.counts)
        if not (chunk.weights.size or chunk.counts.size):  # a bare key may still be a new row
            self.store.writable(rows)

    def remove(self, rows: NDArray[np.int64]) -> NDArray[np.uint64]:
        """Remove these rows, and return their keys."""
        self.store.remove(keys := read_keys(self.store.slab, rows))
        return keys

    def read_counts(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        return self.count_format.unpack(read(self.store.slab, rows, self._count_columns))

    def write_counts(self, rows: NDArray[np.int64], counts: NDArray[np.float64]) -> None:
        self.store.write(rows, self._count_columns.start, self.count_format.pack(counts))

    def _words_for(self, weights: int) -> int:
        """Return how many 32-bit words this many weights take."""
        return weights

    def _initial_state_of(self, weight_group: WeightGroup) -> NDArray[np.float32]:
        return weight_group.optimizer.initial_state(weight_group.width)

    def _draw(self, keys: NDArray[np.uint64], new_rows: NDArray[np.int64]) -> None:
        for weight_group, columns in zip(self.weight_groups, self.weights, strict=True):
            initial_values.fill(
                weight_group, keys, self.store.slab, new_rows, KEY_WORDS + columns.start
            )

    def _read_weights(
        self, slab: NDArray[np.float32], rows: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        return read(slab, rows, range(self.dim))


def _consecutive_ranges(start: int, lengths: list[int]) -> list[range]:
    return [range(*edges) for edges in pairwise(accumulate(lengths, initial=start))]
