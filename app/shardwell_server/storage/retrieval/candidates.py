"""A search's approximate pass, which finds the pairs of a row and a query that may be in the top k.

It compares float32 products with `thresholds`: each query's k-th best score so far, divided by the
query's length, since `directions` are the queries at unit length. A pair is dropped only if it
falls short by more than rounding can explain, so no pair of the exact answer is lost. A comparison
with NaN drops nothing.

Both kernels go through `matrix[rows[start:stop]]`, and list pairs of a row number and a query
number in `candidates` until that is nearly full. They return the index at which they stopped, and
the number of pairs.
"""

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import (
    Flag,
    Int,
    IntRowsOut,
    Ints,
    IntsOut,
    Matrix,
    Vector,
    VectorOut,
    inlined,
    kernel,
)
from shardwell.runtime.simd import address_of, float32_at, lowest_bit, row_address
from shardwell_server.storage.retrieval.vectors import (
    GROUP_QUERIES,
    TILE_ROWS,
    lanes_not_below,
    measure_codes,
    measure_floats,
    multiply_group,
)
from shardwell_server.storage.rows.descriptor import KEY_WORDS
from shardwell_server.storage.rows.int8_codes import decoded

_WHOLE_TILE = (1 << TILE_ROWS) - 1
_UNDERFLOW_MARGIN = np.float32(1e-15)  # over the length of a row whose squares underflow

# The parts of a kernel's `scratch`, by their first index.
_PRODUCTS, _SQUARES, _SCALES, _MARGINS, _GROUP_PRODUCTS = range(0, 5 * TILE_ROWS, TILE_ROWS)
_DECODED = _GROUP_PRODUCTS + TILE_ROWS * GROUP_QUERIES


def new_scratch(dim: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return a kernel's last two arguments: room for a tile's `addresses`, and its `scratch`."""
    return np.empty(TILE_ROWS, np.int64), np.empty(_DECODED + TILE_ROWS * dim, np.float32)


def in_groups(directions: NDArray[np.float32]) -> NDArray[np.float32]:
    """Lay queries out for `filter_for_groups`: a row for each group, which has them by column."""
    padded = np.pad(directions, ((0, -len(directions) % GROUP_QUERIES), (0, 0)))
    groups = padded.reshape(-1, GROUP_QUERIES, directions.shape[1]).transpose(0, 2, 1)
    return np.ascontiguousarray(groups).reshape(len(groups), -1)


@inlined
def _find_tile(first: int, stop: int, matrix: Matrix, rows: Ints, addresses: IntsOut) -> None:
    """Note where the tile's weights are. A short tile repeats its last row."""
    row_bytes = matrix.strides[0]
    weights = address_of(matrix) + 4 * KEY_WORDS
    for number in range(TILE_ROWS):
        addresses[number] = weights + rows[np.uint64(min(first + number, stop - 1))] * row_bytes


@inlined
def _set_bounds(floats: VectorOut, dim: int, is_cosine: bool) -> None:
    """For each row, set what a threshold is multiplied by, and the bound on rounding errors."""
    for number in range(TILE_ROWS):
        length = np.sqrt(floats[_SQUARES + number])
        floats[_SCALES + number] = length if is_cosine else np.float32(1)
        floats[_MARGINS + number] = np.float32((dim + 8) * 2.0**-22) * length + _UNDERFLOW_MARGIN


@kernel
def filter_for_each(
    start: Int,
    stop: Int,
    matrix: Matrix,
    rows: Ints,
    dim: Int,
    is_int8: Flag,
    directions: Matrix,
    is_cosine: Flag,
    thresholds: Vector,
    candidates: IntRowsOut,
    addresses: IntsOut,
    scratch: VectorOut,
) -> tuple[int, int]:
    """Multiply the rows with one query after another, which is faster if there are only a few."""
    count = 0
    tile, floats = address_of(addresses), address_of(scratch)
    for first in range(start, stop, TILE_ROWS):
        if count + TILE_ROWS * thresholds.size > len(candidates):
            return first, count
        _find_tile(first, stop, matrix, rows, addresses)
        for query in range(thresholds.size):
            if is_int8:
                measure_codes(tile, row_address(directions, query), dim, floats)
            else:
                measure_floats(tile, row_address(directions, query), dim, floats)
            _set_bounds(scratch, dim, is_cosine)
            dropped = 0  # a bit for each row
            for number in range(TILE_ROWS):
                bound = thresholds[query] * scratch[_SCALES + number] - scratch[_MARGINS + number]
                dropped |= (scratch[_PRODUCTS + number] < bound) << number
            if dropped == _WHOLE_TILE:  # as nearly always
                continue
            for number in range(min(TILE_ROWS, stop - first)):
                if not dropped >> number & 1:
                    candidates[count, 0], candidates[count, 1] = rows[first + number], query
                    count += 1
    return stop, count


@kernel
def filter_for_groups(
    start: Int,
    stop: Int,
    matrix: Matrix,
    rows: Ints,
    dim: Int,
    is_int8: Flag,
    groups: Matrix,
    is_cosine: Flag,
    thresholds: Vector,
    candidates: IntRowsOut,
    addresses: IntsOut,
    scratch: VectorOut,
) -> tuple[int, int]:
    """Multiply the rows with groups of queries. Whole groups of `thresholds` must be readable."""
    count = 0
    tile, floats = address_of(addresses), address_of(scratch)
    for first in range(start, stop, TILE_ROWS):
        if count + TILE_ROWS * thresholds.size > len(candidates):
            return first, count
        _find_tile(first, stop, matrix, rows, addresses)
        for number in range(TILE_ROWS if is_int8 else 0):
            codes, addresses[number] = addresses[number], floats + 4 * (_DECODED + number * dim)
            weights = float32_at(addresses[number])
            for column in range(dim):
                weights[column] = decoded(codes, column)
        # Only the sums of squares are needed, so any row can stand in for the query.
        measure_floats(tile, addresses[0], dim, floats)
        _set_bounds(scratch, dim, is_cosine)
        for group in range(len(groups)):
            multiply_group(tile, row_address(groups, group), dim, floats + 4 * _GROUP_PRODUCTS)
            first_query = group * GROUP_QUERIES
            for number in range(min(TILE_ROWS, stop - first)):
                lanes = lanes_not_below(
                    floats + 4 * (_GROUP_PRODUCTS + number * GROUP_QUERIES),
                    address_of(thresholds) + 4 * first_query,
                    scratch[_SCALES + number],
                    -scratch[_MARGINS + number],
                )
                while lanes and first_query + lowest_bit(lanes) < thresholds.size:
                    candidates[count, 0] = rows[first + number]
                    candidates[count, 1] = first_query + lowest_bit(lanes)
                    count += 1
                    lanes &= lanes - np.uint64(1)
    return stop, count
