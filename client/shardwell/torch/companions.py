"""The rows that go with a framework's own checkpoint file, as a checkpoint that is named for it."""

import hashlib
import logging
import re
import secrets
from pathlib import PurePath
from typing import Any

from shardwell.protocol.errors import InvalidInputError, NotFoundError, ShardwellError
from shardwell.protocol.replies import Checkpoint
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


def save_beside(ps: SyncClient, path: str, tables: list[str], *, is_new: bool) -> str:
    """Its name is new, so that the file which is about to be replaced keeps its rows until then.

    If the file `is_new`, any earlier rows of its path belong to a file that may have been moved.
    """
    name, earlier = f"{_stem(path)}-{secrets.token_hex(4)}", _rows_of(ps, path, tables)
    if is_new and earlier:
        _log.warning("%s was moved or deleted, so its rows stay: %r", path, earlier[-1].name)
    first = earlier[-1].metadata.get("first") if earlier and not is_new else name
    ps.save(name, tables=tables, metadata={"beside": path, "first": first})
    return name


def delete_beside(ps: SyncClient, path: str, tables: list[str], but: str | None = None) -> None:
    """The rows of the file that was there last. Training goes on if they cannot be deleted."""
    for each in _rows_of(ps, path, tables):
        try:
            if each.name != but:
                ps.delete_checkpoint(each.name)
        except NotFoundError:
            pass
        except ShardwellError as error:  # it is published, or the token may not delete
            _log.warning("checkpoint %r stays: %s", each.name, error)


def _rows_of(ps: SyncClient, path: str, tables: list[str]) -> list[Checkpoint]:
    """Those of the latest file at the path, which all name the `first` that were saved for it.

    Another job may have used the same path on another machine, so only these tables' count.
    """
    own = [
        each
        for each in ps.checkpoints()
        if each.metadata.get("beside") == path
        and each.name.startswith(_stem(path))
        and each.tables.keys() == set(tables)
    ]
    return [each for each in own if each.metadata.get("first") == own[-1].metadata.get("first")]


def _stem(path: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_.-]", "_", PurePath(path).stem)[:80].lstrip("._-") or "rows"
    return f"{readable}_{hashlib.sha256(path.encode()).hexdigest()[:12]}"
