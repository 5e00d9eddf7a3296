"""A row's first weights: a pure function of (seed, key), so that a pull need store nothing."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.specs import Normal, Segment, Uniform
from shardwell.runtime.jit import DoubleRows, Int, Ints, Keys, MatrixOut, inlined, kernel, mix
from shardwell.runtime.simd import address_of, float32_at, row_address, uint64_at

_STEP = np.uint64(0x9E3779B97F4A7C15)
_ZEROS, _UNIFORM, _NORMAL = range(3)


def recipes(segments: Sequence[Segment | None]) -> NDArray[np.float64]:
    """For kernels, a row for each: the kind of draw, its offset and scale, and the seed's bits."""
    rows = np.zeros((len(segments), 4))
    for row, segment in zip(rows, segments, strict=True):
        match segment:
            case Segment(initializer=Uniform(low=low, high=high)):
                row[:3] = _UNIFORM, low, high - low
            case Segment(initializer=Normal(mean=mean, std=std)):
                row[:3] = _NORMAL, mean, std
        row.view(np.uint64)[3] = segment.seed if segment else 0
    return rows


def fill(
    segment: Segment,
    keys: NDArray[np.uint64],
    out: NDArray[np.float32],
    rows: NDArray[np.int64],
    column: int = 0,
) -> None:
    """Write the first weights of `keys[i]` over the zeros in `out[rows[i]]`, from `column` on."""
    _fill(recipes([segment]), keys, out, rows, column, segment.width)


@inlined
def draw(recipes: DoubleRows, number: int, key: np.uint64, address: int, width: int) -> None:
    """Write a key's first weights over the zeros at `address`."""
    kind, offset, scale = recipes[number, 0], recipes[number, 1], recipes[number, 2]
    if kind == _ZEROS:
        return
    seed = uint64_at(address_of(recipes))[4 * number + 3]
    state = mix(key ^ mix(seed + _STEP))  # then SplitMix64 from there
    for j in range(width):
        state += _STEP
        bits = mix(state)
        drawn: float = (np.int64(bits >> np.uint64(32)) + 0.5) / 2**32
        if kind == _NORMAL:  # Box-Muller
            turn = np.int64(bits & np.uint64(0xFFFFFFFF)) / 2**32
            drawn = math.sqrt(-2 * math.log(drawn)) * math.cos(2 * math.pi * turn)
        float32_at(address)[j] = offset + scale * drawn


@kernel
def _fill(recipe: DoubleRows, keys: Keys, out: MatrixOut, rows: Ints, at: Int, width: Int) -> None:
    for i in range(keys.size):
        draw(recipe, 0, keys[i], row_address(out, rows[i]) + 4 * at, width)
