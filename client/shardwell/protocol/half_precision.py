"""Converts between float32 and the half-precision formats, float16 and bfloat16.

NumPy's casts are not used, because they are not vectorised and cannot round stochastically.
"""

import functools
from typing import Any, Literal

import numpy as np
from numpy import uint32 as u32
from numpy.typing import NDArray

from shardwell.runtime import buffers
from shardwell.runtime.jit import Flag, Shorts, ShortsOut, Words, WordsOut, inlined, kernel

Precision = Literal["float32", "float16", "bfloat16"]
HALVES = ("float16", "bfloat16")
LARGEST_BITS = {"float16": 0x477FE000, "bfloat16": 0x7F7F0000}  # as float32: 65504 and 3.39e38


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (registers the dtype; slow to import, so done late)
    return np.dtype(name)


def narrow(values: NDArray[np.float32], precision: str) -> NDArray[Any]:
    """Round to the nearest half, ties to even. A finite value saturates instead of overflowing."""
    halves = buffers.empty(values.shape, np.uint16)
    _narrow(values.reshape(-1).view(u32), precision == "bfloat16", halves.reshape(-1))
    return halves.view(dtype_named(precision))


def widen(halves: NDArray[Any]) -> NDArray[np.float32]:
    values = buffers.empty(halves.shape, np.float32)
    is_bfloat16 = halves.dtype != np.float16
    _widen(halves.reshape(-1).view(np.uint16), is_bfloat16, values.reshape(-1).view(u32))
    return values


@inlined
def narrowed(word: u32, is_bfloat16: bool, is_nearest: bool, noise: u32) -> u32:
    """Convert the bits of a float32 to those of a half.

    Unless `is_nearest`, rounding is stochastic: `noise` has 16 random bits, and the value rounds up
    with a probability equal to the fraction that is cut off.
    """
    sign, magnitude = u32(word >> 16) & u32(0x8000), u32(word & 0x7FFFFFFF)
    if is_bfloat16:
        exact, largest, infinite = magnitude, u32(0x7F7F), u32(0x7F80)
        truncated, fraction = u32(exact >> 16), u32(exact & 0xFFFF)
    else:
        tiny = u32(min(magnitude, u32(113 << 23))).view(np.float32) * np.float32(2.0**37)
        below = u32(np.int32(tiny)) | u32(np.float32(np.int32(tiny)) != tiny)  # a tie stays exact
        exact = u32(magnitude - u32(112 << 23)) if magnitude >= u32(113 << 23) else u32(below)
        largest, infinite = u32(0x7BFF), u32(0x7C00)
        truncated, fraction = u32(exact >> 13), u32(exact << 3) & u32(0xFFFF)
    noise = u32(0x7FFF + (truncated & 1)) if is_nearest else noise
    rounded = min(u32(truncated + (u32(fraction + noise) >> 16)), largest)
    not_finite = u32(infinite | u32(magnitude > u32(0x7F800000)) << 6)
    return u32(sign | (rounded if magnitude < u32(0x7F800000) else not_finite))


@inlined
def widened(half: u32, is_bfloat16: bool) -> u32:
    """Convert the bits of a half to those of a float32."""
    if is_bfloat16:
        return u32(half << 16)
    magnitude = u32(half & 0x7FFF)
    tiny = np.float32(np.float32(np.int32(magnitude)) * np.float32(2.0**-24)).view(u32)
    normal = u32((magnitude << 13) + (u32(224 << 23) if magnitude >= 0x7C00 else u32(112 << 23)))
    return u32(u32((half & 0x8000) << 16) | (u32(tiny) if magnitude < 0x400 else normal))


@kernel
def _narrow(words: Words, is_bfloat16: Flag, halves: ShortsOut) -> None:
    if is_bfloat16:  # two loops, so that each is vectorised
        for i in range(words.size):
            halves[i] = narrowed(words[i], True, True, u32(0))
    else:
        for i in range(words.size):
            halves[i] = narrowed(words[i], False, True, u32(0))


@kernel
def _widen(halves: Shorts, is_bfloat16: Flag, words: WordsOut) -> None:
    for i in range(halves.size):
        words[i] = widened(u32(halves[i]), is_bfloat16)
