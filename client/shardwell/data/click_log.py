"""Reads click logs and ratings as examples; docs/training.md has the rules."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from shardwell.data.examples import Examples
from shardwell.data.files import bad_data
from shardwell.data.layout import Layout, Roles, detect
from shardwell.data.text import LINE, read_blocks
from shardwell.hashing import hash_text

_LABELS = {"1": 1, "true": 1, "yes": 1, "0": 0, "-1": 0, "false": 0, "no": 0}
_MISSING = ["", "na", "n/a", "nan", "null", "none", "\\n", "#n/a"]


class ClickLog:
    """Files with the same features, as one stream that can be read many times."""

    def __init__(self, paths: Sequence[Path], roles: Roles) -> None:
        self._files = [(path, detect(path, roles)) for path in paths]
        self.layout = self._files[0][1]
        for path, layout in self._files:
            if odd := set(layout.features) ^ set(self.layout.features):
                raise bad_data(path, None, f"it and {paths[0]} differ in column {min(odd)!r}")

    def __iter__(self) -> Iterator[Examples]:
        for path, layout in self._files:
            width = len(layout.columns)
            for rows in read_blocks(path, layout.separator, width, layout.lines_before_rows):
                yield self._examples(_Block(path, layout, rows))

    def _examples(self, block: "_Block") -> Examples:
        labels = block.labels()
        numbers = {name: block.numbers(name) for name in self.layout.numeric}
        keys = [
            hash_text(name, _buckets(numbers[name]) if name in numbers else block.ids(name))
            for name in self.layout.features
        ]
        scaled = np.empty((len(labels), len(numbers)), np.float32)
        for column, values in enumerate(numbers.values()):
            plain = values.fill_null(0).to_numpy()
            scaled[:, column] = np.sign(plain) * np.log1p(np.abs(plain))
        return Examples(labels.to_numpy().astype(np.float32), np.stack(keys, axis=1), scaled)


class _Block:
    def __init__(self, path: Path, layout: Layout, rows: pl.DataFrame) -> None:
        self._path = path
        self._layout = layout
        self._rows = rows

    def ids(self, name: str) -> pl.Series:
        """The column's text, with whole numbers that were written as floats made whole again."""
        text = self._text(name).str.replace(r"^(-?\d+)(\.0+|,00?)$", "${1}")
        # The exponent's sign tells such a number from a hexadecimal id.
        scientific = text.str.contains(r"^-?\d(\.\d+)?[eE]\+\d+$")
        if not scientific.any():
            return text
        number = text.cast(pl.Float64, strict=False)
        whole = (scientific & (number == number.round()) & (number.abs() < 2**53)).fill_null(False)
        return number.cast(pl.Int64, strict=False).cast(pl.String).zip_with(whole, text)

    def numbers(self, name: str) -> pl.Series:
        text = self._text(name)
        if self._layout.separator == ";":
            unclear = text.str.contains(r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
            self._require(~unclear, name, "clear: with semicolons, a point may set off thousands")
        if self._layout.separator != ",":
            # A decimal comma, unless it may as well set off thousands.
            text = text.str.replace(r"^([+-]?\d+),(\d{1,2}|\d{4,})$", "${1}.${2}")
        numbers = text.cast(pl.Float64, strict=False).fill_nan(None)
        missing = text.str.to_lowercase().is_in(_MISSING)
        self._require(
            missing | numbers.is_finite(), name, "a plain number (--categorical takes it as an id)"
        )
        return numbers

    def labels(self) -> pl.Series:
        name = self._layout.label
        if self._layout.is_rating:
            ratings = self.numbers(name)
            self._require(ratings.is_between(0, 5), name, "a rating from 0 to 5")
            return ratings >= 4
        labels = self.ids(name).str.to_lowercase().replace_strict(_LABELS, default=None)
        self._require(labels.is_not_null(), name, "0 or 1")
        return labels

    def _text(self, name: str) -> pl.Series:
        return self._rows[str(self._layout.columns.index(name))]

    def _require(self, good: pl.Series, name: str, wanted: str) -> None:
        if len(bad := good.fill_null(False).not_().arg_true()):
            line, value = self._rows[LINE][bad[0]], self._text(name)[bad[0]]
            raise bad_data(self._path, line, f"{name} is {value[:40]!r}, not {wanted}")


def _buckets(numbers: pl.Series) -> pl.Series:
    """Tenths up to a size of 2, and beyond that the floor of the squared logarithm."""
    x = pl.lit(numbers)
    small = (x * 10).round().clip(-20, 20).cast(pl.Int64)
    large = (x.abs().clip(2).log() ** 2).floor().cast(pl.Int64)
    bucket = pl.when(x.abs() <= 2).then(small).otherwise(x.sign().cast(pl.Int64) * (large + 21))
    return pl.select(bucket.cast(pl.String)).to_series()
