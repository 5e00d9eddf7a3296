"""Cuts the lines of a delimited file into fields."""

import csv
import io
import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from shardwell.data import text
from shardwell.data.batch import offsets_of
from shardwell.data.cells import Cells
from shardwell.data.files import bad_data
from shardwell.data.spelling import byte, trim, trimmed
from shardwell.runtime.jit import BytesOut, Int, IntRowsOut, IntsOut, kernel

_CELLS_MAX = 1 << 23  # at a time, however short the lines
_NEWLINE, _SPACE, _QUOTE = b'\n "'


class Rows(NamedTuple):
    """Trimmed fields, by column and then row. Short rows are padded and empty ones dropped."""

    lines: NDArray[np.int64]
    text: NDArray[np.uint8]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    dropped: int  # rows of empty cells, as against empty lines

    def cells(self, path: Path, name: str, column: int | None, separator: str) -> Cells:
        """With no column, they are empty."""
        if column is None:
            return Cells(path, name, self.lines, self.text, self.starts[0], self.starts[0])
        spans = self.starts[column], self.stops[column]
        return Cells(path, name, self.lines, self.text, *spans, separator)


def split_line(line: str, separator: str) -> list[str]:
    if len(separator) > 1:
        line, separator = line.replace(separator, "\t"), "\t"
    with suppress(csv.Error):
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        return [field.strip() for field in fields]
    return [line]


def read_rows(path: Path, separator: str, width: int, skip: int) -> Iterator[Rows]:
    """A kernel takes lines that are one row each, and the csv module all others."""
    character = separator if len(separator) == 1 else "\t"
    with text.opened(path) as file:
        for _ in range(skip):
            file.readline()
        line = skip + 1
        while block := text.read_block(path, file, line):
            block = block if len(separator) == 1 else block.replace(separator.encode(), b"\t")
            content = np.frombuffer(bytearray(block) + b"\n" * (block[-1] != _NEWLINE), np.uint8)
            room = min(int(np.count_nonzero(content == _NEWLINE)), _CELLS_MAX // width + 1)
            at = 0
            while at < content.size:
                state, lines = np.array([at, line, 0]), np.empty(room, np.int64)
                starts, stops = np.empty((2, width, room), np.int64)
                if (count := _split(content, ord(character), state, lines, starts, stops)) < 0:
                    rows, line = _parse(path, block[at:].decode(), file, character, width, line)
                    yield rows
                    break
                at, line, dropped = state.tolist()
                yield Rows(lines[:count], content, starts[:, :count], stops[:, :count], dropped)


def _parse(
    path: Path, block: str, file: TextIO, separator: str, width: int, line: int
) -> tuple[Rows, int]:
    """The rows and the next line's number, where quotes span lines or a row may be at fault."""
    lines = list(io.StringIO(block))
    reader = csv.reader(
        itertools.chain(lines, file), delimiter=separator, skipinitialspace=True, strict=True
    )
    numbers, cells, dropped = [], list[bytes](), 0
    while (done := reader.line_num) < len(lines):
        try:
            fields = next(reader)
            encoded = list(map(str.encode, fields[:width]))
        except (csv.Error, UnicodeEncodeError) as error:
            raise bad_data(path, line + done, f"its quoting is broken ({error})") from None
        if separator == "\t" and any("\n" in field and "\t" in field for field in fields):
            cause = "a quote that opens here takes in the rows below: double it, or remove it"
            raise bad_data(path, line + done, cause)
        if any(map(str.strip, fields[width:])):
            raise bad_data(path, line + done, f"it has {len(fields)} fields, not {width}")
        if any(map(str.strip, fields)):
            numbers.append(line + done)
            cells += encoded + [b""] * (width - len(encoded))
        elif lines[done].strip(" \n"):
            dropped += 1
    content = np.frombuffer(b"".join(cells), np.uint8)
    edges = offsets_of(np.fromiter(map(len, cells), np.int64))
    starts, stops = (each.reshape(-1, width).T.copy() for each in (edges[:-1], edges[1:]))
    trim(content, starts.reshape(-1), stops.reshape(-1))
    rows = Rows(np.array(numbers, np.int64), content, starts, stops, dropped)
    return rows, line + reader.line_num


@kernel
def _split(
    content: BytesOut,
    separator: Int,
    state: IntsOut,
    lines: IntsOut,
    starts: IntRowsOut,
    stops: IntRowsOut,
) -> int:
    """Returns how many rows it found, or -1.

    `state` is the byte and the line that come next, and the count of dropped rows.
    `content` ends with a newline. Doubled quotes are made single where they stand.
    """
    at, line, row, width = state[0], state[1], 0, starts.shape[0]
    while at < content.size and row < lines.size:
        column, is_filled, end, is_quoted = 0, False, separator, False
        while end != _NEWLINE:
            while byte(content, at) == _SPACE:
                at += 1
            start = stop = at
            if byte(content, at) == _QUOTE:
                at, is_quoted = at + 1, True
                while byte(content, at) != _QUOTE or byte(content, at + 1) == _QUOTE:
                    if byte(content, at) == _NEWLINE:
                        return -1
                    own = byte(content, at)
                    content[stop], stop, at = own, stop + 1, at + 1 + (own == _QUOTE)
                at += 1
                while byte(content, at) == _SPACE:
                    at += 1
            else:
                while byte(content, at) != separator and byte(content, at) != _NEWLINE:
                    at += 1
                stop = at
            end, at = byte(content, at), at + 1
            start, stop = trimmed(content, start, stop)
            if end not in (separator, _NEWLINE) or (column >= width and stop > start):
                return -1
            if column < width:
                starts[column, row], stops[column, row] = start, stop
            column, is_filled = column + 1, is_filled or stop > start
        if is_filled:
            for rest in range(column, width):
                starts[rest, row] = stops[rest, row] = 0
            lines[row], row = line, row + 1
        elif column > 1 or is_quoted:
            state[2] += 1
        line += 1
    state[0], state[1] = at, line
    return row
