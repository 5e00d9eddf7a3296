"""Reads text files that have an id and its vector on each line, as word2vec and GloVe write."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwell.data.cells import ID_BYTES_MAX
from shardwell.data.files import bad_data, size_of
from shardwell.data.text import TextBlock, text_blocks
from shardwell.data.tokens import FRACTION, OTHER, WHOLE, Scanner, Tokens
from shardwell.exchange.source import NEEDS_SLOT, NOT_FINITE, ImportJob, ImportSource, as_weights
from shardwell.exchange.text_layout import IF_IDS, QUOTED_ID, TextLayout
from shardwell.protocol.chunks import Chunk
from shardwell.tables.hashing import hash_ids, hash_spans

_BLOCK_CHARACTERS = 2 << 20
_QUOTED_ID = re.compile(f"\n{QUOTED_ID}".encode())  # far quicker to find than with ^


def from_text(request: ImportJob, layouts: Mapping[Path, TextLayout]) -> ImportSource:
    request.reject_options("variable", "keys", "names")
    if request.options.get("kind") == "dense":
        raise bad_data(request.path, None, "its rows have ids, so it cannot become a dense table")
    (first, (width, *_)), *_ = layouts.items()
    for path, layout in layouts.items():
        if layout.width != width:
            cause = f"its vectors have {layout.width} values, and those of {first} have {width}"
            raise bad_data(path, layout.lines_before_rows + 1, cause)
    if header := next((layout.header for layout in layouts.values() if layout.header), None):
        request.notes.append(f"the header {header[:40]!r} was skipped")

    def chunks() -> Iterator[Chunk]:
        scanner, bytes_before, size = Scanner("plain", []), 0, sum(map(size_of, layouts))
        for path, layout in layouts.items():
            rows = 0
            skipped = layout.lines_before_rows
            for block in text_blocks(path, _BLOCK_CHARACTERS, skipped, keep_marks=True):
                _refuse_joined_files(path, block, layout)
                request.set_share((bytes_before + block.bytes_read) / size)
                if (tokens := scanner.scan(path, _plain_rows(block, layout))).ends.size:
                    rows += tokens.ends.size
                    yield _chunk(request, tokens, layout)
            if (declared := layout.declared_rows) not in (None, rows):
                raise bad_data(
                    path, None, f"it has {rows:,} rows, and its first line says {declared:,}"
                )
            bytes_before += size_of(path)

    return ImportSource.of_rows(request, (0, width), chunks())


def _refuse_joined_files(path: Path, block: TextBlock, layout: TextLayout) -> None:
    """Raise at a second header or byte order mark.

    The mark is not simply removed, since a vocabulary from the web may have a word both with and
    without one. A file that counts its rows is not joined, so there it is a part of the id.
    """
    causes = {}
    if layout.header:
        causes[f"\n{layout.header}\n"] = "it repeats the header: remove it"
    if layout.declared_rows is None and not block.content.isascii():
        causes["\n\ufeff"] = f"it starts with a byte order mark: remove that. {IF_IDS}"
    for start, cause in causes.items():
        if (at := (b"\n" + block.content).find(start.encode())) >= 0:
            raise bad_data(path, block.first_line + block.content.count(b"\n", 0, at), cause)


def _plain_rows(block: TextBlock, layout: TextLayout) -> TextBlock:
    """Remove the quotes around ids."""

    def unquoted(match: re.Match[bytes]) -> bytes:
        is_quoted = any(mark in match[1] for mark in layout.quoted_for)
        return b"\n" + match[1].replace(b'""', b'"') + b"\t" if is_quoted else match[0]

    if b'"' not in block.content:
        return block
    return block._replace(content=_QUOTED_ID.sub(unquoted, b"\n" + block.content)[1:])


def _chunk(request: ImportJob, tokens: Tokens, layout: TextLayout) -> Chunk:
    starts, width = np.append(0, tokens.ends[:-1]), layout.width
    lasts = _last_words_of_ids(tokens, starts, width)
    if (bad_rows := np.flatnonzero(tokens.ends - lasts - 1 != width)).size:
        row = bad_rows[0]
        cause = f"it has {tokens.ends[row] - lasts[row] - 1} values after its id, not {width}"
        raise bad_data(tokens.path, tokens.lines[row], cause)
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
        if layout.has_whole_ids:  # as a matrix of doubles has them, 7.0 is the id 7
            doubles = _doubles_among(tokens, starts[lasts == starts])
            _refuse_rounded_ids(tokens, doubles)
            whole = doubles[tokens.kinds[doubles] == WHOLE]
            keys[starts.searchsorted(whole)] = hash_ids(slot, tokens.integers[whole].view(np.int64))
    elif (bad_ids := starts[(tokens.kinds[starts] > WHOLE) | (lasts > starts)]).size:
        first, last = bad_ids[0], lasts[starts.searchsorted(bad_ids[0])]
        name = " ".join(map(tokens.value, range(first, last + 1)))[:40]
        advice = "" if tokens.kinds[last] == FRACTION else f": {NEEDS_SLOT}"
        cause = f"its id is {name!r}, not a 64-bit integer{advice}"
        raise bad_data(tokens.path, tokens.line(first), cause)
    else:
        _refuse_rounded_ids(tokens, starts[tokens.kinds[starts] == WHOLE])
        keys = tokens.integers[starts]
    return Chunk.of(keys, as_weights(request, values))


def _refuse_rounded_ids(tokens: Tokens, ids: NDArray[np.int64]) -> None:
    """Raise for an id such as 1.23457e+06, which `%g` and spreadsheets cut to six digits.

    A double of 2**53 or more may have lost digits too.
    """
    starts, stops = (tokens.spans[2 * ids + edge].astype(np.int64) for edge in (0, 1))
    has_exponent = np.frombuffer(tokens.text, np.uint8)[np.maximum(stops - 3, starts)] == ord("+")
    digits = np.minimum(stops - starts - len(".e+06"), 20)
    is_rounded = has_exponent & (digits >= 6) & (np.abs(tokens.reals[ids]) >= 10.0**digits)
    is_rounded |= np.abs(tokens.reals[ids]) >= 2**53
    if is_rounded.any():
        raise tokens.error(ids[is_rounded][0], "its id", "exact: write ids with all their digits")


def _doubles_among(tokens: Tokens, ids: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the ids that are written as 7.0 or 7e+00. One such as 7e12 may be hexadecimal."""
    numbers = ids[np.isin(tokens.kinds[ids], (WHOLE, FRACTION))]
    texts = tokens.texts(numbers, ID_BYTES_MAX)
    return numbers[(np.strings.find(texts, b".") >= 0) | (np.strings.find(texts, b"+") > 0)]


def _last_words_of_ids(tokens: Tokens, starts: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    """Return the last token of each line's id.

    A tab ends an id. Without one, an id may have spaces, as in GloVe, unless it ends in a number,
    or holds a vector, as when two lines ran together.
    """
    lasts = np.maximum(tokens.ends - width - 1, starts)
    has_vector = (lasts - starts >= width) & (tokens.kinds[lasts - 1] == FRACTION)
    lasts = np.where((tokens.kinds[lasts] == OTHER) & ~has_vector, lasts, starts)
    if b"\t" not in tokens.text:
        return lasts
    tabs = np.flatnonzero(np.frombuffer(tokens.text + b"\t", np.uint8) == ord("\t"))
    offsets = tokens.spans[::2]
    before_tabs = np.searchsorted(offsets, tabs[np.searchsorted(tabs, offsets[starts])]) - 1
    return np.where(before_tabs < tokens.ends - 1, before_tabs, lasts)
