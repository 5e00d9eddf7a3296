"""The dense table: this shard's range of one flat array, stored as rows keyed by block number."""

import math

import numpy as np

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import DENSE_BLOCK
from shardwell.protocol.spec_changes import describe_dense_resize
from shardwell.protocol.specs import DenseSpec
from shardwell_server.storage.row_table import RowTable
from shardwell_server.storage.table import Apply, Keys, ReserveMemory, no_limit

_FILL_BLOCKS = 1 << 16


class DenseBlockTable(RowTable):
    """A table that has a row for each of this shard's blocks from the moment it is created."""

    spec: DenseSpec

    def start(self, expected_rows: int, reserve_memory: ReserveMemory) -> None:
        self.blocks = self.spec.blocks
        local_blocks = self.place.blocks_of(self.blocks)
        reserve_memory(self.full_segment.store.bytes_for(len(local_blocks)))
        for first in local_blocks[::_FILL_BLOCKS]:
            keys = np.arange(first, min(first + _FILL_BLOCKS, local_blocks.stop), dtype=np.uint64)
            self.full_segment.ensure_rows(keys, self.full_segment.store.reserve(keys, no_limit))

    def prepare_delete(self, keys: Keys) -> Apply:
        raise InvalidInputError(f"table {self.spec.name!r} is dense: it has no keys to delete")

    def drop_range(self, positions: range) -> None:
        """Keep the rows: after a restart, a dropped block would be back with its initial values."""

    def prepare_restore(
        self, chunk: Chunk, shape: tuple[int, ...] | None, reserve_memory: ReserveMemory
    ) -> Apply:
        if shape is None:
            return super().prepare_restore(chunk, None, reserve_memory)
        describe_dense_resize(self.spec.with_changes({"shape": shape}), self.spec)
        self._segment_for(chunk)
        publish = self.feed.prepare_publish(np.arange(self.blocks, dtype=np.uint64), reserve_memory)

        def restore() -> None:
            publish()
            self._restore_resized(chunk, shape)

        return restore

    def _restore_resized(self, chunk: Chunk, shape: tuple[int, ...]) -> None:
        """Restore blocks that were cut from an array of another `shape`.

        Each weight keeps its index along every axis. Those outside the new shape are dropped.
        """
        block_starts = chunk.keys[:, None].astype(np.int64) * DENSE_BLOCK
        old_offsets = (block_starts + np.arange(DENSE_BLOCK)).ravel()
        # Cells of the flattened chunk, without the padding of the array's last block.
        cells = np.flatnonzero((old_offsets >= 0) & (old_offsets < math.prod(shape)))
        indexes = np.stack(np.unravel_index(old_offsets[cells], shape))
        fits = (self.spec.shape > indexes.T).all(axis=1)
        new_offsets = np.ravel_multi_index(tuple(indexes[:, fits]), self.spec.shape)
        is_local = self.owns((new_offsets // DENSE_BLOCK).astype(np.uint64))
        sources = np.divmod(cells[fits][is_local], DENSE_BLOCK)  # the chunk's rows and columns
        new_blocks, columns = np.divmod(new_offsets[is_local], DENSE_BLOCK)

        segment = self.full_segment
        blocks, patch_rows = np.unique(new_blocks, return_inverse=True)
        store_rows = segment.store.find(blocks.astype(np.uint64)).row_numbers
        patch = segment.read(store_rows)
        patch.weights[patch_rows, columns] = chunk.weights[sources]
        # The state has some values for each weight, and then some for the row as a whole.
        per_weight, per_row = divmod(chunk.state.shape[1], DENSE_BLOCK)
        for start in range(0, per_weight * DENSE_BLOCK, DENSE_BLOCK):
            patch.state[patch_rows, start + columns] = chunk.state[:, start:][sources]
        segment.write(store_rows, patch)
        if per_row and chunk.keys.size:  # Adam's step count, which is the same in every block
            all_rows = np.arange(segment.store.count)
            steps = np.tile(chunk.state[0, -per_row:], (all_rows.size, 1))
            segment.store.write(all_rows, segment.state.stop - per_row, steps)
