"""A shelf whose weights are float16 or bfloat16, two to a word.

An update works on float32 copies, and rounds each weight up or down at random, in proportion, so
that steps smaller than a half's spacing still add up. The draw is a hash of the seed, the key, the
new value and the row's optimizer state. So that no draw comes twice, an update that leaves the
state as it was rounds its last value up. An optimizer that has no state gets a value for that.
"""

import numpy as np
from numpy import uint32 as u32
from numpy.typing import NDArray

from shardwell.protocol import halves
from shardwell.protocol.halves import narrowed, widened
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import Segment
from shardwell.runtime.jit import Bits, Flag, Int, Ints, Matrix, MatrixOut, inlined, kernel, mix
from shardwell.runtime.simd import (
    copy_floats,
    prefetch_row,
    row_address,
    uint16_at,
    uint32_at,
    uint64_at,
)
from shardwell.runtime.threads import in_parts
from shardwell_server.tables.rows import first_values
from shardwell_server.tables.rows.card import KEY_WORDS, card_of
from shardwell_server.tables.rows.index import ABSENT
from shardwell_server.tables.rows.row_store import PREFETCH_ROWS, read
from shardwell_server.tables.rows.rules import Target, Updater
from shardwell_server.tables.rows.shelf import Shelf

_LARGEST_FLOAT32 = 0x7F7FFFFF
_COPIES_BYTES_MAX = 256 << 10  # at a time, so that they stay in cache


class HalfShelf(Shelf):
    def weights_of(self, keys: NDArray[np.uint64], *, draw: bool) -> NDArray[np.float32]:
        found, absent, words = self.store.find(keys, self.state.start)
        if absent and draw:
            unseen = found == ABSENT
            words[unseen] = self._packed_weights(self._first_weights(keys[unseen]))
        return self._unpacked_weights(words)

    def write_weights(self, found: NDArray[np.int64], weights: NDArray[np.float32]) -> None:
        if weights.size:
            self.store.write(found, 0, self._packed_weights(weights))

    def update(
        self,
        segment: int,
        optimizer: Optimizer,
        found: NDArray[np.int64],
        grads: NDArray[np.float32],
    ) -> None:
        slab, dim = self.store.writable(found), self.dim
        is_brain, seed = self.segments[0].dtype == "bfloat16", np.uint64(self.segments[0].seed)
        state = range(dim, dim + len(self.state))
        block = max(1, _COPIES_BYTES_MAX // (4 * state.stop))

        def update_some(start: int, stop: int) -> None:
            copies = np.empty((min(block, stop - start), KEY_WORDS + state.stop), np.float32)
            card, numbers = card_of(copies), np.arange(len(copies))
            updater = Updater([Target(card.ctypes.data, optimizer, 0, state)], np.array([dim]))
            for first in range(start, stop, block):
                run = slice(first, min(first + block, stop))
                here, own_grads = found[run], grads[run].reshape(-1)
                _copy_out(slab, here, dim, is_brain, copies)
                updater.run_some(0, here.size, np.array([here.size]), numbers, own_grads)
                _round_back(copies, here, dim, is_brain, seed, slab)

        in_parts(found.size, found.size * (64 + 16 * state.stop), update_some)

    def _words_for(self, weights: int) -> int:
        return -(-weights // 2)

    def _first_state(self, segment: Segment) -> NDArray[np.float32]:
        state = super()._first_state(segment)
        return state if state.size else np.zeros(1, np.float32)

    def _draw(self, keys: NDArray[np.uint64], new: NDArray[np.int64]) -> None:
        self.write_weights(new, self._first_weights(keys))

    def _read_weights(
        self, slab: NDArray[np.float32], found: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        return self._unpacked_weights(read(slab, found, range(self.state.start)))

    def _first_weights(self, keys: NDArray[np.uint64]) -> NDArray[np.float32]:
        weights = np.zeros((keys.size, self.dim), np.float32)
        first_values.fill(self.segments[0], keys, weights, np.arange(keys.size))
        return weights

    def _packed_weights(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        even = np.pad(weights, ((0, 0), (0, 1))) if self.dim % 2 else np.ascontiguousarray(weights)
        return halves.narrow(even, self.segments[0].dtype).view(np.float32)

    def _unpacked_weights(self, words: NDArray[np.float32]) -> NDArray[np.float32]:
        weights = halves.widen(words.view(halves.dtype_named(self.segments[0].dtype)))
        return np.ascontiguousarray(weights[:, : self.dim])


@inlined
def _state_offsets(dim: int) -> tuple[int, int]:
    """In bytes: in a stored row, and in its copy."""
    return 4 * (KEY_WORDS + (dim + 1) // 2), 4 * (KEY_WORDS + dim)


@kernel
def _copy_out(slab: Matrix, found: Ints, dim: Int, is_brain: Flag, copies: MatrixOut) -> None:
    stored_at, copied_at = _state_offsets(dim)
    for i in range(found.size):
        if i + PREFETCH_ROWS < found.size:
            prefetch_row(slab, found[i + PREFETCH_ROWS])
        row, copy = row_address(slab, found[i]), row_address(copies, i)
        stored, weights = uint16_at(row + 4 * KEY_WORDS), uint32_at(copy + 4 * KEY_WORDS)
        for j in range(dim):
            weights[j] = widened(u32(stored[j]), is_brain)
        copy_floats(copy + copied_at, row + stored_at, copies.shape[1] - KEY_WORDS - dim)


@kernel
def _round_back(
    copies: MatrixOut,
    found: Ints,
    dim: Int,
    is_brain: Flag,
    seed: Bits,
    slab: MatrixOut,
) -> None:
    stored_at, copied_at = _state_offsets(dim)
    state_words = copies.shape[1] - KEY_WORDS - dim
    for i in range(found.size):
        row, copy = row_address(slab, found[i]), row_address(copies, i)
        old, new = uint32_at(row + stored_at), uint32_at(copy + copied_at)
        history, changes = np.uint64(0), u32(0)
        for j in range(state_words):
            history, changes = history + np.uint64(new[j]), u32(changes | old[j] ^ new[j])
        if changes == 0 and new[state_words - 1] < _LARGEST_FLOAT32:
            new[state_words - 1] += 1
        draw = u32(mix(mix(uint64_at(row)[0] ^ mix(seed)) + history))
        stored, weights = uint16_at(row + 4 * KEY_WORDS), uint32_at(copy + 4 * KEY_WORDS)
        for j in range(dim):
            bits = u32(u32(draw + u32(j) * u32(0x9E3779B9)) ^ weights[j])
            bits = u32(u32(bits ^ (bits >> 16)) * u32(0x85EBCA6B))  # MurmurHash3's finalizer
            bits = u32(u32(bits ^ (bits >> 13)) * u32(0xC2B2AE35))
            # A step that overflows stops at the largest value, and one that is NaN is not taken.
            size = u32(weights[j] & 0x7FFFFFFF)
            finite = u32(weights[j] - u32(size == _LARGEST_FLOAT32 + 1))
            half = narrowed(finite, is_brain, False, u32(bits >> 16))
            stored[j] = u32(stored[j]) if size > _LARGEST_FLOAT32 + 1 else half
        copy_floats(row + stored_at, copy + copied_at, state_words)
