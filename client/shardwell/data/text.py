"""Text files in blocks of whole lines, and delimited ones as string columns with line numbers."""

import csv
import io
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import polars as pl

from shardwell.data.files import bad_data, opener, reading

LINE = "line"
_SAMPLE_CHARACTERS = 1 << 20
_BLOCK_CHARACTERS = 4 << 20
_SCANNED_CHARACTERS = 1 << 19  # what is made of it stays in cache
_LINE_CHARACTERS_MAX = 1 << 20


class TextBlock(NamedTuple):
    """Whole lines of UTF-8, with plain line ends."""

    content: bytes
    first_line: int
    bytes_read: int  # of the file as it is stored


def first_lines(path: Path, count: int) -> list[str]:
    with _opened(path) as file:
        return _read_block(path, file, 1, _SAMPLE_CHARACTERS).decode().split("\n", count)[:count]


def text_blocks(path: Path, characters: int = 0) -> Iterator[TextBlock]:
    with _opened(path) as file:
        line = 1
        while content := _read_block(path, file, line, characters or _SCANNED_CHARACTERS):
            yield TextBlock(content, line, os.lseek(file.fileno(), 0, os.SEEK_CUR))
            line += int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))


def split_line(line: str, separator: str) -> list[str]:
    text, separator = _one_character(line, separator)
    with suppress(csv.Error):
        fields = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
        return [field.strip() for field in fields]
    return [line]


def read_blocks(path: Path, separator: str, columns: int, skip: int) -> Iterator[pl.DataFrame]:
    """Trimmed columns "0", "1", ... and LINE. Short rows are padded and empty ones dropped."""
    names = [str(column) for column in range(columns)]
    with _opened(path) as file:
        for _ in range(skip):
            file.readline()
        line = skip + 1
        while block := _read_block(path, file, line, _BLOCK_CHARACTERS).decode():
            block, character = _one_character(block, separator)
            rows = _parse_plain(block, character, names, line)
            if rows is None:
                rows, line = _parse_awkward(path, block, file, character, names, line)
            else:
                line += len(rows)
            rows = rows.with_columns(pl.col(names).fill_null("").str.strip_chars())
            yield rows.filter(pl.any_horizontal(pl.col(names) != ""))


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    with reading(path):
        if path.exists() and not path.is_file():
            raise bad_data(path, None, "it is not a regular file, and is read more than once")
        with opener(path)(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file


def _read_block(path: Path, file: TextIO, line: int, characters: int) -> bytes:
    block = file.read(characters)
    rest = file.readline(_LINE_CHARACTERS_MAX)
    if len(rest) == _LINE_CHARACTERS_MAX:
        cause = f"it is longer than {_LINE_CHARACTERS_MAX} characters"
        raise bad_data(path, line + block.count("\n"), cause)
    block += rest
    try:
        return block.encode()
    except UnicodeEncodeError as error:
        line += block.count("\n", 0, error.start)
        raise bad_data(path, line, "it is not UTF-8 text: save the file as UTF-8") from None


def _one_character(text: str, separator: str) -> tuple[str, str]:
    return (text, separator) if len(separator) == 1 else (text.replace(separator, "\t"), "\t")


def _parse_plain(block: str, separator: str, names: list[str], line: int) -> pl.DataFrame | None:
    """The fast way, for a block in which each line is one row of no more than the columns."""
    if f'{separator} "' in block:
        return None
    header = separator.join([*names, "extra"])
    try:
        rows = pl.read_csv(f"{header}\n{block}".encode(), separator=separator, infer_schema=False)
    except pl.exceptions.PolarsError:
        return None
    lines = block.count("\n") + (not block.endswith("\n"))
    if len(rows) != lines or rows["extra"].null_count() != lines:
        return None
    return rows.drop("extra").with_row_index(LINE, line)


def _parse_awkward(
    path: Path, block: str, file: TextIO, separator: str, names: list[str], line: int
) -> tuple[pl.DataFrame, int]:
    """The rows and the next line's number, where quotes span lines or a row may be at fault."""
    lines = list(io.StringIO(block))
    reader = csv.reader(
        itertools.chain(lines, file), delimiter=separator, skipinitialspace=True, strict=True
    )
    rows = []
    while (done := reader.line_num) < len(lines):
        try:
            fields = next(reader)
            "".join(fields).encode()
        except (csv.Error, UnicodeEncodeError) as error:
            raise bad_data(path, line + done, f"its quoting is broken ({error})") from None
        if separator == "\t" and any("\n" in field and "\t" in field for field in fields):
            cause = "a quote that opens here takes in the rows below: double it, or remove it"
            raise bad_data(path, line + done, cause)
        if any(map(str.strip, fields[len(names) :])):
            raise bad_data(path, line + done, f"it has {len(fields)} fields, not {len(names)}")
        rows.append([line + done, *(fields + [""] * len(names))[: len(names)]])
    schema = pl.Schema({LINE: pl.Int64} | dict.fromkeys(names, pl.String))
    return pl.DataFrame(rows, schema=schema, orient="row"), line + reader.line_num
