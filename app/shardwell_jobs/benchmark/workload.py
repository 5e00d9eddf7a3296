"""Generates the keys and batches of a benchmark, identically for every system under test."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwell_jobs.hashing import splitmix64

SLOTS = 26
_ZIPF_EXPONENT = 1.05
_POOL_IDS = 4_000_000  # ids drawn in advance; a longer run cycles through them


@dataclass(frozen=True)
class Workload:
    batch: int
    dim: int
    distribution: str


def all_keys(count: int) -> NDArray[np.uint64]:
    """Return `count` pseudo-random keys, which also fit a signed 64-bit integer."""
    ranks = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return splitmix64(ranks) >> np.uint64(1)


def draw_batches(workload: Workload, keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Sample from `keys`, into an array of shape (batches, examples, slots)."""
    shape = (math.ceil(_POOL_IDS / (workload.batch * SLOTS)), workload.batch, SLOTS)
    rng = np.random.default_rng(0)
    if workload.distribution == "uniform":
        return keys[rng.integers(len(keys), size=shape)]
    cumulative = np.cumsum(np.arange(1, len(keys) + 1, dtype=np.float64) ** -_ZIPF_EXPONENT)
    ranks: NDArray[np.intp] = np.searchsorted(cumulative, rng.random(shape) * cumulative[-1])
    return keys[ranks]
