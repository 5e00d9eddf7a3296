"""Finding users' files, and errors in them that name the file, the line and the cause."""

import glob
import gzip
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardwell.protocol.errors import InvalidInputError, ShardwellError

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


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


def opener(path: Path) -> Callable[..., Any]:
    return gzip.open if path.suffix.lower() == ".gz" else open


def size_of(path: Path) -> int:
    with reading(path):
        return path.stat().st_size


def is_marker(path: Path) -> bool:
    """Whether it is one of the files that Hadoop and desktops leave beside data."""
    return path.name.startswith((".", "_")) or path.suffix == ".crc"


def find_files(paths: Paths) -> dict[Path, Path]:
    """From files, folders and globs, each once. A folder gives all under it, by name.

    Each has the folder that it was found under, or its own if it was given by name.
    """
    found: dict[Path, tuple[Path, Path]] = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given).expanduser()
        matches, root = [path], path if path.is_dir() else path.parent
        if not path.exists():
            matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
            matches = [
                each
                for each in matches
                if not any(is_marker(Path(name)) for name in {*each.parts} - {*path.parts})
            ]
            root = next(each for each in path.parents if glob.escape(str(each)) == str(each))
        if not (files := [file for match in matches for file in _files_under(match)]):
            raise bad_data(path, None, "it holds no files" if matches else "there is no such file")
        for file in files:
            found.setdefault(file.resolve(), (file, root))
    if not found:
        raise InvalidInputError("no file was given")
    return dict(found.values())


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    with reading(path):
        entries = sorted(each for each in path.iterdir() if not is_marker(each))
    return [file for entry in entries for file in _files_under(entry)]
