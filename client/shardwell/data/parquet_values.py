"""Converts a Parquet column to a slot's values."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from shardwell.data.batch import Ragged, offsets_of, without_missing
from shardwell.data.cells import BOOLEANS, NUMBER_MAX, Cells, trimmed
from shardwell.data.parquet_files import is_list, is_text, plain
from shardwell.data.schema import Column
from shardwell.tables.hashing import hash_column, hash_ids


def flattened(array: pa.Array, *, keeps_nulls: bool = False) -> tuple[pa.Array, NDArray[np.int64]]:
    """Return the values and each row's offset. By default, nulls and NaN are left out."""
    offsets = np.arange(len(array) + 1)
    if is_list(array.type):
        lengths = np.asarray(pc.list_value_length(array).fill_null(0), np.int64)
        array, offsets = array.flatten(), offsets_of(lengths)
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
    path: Path, rows: NDArray[Any], column: Column, given: pa.Array, as_table: bool
) -> Ragged:
    """Return the slot's values. `as_table` gives what the same column of a CSV file would."""
    name, reading, is_single = column.slot.name, column.reading, not is_list(given.type)
    is_null_an_id = as_table and reading == "text" and column.separator is None and is_single
    array, offsets = flattened(given, keeps_nulls=is_null_an_id or reading == "amounts")
    lines = rows if is_single and len(array) == rows.size else np.repeat(rows, np.diff(offsets))
    if types.is_temporal(kind := array.type) and reading == "amounts":
        array = array.view(pa.int64() if kind.bit_width == 64 else pa.int32())
    elif types.is_timestamp(kind) and reading == "text" and as_table:
        array = _times_like(column.example, array)
    elif types.is_boolean(kind):
        is_word = as_table and reading == "text" and column.example.lower() in BOOLEANS
        array = array.cast(pa.string() if is_word else pa.int8())
    is_number = types.is_integer(array.type) or types.is_floating(array.type)
    if reading == "text" and (is_number or (column.separator is None and not as_table)):
        return Ragged(hash_column(name.lower(), array if is_number else as_text(array)), offsets)
    cells = Cells(path, name, lines, array if is_number else trimmed(as_text(array)))
    if not is_number:
        return cells.values(column, as_table, needs_label=False, lists=offsets)
    if reading == "ids":
        return Ragged(_as_ids(name, np.asarray(array)), offsets)
    if reading != "amounts":
        return Ragged(cells.as_labels(as_doubles(array), are_ratings=reading == "rating"), offsets)
    cells.require(~(np.abs(amounts := as_doubles(array)) >= NUMBER_MAX), "a finite number")
    return without_missing(amounts, offsets)


def as_doubles(array: pa.Array) -> NDArray[np.float64]:
    if is_text(array.type):
        return Cells(Path(), "", np.arange(len(array)), trimmed(as_text(array))).numbers
    return np.asarray(array.cast(pa.float64(), safe=False))


def as_text(array: pa.Array) -> pa.Array:
    """Return strings with no nulls, as a table would have the values."""
    kind = (array := plain(array)).type
    if types.is_timestamp(kind) and kind.tz:
        array = pc.strftime(array, "%Y-%m-%d %H:%M:%S%Ez")
    elif types.is_time(kind):
        array = pc.utf8_slice_codeunits(array.cast(pa.string()), 0, len("00:00:00"))
    elif types.is_floating(kind):  # pandas makes doubles of integers once one is missing
        is_whole = pc.and_(pc.equal(array, pc.floor(array)), pc.less(pc.abs(array), 2.0**53))
        whole = pc.if_else(is_whole, array, 0).cast(pa.int64()).cast(pa.string())
        array = pc.if_else(is_whole, whole, array.cast(pa.string()))
    return array.cast(pa.large_string()).fill_null("")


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
