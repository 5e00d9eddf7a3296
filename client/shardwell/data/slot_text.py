"""MultiSlot, slot:value, feasign:slot, libsvm and libffm lines as batches."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwell.data.batch import NAME_LENGTH_MAX, SLOTS_MAX, Batch, Slot
from shardwell.data.files import bad_data
from shardwell.data.formats import (
    ID_BYTES_MAX,
    Format,
    Given,
    as_given,
    multislot_shape,
    sample,
)
from shardwell.data.layout import LABELS, Roles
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
_SAMPLED_BLOCKS = 8
_FLOAT, _DROPS_ZEROS = 1, 2
_UNUSED = -1
_VALUES, _POINTS, _ZEROS, _ONES = range(4)  # what a survey counts for each slot


class SlotText(Format):
    def __init__(
        self,
        form: str,
        paths: Sequence[Path],
        given: Given | None,
        ids: bool | str | None,
        roles: Roles,
    ) -> None:
        self.description = self._form = form
        self._id_slot = ids if isinstance(ids, str) else None
        self._names = {"libsvm": ["label", "features"], "libffm": ["label"]}.get(form, [])
        if form == "multislot":
            self._name_the_groups(paths, given, ids)
        elif ids is True:
            raise InvalidInputError(f"in {form} data, ids must name the slot that has the line ids")
        found, binary = self._survey(paths, given)
        is_named = roles.label or any(slot.name.lower() in LABELS for slot in found)
        if not is_named and len(binary) == 1 and not (given or {}).get(binary[0]):
            roles = roles._replace(label=binary[0])
        self._settle(paths[0], [slot for slot in found if slot.name != self._id_slot], roles)

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        scanner, step = Scanner(self._form, self._names), _CELLS_MAX // max(1, len(slots))
        columns = {slot.name: column for column, slot in enumerate(slots)}
        drops_zeros = self._form == "multislot"
        traits = np.array(
            [
                _FLOAT * (s.type == "float") + _DROPS_ZEROS * (drops_zeros and not s.dense)
                for s in slots
            ],
            np.int64,
        )
        for block in text_blocks(path):
            tokens = scanner.scan(path, block)
            targets = np.array([columns.get(name, _UNUSED) for name in scanner.names], np.int64)
            ids = None if self._id_slot is None else self._ids(tokens, scanner.names)
            for start in range(0, tokens.lines.size, step):
                lines = slice(start, start + step)
                yield self._arrange(
                    tokens, lines, slots, targets, traits, None if ids is None else ids[lines]
                )

    def _arrange(
        self,
        tokens: Tokens,
        lines: slice,
        slots: tuple[Slot, ...],
        targets: NDArray[np.int64],
        traits: NDArray[np.int64],
        ids: NDArray[np.bytes_] | None,
    ) -> Batch:
        edges = np.append(tokens.ends[lines.start - 1] if lines.start else 0, tokens.ends[lines])
        count, is_weighted = edges[-1] - edges[0], self._form in ("libsvm", "libffm")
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
        return Batch(slots, offsets[:-1], words, origins, weights if is_weighted else None, ids)

    def _ids(self, tokens: Tokens, names: list[str]) -> NDArray[np.bytes_]:
        own = np.flatnonzero(tokens.slots == [*names, self._id_slot].index(self._id_slot))
        counts = np.diff(np.searchsorted(own, tokens.ends), prepend=0)
        if (odd := np.flatnonzero(counts != 1)).size:
            cause = f"it has {counts[odd[0]]} values of {self._id_slot!r}, its line id"
            raise bad_data(tokens.path, tokens.lines[odd[0]], cause)
        return tokens.texts(own, ID_BYTES_MAX)

    def _name_the_groups(
        self, paths: Sequence[Path], given: Given | None, ids: bool | str | None
    ) -> None:
        lines = next(filter(None, map(sample, paths)), [])
        groups, starts_with_id = (lines and multislot_shape(lines)) or (0, False)
        if ids is None:
            ids = starts_with_id and (
                given is None or getattr(next(iter(given.values())), "type", "") != "text"
            )
        if ids is True:
            self._names, self._id_slot = [_LINE_ID], _LINE_ID
        if given is None and not 0 < groups <= SLOTS_MAX:
            raise bad_data(
                paths[0], None, "its lines are not counts that are each followed by values"
            )
        own = range(groups - len(self._names)) if given is None else given
        self._names += map(str, own)

    def _survey(self, paths: Sequence[Path], given: Given | None) -> tuple[list[Slot], list[str]]:
        """The slots, and those that look like a label. It reads only until `given` ones are met."""
        wanted = {*(given or ()), self._id_slot} - {None}
        scanner, totals, lines = (
            Scanner(self._form, self._names),
            np.zeros((SLOTS_MAX, 4), np.int64),
            0,
        )
        is_fixed = (given is not None and all(given.values())) or self._form == "libsvm"
        # MultiSlot's lines all have the same slots, so the start of each file will do.
        most = _SAMPLED_BLOCKS // len(paths) + 1 if self._form == "multislot" else None
        for path, block in (
            (each, block) for each in paths for block in islice(text_blocks(each), most)
        ):
            tokens = scanner.scan(path, block)
            _tally(tokens.slots, tokens.integers, tokens.kinds, totals.reshape(-1))
            lines += tokens.lines.size
            if is_fixed and wanted <= set(scanner.names):
                break
        if unknown := [name for name in wanted if name not in scanner.names]:
            held = ", ".join(scanner.names[:30])
            raise bad_data(paths[0], None, f"no line has a slot {unknown[0]!r}, only {held}")
        if len(set(scanner.names)) < len(scanner.names):
            raise bad_data(paths[0], None, "two of its slots have one name")
        if long := [name for name in scanner.names if len(name) > NAME_LENGTH_MAX]:
            raise bad_data(paths[0], None, f"the slot's name {long[0][:40]!r}... is too long")
        found, binary = [], []
        for name, own in zip(scanner.names, totals.tolist(), strict=False):
            if own[_VALUES] == lines == own[_ZEROS] + own[_ONES] and 0 < own[_ONES] < lines:
                binary.append(name)
            if self._form in ("libsvm", "libffm"):
                found.append(Slot(name, "float", True) if name == "label" else Slot(name))
            else:
                is_float = own[_POINTS] > 0
                found.append(Slot(name, "float" if is_float else "uint64", is_float))
        found.sort(
            key=lambda slot: (1, len(slot.name), slot.name) if slot.name.isdecimal() else (0,)
        )
        return as_given(found, given), [name for name in binary if given is None or name in given]


@kernel
def _tally(slots: Words, integers: Keys, kinds: Bytes, totals: IntsOut) -> None:
    for i in range(slots.size):
        at, is_whole = 4 * slots[i], kinds[i] <= WHOLE
        totals[at + _VALUES] += 1
        totals[at + _POINTS] += kinds[i] == WHOLE or kinds[i] == FRACTION
        totals[at + _ZEROS] += is_whole and integers[i] == 0
        totals[at + _ONES] += is_whole and integers[i] == 1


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
    """Sorts each line's values into cells. Returns a token that does not suit its slot, or -1."""
    total = 0
    for line in range(edges.size - 1):
        cells = offsets[1 + line * traits.size :]
        for is_placing in range(2):  # first it counts
            for i in range(edges[line], edges[line + 1]):
                column = targets[slots[i]]
                if column == _UNUSED:
                    continue
                is_float = traits[column] & _FLOAT
                if kinds[i] > (FRACTION if is_float else WHOLE):
                    return i
                if traits[column] & _DROPS_ZEROS and abs(reals[i]) < 1e-6:
                    continue
                if is_placing:
                    words[cells[column]] = real_bits[i] if is_float else integers[i]
                    if is_weighted:
                        weights[cells[column]] = reals[i]
                cells[column] += 1
            for column in range(0 if is_placing else traits.size):
                cells[column], total = total, total + cells[column]
    return -1
