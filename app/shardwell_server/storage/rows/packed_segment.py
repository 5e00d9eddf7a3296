"""The base of the row segments that store a weight in fewer than 32 bits."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from shardwell.rows import initial_values
from shardwell_server.storage.rows.index import ABSENT
from shardwell_server.storage.rows.row_segment import RowSegment
from shardwell_server.storage.rows.row_store import read


class PackedSegment(RowSegment, ABC):
    """A segment with one weight group, which it packs into words and reads back as float32."""

    def weights_of(self, keys: NDArray[np.uint64], *, draw: bool) -> NDArray[np.float32]:
        rows, absent, words = self.store.find(keys, self.state.start)
        if absent and draw:
            is_absent = rows == ABSENT
            words[is_absent] = self._packed_weights(self._initial_weights(keys[is_absent]))
        return self._unpacked_weights(words)

    def write_weights(self, rows: NDArray[np.int64], weights: NDArray[np.float32]) -> None:
        if weights.size:
            self.store.write(rows, 0, self._packed_weights(weights))

    def as_stored(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        return self._unpacked_weights(self._packed_weights(weights))

    def _draw(self, keys: NDArray[np.uint64], new_rows: NDArray[np.int64]) -> None:
        self.write_weights(new_rows, self._initial_weights(keys))

    def _read_weights(
        self, slab: NDArray[np.float32], rows: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        return self._unpacked_weights(read(slab, rows, range(self.state.start)))

    def _initial_weights(self, keys: NDArray[np.uint64]) -> NDArray[np.float32]:
        weights = np.zeros((keys.size, self.dim), np.float32)
        initial_values.fill(self.weight_groups[0], keys, weights, np.arange(keys.size))
        return weights

    @abstractmethod
    def _packed_weights(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the words that store these rows of weights."""

    @abstractmethod
    def _unpacked_weights(self, words: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the weights that these rows of words store. Zero words give zero weights."""
