"""Parquet files' columns as slots."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardwell.data.batch import Batch, Slot
from shardwell.data.cells import Cells
from shardwell.data.files import bad_data
from shardwell.data.findings import COLUMN, EXAMPLE, Findings, Sighting
from shardwell.data.formats import Files, Format, Given, as_given
from shardwell.data.layout import LABELS, rating_name
from shardwell.data.parquet_files import (
    frames,
    is_list,
    is_text,
    open_parquet,
    partitions,
    types_of,
)
from shardwell.data.parquet_values import as_text, flattened, values_of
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

types = pa.types
_EXAMPLE_ROWS = 256
_COUNT = re.compile(r"[iI]\d+")  # as in Criteo's header


class Parquet(Format):
    """The facts of a column are its type in each file, and for floats, what values they have."""

    def __init__(
        self,
        form: FormatName,
        files: Files,
        given: Given | None,
        ids: bool | str | None,
        roles: Roles,
    ) -> None:
        if ids is True:
            raise InvalidInputError(
                "in Parquet data, ids must name the column that has the line ids"
            )
        super().__init__(form, files, given, ids, roles)
        self._lowered = roles.lowered()

    def survey(self, numbers: Sequence[int], findings: Findings) -> Iterator[None]:
        for number in numbers:
            path = self.files[number]
            with open_parquet(path) as file:
                held = types_of(file)
                added = partitions(path.parent.relative_to(self._roots[path]))
                for place, name in enumerate(dict.fromkeys([*held, *added])):
                    findings.add(name, COLUMN, Sighting(number, place))
                for name, kind in held.items():
                    findings.add(name, _fact_of(kind), Sighting(number, 1, str(kind)))
                    if types.is_decimal(kind):
                        findings.add(name, "decimal", Sighting(number, 1))
                for name, value in added.items():
                    if name not in held and value is not None:
                        fact = "integer" if re.fullmatch(r"-?\d{1,18}", value) else "text"
                        findings.add(name, fact, Sighting(number, 1, value))
                        findings.add(name, EXAMPLE, Sighting(number, 1, value))
                _find_examples(findings, number, file)
                yield from self._survey_floats(findings, number, file)
            yield

    def settle(self, findings: Findings) -> None:
        given, roles, doubts = self._given, self._lowered, []
        names = self._merge_cases(findings)
        for name in [*(given or ()), self.id_name]:
            if name is not None and name not in names:
                cause = f"it has no column {name!r}, only {', '.join(names)}"
                raise bad_data(self.files[0], None, cause)
        named = {*roles.typed, *roles.ignore, roles.label}
        unused = {name: ASKED for name in names if given and name not in given}
        if not given:
            unused |= {n: ROW_NUMBER for n in names if not n or n.startswith("__index")}
            unused |= {name: ROW_ID for name in names if name.lower() in {"id"} - named}
        found, reasons = [], {}
        for name in names:
            if name in unused or (name == self.id_name and not given):
                continue
            is_open = name.lower() not in named and not (given or {}).get(name)
            found.append(slot := self._slot(name, findings, is_open))
            if is_open and slot.type == "float" and _may_be_ids(name, findings):
                doubts.append(
                    f"{name} has only whole numbers, but as floats, so they are taken as amounts. "
                    f"If they are ids, give --categorical {name}"
                )
            if slot.type == "text" and is_open:
                other = findings.get(name, "other")
                reasons[name] = "it has no values"
                if other is not None:
                    reasons[name] = f"it is {other.value}, which is neither ids nor amounts"
                if given:
                    raise bad_data(self.files[0], None, f"{name}: {reasons[name]}: give its type")
        label, slots, ignored = self._with_roles(as_given(found, given), self._roles)
        columns = []
        for slot in slots:
            name, reading = slot.name, _reading_of(slot, label, findings)
            if reading in ("ids", "text") and (seen := findings.get(name, "rounded")):
                doubts.append(self._rounded(name, seen))
            separator = roles.lists.get(name.lower())
            is_optional = findings.times(name, COLUMN) < len(self.files)
            columns.append(Column(slot, reading, findings.example(name), separator, is_optional))
        left_out = {n: why for n, why in (unused | ignored | reasons).items() if n != self.id_name}
        self.schema = Schema("parquet", "Parquet", label, columns, [], left_out, doubts)

    def adopt(self, model: Schema, *, is_scoring: bool = False) -> None:
        super().adopt(model, is_scoring=is_scoring)
        self._lowered = self._roles.lowered()
        if is_scoring and self.id_name is None:
            with open_parquet(self.files[0]) as file:
                self.id_name = next((name for name in types_of(file) if name.lower() == "id"), None)

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        # A model's column may come from a folder above the one that is given now.
        folder = (
            path.absolute().parent
            if self._is_adopted
            else path.parent.relative_to(self._roots[path])
        )
        with open_parquet(path) as file:
            held, added, first = types_of(file), partitions(folder), 1
            find = self._finder([*added, *held])
            self.columns_met.update(held, partitions(path.parent.relative_to(self._roots[path])))
            id_name = self.id_name and find.get(self.id_name, find.get(self.id_name.lower()))
            if self.id_name and id_name is None:
                raise bad_data(path, None, f"it has no column {self.id_name!r}")
            sources = [(each, self._source(path, each, find)) for each in self._columns(slots)]
            wanted = dict.fromkeys([*(name for _, name in sources), id_name])
            is_tidied = self.schema.format == "table"
            for frame in frames(file, [name for name in wanted if name in held] or list(held)[:1]):
                rows = np.arange(first, first := first + len(frame), dtype=np.uint64)
                arrays = {
                    name: frame[name]
                    if name in held
                    else pa.repeat(pa.scalar(added.get(name or ""), pa.string()), rows.size)
                    for name in wanted
                }
                values = {
                    column.slot: values_of(path, rows, column, arrays[name], is_tidied=is_tidied)
                    for column, name in sources
                }
                batch = Batch.of(values, rows)
                if id_name:
                    cells = Cells.of(path, id_name, rows, as_text(arrays[id_name]))
                    batch = replace(batch, ids=cells.line_ids(may_be_empty=self._is_scoring))
                yield batch

    def _finder(self, names: list[str]) -> dict[str, str]:
        """A file's columns by their names, and by those in lower case."""
        find = {name.lower(): name for name in names}
        if self.schema.has_ratings:
            find = {rating_name(key): name for key, name in find.items()} | find
        return find | {name: name for name in names}

    def _source(self, path: Path, column: Column, find: Mapping[str, str]) -> str | None:
        """The file's column that a slot is read from, if any."""
        name, is_label = column.slot.name, column.slot.name == self.label
        if self._is_adopted and name.lower() in self._lowered.ignore:
            return None
        if is_label and self._is_adopted and self._roles.label:
            name, is_label = self._roles.label, False
        found = find.get(name, find.get(name.lower()))
        if found is None and not (column.is_optional or (is_label and self._is_scoring)):
            raise self._lacks(path, name)
        return found

    def _survey_floats(self, findings: Findings, number: int, file: Any) -> Iterator[None]:
        """It reads a column only until it has met a fraction."""
        decided = {*self._lowered.numeric, *self._lowered.ignore}
        for name, kind in types_of(file).items():
            is_open = name.lower() not in decided and not _COUNT.fullmatch(name)
            first = 1
            for frame in frames(file, [name]) if is_open and _fact_of(kind) == "float" else ():
                if findings.get(name, "fraction"):
                    break
                array, offsets = flattened(frame[name])
                numbers = np.asarray(array.cast(pa.float64()))
                facts = {"fraction": numbers != np.floor(numbers), "rounded": abs(numbers) >= 2**53}
                if kind == pa.float64():  # which is what pandas makes of integers with gaps
                    facts["doubled"] = (abs(numbers) > 2**24) | (numbers.size < len(frame))
                for fact, holds in facts.items():
                    if holds.any():
                        row = (
                            first + int(np.searchsorted(offsets, at := holds.argmax(), "right")) - 1
                        )
                        findings.add(name, fact, Sighting(number, row, str(numbers[at])))
                first += len(frame)
                yield

    def _merge_cases(self, findings: Findings) -> list[str]:
        """Columns of different files whose names differ only in letter case are one."""
        names, files = findings.names(), Counter[str]()
        for name in names:
            files[name.lower()] += findings.times(name, COLUMN)
        chosen = {name.lower(): name for name in sorted(names)}
        renamed = {
            name: chosen[name.lower()]
            for name in names
            if name != chosen[name.lower()] and files[name.lower()] <= len(self.files)
        }
        findings.add_lists([renamed[n], *rest] for n, *rest in findings.as_lists() if n in renamed)
        return [name for name in names if name not in renamed]

    def _slot(self, name: str, findings: Findings, is_open: bool) -> Slot:
        integer, floats, text, other, fraction, doubled = (
            findings.get(name, fact)
            for fact in ("integer", "float", "text", "other", "fraction", "doubled")
        )
        if is_open and text and fraction:
            raise self._mixed(name, fraction, text._replace(value=f"of type {text.value}"))
        if is_open and other and (usable := integer or floats or text):
            cause = f"{name} is {other.value}, but {usable.value} in {self.files[usable.file]}"
            raise bad_data(self.files[other.file], None, f"{cause}: give --categorical or --ignore")
        if not (integer or floats or text):
            return Slot(name, "text")
        if name.lower() in LABELS:
            return Slot(name, "float" if floats else "uint64", True)
        is_whole = not fraction and (integer or doubled)
        is_amounts = not text and (_COUNT.fullmatch(name) or (floats and not is_whole))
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


def _may_be_ids(name: str, findings: Findings) -> bool:
    is_known = name.lower() in LABELS or _COUNT.fullmatch(name)
    return not (is_known or findings.get(name, "fraction") or findings.get(name, "decimal"))


def _reading_of(slot: Slot, label: str | None, findings: Findings) -> Reading:
    if slot.name == label:
        return "label"
    if slot.type == "float":
        return "amounts"
    is_hashed = any(findings.get(slot.name, fact) for fact in ("text", "other", "decimal"))
    return "text" if is_hashed else "ids"


def _find_examples(findings: Findings, number: int, file: Any) -> None:
    names = [
        name
        for name, kind in types_of(file).items()
        if _fact_of(kind) not in ("null", "other") and not findings.get(name, EXAMPLE)
    ]
    batches = file.iter_batches(_EXAMPLE_ROWS, columns=names, use_threads=False) if names else ()
    for name in names if (frame := next(iter(batches), None)) is not None else ():
        assert frame is not None
        if len(values := flattened(frame[name])[0]):
            findings.add(name, EXAMPLE, Sighting(number, 1, str(values[0])[:40]))
