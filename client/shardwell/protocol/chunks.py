"""Batches of complete rows, with optimizer state and counts, as saved, scanned and imported."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.counts import INITIAL_COUNTS

CHUNK_BYTES = 8 << 20


class Chunk(NamedTuple):
    """A batch of rows that all have the same width.

    Keys that are not admitted yet have no weights. A "short" row, which is a Paddle row without
    embedx, has one weight. When a chunk is stored, a `state` or `counts` with no columns stands for
    the initial values of a new row.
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
            return Chunk._make(array.take(rows, axis=0) for array in self)  # faster than indexing
        return Chunk(self.keys[rows], self.weights[rows], self.state[rows], self.counts[rows])

    def split(self, owners: NDArray[np.int64], skip_owner: int = -1) -> dict[int, "Chunk"]:
        """Group the rows by owner, leaving out the owner `skip_owner` and owners
        that have no rows.
        """
        order = np.argsort(owners.astype(np.uint16), kind="stable")  # a radix sort, so linear
        groups = enumerate(np.split(order, np.cumsum(np.bincount(owners))[:-1]))
        return {
            owner: self.take(rows) for owner, rows in groups if rows.size and owner != skip_owner
        }

    def with_counts(self, columns: int) -> "Chunk":
        """Return the chunk with `columns` counts: truncated, or padded with initial values."""
        counts = np.tile(INITIAL_COUNTS[:columns], (self.keys.size, 1))
        shared = min(columns, self.counts.shape[1])
        counts[:, :shared] = self.counts[:, :shared]
        return self._replace(counts=counts)

    def widened(self, dim: int) -> NDArray[np.float32]:
        """Return the weights as a pull does: padded with zeros to `dim` columns."""
        missing = dim - self.weights.shape[1]
        return np.pad(self.weights, ((0, 0), (0, missing))) if missing else self.weights
