"""Errors about the user's files, in the form that the readers give theirs."""

from pathlib import Path

import shardwell as sw


def bad_data(path: Path, cause: str, line: int | None = None) -> sw.InvalidInputError:
    place = path if line is None else f"{path}, line {line}"
    return sw.InvalidInputError(f"{place}: {cause}", "bad_data")
