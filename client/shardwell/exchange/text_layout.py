"""Finds the width of text vectors, and the lines above them, from a sample of the file.

What could be read in two ways is refused with its line, since a wrong width looks like success.
"""

import re
from itertools import pairwise
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from shardwell.data.cells import MISSING_MARKS, NUMBER
from shardwell.data.files import bad_data
from shardwell.data.layout import most
from shardwell.data.text import first_lines

QUOTED_ID = r'"((?:[^"\n]|"")+)"(?=[ \t])'
IF_IDS = "If the ids are right, start the file with a line of two numbers: its rows and its width"
_SAMPLE_LINES = 200
_ROWS_TO_JUDGE = 4  # fewer say too little about whether a column holds ids
_SPACES = " \t\v\f"  # others, such as a no-break space, may be part of a word
_VALUE = re.compile(rf"(?ai){NUMBER}|[+-]?(nan|inf)")
_INTEGER = re.compile(r"[+-]?[0-9]+")
_COUNTS = re.compile(r"([0-9]{1,18})\s+([1-9][0-9]{0,8})")
_ID_COLUMN = re.compile(r"(?i)(.*[_ ])?(ids?|keys?|word|token|item|user|entity|name|index)|\w+id")
_SECOND_ID_COLUMN = re.compile(r"(?i:(.*_)?(id|key)|(user|item|movie)id)")
_VALUE_IN_ID = re.compile(rf"(?:^|[\s:,;=|\[(])({NUMBER})(?=[\s:,;|]|$)")
_ENDS_IN_SEPARATOR = re.compile(r".+([:,;|]| [-=>]+)")
_NUMBER_AND_ID = re.compile(r"([0-9]+) .+")  # a row's number, as pandas writes its index
_ID_AND_VALUE = re.compile(r"(.+)[:,;|]-?[0-9]+")
_NO_IDS = "A matrix with no ids can be imported from a NumPy file, as numpy.save writes it"


class TextLayout(NamedTuple):
    width: int
    lines_before_rows: int
    declared_rows: int | None = None
    header: str | None = None
    # Quotes around an id are the writer's if the id has one of these.
    quoted_for: tuple[bytes, ...] = ()
    has_whole_ids: bool = False


class _Line(NamedTuple):
    number: int
    text: str
    id: str
    values: list[str]


def find_layout(path: Path) -> TextLayout | None:
    """Return None if no line at the file's start ends in a vector."""
    numbered = enumerate(first_lines(path, _SAMPLE_LINES), 1)
    lines = [_split(number, text) for number, text in numbered if text.strip(_SPACES)]
    if not (rows := [line for line in lines if line.values]):
        return None
    if counts := _COUNTS.fullmatch(lines[0].text.strip()):
        count, width = map(int, counts.groups())
        if width == 1 or not rows[1:] or len(rows[1].values) > 1:
            return TextLayout(width, lines[0].number, count, None, *_id_spelling(rows[1:], None))
    others = [row for row in rows if row is not lines[0]]
    header = lines[0] if others and _is_header(path, lines[0], others) else None
    rows = others if header else rows
    _require_clear_ids(path, rows)
    _require_only_values(path, header, rows)
    if not (header and _ID_COLUMN.fullmatch(header.text.split()[0].strip('"'))):
        _require_id_column(path, rows)
    width = mode(len(row.values) for row in rows)
    if header is None:
        return TextLayout(width, 0, None, None, *_id_spelling(rows, None))
    return TextLayout(width, header.number, None, header.text, *_id_spelling(rows, header))


def _id_spelling(rows: list[_Line], header: _Line | None) -> tuple[tuple[bytes, ...], bool]:
    """Return a layout's `quoted_for` and `has_whole_ids`.

    A writer of tables quotes all ids, or those with a space or a quote, which may first come on any
    line. GloVe's words may have quotes of their own.
    """
    bare = [row.id for row in rows if not re.match(QUOTED_ID, row.text.lstrip(_SPACES))]
    needed = (b" ",) if any('"' in name for name in bare) else (b" ", b'""')
    are_whole = all(_VALUE.fullmatch(row.id) and float(row.id).is_integer() for row in rows)
    return (b"",) if header or not bare else needed, are_whole


def _split(number: int, text: str) -> _Line:
    """End the id at the first tab, or else before the numbers that end the line."""
    words = re.split(f"[{_SPACES}]+", text.strip(_SPACES))
    if "\t" in text.strip(_SPACES):
        name, _, rest = text.strip(_SPACES).partition("\t")
        is_vector = any(map(_VALUE.fullmatch, re.split(r"[\s,;\[\]]+", rest)))
        return _Line(number, text, name.strip(" "), rest.split() if is_vector else [])
    start = len(words)
    while start > 1 and _VALUE.fullmatch(words[start - 1]):
        start -= 1
    return _Line(number, text, " ".join(words[:start]), words[start:])


def _is_header(path: Path, first: _Line, rows: list[_Line]) -> bool:
    """Return whether the first line names or numbers the columns, or raise if that is unclear."""
    words = first.text.split()
    if not first.values:  # unless it is a row with a bad value
        has_value = any(re.match(NUMBER, w) or w.lower() in MISSING_MARKS for w in words[1:])
        has_same_tabs = first.text.count("\t") == rows[0].text.count("\t") > 0
        is_wide = len(words) >= max(2, len(rows[0].values))
        is_named = has_same_tabs and bool(_ID_COLUMN.fullmatch(words[0].removesuffix(":token")))
        return (is_wide or (is_named and len(words) > 1)) and not has_value
    if not _is_numbering(words if first.id.isdecimal() else first.values):
        return False
    has_no_id = len(words) == len(rows[0].values)
    if has_no_id or _ID_COLUMN.fullmatch(first.id.strip('"')) or first.id == '""':
        return True
    is_name = first.id == "0" or not _INTEGER.fullmatch(first.id)
    if is_name and not most([bool(_INTEGER.fullmatch(v)) for row in rows for v in row.values]):
        cause = "it looks like a header: remove it. If it is a row, write its values as decimals"
        raise bad_data(path, first.number, cause)
    return False


