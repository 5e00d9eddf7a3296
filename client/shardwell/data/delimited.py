"""Delimited tables, Criteo logs and MovieLens ratings as batches; docs/data.md has the rules."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwell.data import schema
from shardwell.data.batch import LINE_BITS, Batch, Slot
from shardwell.data.cells import Cells
from shardwell.data.column_stats import EXAMPLE, ColumnStats, Occurrence
from shardwell.data.fields import Rows, read_rows
from shardwell.data.files import bad_data
from shardwell.data.formats import Format
from shardwell.data.layout import Layout, find_layout
from shardwell.data.schema import ASKED, RATINGS, Column, Roles, Schema, folded, rating_name
from shardwell.protocol.errors import InvalidInputError

_CURRENCY = r"[$€£¥%]"
_FORMATTED_NUMBER = re.compile(
    rf"-?{_CURRENCY} ?-?[\d,.]+[.,]\d+|-?[\d,.]+[.,]\d+\s?{_CURRENCY}"
    r"|-?\d{1,3}((,\d{3})+\.\d+|(\.\d{3})+,\d+|([\s']\d{3})+[.,]\d+|([\xa0\u202f]\d{3})+)"
)
_NEGATIVE_EXPONENT = re.compile(rb"-(?<=[eE]-)")  # the sign comes first, since it is rarer
_PROSE = re.compile(r"[\s:]")
_HEAD_ROWS = 256  # which often show that a column has words, and so spare a look at the others
_MANY_FRACTIONS = 100  # with no word among them, they show that a column is numeric
_FOOTER_CONTEXT = 100  # rows that a last one is compared with
_JOINED_IDS = re.compile(r"\[?\d+([,; ])[\d,; ]*\d]?|\['[^']*'([, ]).*|[^|^]+([|^])[^|^].*")


class Delimited(Format):
    """Every field of a column of ids is hashed with the column's name, even an empty one."""

    def _check_options(self) -> None:
        if self._given is not None or self._ids is True:
            raise InvalidInputError(
                "a table names its own columns: give label, numeric, categorical or ignore in "
                "place of slots, and a column's name as ids"
            )
        self._roles = self._roles._replace(line_id=self.id_name).lowered()
        self.id_name = self._roles.line_id
        self._layouts: dict[Path, Layout | None] = {}

    def collect_stats(self, numbers: Sequence[int], stats: ColumnStats) -> Iterator[None]:
        first_path, first = self._first()
        roles, features = self._roles_in(first), self._features(first)
        untyped = {name for name in features if name not in roles.typed}
        for number in numbers:
            if (layout := self._layout(path := self.files[number])) is None:
                continue
            if odd := set(self._features(layout)) ^ set(features):
                cause = f"it and {first_path} differ in column {min(odd)!r}"
                hint = ": only one has a header" * (bool(layout.header) != bool(first.header))
                raise bad_data(path, None, cause + hint)
            names = [*filter(None, [layout.label]), *features]
            is_needed = partial(_may_change_types, stats, untyped, layout)
            for rows, cells in self._blocks(path, layout, is_needed):
                if _may_be_likes(stats, layout) and cells("rating").has_any(b"23456789"):
                    stats.add("rating", "graded", Occurrence(number, 1))
                for name in names if rows.lines.size else ():
                    if name in untyped or not stats.get(name, EXAMPLE):
                        _count_value_kinds(stats, number, cells(name))
                yield
                if not untyped and not _may_be_likes(stats, layout):
                    break

    def infer_schema(self, stats: ColumnStats) -> None:
        path, layout = self._first()
        roles, features, doubts = self._roles_in(layout), self._features(layout), list[str]()
        named = [*sorted(roles.typed), *roles.ignore, self.id_name]
        self._require_columns(named, self._names(layout))
        if not features:
            raise bad_data(path, None, "it has no column to learn from")
        spare = 0  # what follows a separator at the end of every line
        while spare < layout.blanks and not stats.get(layout.columns[-1 - spare], EXAMPLE):
            spare += 1
        kept = layout.columns[: len(layout.columns) - spare]
        features = [name for name in features if name not in layout.columns[len(kept) :]]
        columns = []
        if (label := layout.label) is not None:
            slot = Slot(label, "float" if label in self._roles.numeric else "uint64", True)
            has_stars = layout.kind == RATINGS and stats.get(label, "graded")
            reading: schema.Reading = "rating" if has_stars else "label"
            reading = "amounts" if slot.type == "float" else reading
            columns.append(Column(slot, reading, stats.example(label)))
        folders = self._partition_counts.items()
        optional = {folded(name) for name, files in folders if files < len(self.files)}
        for name in features:
            is_amounts, is_untyped = name in roles.numeric, name not in roles.typed
            if is_untyped and not (is_amounts := self._holds_amounts(name, stats)):
                doubts += self._warnings(name, stats)
            example, separator = stats.example(name), roles.lists.get(name)
            slot = Slot(name, "float", True) if is_amounts else Slot(name)
            reading = "amounts" if is_amounts else "text"
            is_numbered = is_untyped and bool(example) and not stats.get(name, "word")
            columns.append(Column(slot, reading, example, separator, name in optional, is_numbered))
        order = [] if layout.header else kept
        left_out = {n: why for n, why in self._unused(layout).items() if n != self.id_name}
        self.schema = Schema("table", layout.kind, label, columns, order, left_out, doubts)

    def use_model_schema(self, model: Schema, *, is_scoring: bool = False) -> None:
        super().use_model_schema(model, is_scoring=is_scoring)
        self._layouts.clear()
        self._roles = self._roles._replace(line_id=None).lowered()
        if is_scoring and self.id_name is None and "id" in self._first()[1].columns:
            self.id_name = "id"

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        if (layout := self._layout(path)) is None:
            return
        sources = [(column, self._source(path, layout, column)) for column in self._columns(slots)]
        self.columns_seen.update(layout.columns)
        id_name = self.id_name and self.schema.match_key(self.id_name)
        if id_name not in (None, *layout.columns, *self._constants(path, layout)):
            raise bad_data(path, None, f"it has no column {self.id_name!r}")
        options = {"as_table": self.schema.format == "table", "needs_label": not self._is_scoring}
        footer = None
        for rows, cells in self._blocks(path, layout):
            self.empty_rows += rows.dropped
            if self._is_scoring and rows.lines.size:
                footer = _footer_in(path, rows)
            if layout.header and layout.label not in layout.columns:  # else the label is invalid
                _refuse_repeated_header(path, layout, rows)
            values = {
                column.slot: cells(name).values(column, **options) for column, name in sources
            }
            batch = Batch.of(values, rows.lines.astype(np.uint64))
            if id_name is not None:
                ids = cells(id_name) if self._is_scoring else cells(id_name).as_ids()
                batch = replace(batch, ids=ids.line_ids(may_be_empty=self._is_scoring))
            yield batch
        self.footers += filter(None, [footer])

    def _layout(self, path: Path) -> Layout | None:
        if path not in self._layouts:
            model = self.schema if self._has_model else None
            layout = find_layout(path, self._roles, self._partitions(path), model)
            self._layouts[path] = layout
            if layout and layout.may_match(first := self._first()[1]):
                self._layouts[path] = layout._replace(columns=first.columns)
        return self._layouts[path]

    def _first(self) -> tuple[Path, Layout]:
        for path in self.files:
            if (layout := self._layout(path)) is not None:
                return path, layout
        raise bad_data(self.files[0], None, "it is empty")

    def _constants(self, path: Path, layout: Layout) -> dict[str, str | None]:
        """Return the file's partition columns, under the names that its own columns would have."""
        has_ratings = self.schema.has_ratings if self._has_model else layout.kind == RATINGS
        alias = rating_name if has_ratings else str
        return {alias(folded(name)): value for name, value in self._partitions(path).items()}

    def _names(self, layout: Layout) -> list[str]:
        """Return the file's own columns, followed by the partition columns of all files."""
        alias = rating_name if layout.kind == RATINGS else str
        added = dict.fromkeys(alias(folded(name)) for name in self._partition_counts)
        return [*layout.columns, *(name for name in added if name not in layout.columns)]

    def _blocks(
        self, path: Path, layout: Layout, is_needed: Callable[[bytes], bool] = bool
    ) -> Iterator[tuple[Rows, Callable[..., Cells]]]:
        """Yield rows, with a function that gives their cells by name. Unknown ones are empty."""
        places = {name: place for place, name in reversed(list(enumerate(layout.columns)))}
        constants = self._constants(path, layout)

        def cells(rows: Rows, name: str) -> Cells:
            if name not in places:
                return Cells.repeated(path, name, rows.lines, constants.get(name))
            return Cells(path, name, rows.lines, rows.columns[places[name]], layout.separator)

        shape = layout.separator, len(layout.columns), layout.lines_before_rows
        for rows in read_rows(path, *shape, is_needed):
            yield rows, partial(cells, rows)

    def _source(self, path: Path, layout: Layout, column: Column) -> str | None:
        """Return the file's column that a slot is read from, if any."""
        if column.slot.name == self.label:
            if layout.label is None and (self._roles.label or not self._is_scoring):
                cause = f"it has no label column {self._roles.label or self.label!r}"
                raise bad_data(path, None, cause)
            return layout.label
        key = self.schema.match_key
        if (name := key(column.slot.name)) in map(key, self._roles.ignore):
            return None
        if not column.is_optional and name not in (*layout.columns, *self._constants(path, layout)):
            raise self._lacks(path, name)
        return name

    def _roles_in(self, layout: Layout) -> Roles:
        """Return the user's roles, completed by the types that the layout gives."""
        roles = self._roles
        if layout.kind == RATINGS:  # its columns may be named as in the header, too
            numeric, ids, ignore = ([*map(rating_name, names)] for names in roles[1:4])
            roles = roles._replace(numeric=numeric, categorical=ids, ignore=ignore)
        features = set(self._features(layout))
        types = {name: kind for name, kind in layout.types.items() if name in features}
        types = dict.fromkeys(schema.criteo_counts(layout.columns), "float") | types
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
        has_ratings, unused = layout.kind == RATINGS, {}
        ignored = [*self._roles.ignore, *filter(None, [self.id_name])]
        ignored, typed = [*map(rating_name, ignored)] if has_ratings else ignored, self._roles.typed
        for name in self._names(layout):
            why = schema.why_left_out(name, has_ratings=has_ratings)
            unused[name] = ASKED if name in ignored else None if name in typed else why
        return {name: why for name, why in unused.items() if why and name != layout.label}

    def _features(self, layout: Layout) -> list[str]:
        unused = self._unused(layout)
        return [name for name in self._names(layout) if name not in unused and name != layout.label]

    def _holds_amounts(self, name: str, stats: ColumnStats) -> bool:
        amount, word = stats.get(name, "amount"), stats.get(name, "word")
        if word is not None and amount is not None:
            raise self._mixed(name, amount, word)
        if word is not None and _FORMATTED_NUMBER.fullmatch(word.value):
            cause = f"{name} is {word.value!r}: write amounts plainly, or give --categorical {name}"
            raise bad_data(self.files[word.file], word.line, cause)
        return amount is not None

    def _warnings(self, name: str, stats: ColumnStats) -> Iterator[str]:
        if seen := stats.get(name, "rounded"):
            yield self._rounded(name, seen)
        if (seen := stats.get(name, "word")) and (ids := _JOINED_IDS.fullmatch(seen.value)):
            yield (
                f"{self._where(seen)}: {name} is {seen.value!r}, which is taken as one id. "
                f"If it is a list, give --list '{name}={ids[ids.lastindex or 0]}'"
            )


