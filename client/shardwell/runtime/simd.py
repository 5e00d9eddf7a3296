"""LLVM intrinsics for what Numba cannot express: prefetches, raw pointers and short SIMD loops.

LLVM's auto-vectorized loops need at least 32 values, which is longer than most rows. The loops here
take 8 at a time, and their results are bit-identical whatever the processor's vector width.
Addresses are passed as plain integers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from shardwell.runtime.jit import Matrix, Vector, VectorOut, inlined, intrinsic, kernel

LANES = 8
_WORD, _FLOAT = ir.IntType(32), ir.FloatType()
_FLOATS = ir.VectorType(_FLOAT, LANES)


@intrinsic
def prefetch(_context: Any, address: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, arguments[0])

    return types.void(address), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _WORD, _WORD, _WORD])
    function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
    target = builder.inttoptr(address, cgutils.voidptr_t)
    builder.call(function, [target, _WORD(0), _WORD(3), _WORD(1)])  # read, locality, data


def _pointer_to(kind: Any) -> Any:
    def pointer(_context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(kind)(address), emit

    return intrinsic(pointer)


uint8_at, uint16_at = _pointer_to(types.uint8), _pointer_to(types.uint16)
uint32_at, uint64_at = _pointer_to(types.uint32), _pointer_to(types.uint64)
int64_at, float32_at = _pointer_to(types.int64), _pointer_to(types.float32)
float64_at = _pointer_to(types.float64)


@intrinsic
def lowest_bit(_context: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit, or 64 if there is none."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.uint64), emit


@intrinsic
def first_with_high_word(_context: Any, address: Any, word: Any) -> Any:
    """Return the index of the first of LANES uint64 whose upper 32 bits are `word`, else LANES."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        long, words = ir.IntType(64), ir.VectorType(_WORD, 2 * LANES)
        loaded = builder.load(builder.inttoptr(arguments[0], words.as_pointer()), align=8)
        wanted = broadcast(builder, builder.trunc(arguments[1], _WORD), words)
        equal = builder.bitcast(builder.icmp_unsigned("==", loaded, wanted), ir.IntType(2 * LANES))
        upper = builder.and_(builder.zext(equal, long), long(int("10" * LANES, 2)))
        first = builder.cttz(builder.or_(upper, long(1 << 2 * LANES)), ir.IntType(1)(1))
        return builder.lshr(first, long(1))

    return types.int64(types.int64, types.uint64), emit


