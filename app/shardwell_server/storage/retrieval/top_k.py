"""An exact top-K search over blocks of rows.

An approximate pass finds candidates. Each is then scored in float64, in the order of its columns,
so a score depends on nothing but the row and the query: not on the block, the shard or the
processor. Equal scores are ranked by key.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import pairwise

import numpy as np

from shardwell.protocol.retrieval import SearchPart
from shardwell.runtime.jit import (
    Doubles,
    DoublesOut,
    Flag,
    Int,
    IntRows,
    Ints,
    Keys,
    KeysOut,
    Matrix,
    MatrixOut,
    VectorOut,
    inlined,
    kernel,
)
from shardwell.runtime.simd import float32_at, row_address, uint64_at
from shardwell.runtime.threads import run_in_parallel
from shardwell.tables.ranking import Ranking, is_better
from shardwell_server.storage.retrieval import candidates
from shardwell_server.storage.retrieval.vectors import GROUP_QUERIES
from shardwell_server.storage.rows.descriptor import KEY_WORDS
from shardwell_server.storage.rows.int8_codes import decoded
from shardwell_server.storage.rows.weight_block import WeightBlock as WeightBlock

_FEW_QUERIES_MAX = 5  # for more, multiplying by groups is faster
_IN_PLACE_QUERIES_MAX = 32  # for more, a copy holds the table's lock for far less time
_CANDIDATES_PER_QUERY = 64  # thresholds are raised after about this many
_FLOAT32_MAX, _FLOAT32_TINY = 3.4e38, 1.2e-38


class _Heaps:
    """One thread's best rows so far, as a heap for each query with the worst row at its root."""

    def __init__(self, query_count: int, k: int, dim: int) -> None:
        self.best = Ranking.empty(query_count, k)
        self.thresholds = np.full(query_count + GROUP_QUERIES, -np.inf, np.float32)[:query_count]
        self.candidates = np.empty((_CANDIDATES_PER_QUERY * (query_count + 4), 2), np.int64)
        self.scratch = candidates.new_scratch(dim)

    def sorted(self) -> Ranking:
        _sort_heaps(self.best.keys.ravel(), self.best.scores.ravel(), self.best.keys.shape[1])
        return self.best


