"""Splits a delimited file into columns of text, with `pyarrow.csv`.

That parser takes only rows of one width, and does not check their quotes. A block that has
quotes or uneven rows is therefore first rewritten as standard CSV, by `_standardize`.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from shardwell.data.cells import lengths_of, trimmed
from shardwell.data.files import bad_data
from shardwell.data.text import LINE_CHARACTERS_MAX, count_lines, text_blocks
from shardwell.data.tokens import byte_at
from shardwell.runtime.jit import Bytes, BytesOut, Flag, Int, IntsOut, inlined, kernel

_BLOCK_CHARACTERS = 4 << 20  # a saved run's fingerprint of its tables depends on it
_CELLS_MAX = 1 << 23  # at a time, however short the lines
_SPARK_PART = re.compile(r"part-\d+-.+[-.]c\d{3}\.")
_TAB, _NEWLINE, _SPACE, _QUOTE, _BACKSLASH = b'\t\n "\\'
# `_standardize` returns one of these, or the number of fields in a row that has too many.
_DONE, _UNCLOSED, _BROKEN, _TAKES_ROWS = 0, -1, -2, -3
_CAUSES = {
    _UNCLOSED: "its quoting is broken: a quote is never closed",
    _BROKEN: "its quoting is broken: double each quote in a field, or escape all with a backslash",
    _TAKES_ROWS: "a quote that opens here takes in the rows below: double it, or remove it",
}


class Rows(NamedTuple):
    """Trimmed fields by column. Short rows are padded, and empty ones dropped."""

    lines: NDArray[np.int64]
    columns: list[pa.Array]
    dropped: int  # rows of empty cells, as against empty lines


def read_rows(
    path: Path,
    separator: str,
    width: int,
    skip_lines: int,
    is_needed: Callable[[bytes], bool] = bool,
) -> Iterator[Rows]:
    """Yield the rows in blocks. After the first, one that is not needed may come without rows."""
    delimiter, unclosed, line = separator if len(separator) == 1 else "\t", b"", 0
    file_has_escapes = cache(partial(_has_escapes, path, delimiter))
    for content, first_line, _ in text_blocks(path, _BLOCK_CHARACTERS, skip_lines):
        line = line if unclosed else first_line
        content = content.replace(separator.encode(), b"\t") if separator != delimiter else content
        content = unclosed + content + b"\n" * (content[-1] != _NEWLINE)
        if line > skip_lines + 1 and _QUOTE not in content and not is_needed(content):
            yield Rows(np.empty(0, np.int64), [], 0)
            continue
        count = min(all_lines := count_lines(content), _CELLS_MAX // width + 1)
        if _QUOTE not in content and count == all_lines and width > 1:
            with suppress(pa.ArrowInvalid):
                if (table := _parse(content, delimiter, width)).num_rows == count:
                    yield _rows(table, np.arange(line, line + count))
                    continue
        has_escapes = _BACKSLASH in content and _QUOTE in content and file_has_escapes()
        text, at, status = np.frombuffer(content, np.uint8), 0, _DONE
        while at < text.size and status == _DONE:
            state, lines = np.array([at, line, 0, 0]), np.empty(count, np.int64)
            out = np.empty(1 + text.size - at + count * (width + 1), np.uint8)
            status = _standardize(text, ord(delimiter), width, has_escapes, state, lines, out)
            at, line, rows, size = state.tolist()
            if rows:
                table = _parse(out[:size], delimiter, width + 1)
                yield _rows(table.select(range(width)), lines[:rows])
        unclosed = content[at:]  # a row that continues in the next block
        if status not in (_DONE, _UNCLOSED) or len(unclosed) > LINE_CHARACTERS_MAX:
            raise bad_data(path, line, _CAUSES.get(status, f"it has {status} fields, not {width}"))
    if unclosed:
        raise bad_data(path, line, _CAUSES[_UNCLOSED])


def escapes_in(text: str, delimiter: str) -> bool | None:
    """Return whether quotes are escaped by a backslash, as Spark writes them, or are doubled.

    The convention that fits more of the text wins. None means that the text does not tell.
    """
    if '\\"' not in text and "\\\\" not in text:
        return None
    fields = rf'(?:(?: *"(?:%s)*+" *|[^"{delimiter}\n]*+)(?:[{delimiter}\n]|\Z))*+'
    doubled, escaped = (len(re.findall(fields % q, text)[0]) for q in ('[^"]|""', r'[^"\\]|\\.'))
    return None if doubled == escaped else escaped > doubled


def _has_escapes(path: Path, delimiter: str) -> bool:
    """Return the file's convention. If its text does not tell, Spark's parts have Spark's."""
    verdicts = (escapes_in(block.content.decode(), delimiter) for block in text_blocks(path))
    return next((v for v in verdicts if v is not None), bool(_SPARK_PART.match(path.name)))


