"""Opens users' files, and reports errors in them with the file, the line and the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from shardwell.protocol.errors import InvalidInputError, ShardwellError

CODECS = {".gz": "gzip", ".gzip": "gzip", ".deflate": "gzip", ".bz2": "bz2"}
CODECS |= {".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".br": "brotli"}
PARQUET_MAGIC = b"PAR1"


def bad_data(path: Path, line: int | None, cause: str) -> InvalidInputError:
    """Return the error for a fault in a file, worded as a reader's are."""
    return InvalidInputError(f"{path}{f', line {line}' if line else ''}: {cause}", "bad_data")


@contextmanager
def file_errors(path: Path, *others: type[BaseException]) -> Iterator[None]:
    """Raise `bad_data` for a failure to read or write `path`, or for an error of the `others`."""
    faults: tuple[type[BaseException], ...] = (OSError, EOFError, *others)
    try:
        yield
    except ShardwellError:
        raise
    except faults as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:300]
        raise bad_data(path, None, cause) from None


@contextmanager
def decompressed(path: Path) -> Iterator[tuple[Any, BinaryIO]]:
    """Yield a stream of the file's content, and the file as it is stored."""
    with file_errors(path):
        if path.exists() and not path.is_file():
            raise bad_data(path, None, "it is not a regular file, and is read more than once")
        with path.open("rb") as file:
            if path.suffix in (".snappy", ".lzo", ".lz4") and file.peek(1)[:1] == b"\0":
                cause = "it is compressed in Hadoop's blocks of Snappy, LZO or LZ4: use gzip"
                raise bad_data(path, None, cause)
            # Names such as `.parquet.gzip` tell of the compression inside a Parquet file.
            codec = None if file.peek(4)[:4] == PARQUET_MAGIC else CODECS.get(path.suffix.lower())
            yield pa.CompressedInputStream(file, codec) if codec else file, file


def first_bytes(path: Path, count: int = 512) -> bytes:
    with decompressed(path) as (stream, _):
        return bytes(stream.read(count))


def is_parquet(path: Path) -> bool:
    return first_bytes(path, 4) == PARQUET_MAGIC


def size_of(path: Path) -> int:
    with file_errors(path):
        return path.stat().st_size