class TopK:
    """The state of one search on one shard. Add each row once, and then call `ranking`."""

    def __init__(self, request: SearchPart) -> None:
        self._queries, self._k = request.queries, request.k
        self._is_cosine = request.metric == "cosine"
        self.scores_in_place = len(self._queries) <= _IN_PLACE_QUERIES_MAX
        self._lengths = np.empty(len(self._queries))
        directions = self._directions = np.empty_like(self._queries)
        _normalize(self._queries, self._lengths, directions)
        self._filter: Callable[..., tuple[int, int]] = candidates.filter_for_each
        if len(directions) > _FEW_QUERIES_MAX:
            self._directions = candidates.in_groups(self._directions)
            self._filter = candidates.filter_for_groups
        self._excluded = request.excluded.copy()
        self._excluded_starts = np.append(0, request.excluded_counts.cumsum())
        for start, stop in pairwise(self._excluded_starts.tolist() if self._excluded.size else ()):
            self._excluded[start:stop].sort()
        self.hidden_keys = np.empty(0, np.uint64)  # sorted keys that no query may find
        self._idle_heaps: list[_Heaps] = []

    def add_or_copy(self, block: WeightBlock) -> WeightBlock | None:
        """Add a block under its table's lock if that is quick. If not, return a copy to `add`."""
        if not self.scores_in_place:
            return block.copied()
        self.add(block)
        return None

    def add(self, block: WeightBlock) -> None:
        work_bytes = block.rows.size * block.dim * (4 + len(self._queries) // 8)
        run_in_parallel(block.rows.size, work_bytes, self._add_range, block)

    def ranking(self) -> Ranking:
        return reduce(Ranking.merged, map(_Heaps.sorted, self._idle_heaps or [self._new_heaps()]))

    def _add_range(self, start: int, stop: int, block: WeightBlock) -> None:
        """Alternate between finding candidates and rescoring them, which raises the thresholds."""
        try:
            heaps = self._idle_heaps.pop()
        except IndexError:
            heaps = self._new_heaps()
        while start < stop:
            start, count = self._filter(
                start,
                stop,
                *block,
                self._directions,
                self._is_cosine,
                heaps.thresholds,
                heaps.candidates,
                *heaps.scratch,
            )
            _rescore(
                heaps.candidates[:count],
                block.matrix,
                block.dim,
                block.is_int8,
                self._queries,
                self._lengths,
                self._is_cosine,
                self._excluded,
                self._excluded_starts,
                self.hidden_keys,
                heaps.best.keys.ravel(),
                heaps.best.scores.ravel(),
                heaps.thresholds,
            )
        self._idle_heaps.append(heaps)

    def _new_heaps(self) -> _Heaps:
        return _Heaps(len(self._queries), self._k, self._queries.shape[1])


@kernel
def _normalize(queries: Matrix, lengths: DoublesOut, directions: MatrixOut) -> None:
    """Set each query's length, and its direction at unit length. A zero query's is zero."""
    for i in range(len(queries)):
        squares = 0.0
        for value in queries[i]:
            squares += np.float64(value) * value
        lengths[i] = math.sqrt(squares)
        for j in range(queries.shape[1]):
            directions[i, j] = queries[i, j] / lengths[i] if squares else 0


@inlined
def _contains(keys: Keys, start: int, stop: int, key: np.uint64) -> bool:
    """Return whether the sorted `keys[start:stop]` have this key."""
    while start < stop:
        middle = (start + stop) // 2
        if keys[middle] == key:
            return True
        start, stop = (middle + 1, stop) if keys[middle] < key else (start, middle)
    return False


@inlined
def _replace_root(keys: KeysOut, scores: VectorOut, key: np.uint64, score: np.float32) -> None:
    """Replace a heap's worst row, and sift the new one down to its place."""
    parent = 0
    while 2 * parent + 1 < keys.size:
        child = 2 * parent + 1
        if child + 1 < keys.size:
            child += is_better(scores[child], keys[child], scores[child + 1], keys[child + 1])
        if not is_better(score, key, scores[child], keys[child]):
            break
        keys[parent], scores[parent], parent = keys[child], scores[child], child
    keys[parent], scores[parent] = key, score


@kernel
def _rescore(
    candidates: IntRows,
    matrix: Matrix,
    dim: Int,
    is_int8: Flag,
    queries: Matrix,
    lengths: Doubles,
    is_cosine: Flag,
    excluded: Keys,
    excluded_starts: Ints,
    hidden: Keys,
    best_keys: KeysOut,
    best_scores: VectorOut,
    thresholds: VectorOut,
) -> None:
    """Score the candidates exactly, and put those that are good enough into the heaps."""
    k = best_keys.size // len(queries)
    for i in range(len(candidates)):
        row, query = row_address(matrix, candidates[i, 0]), candidates[i, 1]
        key, weights, total, squares = uint64_at(row)[0], row + 4 * KEY_WORDS, 0.0, 0.0
        for j in range(dim):
            weight = np.float64(decoded(weights, j) if is_int8 else float32_at(weights)[j])
            total, squares = total + weight * queries[query, j], squares + weight * weight
        if is_cosine and total:
            total /= math.sqrt(squares) * lengths[query]
        score, root = np.float32(total), query * k
        if (
            score > -math.inf
            and is_better(score, key, best_scores[root], best_keys[root])
            and not _contains(excluded, excluded_starts[query], excluded_starts[query + 1], key)
            and not _contains(hidden, 0, hidden.size, key)
        ):
            _replace_root(best_keys[root : root + k], best_scores[root : root + k], key, score)
            # A little lower, for the rows whose scores overflow or underflow to the same value.
            worst = min(np.float64(best_scores[root]), _FLOAT32_MAX) - _FLOAT32_TINY
            thresholds[query] = worst if is_cosine else worst / lengths[query]


@kernel
def _sort_heaps(keys: KeysOut, scores: VectorOut, k: Int) -> None:
    """Heapsort each run of `k` rows, the best first."""
    for root in range(0, keys.size, k):
        for last in range(root + k - 1, root, -1):
            key, score = keys[last], scores[last]
            keys[last], scores[last] = keys[root], scores[root]
            _replace_root(keys[root:last], scores[root:last], key, score)
