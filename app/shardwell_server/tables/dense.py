"""The dense table: this shard's range of one flat array, stored as rows keyed by block number."""

import math
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import require_finite
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import no_counts
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import DENSE_BLOCK, Place, dense_range
from shardwell.protocol.requests import Delete, Pull, Push, RowWrite
from shardwell.protocol.spec_changes import resizing
from shardwell.protocol.specs import DenseSpec
from shardwell_server.tables.table import Table

_FILL_VALUES = DENSE_BLOCK << 16


class DenseTable(Table):
    spec: DenseSpec

    def _prepare(self) -> None:
        self._held = dense_range(self.spec.size, self.place)
        self.claim(self.full.store.bytes_for(len(_blocks(self._held))))
        for start in self._held[::_FILL_VALUES]:
            self.full.rows_of(_block_keys(range(start, min(start + _FILL_VALUES, self._held.stop))))

    def pull(self, context: Pull) -> NDArray[Any]:
        if context.select != "weights":
            raise InvalidInputError(f"table {self.spec.name!r} is dense: it has no keys")
        span = self._checked_span(context, context.stop)
        return self._read_rows(_block_keys(span), "initial").reshape(-1)[: len(span)]

    def check(self, context: RowWrite) -> None:
        self._checked_write(context)

    def merge(self, pushes: list[Push]) -> Push:
        with np.errstate(over="ignore"):  # the push refuses that
            total = reduce(np.add, [push.values.reshape(-1) for push in pushes])
        return pushes[0].changed({"values": total})

    def push(self, context: RowWrite) -> None:
        span, values = self._checked_write(context), context.values.reshape(-1)
        if padding := -values.size % DENSE_BLOCK:
            values = np.concatenate([values, np.zeros(padding, np.float32)])
        self._write_rows(_block_keys(span), values.reshape(-1, DENSE_BLOCK), context)

    def delete(self, context: Delete) -> int:
        raise InvalidInputError(f"table {self.spec.name!r} is dense: it has no keys")

    def restore(self, chunk: Chunk, shape: tuple[int, ...] | None = None) -> None:
        """From another shape, each weight keeps its index along every axis, if there is room."""
        if shape is None:
            super().restore(chunk)
            return
        resizing(self.spec.changed({"shape": shape}), self.spec)
        self._shelf_for(chunk)
        old = (chunk.keys[:, None].astype(np.int64) * DENSE_BLOCK + np.arange(DENSE_BLOCK)).ravel()
        source = np.flatnonzero((old >= 0) & (old < math.prod(shape)))
        index = np.stack(np.unravel_index(old[source], shape))
        fits = (self.spec.shape > index.T).all(axis=1)
        new = np.ravel_multi_index(tuple(index[:, fits]), self.spec.shape)
        mine = (new >= self._held.start) & (new < self._held.stop)
        cells, new = np.divmod(source[fits][mine], DENSE_BLOCK), new[mine]
        blocks, rows = np.unique(new // DENSE_BLOCK, return_inverse=True)
        found = self.full.rows_of(blocks.astype(np.uint64))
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

    def _checked_write(self, context: RowWrite) -> range:
        if getattr(context, "counts", None) is not None:
            raise no_counts(self.spec.name)
        values = context.values
        stop = None if context.start is None else context.start + values.size
        span = self._checked_span(context, stop)
        if len(span) != values.size:
            raise InvalidInputError(
                f"this shard holds {len(span)} values of table {self.spec.name!r}, "
                f"not {values.size}"
            )
        require_finite(values)
        return span

    def work_bytes(self, context: Pull | RowWrite) -> int:
        return 16 * len(self._held)

    def answer_bytes(self, context: Pull) -> int:
        return 4 * len(self._checked_span(context, context.stop))

    def owns(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        blocks = _blocks(self._held)
        return (keys >= blocks.start) & (keys < blocks.stop)

    def overlaps(self, other: Place) -> bool:
        theirs = dense_range(self.spec.size, other)
        return max(theirs.start, self._held.start) < min(theirs.stop, self._held.stop)

    def _checked_span(self, context: Pull | RowWrite, stop: int | None) -> range:
        name, held = self.spec.name, self._held
        if context.keys is not None:
            raise InvalidInputError(f"table {name!r} is dense: it has no keys")
        start = held.start if context.start is None else context.start
        stop = held.stop if stop is None else stop
        if not held.start <= start <= stop <= held.stop:
            raise InvalidInputError(
                f"this shard holds positions {held.start}:{held.stop} of table {name!r}, "
                f"not {start}:{stop}",
                "wrong_shard",
            )
        if any(edge % DENSE_BLOCK and edge != held.stop for edge in (start, stop)):
            raise InvalidInputError(f"a range must be cut at multiples of {DENSE_BLOCK}")
        return range(start, stop)


def _blocks(span: range) -> range:
    return range(-(-span.start // DENSE_BLOCK), -(-span.stop // DENSE_BLOCK))


def _block_keys(span: range) -> NDArray[np.uint64]:
    blocks = _blocks(span)
    return np.arange(blocks.start, blocks.stop, dtype=np.uint64)
