"""Converts between table rows and the lines of Paddle's parts."""

from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwell.paddle.parts import Lines
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import CLICKS, DELTA_SCORE, IDLE, SHOWS, SLOT
from shardwell.protocol.optimizers import Optimizer, PaddleD2SumAdam
from shardwell.protocol.specs import PaddleSpec

Rows = Literal["all", "base", "delta"]


class SparseLine:
    """The layout of a sparse line: the columns of its counts, weights and optimizer state."""

    def __init__(self, spec: PaddleSpec, *, is_pslib: bool = False) -> None:
        self._spec = spec
        embedx = spec.dim - 1
        short = 6 + spec.embed_optimizer.initial_state(1).size
        self.widths = [short, short + embedx + spec.optimizer.initial_state(embedx).size]
        if is_pslib:
            order = [IDLE, DELTA_SCORE, SHOWS, CLICKS, -1, -1, SLOT]
            self._weights, self._state = [4, *range(8, 8 + embedx)], [5, 7]
        else:
            order = [SLOT, IDLE, DELTA_SCORE, SHOWS, CLICKS]
            self._weights = [5, *range(short, short + embedx)]
            self._state = [*range(6, short), *range(short + embedx, self.widths[1])]
        self._counts = [order.index(column) for column in range(SLOT + 1)]

    def without_unused(self, lines: Lines) -> Lines:
        """Drop embedx's state if the table has no embedx. Paddle writes NaN there."""
        return (
            lines
            if self._spec.dim > 1
            else lines._replace(values=lines.values[:, : self.widths[0]])
        )

    def to_chunk(self, lines: Lines) -> Chunk:
        weights, state = self._columns(lines.values.shape[1])
        counts = lines.values.take(self._counts, axis=1)
        lines.require(
            (counts[:, : IDLE + 1] >= 0).all(axis=1) & (counts[:, IDLE] % 1 == 0),
            "its shows, clicks or unseen days are invalid: check accessor_class",
        )
        narrow = lines.values.astype(np.float32)
        return Chunk(lines.keys, narrow.take(weights, axis=1), narrow.take(state, axis=1), counts)

    def to_lines(self, chunk: Chunk, rows: Rows) -> pa.Table:
        """Format the rows that Paddle would include in a save of the kind `rows`."""
        counts, limits = chunk.with_counts(SLOT + 1).counts, self._spec.exports
        counts[:, IDLE] = np.floor(counts[:, IDLE])
        wanted = np.full(chunk.keys.size, rows == "all")
        if rows != "all":
            wanted = self._spec.counts.score(counts) >= limits.base_threshold
            wanted &= counts[:, IDLE] <= limits.delta_keep_days
        if rows == "delta":
            wanted &= counts[:, DELTA_SCORE] >= np.float32(limits.delta_threshold)
        if rows == "base":
            counts[:, DELTA_SCORE] = 0
        is_short = chunk.weights.shape[1] == 1
        weights, state = self._columns(self.widths[0 if is_short else 1])
        columns = dict(zip([*weights, *state], [*chunk.weights.T, *chunk.state.T], strict=True))
        columns |= dict(zip(self._counts, counts.T, strict=True))
        columns[self._counts[DELTA_SCORE]] = counts[:, DELTA_SCORE].astype(np.float32)
        named = {str(column): columns[column] for column in sorted(columns)}
        return pa.table({"key": chunk.keys} | named).filter(wanted)

    def _columns(self, width: int) -> tuple[list[int], list[int]]:
        weights, state = (
            [c for c in columns if c < width] for columns in (self._weights, self._state)
        )
        return weights, state


def dense_state_columns(optimizer: Optimizer) -> range:
    """Return the columns of a dense line that hold optimizer state. Column 0 is the weight."""
    start = 2 if isinstance(optimizer, PaddleD2SumAdam) else 1
    return range(start, start + optimizer.state_per_weight)


def dense_lines(optimizer: Optimizer, planes: NDArray[np.float32]) -> pa.Table:
    """Format a dense table. `planes` has the flat weights, then each optimizer state."""
    values = np.zeros((dense_state_columns(optimizer).stop, planes.shape[1]), np.float32)
    values[[0, *dense_state_columns(optimizer)]] = planes
    return pa.table({str(column): cells for column, cells in enumerate(values)})
