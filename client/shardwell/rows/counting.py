"""What a push does to a key's counts, when they admit the key, and how a row stores them."""

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured
from numpy.typing import NDArray

from shardwell.protocol.arrays import require_finite
from shardwell.protocol.counts import (
    CLICKS,
    IDLE,
    SHOWS,
    SHOWS_EVER,
    AdmitByCount,
    AdmitByProbability,
    AdmitByScore,
    Counts,
)
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import SparseSpec, Uniform, WeightGroup
from shardwell.rows import initial_values

CountRows = NDArray[np.float64]  # a row of counts for each key

_ADMISSION_SEED = 0x5851F42D4C957F2D  # makes admission independent of the initial weights
# Shows and clicks are float64, since adding 1 to a float32 has no effect from 2**24 on.
_COUNT_TYPES = (np.float64, np.float64, *[np.float32] * 4)


class CountFormat:
    """The encoding of a key's `columns` counts as `words` 32-bit words of its row."""

    def __init__(self, columns: int) -> None:
        self._columns = columns
        self._dtype = np.dtype([("", dtype) for dtype in _COUNT_TYPES[:columns]])
        self.words = self._dtype.itemsize // 4

    def pack(self, counts: CountRows) -> NDArray[np.float32]:
        if not counts.size:
            return np.empty((len(counts), 0), np.float32)
        with np.errstate(over="ignore"):
            packed = unstructured_to_structured(counts, self._dtype)
        return np.ascontiguousarray(packed).view(np.float32).reshape(len(counts), -1)

    def unpack(self, words: NDArray[np.float32]) -> CountRows:
        if not words.size:
            return np.empty((len(words), self._columns))
        return structured_to_unstructured(words.view(self._dtype)[:, 0], np.dtype(np.float64))


def add_push(spec: SparseSpec, counts: CountRows, pushed: NDArray[np.float32]) -> None:
    """Add a push's shows and clicks to the keys' `counts`, and reset their age."""
    counts[:, : CLICKS + 1] += pushed[:, : CLICKS + 1]
    counts[:, IDLE] = 0
    if isinstance(spec.admission, AdmitByProbability):
        counts[:, SHOWS_EVER] += pushed[:, SHOWS]


def earns_row(spec: SparseSpec, keys: NDArray[np.uint64], counts: CountRows) -> NDArray[np.bool_]:
    """Return whether each key's counts admit it. With no admission policy, every key's do."""
    match spec.admission:
        case AdmitByCount(count=count):
            return counts[:, SHOWS] >= count
        case AdmitByScore(score=score):
            return (spec.counts or Counts()).score(counts) >= score
        case AdmitByProbability(probability=probability):
            # One draw per key, so it does not matter how its shows were split among pushes.
            uniform = WeightGroup(1, spec.optimizer, Uniform(0, 1), spec.seed ^ _ADMISSION_SEED)
            draws = np.empty((keys.size, 1), np.float32)
            initial_values.fill(uniform, keys, draws, np.arange(keys.size))
            return draws[:, 0] > (1 - probability) ** counts[:, SHOWS_EVER]
    return np.ones(keys.size, np.bool_)


def scaled_gradients(
    optimizer: Optimizer, grads: NDArray[np.float32], shows: NDArray[np.float32] | None
) -> NDArray[np.float32]:
    """Return the gradients as the optimizer takes them: divided by the shows if it expects that."""
    if shows is not None and optimizer.divides_by_shows:
        with np.errstate(over="ignore"):
            grads = np.divide(grads, np.where(shows > 0, shows, 1)[:, None], dtype=np.float32)
        require_finite(grads)
    return np.ascontiguousarray(grads)
