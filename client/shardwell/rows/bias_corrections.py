"""Adam's bias corrections, from a table by step count.

Every row has its own step count, and two powers take longer than the rest of a short row's update.
The table holds exactly what the formula gives, so it changes no result.
"""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import Doubles, DoublesOut, inlined, kernel
from shardwell.runtime.simd import float64_at

_STEPS = 40_000  # with the default betas, both corrections have rounded to 1 by then


@functools.lru_cache(maxsize=16)
def table_for(betas: tuple[float, float]) -> NDArray[np.float64]:
    """Return both corrections for each step count in turn."""
    table = np.empty(2 * _STEPS)
    _fill(np.array(betas), table)
    return table


@inlined
def corrections(table: int, beta1: float, beta2: float, step: float) -> tuple[float, float]:
    """Return the corrections of the mean and of the root of the square. `table` is an address."""
    entries, last = float64_at(table), _STEPS - 1
    if 0 <= step <= last and step == int(step):  # an imported row may have any count
        return entries[2 * int(step)], entries[2 * int(step) + 1]
    if step > last and entries[2 * last] == 1 and entries[2 * last + 1] == 1:
        return 1.0, 1.0
    return _compute(beta1, beta2, step)


@inlined
def _compute(beta1: float, beta2: float, step: float) -> tuple[float, float]:
    return 1 - beta1**step, math.sqrt(1 - beta2**step)


@kernel
def _fill(betas: Doubles, table: DoublesOut) -> None:
    for step in range(_STEPS):
        table[2 * step], table[2 * step + 1] = _compute(betas[0], betas[1], np.float64(step))
