"""Checkpoints by name within a store. Every function blocks.

Each save writes to a folder of its own, `<name>/<save id>/`, and then replaces
`<name>/manifest.json`. Until that moment the name means the earlier save, whole.
An incremental one also names older folders, which stay for as long as any manifest does.
"""

import re
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress

from shardwell.protocol.errors import CheckpointError, NotFoundError, ShardwellError
from shardwell.protocol.model import SAVE_ID, is_name
from shardwell.protocol.replies import Checkpoints
from shardwell_server.checkpoints import manifest as manifests
from shardwell_server.checkpoints.manifest import Manifest
from shardwell_server.stores.store import File, Store

INDEX = "index.json"
_CHANGED = ".changed"
_ABANDONED_AFTER_S = 3600


def names(store: Store) -> list[str]:
    """Of the folders that could be checkpoints."""
    return list(filter(is_name, store.folders("")))


def read(store: Store, name: str) -> Manifest:
    if (manifest := _find(store, name)) is not None:
        return manifest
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
            if (manifest := _find(store, name)) is not None:
                found[name] = manifest
        except CheckpointError as error:
            unreadable[name] = error
    return dict(sorted(found.items(), key=lambda each: each[1].created)), unreadable


def list_all(store: Store) -> Checkpoints:
    summaries, causes = [], dict[str, str]()
    for name in names(store):  # one at a time, since a manifest may take megabytes
        found, unreadable = read_all(store, [name])
        summaries += [manifest.summary(name) for manifest in found.values()]
        causes |= {own: error.detail for own, error in unreadable.items()}
    return Checkpoints(sorted(summaries, key=lambda each: each.created), causes)


def replaced_by_a_save(store: Store, name: str) -> Manifest | None:
    """It refuses a name that may not be replaced. A damaged checkpoint may be."""
    try:
        return _find(store, name)
    except CheckpointError as error:
        if error.code != "checkpoint_damaged":
            raise
        return None


def put(store: Store, name: str, manifest: Manifest, version: int = manifests.VERSION) -> None:
    replaced = _folders_of(store, name)
    store.put(f"{name}/{manifest.save_id}/{INDEX}", [memoryview(manifest.index())])
    store.put(_manifest_key(name), [memoryview(manifests.encode(manifest, version))])
    with suppress(CheckpointError):  # the save has succeeded, and a sweep will try again
        _note_change(store)
        _delete_unneeded(store, replaced - manifest.folders(name))


def delete(store: Store, name: str) -> None:
    """Removes only what saves wrote, so a name that is somebody's own folder is safe."""
    saves = _saves(store, name)
    if not saves:
        read(store, name)
    folders = _folders_of(store, name) | {f"{name}/{save[0]}" for save in saves}
    store.delete(_manifest_key(name))
    with suppress(CheckpointError):  # deleting must work on a full disk
        _note_change(store)
    _delete_unneeded(store, folders)


def sweep(store: Store, names: Iterable[str]) -> None:
    """Delete what crashed saves left, but nothing that another cluster may still be writing."""
    old, now = set(), time.time()
    for name in names:
        saves = [each for each in _saves(store, name) if now - int(each[1]) > _ABANDONED_AFTER_S]
        with suppress(CheckpointError):  # which folders it needs is then unknown
            needed = manifest.folders(name) if saves and (manifest := _find(store, name)) else ()
            old |= {f"{name}/{save[0]}" for save in saves}.difference(needed)
    for folder in _unneeded(store, old):
        if all(now - file.modified > _ABANDONED_AFTER_S for file in store.files(folder).values()):
            _delete_folder(store, folder)


def last_change(store: Store) -> bytes | None:
    """It differs after any checkpoint has come or gone, so that followers need list nothing."""
    content = store.get(_CHANGED)
    return None if content is None else bytes(content)


def _note_change(store: Store) -> None:
    store.put(_CHANGED, [memoryview(secrets.token_hex(8).encode())])


def _find(store: Store, name: str) -> Manifest | None:
    content = store.get(_manifest_key(name))
    return None if content is None else manifests.decode(name, bytes(content))


def _delete_unneeded(store: Store, folders: set[str]) -> None:
    for folder in _unneeded(store, folders):
        _delete_folder(store, folder)


def _unneeded(store: Store, folders: set[str]) -> list[str]:
    """By the manifests' text, so that a damaged or newer one keeps what it names too."""
    left = {tuple(folder.split("/")) for folder in folders}
    left = {(name, save_id) for name, save_id in left if SAVE_ID.fullmatch(save_id)}
    for holder in names(store) if left else ():
        text = bytes(store.get(_manifest_key(holder)) or b"").decode(errors="replace")
        text = re.sub(r'"covers":\[[^]]*\]', "", text)  # saves that it names, and does not need
        # A copy of a checkpoint under another name has the same id, but its own folder.
        left -= set(re.findall(r'"([^"]+)",\s*(?:"save_id":\s*)?"(save-[^"]+)"', text))
        left = {(name, save_id) for name, save_id in left if name != holder or save_id not in text}
    return sorted(map("/".join, left))


def _delete_folder(store: Store, folder: str) -> None:
    store.delete(folder)
    name = folder.partition("/")[0]
    if not store.folders(name) and all(map(_is_abandoned_draft, store.files(name).items())):
        store.delete(name)


def _is_abandoned_draft(entry: tuple[str, File]) -> bool:
    """A folder store's crash in the middle of a manifest leaves one."""
    name, file = entry
    return name.startswith(".manifest.json.") and time.time() - file.modified > _ABANDONED_AFTER_S


def _manifest_key(name: str) -> str:
    return f"{name}/manifest.json"


def _saves(store: Store, name: str) -> list[re.Match[str]]:
    return list(filter(None, map(SAVE_ID.fullmatch, store.folders(name))))


def _folders_of(store: Store, name: str) -> set[str]:
    with suppress(ShardwellError):
        return read(store, name).folders(name)
    return set()
