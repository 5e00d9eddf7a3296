"""Reads a Parquet file a few rows at a time, with its partition columns and its pandas index."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardwell.data.files import bad_data, decompressed, file_errors, is_parquet, size_of

FAULTS = (pa.ArrowException, ValueError)
UNNAMED_INDEX = "__index_level_0__"  # as pandas calls one that it stores as a column
_BLOCK_VALUES = 1 << 20
Frame = dict[Any, pa.Array]


class ParquetPart:
    """An open file. `types` has its own columns, then its index, then its partition columns.

    pandas keeps an evenly spaced index only in the metadata. If the file has only some of the
    frame's rows, that index is lost, and its column has the type null.
    """

    def __init__(self, file: Any, partitions: Mapping[str, str | None]) -> None:
        schema, self._file, self.rows = file.schema_arrow, file, int(file.metadata.num_rows)
        self.metadata = file.metadata.metadata or {}  # which has more than the schema's
        self.types: dict[str, pa.DataType] = {field.name: _plain_type(field) for field in schema}
        self._stored, self._indexes = schema.names, dict[str, range]()
        for index in (schema.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and index["name"] not in self.types:
                name = UNNAMED_INDEX if index["name"] is None else str(index["name"])
                self._indexes[name] = values = range(index["start"], index["stop"], index["step"])
                if name != UNNAMED_INDEX or values != range(len(values)):
                    self.types[name] = pa.int64() if len(values) == self.rows else pa.null()
        self.lost_indexes = {n for n, values in self._indexes.items() if len(values) != self.rows}
        self.partitions = {n: value for n, value in partitions.items() if n not in self.types}
        self.types |= {n: pa.string() if v else pa.null() for n, v in self.partitions.items()}

    def frames(self, names: Iterable[Any], rows_max: int = 0) -> Iterator[tuple[int, Frame]]:
        """Yield about a million values at a time, and how many rows came before them.

        A column that the file lacks is null. No thread starts, so a forked process can use this.
        """
        names, start = list(names), 0
        stored = [name for name in self._stored if name in names] or self._stored[:1]
        for number in range(self._file.num_row_groups):
            group = self._file.metadata.row_group(number)
            values = sum(group.column(column).num_values for column in range(group.num_columns))
            rows = rows_max or max(1, _BLOCK_VALUES * group.num_rows // max(1, values))
            for batch in self._file.iter_batches(rows, [number], stored, use_threads=False):
                yield start, {name: self._column(batch, name, start) for name in names}
                start += len(batch)

    def _column(self, batch: pa.RecordBatch, name: str, start: int) -> pa.Array:
        if name in self._stored:
            column = batch[name]
            return column.storage if isinstance(column, pa.FixedShapeTensorArray) else column
        if (index := self._indexes.get(name)) and name not in self.lost_indexes:
            return pa.array(index.start + index.step * np.arange(start, start + len(batch)))
        return pa.repeat(pa.scalar(self.partitions.get(name), pa.string()), len(batch))


@contextmanager
def open_parquet(path: Path, partitions: Mapping[str, str | None]) -> Iterator[ParquetPart]:
    if not is_parquet(path):
        cause = "it is not Parquet. To skip it, give a glob such as *.parquet"
        raise bad_data(path, None, cause if size_of(path) else "it is empty: remove it")
    with file_errors(path, *FAULTS), decompressed(path) as (file, stored), ExitStack() as stack:
        if file is not stored:  # Parquet is read out of order
            shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))
        opened = pq.ParquetFile(
            file, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True
        )
        if repeated := [name for name, n in Counter(opened.schema_arrow.names).items() if n > 1]:
            raise bad_data(path, None, f"two columns are named {repeated[0]!r}")
        yield ParquetPart(opened, partitions)


def _plain_type(field: pa.Field) -> pa.DataType:
    """Return a column's type, or for a tensor that of the list which stores it."""
    is_tensor = isinstance(field.type, pa.FixedShapeTensorType)
    return field.type.storage_type if is_tensor else field.type


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) and hasattr(kind, "value_type")


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
