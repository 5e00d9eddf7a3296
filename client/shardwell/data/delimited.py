"""Delimited tables, Criteo logs and MovieLens ratings as batches; docs/data.md has the rules."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from shardwell.data.batch import Batch, Ragged, Slot, offsets_of, one_each
from shardwell.data.files import bad_data
from shardwell.data.formats import Format, Given
from shardwell.data.layout import Layout, Roles, detect
from shardwell.data.parquet import line_ids
from shardwell.data.text import LINE, read_blocks
from shardwell.protocol.errors import InvalidInputError
from shardwell.tables.hashing import hash_ids

_LABELS = {"1": 1, "true": 1, "yes": 1, "0": 0, "-1": 0, "false": 0, "no": 0}
_MISSING = ["", "na", "n/a", "nan", "null", "none", "\\n", "#n/a"]


class Delimited(Format):
    """Every field of a column of ids is hashed with the column's name, even an empty one."""

    def __init__(
        self,
        paths: Sequence[Path],
        given: Given | None,
        ids: bool | str | None,
        roles: Roles,
    ) -> None:
        if given is not None or ids is True:
            raise InvalidInputError(
                "a table names its own columns: give label, numeric, categorical or ignore in "
                "place of slots, and a column's name as ids"
            )
        self._id_column = ids.strip().lower() if ids else None
        if self._id_column:
            roles = roles._replace(ignore=[*roles.ignore, self._id_column], line_id=self._id_column)
        self._layouts = {path: detect(path, roles) for path in paths}
        first = self._layouts[paths[0]]
        for path, layout in self._layouts.items():
            if odd := set(layout.features) ^ set(first.features):
                raise bad_data(path, None, f"it and {paths[0]} differ in column {min(odd)!r}")
        self.description, self.label = first.kind, first.label
        self.slots = (
            *([Slot(first.label, dense=True)] if first.label else []),
            *(Slot(n, "float", True) if n in first.numeric else Slot(n) for n in first.features),
        )

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        layout = self._layouts[path]
        width = len(layout.columns)
        for rows in read_blocks(path, layout.separator, width, layout.lines_before_rows):
            block, lines = _Block(path, layout, rows), rows[LINE].to_numpy().astype(np.uint64)
            batch = Batch.of({slot: self._values(block, slot) for slot in slots}, lines)
            if self._id_column:
                batch = replace(batch, ids=line_ids(path, lines, block.ids(self._id_column)))
            yield batch

    def _values(self, block: "_Block", slot: Slot) -> Ragged:
        if slot.name == self.label:
            return one_each(block.labels().to_numpy().astype(np.uint64))
        if slot.type != "float":
            return one_each(hash_ids(slot.name, block.ids(slot.name)))
        numbers = block.numbers(slot.name)
        offsets = offsets_of(numbers.is_not_null().to_numpy())
        return Ragged(numbers.drop_nulls().to_numpy(), offsets)


class _Block:
    def __init__(self, path: Path, layout: Layout, rows: pl.DataFrame) -> None:
        self._path = path
        self._layout = layout
        self._rows = rows

    def ids(self, name: str) -> pl.Series:
        """The column's text, with whole numbers that were written as floats made whole again."""
        text = self._text(name).str.replace(r"^(-?\d+)(\.0+|,00?)$", "${1}")
        # The exponent's sign tells such a number from a hexadecimal id.
        scientific = text.str.contains(r"^-?\d(\.\d+)?[eE]\+\d+$")
        if not scientific.any():
            return text
        number = text.cast(pl.Float64, strict=False)
        whole = (scientific & (number == number.round()) & (number.abs() < 2**53)).fill_null(False)
        return number.cast(pl.Int64, strict=False).cast(pl.String).zip_with(whole, text)

    def numbers(self, name: str) -> pl.Series:
        text = self._text(name)
        if self._layout.separator == ";":
            unclear = text.str.contains(r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
            self._require(~unclear, name, "clear: with semicolons, a point may set off thousands")
        if self._layout.separator != ",":
            # A decimal comma, unless it may as well set off thousands.
            text = text.str.replace(r"^([+-]?\d+),(\d{1,2}|\d{4,})$", "${1}.${2}")
        numbers = text.cast(pl.Float64, strict=False).fill_nan(None)
        missing = text.str.to_lowercase().is_in(_MISSING)
        self._require(
            missing | (numbers.abs() < 3.4e38),
            name,
            "a plain number (--categorical takes it as an id)",
        )
        return numbers

    def labels(self) -> pl.Series:
        name = self._layout.label
        if name is None:
            raise bad_data(self._path, None, "it has no label, unlike the first file")
        if self._layout.is_rating:
            ratings = self.numbers(name)
            self._require(ratings.is_between(0, 5), name, "a rating from 0 to 5")
            return ratings >= 4
        labels = self.ids(name).str.to_lowercase().replace_strict(_LABELS, default=None)
        self._require(labels.is_not_null(), name, "0 or 1")
        return labels

    def _text(self, name: str) -> pl.Series:
        return self._rows[str(self._layout.columns.index(name))]

    def _require(self, good: pl.Series, name: str, wanted: str) -> None:
        if len(bad := good.fill_null(False).not_().arg_true()):
            line, value = self._rows[LINE][bad[0]], self._text(name)[bad[0]]
            raise bad_data(self._path, line, f"{name} is {value[:40]!r}, not {wanted}")
