"""Reads text files in blocks of whole lines, and refuses other programs' files by name."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shardwell.data.files import bad_data, decompressed, first_bytes

LINE_CHARACTERS_MAX = 1 << 20
_SAMPLE_BYTES_MAX = 1 << 20
_SAMPLED_CHARACTERS = 1 << 16  # at a time
_SCANNED_CHARACTERS = 1 << 19  # what is made of it stays in cache
_SIGNATURES = {
    "Parquet, among text files": rb"PAR1.*\x00",
    "a TFRecord file": rb"(?!\0{3}).{3}\0{5}.{4}[\n\x12]",
    "an ORC file": rb"ORC.*\x00",
    "an Avro file": rb"Obj\x01",
    "an Arrow or Feather file": rb"ARROW1\0|\xff{4}",
    "a pickle from torch.save": rb"PK\x03\x04.{26}[^/]*/data\.pkl",
    "a zip archive or an Excel workbook": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "a tar archive": rb".{257}ustar *\0",
    "compressed with xz, LZO or Snappy": rb"\xfd7zXZ|\x89LZO|\xff\x06\0\0sNaPpY",
    "compressed, but not named .gz, .bz2 or .zst": rb"\x1f\x8b|BZh\d1AY&SY|\x28\xb5\x2f\xfd",
    "an HDF5 or NumPy file": rb"\x89HDF|\x93NUMPY",
    "JSON": rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"[^"\n]*"\s*:',
    "word2vec's binary format": rb"\d+ \d+\n[^ \n]+ .*[\0-\x08\x0e-\x1f]",
    "a Git LFS pointer": rb"version https://git-lfs",
    # UTF-16 has zero bytes too, and gets its own advice.
    "binary": rb"(?!\xff\xfe|\xfe\xff|(.\0){4})(?=.*[\x80-\xff]).*\0.*\0",
}


class TextBlock(NamedTuple):
    """Whole lines of UTF-8, with plain line ends."""

    content: bytes
    first_line: int
    bytes_read: int  # of the file as it is stored


def foreign_format(path: Path) -> str | None:
    """Return what the file is, if it is not text that can be read."""
    start = first_bytes(path)
    return next((name for name, mark in _SIGNATURES.items() if re.match(mark, start, re.S)), None)


def first_lines(path: Path, count: int) -> list[str]:
    content = b""
    for block in text_blocks(path, _SAMPLED_CHARACTERS):
        content += block.content
        if count_lines(content) >= count or len(content) > _SAMPLE_BYTES_MAX:
            break
    return content.decode().split("\n", count)[:count]


def text_blocks(
    path: Path, characters: int = 0, skip_lines: int = 0, *, keep_marks: bool = False
) -> Iterator[TextBlock]:
    """Yield the lines, by default without the byte order marks that joined files leave."""
    if kind := foreign_format(path):
        cause = f"it is {kind}, and cannot be read: give only Parquet files, or only text files"
        raise bad_data(path, None, f"{cause} such as CSV")
    with decompressed(path) as (stream, stored):
        file = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
        for _ in range(skip_lines):
            file.readline()
        line = skip_lines + 1
        while block := file.read(characters or _SCANNED_CHARACTERS):
            if len(rest := file.readline(LINE_CHARACTERS_MAX)) == LINE_CHARACTERS_MAX:
                cause = f"it is longer than {LINE_CHARACTERS_MAX} characters"
                raise bad_data(path, line + block.count("\n"), cause)
            if "\ufeff" in (block := block + rest) and not keep_marks:
                block = re.sub("(?m)^\ufeff+", "", block)
            try:
                content = block.encode()
            except UnicodeEncodeError as error:
                line += error.object.count("\n", 0, error.start)
                raise bad_data(path, line, "it is not UTF-8 text: save the file as UTF-8") from None
            yield TextBlock(content, line, stored.tell())
            line += count_lines(content)


def count_lines(content: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))


def padded_texts(
    text: NDArray[np.uint8], starts: NDArray[np.int64], stops: NDArray[np.int64]
) -> NDArray[np.bytes_]:
    """Return these spans of `text` as an array of byte strings."""
    width = int((sizes := stops - starts).max(initial=1))
    cells = sliding_window_view(np.pad(text, (0, width)), width)[starts]
    return np.asarray((cells * (np.arange(width) < sizes[:, None])).view(f"S{width}").reshape(-1))
