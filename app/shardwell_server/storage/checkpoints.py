"""Checkpoints by name within a store. Every method blocks.

Each save writes to a folder of its own, `<name>/<save id>/`, and then replaces
`<name>/manifest.json`. Until that moment the name means the earlier save, whole.
"""

import re
import secrets
import time
from contextlib import suppress

from shardwell.protocol.errors import CheckpointError, NotFoundError, ShardwellError
from shardwell.protocol.replies import Checkpoints
from shardwell_server.storage import manifest as manifests
from shardwell_server.storage.manifest import Manifest
from shardwell_server.storage.store import Store

_SAVE_ID = re.compile(r"save-(?P<started>\d+)-[0-9a-f-]+")
_ABANDONED_AFTER_S = 3600


def new_save_id() -> str:
    return f"save-{int(time.time())}-{secrets.token_hex(6)}"


def read(store: Store, name: str) -> Manifest:
    content = store.get(_manifest_key(name))
    if content is not None:
        return manifests.decode(name, bytes(content))
    detail = f"there is no checkpoint {name!r}"
    if _saves(store, name):
        detail += ": a save of that name began, but has no manifest and so never finished"
    raise NotFoundError(detail, "checkpoint_not_found")


def list_all(store: Store) -> Checkpoints:
    found, unreadable = [], {}
    for name in store.folders(""):
        try:
            found.append(read(store, name).summary(name))
        except NotFoundError:
            continue
        except CheckpointError as error:
            unreadable[name] = error.detail
    return Checkpoints(sorted(found, key=lambda each: each.created), unreadable)


def absent_piece(store: Store, name: str, manifest: Manifest) -> str | None:
    """The first piece that is missing or has the wrong size."""
    sizes = {file: each.size for file, each in store.files(f"{name}/{manifest.save_id}").items()}
    return next((each.file for each in manifest.pieces if sizes.get(each.file) != each.bytes), None)


def require_pieces(store: Store, name: str, manifest: Manifest) -> None:
    if piece := absent_piece(store, name, manifest):
        raise CheckpointError(
            f"checkpoint {name!r} was not saved: shard 0 cannot see the piece {piece}. "
            "All shards must share one checkpoint store",
            "store_failed",
        )


def publish(store: Store, name: str, manifest: Manifest) -> None:
    replaced = _current_save(store, name)
    store.put(_manifest_key(name), [memoryview(manifests.encode(manifest))])
    if replaced is not None:
        with suppress(CheckpointError):  # the save has succeeded, and the next will try again
            store.delete(f"{name}/{replaced}")


def prepare(store: Store, name: str) -> None:
    """Delete what crashed saves left, but nothing that another cluster may still be writing."""
    try:
        current = read(store, name).save_id
    except NotFoundError:
        current = None
    except CheckpointError as error:
        if error.code != "checkpoint_damaged":
            raise
        return  # it may be replaced, but which folder it needs is unknown
    for save in _saves(store, name):
        if save[0] != current:
            written = [file.modified for file in store.files(f"{name}/{save[0]}").values()]
            if time.time() - max([int(save["started"]), *written]) > _ABANDONED_AFTER_S:
                store.delete(f"{name}/{save[0]}")


def delete(store: Store, name: str) -> None:
    """Removes only what saves wrote, so a name that is somebody's own folder is safe."""
    saves = _saves(store, name)
    if not saves:
        read(store, name)
    store.delete(_manifest_key(name))
    for save in saves:
        store.delete(f"{name}/{save[0]}")
    if not store.folders(name) and not store.files(name):
        store.delete(name)


def _manifest_key(name: str) -> str:
    return f"{name}/manifest.json"


def _saves(store: Store, name: str) -> list[re.Match[str]]:
    return list(filter(None, map(_SAVE_ID.fullmatch, store.folders(name))))


def _current_save(store: Store, name: str) -> str | None:
    with suppress(ShardwellError):
        return read(store, name).save_id
    return None
