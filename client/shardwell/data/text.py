"""Text files in blocks of whole lines."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from shardwell.data.files import bad_data, opener, reading

_SAMPLE_CHARACTERS = 1 << 20
_BLOCK_CHARACTERS = 4 << 20  # a saved run's fingerprint of its tables depends on it
_SCANNED_CHARACTERS = 1 << 19  # what is made of it stays in cache
_LINE_CHARACTERS_MAX = 1 << 20


class TextBlock(NamedTuple):
    """Whole lines of UTF-8, with plain line ends."""

    content: bytes
    first_line: int
    bytes_read: int  # of the file as it is stored


def first_lines(path: Path, count: int) -> list[str]:
    with opened(path) as file:
        return read_block(path, file, 1, _SAMPLE_CHARACTERS).decode().split("\n", count)[:count]


def text_blocks(path: Path, characters: int = 0) -> Iterator[TextBlock]:
    with opened(path) as file:
        line = 1
        while content := read_block(path, file, line, characters or _SCANNED_CHARACTERS):
            yield TextBlock(content, line, os.lseek(file.fileno(), 0, os.SEEK_CUR))
            line += int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    with reading(path):
        if path.exists() and not path.is_file():
            raise bad_data(path, None, "it is not a regular file, and is read more than once")
        with opener(path)(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file


def read_block(path: Path, file: TextIO, line: int, characters: int = 0) -> bytes:
    block = file.read(characters or _BLOCK_CHARACTERS)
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
