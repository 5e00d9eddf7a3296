"""Finds, commits and deletes checkpoints by name in a store. Every function blocks.

Each save writes to a new folder, `<name>/<save id>/`, and commits by atomically replacing
`<name>/manifest.json`. Until then, the name refers to the earlier save, which is intact. An
incremental checkpoint also refers to older folders. A folder is deleted only once no manifest
refers to it.
"""

import re
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from shardwell.protocol.errors import CheckpointError, NotFoundError
from shardwell.protocol.model import SAVE_ID, is_name
from shardwell.protocol.replies import Checkpoints
from shardwell_server.checkpoints import manifest as manifests
from shardwell_server.checkpoints.manifest import Manifest
from shardwell_server.stores.store import CheckpointStore, FileInfo

INDEX = "index.json"
_CHANGED = ".changed"
_ABANDONED_AFTER_S = 3600


def list_names(store: CheckpointStore) -> list[str]:
    """List the folders whose names are valid checkpoint names, with or without a manifest."""
    return list(filter(is_name, store.folders("")))


def read(store: CheckpointStore, name: str) -> Manifest:
    if (manifest := _find(store, name)) is not None:
        return manifest
    detail = f"there is no checkpoint {name!r}"
    if _save_id_matches(store, name):
        detail += ": a save of that name began, but has no manifest and so never finished"
    raise NotFoundError(detail, "checkpoint_not_found")


def read_all(
    store: CheckpointStore, names: Iterable[str]
) -> tuple[dict[str, Manifest], dict[str, CheckpointError]]:
    """Return the readable manifests by name, oldest first, and an error for each unreadable one."""
    readable, unreadable = {}, {}
    for name in names:
        try:
            if (manifest := _find(store, name)) is not None:
                readable[name] = manifest
        except CheckpointError as error:
            unreadable[name] = error
    return dict(sorted(readable.items(), key=lambda item: item[1].created)), unreadable


def list_all(store: CheckpointStore, is_wanted: Callable[[str], bool]) -> Checkpoints:
    """Summarize the checkpoints whose names are wanted. No other manifest is read."""
    summaries, causes = [], dict[str, str]()
    # One at a time, since a manifest may take megabytes.
    for name in filter(is_wanted, list_names(store)):
        readable, unreadable = read_all(store, [name])
        summaries += [manifest.summary(name) for manifest in readable.values()]
        causes |= {unreadable_name: error.detail for unreadable_name, error in unreadable.items()}
    return Checkpoints(sorted(summaries, key=lambda summary: summary.created), causes)


def read_if_intact(store: CheckpointStore, name: str) -> Manifest | None:
    """Return the manifest, or None if it is absent or damaged.

    Other failures raise, such as a newer format, because such a checkpoint must not be replaced.
    """
    try:
        return _find(store, name)
    except CheckpointError as error:
        if error.code != "checkpoint_damaged":
            raise
        return None


def put(store: CheckpointStore, name: str, manifest: Manifest) -> None:
    """Commit a save by writing its manifest, then delete folders that only the old one needed."""
    replaced = _folders_of(store, name)
    store.put(f"{name}/{manifest.save_id}/{INDEX}", [memoryview(manifest.index())])
    store.put(manifest_key(name), [memoryview(manifests.encode(manifest))])
    with suppress(
        CheckpointError
    ):  # the save has succeeded, and `delete_abandoned` cleans up later
        _update_change_marker(store)
        delete_unreferenced(store, replaced - manifest.folders(name))


def delete_manifest(store: CheckpointStore, name: str) -> set[str]:
    """Delete a checkpoint, and return its folders for `delete_unreferenced`.

    Only files that saves wrote are ever removed, so a user's folder is safe.
    """
    if not (saves := save_folders(store, name)):
        read(store, name)  # raises if there is no such checkpoint
    folders = _folders_of(store, name) | saves
    store.delete(manifest_key(name))
    with suppress(CheckpointError):  # deleting must work on a full disk
        _update_change_marker(store)
    return folders


def delete_unreferenced(store: CheckpointStore, folders: set[str]) -> None:
    """Delete the folders that no checkpoint needs. This reads every manifest, so batch them."""
    for folder in _unreferenced(store, folders):
        _delete_folder(store, folder)


