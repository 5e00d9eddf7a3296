"""Parquet files' columns as slots."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardwell.data import schema
from shardwell.data.batch import Batch, Slot
from shardwell.data.cells import Cells
from shardwell.data.column_stats import COLUMN, EXAMPLE, ColumnStats, Occurrence
from shardwell.data.discovery import is_integer
from shardwell.data.files import bad_data
from shardwell.data.formats import Format, as_given
from shardwell.data.parquet_files import ParquetPart, is_list, is_text, open_parquet
from shardwell.data.parquet_values import as_doubles, as_text, flattened, values_of
from shardwell.data.schema import ASKED, LABELS, Column, Reading, Schema
from shardwell.protocol.errors import InvalidInputError

types = pa.types
_EXAMPLE_ROWS = 256
_ABSENT = "\0"  # names no column, so it is read as nulls


class Parquet(Format):
    """Parquet files. A column's type comes from all files' schemas, and for floats the values."""

    def _check_options(self) -> None:
        if self._ids is True:
            raise InvalidInputError("in Parquet data, ids must name the column with the line ids")
        self._lowered = self._roles.lowered()

    def collect_stats(self, numbers: Sequence[int], stats: ColumnStats) -> Iterator[None]:
        for number in numbers:
            with open_parquet(path := self.files[number], self._partitions(path)) as part:
                for place, (name, kind) in enumerate(part.types.items()):
                    fact = _fact_of(kind)
                    fact = "integer" if is_integer(part.partitions.get(name) or "") else fact
                    stats.add(name, COLUMN, Occurrence(number, place))
                    stats.add(name, fact, Occurrence(number, 1, str(kind)))
                    if types.is_decimal(kind):
                        stats.add(name, "decimal", Occurrence(number, 1))
                _find_examples(stats, number, part)
                yield from self._scan_numbers(stats, number, part)
            yield

    def infer_schema(self, stats: ColumnStats) -> None:
        given, roles, doubts = self._given, self._lowered, []
        names = self._merge_cases(stats)
        self._require_columns([*(given or ()), self.id_name], names)
        named = {*roles.typed, *roles.ignore, roles.label}
        rating, counts = self._rating(names, stats), schema.criteo_counts(map(str.lower, names))
        unused = {name: ASKED for name in names if given and name not in given}
        for name in () if given else names:
            why = schema.why_left_out(name.lower(), has_ratings=bool(rating))
            unused |= {name: why} if why and not (name and name.lower() in named) else {}
        found, reasons = [], {}
        for name in names:
            if name in unused or (name == self.id_name and not given):
                continue
            is_untyped = name.lower() not in named and not (given or {}).get(name)
            slot = self._slot(name, stats, is_untyped)
            if name == rating or (name.lower() in counts and not stats.get(name, "text")):
                slot = Slot(name, "uint64" if name == rating else "float", True)
            elif is_untyped and slot.type == "float" and _may_be_ids(name, stats):
                doubts.append(
                    f"{name} has only whole numbers, but as floats, so they are taken as amounts. "
                    f"If they are ids, give --categorical {name}"
                )
            found.append(slot)
            if slot.type == "text" and is_untyped:
                other = stats.get(name, "other")
                reasons[name] = "it has no values"
                if other is not None:
                    reasons[name] = f"it is {other.value}, which is neither ids nor amounts"
                if given:
                    raise bad_data(self.files[0], None, f"{name}: {reasons[name]}: give its type")
        labelled = self._roles._replace(label=rating or self._roles.label)
        label, slots, ignored = self._with_roles(as_given(found, given), labelled)
        columns = []
        for slot in slots:
            name, reading = slot.name, _reading_of(slot, stats)
            if name == label and name.lower() not in roles.numeric:
                is_graded = stats.get(name, "graded")
                reading = "label" if not is_graded else "rating" if rating else reading
            if reading in ("ids", "text") and (seen := stats.get(name, "rounded")):
                doubts.append(self._rounded(name, seen))
            separator = roles.lists.get(name.lower())
            is_optional = stats.times(name, COLUMN) < len(self.files)
            columns.append(Column(slot, reading, stats.example(name), separator, is_optional))
        left_out = {n: why for n, why in (unused | ignored | reasons).items() if n != self.id_name}
        self.schema = Schema("parquet", "Parquet", label, columns, [], left_out, doubts)

    def use_model_schema(self, model: Schema, *, is_scoring: bool = False) -> None:
        super().use_model_schema(model, is_scoring=is_scoring)
        self._lowered = self._roles.lowered()
        if is_scoring and self.id_name is None:
            with open_parquet(self.files[0], {}) as part:
                self.id_name = next((name for name in part.types if name.lower() == "id"), None)

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        as_table = self.schema.format == "table"
        with open_parquet(path, self._partitions(path)) as part:
            self.columns_seen.update(part.types.keys() - part.partitions)
            key = self.schema.match_key
            find = {key(n): n for n in reversed(part.types)} | {n: n for n in part.types}
            id_name = self.id_name and find.get(self.id_name, find.get(key(self.id_name)))
            if self.id_name and id_name is None:
                raise bad_data(path, None, f"it has no column {self.id_name!r}")
            sources = {c: self._source(path, c, find) or _ABSENT for c in self._columns(slots)}
            for start, frame in part.frames({*sources.values(), id_name or _ABSENT}):
                rows = np.arange(len(frame[id_name or _ABSENT]), dtype=np.uint64) + (start + 1)
                values = {
                    column.slot: values_of(path, rows, column, frame[name], as_table=as_table)
                    for column, name in sources.items()
                }
                batch = Batch.of(values, rows)
                if id_name:
                    cells = Cells(path, id_name, rows, as_text(frame[id_name]))
                    batch = replace(batch, ids=cells.line_ids(may_be_empty=self._is_scoring))
                yield batch

    def _source(self, path: Path, column: Column, find: Mapping[str, str]) -> str | None:
        """Return the file's column that a slot is read from, if any."""
        name, is_label = column.slot.name, column.slot.name == self.label
        if self._has_model and name.lower() in self._lowered.ignore:
            return None
        if is_label and self._has_model and self._roles.label:
            name, is_label = self._roles.label, False
        found = find.get(name, find.get(self.schema.match_key(name)))
        if found is None and not (column.is_optional or (is_label and self._is_scoring)):
            raise self._lacks(path, name)
        return found

    def _rating(self, names: list[str], stats: ColumnStats) -> str | None:
        """Return the column of ratings, if those are the label."""
        roles, lowered = self._lowered, {name.lower(): name for name in names}
        if not schema.is_ratings(lowered, roles.label) or "rating" in (*roles.typed, *roles.ignore):
            return None
        name = lowered["rating"]
        is_unwanted = self._given and (name not in self._given or self._given[name])
        return None if is_unwanted or (stats.get(name, "off_scale") and not roles.label) else name

    def _scan_numbers(self, stats: ColumnStats, number: int, part: ParquetPart) -> Iterator[None]:
        """Read what may be the label, and each column of floats until it has a fraction."""
        roles = self._lowered
        decided = {*roles.numeric, *roles.ignore, *schema.criteo_counts(map(str.lower, part.types))}
        for name, kind in part.types.items():
            is_label = name.lower() in ([roles.label] if roles.label else [*LABELS, "rating"])
            facts_needed = ("integer", "float", "text") if is_label else ("float",)
            if name.lower() in decided or _fact_of(kind) not in facts_needed:
                continue
            for start, frame in part.frames([name]):
                if stats.get(name, "fraction") and not is_label:
                    break
                array, offsets = flattened(frame[name])
                numbers, facts = as_doubles(array), {}
                if _fact_of(kind) == "float":
                    facts["fraction"] = numbers != np.floor(numbers)
                    facts["rounded"] = abs(numbers) >= 2**53
                if kind == pa.float64():  # which is what pandas makes of integers with gaps
                    facts["doubled"] = (abs(numbers) > 2**24) | (numbers.size < len(frame[name]))
                if is_label:
                    facts["graded"] = ~np.isin(numbers, (-1, 0, 1)) & ~np.isnan(numbers)
                    facts["off_scale"] = ~((numbers >= -1) & (numbers <= 5))
                for fact, holds in facts.items():
                    if holds.any():
                        row = start + int(np.searchsorted(offsets, at := holds.argmax(), "right"))
                        stats.add(name, fact, Occurrence(number, row, str(numbers[at])))
                yield

    def _merge_cases(self, stats: ColumnStats) -> list[str]:
        """Merge columns of different files whose names differ only in case. Return the names."""
        names, files = stats.names(), Counter[str]()
        for name in names:
            files[name.lower()] += stats.times(name, COLUMN)
        chosen = {name.lower(): name for name in sorted(names)}
        renamed = {
            name: chosen[name.lower()]
            for name in names
            if name != chosen[name.lower()] and files[name.lower()] <= len(self.files)
        }
        stats.add_lists([renamed[n], *rest] for n, *rest in stats.as_lists() if n in renamed)
        return [name for name in names if name not in renamed]

    def _slot(self, name: str, stats: ColumnStats, is_untyped: bool) -> Slot:
        integer, floats, text, other, fraction, doubled = (
            stats.get(name, fact)
            for fact in ("integer", "float", "text", "other", "fraction", "doubled")
        )
        if is_untyped and text and fraction:
            raise self._mixed(name, fraction, text._replace(value=f"of type {text.value}"))
        if is_untyped and other and (usable := integer or floats or text):
            cause = f"{name} is {other.value}, but {usable.value} in {self.files[usable.file]}"
            raise bad_data(self.files[other.file], None, f"{cause}: give --categorical or --ignore")
        if not (integer or floats or text):
            return Slot(name, "text")
        if name.lower() in LABELS:
            return Slot(name, "float" if floats else "uint64", True)
        is_whole = not fraction and (integer or doubled)
        is_amounts = not text and floats and not is_whole
        return Slot(name, "float", True) if is_amounts else Slot(name)


