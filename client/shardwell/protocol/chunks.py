"""Whole rows, as they are saved, scanned and imported."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.counts import FIRST_COUNTS

CHUNK_BYTES = 8 << 20


class Chunk(NamedTuple):
    """Rows of one width. A key that is not admitted has no weights, and a short row has one.

    On the way in, `state` or `counts` with no columns means those of a new row.
    """

    keys: NDArray[np.uint64]
    weights: NDArray[np.float32]
    state: NDArray[np.float32]
    counts: NDArray[np.float64]

    @classmethod
    def of(
        cls,
        keys: NDArray[np.uint64],
        weights: NDArray[np.float32],
        state: NDArray[np.float32] | None = None,
        counts: NDArray[np.float64] | None = None,
    ) -> "Chunk":
        state = np.empty((keys.size, 0), np.float32) if state is None else state
        return cls(keys, weights, state, np.empty((keys.size, 0)) if counts is None else counts)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)

    def take(self, rows: NDArray[np.bool_] | NDArray[np.int64] | slice) -> "Chunk":
        if isinstance(rows, np.ndarray) and rows.dtype != np.bool_:
            return Chunk._make(array.take(rows, axis=0) for array in self)  # which is quicker
        return Chunk(self.keys[rows], self.weights[rows], self.state[rows], self.counts[rows])

    def split(self, owners: NDArray[np.int64], but: int = -1) -> dict[int, "Chunk"]:
        """By owner, of those that have any."""
        order = np.argsort(owners.astype(np.uint16), kind="stable")  # in linear time
        groups = enumerate(np.split(order, np.cumsum(np.bincount(owners))[:-1]))
        return {owner: self.take(rows) for owner, rows in groups if rows.size and owner != but}

    def with_counts(self, columns: int) -> "Chunk":
        """With this many columns of counts: its own as far as they go, then a new row's."""
        counts = np.tile(FIRST_COUNTS[:columns], (self.keys.size, 1))
        shared = min(columns, self.counts.shape[1])
        counts[:, :shared] = self.counts[:, :shared]
        return self._replace(counts=counts)

    def widened(self, dim: int) -> NDArray[np.float32]:
        """The weights as a pull gives them, with zeros where a row has none yet."""
        missing = dim - self.weights.shape[1]
        return np.pad(self.weights, ((0, 0), (0, missing))) if missing else self.weights
