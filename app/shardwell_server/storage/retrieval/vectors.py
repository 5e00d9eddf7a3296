"""LLVM intrinsics for a search's approximate pass. Their rounding depends on the processor.

Each takes a tile of rows: `addresses` is the address of an int64 array with each row's address.
Results are written as float32 to the address `out`. A matrix product from a BLAS library is about
half as fast on rows this short, and cannot read 8-bit codes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from shardwell.runtime.jit import intrinsic
from shardwell.runtime.simd import broadcast, emit_prefetch
from shardwell_server.storage.rows.int8_codes import CODES_OFFSET

TILE_ROWS = 8
LANES = 16
GROUP_QUERIES = 32  # the queries that `multiply_group` takes

_BYTE, _WORD, _LONG, _FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS = ir.VectorType(_FLOAT, LANES)
_PREFETCH_ROWS = 4 * TILE_ROWS
_FUSED = ("contract",)  # lets the compiler use fused multiply-add

LoadWeights = Callable[[Any, Any, Any], Any]  # emits a load, given its type, a row and a column


@intrinsic
def measure_floats(_context: Any, addresses: Any, query: Any, dim: Any, out: Any) -> Any:
    """Write each row's dot product with the query, and then each row's sum of squares."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        def load(kind: Any, row: Any, column: Any) -> Any:
            return _load(builder, kind, row, column)

        _emit_measures(builder, load, *arguments, prefetches=True)

    return types.void(*[types.int64] * 4), emit


