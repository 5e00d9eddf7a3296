"""Reads and writes the folder of text parts in which Paddle's servers save one table."""

import gzip
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from shardwell.data.discovery import is_hidden
from shardwell.data.files import bad_data, file_errors
from shardwell.data.text import text_blocks
from shardwell.data.tokens import INTEGER, OTHER, Scanner, Tokens
from shardwell.runtime.private_files import private_opener

_PART = re.compile(r"part-(\d+)(?:-(\d+))?(?:\.gz)?", re.IGNORECASE)
_BLOCK_CHARACTERS = 4 << 20
_BUFFER_BYTES_MAX = 64 << 20


class Lines(NamedTuple):
    """Lines of one file that have equally many fields."""

    path: Path
    numbers: NDArray[np.int64]
    keys: NDArray[np.uint64]
    values: NDArray[np.float64]

    def require(self, good: NDArray[np.bool_], cause: str) -> None:
        if not good.all():
            raise bad_data(self.path, int(self.numbers[good.argmin()]), cause)


def is_part(path: Path) -> bool:
    """Return whether Paddle names files so. Spark and Hadoop write five digits: `part-00000`."""
    return re.fullmatch(r"(?i)part-\d{3}(-\d+)?(\.gz)?", path.name) is not None


def find_parts(path: Path, count: int | None) -> list[Path]:
    """List a folder's parts in order, or just `path` if it is a file.

    Raise if a part is missing or duplicated, or if there are not `count` of them.
    """
    if not path.is_dir():
        return [path]
    with file_errors(path):
        entries = sorted(entry for entry in path.iterdir() if not is_hidden(entry.name))
    matches = {entry: match for entry in entries if (match := _PART.fullmatch(entry.name))}
    if not matches:
        listed = ", ".join(entry.name for entry in entries[:8]) or "nothing"
        raise bad_data(path, None, f"it holds no part- files but {listed}: give one table's folder")
    if misnamed := [
        entry.name for entry in entries if entry not in matches and "part" in entry.name
    ]:
        raise bad_data(
            path, None, f"{misnamed[0]} is not named like part-000-00001.gz: rename or remove it"
        )
    numbers = {entry: int(match[2] or match[1]) for entry, match in matches.items()}
    seen = Counter(numbers.values())
    if duplicates := [entry.name for entry, number in numbers.items() if seen[number] > 1]:
        raise bad_data(
            path, None, f"it holds parts of two saves, such as {' and '.join(duplicates[:2])}"
        )
    if missing := [number for number in range(len(seen)) if number not in seen]:
        raise bad_data(path, None, f"part {missing[0]} is missing")
    if count and len(seen) != count:
        cause = f"it holds {len(seen)} parts, but shard_num is {count}: is the copy complete?"
        raise bad_data(path, None, cause)
    return sorted(numbers, key=numbers.__getitem__)


def read_parts(
    parts: list[Path],
    widths: list[int],
    on_read: Callable[[float], None],
    notes: list[str] | None,
    *,
    keyed: bool,
) -> Iterator[Lines]:
    """Parse the parts in order, and tell `on_read` the fraction of their bytes read so far.

    `widths` are the numbers of values that a line may have, after its key if it is `keyed`.
    A part that ends in mid-line is an error, unless there is a list of `notes` to add that to.
    """
    with file_errors(parts[0]):
        sizes = [part.stat().st_size for part in parts]
    scanner, before, total = Scanner("plain", []), 0, max(1, sum(sizes))
    for part, size in zip(parts, sizes, strict=True):
        for block in text_blocks(part, _BLOCK_CHARACTERS):
            on_read((before + block.bytes_read) / total)
            if not block.content.endswith(b"\n"):
                cause = "does not end with a newline, as Paddle's parts do: is it cut off?"
                if notes is None:
                    raise bad_data(part, None, f"it {cause} If it is complete, add the newline")
                notes.append(f"{part.name} {cause}")
            yield from _by_width(scanner.scan(part, block), widths, keyed)
        before += size


def _by_width(tokens: Tokens, widths: list[int], keyed: bool) -> Iterator[Lines]:
    starts = np.append(0, tokens.ends[:-1])[: tokens.ends.size]
    lengths = tokens.ends - starts - keyed
    if (bad := np.flatnonzero(~np.isin(lengths, widths))).size:
        raise bad_data(
            tokens.path,
            tokens.lines[bad[0]],
            f"it has {lengths[bad[0]]} values{' after its key' if keyed else ''}, and the settings "
            f"mean {' or '.join(map(str, widths))}: was it saved with these settings?",
        )
    if keyed and (bad := starts[tokens.kinds[starts] != INTEGER]).size:
        raise tokens.error(bad[0], "its key", "a 64-bit integer")
    if (bad := np.flatnonzero(tokens.kinds == OTHER)).size:
        tokens.require_nonfinite(bad)
        tokens.reals[bad] = np.nan
    if keyed:  # a key's last line wins, whatever its width
        last = starts.size - 1 - np.unique(tokens.integers[starts][::-1], return_index=True)[1]
        lengths[~np.isin(np.arange(starts.size), last)] = 0
    for width in np.unique(lengths[lengths > 0]):
        chosen = np.flatnonzero(lengths == width)
        values = tokens.reals[starts[chosen, None] + np.arange(keyed, keyed + width)]
        yield Lines(tokens.path, tokens.lines[chosen], tokens.integers[starts[chosen]], values)


class PartWriter:
    """Appends lines to gzipped parts. All parts are created, since Paddle needs even empty ones."""

    def __init__(self, folder: Path, buckets: int | None) -> None:
        names = ["000"] if buckets is None else [f"000-{n:05d}" for n in range(buckets)]
        self._paths = [folder / f"part-{name}.gz" for name in names]
        self._buffers: list[list[bytes]] = [[] for _ in names]
        self._buffered_bytes = 0

    def add(self, lines: pa.Table, keys: NDArray[np.uint64] | None = None) -> None:
        buckets = (
            np.zeros(len(lines), np.uint64) if keys is None else keys % np.uint64(len(self._paths))
        )
        order = np.argsort(buckets, kind="stable")
        written = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter=" ")
        pyarrow.csv.write_csv(lines.take(order), written, options)
        text = written.getvalue().to_pybytes()
        ends = np.append(0, np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1)
        edges = ends[np.searchsorted(buckets[order], np.arange(len(self._paths) + 1))]
        for bucket in np.flatnonzero(np.diff(edges)):
            self._buffers[bucket].append(text[edges[bucket] : edges[bucket + 1]])
        self._buffered_bytes += len(text)
        if self._buffered_bytes > _BUFFER_BYTES_MAX:
            self.flush()

    def flush(self) -> None:
        for path, buffer in zip(self._paths, self._buffers, strict=True):
            with open(path, "ab", opener=private_opener) as file:
                file.write(gzip.compress(b"".join(buffer), compresslevel=1, mtime=0))
            buffer.clear()
        self._buffered_bytes = 0
