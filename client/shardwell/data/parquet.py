"""Parquet files' columns as slots."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardwell.data import schema
from shardwell.data.batch import Batch, Slot
from shardwell.data.cells import Cells
from shardwell.data.column_stats import COLUMN, EXAMPLE, ColumnStats, Occurrence
from shardwell.data.discovery import is_integer
from shardwell.data.files import bad_data
from shardwell.data.formats import Format
from shardwell.data.parquet_files import ParquetPart, is_list, is_text, open_parquet
from shardwell.data.parquet_values import as_doubles, as_text, flattened, values_of
from shardwell.data.schema import LABELS, Column, Reading, Roles, Schema, folded
from shardwell.protocol.errors import InvalidInputError

_EXAMPLE_ROWS = 256
_USABLE = "integer", "float", "text"  # facts about a column's type


class Parquet(Format):
    """Parquet files. A column's type comes from all files' schemas, and for floats the values."""

    def _open(self) -> None:
        if self._roles.ids is True:
            raise InvalidInputError("in Parquet data, ids must name the column with the line ids")
        if self._is_scoring and self.id_name is None:
            with open_parquet(self.files[0], {}) as part:
                self.id_name = next((name for name in part.types if name.lower() == "id"), None)

    def collect_stats(self, numbers: Iterable[int], stats: ColumnStats) -> Iterator[None]:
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
        roles = self._resolved_roles(names := self._merge_cases(stats))
        rating, counts = _rating(names, stats, roles), schema.criteo_counts(map(str.lower, names))
        roles = roles._replace(label=rating or roles.label)
        others = [name for name in names if name != self.id_name]
        left_out = {}
        for name in others:
            if why := roles.why_left_out(name, bool(rating)) or self._unusable(name, roles, stats):
                left_out[name] = why
        kept = [name for name in roles.slots or others if name not in left_out]
        labels, columns, doubts = roles.labels(kept), [], list[str]()
        for name in kept:
            is_count = name.lower() in counts and not stats.first(name, "text")
            if name == rating or is_count:
                slot = roles.slot(name) or Slot(name, "float" if is_count else "uint64", True)
            else:
                slot = roles.slot(name) or self._slot(name, stats, name in labels, doubts)
            reading = _reading_of(slot, stats)
            if [name] == labels and name not in roles.numeric:
                graded: Reading = "rating" if rating else reading
                reading = graded if stats.first(name, "graded") else "label"
                if reading == "text" and not roles.slot(name):  # numbers, as text or decimals
                    slot, reading = Slot(name, "float", True), "amounts"
            if reading in ("ids", "text") and (seen := stats.first(name, "rounded")):
                doubts.append(self._rounded(name, seen))
            example, is_optional = stats.example(name), stats.times(name, COLUMN) < len(self.files)
            columns.append(Column(slot, reading, example, roles.lists.get(name), is_optional))
        label = labels[0] if len(labels) == 1 else None
        self.schema = Schema("parquet", "Parquet", label, columns, [], left_out, doubts)
        self._key = schema.rating_name if self.schema.has_ratings else self._key

    def read(self, path: Path, columns: Sequence[Column]) -> Iterator[Batch]:
        as_table = self.schema.format == "table"
        with open_parquet(path, self._partitions(path)) as part:
            self._note_unknown_columns(path, part.types.keys() - part.partitions)
            sources, id_source = self._match_columns(path, columns, self._spellings(part.types))
            for start, frame in part.frames({id_source, *(name for _, name in sources)}):
                rows = np.arange(len(frame[id_source]), dtype=np.uint64) + (start + 1)
                values = {c.slot: values_of(path, rows, c, frame[n], as_table) for c, n in sources}
                batch = Batch.of(values, rows)
                if id_source:
                    cells = Cells(path, id_source, rows, as_text(frame[id_source]))
                    batch = replace(batch, ids=cells.line_ids(may_be_empty=self._is_scoring))
                yield batch

    def _scan_numbers(self, stats: ColumnStats, number: int, part: ParquetPart) -> Iterator[None]:
        """Read what may be the label, and each column of floats until it has a fraction."""
        roles = self._folded_roles
        decided = {*roles.numeric, *roles.ignore, *schema.criteo_counts(map(str.lower, part.types))}
        for name, kind in part.types.items():
            is_label = folded(name) in ([roles.label] if roles.label else [*LABELS, "rating"])
            facts_needed = _USABLE if is_label else ("float",)
            if folded(name) in decided or _fact_of(kind) not in facts_needed:
                continue
            for start, frame in part.frames([name]):
                if stats.first(name, "fraction") and not is_label:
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
        chosen = {n.lower(): n for n in sorted(names) if files[n.lower()] <= len(self.files)}
        for name in names:
            if (new := chosen.get(name.lower(), name)) != name:
                stats.merge({new: stats.pop(name)})
        return [name for name in names if name in stats]

    def _unusable(self, name: str, roles: Roles, stats: ColumnStats) -> str | None:
        """Return why a column gives no values, if so. Raise if the user has asked for it."""
        has_values = any(stats.first(name, fact) for fact in _USABLE)
        if has_values or roles.slot(name) or roles.labels([name]):
            return None
        why = "it has no values"
        if other := stats.first(name, "other"):
            why = f"it is {other.value}, which is neither ids nor amounts"
        if roles.slots:
            raise bad_data(self.files[0], None, f"{name}: {why}: give its type")
        return why

    def _slot(self, name: str, stats: ColumnStats, is_label: bool, doubts: list[str]) -> Slot:
        """Infer a slot's type, and add to `doubts` if that is a guess."""
        integer, floats, text = (stats.first(name, fact) for fact in _USABLE)
        if (fraction := stats.first(name, "fraction")) and text:
            raise self._mixed(name, fraction, text._replace(value=f"of type {text.value}"))
        if (other := stats.first(name, "other")) and (usable := integer or floats or text):
            cause = f"{name} is {other.value}, but {usable.value} in {self.files[usable.file]}"
            raise bad_data(self.files[other.file], None, f"{cause}: give --categorical or --ignore")
        is_ids = text or (not fraction and (integer or stats.first(name, "doubled")))
        if not floats or (is_ids and name.lower() not in LABELS):
            return Slot(name, dense=is_label or name.lower() in LABELS)
        if not (fraction or is_label or name.lower() in LABELS or stats.first(name, "decimal")):
            cause = f"{name} has only whole numbers, but as floats, so they are taken as amounts"
            doubts.append(f"{cause}. If they are ids, give --categorical {name}")
        return Slot(name, "float", True)


def _rating(names: list[str], stats: ColumnStats, roles: Roles) -> str | None:
    """Return the column of ratings, if those are the label."""
    lowered = {folded(name): name for name in names}
    if not schema.is_ratings(lowered, roles.label and folded(roles.label)):
        return None
    is_unwanted = roles.slot(name := lowered["rating"]) or roles.is_ignored(name)
    return None if is_unwanted or (stats.first(name, "off_scale") and not roles.label) else name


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


def _reading_of(slot: Slot, stats: ColumnStats) -> Reading:
    if slot.type == "float":
        return "amounts"
    is_hashed = any(stats.first(slot.name, fact) for fact in ("text", "other", "decimal"))
    return "text" if is_hashed else "ids"


def _find_examples(stats: ColumnStats, number: int, part: ParquetPart) -> None:
    usable = (name for name, kind in part.types.items() if _fact_of(kind) in _USABLE)
    names = [name for name in usable if not stats.first(name, EXAMPLE)]
    _, frame = next(part.frames(names, _EXAMPLE_ROWS) if names else iter(()), (0, {}))
    for name, column in frame.items():
        if len(values := flattened(column)[0]):
            stats.add(name, EXAMPLE, Occurrence(number, 1, str(values[0])[:40]))
