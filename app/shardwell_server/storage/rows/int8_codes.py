"""Row-wise 8-bit quantization: a float32 scale, a float32 bias, and a code for each weight.

A weight is `code * scale + bias`, where the bias is the row's minimum and the scale is its range
over 255. Both are rounded to a grid on which that sum is exact in float32. Quantizing is therefore
idempotent, and a rollback, which writes decoded rows again, restores the same bits.
"""

import math

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime import buffers
from shardwell.runtime.jit import Matrix, MatrixOut, inlined, kernel
from shardwell.runtime.simd import float32_at, row_address, uint8_at

CODES_OFFSET = 8  # in bytes, after the scale and the bias
_CODE_MAX = 255
_GRID_BITS = 23  # one fewer than float32 has, since a row's range can be twice its largest weight
_SMALLEST_FLOAT32 = 2.0**-149


def words_for(dim: int) -> int:
    """Return how many 32-bit words a quantized row takes."""
    return -(-(CODES_OFFSET + dim) // 4)


def quantize(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the words of each row. A row with a non-finite weight becomes all NaN."""
    words = np.zeros((len(weights), words_for(weights.shape[1])), np.float32)
    _quantize(np.ascontiguousarray(weights), words)
    return words


def dequantize(words: NDArray[np.float32], dim: int) -> NDArray[np.float32]:
    """Return the weights that these rows of words store."""
    weights = buffers.empty((len(words), dim), np.float32)
    _dequantize(words, weights)
    return weights


@inlined
def decoded(address: int, column: int) -> np.float32:
    """Return one weight of the quantized row at `address`."""
    code = np.float32(uint8_at(address + CODES_OFFSET)[column])
    weight: np.float32 = code * float32_at(address)[0] + float32_at(address)[1]
    return weight


@kernel
def _quantize(weights: Matrix, words: MatrixOut) -> None:
    for i in range(len(weights)):
        low, high, total = math.inf, -math.inf, 0.0
        for weight in weights[i]:
            low, high, total = min(low, weight), max(high, weight), total + weight
        if not math.isfinite(total):
            words[i, 1] = math.nan
            continue
        # Rounding inwards keeps the largest weight from growing, which would coarsen the grid.
        unit = max(2.0 ** (math.frexp(max(-low, high))[1] - _GRID_BITS), _SMALLEST_FLOAT32)
        bias = np.ceil(low / unit) * unit + 0.0  # the sum turns -0.0 into 0.0
        scale = np.floor((high - bias) / _CODE_MAX / unit) * unit
        if scale <= 0:
            words[i, 1] = low + 0.0
            continue
        words[i, 0], words[i, 1] = scale, bias
        codes, per_scale = uint8_at(row_address(words, i) + CODES_OFFSET), 1 / scale
        for j in range(weights.shape[1]):
            codes[j] = min(max(np.rint((weights[i, j] - bias) * per_scale), 0), _CODE_MAX)


@kernel
def _dequantize(words: Matrix, weights: MatrixOut) -> None:
    for i in range(len(words)):
        address = row_address(words, i)
        for j in range(weights.shape[1]):
            weights[i, j] = decoded(address, j)
