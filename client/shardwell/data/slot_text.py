"""MultiSlot, slot:value, feasign:slot, libsvm and libffm lines as batches."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwell.data.batch import NAME_LENGTH_MAX, SLOTS_MAX, Batch, Ragged, Slot, offsets_of
from shardwell.data.cells import ID_BYTES_MAX, Cells
from shardwell.data.column_stats import COLUMN, EXAMPLE, ColumnStats, Occurrence
from shardwell.data.detection import multislot_shape, sample
from shardwell.data.discovery import is_integer
from shardwell.data.files import bad_data
from shardwell.data.formats import Format
from shardwell.data.schema import ASKED, Column, Reading, Schema
from shardwell.data.text import text_blocks
from shardwell.data.tokens import FRACTION, WHOLE, Scanner, TokenArrays, Tokens
from shardwell.protocol.errors import InvalidInputError
from shardwell.runtime.jit import Bytes, Ints, IntsOut, Keys, KeysOut, VectorOut, Words, kernel

_LINE_ID = "ins_id"  # MultiSlot's, which has no name in the file
_CELLS_MAX = 1 << 20  # in one batch, however short the lines
_FLOAT, _DROPS_ZEROS, _LABEL = 1, 2, 4  # a column's traits, for `_arrange`
_UNUSED = -1
# What a scan counts for each slot. `pointed` is as 7.0, and `large` too large for a float32.
_FACTS = ("values", "fractions", "pointed", "large", "minus_ones", "zeros", "ones")
_VALUES, _FRACTIONS, _POINTED, _LARGE, _MINUS_ONES, _ZEROS, _ONES = range(len(_FACTS))
_FIRST, _COUNTS = len(_FACTS), len(_FACTS) + 1  # after those comes a slot's first token
_LINES = "", "lines"
_WEIGHTED = {"libsvm": ["label", "features"], "libffm": ["label"]}
_NO_LABEL = re.compile(rb"(?m)^(?=[ \t]*[^\s#:]+:)")


class SlotText(Format):
    """Text that has one instance on each line, as numbers between spaces."""

    def _open(self) -> None:
        form, model = self.format, self.schema if self._has_model else None
        self._names = _WEIGHTED.get(form, [])
        if self._roles.lists:
            raise InvalidInputError(f"lists are for tables: a slot of {form} data is one already")
        if form == "multislot":
            self._name_multislot_slots()
        elif self._roles.ids is True:
            raise InvalidInputError(f"in {form} data, ids must name the slot that has the line ids")
        is_hashed = model and any(column.reading in ("text", "rating") for column in model.columns)
        if is_hashed and self.schema.format in ("table", "parquet"):
            raise InvalidInputError(f"the model is of tables, and cannot read {form} data")
        if self._is_scoring and form == "slot:value" and self.id_name is None:
            words = (word for line in sample(self.files[0]) for word in line)
            self.id_name = "id" if any(word.startswith("id:") for word in words) else None

    def collect_stats(self, numbers: Iterable[int], stats: ColumnStats) -> Iterator[None]:
        """Count each slot's kinds of values. With known types, stop once all slots are seen."""
        given, scanner = self._roles.slots, Scanner(self.format, self._names)
        wanted = {*(given or ()), self.id_name} - {None}
        is_fixed = (given is not None and all(given.values())) or self.format == "libsvm"
        totals = np.zeros((SLOTS_MAX, _COUNTS), np.int64)
        for number, block in ((n, block) for n in numbers for block in text_blocks(self.files[n])):
            tokens = scanner.scan(self.files[number], block)
            unseen = np.flatnonzero(totals[: len(scanner.names), _VALUES] == 0)
            _count_value_kinds(tokens.slots, tokens.integers, tokens.kinds, totals.reshape(-1))
            stats.add(*_LINES, Occurrence(number, 0, times=tokens.lines.size))
            for slot in unseen[totals[unseen, _VALUES] > 0].tolist():
                token = totals[slot, _FIRST]
                example = Occurrence(number, tokens.line(token), tokens.value(token))
                stats.add(scanner.names[slot], EXAMPLE, example)
                stats.add(scanner.names[slot], COLUMN, Occurrence(number, slot))
            if is_fixed and wanted <= set(scanner.names):
                break
            yield
        for name, counts in zip(scanner.names, totals, strict=False):
            for fact, times in zip(_FACTS, counts[:_FIRST].tolist(), strict=True):
                stats.add(name, fact, Occurrence(0, 0, times=times))

    def infer_schema(self, stats: ColumnStats) -> None:
        if len(set(self._names)) < len(self._names):
            raise bad_data(self.files[0], None, "two of its slots have one name")
        names = list(dict.fromkeys(self._names + stats.names()))
        if long := [name for name in names if len(name) > NAME_LENGTH_MAX]:
            raise bad_data(self.files[0], None, f"the slot's name {long[0][:40]!r}... is too long")
        names.sort(key=lambda name: (1, len(name), name) if name.isdecimal() else (0,))
        added = {c.slot.name: c for c in self._partition_columns() if c.slot.name not in names}
        roles = self._resolved_roles(names := [*names, *added])
        left_out = {n: ASKED for n in names if n != self.id_name and roles.is_ignored(n)}
        names = [name for name in roles.slots or names if name != self.id_name]
        labels, columns = roles.labels(names), []
        binary = [name for name in names if _is_binary(stats, name)]
        if not labels and len(binary) == 1 and not (roles.slots or {}).get(binary[0]):
            labels = binary
        for name in (name for name in names if name not in left_out):
            counts = [stats.times(name, fact) for fact in _FACTS]
            is_float = bool(counts[_FRACTIONS] or (counts[_POINTED] and not counts[_LARGE]))
            is_float = name == "label" if self.format in _WEIGHTED else is_float
            slot = Slot(name, "float", True) if is_float else Slot(name, dense=name in labels)
            slot = roles.slot(name) or slot
            column = added.get(name) or Column(slot, "ids", stats.example(name))
            reading: Reading = "amounts" if slot.type == "float" else column.reading
            if [name] == labels and sum(counts[_MINUS_ONES:]) == counts[_VALUES]:
                reading = reading if name in roles.numeric else "label"
            columns.append(column.with_changes({"slot": slot, "reading": reading}))
        order = [name for name in self._names if name != _LINE_ID]
        label = labels[0] if len(labels) == 1 else None
        self.schema = Schema(self.format, self.format, label, columns, order, left_out)

    def read(self, path: Path, columns: Sequence[Column]) -> Iterator[Batch]:
        roles, names, is_unlabelled = self._roles, self._names, False
        places = {c.slot.name: n for n, c in enumerate(columns) if c.slot.name not in roles.ignore}
        if self._has_model:
            if self.format == "multislot" and roles.slots is None:
                names = self._model_slot_names(path)
            if roles.label and self.schema.label in places:
                places[roles.label] = places.pop(self.schema.label)
            starts = [line[0] for line in sample(path)] if self.format in _WEIGHTED else []
            if is_unlabelled := bool(starts) and all(":" in start for start in starts):
                places.pop("label", None)
        constants = {n: value for n, value in self._partitions(path).items() if n in places}
        scanner, slots = Scanner(self.format, names), tuple(column.slot for column in columns)
        traits = np.array([_traits(column, self.format) for column in columns], np.int64)
        for block in text_blocks(path):
            if is_unlabelled:
                block = block._replace(content=_NO_LABEL.sub(b"0 ", block.content))
            tokens = scanner.scan(path, block)
            if self._has_model and tokens.lines.size and places.keys().isdisjoint(scanner.names):
                raise bad_data(path, None, "it has none of the model's slots")
            targets = np.array([places.get(name, _UNUSED) for name in scanner.names], np.int64)
            added = {}
            for name in constants.keys() - scanner.names:  # a file's own slot goes first
                column = columns[places[name]]
                cell = Cells.repeated(path, name, np.zeros(1, np.int64), constants[name])
                added[column.slot] = cell.values(column, as_table=False, needs_label=False)
            for batch in self._batches(tokens, scanner.names, slots, targets, traits):
                yield _with_partitions(batch, added) if added else batch
        self._note_unknown_columns(path, scanner.names)

    def _partition_columns(self) -> Iterator[Column]:
        """Yield a column of ids for each: integers as they are, and other values hashed."""
        for name in self._partition_counts if self._roles.slots is None else ():
            values = [value for path in self.files if (value := self._partitions(path).get(name))]
            reading: Reading = "ids" if all(map(is_integer, values)) else "text"
            yield Column(Slot(name), reading, "".join(values[:1]))

    def _batches(
        self, tokens: Tokens, names: list[str], slots: tuple[Slot, ...], targets: Ints, traits: Ints
    ) -> Iterator[Batch]:
        """Yield a block's lines. `targets` has the place in `slots` of each of the `names`."""
        ids = None if self.id_name is None else self._line_ids(tokens, names)
        is_weighted = self.format in _WEIGHTED
        all_edges, step = np.append(0, tokens.ends), _CELLS_MAX // max(1, len(slots))
        for start in range(0, tokens.lines.size, step):
            lines, edges = slice(start, start + step), all_edges[start : start + step + 1]
            offsets = np.zeros((edges.size - 1) * len(slots) + 2, np.int64)
            words = np.empty(edges[-1] - edges[0], np.uint64)
            weights = np.empty(words.size * is_weighted, np.float32)
            if (bad := _arrange(tokens[2:], edges, targets, traits, offsets, words, weights)) >= 0:
                slot = slots[targets[tokens.slots[bad]]]
                wanted = "a 64-bit id: ignore the slot, or name it as ids, if it holds text"
                wanted = "a finite number" if slot.type == "float" else wanted
                raise tokens.error(bad, f"a value of slot {slot.name!r}", wanted)
            batch = Batch(slots, offsets[:-1], words, tokens.lines[lines].astype(np.uint64))
            own_ids = None if ids is None else ids[lines]
            yield replace(batch, weights=weights if is_weighted else None, ids=own_ids)

    def _line_ids(self, tokens: Tokens, names: list[str]) -> NDArray[np.bytes_]:
        own = np.flatnonzero(tokens.slots == [*names, self.id_name].index(self.id_name))
        counts = np.diff(np.searchsorted(own, tokens.ends), prepend=0)
        if (odd := np.flatnonzero(counts != 1)).size:
            cause = f"it has {counts[odd[0]]} values of {self.id_name!r}, its line id"
            raise bad_data(tokens.path, tokens.lines[odd[0]], cause)
        return tokens.texts(own, ID_BYTES_MAX)

    def _name_multislot_slots(self) -> None:
        given, ids = self._roles.slots, self._roles.ids
        lines = next(filter(None, map(sample, self.files)), [])
        groups, starts_with_id = multislot_shape(lines)
        first = given and next(iter(given.values()))
        if ids is None:
            ids = starts_with_id and not (first and first.type == "text")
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
        return [name for name in names if not (is_short and name == self.schema.label)]


