"""Works out from a file's first lines how it is separated and what each column is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardwell.data.files import bad_data
from shardwell.data.text import first_lines, split_line

_SAMPLE_LINES = 200
_SEPARATORS = ("\t", ",", ";", "|", "::")
LABELS = ("label", "click")
_CRITEO = ["label", *(f"i{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))]
_MOVIELENS = ["user", "item", "rating", "timestamp"]
_MOVIELENS_NAMES = re.compile(r"(user|movie|item)[ _]?(?:id)?")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]\d+)?")
_FRACTION = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*")


@dataclass(frozen=True)
class Layout:
    """Names are in lower case. `is_rating` means that 4 or more is a positive."""

    kind: str
    separator: str
    lines_before_rows: int
    columns: list[str]
    label: str | None
    is_rating: bool
    features: list[str]
    numeric: list[str]


class Roles(NamedTuple):
    """What the user says of the columns."""

    label: str | None = None
    numeric: Sequence[str] = ()
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    line_id: str | None = None  # a table that has one needs no label: it may be a patch


def detect(path: Path, roles: Roles) -> Layout:
    lines = first_lines(path, _SAMPLE_LINES)
    if not any(map(str.strip, lines)):
        raise bad_data(path, None, "it is empty")
    label = roles.label and roles.label.strip().lower()
    tables = {each: [split_line(line, each) for line in lines] for each in _SEPARATORS}
    for separator in sorted(tables, key=lambda each: -sum(map(len, tables[each]))):
        rows = tables[separator]
        if found := _find_columns(path, rows, label):
            break
        if roles.line_id and not label and (found := _find_columns(path, rows, roles.line_id)):
            break
    else:
        wanted = repr(label) if label else "'label' or 'click'"
        raise bad_data(
            path,
            None,
            f"no header has a column {wanted}, and it is not Criteo or MovieLens data (it starts "
            f"{next(filter(str.strip, lines))[:80]!r}). Name the label column with --label",
        )
    kind, skip, columns, label = found
    label = None if label == roles.line_id else label
    is_rating = kind == "MovieLens ratings"

    if repeated := [name for name in columns if name and columns.count(name) > 1]:
        raise bad_data(path, skip, f"two columns are named {repeated[0]!r}")
    numeric, ids, ignore = ([name.strip().lower() for name in names] for names in roles[1:4])
    if unknown := [name for name in (*numeric, *ids, *ignore) if name not in columns]:
        raise bad_data(path, None, f"it has no column {unknown[0]!r}, only {', '.join(columns)}")
    # A row's own id, and the unnamed index that pandas writes, tell nothing about other rows.
    unused = {"", "id", "timestamp" if is_rating else ""} - {*numeric, *ids} | {label, *ignore}
    features = [name for name in columns if name not in unused]
    if not features:
        raise bad_data(path, None, "it has no column to learn from")
    guessed = {
        name
        for name in features
        if re.fullmatch(r"i\d+", name) or _holds_fractions(rows[skip:], columns.index(name))
    }
    numeric = [name for name in features if name in numeric or name in guessed.difference(ids)]
    return Layout(kind, separator, skip, columns, label, is_rating, features, numeric)


def _find_columns(
    path: Path, rows: list[list[str]], label: str | None
) -> tuple[str, int, list[str], str] | None:
    """The file's kind, the lines before its rows, its columns and its label."""
    wide = [(number, row) for number, row in enumerate(rows) if sum(map(bool, row)) > 1]
    widest = 2
    for number, row in wide:
        if 2 < len(row) <= widest:
            break  # a title is narrower than its header, so this is a row of data
        widest = max(widest, sum(map(bool, row)))
        names = [name.lower() for name in row]
        labels = [name for name in ([label] if label else LABELS) if name in names]
        if len(labels) > 1:
            raise bad_data(path, number + 1, "it has both label and click: choose with --label")
        known = [_movielens_name(name) for name in names]
        if (
            labels in ([], ["rating"])
            and label in (None, "rating")
            and set(_MOVIELENS[:3]) <= set(known)
        ):
            return "MovieLens ratings", number + 1, known, "rating"
        if labels:
            return "a table with a header", number + 1, names, labels[0]
    if label is None and wide:
        first, sample = wide[0][0], [row for _, row in wide]
        if _most([len(row) > 14 and _all_numbers(row[:14]) for row in sample]):
            return "Criteo", first, _CRITEO, "label"
        if _most([_is_rating(row) for row in sample]):
            return "MovieLens ratings", first, _MOVIELENS, "rating"
    return None


def _movielens_name(name: str) -> str:
    match = _MOVIELENS_NAMES.fullmatch(name)
    return name if match is None else "user" if match[1] == "user" else "item"


def _most(votes: list[bool]) -> bool:
    """A bad row must not hide the format: it is reported by its line later."""
    return 2 * sum(votes) >= len(votes)


def _all_numbers(fields: Sequence[str]) -> bool:
    return all(_NUMBER.fullmatch(field) for field in fields if field)


def _is_rating(row: list[str]) -> bool:
    if not (all(row[:3]) and len(row) >= 3 and not any(row[4:]) and _all_numbers(row)):
        return False
    return 0.5 <= float(row[2].replace(",", ".")) <= 5


def _holds_fractions(rows: list[list[str]], column: int) -> bool:
    values = [row[column] for row in rows if column < len(row)]
    whole = [value for value in values if not _FRACTION.fullmatch(value)]
    return len(whole) < len(values) and _all_numbers(whole)
