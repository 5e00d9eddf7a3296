"""Turns ids into keys. Stored models depend on this function, so it never changes:

    key = mix(fnv1a_64(utf8(slot) + b"\\xff" + utf8(value)))

`mix` is SplitMix64's finalizer. No UTF-8 text holds the byte 0xff, so slot and value cannot blur.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.protocol.errors import InvalidInputError
from shardwell.runtime.jit import Bytes, Ints, KeysOut, inlined, kernel, mix

if TYPE_CHECKING:
    import polars as pl


def hash_ids(slot: str | int, values: ArrayLike) -> NDArray[np.uint64]:
    """Keys for the strings or numbers of one feature, in the shape of `values`.

    A value counts as its text: 7, 7.0 and "7" give one key, and None and NaN that of "".
    """
    import polars as pl  # slow to import, and most trainers have keys already

    # As objects, a list's large integers stay exact and its strings are not padded.
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    flat = array.reshape(-1)
    try:
        if flat.dtype.kind == "f":
            distinct, inverse = np.unique(flat, return_inverse=True)
            text = pl.Series(list(map(_as_text, distinct)), dtype=pl.String).gather(inverse)
        elif flat.dtype.kind in "iuU":
            text = pl.Series(flat).cast(pl.String)
        else:
            items = flat.tolist()
            only_text = set(map(type, items)) <= {str}
            text = pl.Series(items if only_text else list(map(_as_text, items)), dtype=pl.String)
        return hash_text(str(slot), text).reshape(array.shape)
    except UnicodeError as error:
        raise InvalidInputError(f"ids must be valid UTF-8 text: {error}") from None


def hash_text(slot: str, text: "pl.Series") -> NDArray[np.uint64]:
    text = text.fill_null("")
    ends = np.cumsum(text.str.len_bytes().to_numpy(), dtype=np.int64)
    joined = np.frombuffer(text.str.join("").item().encode(), np.uint8)
    keys = np.empty(len(text), np.uint64)
    _hash(np.frombuffer(slot.encode() + b"\xff", np.uint8), joined, ends, keys)
    return keys


def hash_bytes(texts: NDArray[np.bytes_]) -> NDArray[np.uint64]:
    """As `hash_ids` with the slot "", for an array of UTF-8."""
    lengths = np.strings.str_len(texts).astype(np.int64)
    cells = np.ascontiguousarray(texts).view(np.uint8).reshape(texts.size, texts.itemsize)
    joined, keys = (
        cells[np.arange(texts.itemsize) < lengths[:, None]],
        np.empty(texts.size, np.uint64),
    )
    _hash(np.frombuffer(b"\xff", np.uint8), joined, np.cumsum(lengths), keys)
    return keys


def _as_text(value: object) -> str:
    if isinstance(value, float | np.floating):
        if value.is_integer():
            return str(int(value))
        return "" if np.isnan(value) else np.format_float_positional(value)
    if isinstance(value, int | np.integer | np.bool_):
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode()
    if value is None or isinstance(value, str):
        return value or ""
    raise InvalidInputError(f"ids must be strings or numbers, not {type(value).__name__}")


@inlined
def _fnv1a(state: np.uint64, text: Bytes) -> np.uint64:
    for i in range(text.size):
        state = (state ^ np.uint64(text[i])) * np.uint64(0x100000001B3)
    return state


@kernel
def _hash(prefix: Bytes, joined: Bytes, ends: Ints, keys: KeysOut) -> None:
    state = _fnv1a(np.uint64(0xCBF29CE484222325), prefix)
    start = 0
    for i in range(ends.size):
        keys[i] = mix(_fnv1a(state, joined[start : ends[i]]))
        start = ends[i]
