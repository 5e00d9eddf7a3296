"""The dense table: this shard's range of one flat array, stored as rows keyed by block number."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import require_finite
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.placement import DENSE_BLOCK, Place, dense_range
from shardwell.protocol.requests import Pull, Push, RowWrite
from shardwell.protocol.specs import DenseSpec
from shardwell_server.tables.table import Table

_FILL_VALUES = DENSE_BLOCK << 16


class DenseTable(Table):
    spec: DenseSpec

    def _prepare(self) -> None:
        self._held = dense_range(self.spec.size, self.place)
        self.store.claim_rows(len(_blocks(self._held)))
        for start in self._held[::_FILL_VALUES]:
            self._materialize(_block_keys(range(start, min(start + _FILL_VALUES, self._held.stop))))

    @property
    def dim(self) -> int:
        return DENSE_BLOCK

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

    def _checked_write(self, context: RowWrite) -> range:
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
