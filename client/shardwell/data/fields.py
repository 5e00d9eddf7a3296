"""Splits a delimited file into Arrow columns of text.

`pyarrow.csv` cannot do it alone: it takes only rows of one width, and does not check their quotes.
It is also slower than these kernels on the blocks that it can take.
"""

import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwell.data.batch import offsets_of
from shardwell.data.cells import lengths_of, trimmed
from shardwell.data.files import bad_data
from shardwell.data.text import LINE_CHARACTERS_MAX, count_lines, text_blocks
from shardwell.data.tokens import byte_at
from shardwell.runtime.jit import BytesOut, Flag, Int, IntRowsOut, Ints, IntsOut, WordsOut, kernel
from shardwell.runtime.simd import address_of, uint64_at

_BLOCK_CHARACTERS = 4 << 20  # a saved run's fingerprint of its tables depends on it
_CELLS_MAX = 1 << 23  # at a time, however short the lines
_TILE_ROWS = 64  # whose text stays in cache while column after column is copied
_SPARK_PART = re.compile(r"part-\d+-.+[-.]c\d{3}\.")
_TAB, _NEWLINE, _SPACE, _QUOTE, _BACKSLASH = b'\t\n "\\'
# `_split` returns one of these, or the number of fields in a row that has too many.
_DONE, _UNCLOSED, _BROKEN, _TAKES_ROWS, _ESCAPED = 0, -1, -2, -3, -4
_CAUSES = {
    _UNCLOSED: "its quoting is broken: a quote is never closed",
    _BROKEN: "its quoting is broken: double each quote in a field, or escape all with a backslash",
    _TAKES_ROWS: "a quote that opens here takes in the rows below: double it, or remove it",
    _ESCAPED: "a backslash seems to escape a separator: put that field in quotes instead",
}


class Rows(NamedTuple):
    """Trimmed fields by column. Short rows are padded, and empty ones dropped."""

    lines: NDArray[np.int64]
    columns: list[pa.Array]
    dropped: int  # rows of empty cells, as against empty lines


def read_rows(path: Path, separator: str, width: int, skip_lines: int) -> Iterator[Rows]:
    delimiter, unclosed, line = separator if len(separator) == 1 else "\t", b"", 0
    file_has_escapes = cache(partial(_has_escapes, path, delimiter))
    for content, first_line, _ in text_blocks(path, _BLOCK_CHARACTERS, skip_lines):
        line = line if unclosed else first_line
        content = content.replace(separator.encode(), b"\t") if separator != delimiter else content
        content = unclosed + content + b"\n" * (not content.endswith(b"\n"))
        count = min(count_lines(content), _CELLS_MAX // width + 1)
        has_escapes = _BACKSLASH in content and _QUOTE in content and file_has_escapes()
        text = np.pad(np.frombuffer(content, np.uint8), (0, 8))[:-8]  # for `_copy_fields`
        at, status = 0, _DONE
        while at < text.size and status == _DONE:
            state, lines = np.array([at, line, 0]), np.empty(count, np.int64)
            spans = np.empty(count * width, np.uint32), np.empty((width, count + 1), np.int64)
            status = _split(text, ord(delimiter), has_escapes, state, lines, *spans)
            at, line, rows = state.tolist()
            if rows:
                yield _rows(text, lines[:rows], *spans)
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


def _rows(text: BytesOut, lines: IntsOut, starts: WordsOut, offsets: IntRowsOut) -> Rows:
    bases, columns = offsets_of(offsets[:, lines.size] + 8), []
    _copy_fields(text, starts, offsets, lines.size, bases, joined := np.empty(bases[-1], np.uint8))
    for edges, start, stop in zip(offsets, bases, bases[1:] - 8, strict=False):
        buffers = pa.py_buffer(edges), pa.py_buffer(joined[start:stop])
        columns.append(trimmed(pa.LargeStringArray.from_buffers(lines.size, *buffers)))
    is_filled = np.zeros(lines.size, np.bool_)
    for column in columns:
        if (is_filled := is_filled | (lengths_of(column) > 0)).all():
            return Rows(lines, columns, 0)
    return Rows(lines[is_filled], [c.filter(is_filled) for c in columns], int((~is_filled).sum()))


@kernel
def _split(
    text: BytesOut,
    delimiter: Int,
    has_escapes: Flag,
    state: IntsOut,
    lines: IntsOut,
    starts: WordsOut,
    offsets: IntRowsOut,
) -> int:
    """Find each row's line and its fields' `starts`, and each column's `offsets` as Arrow has them.

    `text` ends with a newline, and its quoted fields are unescaped in place. `state` has the next
    row's byte and line, and the count of rows found.
    """
    at, line, width, offsets[:, 0] = state[0], state[1], offsets.shape[0], 0
    while at < text.size and state[2] < lines.size:
        row, fields, start, end = np.uint64(state[2]), 0, at, delimiter
        is_too_wide = has_backslash = False
        while end != _NEWLINE:
            while byte_at(text, at) == _SPACE:
                at += 1
            start = stop = at
            if byte_at(text, at) == _QUOTE:
                at, first_line, has_tab = at + 1, line, False
                while byte_at(text, at) != _QUOTE or byte_at(text, at + 1) == _QUOTE:
                    if at + 1 == text.size:
                        return _UNCLOSED
                    byte, following = byte_at(text, at), byte_at(text, at + 1)
                    is_escape = byte == _QUOTE or (byte == _BACKSLASH and has_escapes)
                    if is_escape and following in (_QUOTE, _BACKSLASH):
                        byte, at = following, at + 1
                    line, has_tab = line + (byte == _NEWLINE), has_tab or byte == _TAB
                    text[np.uint64(stop)], stop, at = byte, stop + 1, at + 1
                if delimiter == _TAB and has_tab and line > first_line:
                    return _TAKES_ROWS
                at += 1
                while byte_at(text, at) == _SPACE:
                    at += 1
            else:
                while byte_at(text, at) != delimiter and byte_at(text, at) != _NEWLINE:
                    stop = at = at + 1
                has_backslash |= stop > start and byte_at(text, at - 1) == _BACKSLASH
            end, at = byte_at(text, at), at + 1
            if end not in (delimiter, _NEWLINE):
                return _BROKEN
            if fields < width:
                edges, starts[np.uint64(state[2] * width + fields)] = offsets[fields], start
                edges[row + np.uint64(1)] = edges[row] + stop - start
            for place in range(start, start if fields < width else stop):
                is_too_wide |= text[place] > _SPACE
            fields += 1
        if is_too_wide or (has_backslash and fields > width):
            return _ESCAPED if has_backslash else fields
        for column in range(fields, width):
            offsets[column, row + np.uint64(1)] = offsets[column, row]
        lines[row], line = state[1], line + 1
        state[0], state[1] = at, line
        state[2] += fields > 1 or start + 1 < at  # an empty line is no row
    return _DONE


@kernel
def _copy_fields(
    text: BytesOut, starts: WordsOut, offsets: IntRowsOut, rows: Int, bases: Ints, out: BytesOut
) -> None:
    """Copy each column's fields to its base in `out`. It may go up to 8 bytes past each field."""
    width = offsets.shape[0]
    for first in range(0, rows, _TILE_ROWS):
        for column in range(width):
            edges, target = offsets[column, first:], address_of(out) + bases[column]
            for row in range(min(_TILE_ROWS, rows - first)):
                source = address_of(text) + starts[np.uint64((first + row) * width + column)]
                at, stop = edges[row], edges[row + 1]
                while at < stop:
                    uint64_at(target + at)[0], source, at = uint64_at(source)[0], source + 8, at + 8
