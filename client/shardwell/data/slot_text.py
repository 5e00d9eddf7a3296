"""MultiSlot, slot:value, feasign:slot, libsvm and libffm lines as batches."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwell.data.batch import NAME_LENGTH_MAX, SLOTS_MAX, Batch, Slot
from shardwell.data.cells import ID_BYTES_MAX, Cells
from shardwell.data.column_stats import COLUMN, EXAMPLE, ColumnStats, Occurrence
from shardwell.data.detection import multislot_shape, sample
from shardwell.data.discovery import is_integer
from shardwell.data.files import bad_data
from shardwell.data.formats import Format, as_given
from shardwell.data.schema import ASKED, LABELS, Column, Reading, Schema, folded
from shardwell.data.text import text_blocks
from shardwell.data.tokens import FRACTION, WHOLE, Scanner, Tokens
from shardwell.protocol.errors import InvalidInputError
from shardwell.runtime.jit import (
    Bytes,
    Doubles,
    Flag,
    Ints,
    IntsOut,
    Keys,
    KeysOut,
    VectorOut,
    Words,
    kernel,
)

_LINE_ID = "ins_id"  # MultiSlot's, which has no name in the file
_CELLS_MAX = 1 << 20  # in one batch, however short the lines
_FLOAT, _DROPS_ZEROS = 1, 2
_UNUSED = -1
# What a scan counts for each slot. `pointed` is as 7.0, and `large` too large for a float32.
_FACTS = ("values", "fractions", "pointed", "large", "minus_ones", "zeros", "ones")
_VALUES, _FRACTIONS, _POINTED, _LARGE, _MINUS_ONES, _ZEROS, _ONES, _COUNTS = range(len(_FACTS) + 1)
_LINES = "", "lines"
_WEIGHTED = {"libsvm": ["label", "features"], "libffm": ["label"]}
_NO_LABEL = re.compile(rb"(?m)^(?=[ \t]*[^\s#:]+:)")


class SlotText(Format):
    """Text that has one instance on each line, as numbers between spaces."""

    def _check_options(self) -> None:
        form = self.format
        self._names = _WEIGHTED.get(form, [])
        if self._roles.lists:
            raise InvalidInputError(f"lists are for tables: a slot of {form} data is one already")
        if form == "multislot":
            self._name_multislot_slots()
        elif self._ids is True:
            raise InvalidInputError(f"in {form} data, ids must name the slot that has the line ids")

    def collect_stats(self, numbers: Sequence[int], stats: ColumnStats) -> Iterator[None]:
        """Count each slot's kinds of values. With known types, stop once all slots are seen."""
        given, scanner = self._given, Scanner(self.format, self._names)
        wanted = {*(given or ()), self.id_name} - {None}
        is_fixed = (given is not None and all(given.values())) or self.format == "libsvm"
        totals, is_seen = np.zeros((SLOTS_MAX, _COUNTS), np.int64), np.zeros(SLOTS_MAX, np.bool_)
        blocks, named = ((n, block) for n in numbers for block in text_blocks(self.files[n])), 0
        for number, block in blocks:
            tokens = scanner.scan(self.files[number], block)
            _count_value_kinds(tokens.slots, tokens.integers, tokens.kinds, totals.reshape(-1))
            stats.add(*_LINES, Occurrence(number, 0, times=tokens.lines.size))
            for place in range(named, named := len(scanner.names)):
                stats.add(scanner.names[place], COLUMN, Occurrence(number, place))
            if (is_new := (totals[:, _VALUES] > 0) & ~is_seen).any():
                is_seen |= is_new
                own = np.flatnonzero(is_new[tokens.slots])
                for token in own[np.unique(tokens.slots[own], return_index=True)[1]]:
                    example = Occurrence(number, tokens.line(token), tokens.value(token))
                    stats.add(scanner.names[tokens.slots[token]], EXAMPLE, example)
            if is_fixed and wanted <= set(scanner.names):
                break
            yield
        for name, own in zip(scanner.names, totals[: len(scanner.names)].tolist(), strict=True):
            for fact, times in zip(_FACTS, own, strict=True):
                stats.add(name, fact, Occurrence(0, 0, times=times))

    def infer_schema(self, stats: ColumnStats) -> None:
        given, roles, first = self._given, self._roles, self.files[0]
        if len(set(self._names)) < len(self._names):
            raise bad_data(first, None, "two of its slots have one name")
        names, lines = list(dict.fromkeys(self._names + stats.names())), stats.times(*_LINES)
        if unknown := sorted({*(given or ()), *filter(None, [self.id_name])}.difference(names)):
            held = ", ".join(names[:30])
            raise bad_data(first, None, f"no line has a slot {unknown[0]!r}, only {held}")
        if long := [name for name in names if len(name) > NAME_LENGTH_MAX]:
            raise bad_data(first, None, f"the slot's name {long[0][:40]!r}... is too long")
        found, binary = [], []
        for name in names:
            own = [stats.times(name, fact) for fact in _FACTS]
            is_binary = own[_VALUES] == lines == own[_ZEROS] + own[_ONES] and 0 < own[_ONES] < lines
            if is_binary and (given is None or name in given):
                binary.append(name)
            if self.format in _WEIGHTED:
                is_float = name == "label"
            else:
                is_float = bool(own[_FRACTIONS] or (own[_POINTED] and not own[_LARGE]))
            found.append(Slot(name, "float" if is_float else "uint64", is_float))
        found.sort(key=lambda s: (1, len(s.name), s.name) if s.name.isdecimal() else (0,))
        found = [slot for slot in as_given(found, given) if slot.name != self.id_name]
        is_named = roles.label or any(
            n.lower() in LABELS for n in [*(s.name for s in found), *self._partition_counts]
        )
        if not is_named and len(binary) == 1 and not (given or {}).get(binary[0]):
            roles = roles._replace(label=binary[0])
        added = {c.slot.name: c for c in self._partition_columns() if c.slot.name not in names}
        label, slots, unused = self._with_roles([*found, *(c.slot for c in added.values())], roles)
        unlisted = [name for name in names if given and name not in given and name != self.id_name]
        columns = []
        for slot in slots:
            name = slot.name
            column = added.get(name) or Column(slot, "ids", stats.example(name))
            reading: Reading = "amounts" if slot.type == "float" else column.reading
            binary_values = sum(stats.times(name, fact) for fact in _FACTS[_MINUS_ONES:])
            if name == label and binary_values == stats.times(name, "values"):
                reading = reading if folded(name) in roles.lowered().numeric else "label"
            columns.append(column.with_changes({"slot": slot, "reading": reading}))
        order = [name for name in self._names if name != _LINE_ID]
        left_out = unused | dict.fromkeys(unlisted, ASKED)
        self.schema = Schema(self.format, self.format, label, columns, order, left_out)

    def use_model_schema(self, model: Schema, *, is_scoring: bool = False) -> None:
        super().use_model_schema(model, is_scoring=is_scoring)
        is_hashed = any(column.reading in ("text", "rating") for column in model.columns)
        if is_hashed and model.format in ("table", "parquet"):
            raise InvalidInputError(f"the model is of tables, and cannot read {self.format} data")
        met = {token.partition(":")[0] for line in sample(self.files[0]) for token in line}
        if is_scoring and self.format == "slot:value" and "id" in met:
            self.id_name = self.id_name or "id"

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        constants, columns = self._partitions(path), self._columns(slots)
        added = [c for c in columns if c.slot.name in constants.keys() - self._roles.ignore]
        for batch, names in self._read_lines(path, slots):
            for place in (n for n, column in enumerate(columns) if column.reading == "label"):
                _zero_negative_labels(batch, place)
            values = {
                column.slot: Cells.repeated(path, name, batch.origins, constants[name]).values(
                    column, as_table=False
                )
                for column in added
                if (name := column.slot.name) not in names
            }
            yield batch.with_values(values) if values else batch

    def _partition_columns(self) -> Iterator[Column]:
        """Yield a column of ids for each: integers as they are, and other values hashed."""
        for name in self._partition_counts if self._given is None else ():
            values = [value for path in self.files if (value := self._partitions(path).get(name))]
            reading: Reading = "ids" if all(map(is_integer, values)) else "text"
            yield Column(Slot(name), reading, "".join(values[:1]))

    def _read_lines(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[tuple[Batch, list[str]]]:
        """Yield batches, with the slots that the file has named so far."""
        roles, names = self._roles, self._names
        if self._has_model and self.format == "multislot" and self._given is None:
            names = self._model_slot_names(path)
        scanner, step = Scanner(self.format, names), _CELLS_MAX // max(1, len(slots))
        columns = {slot.name: column for column, slot in enumerate(slots)}
        is_unlabelled = False
        if self._has_model:
            columns = {name: n for name, n in columns.items() if name not in roles.ignore}
            if roles.label and self.label in columns:
                columns[roles.label] = columns.pop(self.label)
            starts = [line[0] for line in sample(path)] if self.format in _WEIGHTED else []
            if is_unlabelled := bool(starts) and all(":" in each for each in starts):
                columns.pop("label", None)
        drops_zeros = self.format == "multislot"
        traits = np.array(
            [
                _FLOAT * (s.type == "float") + _DROPS_ZEROS * (drops_zeros and not s.dense)
                for s in slots
            ],
            np.int64,
        )
        for block in text_blocks(path):
            if is_unlabelled:
                block = block._replace(content=_NO_LABEL.sub(b"0 ", block.content))
            tokens = scanner.scan(path, block)
            if self._has_model and tokens.lines.size and columns.keys().isdisjoint(scanner.names):
                raise bad_data(path, None, "it has none of the model's slots")
            self.columns_seen.update(scanner.names)
            targets = np.array([columns.get(name, _UNUSED) for name in scanner.names], np.int64)
            ids = None if self.id_name is None else self._line_ids(tokens, scanner.names)
            for start in range(0, tokens.lines.size, step):
                lines = slice(start, start + step)
                batch = self._arrange(tokens, lines, slots, targets, traits)
                yield replace(batch, ids=None if ids is None else ids[lines]), scanner.names

    def _arrange(
        self,
        tokens: Tokens,
        lines: slice,
        slots: tuple[Slot, ...],
        targets: NDArray[np.int64],
        traits: NDArray[np.int64],
    ) -> Batch:
        edges = np.append(tokens.ends[lines.start - 1] if lines.start else 0, tokens.ends[lines])
        count, is_weighted = edges[-1] - edges[0], self.format in _WEIGHTED
        offsets = np.zeros((edges.size - 1) * len(slots) + 2, np.int64)
        words, weights = np.empty(count, np.uint64), np.empty(count * is_weighted, np.float32)
        values = (
            tokens.slots,
            tokens.integers,
            tokens.reals,
            tokens.reals.view(np.uint64),
            tokens.kinds,
        )
        if (
            bad := _arrange(edges, *values, targets, traits, is_weighted, offsets, words, weights)
        ) >= 0:
            slot = slots[targets[tokens.slots[bad]]]
            wanted = (
                "a finite number"
                if slot.type == "float"
                else "a 64-bit id: ignore the slot, or name it as ids, if it holds text"
            )
            raise tokens.error(bad, f"a value of slot {slot.name!r}", wanted)
        origins = tokens.lines[lines].astype(np.uint64)
        return Batch(slots, offsets[:-1], words, origins, weights if is_weighted else None)

    def _line_ids(self, tokens: Tokens, names: list[str]) -> NDArray[np.bytes_]:
        own = np.flatnonzero(tokens.slots == [*names, self.id_name].index(self.id_name))
        counts = np.diff(np.searchsorted(own, tokens.ends), prepend=0)
        if (odd := np.flatnonzero(counts != 1)).size:
            cause = f"it has {counts[odd[0]]} values of {self.id_name!r}, its line id"
            raise bad_data(tokens.path, tokens.lines[odd[0]], cause)
        return tokens.texts(own, ID_BYTES_MAX)

    def _name_multislot_slots(self) -> None:
        given, ids = self._given, self._ids
        lines = next(filter(None, map(sample, self.files)), [])
        groups, starts_with_id = multislot_shape(lines)
        if ids is None:
            ids = starts_with_id and (
                given is None or getattr(next(iter(given.values())), "type", "") != "text"
            )
        if ids is True:
            self._names, self.id_name = [_LINE_ID], _LINE_ID
        if given is None and not 0 < groups <= SLOTS_MAX:
            cause = "its lines are not counts that are each followed by values"
            raise bad_data(self.files[0], None, cause)
        own = range(groups - len(self._names)) if given is None else given
        self._names = [*self._names, *map(str, own)]

    def _model_slot_names(self, path: Path) -> list[str]:
        """Name a file's slots. With one fewer than the model's files had, it lacks the label."""
        names = [*(self._names[:1] if self.id_name == _LINE_ID else ()), *self.schema.order]
        is_short = 0 < multislot_shape(sample(path))[0] == len(names) - 1
        return [name for name in names if not (is_short and name == self.label)]


def _zero_negative_labels(batch: Batch, place: int) -> None:
    """Make -1 the label 0, as it is in tables."""
    starts, stops = (batch.offsets[place + n :: len(batch.slots)][: len(batch)] for n in (0, 1))
    words = batch.words.view(np.float64 if batch.slots[place].type == "float" else np.int64)
    cells = starts[stops > starts]
    words[cells[words[cells] == -1]] = 0


@kernel
def _count_value_kinds(slots: Words, integers: Keys, kinds: Bytes, totals: IntsOut) -> None:
    for i in range(slots.size):
        at = _COUNTS * slots[i]
        totals[at + _VALUES] += 1
        if kinds[i] == FRACTION:
            totals[at + _FRACTIONS] += 1
        elif kinds[i] <= WHOLE:
            if kinds[i] == WHOLE:
                totals[at + _POINTED] += 1
            if -1 <= np.int64(integers[i]) <= 1:
                totals[at + _ZEROS + np.int64(integers[i])] += 1
            elif not -(1 << 24) <= np.int64(integers[i]) <= 1 << 24:
                totals[at + _LARGE] += 1


@kernel
def _arrange(
    edges: Ints,
    slots: Words,
    integers: Keys,
    reals: Doubles,
    real_bits: Keys,
    kinds: Bytes,
    targets: Ints,
    traits: Ints,
    is_weighted: Flag,
    offsets: IntsOut,
    words: KeysOut,
    weights: VectorOut,
) -> int:
    """Sorts each line's values into cells. Returns a token that does not suit its slot, or -1.

    It first counts them, and places them as they come. For most lines that is all.
    """
    total = 0
    for line in range(edges.size - 1):
        cells, start, last, is_in_order = offsets[1 + line * traits.size :], total, 0, True
        for is_sorting in range(2):
            for i in range(np.uint64(edges[line]), np.uint64(edges[line + 1])):
                target = targets[slots[i]]
                if target == _UNUSED:
                    continue
                column = np.uint64(target)
                is_float = traits[column] & _FLOAT
                if kinds[i] > (FRACTION if is_float else WHOLE):
                    return int(np.int64(i))
                if traits[column] & _DROPS_ZEROS and abs(reals[i]) < 1e-6:
                    continue
                place = np.uint64(cells[column] if is_sorting else total)
                words[place] = real_bits[i] if is_float else integers[i]
                if is_weighted:
                    weights[place] = reals[i]
                cells[column] += 1
                is_in_order &= last <= target
                total, last = total + 1 - is_sorting, target
            for slot in range(0 if is_sorting else traits.size):
                size = cells[slot]
                cells[slot], start = start + size * is_in_order, start + size
            if is_in_order:
                break
    return -1