def _traits(column: Column, form: str) -> int:
    is_float, is_label = column.slot.type == "float", column.reading == "label"
    drops_zeros = form == "multislot" and not column.slot.dense
    return _FLOAT * is_float + _DROPS_ZEROS * drops_zeros + _LABEL * is_label


def _is_binary(stats: ColumnStats, name: str) -> bool:
    """Return whether a slot is one 0 or 1 in every line, and not always the same."""
    values, zeros, ones = (stats.times(name, fact) for fact in ("values", "zeros", "ones"))
    return values == stats.times(*_LINES) == zeros + ones and 0 < ones < values


def _with_partitions(batch: Batch, values: Mapping[Slot, Ragged]) -> Batch:
    """Put one instance's `values` in the empty cells that every instance has for those slots."""
    added = Batch.of(values, batch.origins[:1]).with_slots(batch.slots)
    counts = np.tile(np.diff(added.offsets), len(batch))
    places = np.repeat(batch.offsets[:-1], counts)
    words = np.insert(batch.words, places, np.tile(added.words, len(batch)))
    weights = None if batch.weights is None else np.insert(batch.weights, places, 1)
    return replace(batch, offsets=batch.offsets + offsets_of(counts), words=words, weights=weights)


@kernel
def _count_value_kinds(slots: Words, integers: Keys, kinds: Bytes, totals: IntsOut) -> None:
    for i in range(slots.size):
        at = _COUNTS * slots[i]
        if not totals[at + _VALUES]:
            totals[at + _FIRST] = i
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
    tokens: TokenArrays,
    edges: Ints,
    targets: Ints,
    traits: Ints,
    offsets: IntsOut,
    words: KeysOut,
    weights: VectorOut,
) -> int:
    """Sort each line's values into cells. Return a token that does not suit its slot, or -1.

    It first counts them, and places them as they come. For most lines that is all.
    """
    _, _, slots, integers, reals, kinds, _ = tokens
    total = 0
    for line in range(edges.size - 1):
        cells, start, last, is_in_order = offsets[1 + line * traits.size :], total, 0, True
        for is_sorting in range(2):
            for i in range(np.uint64(edges[line]), np.uint64(edges[line + 1])):
                target = targets[slots[i]]
                if target == _UNUSED:
                    continue
                column, trait = np.uint64(target), traits[np.uint64(target)]
                is_float = trait & _FLOAT
                if kinds[i] > (FRACTION if is_float else WHOLE):
                    return int(np.int64(i))
                if trait & _DROPS_ZEROS and abs(reals[i]) < 1e-6:
                    continue
                place = np.uint64(cells[column] if is_sorting else total)
                words[place] = np.float64(reals[i]).view(np.uint64) if is_float else integers[i]
                if trait & _LABEL and kinds[i] <= WHOLE and np.int64(integers[i]) == -1:
                    words[place] = 0  # as in tables
                if weights.size:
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
