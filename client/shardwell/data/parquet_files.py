"""Parquet files a few rows at a time, and the columns that their folders' names add."""

import gzip
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from shardwell.data.files import bad_data, reading

FAULTS = (pa.ArrowException, ValueError)
_BLOCK_VALUES = 1 << 20
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    with reading(path, *FAULTS), ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        if path.suffix.lower() == ".gz" and file.peek(4)[:4] != b"PAR1":  # it is read out of order
            packed = stack.enter_context(gzip.open(file))
            shutil.copyfileobj(packed, file := stack.enter_context(tempfile.TemporaryFile()))
        opened = pq.ParquetFile(
            file, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True
        )
        if repeated := [name for name, n in Counter(opened.schema_arrow.names).items() if n > 1]:
            raise bad_data(path, None, f"two columns are named {repeated[0]!r}")
        yield opened


def types_of(file: Any) -> dict[str, pa.DataType]:
    return {field.name: field.type for field in file.schema_arrow}


def frames(file: Any, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """About a million values at a time. It starts no thread, so a forked process can use it."""
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        rows = max(1, _BLOCK_VALUES * group.num_rows // max(1, values))
        yield from file.iter_batches(rows, [number], list(columns), use_threads=False)


def partitions(folder: Path) -> dict[str, str | None]:
    """The columns in a path such as `day=3/country=NO`, as Hive, Spark and pandas write it."""
    pairs = (name.split("=", 1) for name in folder.parts if "=" in name[1:])
    return {unquote(name): None if value == _NO_VALUE else unquote(value) for name, value in pairs}


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) and hasattr(kind, "value_type")


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
