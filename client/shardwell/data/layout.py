"""Finds a table's separator and its columns' names from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from shardwell.data import schema
from shardwell.data.cells import MISSING_MARKS, NEGATIVE, POSITIVE
from shardwell.data.fields import escapes_in
from shardwell.data.files import bad_data
from shardwell.data.schema import LABELS, RATINGS, Roles, Schema, folded, rating_name
from shardwell.data.text import first_lines

# Models store these, as their schema's description.
_CRITEO, _HEADED, HEADERLESS = "Criteo", "a table with a header", "a table with no header"
_SAMPLE_LINES = 200
_SEPARATORS = ("\t", ",", ";", "|", "::", "\x01")  # the last is Hive's
_CRITEO_WIDTH_MIN = 34  # its last fields are often empty, and some programs trim those
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]\d+)?")  # not 3e8141, which may be hexadecimal
_HEX_ID = re.compile("[0-9a-fA-F]{8}")
_TYPED_NAME = re.compile(r"(?i)(.+):(token|float|token_seq|float_seq)")  # RecBole's
Partitions = Mapping[str, str | None]
Table = list[list[str]]


class Layout(NamedTuple):
    """Names are in lower case. `types` are those that the header gives.

    The last `blanks` columns are empty in the first lines, so they may be no columns at all.
    """

    kind: str
    lines_before_rows: int
    columns: Sequence[str]
    label: str | None
    types: Mapping[str, str] = {}
    path: Path = Path()
    separator: str = ""
    header: Sequence[str] = ()  # as it is written
    blanks: int = 0
    ratings: frozenset[float] | None = None  # in the first lines, if a header names ratings

    def may_match(self, other: "Layout") -> bool:
        """Return whether two tables with no header can be parts of one."""
        filled = max(len(each.columns) - each.blanks for each in (self, other))
        width = min(len(self.columns), len(other.columns))
        return self.kind == other.kind == HEADERLESS and filled <= width


def find_layout(
    path: Path, roles: Roles, partitions: Partitions, model: Schema | None, *, as_ratings: bool
) -> Layout | None:
    """Return None for an empty file. With a `model`, the file must have that one's columns.

    `as_ratings` gives the columns of a header with ratings MovieLens's names.
    """
    lines = first_lines(path, _SAMPLE_LINES)
    if not any(map(str.strip, lines)):
        if len(lines) < _SAMPLE_LINES:
            return None
        raise bad_data(path, None, f"its first {_SAMPLE_LINES} lines are empty")
    partitions = {folded(name): value for name, value in partitions.items()}
    # A file may have only one column if the others are partitions, or are known from a model.
    text = "\n".join(lines) + "," * bool(partitions or model)
    tables = {separator: _split(lines, separator) for separator in _SEPARATORS if separator in text}
    # Any separator's header is better evidence than another's rows.
    separators = sorted(tables, key=lambda separator: -sum(map(len, tables[separator])))
    for has_header, separator in product((True, False), separators):
        rows = tables[separator]
        if model is not None and has_header:
            found = _model_header(model, rows, roles.label, partitions)
        elif model is not None:
            found = _model_rows(path, model, rows)
        elif has_header:
            found = _header(path, rows, roles.label, partitions)
            if not found and not roles.label and roles.line_id:
                found = _header(path, rows, roles.line_id, partitions)
        else:
            is_label_elsewhere = roles.label or partitions.keys() & LABELS
            found = None if is_label_elsewhere else _headerless(rows, separator)
        if found:
            if as_ratings and found.ratings is not None:
                found = found._replace(kind=RATINGS, columns=list(map(rating_name, found.columns)))
            if repeated := [name for name, n in Counter(found.columns).items() if name and n > 1]:
                cause = f"two columns are named {repeated[0]!r}"
                raise bad_data(path, found.lines_before_rows, cause)
            label = None if model is None and found.label == roles.line_id else found.label
            header = rows[found.lines_before_rows - 1] if has_header else ()
            return found._replace(label=label, path=path, separator=separator, header=header)
    start = f"it starts {next(filter(str.strip, lines))[:80]!r}"
    if model is not None:
        names = ", ".join(column.slot.name for column in model.columns[:30])
        raise bad_data(path, None, f"it needs a header with the model's columns, {names} ({start})")
    if not any(separator in line for separator in _SEPARATORS for line in lines):
        cause = f"it is not slot text, and no tabs or commas separate its fields ({start})"
        raise bad_data(path, None, cause)
    wanted = repr(roles.label) if roles.label else "'label' or 'click'"
    cause = (
        f"no header has a column {wanted}, and its rows are not Criteo's, MovieLens's or ones with "
        f"the label first ({start}). Give it a header, or name the label column with --label"
    )
    raise bad_data(path, None, cause)


def is_typed_header(names: Iterable[str]) -> bool:
    return most([bool(_TYPED_NAME.fullmatch(name)) for name in names if name])


def _split(lines: list[str], separator: str) -> Table:
    """Split each line by itself, and leniently, since it may be a title."""
    if len(separator) > 1:
        lines, separator = [line.replace(separator, "\x01") for line in lines], "\x01"
    escape = "\\" if escapes_in("\n".join(lines), separator) else None
    readers = (
        csv.reader([line], delimiter=separator, escapechar=escape, skipinitialspace=True)
        for line in lines
    )
    try:
        return [list(map(str.strip, next(reader, []))) for reader in readers]
    except csv.Error:  # a field is over the module's limit
        return [[field.strip(' "') for field in line.split(separator)] for line in lines]


def _header_candidates(rows: Table) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that may be the header, in lower case."""
    widest = 2
    for number, row in enumerate(rows):
        if (filled := sum(map(bool, row))) > 1 and 2 < len(row) <= widest:
            return  # a title is narrower than its header, so this is a row of data
        widest = max(widest, filled)
        yield number, [name.lower() for name in row]


