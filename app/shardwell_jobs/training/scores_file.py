"""Writes scores, with the ids of their rows, to a CSV or Parquet file."""

import os
import re
import secrets
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray

import shardwell as sw
from shardwell.data import file_errors

_SCORE_COLUMN = "score"
_ROWS_PER_WRITE = 1 << 18
_FILE_MODE = 0o660  # before the umask; ids and scores are not for other users of the machine
_FOLDER_MODE = 0o770
_CSV_HEADER = re.compile(rb'("([^"]|"")*",)?"score"\n')
_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_NEGATIVE_INTEGER = r"^-\d+$"
_ALTERED_BY_SPREADSHEETS = r"^(0\d+|-?\d{12,}|\d+[eE]\d+)$"


def require_output_format(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet") or path.is_dir():
        raise sw.InvalidInputError(f"the output must be a .csv or a .parquet file, not {path}")


class ScoresFile:
    """A context manager that puts the file in place atomically, and only if no error occurred.

    It overwrites earlier scores. Any other file at the path is kept under a new name.

    In CSV, an id that a spreadsheet would run as a formula is escaped with a leading apostrophe.
    With `escape_all_ids`, every id is.
    """

    def __init__(self, path: Path, id_column: str | None, *, escape_all_ids: bool) -> None:
        self._path, self._escape_all_ids = path, escape_all_ids
        self._is_csv = path.suffix.lower() == ".csv"
        self._pending: list[pa.RecordBatch] = []
        self._pending_rows = self._formula_ids = self._numeric_ids = 0
        self._kept_as: Path | None = None
        fields = [(_SCORE_COLUMN, pa.float32())]
        if id_column is not None:
            name = "id" if id_column.lower() == _SCORE_COLUMN else id_column
            if self._is_csv and _is_formula(pa.array([name])).true_count:
                name = f"'{name}"
            fields.insert(0, (name, pa.string()))
        self._schema = pa.schema(fields)

    def __enter__(self) -> Self:
        with file_errors(self._path), ExitStack() as stack:
            _make_private_folder(self._path.parent)
            scratch = tempfile.TemporaryDirectory(prefix=".scores-", dir=self._path.parent)
            self._draft = Path(stack.enter_context(scratch), "draft")
            self._draft.touch(_FILE_MODE)
            writer = pyarrow.csv.CSVWriter if self._is_csv else pyarrow.parquet.ParquetWriter
            self._file = stack.enter_context(self._draft.open("wb"))
            self._writer: Any = stack.enter_context(writer(self._file, self._schema))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with file_errors(self._path), self._cleanup:
            if error_type is None:
                self._flush()
                self._writer.close()
                self._file.flush()
                os.fsync(self._file.fileno())
                self._keep_unrelated_file()
                self._draft.replace(self._path)

    def add(self, scores: NDArray[np.float32], ids: NDArray[np.bytes_] | None) -> None:
        columns = [pa.array(scores)]
        if ids is not None:
            texts = pa.array(ids, pa.binary()).cast(pa.string())
            columns.insert(0, self._escape(texts) if self._is_csv else texts)
        self._pending.append(pa.record_batch(columns, self._schema))
        self._pending_rows += scores.size
        if self._pending_rows >= _ROWS_PER_WRITE:
            with file_errors(self._path):
                self._flush()

    def notes(self) -> list[str]:
        """Return what the user should know about the finished file."""
        notes = []
        if self._kept_as:
            notes.append(f"{self._path} did not hold scores, so it was kept as {self._kept_as}")
        if count := self._formula_ids:
            notes.append(f"{count:,} ids start as a formula does, and got a leading apostrophe")
        if count := self._numeric_ids:
            notes.append(
                f"{count:,} ids are digits that a spreadsheet may alter: "
                "--spreadsheet keeps them as text"
            )
        return notes

    def _flush(self) -> None:
        self._writer.write_table(pa.Table.from_batches(self._pending, self._schema))
        self._pending, self._pending_rows = [], 0

    def _escape(self, ids: pa.Array) -> pa.Array:
        escaped = pc.binary_join_element_wise("'", ids, "")
        if self._escape_all_ids:
            return escaped
        is_formula = _is_formula(ids)
        self._formula_ids += is_formula.true_count
        self._numeric_ids += pc.match_substring_regex(ids, _ALTERED_BY_SPREADSHEETS).true_count
        return pc.if_else(is_formula, escaped, ids)

    def _keep_unrelated_file(self) -> None:
        path = self._path
        if path.is_file() and path.stat().st_size and not self._holds_scores():
            tag = f"kept-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            self._kept_as = path.rename(path.with_name(f"{tag}-{path.name}"))

    def _holds_scores(self) -> bool:
        """Return whether the existing file has exactly the columns that this class writes."""
        try:
            if self._is_csv:
                with self._path.open("rb") as file:
                    return _CSV_HEADER.match(file.read(4096)) is not None
            schema = pyarrow.parquet.read_schema(self._path)
        except (OSError, pa.ArrowException):
            return False
        has_score_types = schema.types in ([pa.float32()], [pa.string(), pa.float32()])
        return has_score_types and schema.names[-1] == _SCORE_COLUMN


def _make_private_folder(folder: Path) -> None:
    """Create `folder` and its missing parents, which `parents=True` would make world-readable."""
    for path in (*reversed(folder.parents), folder):
        if not path.is_dir():
            path.mkdir(_FOLDER_MODE, exist_ok=True)


def _is_formula(texts: pa.Array) -> pa.Array:
    return pc.and_not(
        pc.match_substring_regex(texts, _FORMULA),
        pc.match_substring_regex(texts, _NEGATIVE_INTEGER),
    )
