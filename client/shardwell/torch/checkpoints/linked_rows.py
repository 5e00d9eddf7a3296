"""Rows for a framework's own checkpoint file. They are a checkpoint that the file points to."""

import hashlib
import logging
import re
import secrets
from pathlib import PurePath
from typing import Any

from shardwell.protocol.errors import InvalidInputError, NotFoundError, ShardwellError
from shardwell.sync import SyncClient

_VERSION = 1
_log = logging.getLogger("shardwell")


def save(ps: SyncClient, path: str, tables: list[str]) -> dict[str, Any]:
    """Save the tables for the file at `path`, and return the pointer to store in that file.

    The checkpoint's name is new, so a file that is about to be replaced keeps its rows until then.
    """
    stem = re.sub(r"[^A-Za-z0-9_.-]", "_", PurePath(path).stem)[:80].lstrip("._-") or "rows"
    name = f"{stem}_{hashlib.sha256(path.encode()).hexdigest()[:12]}-{secrets.token_hex(4)}"
    ps.save(name, tables=tables, metadata={"beside": path})
    return {"version": _VERSION, "rows": name}


def load(ps: SyncClient, pointer: dict[str, Any], tables: list[str]) -> None:
    if pointer["version"] > _VERSION:
        raise InvalidInputError("a later release of Shardwell saved this: upgrade to load it")
    try:
        ps.load(pointer["rows"], tables=tables)
    except NotFoundError as error:
        if error.code == "checkpoint_not_found":
            error.add_note(
                "It held this file's rows. They were in another cluster's store, or this is a copy "
                "of a file that has since been replaced or deleted"
            )
        raise


def delete(ps: SyncClient, path: str, old_content: bytes, keep: str | None = None) -> None:
    """Delete the rows of the file that was at `path`, which its `old_content` names.

    Other rows for that path belong to files that were moved. Training goes on if a delete fails.
    """
    for name in [
        checkpoint.name
        for checkpoint in ps.checkpoints()
        if checkpoint.metadata.get("beside") == path
    ]:
        if name.encode() in old_content:
            try:
                ps.delete_checkpoint(name)
            except NotFoundError:
                pass
            except ShardwellError as error:  # it is published, or the token may not delete
                _log.warning("checkpoint %r stays: %s", name, error)
        elif name != keep and not old_content:
            _log.warning("checkpoint %r stays, since its file %s may have been moved", name, path)