def _is_numbering(names: list[str]) -> bool:
    numbers = list(map(str, range(len(names) + 1)))
    return [name.strip('"') for name in names] in (numbers[:-1], numbers[1:])


def _require_clear_ids(path: Path, rows: list[_Line]) -> None:
    """Raise if the ids seem to hold values, or the values a part of the ids."""
    ids = [row.id for row in rows]
    inside = [_VALUE_IN_ID.findall(name) for name in ids]
    has_decimals = any(not _INTEGER.fullmatch(value) for row in rows for value in row.values)
    if all(map(_VALUE.fullmatch, ids)):
        if odd := [row for row in rows if not float(row.id).is_integer()]:
            cause = f"it starts with {odd[0].id!r}, which is a value and no id"
            raise bad_data(path, odd[0].number, f"{cause}. {_NO_IDS}. {IF_IDS}")
    elif (
        (all(inside) and not all(_INTEGER.fullmatch(n) for numbers in inside for n in numbers))
        or all(map(_ENDS_IN_SEPARATOR.fullmatch, ids))
        or (not has_decimals and all(re.fullmatch(r"\d+:-?\d+", name) for name in ids))
    ):
        row = next(row for row in rows if not _VALUE.fullmatch(row.id))
        cause = (
            f"its id would be {row.id[:40]!r}. Put a tab after each id, and only spaces or tabs "
            f"between the values. {IF_IDS}"
        )
        raise bad_data(path, row.number, cause)
    elif rows[1:] and all("\t" not in row.text.strip() for row in rows):
        _require_one_id_column(path, rows)
        firsts = [row.values[0] for row in rows]
        is_whole = [bool(_INTEGER.fullmatch(value)) for row in rows for value in row.values[1:]]
        is_unlike_others = len(is_whole) > 2 and not any(is_whole)
        is_like_an_id = len(set(ids)) < len(ids) or max(map(len, firsts)) > 1
        are_whole = all(row.values[1:] for row in rows) and all(map(str.isdecimal, firsts))
        if are_whole and has_decimals and (is_unlike_others or is_like_an_id):
            cause = (
                f"{firsts[0]!r} may be the end of the id {ids[0][:40]!r}, or its first value. "
                "Put a tab after each id"
            )
            raise bad_data(path, rows[0].number, cause)


def _require_one_id_column(path: Path, rows: list[_Line]) -> None:
    """Raise if each id has two parts, and the first alone tells the rows apart."""
    for pattern in (_NUMBER_AND_ID, _ID_AND_VALUE):
        firsts = {match[1] for row in rows if (match := pattern.fullmatch(row.id))}
        if len(firsts) == len(rows):
            cause = f"its id would be {rows[0].id[:40]!r}. Keep only the id, and put a tab after it"
            raise bad_data(path, rows[0].number, cause)


def _require_only_values(path: Path, header: _Line | None, rows: list[_Line]) -> None:
    """Raise if a column after the id is empty, or holds a second id or a count."""
    for row in rows:
        if re.search(r"\t *\t", row.text.strip().partition("\t")[2].strip()):
            raise bad_data(path, row.number, "a value between two tabs is missing")
    if header is not None:
        names, width = header.text.replace('"', "").split(), len(rows[0].values)
        has_one_name_each = header.text.count("\t") != 1 and len(names) >= width > 1
        for name in names[-width:] if has_one_name_each else ():
            if _SECOND_ID_COLUMN.fullmatch(name):
                cause = f"{name!r} would be one of the values. Save one id, and then the values"
                raise bad_data(path, header.number, cause)
    integers = sum(bool(_INTEGER.fullmatch(value)) for row in rows for value in row.values)
    if integers != len(rows) or sum(len(row.values) for row in rows) - integers <= 2:
        return
    for place in (0, -1) if len(rows) >= _ROWS_TO_JUDGE else (0,):
        column = {row.values[place] for row in rows}
        is_width = place == 0 and column == {str(len(rows[0].values) - 1)}
        if (len(column) > 1 or is_width) and all(map(str.isdecimal, column)):
            cause = (
                f"{rows[0].values[place]!r} may be a second id or a count, since no other value is "
                f"an integer. Keep one id, and the values. {IF_IDS}"
            )
            raise bad_data(path, rows[0].number, cause)


def _require_id_column(path: Path, rows: list[_Line]) -> None:
    """Raise if the first column has whole numbers that look more like values than like ids.

    Distinct integers before decimals are ids: nothing can tell them from such a matrix.
    """
    if len(rows) < _ROWS_TO_JUDGE or not all(_VALUE.fullmatch(row.id) for row in rows):
        return
    ids = [int(row.id) if _INTEGER.fullmatch(row.id) else float(row.id) for row in rows]
    values = [float(value) for row in rows for value in row.values if _VALUE.fullmatch(value)]
    is_ascending = all(earlier < later for earlier, later in pairwise(ids))
    if 2 * len(set(ids)) < len(ids):
        evidence = "repeats its numbers"
    elif (
        values
        and all(value.is_integer() for value in values)
        and max(map(abs, ids)) <= 2 * max(map(abs, values))
        and not is_ascending
    ):
        evidence = "has whole numbers like those in the other columns"
    else:
        return
    cause = f"its first column {evidence}, so it may not hold ids. {_NO_IDS}. {IF_IDS}"
    raise bad_data(path, rows[0].number, cause)
