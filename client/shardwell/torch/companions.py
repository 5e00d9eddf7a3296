"""The rows that go with a framework's own checkpoint file, as a checkpoint that is named for it."""

import hashlib
import re
import secrets
from contextlib import suppress
from pathlib import PurePath

from shardwell.protocol.errors import NotFoundError
from shardwell.sync import SyncClient


def save_beside(ps: SyncClient, path: str, tables: list[str]) -> str:
    """Its name is new, so that the file which is about to be replaced keeps its rows until then."""
    name = f"{_stem(path)}-{secrets.token_hex(4)}"
    ps.save(name, tables=tables, metadata={"beside": path})
    return name


def delete_beside(ps: SyncClient, path: str, but: str | None = None) -> None:
    for each in ps.checkpoints():
        if each.name.startswith(_stem(path)) and each.name != but:
            with suppress(NotFoundError):
                ps.delete_checkpoint(each.name)


def _stem(path: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_.-]", "_", PurePath(path).stem)[:80].lstrip(".-")
    return f"{readable}_{hashlib.sha256(path.encode()).hexdigest()[:12]}"
