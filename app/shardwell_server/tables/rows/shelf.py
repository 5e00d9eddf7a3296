"""A table's rows of one width: the weights of some segments, then their state, then counts.

A plain table has one shelf. Keys that are not admitted, and Paddle's short rows, are in narrower
ones, whose segments are the first of the full row's.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured
from numpy.typing import NDArray

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import FIRST_COUNTS
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import Segment
from shardwell_server.tables.rows import (
    first_values,
    paddle_rules,  # noqa: F401
)
from shardwell_server.tables.rows.card import KEY_WORDS
from shardwell_server.tables.rows.index import ABSENT
from shardwell_server.tables.rows.row_store import Found, RowStore, read, read_keys
from shardwell_server.tables.rows.rules import Target, Updater

# In float32, adding one show would stop working at 2**24.
_COUNT_TYPES = (np.float64, np.float64, *[np.float32] * 4)

NewStore = Callable[[int, int], RowStore]  # from its columns and its salt


class Shelf:
    def __init__(
        self, segments: Sequence[Segment], count_columns: int, salt: int, new_store: NewStore
    ) -> None:
        self.segments = segments
        self.first_counts = FIRST_COUNTS[:count_columns]
        states = [self._first_state(segment) for segment in segments]
        self.weights = _runs(0, [segment.width for segment in segments])
        self.dim = sum(map(len, self.weights))
        words = self._words_for(self.dim)
        self._states = _runs(words, [state.size for state in states])
        self.state = range(words, words + sum(map(len, self._states)))
        self._packed = np.dtype([("", kind) for kind in _COUNT_TYPES[:count_columns]])
        self._counts = range(self.state.stop, self.state.stop + self._packed.itemsize // 4)
        self.blank = np.concatenate([*states, self._pack(self.first_counts[None])[0]])
        self.store = new_store(self._counts.stop, salt)

    def rows_of(
        self, keys: NDArray[np.uint64], reserved: Found, *, draw: bool = True
    ) -> NDArray[np.int64]:
        """Each key's row number. A new row has its first state and, if `draw`, first weights."""
        store, before = self.store, self.store.count
        found = store.add(keys, reserved)
        if store.count > before and self.blank.any():
            store.slab[before : store.count, KEY_WORDS + self.state.start :] = self.blank
        if store.count > before and draw:
            new = np.arange(before, store.count)
            self._draw(read_keys(store.slab, new), new)
        return found

    def weights_of(self, keys: NDArray[np.uint64], *, draw: bool) -> NDArray[np.float32]:
        """An absent key gets zeros or, if `draw`, its first weights."""
        found, absent, weights = self.store.find(keys, self.dim)
        if absent and draw:
            unseen = np.flatnonzero(found == ABSENT)
            first_values.fill(self.segments[0], keys[unseen], weights, unseen)
        return weights

    def write_weights(self, found: NDArray[np.int64], weights: NDArray[np.float32]) -> None:
        self.store.write(found, 0, weights)

    def update(
        self,
        segment: int,
        optimizer: Optimizer,
        found: NDArray[np.int64],
        grads: NDArray[np.float32],
    ) -> None:
        self.store.writable(found)
        updater = Updater([self.target(segment, optimizer)], np.array([grads.shape[1]]))
        updater.run(np.array([found.size]), found, grads.reshape(-1))

    def target(self, segment: int, optimizer: Optimizer) -> Target:
        card = int(self.store.cards[0])
        return Target(card, optimizer, self.weights[segment].start, self._states[segment])

    def read(
        self,
        found: NDArray[np.int64],
        slab: NDArray[np.float32] | None = None,
        *,
        state: bool = True,
    ) -> Chunk:
        slab = self.store.slab if slab is None else slab
        return Chunk(
            read_keys(slab, found),
            self._read_weights(slab, found),
            read(slab, found, self.state if state else range(0)),
            self._unpack(read(slab, found, self._counts)),
        )

    def write(self, found: NDArray[np.int64], chunk: Chunk) -> None:
        """The chunk may be from a narrower shelf."""
        self.write_weights(found, chunk.weights)
        self.store.write(found, self.state.start, chunk.state)
        self.write_counts(found, chunk.counts)

    def remove(self, found: NDArray[np.int64]) -> NDArray[np.uint64]:
        """Returns their keys."""
        self.store.remove(keys := read_keys(self.store.slab, found))
        return keys

    def read_counts(self, found: NDArray[np.int64]) -> NDArray[np.float64]:
        return self._unpack(read(self.store.slab, found, self._counts))

    def write_counts(self, found: NDArray[np.int64], counts: NDArray[np.float64]) -> None:
        self.store.write(found, self._counts.start, self._pack(counts))

    def _words_for(self, weights: int) -> int:
        return weights

    def _first_state(self, segment: Segment) -> NDArray[np.float32]:
        return segment.optimizer.first_state(segment.width)

    def _draw(self, keys: NDArray[np.uint64], new: NDArray[np.int64]) -> None:
        for segment, columns in zip(self.segments, self.weights, strict=True):
            first_values.fill(segment, keys, self.store.slab, new, KEY_WORDS + columns.start)

    def _read_weights(
        self, slab: NDArray[np.float32], found: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        return read(slab, found, range(self.dim))

    def _pack(self, counts: NDArray[np.float64]) -> NDArray[np.float32]:
        if not counts.size:
            return np.empty((len(counts), 0), np.float32)
        with np.errstate(over="ignore"):
            packed = unstructured_to_structured(counts, self._packed)
        return np.ascontiguousarray(packed).view(np.float32).reshape(len(counts), -1)

    def _unpack(self, words: NDArray[np.float32]) -> NDArray[np.float64]:
        if not words.size:
            return np.empty((len(words), self.first_counts.size))
        return structured_to_unstructured(words.view(self._packed)[:, 0], np.dtype(np.float64))


def _runs(start: int, lengths: list[int]) -> list[range]:
    return [range(*edges) for edges in pairwise(accumulate(lengths, initial=start))]