def _fact_of(kind: pa.DataType) -> str:
    kind = kind.value_type if is_list(kind) else kind
    kind = kind.value_type if types.is_dictionary(kind) else kind
    if types.is_integer(kind) or types.is_boolean(kind):
        return "integer"
    # Warehouses write ids as decimals without a fraction, which may be wider than 64 bits.
    if is_text(kind) or (types.is_decimal(kind) and kind.scale == 0 and kind.precision > 7):
        return "text"
    if types.is_floating(kind) or types.is_decimal(kind):
        return "float"
    return "null" if types.is_null(kind) else "other"


def _may_be_ids(name: str, stats: ColumnStats) -> bool:
    is_number = stats.get(name, "fraction") or stats.get(name, "decimal")
    return not (is_number or name.lower() in LABELS)


def _reading_of(slot: Slot, stats: ColumnStats) -> Reading:
    if slot.type == "float":
        return "amounts"
    is_hashed = any(stats.get(slot.name, fact) for fact in ("text", "other", "decimal"))
    return "text" if is_hashed else "ids"


def _find_examples(stats: ColumnStats, number: int, part: ParquetPart) -> None:
    usable = (name for name, kind in part.types.items() if _fact_of(kind) not in ("null", "other"))
    names = [name for name in usable if not stats.get(name, EXAMPLE)]
    _, frame = next(part.frames(names, _EXAMPLE_ROWS) if names else iter(()), (0, {}))
    for name, column in frame.items():
        if len(values := flattened(column)[0]):
            stats.add(name, EXAMPLE, Occurrence(number, 1, str(values[0])[:40]))