@intrinsic
def copy_floats(_context: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` floats. All bits are preserved, so it works for any 32-bit values."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        def copy(kind: Any, target: Any, source: Any) -> None:
            builder.store(builder.load(source, align=4), target, align=4)

        _emit_loop(builder, arguments[:2], arguments[2], copy)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def add_floats(_context: Any, target: Any, first: Any, second: Any, count: Any, scale: Any) -> Any:
    """Set `target = first + scale * second`, and return whether the result is all finite.

    The compiler removes the check if the caller ignores the return value.
    """

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        # x - x is all zero bits unless x is NaN or infinite, so OR-ing those detects both.
        bits = {_FLOATS: ir.VectorType(_WORD, LANES), _FLOAT: _WORD}
        flags = {
            kind: cgutils.alloca_once_value(builder, ints(None)) for kind, ints in bits.items()
        }

        def add(kind: Any, target: Any, first: Any, second: Any) -> None:
            term = builder.fmul(
                broadcast(builder, arguments[4], kind), builder.load(second, align=4)
            )
            builder.store(
                total := builder.fadd(builder.load(first, align=4), term), target, align=4
            )
            rest = builder.bitcast(builder.fsub(total, total), bits[kind])
            builder.store(builder.or_(builder.load(flags[kind]), rest), flags[kind])

        _emit_loop(builder, arguments[:3], arguments[3], add)
        lanes = builder.bitcast(builder.load(flags[_FLOATS]), ir.IntType(32 * LANES))
        is_zero = (cgutils.is_null(builder, acc) for acc in (lanes, builder.load(flags[_FLOAT])))
        return builder.and_(*is_zero)

    return types.boolean(*[types.int64] * 4, types.float32), emit


@intrinsic
def _sum_of_squares(_context: Any, source: Any, count: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        sums = {kind: cgutils.alloca_once_value(builder, kind(None)) for kind in (_FLOATS, _FLOAT)}

        def add(kind: Any, source: Any) -> None:
            value = builder.load(source, align=4)
            total = builder.fadd(builder.load(sums[kind]), builder.fmul(value, value))
            builder.store(total, sums[kind])

        _emit_loop(builder, arguments[:1], arguments[1], add)
        lanes = builder.load(sums[_FLOATS])
        for distance in (4, 2, 1):
            order = ir.VectorType(_WORD, LANES)([lane ^ distance for lane in range(LANES)])
            lanes = builder.fadd(lanes, builder.shuffle_vector(lanes, lanes, order))
        return builder.fadd(builder.extract_element(lanes, _WORD(0)), builder.load(sums[_FLOAT]))

    return types.float32(types.int64, types.int64), emit


def _emit_loop(builder: Any, addresses: Any, count: Any, step: Callable[..., None]) -> None:
    """Emit a loop that runs `step` on vectors of LANES floats, and a scalar loop for the tail."""
    long = count.type
    starts = [builder.inttoptr(address, _FLOAT.as_pointer()) for address in addresses]
    tail = builder.and_(count, long(-LANES))
    for kind, start, stop, stride in ((_FLOATS, long(0), tail, LANES), (_FLOAT, tail, count, 1)):
        with cgutils.for_range_slice(builder, start, stop, long(stride)) as (at, _):
            cells = (builder.bitcast(builder.gep(base, [at]), kind.as_pointer()) for base in starts)
            step(kind, *cells)
            # Empty assembly stops LLVM from unrolling the loop, which only suits long rows.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


def broadcast(builder: Any, value: Any, kind: Any) -> Any:
    """Emit a vector of type `kind` with `value` in every lane. A scalar type leaves it as it is."""
    if not isinstance(kind, ir.VectorType):
        return value
    first = builder.insert_element(kind(None), value, _WORD(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_WORD, kind.count)(None))


@inlined
def address_of(array: NDArray[Any]) -> int:
    return int(np.int64(array.ctypes.data))


@kernel
def start_of(floats: Vector) -> int:
    """Return an array's address to Python code, several times faster than `array.ctypes` does."""
    return address_of(floats)


@intrinsic
def floats_at(_context: Any, address: Any, count: Any) -> Any:
    """Return a float32 array that is a view of `count` floats at `address`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, four = context.make_array(signature.return_type)(context, builder), ir.IntType(64)(4)
        data = builder.inttoptr(arguments[0], array.data.type)
        shape = [arguments[1]]
        context.populate_array(
            array, data=data, shape=shape, strides=[four], itemsize=four, meminfo=None
        )
        return builder.load(array._getpointer())

    return types.float32[::1](types.int64, types.int64), emit


@inlined
def zero_floats(address: int, count: int) -> None:
    floats = float32_at(address)
    for j in range(count):
        floats[j] = 0


@inlined
def row_address(matrix: Matrix, row: int) -> int:
    return address_of(matrix) + row * matrix.strides[0]


@inlined
def prefetch_row(matrix: Matrix, row: int) -> None:
    prefetch_bytes(row_address(matrix, row), matrix.strides[0])


@inlined
def prefetch_bytes(start: int, size: int) -> None:
    last = start + min(size, 512) - 1  # the hardware prefetcher handles the rest of a long row
    prefetch(start)
    prefetch(last)
    line = start + 64
    while line < last:
        prefetch(line)
        line += 64


@inlined
def rows_ahead(width: int) -> int:
    """Return how many rows of `width` floats a loop over random rows should prefetch ahead.

    A miss can take over 200 ns, in which a loop handles some 64 short rows.
    """
    return 64 if width <= 64 else 32 if width <= 128 else 16


@inlined
def add_scaled(target: VectorOut, source: Vector, scale: np.float32) -> None:
    add_floats(address_of(target), address_of(target), address_of(source), source.size, scale)


@inlined
def sum_of_squares(values: Vector) -> np.float32:
    total: np.float32 = _sum_of_squares(address_of(values), values.size)
    return total
