"""What kernels need of the processor and Numba has no words for: prefetches and vectors.

The compiler's own vector loops start at 32 values, which is longer than most rows. These take 8
at a time, and give the same bits whatever the processor's vector width.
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
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _WORD, _WORD, _WORD])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        target = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        builder.call(function, [target, _WORD(0), _WORD(3), _WORD(1)])  # read, keep close, data

    return types.void(address), emit


def _pointer_to(kind: Any) -> Any:
    def pointer(_context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(kind)(address), emit

    return intrinsic(pointer)


uint8_at, uint16_at = _pointer_to(types.uint8), _pointer_to(types.uint16)
uint32_at, uint64_at = _pointer_to(types.uint32), _pointer_to(types.uint64)
int64_at, float32_at = _pointer_to(types.int64), _pointer_to(types.float32)


@intrinsic
def lowest_bit(_context: Any, bits: Any) -> Any:
    """The place of the lowest one that is set; 64 if none is."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.uint64), emit


@intrinsic
def first_with_high_word(_context: Any, address: Any, word: Any) -> Any:
    """Which of the LANES uint64 here is the first with this upper half; LANES if none is."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        long, words = ir.IntType(64), ir.VectorType(_WORD, 2 * LANES)
        loaded = builder.load(builder.inttoptr(arguments[0], words.as_pointer()), align=8)
        wanted = _spread(builder, builder.trunc(arguments[1], _WORD), words)
        equal = builder.bitcast(builder.icmp_unsigned("==", loaded, wanted), ir.IntType(2 * LANES))
        upper = builder.and_(builder.zext(equal, long), long(int("10" * LANES, 2)))
        first = builder.cttz(builder.or_(upper, long(1 << 2 * LANES)), ir.IntType(1)(1))
        return builder.lshr(first, long(1))

    return types.int64(types.int64, types.uint64), emit


@intrinsic
def copy_floats(_context: Any, target: Any, source: Any, count: Any) -> Any:
    """It keeps every bit, so it serves for any 32-bit words."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        def copy(kind: Any, target: Any, source: Any) -> None:
            builder.store(builder.load(source, align=4), target, align=4)

        _along(builder, arguments[:2], arguments[2], copy)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def add_floats(_context: Any, target: Any, first: Any, second: Any, count: Any, scale: Any) -> Any:
    """target = first + scale * second. It says if that is finite, at no cost unless it is asked."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        # A value less itself has no bit set, unless it is NaN or infinite.
        bits = {_FLOATS: ir.VectorType(_WORD, LANES), _FLOAT: _WORD}
        seen = {kind: cgutils.alloca_once_value(builder, own(None)) for kind, own in bits.items()}

        def add(kind: Any, target: Any, first: Any, second: Any) -> None:
            term = builder.fmul(_spread(builder, arguments[4], kind), builder.load(second, align=4))
            builder.store(
                total := builder.fadd(builder.load(first, align=4), term), target, align=4
            )
            rest = builder.bitcast(builder.fsub(total, total), bits[kind])
            builder.store(builder.or_(builder.load(seen[kind]), rest), seen[kind])

        _along(builder, arguments[:3], arguments[3], add)
        lanes = builder.bitcast(builder.load(seen[_FLOATS]), ir.IntType(32 * LANES))
        found = (cgutils.is_null(builder, each) for each in (lanes, builder.load(seen[_FLOAT])))
        return builder.and_(*found)

    return types.boolean(*[types.int64] * 4, types.float32), emit


@intrinsic
def _sum_of_squares(_context: Any, source: Any, count: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        sums = {kind: cgutils.alloca_once_value(builder, kind(None)) for kind in (_FLOATS, _FLOAT)}

        def add(kind: Any, source: Any) -> None:
            value = builder.load(source, align=4)
            total = builder.fadd(builder.load(sums[kind]), builder.fmul(value, value))
            builder.store(total, sums[kind])

        _along(builder, arguments[:1], arguments[1], add)
        lanes = builder.load(sums[_FLOATS])
        for distance in (4, 2, 1):
            order = ir.VectorType(_WORD, LANES)([lane ^ distance for lane in range(LANES)])
            lanes = builder.fadd(lanes, builder.shuffle_vector(lanes, lanes, order))
        return builder.fadd(builder.extract_element(lanes, _WORD(0)), builder.load(sums[_FLOAT]))

    return types.float32(types.int64, types.int64), emit


def _along(builder: Any, addresses: Any, count: Any, step: Callable[..., None]) -> None:
    """Emit `step` for each LANES floats from the addresses on, then for each that is left."""
    long = count.type
    starts = [builder.inttoptr(each, _FLOAT.as_pointer()) for each in addresses]
    whole = builder.and_(count, long(-LANES))
    for kind, start, stop, stride in ((_FLOATS, long(0), whole, LANES), (_FLOAT, whole, count, 1)):
        with cgutils.for_range_slice(builder, start, stop, long(stride)) as (at, _):
            cells = (builder.bitcast(builder.gep(each, [at]), kind.as_pointer()) for each in starts)
            step(kind, *cells)
            # Or the compiler would unroll it, for rows far longer than most.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


def _spread(builder: Any, value: Any, kind: Any) -> Any:
    if not isinstance(kind, ir.VectorType):
        return value
    first = builder.insert_element(kind(None), value, _WORD(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_WORD, kind.count)(None))


@inlined
def address_of(array: NDArray[Any]) -> int:
    return int(np.int64(array.ctypes.data))


@kernel
def start_of(floats: Vector) -> int:
    """`address_of` for Python, where NumPy's own ways take several times as long."""
    return address_of(floats)


@intrinsic
def floats_at(_context: Any, address: Any, count: Any) -> Any:
    """A vector that owns no memory."""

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
    last = start + min(size, 512) - 1  # the hardware follows a longer run by itself
    prefetch(start)
    prefetch(last)
    line = start + 64
    while line < last:
        prefetch(line)
        line += 64


@inlined
def add_scaled(target: VectorOut, source: Vector, scale: np.float32) -> None:
    add_floats(address_of(target), address_of(target), address_of(source), source.size, scale)


@inlined
def sum_of_squares(values: Vector) -> np.float32:
    total: np.float32 = _sum_of_squares(address_of(values), values.size)
    return total
