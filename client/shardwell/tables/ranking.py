"""`Ranking`: the best rows for each query, and how the rankings of several shards are merged."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import Int, Keys, KeysOut, Vector, VectorOut, inlined, kernel

NO_KEY = np.uint64(2**64 - 1)  # pads a short ranking; it is -1 as a signed integer


class Ranking(NamedTuple):
    """A search's results, of shape `(queries, k)`, best first."""

    keys: NDArray[np.uint64]
    scores: NDArray[np.float32]

    @classmethod
    def empty(cls, query_count: int, k: int) -> Self:
        """Return a ranking that has only padding."""
        shape = query_count, k
        return cls(np.full(shape, NO_KEY), np.full(shape, -np.inf, np.float32))

    def merged(self, other: "Ranking") -> "Ranking":
        """Return the best of two rankings of one shape, which have no key in common."""
        assert {array.shape for array in (*self, *other)} == {self.keys.shape}
        best = Ranking(np.empty_like(self.keys), np.empty_like(self.scores))
        _merge(
            *(self.keys.ravel(), self.scores.ravel()),
            *(other.keys.ravel(), other.scores.ravel()),
            *(best.keys.ravel(), best.scores.ravel()),
            self.keys.shape[1],
        )
        return best


@inlined
def is_better(
    score: np.float32, key: np.uint64, other_score: np.float32, other_key: np.uint64
) -> bool:
    """Return whether one row ranks before another: by a higher score, and then by a lower key."""
    return bool((score > other_score) | ((score == other_score) & (key < other_key)))


@kernel
def _merge(
    left_keys: Keys,
    left_scores: Vector,
    right_keys: Keys,
    right_scores: Vector,
    keys: KeysOut,
    scores: VectorOut,
    k: Int,
) -> None:
    for start in range(0, keys.size, k):
        left = right = start
        for i in range(start, start + k):
            if is_better(
                left_scores[left], left_keys[left], right_scores[right], right_keys[right]
            ):
                keys[i], scores[i] = left_keys[left], left_scores[left]
                left += 1
            else:
                keys[i], scores[i] = right_keys[right], right_scores[right]
                right += 1
