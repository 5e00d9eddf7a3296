"""The dense table: this shard's range of one flat array, stored as rows keyed by block number."""

import math

import numpy as np

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import DENSE_BLOCK
from shardwell.protocol.spec_changes import resizing
from shardwell.protocol.specs import DenseSpec
from shardwell_server.tables.row_table import RowTable
from shardwell_server.tables.table import Apply, Claim, Keys, no_limit

_FILL_BLOCKS = 1 << 16


class DenseTable(RowTable):
    """It has a row for each of its blocks from the start."""

    spec: DenseSpec

    def start(self, expected_rows: int, claim: Claim) -> None:
        self.blocks = self.spec.blocks
        held = self.place.blocks_of(self.blocks)
        claim(self.full.store.bytes_for(len(held)))
        for first in held[::_FILL_BLOCKS]:
            keys = np.arange(first, min(first + _FILL_BLOCKS, held.stop), dtype=np.uint64)
            self.full.rows_of(keys, self.full.store.reserve(keys, no_limit))

    def prepare_delete(self, keys: Keys) -> Apply:
        raise InvalidInputError(f"table {self.spec.name!r} is dense: it has no keys")

    def give_up(self, positions: range) -> None:
        """It keeps them: after a restart, a block that was gone would be back with first values."""

    def prepare_restore(self, chunk: Chunk, shape: tuple[int, ...] | None, claim: Claim) -> Apply:
        if shape is None:
            return super().prepare_restore(chunk, None, claim)
        resizing(self.spec.changed({"shape": shape}), self.spec)
        self._shelf_for(chunk)
        return lambda: self._restore_resized(chunk, shape)

    def _restore_resized(self, chunk: Chunk, shape: tuple[int, ...]) -> None:
        """Each weight keeps its index along every axis, if there is room."""
        old = (chunk.keys[:, None].astype(np.int64) * DENSE_BLOCK + np.arange(DENSE_BLOCK)).ravel()
        source = np.flatnonzero((old >= 0) & (old < math.prod(shape)))
        index = np.stack(np.unravel_index(old[source], shape))
        fits = (self.spec.shape > index.T).all(axis=1)
        new = np.ravel_multi_index(tuple(index[:, fits]), self.spec.shape)
        mine = self.owns((new // DENSE_BLOCK).astype(np.uint64))
        cells, new = np.divmod(source[fits][mine], DENSE_BLOCK), new[mine]
        blocks, rows = np.unique(new // DENSE_BLOCK, return_inverse=True)
        found = self.full.store.find(blocks.astype(np.uint64)).found
        patched = self.full.read(found)
        patched.weights[rows, new % DENSE_BLOCK] = chunk.weights[cells]
        per_weight, per_row = divmod(chunk.state.shape[1], DENSE_BLOCK)
        for start in range(0, per_weight * DENSE_BLOCK, DENSE_BLOCK):
            patched.state[rows, start + new % DENSE_BLOCK] = chunk.state[:, start:][cells]
        self.full.write(found, patched)
        if per_row and chunk.keys.size:  # Adam's step, which is the same in every block
            everywhere = np.arange(self.full.store.count)
            steps = np.tile(chunk.state[0, -per_row:], (everywhere.size, 1))
            self.full.store.write(everywhere, self.full.state.stop - per_row, steps)
