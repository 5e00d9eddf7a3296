"""The rows that go with a framework's own checkpoint file, as a checkpoint that is named for it."""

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


def pointer_to(name: str) -> dict[str, Any]:
    """What the framework's file keeps of its rows."""
    return {"version": _VERSION, "rows": name}


def load_beside(ps: SyncClient, pointer: dict[str, Any], tables: list[str]) -> None:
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


def save_beside(ps: SyncClient, path: str, tables: list[str]) -> str:
    """Its name is new, so that the file which is about to be replaced keeps its rows until then."""
    name = f"{_stem(path)}-{secrets.token_hex(4)}"
    ps.save(name, tables=tables, metadata={"beside": path})
    return name


def delete_beside(ps: SyncClient, path: str, old_text: bytes, but: str | None = None) -> None:
    """The rows that were saved for this path, and that its last file named in its text.

    Any others belong to files that were moved. Training goes on if they cannot be deleted.
    """
    for name in [each.name for each in ps.checkpoints() if each.metadata.get("beside") == path]:
        if name.encode() in old_text:
            try:
                ps.delete_checkpoint(name)
            except NotFoundError:
                pass
            except ShardwellError as error:  # it is published, or the token may not delete
                _log.warning("checkpoint %r stays: %s", name, error)
        elif name != but and not old_text:
            _log.warning("checkpoint %r stays, since its file %s may have been moved", name, path)


def _stem(path: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_.-]", "_", PurePath(path).stem)[:80].lstrip("._-") or "rows"
    return f"{readable}_{hashlib.sha256(path.encode()).hexdigest()[:12]}"
