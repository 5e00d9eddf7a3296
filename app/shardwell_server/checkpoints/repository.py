"""Finds, commits and deletes checkpoints by name in a store. Every function blocks.

Each save writes to a new folder, `<name>/<save id>/`, and commits by atomically replacing
`<name>/manifest.json`. Until then, the name refers to the earlier save, which is intact. An
incremental checkpoint also refers to older folders. A folder is deleted only once no manifest
refers to it. Files that no save or copy wrote are never deleted.

To know that without reading every manifest, a folder has the file `used-by`. It says either that no
other save has ever referred to the folder, or which checkpoint last did. The manifests are searched
only if that checkpoint no longer needs the folder, or the file is missing.
"""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from shardwell.protocol.errors import CheckpointError, NotFoundError
from shardwell.protocol.model import SAVE_ID, is_name, split_name
from shardwell.protocol.suggestions import did_you_mean, similar_names
from shardwell_server.checkpoints import change_log
from shardwell_server.checkpoints import manifest as manifests
from shardwell_server.checkpoints.manifest import INDEX as INDEX
from shardwell_server.checkpoints.manifest import Manifest
from shardwell_server.stores.store import CheckpointStore, FileInfo

_USED_BY = "used-by"
_UNSHARED = "(unshared)"  # this is no name
_ABANDONED_AFTER_S = 3600
_SEARCH_ROUNDS_MAX = 32


@dataclass
class Orphans:
    """The `folders` of deleted checkpoints, which others may still need.

    `own` are those that the deleted saves wrote, and `bases` the checkpoints that they built on.
    """

    folders: set[str] = field(default_factory=set)
    own: set[str] = field(default_factory=set)
    bases: set[str] = field(default_factory=set)

    def add(self, other: "Orphans") -> None:
        self.folders |= other.folders
        self.own |= other.own
        self.bases |= other.bases


def list_names(store: CheckpointStore) -> list[str]:
    """List the folders whose names are valid checkpoint names, with or without a manifest."""
    return list(filter(is_name, store.folders("")))


def names_to_search(store: CheckpointStore) -> Iterator[str]:
    """Yield every name, and then those that change while the caller reads their manifests.

    One listing does not show that a folder is unneeded: before a listed checkpoint is read, another
    cluster may save a successor under a new name, and prune the listed one.
    """
    log, names = change_log.read(store), list_names(store)
    for _ in range(_SEARCH_ROUNDS_MAX):
        yield from names
        earlier, log = log, change_log.read(store)
        if log == earlier:
            return
        changed = change_log.names_between(earlier, log)
        names = list_names(store) if changed is None else sorted(filter(is_name, changed))
    detail = "cannot tell which files are unneeded, since other clusters keep changing the store"
    raise CheckpointError(detail, "store_failed")


def read(store: CheckpointStore, name: str) -> Manifest:
    if (manifest := _find(store, name)) is not None:
        return manifest
    detail = f"there is no checkpoint {name!r}"
    if _save_id_matches(store, name):
        detail += ": it has files but no manifest, so it was deleted or its save never finished"
    else:
        detail += did_you_mean(_similar_checkpoints(store, name))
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
    """Store a checkpoint whose pieces are in place, such as a copy of another."""
    _commit(store, name, manifest, manifest.folders(name) - _own_folders(name, manifest))


def commit_save(store: CheckpointStore, name: str, manifest: Manifest) -> None:
    """Store a new save. Earlier saves have marked all its layers but the last as shared."""
    own = _own_folders(name, manifest)
    for folder in own:
        if _user_of(store, folder) is None:
            _set_user(store, folder, _UNSHARED)
    marked = {layer.folder for layer in manifest.layers[:-1]}
    _commit(store, name, manifest, manifest.folders(name) - own - marked)


def write_manifest(store: CheckpointStore, name: str, manifest: Manifest) -> None:
    store.put(manifest_key(name), [memoryview(manifests.encode(manifest))])
    with suppress(CheckpointError):  # the manifest counts, and readers find it in the end
        change_log.append(store, name)


def delete_manifest(store: CheckpointStore, name: str) -> Orphans:
    """Delete a checkpoint, and return its folders for `delete_unreferenced`.

    Only files that saves wrote are ever removed, so a user's folder is safe.
    """
    if not (saves := save_folders(store, name)):
        read(store, name)  # raises if there is no such checkpoint
    orphans = _folders_of(store, name)
    orphans.folders |= saves
    store.delete(manifest_key(name))
    with suppress(CheckpointError):  # deleting must work on a full disk
        change_log.append(store, name)
    return orphans


