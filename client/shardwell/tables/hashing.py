"""Hashes feature ids to keys. Stored models depend on this function, so it must never change:

    key = mix(fnv1a_64(utf8(slot) + b"\\xff" + utf8(value)))

`mix` is SplitMix64's finalizer. The byte 0xff never occurs in UTF-8, so it is a safe separator.
"""

import sys
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import from_tensor
from shardwell.protocol.errors import InvalidInputError
from shardwell.runtime.jit import Bytes, Flag, Ints, Keys, KeysOut, inlined, kernel, mix

if TYPE_CHECKING:
    import pyarrow as pa


def hash_ids(slot: str | int, values: Any) -> NDArray[np.uint64]:
    """Hash one feature's strings or numbers to keys, in the shape of `values`.

    Values are hashed as text, so 7, 7.0 and "7" give one key. A null or NaN counts as "".
    """
    try:
        pandas = sys.modules.get("pandas")
        if pandas is not None and isinstance(values, pandas.DataFrame):  # dtypes vary by column
            columns = [hash_ids(slot, column) for _, column in values.items()]
            return np.stack(columns, 1) if columns else np.empty(values.shape, np.uint64)
        if (
            pandas is not None
            and hasattr(values, "isna")
            and not isinstance(values.dtype, np.dtype)
        ):
            return _hash_nullable(str(slot), values)
        is_arrow = hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__")
        if is_arrow and not hasattr(values, "isna"):
            import pyarrow as pa  # slow to import, and most trainers have keys already

            return hash_column(str(slot), pa.chunked_array(values))
        # As objects, a list's large integers stay exact and its strings are not padded.
        array = np.asarray(
            from_tensor(values), object if isinstance(values, list | tuple) else None
        )
        keys = _hash_array(str(slot), array.reshape(-1)).reshape(array.shape)
        if isinstance(values, np.ma.MaskedArray):
            keys[np.ma.getmaskarray(values)] = _hash_texts(str(slot), [""])[0]
        return keys
    except UnicodeError as error:
        raise InvalidInputError(f"ids must be valid UTF-8 text: {error}") from None


def hash_column(slot: str, column: "pa.Array | pa.ChunkedArray") -> NDArray[np.uint64]:
    """Like `hash_ids`, for an Arrow column. A struct column gives a column of keys per field."""
    import pyarrow as pa

    types, kind = pa.types, column.type
    if types.is_struct(kind):
        return np.stack([hash_column(slot, field) for field in column.flatten()], 1)
    if types.is_dictionary(kind):
        plain = pa.large_string() if types.is_string_view(kind.value_type) else kind.value_type
        return hash_column(slot, column.cast(pa.dictionary(pa.int64(), plain)).cast(plain))
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return hash_spans(slot, *text_spans(column))
    if types.is_integer(kind) or types.is_floating(kind):
        keys = _hash_array(
            slot, np.asarray(column.fill_null(0) if types.is_integer(kind) else column)
        )
        keys[np.asarray(column.is_null())] = _hash_texts(slot, [""])[0]
        return keys
    return hash_ids(slot, column.to_pylist())


def text_spans(
    column: "pa.Array | pa.ChunkedArray",
) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.int64]]:
    """Return a column's UTF-8 buffer, and each value's start and stop in it. A null is empty."""
    import pyarrow as pa

    strings = column.cast(pa.large_string())
    strings = strings.fill_null("") if strings.null_count else strings
    strings = strings.combine_chunks() if isinstance(strings, pa.ChunkedArray) else strings
    _, ends, joined = strings.buffers()
    edges = np.frombuffer(ends or bytes(8), np.int64)[strings.offset :][: len(strings) + 1]
    return np.frombuffer(joined or b"", np.uint8), edges[:-1], edges[1:]


def hash_spans(
    slot: str, text: NDArray[np.uint8], starts: NDArray[np.int64], stops: NDArray[np.int64]
) -> NDArray[np.uint64]:
    """Like `hash_ids`, for the UTF-8 strings `text[starts[i]:stops[i]]`."""
    keys = np.empty(stops.size, np.uint64)
    _hash(_prefix(slot), text, starts, stops, keys)
    return keys


def hash_bytes(texts: NDArray[np.bytes_]) -> NDArray[np.uint64]:
    """Like `hash_ids` with the slot "", for an array of UTF-8 byte strings."""
    lengths = np.strings.str_len(texts).astype(np.int64)
    cells = np.ascontiguousarray(texts).view(np.uint8).reshape(texts.size, texts.itemsize)
    return _hash_joined("", cells[np.arange(texts.itemsize) < lengths[:, None]], np.cumsum(lengths))


