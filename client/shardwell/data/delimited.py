"""Delimited tables, Criteo logs and MovieLens ratings as batches; docs/data.md has the rules."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from shardwell.data.batch import LINE_BITS, Batch, Slot
from shardwell.data.cells import Cells
from shardwell.data.column_stats import EXAMPLE, ColumnStats, Occurrence
from shardwell.data.fields import Rows, read_rows
from shardwell.data.files import bad_data
from shardwell.data.formats import Format
from shardwell.data.layout import Layout, find_layout
from shardwell.data.schema import RATINGS, Column, Reading, Schema, criteo_counts, rating_name
from shardwell.protocol.errors import InvalidInputError

_CURRENCY = r"[$€£¥%]"
_FORMATTED_NUMBER = re.compile(
    rf"-?{_CURRENCY} ?-?[\d,.]+[.,]\d+|-?[\d,.]+[.,]\d+\s?{_CURRENCY}"
    r"|-?\d{1,3}((,\d{3})+\.\d+|(\.\d{3})+,\d+|([\s']\d{3})+[.,]\d+|([\xa0\u202f]\d{3})+)"
)
_PROSE = re.compile(r"[\s:]")
_HEAD_ROWS = 256  # which often show that a column has words, and so spare a look at the others
_MANY_FRACTIONS = 100  # with no word among them, they show that a column is numeric
_FOOTER_CONTEXT = 100  # rows that a last one is compared with
_JOINED_IDS = re.compile(r"\[?\d+([,; ])[\d,; ]*\d]?|\['[^']*'([, ]).*|[^|^]+([|^])[^|^].*")


class Delimited(Format):
    """Every field of a column of ids is hashed with the column's name, even an empty one."""

    def _open(self) -> None:
        if self._roles.slots is not None or self._roles.ids is True:
            raise InvalidInputError(
                "a table names its own columns: give label, numeric, categorical or ignore in "
                "place of slots, and a column's name as ids"
            )
        self._layouts: dict[Path, Layout | None] = {}
        self._as_ratings = False
        if self._has_ratings():
            self._as_ratings, self._layouts = True, {}
        if (first := next(filter(None, map(self._find_layout, self.files)), None)) is None:
            raise bad_data(self.files[0], None, "it is empty")
        self._key = rating_name if first.kind == RATINGS else self._key
        self._first, self._roles = first, self._roles.renamed(self._key)
        self.id_name = self._folded_roles.line_id
        if self._is_scoring and "id" in first.columns:
            self.id_name = self.id_name or "id"
        # The columns that need no inference. The user's word goes before the layout's.
        roles = self._roles
        types = dict.fromkeys(criteo_counts(first.columns), "float")
        types |= {self._key(name): kind for name, kind in first.types.items()}
        self._lists = {n: " " for n, kind in types.items() if "_seq" in kind} | dict(roles.lists)
        self._is_numeric = dict.fromkeys(self._lists, False)
        self._is_numeric |= {name: "float" in kind for name, kind in types.items() if kind}
        self._is_numeric |= {n: n in roles.numeric for n in (*roles.numeric, *roles.categorical)}

    def collect_stats(self, numbers: Iterable[int], stats: ColumnStats) -> Iterator[None]:
        first, (features, _) = self._first, self._divide_columns(self._first)
        untyped = {name for name in features if name not in self._is_numeric}
        for number in numbers:
            if (layout := self._layout(self.files[number])) is None:
                continue
            if odd := set(self._divide_columns(layout)[0]) ^ set(features):
                cause = f"it and {first.path} differ in column {min(odd)!r}"
                hint = ": only one has a header" * (bool(layout.header) != bool(first.header))
                raise bad_data(layout.path, None, cause + hint)
            for _, cells in self._blocks(layout):
                if layout.kind == RATINGS and cells("rating").has_any(b"23456789"):
                    stats.add("rating", "graded", Occurrence(number, 1))
                for name in filter(None, [layout.label, *features]):
                    if name in untyped or not stats.first(name, EXAMPLE):
                        _count_value_kinds(stats, number, cells(name))
                yield
                if not untyped and (layout.kind != RATINGS or stats.first("rating", "graded")):
                    break

    def infer_schema(self, stats: ColumnStats) -> None:
        layout, doubts = self._first, list[str]()
        roles = self._resolved_roles(self._names(layout))
        features, left_out = self._divide_columns(layout)
        if not features:
            raise bad_data(layout.path, None, "it has no column to learn from")
        order = [] if layout.header else list(layout.columns)
        for _ in range(layout.blanks):  # what follows a separator at the end of every line
            if not stats.first(order[-1], EXAMPLE) and (spare := order.pop()) in features:
                features.remove(spare)
        columns = []
        if (label := layout.label) is not None:
            has_stars = layout.kind == RATINGS and stats.first(label, "graded")
            reading: Reading = "rating" if has_stars else "label"
            reading = "amounts" if label in roles.numeric else reading
            slot = Slot(label, "float" if reading == "amounts" else "uint64", True)
            columns.append(Column(slot, reading, stats.example(label)))
        optional = {self._key(n) for n, k in self._partition_counts.items() if k < len(self.files)}
        for name in features:
            is_amounts, example = self._is_numeric.get(name), stats.example(name)
            is_numbered = is_amounts is None and bool(example) and not stats.first(name, "word")
            if is_amounts is None and not (is_amounts := self._holds_amounts(name, stats)):
                doubts += self._warnings(name, stats)
            slot = Slot(name, "float", True) if is_amounts else Slot(name)
            reading, separator = "amounts" if is_amounts else "text", self._lists.get(name)
            columns.append(Column(slot, reading, example, separator, name in optional, is_numbered))
        self.schema = Schema("table", layout.kind, label, columns, order, left_out, doubts)

    def read(self, path: Path, columns: Sequence[Column]) -> Iterator[Batch]:
        if (layout := self._layout(path)) is None:
            return
        self._note_unknown_columns(path, layout.columns)
        names = self._spellings([*layout.columns, *self._constants(path)])
        names[self._key(self._roles.label or self.schema.label or "")] = layout.label or ""
        sources, id_source = self._match_columns(path, columns, names)
        as_table, needs_label = self.schema.format == "table", not self._is_scoring
        footer = None
        for rows, cells in self._blocks(layout):
            self.notes.empty_rows += rows.dropped
            if self._is_scoring and rows.lines.size:
                footer = _footer_in(path, rows)
            if layout.header and layout.label not in layout.columns:  # else the label is invalid
                _refuse_repeated_header(layout, rows)
            values = {c.slot: cells(name).values(c, as_table, needs_label) for c, name in sources}
            batch = Batch.of(values, rows.lines.astype(np.uint64))
            if id_source:
                ids = cells(id_source) if self._is_scoring else cells(id_source).as_ids()
                batch = replace(batch, ids=ids.line_ids(may_be_empty=self._is_scoring))
            yield batch
        self.notes.footers += filter(None, [footer])

    def _has_ratings(self) -> bool:
        """Judge by the first lines of all files. Likes, such as 0 and 1, are an ordinary label."""
        seen = set[float]()
        for layout in filter(None, map(self._find_layout, self.files)):
            if layout.ratings is None:
                return layout.kind == RATINGS
            if not (seen := seen | layout.ratings) <= {-1, 0, 1}:
                return True
        return seen <= {1}

    def _find_layout(self, path: Path) -> Layout | None:
        if path not in self._layouts:
            model, partitions = self.schema if self._has_model else None, self._partitions(path)
            self._layouts[path] = find_layout(
                path, self._folded_roles, partitions, model, as_ratings=self._as_ratings
            )
        return self._layouts[path]

    def _layout(self, path: Path) -> Layout | None:
        """Return a file's layout. With no header, it may lack the first file's empty columns."""
        if (layout := self._find_layout(path)) and layout.may_match(self._first):
            return layout._replace(columns=self._first.columns)
        return layout

    def _constants(self, path: Path) -> dict[str, str | None]:
        return {self._key(name): value for name, value in self._partitions(path).items()}

    def _names(self, layout: Layout) -> list[str]:
        """Return the file's own columns, followed by the partition columns of all files."""
        return list(dict.fromkeys([*layout.columns, *map(self._key, self._partition_counts)]))

    def _divide_columns(self, layout: Layout) -> tuple[list[str], dict[str, str]]:
        """Return a file's features, and the columns that are left out, with the reasons."""
        names = [n for n in self._names(layout) if n not in (layout.label, self._roles.line_id)]
        reasons = {name: self._roles.why_left_out(name, layout.kind == RATINGS) for name in names}
        return [n for n in reasons if not reasons[n]], {n: why for n, why in reasons.items() if why}

    def _blocks(self, layout: Layout) -> Iterator[tuple[Rows, Callable[..., Cells]]]:
        """Yield rows, with a function that gives their cells by name. Unknown ones are empty."""
        places = {name: place for place, name in reversed(list(enumerate(layout.columns)))}
        path, width, constants = layout.path, len(layout.columns), self._constants(layout.path)

        def cells(rows: Rows, name: str) -> Cells:
            if name not in places:
                return Cells.repeated(path, name, rows.lines, constants.get(name))
            return Cells(path, name, rows.lines, rows.columns[places[name]], layout.separator)

        for rows in read_rows(path, layout.separator, width, layout.lines_before_rows):
            yield rows, partial(cells, rows)

    def _holds_amounts(self, name: str, stats: ColumnStats) -> bool:
        amount, word = stats.first(name, "amount"), stats.first(name, "word")
        if word is not None and _FORMATTED_NUMBER.fullmatch(word.value):
            cause = f"{name} is {word.value!r}: write amounts plainly, or give --categorical {name}"
            raise bad_data(self.files[word.file], word.line, cause)
        if word is not None and amount is not None:
            raise self._mixed(name, amount, word)
        return amount is not None

    def _warnings(self, name: str, stats: ColumnStats) -> Iterator[str]:
        if seen := stats.first(name, "rounded"):
            yield self._rounded(name, seen)
        if (seen := stats.first(name, "word")) and (ids := _JOINED_IDS.fullmatch(seen.value)):
            cause = f"{self._where(seen)}: {name} is {seen.value!r}, which is taken as one id"
            yield f"{cause}. If it is a list, give --list '{name}={ids[ids.lastindex or 0]}'"


