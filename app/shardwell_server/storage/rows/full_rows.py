"""Reads and writes full rows (`protocol/full_rows.py`), in a few kernel calls for all tables.

`descriptor` explains the kernels' parameters.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol import full_rows
from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.full_rows import STORED, WAITING
from shardwell.rows.initial_values import draw, initializer_params
from shardwell.runtime.jit import DoubleRows, Int, Ints, Keys, Vector, VectorOut, inlined, kernel
from shardwell.runtime.simd import (
    address_of,
    copy_floats,
    float32_at,
    int64_at,
    prefetch_bytes,
    zero_floats,
)
from shardwell_server.storage.rows import row_store
from shardwell_server.storage.rows.descriptor import KEY_WORDS, WORDS
from shardwell_server.storage.rows.index import ABSENT, row_at
from shardwell_server.storage.rows.row_segment import RowSegment
from shardwell_server.storage.rows.row_store import NO_ROWS, ReserveMemory, RowStore

_AHEAD = 16  # the prefetch distance, in rows
_NO_ROW = float(full_rows.ABSENT)

Sizes = NDArray[np.int64]


class FullRows:
    """The full rows of several tables, each of which is given as its segments.

    A table has a segment of stored rows. With admission, one of waiting keys comes before it. The
    columns of either are the words that precede a full row's status.
    """

    def __init__(self, tables: Sequence[Sequence[RowSegment]]) -> None:
        self._segments = segments = [table[-1] for table in tables]
        self._dims = np.array([segment.dim for segment in segments])
        self._widths = self._dims + [segment.initial_state.size + 1 for segment in segments]
        self._initializers = initializer_params([segment.weight_groups[0] for segment in segments])
        self._initial_states = np.array([segment.initial_state.ctypes.data for segment in segments])
        self._stores: dict[int, list[RowStore | None]] = {STORED: [s.store for s in segments]}
        if any(len(table) > 1 for table in tables):
            self._stores[WAITING] = [table[0].store if len(table) > 1 else None for table in tables]
        self._descriptors = {
            status: np.array([store.descriptors[0] if store else 0 for store in stores], np.int64)
            for status, stores in self._stores.items()
        }
        self._admits = np.array([len(table) > 1 for table in tables], np.int64)

    def read(self, sizes: Sizes, keys: NDArray[np.uint64], out: Floats) -> Floats:
        """Fill `out` with the keys' flat rows, and return it."""
        for status, descriptors in self._descriptors.items():
            rows = self._find(status, sizes, keys)
            if status == STORED:
                initial = self._initializers, self._initial_states, self._dims
                _fill_absent(*initial, sizes, self._widths, keys, rows, out)
            _copy_out(descriptors, sizes, self._widths, rows, status, out)
        return out

    def read_one_table(self, keys: NDArray[np.uint64]) -> Floats:
        """Return a matrix of the keys' rows, if this object has only one table."""
        out = np.empty((keys.size, self._widths[0]), np.float32)
        self.read(np.array([keys.size]), keys, out.reshape(-1))
        return out

    def prepare_write(
        self, sizes: Sizes, keys: NDArray[np.uint64], values: Floats, reserve_memory: ReserveMemory
    ) -> Callable[[], None]:
        """Validate flat rows of distinct keys, reserve memory, and return what stores them."""
        tables = np.repeat(np.arange(sizes.size), sizes)
        ends = self._widths[tables].cumsum()
        statuses = values[ends - 1]
        if not ((statuses == STORED) | (statuses == WAITING) & (self._admits[tables] > 0)).all():
            raise InvalidInputError("a full row must be stored, or wait for its table's admission")
        parts = []
        for status, stores in self._stores.items():
            descriptors, chosen = self._descriptors[status], np.flatnonzero(statuses == status)
            part_sizes, part_keys = np.bincount(tables[chosen], minlength=sizes.size), keys[chosen]
            rows = self._find(status, part_sizes, part_keys)
            row_store.reserve(stores, descriptors, part_sizes, part_keys, rows, reserve_memory)
            parts.append((status, part_sizes, part_keys, rows, ends[chosen], rows == ABSENT))

        def write() -> None:
            for status, part_sizes, part_keys, rows, part_ends, _ in parts:
                stores, descriptors = self._stores[status], self._descriptors[status]
                row_store.add(descriptors, part_sizes, part_keys, rows)
                row_store.before_write(stores, descriptors, part_sizes, rows)
                _copy_in(descriptors, part_sizes, rows, part_ends, values)
            # A key that is new to one segment leaves the other. This renumbers rows, so it is last.
            for status, part_sizes, part_keys, _, _, is_new in parts if len(parts) > 1 else ():
                stops = part_sizes.cumsum()
                for number, store in enumerate(self._stores[STORED + WAITING - status]):
                    span = slice(stops[number] - part_sizes[number], stops[number])
                    if store is not None and is_new[span].any():
                        store.remove(part_keys[span][is_new[span]])

        return write

    def _find(self, status: int, sizes: Sizes, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        return row_store.find(self._descriptors[status], sizes, self._widths, keys, NO_ROWS)[0]


@inlined
def _columns_ahead(descriptor: int, rows: Ints, i: int, stop: int, columns: int) -> int:
    """Return the address of the columns of `rows[i]`, and prefetch a later row before `stop`."""
    if i + _AHEAD < stop and rows[i + _AHEAD] != ABSENT:
        prefetch_bytes(row_at(descriptor, rows[i + _AHEAD]) + 4 * KEY_WORDS, 4 * columns)
    return row_at(descriptor, rows[i]) + 4 * KEY_WORDS


@kernel
def _fill_absent(
    initializers: DoubleRows,
    initial_states: Ints,
    dims: Ints,
    sizes: Ints,
    widths: Ints,
    keys: Keys,
    rows: Ints,
    out: VectorOut,
) -> None:
    """Give each absent key the row that a first push would create, and the status ABSENT."""
    start, target = 0, address_of(out)
    for table in range(sizes.size):
        dim, width = dims[table], widths[table]
        for i in range(start, start + sizes[table]):
            if rows[i] == ABSENT:
                zero_floats(target, dim)
                draw(initializers, table, keys[i], target, dim)
                copy_floats(target + 4 * dim, initial_states[table], width - dim - 1)
                float32_at(target)[width - 1] = _NO_ROW
            target += 4 * width
        start += sizes[table]


@kernel
def _copy_out(
    descriptors: Ints, sizes: Ints, widths: Ints, rows: Ints, status: Int, out: VectorOut
) -> None:
    """Copy the columns of the rows that were found into the flat `out`, and set their status."""
    start, first = 0, address_of(out)
    for table in range(sizes.size):
        descriptor, width, stop = descriptors[table], widths[table], start + sizes[table]
        columns = int64_at(descriptor)[WORDS] - KEY_WORDS if descriptor else 0
        for i in range(start, stop if descriptor else start):
            source = _columns_ahead(descriptor, rows, i, stop, columns)
            if rows[i] != ABSENT:
                status_address = first + 4 * (width * (i - start + 1) - 1)
                copy_floats(status_address - 4 * columns, source, columns)
                float32_at(status_address)[0] = status
        start, first = stop, first + 4 * width * sizes[table]


@kernel
def _copy_in(descriptors: Ints, sizes: Ints, rows: Ints, ends: Ints, values: Vector) -> None:
    """Store in `rows[i]` the columns of the full row that ends at `values[ends[i] - 1]`."""
    start = 0
    for table in range(sizes.size):
        descriptor, stop = descriptors[table], start + sizes[table]
        columns = int64_at(descriptor)[WORDS] - KEY_WORDS if descriptor else 0
        for i in range(start, stop):
            target = _columns_ahead(descriptor, rows, i, stop, columns)
            copy_floats(target, address_of(values) + 4 * (ends[i] - 1 - columns), columns)
        start = stop
