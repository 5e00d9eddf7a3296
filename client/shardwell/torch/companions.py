"""The rows that go with a framework's own checkpoint file, as a checkpoint that is named for it."""

import hashlib
import logging
import re
import secrets
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from shardwell.protocol.errors import InvalidInputError, NotFoundError, ShardwellError
from shardwell.protocol.replies import Checkpoint
from shardwell.sync import SyncClient

_VERSION = 1


def pointer_to(name: str) -> dict[str, Any]:
    """What the framework's file keeps of its rows."""
    return {"version": _VERSION, "rows": name}


def load_beside(ps: SyncClient, pointer: dict[str, Any], tables: list[str]) -> None:
    if pointer["version"] > _VERSION:
        raise InvalidInputError("a later release of Shardwell saved this: upgrade to load it")
    ps.load(pointer["rows"], tables=tables)


def save_beside(ps: SyncClient, path: str, tables: list[str]) -> str:
    """Its name is new, so that the file which is about to be replaced keeps its rows until then."""
    name = f"{_stem(path)}-{secrets.token_hex(4)}"
    ps.save(name, tables=tables, metadata={"beside": path})
    return name


def delete_beside(
    ps: SyncClient, is_gone: Callable[[str], bool], tables: list[str], but: str | None = None
) -> None:
    """The rows of the files that are gone. Training goes on if they cannot be deleted.

    Another job may have used the same path on another machine, so only these tables' are deleted.
    """
    for each in ps.checkpoints():
        path = _path_of(each)
        if path and each.name != but and each.tables.keys() == set(tables) and is_gone(path):
            try:
                ps.delete_checkpoint(each.name)
            except NotFoundError:
                pass
            except ShardwellError as error:  # it is published, or the token may not delete
                logging.getLogger("shardwell").warning("checkpoint %r stays: %s", each.name, error)


def _path_of(checkpoint: Checkpoint) -> str | None:
    path = checkpoint.metadata.get("beside")
    return path if isinstance(path, str) and checkpoint.name.startswith(_stem(path)) else None


def _stem(path: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_.-]", "_", PurePath(path).stem)[:80].lstrip("._-") or "rows"
    return f"{readable}_{hashlib.sha256(path.encode()).hexdigest()[:12]}"