def _parse(content: Any, delimiter: str, width: int) -> pa.Table:
    types = dict.fromkeys(map(str, range(width)), pa.large_string())
    return csv.read_csv(
        pa.py_buffer(content),
        csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=list(types)),
        csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        csv.ConvertOptions(check_utf8=False, column_types=types),
    )


def _rows(table: pa.Table, lines: NDArray[np.int64]) -> Rows:
    columns = [trimmed(column.chunk(0)) for column in table.combine_chunks().columns]
    is_filled = np.zeros(lines.size, np.bool_)
    for column in columns:
        if (is_filled := is_filled | (lengths_of(column) > 0)).all():
            return Rows(lines, columns, 0)
    return Rows(lines[is_filled], [c.filter(is_filled) for c in columns], int((~is_filled).sum()))


@inlined
def _put(out: BytesOut, size: int, byte: int) -> int:
    out[np.uint64(size)] = byte
    return size + 1


@kernel
def _standardize(
    text: Bytes,
    delimiter: Int,
    width: Int,
    has_escapes: Flag,
    state: IntsOut,
    lines: IntsOut,
    out: BytesOut,
) -> int:
    """Copy rows to `out` as `width` fields that each end in the delimiter, with standard quotes.

    `text` ends with a newline. `state` has the next row's byte and line, and the rows and bytes
    that were written. `lines` gets each row's line.
    """
    at, line = state[0], state[1]
    size = _put(out, 0, _NEWLINE)  # or the parser would drop a row's byte order mark
    while at < text.size and state[2] < lines.size:
        row_start, fields, end, is_too_wide = size, 0, delimiter, False
        while end != _NEWLINE:
            while byte_at(text, at) == _SPACE:
                at += 1
            start = size
            if byte_at(text, at) == _QUOTE:
                size, at, first_line, has_tab = _put(out, size, _QUOTE), at + 1, line, False
                while byte_at(text, at) != _QUOTE or byte_at(text, at + 1) == _QUOTE:
                    byte = byte_at(text, at)
                    if at + 1 == text.size:
                        return _UNCLOSED
                    if byte == _QUOTE or (byte == _BACKSLASH and has_escapes):
                        if byte_at(text, at + 1) == _QUOTE:
                            size, byte, at = _put(out, size, _QUOTE), _QUOTE, at + 1
                        elif byte_at(text, at + 1) == _BACKSLASH:
                            at += 1
                    line, has_tab = line + (byte == _NEWLINE), has_tab or byte == _TAB
                    size, at = _put(out, size, byte), at + 1
                if delimiter == _TAB and has_tab and line > first_line:
                    return _TAKES_ROWS
                size, at = _put(out, size, _QUOTE), at + 1
                while byte_at(text, at) == _SPACE:
                    at += 1
            else:
                while byte_at(text, at) != delimiter and byte_at(text, at) != _NEWLINE:
                    size, at = _put(out, size, byte_at(text, at)), at + 1
            end, fields, at = byte_at(text, at), fields + 1, at + 1
            if end not in (delimiter, _NEWLINE):
                return _BROKEN
            for place in range(start, size if fields > width else start):
                is_too_wide |= out[place] > _SPACE and out[place] != _QUOTE
            size = start if fields > width else _put(out, size, delimiter)
        if is_too_wide:
            return fields
        if fields == size - row_start == 1:  # an empty line
            size = row_start
        else:
            while fields < width:
                size, fields = _put(out, size, delimiter), fields + 1
            size, lines[state[2]], state[2] = _put(out, size, _NEWLINE), state[1], state[2] + 1
        line += 1
        state[0], state[1], state[3] = at, line, size
    return _DONE