def _refuse_repeated_header(path: Path, layout: Layout, rows: Rows) -> None:
    """Files that were joined repeat it, perhaps after a byte order mark."""
    is_header = np.ones(rows.lines.size, np.bool_)
    for column, name in zip(rows.columns, layout.header, strict=False):
        forms = pa.array([name, f"\ufeff{name}", f'\ufeff"{name}"'])
        if not (is_header := is_header & np.asarray(pc.is_in(column, forms))).any():
            return
    raise bad_data(path, rows.lines[is_header.argmax()], "it repeats the header: remove it")


def _footer_in(path: Path, rows: Rows) -> str | None:
    """Describe a last row that has only prose in its first cell, unlike those before it."""
    if any(column[-1].as_py() for column in rows.columns[1:]):
        return None
    *before, last = rows.columns[0][-_FOOTER_CONTEXT:].to_pylist()
    is_odd = _PROSE.search(last) and not any(map(_PROSE.search, before))
    return f"{path}, line {rows.lines[-1]}: {last[:40]!r}" if is_odd else None


def _may_be_likes(stats: ColumnStats, layout: Layout) -> bool:
    return layout.kind == RATINGS and not stats.get("rating", "graded")


def _may_change_types(stats: ColumnStats, names: set[str], layout: Layout, block: bytes) -> bool:
    """Return false if the bytes show that the block has no fraction, and no first word."""
    has_mark = any(mark.encode() in block for mark in {".", ",", "+"} - {layout.separator})
    has_examples = all(stats.get(name, EXAMPLE) for name in names)
    if has_mark or not has_examples or _may_be_likes(stats, layout):
        return True
    if all(stats.get(name, "word") for name in names):
        return _NEGATIVE_EXPONENT.search(block) is not None
    return bool(block.translate(None, f"0123456789\n{layout.separator}".encode()))


def _count_value_kinds(stats: ColumnStats, file: int, cells: Cells) -> None:
    if not stats.get(cells.name, EXAMPLE) and cells.lines.size > _HEAD_ROWS:
        _count_value_kinds(stats, file, cells.take(np.arange(cells.lines.size) < _HEAD_ROWS))
    facts = {} if stats.get(cells.name, EXAMPLE) else {EXAMPLE: ~cells.is_missing}
    # A numeric column's odd cell, such as 1.2.3, may be left for the reading to report.
    word = stats.get(cells.name, "word")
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
