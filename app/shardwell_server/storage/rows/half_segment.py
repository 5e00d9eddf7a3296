"""A row segment whose weights are float16 or bfloat16, packed two to a 32-bit word.

An update works on float32 copies and stores them with stochastic rounding, so that steps smaller
than the spacing of half-precision numbers still add up. The noise is a hash of the seed, the key,
the new value and the row's optimizer state, which keeps replicas and replays bit-identical.

The same noise must not recur, or a small step could be rounded away forever. So an update that
leaves the state unchanged raises its last value by one ulp, and an optimizer without state gets one
word for this purpose.
"""

import numpy as np
from numpy import uint32 as u32
from numpy.typing import NDArray

from shardwell.protocol import half_precision
from shardwell.protocol.half_precision import narrowed, widened
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import WeightGroup
from shardwell.rows.rules import Updater, UpdateTarget
from shardwell.rows.slab import KEY_WORDS, PREFETCH_ROWS, descriptor_of
from shardwell.runtime.jit import Bits, Flag, Int, Ints, Matrix, MatrixOut, inlined, kernel, mix
from shardwell.runtime.simd import (
    copy_floats,
    prefetch_row,
    row_address,
    uint16_at,
    uint32_at,
    uint64_at,
)
from shardwell.runtime.threads import run_in_parallel
from shardwell_server.storage.rows.packed_segment import PackedSegment
from shardwell_server.storage.rows.row_store import read_keys
from shardwell_server.storage.rows.weight_block import WeightBlock

_LARGEST_FLOAT32 = 0x7F7FFFFF  # its bit pattern; the next one is infinity
_COPIES_BYTES_MAX = 256 << 10  # float32 copies per batch, so that they stay in the CPU cache


