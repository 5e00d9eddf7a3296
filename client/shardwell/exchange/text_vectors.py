"""Reads word2vec and GloVe text files, which have an id and its vector on each line.

A word2vec file starts with a line that gives the number of rows and their width.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwell.data.files import bad_data, size_of
from shardwell.data.text import first_lines, text_blocks
from shardwell.data.tokens import OTHER, WHOLE, Scanner, Tokens
from shardwell.exchange.source import NEEDS_SLOT, NOT_FINITE, ImportJob, ImportSource, as_weights
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import InvalidInputError
from shardwell.tables.hashing import hash_spans

_BLOCK_CHARACTERS = 2 << 20
_SAMPLE_LINES = 20


def shape_of(path: Path) -> tuple[int | None, int] | None:
    """Return the declared row count, if any, and the width; or None for another kind of file."""
    try:
        lines = [
            words for line in first_lines(path, _SAMPLE_LINES) if (words := line.encode().split())
        ]
    except InvalidInputError:
        return None
    if not lines:
        return None
    first, *rest = lines
    if len(first) == 2 and all(word.isdigit() for word in first):
        count, width = map(int, first)
        if width and (width == 1 or not rest or len(rest[0]) > 2):
            return count, width
    return (None, len(first) - 1) if len(first) > 1 and all(map(_is_number, first[1:])) else None


def from_text(request: ImportJob, count: int | None, width: int) -> ImportSource:
    request.reject_options("variable", "keys", "names")
    path, size = request.path, size_of(request.path)
    if request.options.get("kind") == "dense":
        raise bad_data(path, None, "its rows have ids, so it cannot become a dense table")

    def chunks() -> Iterator[Chunk]:
        scanner, rows, headers = Scanner("plain", []), 0, int(count is not None)
        for block in text_blocks(path, _BLOCK_CHARACTERS):
            request.set_share(block.bytes_read / size)
            tokens = scanner.scan(path, block)
            edges = np.append(0, tokens.ends)[headers:]
            headers *= not tokens.ends.size
            if edges.size > 1:
                rows += edges.size - 1
                yield _chunk(request, tokens, edges[:-1], edges[1:], width)
        if count not in (None, rows):
            raise bad_data(path, None, f"it has {rows:,} rows, and its first line says {count:,}")

    return ImportSource.of_rows(request, (0, width), chunks())


def _chunk(
    request: ImportJob,
    tokens: Tokens,
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
    width: int,
) -> Chunk:
    """Parse lines into rows. An id may contain spaces, as in GloVe, unless it ends in a number."""
    lasts = ends - width - 1  # the last token of each id
    is_malformed = (lasts < starts) | (
        (lasts > starts) & (tokens.kinds[np.maximum(lasts, 0)] != OTHER)
    )
    if is_malformed.any():
        at = is_malformed.argmax()
        cause = f"it has {ends[at] - starts[at] - 1} values after its id, not {width}"
        raise bad_data(tokens.path, tokens.line(starts[at]), cause)
    places = lasts[:, None] + np.arange(1, width + 1)
    values, is_word = tokens.reals[places], tokens.kinds[places] == OTHER
    if (words := places[is_word]).size:
        tokens.require_nonfinite(words)
        if not request.options.get("skip_nonfinite"):
            raise bad_data(tokens.path, tokens.line(words[0]), f"it {NOT_FINITE}")
        values[is_word] = np.nan
    if (slot := request.options.get("slot")) is not None:
        spans = (tokens.spans[edge].astype(np.int64) for edge in (2 * starts, 2 * lasts + 1))
        keys = hash_spans(slot, np.frombuffer(tokens.text, np.uint8), *spans)
    elif (bad_ids := starts[(tokens.kinds[starts] > WHOLE) | (lasts > starts)]).size:
        raise tokens.error(bad_ids[0], "its id", f"a 64-bit integer: {NEEDS_SLOT}")
    else:
        keys = tokens.integers[starts]
    return Chunk.of(keys, as_weights(request, values))


def _is_number(word: bytes) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
