"""Parquet files a few rows at a time, and their columns as slots."""

import gzip
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import polars as pl
import pyarrow
import pyarrow.parquet

from shardwell.data.batch import Batch, Ragged, Slot, offsets_of
from shardwell.data.files import bad_data, reading
from shardwell.data.formats import ID_BYTES_MAX, Format, Given, as_given
from shardwell.data.layout import Roles
from shardwell.protocol.errors import InvalidInputError
from shardwell.tables.hashing import hash_ids

FAULTS = (
    pyarrow.ArrowException,
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
    ValueError,
)
_BLOCK_VALUES = 1 << 20


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    with reading(path, *FAULTS), ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        if path.suffix.lower() == ".gz" and file.peek(4)[:4] != b"PAR1":  # it is read out of order
            packed = stack.enter_context(gzip.open(file))
            shutil.copyfileobj(packed, file := stack.enter_context(tempfile.TemporaryFile()))
        yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 18, pre_buffer=False)


def columns_of(file: Any) -> pl.Schema:
    return cast(pl.DataFrame, pl.from_arrow(file.schema_arrow.empty_table())).schema


def frames(file: Any, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
    """About a million values at a time."""
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        rows = max(1, _BLOCK_VALUES * group.num_rows // max(1, values))
        for some in file.iter_batches(rows, [number], list(columns), use_threads=False):
            yield cast(pl.DataFrame, pl.from_arrow(some))


class Parquet(Format):
    description = "Parquet"

    def __init__(
        self,
        paths: Sequence[Path],
        given: Given | None,
        ids: bool | str | None,
        roles: Roles,
    ) -> None:
        if ids is True:
            raise InvalidInputError(
                "in Parquet data, ids must name the column that has the line ids"
            )
        self._id_column = ids or None
        columns: dict[str, pl.DataType] = {}
        for path in paths:
            with open_parquet(path) as file:
                columns = dict(columns_of(file)) | columns
        for name in [*(given or ()), self._id_column]:
            if name is not None and name not in columns:
                raise bad_data(
                    paths[0], None, f"it has no column {name!r}, only {', '.join(columns)}"
                )
        named = {name.lower() for name in (*roles.numeric, *roles.categorical, *roles.ignore)}
        unused = {
            self._id_column,
            *(n for n in columns if n.lower() in {"", "id"} - named or n.startswith("__index")),
        }
        found = [_slot(name, kind) for name, kind in columns.items() if given or name not in unused]
        for slot in found:
            if slot.type == "text" and slot.name in (given or ()) and not (given or {})[slot.name]:
                raise bad_data(
                    paths[0], None, f"{slot.name} is {columns[slot.name]}: give its type"
                )
        self._settle(paths[0], as_given(found, given), roles)

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        with open_parquet(path) as file:
            held, first = columns_of(file), 1
            if self._id_column not in (None, *held):
                raise bad_data(path, None, f"it has no column {self._id_column!r}")
            present = [slot for slot in slots if slot.name in held]
            names = [*(slot.name for slot in present), *filter(None, [self._id_column])]
            for frame in frames(file, list(dict.fromkeys(names)) or held.names()[:1]):
                rows = np.arange(first, first + len(frame), dtype=np.uint64)
                values = {
                    s: _values(path, first, s, frame[s.name], s.name == self.label) for s in present
                }
                batch = Batch.of(values, rows).with_slots(slots)
                if self._id_column:
                    batch = replace(batch, ids=line_ids(path, rows, frame[self._id_column]))
                first += len(frame)
                yield batch


def line_ids(path: Path, lines: Any, column: pl.Series) -> Any:
    text = _whole(column).cast(pl.String).fill_null("")
    sizes = text.str.len_bytes().to_numpy().astype(np.int64)
    if (odd := np.flatnonzero((sizes == 0) | (sizes > ID_BYTES_MAX))).size:
        raise bad_data(path, lines[odd[0]], f"its line id is empty, or over {ID_BYTES_MAX} bytes")
    cells = np.zeros((sizes.size, sizes.max(initial=1)), np.uint8)
    cells[np.arange(cells.shape[1]) < sizes[:, None]] = np.frombuffer(
        text.str.join("").item().encode(), np.uint8
    )
    return cells.view(f"S{cells.shape[1]}").reshape(-1)


def _whole(column: pl.Series) -> pl.Series:
    """pandas writes a column of integers as floats once it has a null."""
    if column.dtype.is_float() and ((column == column.round()) & (column.abs() < 2**53)).all():
        return column.cast(pl.Int64)
    return column


def _inner(kind: Any) -> Any:
    return kind.inner if isinstance(kind, pl.List | pl.Array) else kind


def _slot(name: str, kind: pl.DataType) -> Slot:
    inner = _inner(kind)
    is_count = inner.is_integer() and re.fullmatch(r"[iI]\d+", name)  # as in Criteo's header
    if inner.is_float() or inner.is_decimal() or is_count:
        return Slot(name, "float", True)
    is_id = inner.is_integer() or inner in (pl.Boolean, pl.String, pl.Categorical, pl.Enum)
    return Slot(name, "uint64" if is_id else "text")


def _values(path: Path, first: int, slot: Slot, column: pl.Series, is_label: bool) -> Ragged:
    """Nulls, and NaN, are left out."""
    lengths = np.ones(len(column), np.int64)
    if isinstance(column.dtype, pl.List | pl.Array):
        column = column.cast(pl.List(_inner(column.dtype)))
        lengths = column.list.len().fill_null(0).to_numpy().astype(np.int64)
        column = column.explode(empty_as_null=False, keep_nulls=False)
    column = column.fill_nan(None) if column.dtype.is_float() else column
    offsets = offsets_of(column.is_not_null().to_numpy())[offsets_of(lengths)]
    column = column.drop_nulls()
    if slot.type == "float" or is_label:
        numbers = column.cast(pl.Float64, strict=False).to_numpy()
        is_odd = ~(np.abs(numbers) < 3.4e38) | (
            slot.type != "float" and numbers != np.floor(numbers)
        )
        if (odd := np.flatnonzero(is_odd)).size:
            row = first + int(np.searchsorted(offsets, odd[0], "right")) - 1
            raise bad_data(
                path, row, f"{slot.name} is {str(column[int(odd[0])])[:40]!r}, not a finite number"
            )
        return Ragged(
            numbers if slot.type == "float" else numbers.astype(np.int64).view(np.uint64), offsets
        )
    if column.dtype.is_integer() or column.dtype == pl.Boolean:
        return Ragged(column.to_numpy().astype(np.uint64), offsets)
    if column.dtype.is_float():
        numbers = column.to_numpy()
        is_whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2**53)
        whole = np.where(is_whole, numbers, 0).astype(np.int64).view(np.uint64)
        whole[~is_whole] = hash_ids(slot.name.lower(), numbers[~is_whole])
        return Ragged(whole, offsets)
    return Ragged(hash_ids(slot.name.lower(), column.cast(pl.String)), offsets)
