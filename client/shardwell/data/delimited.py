"""Delimited tables, Criteo logs and MovieLens ratings as batches; docs/data.md has the rules."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwell.data import spelling
from shardwell.data.batch import Batch, Slot
from shardwell.data.cells import Cells
from shardwell.data.fields import Rows, read_rows
from shardwell.data.files import bad_data
from shardwell.data.findings import EXAMPLE, Findings, Sighting
from shardwell.data.formats import Files, Format, Given, is_parquet
from shardwell.data.layout import RATINGS, Layout, detect, rating_name
from shardwell.data.schema import (
    ASKED,
    ROW_ID,
    ROW_NUMBER,
    Column,
    FormatName,
    Reading,
    Roles,
    Schema,
)
from shardwell.protocol.errors import InvalidInputError

_SPELLINGS = np.arange(256)
_FACTS = {  # the spellings that each is told by
    EXAMPLE: _SPELLINGS > spelling.MISSING,
    "amount": _SPELLINGS & spelling.KIND == spelling.FRACTION,
    "word": _SPELLINGS == spelling.WORD,
    "rounded": _SPELLINGS & spelling.ROUNDED > 0,
}
_CURRENCY = r"[$€£¥%]"
_DRESSED_AMOUNT = re.compile(
    rf"-?{_CURRENCY} ?-?[\d,.]+[.,]\d+|-?[\d,.]+[.,]\d+\s?{_CURRENCY}"
    r"|-?\d{1,3}((,\d{3})+\.\d+|(\.\d{3})+,\d+|([\s']\d{3})+[.,]\d+|([\xa0\u202f]\d{3})+)"
)
_PROSE = re.compile(r"[\s:]")
_FOOTER_CONTEXT = 100  # rows that a last one is compared with
_JOINED_IDS = re.compile(r"\[?\d+([,; ])[\d,; ]*\d]?|\['[^']*'([, ]).*|[^|^]+([|^])[^|^].*")


class Delimited(Format):
    """Every field of a column of ids is hashed with the column's name, even an empty one."""

    def __init__(
        self,
        form: FormatName,
        files: Files,
        given: Given | None,
        ids: bool | str | None,
        roles: Roles,
    ) -> None:
        if given is not None or ids is True:
            raise InvalidInputError(
                "a table names its own columns: give label, numeric, categorical or ignore in "
                "place of slots, and a column's name as ids"
            )
        super().__init__(form, files, given, ids, roles._replace(line_id=ids or None).lowered())
        self.id_name = self._roles.line_id
        self._layouts: dict[Path, Layout | None] = {}

    def survey(self, numbers: Sequence[int], findings: Findings) -> Iterator[None]:
        first_path, first = self._first()
        roles, features = self._roles_in(first), self._features(first)
        is_open = any(name not in roles.typed for name in features)
        for number in numbers:
            if (layout := self._layout(path := self.files[number])) is None:
                continue
            if odd := set(self._features(layout)) ^ set(features):
                raise bad_data(path, None, f"it and {first_path} differ in column {min(odd)!r}")
            names = [*filter(None, [layout.label]), *features]
            for rows in self._rows(path, layout):
                for name in names:
                    if findings.get(name, EXAMPLE) is None or (
                        name not in roles.typed and name != layout.label
                    ):
                        _tally(findings, number, _cells(path, layout, rows, name))
                yield
                if not is_open:
                    break

    def settle(self, findings: Findings) -> None:
        path, layout = self._first()
        roles, features, doubts = self._roles_in(layout), self._features(layout), list[str]()
        named = (*sorted(roles.typed), *roles.ignore, *filter(None, [self.id_name]))
        if unknown := [name for name in named if name not in layout.columns]:
            held = ", ".join(layout.columns)
            raise bad_data(path, None, f"it has no column {unknown[0]!r}, only {held}")
        if not features:
            raise bad_data(path, None, "it has no column to learn from")
        spare = 0  # what follows a separator at the end of every line
        while spare < layout.blanks and not findings.get(layout.columns[-1 - spare], EXAMPLE):
            spare += 1
        kept = layout.columns[: len(layout.columns) - spare]
        features = [name for name in features if name in kept]
        columns = []
        if (label := layout.label) is not None:
            slot, example = Slot(label, dense=True), findings.example(label)
            columns.append(Column(slot, "rating" if layout.kind == RATINGS else "label", example))
        for name in features:
            is_amounts, is_open = name in roles.numeric, name not in roles.typed
            if is_open and not (is_amounts := self._holds_amounts(name, findings)):
                doubts += self._doubts(name, findings)
            example, separator = findings.example(name), roles.lists.get(name)
            slot = Slot(name, "float", True) if is_amounts else Slot(name)
            reading: Reading = "amounts" if is_amounts else "text"
            is_numbered = is_open and bool(example) and not findings.get(name, "word")
            columns.append(Column(slot, reading, example, separator, has_only_numbers=is_numbered))
        order = [] if layout.header else kept
        left_out = {n: why for n, why in self._unused(layout).items() if n != self.id_name}
        self.schema = Schema("table", layout.kind, label, columns, order, left_out, doubts)

    def adopt(self, model: Schema, *, is_scoring: bool = False) -> None:
        super().adopt(model, is_scoring=is_scoring)
        self._layouts.clear()
        self._roles = self._roles._replace(line_id=None).lowered()
        if is_scoring and self.id_name is None and "id" in self._first()[1].columns:
            self.id_name = "id"

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        if (layout := self._layout(path)) is None:
            return
        sources = [(column, self._source(path, layout, column)) for column in self._columns(slots)]
        self.columns_met.update(layout.columns)
        id_name = self.id_name
        if id_name is not None and self._is_adopted and self.schema.has_ratings:
            id_name = rating_name(id_name)
        if id_name not in (None, *layout.columns):
            raise bad_data(path, None, f"it has no column {self.id_name!r}")
        options = {"is_tidied": self.schema.format == "table", "needs_label": not self._is_scoring}
        footer = None
        for rows in self._rows(path, layout):
            self.empty_rows += rows.dropped
            if self._is_scoring and rows.lines.size:
                footer = _footer_in(path, layout, rows)
            if layout.header and layout.label is None:  # else its label gives it away
                _refuse_header(path, layout, rows)
            values = {
                column.slot: _cells(path, layout, rows, name).values(column, **options)
                for column, name in sources
            }
            batch = Batch.of(values, rows.lines.astype(np.uint64))
            if id_name is not None:
                cells = _cells(path, layout, rows, id_name)
                cells = cells if self._is_scoring else cells.as_ids()
                batch = replace(batch, ids=cells.line_ids(may_be_empty=self._is_scoring))
            yield batch
        self.footers += filter(None, [footer])

    def _layout(self, path: Path) -> Layout | None:
        if path not in self._layouts:
            if is_parquet(path):
                raise bad_data(path, None, "it is Parquet, and the files are being read as text")
            model = self.schema if self._is_adopted else None
            layout = detect(path, self._roles, model)
            self._layouts[path] = layout
            if layout and layout.may_match(first := self._first()[1]):
                self._layouts[path] = layout._replace(columns=first.columns)
        return self._layouts[path]

    def _first(self) -> tuple[Path, Layout]:
        for path in self.files:
            if (layout := self._layout(path)) is not None:
                return path, layout
        raise bad_data(self.files[0], None, "it is empty")

    def _rows(self, path: Path, layout: Layout) -> Iterator[Rows]:
        return read_rows(path, layout.separator, len(layout.columns), layout.lines_before_rows)

    def _source(self, path: Path, layout: Layout, column: Column) -> str | None:
        """The file's column that a slot is read from, if any."""
        if column.slot.name == self.label:
            if layout.label is None and (self._roles.label or not self._is_scoring):
                cause = f"it has no label column {self._roles.label or self.label!r}"
                raise bad_data(path, None, cause)
            return layout.label
        if (name := column.slot.name.lower()) in self._roles.ignore:
            return None
        if name not in layout.columns and not column.is_optional:
            raise self._lacks(path, name)
        return name

    def _roles_in(self, layout: Layout) -> Roles:
        """The user's, and where those say nothing, what the header does."""
        roles = self._roles
        if layout.kind == RATINGS:  # its columns may be named as in the header, too
            numeric, ids, ignore = ([*map(rating_name, names)] for names in roles[1:4])
            roles = roles._replace(numeric=numeric, categorical=ids, ignore=ignore)
        types = {n: kind for n, kind in layout.types.items() if n in self._features(layout)}
        counts = [name for name in layout.columns if re.fullmatch(r"i\d+", name)]  # as Criteo's
        types = dict.fromkeys(counts, "float") | types
        lists = {name: " " for name, kind in types.items() if kind.endswith("_seq")}
        types = {
            n: kind for n, kind in types.items() if n not in (*roles.numeric, *roles.categorical)
        }
        return roles._replace(
            numeric=[*roles.numeric, *(n for n, kind in types.items() if kind.startswith("float"))],
            categorical=[*roles.categorical, *(n for n, kind in types.items() if kind == "token")],
            lists=lists | dict(roles.lists),
        )

    def _unused(self, layout: Layout) -> dict[str, str]:
        unused = {"": f"it has no name: as a rule, {ROW_NUMBER}", "id": ROW_ID}
        ignored = [*self._roles.ignore, *filter(None, [self.id_name])]
        if layout.kind == RATINGS:
            unused["timestamp"] = "the time of a rating is no feature (--numeric keeps it)"
            ignored = list(map(rating_name, ignored))
        unused |= {n: ROW_NUMBER for n in layout.columns if re.fullmatch(r"unnamed: 0(\.\d+)?", n)}
        unused = {name: why for name, why in unused.items() if name not in self._roles.typed}
        unused |= dict.fromkeys(ignored, ASKED)
        return {n: unused[n] for n in layout.columns if n in unused and n != layout.label}

    def _features(self, layout: Layout) -> list[str]:
        unused = self._unused(layout)
        return [name for name in layout.columns if name not in unused and name != layout.label]

    def _holds_amounts(self, name: str, findings: Findings) -> bool:
        amount, word = findings.get(name, "amount"), findings.get(name, "word")
        if word is not None and amount is not None:
            raise self._mixed(name, amount, word)
        if word is not None and _DRESSED_AMOUNT.fullmatch(word.value):
            cause = f"{name} is {word.value!r}: write amounts plainly, or give --categorical {name}"
            raise bad_data(self.files[word.file], word.line, cause)
        return amount is not None

    def _doubts(self, name: str, findings: Findings) -> Iterator[str]:
        if seen := findings.get(name, "rounded"):
            yield self._rounded(name, seen)
        if (seen := findings.get(name, "word")) and (ids := _JOINED_IDS.fullmatch(seen.value)):
            yield (
                f"{self._where(seen)}: {name} is {seen.value!r}, which is taken as one id. "
                f"If it is a list, give --list '{name}={ids[ids.lastindex or 0]}'"
            )