def delete_unreferenced(store: CheckpointStore, orphans: Orphans) -> None:
    """Delete the folders that no checkpoint needs. This may read every manifest, so batch them."""
    users = {folder: _user_of(store, folder) for folder in orphans.own & orphans.folders}
    unshared = {folder for folder, user in users.items() if user == _UNSHARED}
    likely_users = sorted(filter(is_name, {*filter(None, users.values()), *orphans.bases}))
    for folder in [*unshared, *_unreferenced(store, orphans.folders - unshared, likely_users)]:
        delete_folder(store, folder)


def delete_abandoned(
    store: CheckpointStore, names: Iterable[str], likely_users: Iterable[str]
) -> None:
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
    for folder in _unreferenced(store, abandoned, likely_users):
        if all(now - file.modified > _ABANDONED_AFTER_S for file in store.files(folder).values()):
            delete_folder(store, folder)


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


def folders_mentioned(name: str, content: bytes) -> set[str]:
    """Return every folder that the manifest `name` may need, even if it is damaged or newer."""
    # A copy of a checkpoint under another name has the same id, but its own folder.
    own_folders = {f"{name}/{save[0]}" for save in SAVE_ID.finditer(_searchable(content))}
    return own_folders | folders_named_in(content)


def _searchable(content: bytes) -> str:
    """Return a manifest's text without `covers`, which names saves that it does not need."""
    # Only a list of save ids matches, since an attachment may have this name too.
    return re.sub(r'"covers":\[("save-[^"]*",?)*\]', "", content.decode(errors="replace"))


def _commit(store: CheckpointStore, name: str, manifest: Manifest, shared: set[str]) -> None:
    """Write a manifest, then delete the folders that only the one before it needed."""
    replaced = _folders_of(store, name)
    replaced.folders -= manifest.folders(name)
    for folder in sorted(shared):
        _set_user(store, folder, name)
    store.put(f"{name}/{manifest.save_id}/{INDEX}", [memoryview(manifest.index())])
    write_manifest(store, name, manifest)
    with suppress(CheckpointError):  # the save has succeeded, and `delete_abandoned` cleans up
        delete_unreferenced(store, replaced)


def _own_folders(name: str, manifest: Manifest) -> set[str]:
    """Return the folders that this save wrote: that of its rows, and those of its attachments."""
    uploads = {piece.folder for piece in manifest.attachment_pieces if piece.folder}
    own_uploads = {"/".join(folder) for folder in uploads if folder[0] == name}
    return {f"{name}/{manifest.save_id}", *own_uploads}


def _user_of(store: CheckpointStore, folder: str) -> str | None:
    content = store.get(f"{folder}/{_USED_BY}")
    return None if content is None else bytes(content).decode(errors="replace")


def _set_user(store: CheckpointStore, folder: str, user: str) -> None:
    store.put(f"{folder}/{_USED_BY}", [memoryview(user.encode())])


def _find(store: CheckpointStore, name: str) -> Manifest | None:
    content = manifest_bytes(store, name)
    return None if content is None else manifests.decode(name, content)


def _similar_checkpoints(store: CheckpointStore, name: str) -> list[str]:
    """Return the bare names of the checkpoints in the same namespace that are most like `name`."""
    bare, namespace = split_name(name)
    stored = {
        split_name(other).bare: other
        for other in list_names(store)
        if split_name(other).namespace == namespace
    }
    # The folder of a deleted checkpoint stays for as long as another one builds on it.
    return [other for other in similar_names(bare, stored) if manifest_bytes(store, stored[other])]


def _unreferenced(
    store: CheckpointStore, folders: set[str], likely_users: Iterable[str]
) -> list[str]:
    """Return those of `folders` that no manifest refers to. `likely_users` are searched first.

    The manifests are searched as text, so that a damaged or newer one protects its folders too.
    """
    candidates = {folder for folder in folders if SAVE_ID.fullmatch(folder.partition("/")[2])}
    for name in chain(likely_users, names_to_search(store)) if candidates else ():
        candidates -= folders_mentioned(name, manifest_bytes(store, name) or b"")
        if not candidates:
            break
    return sorted(candidates)


def delete_folder(store: CheckpointStore, folder: str) -> None:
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


def _folders_of(store: CheckpointStore, name: str) -> Orphans:
    content = manifest_bytes(store, name) or b""
    try:
        manifest = manifests.decode(name, content)
    except CheckpointError:
        return Orphans(folders_named_in(content))
    bases = {manifest.base} if manifest.base else set[str]()
    return Orphans(manifest.folders(name), _own_folders(name, manifest), bases)
