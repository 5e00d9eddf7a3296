"""Converts a column of text to ids, numbers or labels, with `pyarrow.compute`."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwell.data.batch import Mask, Offsets, Ragged, offsets_of, without_missing
from shardwell.data.files import bad_data
from shardwell.data.schema import Column
from shardwell.data.text import padded_texts
from shardwell.tables.hashing import hash_column, hash_ids, text_spans

ID_BYTES_MAX = 256
NUMBER_MAX = 3.4e38
NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
MISSING_MARKS = ["", *r"na n/a nan -nan null none \n #n/a #na <na> ? - .".split()]  # noqa: SIM905
BOOLEANS = "true", "false"
POSITIVE, NEGATIVE = ["1", "+1", "true", "yes"], ["0", "-1", "false", "no"]
# The two ways in which programs write an id that became a double: 7.0 and 7e+00.
_DECIMAL_ID = r"^-?\d+(\.0+|,00?)$"
_SCIENTIFIC_ID = r"^-?\d([.,]\d+)?[eE]\+\d+$"


def lengths_of(strings: pa.Array) -> NDArray[np.int64]:
    return np.asarray(pc.binary_length(strings))


def trimmed(strings: pa.Array) -> pa.Array:
    # As signed bytes, both white space and all that is not ASCII are at most a space.
    may_have_spaces = np.frombuffer(strings.buffers()[2] or b"", np.int8).min(initial=127) <= 32
    return pc.utf8_trim_whitespace(strings) if may_have_spaces else strings


@dataclass(frozen=True)
class Cells:
    """Strings with no nulls, on these `lines` of a file whose fields have this `separator`.

    `require` and `as_labels` also work on Parquet's numbers.
    """

    path: Path
    name: str
    lines: NDArray[Any]
    strings: pa.Array
    separator: str = ","

    @classmethod
    def repeated(cls, path: Path, name: str, lines: NDArray[Any], value: str | None) -> "Cells":
        return cls(path, name, lines, pa.repeat(value or "", lines.size).cast(pa.large_string()))

    def __getitem__(self, cell: int) -> str:
        return str(self.strings[cell].as_py())

    def take(self, chosen: Mask) -> "Cells":
        if chosen.all():
            return self
        return replace(self, lines=self.lines[chosen], strings=self.strings.filter(chosen))

    @cached_property
    def _text(self) -> bytes:
        return bytes(self.strings.buffers()[2] or b"")

    def has_any(self, characters: bytes) -> bool:
        """Return whether any cell has one of these. It is far quicker than a pattern."""
        return any(character in self._text for character in characters)

    def has_only_digits(self, *, and_signs: bool) -> bool:
        """Return whether all bytes are digits, or with `and_signs` also one of `-./`."""
        text, lowest = np.frombuffer(self._text, np.uint8), ord("-" if and_signs else "0")
        return bool(text.min(initial=255) >= lowest and text.max(initial=0) <= ord("9"))

    def has_only_whole_doubles(self) -> bool:
        """Return whether each cell is empty, or like pandas's `7.0` with at most 15 digits."""
        text, starts, stops = text_spans(self.strings)
        if not self._text.endswith(b".0") or text.max() > ord("9"):
            return False
        if not (is_filled := stops > starts).all():
            starts, stops = starts[is_filled], stops[is_filled]
        sizes, points = stops - starts, stops - 2
        if not (sizes.size and sizes.min() > 2 and sizes.max() <= 17):
            return False
        fits = (text.take(points) == ord(".")) & (text[1:].take(points) == ord("0"))
        return bool(fits.all() and np.count_nonzero(text < ord("0")) == points.size)

    def matches(self, pattern: str) -> Mask:
        return np.asarray(pc.match_substring_regex(self.strings, pattern))

    def is_in(self, words: list[str]) -> Mask:
        return np.asarray(pc.is_in(pc.ascii_lower(self.strings), pa.array(words)))

    @cached_property
    def is_missing(self) -> Mask:
        lengths = lengths_of(self.strings)
        is_missing: Mask = lengths == 0
        if self.has_any(b"nN?-.") and (is_short := (lengths <= 4) & ~is_missing).any():
            is_missing[is_short] = self.take(is_short).is_in(MISSING_MARKS)
        return is_missing

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        """Each cell as a double, or NaN if it is no number. A comma counts as a decimal point."""
        strings = self.take(is_present := ~self.is_missing).strings
        strings = pc.replace_substring(strings, ",", ".") if self.has_any(b",") else strings
        numbers = np.full(self.lines.size, np.nan)
        try:
            strings[:16].cast(pa.float64())  # a cast that fails takes long for each word
            numbers[is_present] = strings.cast(pa.float64())
        except pa.ArrowInvalid:
            is_number = pc.match_substring_regex(strings, f"(?i)^({NUMBER}|[+-]?inf(inity)?)$")
            is_present[is_present.copy()] = is_number
            numbers[is_present] = strings.filter(is_number).cast(pa.float64())
        return numbers

    def is_fraction(self) -> Mask:
        """Mark the fractions. `1.5E3` counts as one, and `3e8141`, which may be hex, does not."""
        is_fraction: Mask = self.numbers > np.floor(self.numbers)
        if self.has_any(b"eE") and (is_whole := ~is_fraction & ~np.isnan(self.numbers)).any():
            is_fraction[is_whole] = self.take(is_whole).matches(r"[.,]\d*[eE]\d")
        return is_fraction

    def is_rounded(self) -> Mask:
        """Mark the whole numbers that lost digits as doubles, or in a spreadsheet's 1.23457E+11."""
        sizes = np.abs(self.numbers)
        if not (self.has_any(b".,+") and (is_large := sizes >= 1e11).any()):
            return np.zeros(sizes.size, np.bool_)
        digits = np.minimum(lengths_of(self.strings) - len(".E+11") - (self.numbers < 0), 16)
        is_short = self.matches(_SCIENTIFIC_ID) & is_large & (sizes >= 10.0**digits)
        return np.asarray(is_short | (self.matches(_DECIMAL_ID) & (sizes >= 1e16)))

    def values(
        self, column: Column, as_table: bool, needs_label: bool, lists: Offsets | None = None
    ) -> Ragged:
        """Return the slot's values. `as_table` makes 7.0 the id 7, and an empty cell an id.

        Each cell is an instance's, unless `lists` has the offsets of each instance's cells.
        """
        cells, offsets = self, np.arange(self.lines.size + 1) if lists is None else lists
        if column.separator is not None:
            cells, offsets = self._split(column.separator, offsets)
        if column.reading == "amounts":
            return without_missing(cells.finite_numbers(), offsets)
        is_text, is_label = column.reading == "text", column.reading in ("label", "rating")
        if not ((is_text and as_table and column.separator is None) or (is_label and needs_label)):
            is_present = lengths_of(cells.strings) > 0 if is_text else ~cells.is_missing
            cells, offsets = cells.take(is_present), offsets_of(is_present)[offsets]
        if column.reading == "rating":
            return Ragged(cells.as_labels(cells.numbers, are_ratings=True), offsets)
        cells = cells.as_ids() if as_table or column.reading != "text" else cells
        if column.reading == "label":
            numbers = np.select([cells.is_in(POSITIVE), cells.is_in(NEGATIVE)], [1, 0], np.nan)
            return Ragged(cells.as_labels(numbers, are_ratings=False), offsets)
        if column.reading == "ids":
            return Ragged(cells.integers(), offsets)
        keys = hash_column(name := column.slot.name.lower(), cells.strings)
        if as_table and (example := column.example).lower() in BOOLEANS:
            # Each program writes true and false in its own letter case. The example's counts.
            spell = next((case for case in (str.upper, str.title) if case(example) == example), str)
            for word in BOOLEANS:
                keys[cells.is_in([word])] = hash_ids(name, spell(word))
        return Ragged(keys, offsets)

    def as_ids(self) -> "Cells":
        """Rewrite 7.0 and 7e+00 as 7. Stored models depend on this rule."""
        strings = self.strings
        if self.has_only_whole_doubles():
            whole = pc.binary_slice(strings.view(pa.large_binary()), 0, -2).view(strings.type)
            return replace(self, strings=whole)
        if self.has_any(b".,") and (is_decimal := self.matches(_DECIMAL_ID)).any():
            whole = pc.ascii_rtrim(pc.ascii_rtrim(strings, "0"), ".,")
            strings = whole if is_decimal.all() else pc.if_else(is_decimal, whole, strings)
        if self.has_any(b"+") and (is_exact := self.matches(_SCIENTIFIC_ID)).any():
            is_exact = is_exact & ~self.is_fraction() & (np.abs(self.numbers) < 2**53)
            whole = pa.array(np.where(is_exact, self.numbers, 0).astype(np.int64))
            strings = pc.if_else(is_exact, whole.cast(strings.type), strings)
        return self if strings is self.strings else replace(self, strings=strings)

    def finite_numbers(self) -> NDArray[np.float64]:
        """Return `numbers`, or raise for a cell that is neither clearly a number nor missing."""
        is_good = np.abs(self.numbers) < NUMBER_MAX
        if self.separator == ";":
            wanted = "clear: with semicolons, a point or comma may set off thousands"
            self.require(~self.matches(r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"), wanted)
        elif self.has_any(b","):
            is_good &= ~self.matches("," if self.separator == "," else r"^[+-]?[1-9]\d{0,2},\d{3}$")
        wanted = "a plain number (--categorical takes it as an id, and --list as a list)"
        self.require(is_good | self.is_missing, wanted)
        return self.numbers

    def as_labels(self, numbers: NDArray[np.float64], *, are_ratings: bool) -> NDArray[np.uint64]:
        if are_ratings:
            self.require((numbers >= 0) & (numbers <= 5), "a rating from 0 to 5")
        else:
            self.require((numbers == 0) | (np.abs(numbers) == 1), "0 or 1")
        return (numbers >= (4 if are_ratings else 1)).astype(np.uint64)

    def integers(self) -> NDArray[np.uint64]:
        is_integer, wanted = self.matches(r"^[+-]?\d{1,21}$"), "a 64-bit integer, as its ids are"
        self.require(is_integer | self.is_in(POSITIVE + NEGATIVE), wanted)
        wide = self.strings.filter(is_integer).cast(pa.decimal128(38))
        halves = np.frombuffer(wide.buffers()[1] or b"", np.int64)[: 2 * len(wide)]
        low, high = halves.reshape(-1, 2).T
        self.take(is_integer).require((high == 0) | ((high == -1) & (low < 0)), wanted)
        values = self.is_in(POSITIVE).astype(np.uint64)
        values[is_integer] = low.view(np.uint64)
        return values

    def line_ids(self, *, may_be_empty: bool) -> NDArray[np.bytes_]:
        text, starts, stops = text_spans(self.strings)
        is_good = (stops - starts >= (not may_be_empty)) & (stops - starts <= ID_BYTES_MAX)
        self.require(is_good, f"a line id of 1 to {ID_BYTES_MAX} bytes")
        return padded_texts(text, starts, stops)

    def require(self, is_good: Mask, wanted: str) -> None:
        if not is_good.all():
            cause = f"{self.name} is {self[bad := int(is_good.argmin())][:40]!r}, not {wanted}"
            raise bad_data(self.path, self.lines[bad], cause)

    def _split(self, separator: str, offsets: Offsets) -> tuple["Cells", Offsets]:
        """Split lists into their items. Brackets, as pandas and JSON write them, are dropped."""
        strings = self.strings
        if self.has_any(b"["):
            is_enclosed = pc.and_(pc.starts_with(strings, "["), pc.ends_with(strings, "]"))
            strings = pc.if_else(is_enclosed, pc.utf8_slice_codeunits(strings, 1, -1), strings)
        lists = pc.split_pattern(strings, separator)
        edges = np.asarray(lists.offsets, np.int64)
        lines = np.repeat(self.lines, np.diff(edges))
        items = replace(self, lines=lines, strings=trimmed(lists.flatten()))
        is_item = (lengths_of(items.strings) > 0) | (not separator.isspace())  # as in "1  2"
        return items.take(is_item), offsets_of(is_item)[edges[offsets]]