class HalfPrecisionSegment(PackedSegment):
    """A segment that stores weights in half precision, and reads and writes them as float32."""

    def update(
        self,
        weight_group: int,
        optimizer: Optimizer,
        rows: NDArray[np.int64],
        grads: NDArray[np.float32],
    ) -> None:
        slab, dim = self.store.writable(rows), self.dim
        is_bfloat16 = self.weight_groups[0].dtype == "bfloat16"
        seed = np.uint64(self.weight_groups[0].seed)
        state = range(dim, dim + len(self.state))
        batch_size = max(1, _COPIES_BYTES_MAX // (4 * state.stop))

        def update_range(start: int, stop: int) -> None:
            copies = np.empty((min(batch_size, stop - start), KEY_WORDS + state.stop), np.float32)
            descriptor, copy_rows = descriptor_of(copies), np.arange(len(copies))
            updater = Updater(
                [UpdateTarget(descriptor.ctypes.data, optimizer, 0, state)], np.array([dim])
            )
            for first in range(start, stop, batch_size):
                batch = slice(first, min(first + batch_size, stop))
                batch_rows, batch_grads = rows[batch], grads[batch].reshape(-1)
                _copy_out(slab, batch_rows, dim, is_bfloat16, copies)
                updater.run_range(
                    0, batch_rows.size, np.array([batch_rows.size]), copy_rows, batch_grads
                )
                _round_back(copies, batch_rows, dim, is_bfloat16, seed, slab)

        run_in_parallel(rows.size, rows.size * (64 + 16 * state.stop), update_range)

    def _words_for(self, weights: int) -> int:
        return -(-weights // 2)

    def _initial_state_of(self, weight_group: WeightGroup) -> NDArray[np.float32]:
        state = super()._initial_state_of(weight_group)
        return state if state.size else np.zeros(1, np.float32)

    def weight_block(self, slab: NDArray[np.float32], rows: NDArray[np.int64]) -> WeightBlock:
        return WeightBlock.of(read_keys(slab, rows), self._read_weights(slab, rows))

    def _packed_weights(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        padded = (
            np.pad(weights, ((0, 0), (0, 1))) if self.dim % 2 else np.ascontiguousarray(weights)
        )
        return half_precision.narrow(padded, self.weight_groups[0].dtype).view(np.float32)

    def _unpacked_weights(self, words: NDArray[np.float32]) -> NDArray[np.float32]:
        weights = half_precision.widen(
            words.view(half_precision.dtype_named(self.weight_groups[0].dtype))
        )
        return np.ascontiguousarray(weights[:, : self.dim])


@inlined
def _state_offsets(dim: int) -> tuple[int, int]:
    """Return the byte offset of the optimizer state in a stored row, and in its float32 copy."""
    return 4 * (KEY_WORDS + (dim + 1) // 2), 4 * (KEY_WORDS + dim)


@kernel
def _copy_out(slab: Matrix, rows: Ints, dim: Int, is_bfloat16: Flag, copies: MatrixOut) -> None:
    """Widen `slab[rows[i]]` into `copies[i]`, with its state. The key's words are left unset."""
    row_state_offset, copy_state_offset = _state_offsets(dim)
    for i in range(rows.size):
        if i + PREFETCH_ROWS < rows.size:
            prefetch_row(slab, rows[i + PREFETCH_ROWS])
        row, copy = row_address(slab, rows[i]), row_address(copies, i)
        stored, weights = uint16_at(row + 4 * KEY_WORDS), uint32_at(copy + 4 * KEY_WORDS)
        for j in range(dim):
            weights[j] = widened(u32(stored[j]), is_bfloat16)
        copy_floats(
            copy + copy_state_offset, row + row_state_offset, copies.shape[1] - KEY_WORDS - dim
        )


@kernel
def _round_back(
    copies: MatrixOut,
    rows: Ints,
    dim: Int,
    is_bfloat16: Flag,
    seed: Bits,
    slab: MatrixOut,
) -> None:
    """Store `copies[i]` in `slab[rows[i]]`, with stochastic rounding.

    The loop over weights uses 32-bit integers and no branches, so that the compiler vectorizes it.
    """
    row_state_offset, copy_state_offset = _state_offsets(dim)
    state_words = copies.shape[1] - KEY_WORDS - dim
    for i in range(rows.size):
        row, copy = row_address(slab, rows[i]), row_address(copies, i)
        old_state, new_state = (
            uint32_at(row + row_state_offset),
            uint32_at(copy + copy_state_offset),
        )
        state_sum, changed_bits = np.uint64(0), u32(0)
        for j in range(state_words):
            state_sum, changed_bits = (
                state_sum + np.uint64(new_state[j]),
                u32(changed_bits | old_state[j] ^ new_state[j]),
            )
        if changed_bits == 0 and new_state[state_words - 1] < _LARGEST_FLOAT32:
            new_state[state_words - 1] += 1  # one ulp, so that the next update draws other noise
        row_noise = u32(mix(mix(uint64_at(row)[0] ^ mix(seed)) + state_sum))
        stored, weights = uint16_at(row + 4 * KEY_WORDS), uint32_at(copy + 4 * KEY_WORDS)
        for j in range(dim):
            noise = u32(u32(row_noise + u32(j) * u32(0x9E3779B9)) ^ weights[j])
            noise = u32(u32(noise ^ (noise >> 16)) * u32(0x85EBCA6B))  # MurmurHash3's finalizer
            noise = u32(u32(noise ^ (noise >> 13)) * u32(0xC2B2AE35))
            # An overflow saturates at the largest value, and a NaN leaves the old weight.
            magnitude = u32(weights[j] & 0x7FFFFFFF)
            finite = u32(weights[j] - u32(magnitude == _LARGEST_FLOAT32 + 1))
            half = narrowed(finite, is_bfloat16, False, u32(noise >> 16))
            stored[j] = u32(stored[j]) if magnitude > _LARGEST_FLOAT32 + 1 else half
        copy_floats(row + row_state_offset, copy + copy_state_offset, state_words)
