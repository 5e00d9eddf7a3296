"""Checkpoints by name within a store. Every method blocks.

Each save writes to a folder of its own, `<name>/<save id>/`, and then replaces
`<name>/manifest.json`. Until that moment the name means the earlier save, whole.
An incremental one also names pieces in older folders, which stay for as long as any manifest does.
"""

import re
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress

from shardwell.protocol.errors import CheckpointError, NotFoundError, ShardwellError
from shardwell.protocol.replies import Checkpoints
from shardwell_server.checkpoints import manifest as manifests
from shardwell_server.checkpoints.manifest import Manifest
from shardwell_server.stores.store import Store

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


def read_all(
    store: Store, names: Iterable[str]
) -> tuple[dict[str, Manifest], dict[str, CheckpointError]]:
    """The manifests, oldest first, and what is wrong with the others."""
    found, unreadable = {}, {}
    for name in names:
        try:
            found[name] = read(store, name)
        except NotFoundError:
            continue
        except CheckpointError as error:
            unreadable[name] = error
    return dict(sorted(found.items(), key=lambda each: each[1].created)), unreadable


def list_all(store: Store) -> Checkpoints:
    found, unreadable = read_all(store, store.folders(""))
    summaries = [manifest.summary(name) for name, manifest in found.items()]
    return Checkpoints(summaries, {name: error.detail for name, error in unreadable.items()})


def absent_piece(store: Store, name: str, manifest: Manifest) -> str | None:
    """The first piece that is missing or has the wrong size."""
    files = {folder: store.files(folder) for folder in manifest.folders(name)}
    for piece in manifest.pieces:
        file = files[manifest.folder_of(name, piece)].get(piece.file)
        if file is None or file.size != piece.bytes:
            return "/".join([*(piece.folder or ()), piece.file])
    return None


def require_pieces(store: Store, name: str, manifest: Manifest) -> None:
    if piece := absent_piece(store, name, manifest):
        raise CheckpointError(
            f"checkpoint {name!r} was not saved: shard 0 cannot see the piece {piece}. "
            "All shards must share one checkpoint store",
            "store_failed",
        )


def publish(store: Store, name: str, manifest: Manifest) -> None:
    replaced = _folders_of(store, name)
    store.put(_manifest_key(name), [memoryview(manifests.encode(manifest))])
    with suppress(CheckpointError):  # the save has succeeded, and the next will try again
        _delete_unneeded(store, replaced - manifest.folders(name))


def prepare(store: Store, name: str) -> None:
    """Delete what crashed saves left, but nothing that another cluster may still be writing."""
    try:
        current = read(store, name).folders(name)
    except NotFoundError:
        current = set()
    except CheckpointError as error:
        if error.code != "checkpoint_damaged":
            raise
        return  # it may be replaced, but which folder it needs is unknown
    abandoned = set()
    for save in _saves(store, name):
        if (folder := f"{name}/{save[0]}") not in current:
            written = [file.modified for file in store.files(folder).values()]
            if time.time() - max([int(save["started"]), *written]) > _ABANDONED_AFTER_S:
                abandoned.add(folder)
    _delete_unneeded(store, abandoned)


def delete(store: Store, name: str) -> None:
    """Removes only what saves wrote, so a name that is somebody's own folder is safe."""
    saves = _saves(store, name)
    if not saves:
        read(store, name)
    folders = _folders_of(store, name) | {f"{name}/{save[0]}" for save in saves}
    store.delete(_manifest_key(name))
    _delete_unneeded(store, folders)


def _delete_unneeded(store: Store, folders: set[str]) -> None:
    if not folders:
        return
    # By their text, so that a damaged or newer manifest keeps what it names too.
    texts = {name: bytes(store.get(_manifest_key(name)) or b"") for name in store.folders("")}
    for name, _, save_id in (folder.partition("/") for folder in folders):
        # A copy of a checkpoint under another name has the same id, but its own folder.
        mention = re.compile(rf'"{re.escape(name)}",\s*"{re.escape(save_id)}"'.encode())
        is_needed = save_id.encode() in texts.get(name, b"") or any(
            map(mention.search, texts.values())
        )
        if _SAVE_ID.fullmatch(save_id) and not is_needed:
            store.delete(f"{name}/{save_id}")
            if not store.folders(name) and not store.files(name):
                store.delete(name)


def _manifest_key(name: str) -> str:
    return f"{name}/manifest.json"


def _saves(store: Store, name: str) -> list[re.Match[str]]:
    return list(filter(None, map(_SAVE_ID.fullmatch, store.folders(name))))


def _folders_of(store: Store, name: str) -> set[str]:
    with suppress(ShardwellError):
        return read(store, name).folders(name)
    return set()
