"""`WeightBlock`: rows in a layout that a search can score in place."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardwell_server.storage.rows import int8_codes
from shardwell_server.storage.rows.descriptor import KEY_WORDS
from shardwell_server.storage.rows.row_store import read


class WeightBlock(NamedTuple):
    """Some `rows` of a matrix. Each has its key, and then `dim` float32 or quantized weights.

    The matrix may be a table's own memory, which is valid only under the table's lock.
    """

    matrix: NDArray[np.float32]
    rows: NDArray[np.int64]
    dim: int
    is_int8: bool = False

    @classmethod
    def of(cls, keys: NDArray[np.uint64], weights: NDArray[np.float32]) -> Self:
        key_words = np.ascontiguousarray(keys).view(np.float32).reshape(-1, KEY_WORDS)
        return cls(np.hstack([key_words, weights]), np.arange(keys.size), weights.shape[1])

    def copied(self) -> "WeightBlock":
        """Return the block in a matrix of its own."""
        words = int8_codes.words_for(self.dim) if self.is_int8 else self.dim
        matrix = read(self.matrix, self.rows, range(-KEY_WORDS, words))
        return self._replace(matrix=matrix, rows=np.arange(self.rows.size))
