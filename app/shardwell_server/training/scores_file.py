"""Writes scores, and the line ids that go with them, to a file that appears only once whole."""

import tempfile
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
from shardwell.data.files import reading

SCORE = "score"
_ROWS_PER_WRITE = 1 << 18
_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_NEGATIVE = r"^-\d+$"
_CHANGED_AS_A_NUMBER = r"^(0\d+|-?\d{12,}|\d+[eE]\d+)$"


def require_format(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet") or path.is_dir():
        raise sw.InvalidInputError(f"the output must be a .csv or a .parquet file, not {path}")


class ScoresFile:
    """In CSV, an apostrophe goes before an id that a spreadsheet would run, or with `marks_all`
    before every id."""

    def __init__(self, path: Path, id_name: str | None, *, marks_all: bool) -> None:
        self._path, self._marks_all = path, marks_all
        self._is_csv = path.suffix.lower() == ".csv"
        self._held: list[pa.RecordBatch] = []
        self._held_rows = self._marked = self._numerals = 0
        fields = [(SCORE, pa.float32())]
        if id_name is not None:
            name = "id" if id_name.lower() == SCORE else id_name
            name = self._as_text(pa.array([name]), False)[0].as_py() if self._is_csv else name
            fields.insert(0, (name, pa.string()))
        self._schema, self._marked, self._numerals = pa.schema(fields), 0, 0

    def __enter__(self) -> Self:
        with reading(self._path), ExitStack() as stack:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix=".scores-", dir=self._path.parent)
            self._draft = Path(stack.enter_context(scratch), "draft")
            writer = pyarrow.csv.CSVWriter if self._is_csv else pyarrow.parquet.ParquetWriter
            file = stack.enter_context(self._draft.open("wb"))
            self._writer: Any = stack.enter_context(writer(file, self._schema))
            self._file, self._cleanup = file, stack.pop_all()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with reading(self._path), self._cleanup:
            if kind is None:
                self._flush()
                self._writer.close()
                self._file.close()
                self._draft.replace(self._path)

    def add(self, scores: NDArray[np.float32], ids: NDArray[np.bytes_] | None) -> None:
        columns = [pa.array(scores)]
        if ids is not None:
            text = pa.array(ids, pa.binary()).cast(pa.string())
            columns.insert(0, self._as_text(text, self._marks_all) if self._is_csv else text)
        self._held.append(pa.record_batch(columns, self._schema))
        self._held_rows += scores.size
        if self._held_rows >= _ROWS_PER_WRITE:
            with reading(self._path):
                self._flush()

    def notes(self) -> list[str]:
        found = {
            "start as a formula does, so each has an apostrophe before it": self._marked,
            "are digits that a spreadsheet may change: --spreadsheet marks them": self._numerals,
        }
        return [f"{count:,} ids {what}" for what, count in found.items() if count]

    def _flush(self) -> None:
        self._writer.write_table(pa.Table.from_batches(self._held, self._schema))
        self._held, self._held_rows = [], 0

    def _as_text(self, ids: pa.Array, marks_all: bool) -> pa.Array:
        marked = pc.binary_join_element_wise("'", ids, "")
        if marks_all:
            return marked
        is_formula = pc.and_not(
            *(pc.match_substring_regex(ids, each) for each in (_FORMULA, _NEGATIVE))
        )
        self._marked += is_formula.true_count
        self._numerals += pc.match_substring_regex(ids, _CHANGED_AS_A_NUMBER).true_count
        return pc.if_else(is_formula, marked, ids)