def _without_types(names: list[str]) -> tuple[list[str], list[str]]:
    if not is_typed_header(names):
        return names, []
    found = [_TYPED_NAME.fullmatch(name) or ("", name, "") for name in names]
    return [each[1].strip() for each in found], [each[2] for each in found]


def _header(path: Path, rows: Table, label: str | None, partitions: Partitions) -> Layout | None:
    width = max(sum(map(bool, row)) for row in rows)
    for number, row in _header_candidates(rows):
        if (filled := sum(map(bool, row))) < (1 if partitions and width == 1 else 2):
            continue
        names, types = (row, []) if label in row else _without_types(row)
        # A row can go without the label only if it cannot be a title or data.
        is_complete = filled >= width - 1 and all(_number(name) is None for name in row)
        known = {*names, *(partitions if is_complete else ())}
        labels = [name for name in ([label] if label else LABELS) if name in known]
        if len(labels) > 1:
            raise bad_data(path, number + 1, "it has both label and click: choose with --label")
        ratings = None
        if schema.is_ratings(known, label):
            labels, cells = ["rating"], [partitions.get("rating") or ""]
            if "rating" in names:
                cells = [r[at] for r in rows[number + 1 :] if r[(at := names.index("rating")) :]]
            ratings = frozenset(stars for stars in map(_number, cells) if stars is not None)
        if labels:
            typed = dict(zip(names, types, strict=False))
            return Layout(_HEADED, number + 1, names, labels[0], typed, ratings=ratings)
    return None


def _model_header(
    model: Schema, rows: Table, label: str | None, partitions: Partitions
) -> Layout | None:
    """Find the first row that names the most of the model's features."""
    alias = rating_name if model.has_ratings else str
    features = {alias(c.slot.name.lower()) for c in model.columns if c.slot.name != model.label}
    label, best, best_count = label or (model.label or "").lower(), None, 0
    for number, row in _header_candidates(rows):
        names = list(map(alias, row if features.intersection(row) else _without_types(row)[0]))
        if model.description == HEADERLESS and names[:1] != ["label"]:
            continue  # its columns are called 1, 2, ..., as values may be
        if (count := len(features.intersection(names))) > best_count:
            found = label if label in names or label in partitions else None
            best, best_count = Layout(_HEADED, number + 1, names, found), count
    return best


def _data_rows(rows: Table) -> tuple[int, Table, int]:
    """Return the number of title lines, the rows, and the width up to the last filled field.

    A line with only one field is taken for a title, unless that is a label.
    """
    wide = {number: row for number, row in enumerate(rows) if sum(map(bool, row)) > 1}
    # A separator after a backslash may be escaped, so it must not add a column.
    joined = ([cell for cell in row[:-1] if cell[-1:] != "\\"] + row[-1:] for row in wide.values())
    widths = [place for row in joined for place, field in enumerate(row, 1) if field]
    starts = (n for n, row in enumerate(rows) if n in wide or (row and _is_label(row[0])))
    return next(starts, 0), list(wide.values()), max(widths, default=0)


def _headerless(rows: Table, separator: str) -> Layout | None:
    first, sample, width = _data_rows(rows)
    if not sample:
        return None
    if _is_criteo(sample):
        return Layout(_CRITEO, first, schema.CRITEO_COLUMNS, "label")
    firsts = [_number(row[0]) for row in sample]
    are_labels = most([_is_label(row[0]) for row in sample])
    # Where the third column is only 0 or 1, it holds clicks.
    if most(list(map(_is_rating, sample))) and (
        separator == "::" or not all(_is_label(row[2]) for row in sample if row[2:])
    ):
        # Ratings that are sorted by user may start with many of user 1's.
        has_others = any(each not in (-1, 0, 1) for each in firsts)
        if has_others or separator == "::" or (set(firsts) == {1} and width == 4):
            return Layout(RATINGS, first, schema.RATING_COLUMNS, "rating")
        if firsts == sorted(firsts, key=lambda each: each or 0):
            return None
    is_numbered = sample[0] == list(map(str, range(max(3, width))))  # as by pandas
    if not are_labels or not _is_label(sample[0][0]) or is_numbered:
        return None
    columns = ["label", *map(str, range(1, max(width, min(map(len, sample)))))]
    return Layout(HEADERLESS, first, columns, "label", blanks=len(columns) - width)


