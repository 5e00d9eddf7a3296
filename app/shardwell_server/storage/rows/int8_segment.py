"""A row segment of 8-bit codes, for read-only shards. It takes no gradients."""

import numpy as np
from numpy.typing import NDArray

from shardwell_server.storage.rows import int8_codes
from shardwell_server.storage.rows.packed_segment import PackedSegment
from shardwell_server.storage.rows.weight_block import WeightBlock


class Int8Segment(PackedSegment):
    def weight_block(self, slab: NDArray[np.float32], rows: NDArray[np.int64]) -> WeightBlock:
        return WeightBlock(slab, rows, self.dim, is_int8=True)

    def _words_for(self, weights: int) -> int:
        return int8_codes.words_for(weights)

    def _packed_weights(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        return int8_codes.quantize(weights)

    def _unpacked_weights(self, words: NDArray[np.float32]) -> NDArray[np.float32]:
        return int8_codes.dequantize(words, self.dim)
