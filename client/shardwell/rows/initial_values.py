"""A row's initial weights, as a pure function of the seed and the key.

A pull of an absent key therefore stores nothing, and every shard and replica computes the same
bits. Checkpoints omit such keys, so this function is part of the stored format.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.specs import Normal, Uniform, WeightGroup
from shardwell.runtime.jit import DoubleRows, Int, Ints, Keys, MatrixOut, inlined, kernel, mix
from shardwell.runtime.simd import address_of, float32_at, row_address, uint64_at

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_ZEROS, _UNIFORM, _NORMAL = range(3)


def initializer_params(weight_groups: Sequence[WeightGroup | None]) -> NDArray[np.float64]:
    """Encode initializers for kernels, as one row of four numbers for each weight group.

    They are the distribution, its offset, its scale and the bits of the seed. None stands for
    zeros.
    """
    params = np.zeros((len(weight_groups), 4))
    for row, weight_group in zip(params, weight_groups, strict=True):
        match weight_group:
            case WeightGroup(initializer=Uniform(low=low, high=high)):
                row[:3] = _UNIFORM, low, high - low
            case WeightGroup(initializer=Normal(mean=mean, std=std)):
                row[:3] = _NORMAL, mean, std
        row.view(np.uint64)[3] = weight_group.seed if weight_group else 0
    return params


def fill(
    weight_group: WeightGroup,
    keys: NDArray[np.uint64],
    out: NDArray[np.float32],
    rows: NDArray[np.int64],
    column: int = 0,
) -> None:
    """Write the initial weights of `keys[i]` over the zeros in `out[rows[i]]`, from `column` on."""
    _fill(initializer_params([weight_group]), keys, out, rows, column, weight_group.width)


@inlined
def draw(params: DoubleRows, number: int, key: np.uint64, address: int, width: int) -> None:
    """Write a key's initial weights over the zeros at `address`, by row `number` of `params`."""
    kind, offset, scale = params[number, 0], params[number, 1], params[number, 2]
    if kind == _ZEROS:
        return
    seed = uint64_at(address_of(params))[4 * number + 3]
    state = mix(key ^ mix(seed + _SPLITMIX_INCREMENT))  # seeds a SplitMix64 generator for this key
    for j in range(width):
        state += _SPLITMIX_INCREMENT
        bits = mix(state)
        # The high half of the bits gives a uniform sample in the open interval (0, 1).
        sample: float = (np.int64(bits >> np.uint64(32)) + 0.5) / 2**32
        if kind == _NORMAL:  # the Box-Muller transform, with the low half as its angle
            revolutions = np.int64(bits & np.uint64(0xFFFFFFFF)) / 2**32
            sample = math.sqrt(-2 * math.log(sample)) * math.cos(2 * math.pi * revolutions)
        float32_at(address)[j] = offset + scale * sample


@kernel
def _fill(
    params: DoubleRows, keys: Keys, out: MatrixOut, rows: Ints, column: Int, width: Int
) -> None:
    for i in range(keys.size):
        draw(params, 0, keys[i], row_address(out, rows[i]) + 4 * column, width)
