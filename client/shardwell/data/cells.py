"""A column of text, and its values as ids, amounts or labels."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwell.data import spelling
from shardwell.data.batch import Ragged, in_places, offsets_of
from shardwell.data.files import bad_data
from shardwell.data.schema import Column
from shardwell.data.spelling import FRACTION, INTEGER, KIND, MISSING, SCIENTIFIC, UNCLEAR
from shardwell.tables.hashing import hash_ids, hash_spans, text_spans

ID_BYTES_MAX = 256
AMOUNT_MAX = 3.4e38
_POSITIVE = spelling.short_words("1", "+1", "true", "yes")
_NEGATIVE = spelling.short_words("0", "-1", "false", "no")
TRUTHS = "true", "false"


@dataclass(frozen=True)
class Cells:
    """Cell `i` is `text[starts[i]:stops[i]]`, on `lines[i]` of a file with this `separator`."""

    path: Path
    name: str
    lines: NDArray[Any]
    text: NDArray[np.uint8]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    separator: str = ","

    @classmethod
    def of(cls, path: Path, name: str, lines: NDArray[Any], strings: pa.Array) -> "Cells":
        """A null is empty."""
        return cls(path, name, lines, *text_spans(strings))

    def __getitem__(self, cell: int) -> str:
        return self.text[self.starts[cell] : self.stops[cell]].tobytes().decode(errors="replace")

    @cached_property
    def spellings(self) -> NDArray[np.uint8]:
        found = np.empty(self.starts.size, np.uint8)
        decimal_marks = self.separator != ",", self.separator != ";"
        spelling.classify(self.text, self.starts, self.stops, *decimal_marks, found)
        return found

    def values(self, column: Column, *, is_tidied: bool, needs_label: bool = True) -> Ragged:
        """If it `is_tidied`, as a table's text is, 7.0 is the id 7 and an empty cell is an id."""
        cells, offsets = self, np.arange(self.starts.size + 1)
        if column.separator is not None:
            cells, offsets = self._split(column.separator)
        if column.reading == "text":
            is_present = (cells.stops > cells.starts) | (is_tidied and column.separator is None)
        else:
            is_needed = needs_label and column.reading in ("label", "rating")
            is_present = (cells.spellings > MISSING) | is_needed
        if not is_present.all():
            if column.reading == "amounts" and column.separator is not None:
                is_place = (cells.stops > cells.starts) | (not column.separator.isspace())
                amounts, offsets = cells.take(is_present).amounts(), offsets_of(is_place)[offsets]
                return in_places(amounts, is_present[is_place], offsets)
            cells, offsets = cells.take(is_present), offsets_of(is_present)[offsets]
        values: NDArray[Any]
        if column.reading == "text":
            cells = cells.as_ids() if is_tidied else cells
            values = hash_spans(column.slot.name.lower(), cells.text, cells.starts, cells.stops)
            if is_tidied and column.example.lower() in TRUTHS:
                cells.respell_truths(column, values)
        elif column.reading == "ids":
            values = cells.as_ids().integers()
        elif column.reading == "amounts":
            values = cells.amounts()
        else:
            values = cells.likes() if column.reading == "rating" else cells.as_ids().labels()
        return Ragged(values, offsets)

    def take(self, chosen: NDArray[Any]) -> "Cells":
        return replace(
            self, lines=self.lines[chosen], starts=self.starts[chosen], stops=self.stops[chosen]
        )

    def trimmed(self) -> "Cells":
        starts, stops = self.starts.copy(), self.stops.copy()
        spelling.trim(self.text, starts, stops)
        return replace(self, starts=starts, stops=stops)

    def as_ids(self) -> "Cells":
        """With whole numbers that were written as doubles made whole again."""
        stops = self.stops.copy()
        spelling.cut_decimals(self.text, self.spellings, stops)
        cells = replace(self, stops=stops)
        if not (chosen := np.flatnonzero(self.spellings & KIND == SCIENTIFIC)).size:
            return cells
        numbers = self.take(chosen)._doubles()  # noqa: SLF001
        is_exact = np.abs(numbers) < 2**53
        chosen, whole = chosen[is_exact], pa.array(numbers[is_exact].astype(np.int64))
        strings = pa.concat_arrays([cells.strings(), whole.cast(pa.large_string())])
        sources = np.arange(stops.size)
        sources[chosen] = stops.size + np.arange(chosen.size)
        return Cells.of(self.path, self.name, self.lines, strings.take(sources))

    def respell_truths(self, column: Column, keys: NDArray[np.uint64]) -> None:
        """Each program writes true and false in a letter case of its own: the example's counts."""
        example, words = column.example, self._words()
        spell = next((case for case in (str.upper, str.title) if case(example) == example), str)
        for truth in TRUTHS:
            keys[words == spelling.short_words(truth)] = hash_ids(
                column.slot.name.lower(), spell(truth)
            )

    def amounts(self) -> NDArray[np.float64]:
        found = self.spellings
        if self.separator == ";":
            wanted = "clear: with semicolons, a point or comma may set off thousands"
            self.require(found & UNCLEAR == 0, wanted)
        wanted = "a plain number (--categorical takes it as an id, and --list as a list)"
        self.require((found & (KIND | UNCLEAR) <= FRACTION) & (found >= INTEGER), wanted)
        numbers = self._doubles()
        self.require(np.abs(numbers) < AMOUNT_MAX, wanted)
        return numbers

    def labels(self) -> NDArray[np.uint64]:
        is_positive, is_negative = self._truths()
        self.require(is_positive | is_negative, "0 or 1")
        return is_positive.astype(np.uint64)

    def likes(self) -> NDArray[np.uint64]:
        wanted = "a rating from 0 to 5"
        self.require((self.spellings > MISSING) & (self.spellings & KIND <= FRACTION), wanted)
        ratings = self.amounts()
        self.require((ratings >= 0) & (ratings <= 5), wanted)
        return (ratings >= 4).astype(np.uint64)

    def integers(self) -> NDArray[np.uint64]:
        is_integer, (is_true, is_false) = self.spellings == INTEGER, self._truths()
        wanted = "a 64-bit integer, as this column's ids are"
        self.require((is_integer & (self.stops - self.starts <= 21)) | is_true | is_false, wanted)
        wide = self.take(is_integer).strings(as_numbers=True).cast(pa.decimal128(38))
        low, high = (
            np.frombuffer(wide.buffers()[1] or b"", np.int64)[: 2 * len(wide)].reshape(-1, 2).T
        )
        self.take(is_integer).require((high == 0) | ((high == -1) & (low < 0)), wanted)
        values = is_true.astype(np.uint64)
        values[is_integer] = low.view(np.uint64)
        return values

    def line_ids(self, *, may_be_empty: bool) -> NDArray[np.bytes_]:
        sizes = self.stops - self.starts
        if (odd := np.flatnonzero((sizes < (not may_be_empty)) | (sizes > ID_BYTES_MAX))).size:
            cause = f"its line id is empty, or over {ID_BYTES_MAX} bytes"
            raise bad_data(self.path, self.lines[odd[0]], cause)
        padded = np.zeros((sizes.size, sizes.max(initial=1)), np.uint8)
        padded[np.arange(padded.shape[1]) < sizes[:, None]] = self._joined(as_numbers=False)[0]
        return padded.view(f"S{padded.shape[1]}").reshape(-1)

    def strings(self, *, as_numbers: bool = False) -> pa.Array:
        joined, offsets = self._joined(as_numbers)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(joined)]
        return pa.Array.from_buffers(pa.large_string(), self.starts.size, buffers)

    def require(self, is_good: NDArray[np.bool_], wanted: str) -> None:
        if not is_good.all():
            bad = int(is_good.argmin())
            cause = f"{self.name} is {self[bad][:40]!r}, not {wanted}"
            raise bad_data(self.path, self.lines[bad], cause)

    def _joined(self, as_numbers: bool) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        offsets = offsets_of(self.stops - self.starts)
        joined = np.empty(offsets[-1], np.uint8)
        spelling.join(self.text, self.starts, self.stops, as_numbers, joined)
        return joined, offsets

    def _doubles(self) -> NDArray[np.float64]:
        return np.asarray(self.strings(as_numbers=True).cast(pa.float64()))

    def _words(self) -> NDArray[np.uint64]:
        words = np.empty(self.starts.size, np.uint64)
        spelling.pack_words(self.text, self.starts, self.stops, words)
        return words

    def _truths(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        words = self._words()
        return np.isin(words, _POSITIVE), np.isin(words, _NEGATIVE)

    def _split(self, separator: str) -> tuple["Cells", NDArray[np.int64]]:
        """Brackets around a list, as pandas and JSON write them, are no part of its values."""
        is_enclosed = self.stops - self.starts > 1
        firsts, lasts = self.text[self.starts[is_enclosed]], self.text[self.stops[is_enclosed] - 1]
        is_enclosed[is_enclosed.copy()] = (firsts == ord("[")) & (lasts == ord("]"))
        inner = replace(self, starts=self.starts + is_enclosed, stops=self.stops - is_enclosed)
        lists = pc.split_pattern(inner.strings(), separator)
        offsets = np.asarray(lists.offsets, np.int64)
        lines = np.repeat(self.lines, np.diff(offsets))
        pieces = Cells(self.path, self.name, lines, *text_spans(lists.flatten()), self.separator)
        return pieces.trimmed(), offsets