def delete_abandoned(store: CheckpointStore, names: Iterable[str]) -> None:
    """Delete what crashed saves left, but nothing that another cluster may still be writing."""
    abandoned, now = set(), time.time()
    for name in names:
        saves = [
            save
            for save in _save_id_matches(store, name)
            if now - int(save[1]) > _ABANDONED_AFTER_S
        ]
        with suppress(CheckpointError):  # if the manifest is unreadable, keep all its folders
            needed = manifest.folders(name) if saves and (manifest := _find(store, name)) else ()
            abandoned |= {f"{name}/{save[0]}" for save in saves}.difference(needed)
    for folder in _unreferenced(store, abandoned):
        if all(now - file.modified > _ABANDONED_AFTER_S for file in store.files(folder).values()):
            _delete_folder(store, folder)


def change_marker(store: CheckpointStore) -> bytes | None:
    """Return a value that changes whenever a checkpoint is saved or deleted.

    Read-only shards poll it, which is cheaper than listing the store.
    """
    content = store.get(_CHANGED)
    return None if content is None else bytes(content)


def manifest_key(name: str) -> str:
    return f"{name}/manifest.json"


def manifest_bytes(store: CheckpointStore, name: str) -> bytes | None:
    content = store.get(manifest_key(name))
    return None if content is None else bytes(content)


def save_folders(store: CheckpointStore, name: str) -> set[str]:
    """Return the folders that saves of this name wrote, whether or not they finished."""
    return {f"{name}/{save[0]}" for save in _save_id_matches(store, name)}


def folders_named_in(content: bytes) -> set[str]:
    """Return the other saves' folders that a manifest names, even if it is damaged or newer."""
    pairs = re.findall(r'"([^"]+)",\s*(?:"save_id":\s*)?"(save-[^"]+)"', _searchable(content))
    return {f"{name}/{save}" for name, save in pairs if is_name(name) and SAVE_ID.fullmatch(save)}


def _searchable(content: bytes) -> str:
    """Return a manifest's text without `covers`, which names saves that it does not need."""
    return re.sub(r'"covers":\[[^]]*\]', "", content.decode(errors="replace"))


def _update_change_marker(store: CheckpointStore) -> None:
    store.put(_CHANGED, [memoryview(secrets.token_hex(8).encode())])


def _find(store: CheckpointStore, name: str) -> Manifest | None:
    content = manifest_bytes(store, name)
    return None if content is None else manifests.decode(name, content)


def _unreferenced(store: CheckpointStore, folders: set[str]) -> list[str]:
    """Return those of `folders` that no manifest refers to.

    The manifests are searched as text, so that a damaged or newer one protects its folders too.
    """
    candidates = {folder for folder in folders if SAVE_ID.fullmatch(folder.partition("/")[2])}
    for name in list_names(store) if candidates else ():
        content = manifest_bytes(store, name) or b""
        # A copy of a checkpoint under another name has the same id, but its own folder.
        own_folders = {f"{name}/{save[0]}" for save in SAVE_ID.finditer(_searchable(content))}
        candidates -= own_folders | folders_named_in(content)
    return sorted(candidates)


def _delete_folder(store: CheckpointStore, folder: str) -> None:
    store.delete(folder)
    name = folder.partition("/")[0]
    if not store.folders(name) and all(map(_is_abandoned_draft, store.files(name).items())):
        store.delete(name)


def _is_abandoned_draft(entry: tuple[str, FileInfo]) -> bool:
    """Return whether a file is a temporary manifest that a crash left in a folder store."""
    name, file = entry
    return name.startswith(".manifest.json.") and time.time() - file.modified > _ABANDONED_AFTER_S


def _save_id_matches(store: CheckpointStore, name: str) -> list[re.Match[str]]:
    """Return the `SAVE_ID` match of each save folder of this name."""
    return list(filter(None, map(SAVE_ID.fullmatch, store.folders(name))))


def _folders_of(store: CheckpointStore, name: str) -> set[str]:
    content = manifest_bytes(store, name) or b""
    try:
        return manifests.decode(name, content).folders(name)
    except CheckpointError:
        return folders_named_in(content)