@intrinsic
def measure_codes(_context: Any, addresses: Any, query: Any, dim: Any, out: Any) -> Any:
    """Do what `measure_floats` does, for quantized rows."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        def load(kind: Any, row: Any, column: Any) -> Any:
            stored = _BYTE if kind is _FLOAT else ir.VectorType(_BYTE, LANES)
            codes = _load(builder, stored, row, builder.add(column, _LONG(CODES_OFFSET)))
            scale, bias = (
                broadcast(builder, _load(builder, _FLOAT, row, _LONG(word)), kind)
                for word in (0, 1)
            )
            return _multiply_add(builder, builder.uitofp(codes, kind), scale, bias)

        _emit_measures(builder, load, *arguments, prefetches=False)  # the processor keeps up

    return types.void(*[types.int64] * 4), emit


@intrinsic
def multiply_group(_context: Any, addresses: Any, queries: Any, dim: Any, out: Any) -> Any:
    """Write each float32 row's products with a group of queries, which are given by column."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        addresses, queries, dim, out = arguments
        rows = _row_addresses(builder, addresses)
        # The sums must fit the vector registers, of which AVX-512 has four times the bytes.
        is_wide = "+avx512f" in context.codegen().magic_tuple()[2]
        lanes, vectors = (LANES, 2) if is_wide else (LANES // 2, 1)
        kind = ir.VectorType(_FLOAT, lanes)
        for first in range(0, GROUP_QUERIES, lanes * vectors):
            offsets = range(first, first + lanes * vectors, lanes)
            totals = [
                [cgutils.alloca_once_value(builder, kind(None)) for _ in offsets] for _ in rows
            ]
            with cgutils.for_range(builder, dim) as loop:
                column = builder.mul(loop.index, _LONG(GROUP_QUERIES))
                factors = [
                    _load(builder, kind, queries, builder.add(column, _LONG(offset)))
                    for offset in offsets
                ]
                for row, row_totals in zip(rows, totals, strict=True):
                    weight = broadcast(builder, _load(builder, _FLOAT, row, loop.index), kind)
                    for total, factor in zip(row_totals, factors, strict=True):
                        _accumulate(builder, total, weight, factor)
            for number, row_totals in enumerate(totals):
                for offset, total in zip(offsets, row_totals, strict=True):
                    cell = _cell(builder, kind, out, _LONG(number * GROUP_QUERIES + offset))
                    builder.store(builder.load(total), cell, align=4)

    return types.void(*[types.int64] * 4), emit


@intrinsic
def lanes_not_below(_context: Any, values: Any, bounds: Any, scale: Any, offset: Any) -> Any:
    """Return a bit for each query of a group, set unless `value < bound * scale + offset`."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        kind = ir.VectorType(_FLOAT, GROUP_QUERIES)
        values, bounds = (_load(builder, kind, address, _LONG(0)) for address in arguments[:2])
        scale, offset = (broadcast(builder, value, kind) for value in arguments[2:])
        lanes = builder.fcmp_unordered(">=", values, _multiply_add(builder, bounds, scale, offset))
        return builder.zext(builder.bitcast(lanes, ir.IntType(GROUP_QUERIES)), _LONG)

    return types.uint64(types.int64, types.int64, types.float32, types.float32), emit


def _emit_measures(builder: Any, load: LoadWeights, *arguments: Any, prefetches: bool) -> None:
    """Emit a loop over whole vectors of columns, and a scalar loop for the others."""
    addresses, query, dim, out = arguments
    rows, tail = _row_addresses(builder, addresses), builder.and_(dim, _LONG(-LANES))

    ahead = builder.mul(builder.sub(rows[1], rows[0]), _LONG(_PREFETCH_ROWS))

    def emit_loop(kind: Any, start: Any, stop: Any, totals: Sequence[Any]) -> None:
        stride = _LONG(1 if kind is _FLOAT else LANES)
        with cgutils.for_range_slice(builder, start, stop, stride) as (column, _):
            factor = _load(builder, kind, query, column)
            for number, row in enumerate(rows):
                weights = load(kind, row, column)
                if prefetches and kind is _FLOATS:
                    later = _cell(builder, _FLOAT, builder.add(row, ahead), column)
                    emit_prefetch(builder, builder.ptrtoint(later, _LONG))
                _accumulate(builder, totals[number], weights, factor)
                _accumulate(builder, totals[TILE_ROWS + number], weights, weights)

    vectors = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(2 * TILE_ROWS)]
    emit_loop(_FLOATS, _LONG(0), tail, vectors)
    sums = _sum_each(builder, [builder.load(vector) for vector in vectors])
    builder.store(sums, _cell(builder, _FLOATS, out, _LONG(0)), align=4)
    emit_loop(_FLOAT, tail, dim, [_cell(builder, _FLOAT, out, _LONG(n)) for n in range(LANES)])


def _sum_each(builder: Any, vectors: list[Any]) -> Any:
    """Return a vector whose lane `n` is the sum of `vectors[n]`, of which there are LANES."""
    even, odd = (ir.VectorType(_WORD, LANES)(list(range(first, 2 * LANES, 2))) for first in (0, 1))
    while len(vectors) > 1:
        vectors = [
            builder.fadd(builder.shuffle_vector(*pair, even), builder.shuffle_vector(*pair, odd))
            for pair in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def _row_addresses(builder: Any, addresses: Any) -> list[Any]:
    return [_load(builder, _LONG, addresses, _LONG(number)) for number in range(TILE_ROWS)]


def _cell(builder: Any, kind: Any, address: Any, index: Any) -> Any:
    """Return a pointer to a scalar or a vector that starts at element `index` of an array."""
    element = kind.element if isinstance(kind, ir.VectorType) else kind
    cell = builder.gep(builder.inttoptr(address, element.as_pointer()), [index])
    return builder.bitcast(cell, kind.as_pointer())


def _load(builder: Any, kind: Any, address: Any, index: Any) -> Any:
    return builder.load(_cell(builder, kind, address, index), align=1)


def _accumulate(builder: Any, total: Any, first: Any, second: Any) -> None:
    builder.store(_multiply_add(builder, first, second, builder.load(total)), total)


def _multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    return builder.fadd(builder.fmul(first, second, flags=_FUSED), addend, flags=_FUSED)
