"""A row's first weights: a pure function of (seed, key), so that a pull need store nothing."""

import math

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.specs import Normal, Segment, Uniform
from shardwell.runtime.jit import Bits, Doubles, Flag, Int, Ints, Keys, MatrixOut, kernel, mix

_STEP = np.uint64(0x9E3779B97F4A7C15)


def fill(
    segment: Segment,
    keys: NDArray[np.uint64],
    out: NDArray[np.float32],
    rows: NDArray[np.int64],
    column: int = 0,
) -> None:
    """Write the first weights of `keys[i]` over the zeros in `out[rows[i]]`, from `column` on."""
    match segment.initializer:
        case Uniform(low=low, high=high):
            normal, line = False, (low, high - low)
        case Normal(mean=mean, std=std):
            normal, line = True, (mean, std)
        case _:
            return
    seed = np.uint64(segment.seed)
    _draw(normal, np.array(line), seed, keys, out, rows, column, column + segment.width)


@kernel
def _draw(
    normal: Flag,
    line: Doubles,
    seed: Bits,
    keys: Keys,
    out: MatrixOut,
    rows: Ints,
    start: Int,
    stop: Int,
) -> None:
    offset, scale = line[0], line[1]
    for i in range(keys.size):
        weights = out[rows[i], start:stop]
        state = mix(keys[i] ^ mix(seed + _STEP))  # then SplitMix64 from there
        for j in range(weights.size):
            state += _STEP
            bits = mix(state)
            draw: float = (np.int64(bits >> np.uint64(32)) + 0.5) / 2**32
            if normal:  # Box-Muller
                turn = np.int64(bits & np.uint64(0xFFFFFFFF)) / 2**32
                draw = math.sqrt(-2 * math.log(draw)) * math.cos(2 * math.pi * turn)
            weights[j] = offset + scale * draw