def _cells(path: Path, layout: Layout, rows: Rows, name: str | None) -> Cells:
    column = layout.columns.index(name) if name is not None and name in layout.columns else None
    return rows.cells(path, name or "", column, layout.separator)


def _refuse_header(path: Path, layout: Layout, rows: Rows) -> None:
    """Files that were joined repeat it, perhaps after a byte order mark."""
    alike = np.arange(rows.lines.size)
    for column, name in enumerate(layout.header):
        cells = rows.cells(path, name, column, layout.separator).take(alike)
        is_name = pc.is_in(cells.strings(), pa.array([name, f"\ufeff{name}", f'\ufeff"{name}"']))
        if not (alike := alike[np.asarray(is_name)]).size:
            return
    raise bad_data(path, rows.lines[alike[0]], "it repeats the header: remove it")


def _footer_in(path: Path, layout: Layout, rows: Rows) -> str | None:
    """A last row that has only words in its first cell, unlike those before. It may be valid."""
    if (rows.stops[1:, -1] > rows.starts[1:, -1]).any():
        return None
    cells = rows.cells(path, "", 0, layout.separator)
    *before, last = (cells[row] for row in range(rows.lines.size)[-_FOOTER_CONTEXT:])
    is_odd = _PROSE.search(last) and not any(map(_PROSE.search, before))
    return f"{path}, line {rows.lines[-1]}: {last[:40]!r}" if is_odd else None


def _tally(findings: Findings, file: int, cells: Cells) -> None:
    counts = np.bincount(cells.spellings, minlength=_SPELLINGS.size)
    for fact, tells in _FACTS.items():
        if times := int(counts[tells].sum()):
            first = (
                int(tells[cells.spellings].argmax()) if not findings.get(cells.name, fact) else -1
            )
            seen = Sighting(file, int(cells.lines[first]), cells[first][:40], times)
            findings.add(cells.name, fact, seen)
