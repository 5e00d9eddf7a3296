"""Paths as users type them."""

import os
from pathlib import Path

from shardwell.protocol.errors import InvalidInputError


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Replace a leading `~` or `~user` by that home directory."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise InvalidInputError(
            f"{path}: there is no such home directory. If the ~ is part of a name, give its "
            "absolute path"
        ) from None