def _hash_nullable(slot: str, column: Any) -> NDArray[np.uint64]:
    """Hash a pandas extension array. Nulls are split off first, or integers would become floats."""
    is_null, keys = np.asarray(column.isna()), np.full(len(column), _hash_texts(slot, [""])[0])
    keys[~is_null] = _hash_array(slot, np.asarray(column[~is_null]))
    return keys


def _hash_array(slot: str, flat: NDArray[Any]) -> NDArray[np.uint64]:
    if flat.dtype.kind in "iub":
        is_signed, keys = flat.dtype.kind == "i", np.empty(flat.size, np.uint64)
        bits = np.ascontiguousarray(flat, np.int64 if is_signed else np.uint64).view(np.uint64)
        _hash_integers(_prefix(slot), bits, is_signed, keys)
        return keys
    if flat.dtype.kind == "f":
        distinct, inverse = np.unique(flat, return_inverse=True)
        return _hash_texts(slot, list(map(_as_text, distinct)))[inverse]
    items = flat.tolist()
    kinds = set(map(type, items))
    if kinds <= {str, int}:
        return _hash_texts(slot, list(map(str, items)) if int in kinds else items)
    return _hash_texts(slot, list(map(_as_text, items)))


def _hash_texts(slot: str, texts: list[str]) -> NDArray[np.uint64]:
    joined = "".join(texts)
    lengths = map(len, texts if joined.isascii() else map(str.encode, texts))
    ends = np.fromiter(lengths, np.int64, len(texts)).cumsum()
    return _hash_joined(slot, np.frombuffer(joined.encode(), np.uint8), ends)


def _hash_joined(
    slot: str, joined: NDArray[np.uint8], ends: NDArray[np.int64]
) -> NDArray[np.uint64]:
    return hash_spans(slot, joined, np.append(0, ends)[:-1], ends)


def _prefix(slot: str) -> NDArray[np.uint8]:
    return np.frombuffer(slot.encode() + b"\xff", np.uint8)


def _as_text(value: object) -> str:
    """Return the canonical text of an id, which is what gets hashed."""
    if isinstance(value, float | np.floating):
        if value.is_integer():
            return str(int(value))
        return "" if np.isnan(value) else np.format_float_positional(value)
    if isinstance(value, int | np.integer | np.bool_):
        return str(int(value))
    if isinstance(value, Decimal) and not value.is_infinite():
        return (
            ""
            if value.is_nan()
            else str(int(value))
            if value == int(value)
            else f"{value:f}".rstrip("0")
        )
    if hasattr(value, "as_py"):  # an Arrow scalar
        return _as_text(value.as_py())
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str):
        return value
    if value is None or value is np.ma.masked or type(value).__name__ == "NAType":  # pandas.NA
        return ""
    raise InvalidInputError(f"ids must be strings or numbers, not {type(value).__name__}")


@inlined
def _fnv1a_step(state: np.uint64, byte: np.uint64) -> np.uint64:
    return (state ^ byte) * np.uint64(0x100000001B3)


@inlined
def _fnv1a(state: np.uint64, text: Bytes) -> np.uint64:
    for i in range(text.size):
        state = _fnv1a_step(state, np.uint64(text[i]))
    return state


@kernel
def _hash(prefix: Bytes, text: Bytes, starts: Ints, stops: Ints, keys: KeysOut) -> None:
    state = _fnv1a(np.uint64(0xCBF29CE484222325), prefix)
    for i in range(stops.size):
        keys[i] = mix(_fnv1a(state, text[starts[i] : stops[i]]))


@kernel
def _hash_integers(prefix: Bytes, values: Keys, is_signed: Flag, keys: KeysOut) -> None:
    """Hash the decimal text of integers, without building strings."""
    first, ten = _fnv1a(np.uint64(0xCBF29CE484222325), prefix), np.uint64(10)
    for i in range(values.size):
        state, rest, digits, high, low = first, values[i], 0, np.uint64(0), np.uint64(0)
        if is_signed and np.int64(rest) < 0:
            state, rest = _fnv1a_step(state, np.uint64(45)), np.uint64(0) - rest  # a minus sign
        # Division yields the last digit first, so the digits are reversed through a stack: four
        # bits each, in the 128 bits of `high` and `low`.
        while rest or not digits:
            high, low = (
                high << np.uint64(4) | low >> np.uint64(60),
                low << np.uint64(4) | rest % ten,
            )
            rest, digits = rest // ten, digits + 1
        for _ in range(digits):
            state = _fnv1a_step(state, np.uint64(48) + (low & np.uint64(15)))
            high, low = high >> np.uint64(4), low >> np.uint64(4) | high << np.uint64(60)
        keys[i] = mix(state)
