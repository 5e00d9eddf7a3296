"""Keeps a checkpoint under a new name before a save replaces it. Every function blocks.

No rows are copied: the new manifest refers to the pieces where they are, and a folder is never
deleted while a manifest names it. The caller replaces the original only afterwards, so a crash at
any point leaves the checkpoint under at least one of the two names.
"""

import itertools
import re
from datetime import UTC, datetime

import orjson

from shardwell.protocol.model import NAME_LENGTH_MAX, new_save_id, qualified, split_name
from shardwell.protocol.replies import Piece
from shardwell_server.checkpoints import repository
from shardwell_server.checkpoints.manifest import Manifest, checksum
from shardwell_server.stores.store import CheckpointStore

# A prefix, unlike a suffix, keeps the name out of patterns such as `day-*`.
PREFIX = "kept-"
_KEPT_NAME = re.compile(rf"{PREFIX}\d{{8}}-\d{{6}}-[0-9a-f]{{4}}-.+")


def is_kept(name: str) -> bool:
    return _KEPT_NAME.fullmatch(name) is not None


def keep(store: CheckpointStore, name: str, manifest: Manifest) -> str:
    """Make the checkpoint available under a new name, and return that name.

    The name is derived from the save id, so a retry after a crash makes no second copy.
    """

    def with_explicit_folders(pieces: list[Piece]) -> list[Piece]:
        return [
            piece.with_changes({"folder": piece.folder or (name, manifest.save_id)})
            for piece in pieces
        ]

    tables = {
        table: saved.with_changes({"pieces": with_explicit_folders(saved.pieces), "update": None})
        for table, saved in manifest.tables.items()
    }
    attachments = {
        key: with_explicit_folders(pieces) for key, pieces in manifest.attachments.items()
    }
    # Without a root, saves based on the kept checkpoint start a chain that `--follow` tells apart.
    moved = manifest.with_changes(
        {"tables": tables, "attachments": attachments, "root": None, "saved_as": None}
    )
    kept_name = _free_name(store, name, manifest.created, manifest.save_id)
    repository.put(store, kept_name, moved)
    return kept_name


def keep_damaged(store: CheckpointStore, name: str, new_folders: set[str]) -> str:
    """Keep a damaged manifest and all pieces that it may refer to, and return the new name.

    The result does not load. It protects the pieces from cleanup until somebody deletes it.
    `new_folders` are those of the save that is replacing the checkpoint.
    """
    save_id, content = new_save_id(), repository.manifest_bytes(store, name) or b""
    folders = (repository.save_folders(store, name) - new_folders) | repository.folders_named_in(
        content
    )
    listing = orjson.dumps({"folders": [folder.split("/") for folder in sorted(folders)]})
    kept_name = _free_name(store, name, datetime.now(UTC), save_id)
    store.put(f"{kept_name}/{save_id}/damaged-manifest.json", [memoryview(content)])
    store.put(repository.manifest_key(kept_name), [memoryview(listing)])
    return kept_name


def _free_name(store: CheckpointStore, name: str, created: datetime, save_id: str) -> str:
    """Return a name that is unused, or that already holds this save."""
    bare, namespace = split_name(name)
    for attempt in itertools.count():
        tag = checksum([f"{name}/{save_id}/{attempt}".encode()])[:4]
        full = f"{PREFIX}{created:%Y%m%d-%H%M%S}-{tag}-{bare}"
        candidate = qualified(full[:NAME_LENGTH_MAX], namespace)
        manifests, unreadable = repository.read_all(store, [candidate])
        if any(error.code == "store_failed" for error in unreadable.values()):
            raise unreadable[candidate]
        if not unreadable and all(other.save_id == save_id for other in manifests.values()):
            break
    return candidate
