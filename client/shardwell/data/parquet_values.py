"""Converts a Parquet column to a slot's values."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwell.data.batch import Ragged, offsets_of, with_gaps
from shardwell.data.cells import BOOLEANS, NUMBER_MAX, Cells, trimmed
from shardwell.data.files import bad_data
from shardwell.data.parquet_files import is_list, is_text, plain
from shardwell.data.schema import Column
from shardwell.tables.hashing import hash_column, hash_ids

types = pa.types


def flattened(array: pa.Array, *, keeps_nulls: bool = False) -> tuple[pa.Array, NDArray[np.int64]]:
    """Return the values and each row's offset. Nulls and NaN are left out."""
    offsets = np.arange(len(array) + 1)
    if is_list(array.type):
        array, offsets, keeps_nulls = array.flatten(), offsets_of(_lengths(array)), False
    array = plain(array)
    if array.type == pa.string_view():
        array = array.cast(pa.large_string())
    elif array.type == pa.float16():
        array = array.cast(pa.float32())
    if keeps_nulls or not (array.null_count or types.is_floating(array.type)):
        return array, offsets
    is_present = pc.invert(array.is_null(nan_is_null=True))
    return array.filter(is_present), offsets_of(np.asarray(is_present))[offsets]


def values_of(
    path: Path, rows: NDArray[Any], column: Column, given: pa.Array, *, as_table: bool
) -> Ragged:
    """Return the slot's values. `as_table` gives what the same column of a CSV file would."""
    found = _present(path, rows, column, given, as_table)
    is_vector = column.reading == "amounts" and is_list(given.type)
    if not is_vector or found.values.size == (lengths := _lengths(given)).sum():
        return found
    singly = _present(path, np.repeat(rows, lengths), column, given.flatten(), as_table)
    if (counts := np.diff(singly.offsets)).max(initial=0) > 1:  # each value is a list itself
        return found
    return with_gaps(singly.values, counts > 0, offsets_of(lengths))


def _lengths(lists: pa.Array) -> NDArray[np.int64]:
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def _present(
    path: Path, rows: NDArray[Any], column: Column, given: pa.Array, as_table: bool
) -> Ragged:
    name, reading = column.slot.name, column.reading
    keeps_nulls = as_table and reading == "text" and column.separator is None
    array, offsets = flattened(given, keeps_nulls=keeps_nulls)
    is_plain = len(array) == rows.size and not is_list(given.type)
    kind, lines = array.type, rows if is_plain else np.repeat(rows, np.diff(offsets))
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    if types.is_boolean(kind) and as_table and column.example.lower() in BOOLEANS:
        is_number = reading != "text"
    if types.is_timestamp(kind) and reading == "text" and as_table:
        array = _times_like(column.example, array)
    if types.is_temporal(kind) and reading == "amounts":
        array, is_number = array.view(pa.int64() if kind.bit_width == 64 else pa.int32()), True
    if not is_number:
        if reading == "text" and column.separator is None and not as_table:
            return Ragged(hash_column(name.lower(), as_text(array)), offsets)
        own = Cells(path, name, lines, trimmed(as_text(array))).values(
            column, as_table=as_table, needs_label=False
        )
        return Ragged(own.values, own.offsets[offsets])
    array = array.cast(pa.int8()) if types.is_boolean(array.type) else array
    if reading == "text":
        return Ragged(hash_column(name.lower(), array), offsets)
    numbers = np.asarray(array)
    if reading == "ids":
        return Ragged(_as_ids(name, numbers), offsets)
    numbers, wanted = numbers.astype(np.float64), "a finite number"
    is_good = np.abs(numbers) < NUMBER_MAX
    if reading == "rating":
        is_good, wanted = (numbers >= 0) & (numbers <= 5), "a rating from 0 to 5"
    elif reading == "label":
        is_good, wanted = np.isin(numbers, (-1, 0, 1)), "0 or 1"
    if not is_good.all():
        bad = is_good.argmin()
        raise bad_data(path, lines[bad], f"{name} is '{numbers[bad]:g}', not {wanted}")
    if reading != "amounts":
        numbers = (numbers >= (4 if reading == "rating" else 1)).astype(np.uint64)
    return Ragged(numbers, offsets)


def as_doubles(array: pa.Array) -> NDArray[np.float64]:
    if is_text(array.type):
        return Cells(Path(), "", np.arange(len(array)), trimmed(as_text(array))).numbers
    return np.asarray(array.cast(pa.float64(), safe=False))


def as_text(array: pa.Array) -> pa.Array:
    """Return strings with no nulls, as a table would have the values."""
    return _strings_of(plain(array)).cast(pa.large_string()).fill_null("")


def _strings_of(array: pa.Array) -> pa.Array:
    kind = array.type
    if types.is_timestamp(kind) and kind.tz:
        return pc.strftime(array, "%Y-%m-%d %H:%M:%S%Ez")
    if types.is_time(kind):
        return pc.utf8_slice_codeunits(array.cast(pa.string()), 0, len("00:00:00"))
    if types.is_floating(kind):  # pandas makes doubles of integers once one is missing
        is_whole = pc.and_(pc.equal(array, pc.floor(array)), pc.less(pc.abs(array), 2.0**53))
        whole = pc.if_else(is_whole, array, 0).cast(pa.int64()).cast(pa.string())
        return pc.if_else(is_whole, whole, array.cast(pa.string()))
    return array


def _times_like(example: str, times: pa.Array) -> pa.Array:
    """pandas writes a column of times only as precisely as it needs, down to the bare date."""
    texts = as_text(times)
    if not re.fullmatch(r"\d{4}-\d\d-\d\d([ T][\d:.]+)?", example):
        return texts
    texts = pc.replace_substring_regex(texts, rf"^(.{{{len(example)}}})[ 0:.]*$", r"\1")
    return pc.replace_substring(texts, " ", "T") if "T" in example else texts


def _as_ids(name: str, numbers: NDArray[Any]) -> NDArray[np.uint64]:
    if numbers.dtype.kind != "f":
        return numbers.astype(np.uint64)
    is_whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2**53)
    ids = np.where(is_whole, numbers, 0).astype(np.int64).view(np.uint64)
    ids[~is_whole] = hash_ids(name.lower(), numbers[~is_whole])
    return ids