def _model_rows(path: Path, model: Schema, rows: Table) -> Layout | None:
    """Match rows that have no header to the model's columns, with or without the label."""
    first, sample, width = _data_rows(rows)
    if not sample or not model.order:
        return None
    kind, order, fields = model.description, model.order, {len(row) for row in sample}
    if kind == _CRITEO:
        is_labelled = _is_criteo(sample)
        fits = is_labelled or _is_criteo([["0", *row] for row in sample])
    elif kind == RATINGS:
        is_labelled = width > 2
        fits = most([_is_rating(row if is_labelled else [*row[:2], "1"]) for row in sample])
    elif is_labelled := max(fields) >= len(order):
        fits = _is_label(sample[0][0])
    else:  # with labels first, it may be the last column that is cut off
        fits = fields == {len(order) - 1} and not all(_is_label(row[0]) for row in sample)
        first = next(number for number, row in enumerate(rows) if len(row) in fields)
    if not fits:
        return None
    if is_labelled:
        return Layout(kind, first, order, model.label)
    names = [name for name in order if name != model.label]
    if kind == HEADERLESS and _starts_with_names(model, names, sample):
        cause = "it looks like a header, but the model's files had none: remove it"
        raise bad_data(path, first + 1, cause)
    return Layout(kind, first, names, None)


def _starts_with_names(model: Schema, names: list[str], sample: Table) -> bool:
    """Return whether the first row has no number, and a word where all others have numbers."""
    numeric = {each.slot.name for each in model.columns if each.has_only_numbers}
    columns = dict(zip(names, zip(*sample, strict=True), strict=True))
    return all(_number(field) is None for field in sample[0]) and any(
        _is_plain_word(first) and not any(map(_is_plain_word, others))
        for first, *others in (columns[name] for name in names if name in numeric)
    )


def _is_plain_word(field: str) -> bool:
    """Return whether it has letters, and is neither a missing value nor hexadecimal."""
    return field.lower() not in MISSING_MARKS and bool(re.search("(?i)[g-z]", field))


def most(tests: list[bool]) -> bool:
    """Return whether half or more hold. A bad row is reported by its line later."""
    return bool(tests) and 2 * sum(tests) >= len(tests)


def _number(field: str) -> float | None:
    return float(field.replace(",", ".")) if _NUMBER.fullmatch(field) else None


def _is_whole(field: str, least: float = 0) -> bool:
    return (number := _number(field)) is not None and number.is_integer() and number >= least


def _is_label(field: str) -> bool:
    return _number(field) in (-1, 0, 1) or field.lower() in POSITIVE + NEGATIVE


def _is_criteo(sample: Table) -> bool:
    """Look for a label, 13 numbers, and ids that are hexadecimal, or large in all 26 columns."""
    rows = [row for row in sample if _is_label(row[0]) and _are_counts(row[1:14])]
    ids, width = [cell for row in rows for cell in row[14:40] if cell], len(schema.CRITEO_COLUMNS)
    if 2 * len(rows) < len(sample) or 2 * sum(any(row[width:]) for row in rows) > len(rows):
        return False
    longest = max(map(len, rows))
    if most([bool(_HEX_ID.fullmatch(field)) for field in ids]):
        return longest >= _CRITEO_WIDTH_MIN
    numbers = [number for field in ids if (number := _number(field)) is not None]
    are_ids = all(each.is_integer() for each in numbers) and (
        len(numbers) < len(ids) or max(numbers, default=0) >= 1000
    )
    return longest >= width and are_ids


def _are_counts(fields: Sequence[str]) -> bool:
    """A short word may be a missing mark. An odd number is reported by its line later."""
    words = [field for field in fields if field != field.swapcase() and _number(field) is None]
    return len(words) < len(fields) and all(len(word) <= 4 for word in words)


def _is_rating(row: list[str]) -> bool:
    """Look for two ids, up to five stars in halves, and perhaps a Unix time."""
    if len(row) < 3 or any(row[4:]) or not all(map(_is_whole, row[:2])):
        return False
    halves = 2 * (_number(row[2]) or 0)
    return halves in range(1, 11) and (not any(row[3:]) or _is_whole(row[3], 1e8))
