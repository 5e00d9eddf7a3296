"""Errors in users' files, which name the file, the line and the cause."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwell.protocol.errors import InvalidInputError, ShardwellError


def bad_data(path: Path, line: int | None, cause: str) -> InvalidInputError:
    return InvalidInputError(f"{path}{f', line {line}' if line else ''}: {cause}", "bad_data")


@contextmanager
def reading(path: Path, *others: type[BaseException]) -> Iterator[None]:
    """Report a failure to read or write `path`, or an error of the `others`, as ours."""
    faults: tuple[type[BaseException], ...] = (OSError, EOFError, zlib.error, *others)
    try:
        yield
    except ShardwellError:
        raise
    except faults as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:300]
        raise bad_data(path, None, cause) from None


def is_marker(path: Path) -> bool:
    """Whether it is one of the files that Hadoop and desktops leave beside data."""
    return path.name.startswith((".", "_")) or path.suffix == ".crc"