def _refuse_repeated_header(layout: Layout, rows: Rows) -> None:
    """Raise at a second header, which joined files have."""
    is_header = np.ones(rows.lines.size, np.bool_)
    for column, name in zip(rows.columns, layout.header, strict=False):
        if not (is_header := is_header & np.asarray(pc.equal(column, name))).any():
            return
    raise bad_data(layout.path, rows.lines[is_header.argmax()], "it repeats the header: remove it")


def _footer_in(path: Path, rows: Rows) -> str | None:
    """Describe a last row that has only prose in its first cell, unlike those before it."""
    if any(column[-1].as_py() for column in rows.columns[1:]):
        return None
    *before, last = rows.columns[0][-_FOOTER_CONTEXT:].to_pylist()
    is_odd = _PROSE.search(last) and not any(map(_PROSE.search, before))
    return f"{path}, line {rows.lines[-1]}: {last[:40]!r}" if is_odd else None


def _count_value_kinds(stats: ColumnStats, file: int, cells: Cells) -> None:
    if not stats.first(cells.name, EXAMPLE) and cells.lines.size > _HEAD_ROWS:
        _count_value_kinds(stats, file, cells.take(np.arange(cells.lines.size) < _HEAD_ROWS))
    facts = {} if stats.first(cells.name, EXAMPLE) else {EXAMPLE: ~cells.is_missing}
    # A numeric column's odd cell, such as 1.2.3, may be left for the reading to report.
    word = stats.first(cells.name, "word")
    is_numeric = not word and stats.times(cells.name, "amount") > _MANY_FRACTIONS
    if word and not cells.has_any(b".,+-"):
        # With no fraction among them, these cells can only add to the count of words.
        stats.add(cells.name, "word", Occurrence(file, 1 << LINE_BITS, times=cells.lines.size))
    elif not (cells.has_only_digits(and_signs=is_numeric) or cells.has_only_whole_doubles()):
        is_word = np.isnan(cells.numbers) & ~cells.is_missing
        facts |= {"word": is_word, "amount": cells.is_fraction(), "rounded": cells.is_rounded()}
    for fact, holds in facts.items():
        if times := int(np.count_nonzero(holds)):
            first = int(holds.argmax())
            seen = Occurrence(file, int(cells.lines[first]), cells[first][:40], times)
            stats.add(cells.name, fact, seen)
