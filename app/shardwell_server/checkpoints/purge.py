"""Removes from a store the rows that no checkpoint would load. Every function blocks.

An incremental checkpoint needs the pieces of earlier saves, even after those checkpoints have been
deleted. Such a piece may have rows that were deleted later. A purge writes it again without the
rows that every checkpoint which needs it goes on to delete.

No file is changed in place. The new pieces and indexes are written first, then each manifest is
replaced, and only then are the files deleted that no manifest needs. Every checkpoint keeps its
save id and loads the same rows at each step, so an interrupted purge loses nothing.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import CheckpointError
from shardwell.protocol.replies import Piece
from shardwell_server.checkpoints import pieces, repository
from shardwell_server.checkpoints.manifest import Layer, TableDelta, checksum, encode_index
from shardwell_server.checkpoints.reader import CheckpointReader, SaveLayer, key_of
from shardwell_server.stores.store import CheckpointStore

_QUIET_S = 10.0  # a save that has no manifest, and has written nothing for this long, has crashed

Readers = dict[str, CheckpointReader]  # by the folder of each checkpoint's own save


class _TableHistory:
    """The pieces of one table in the order in which a checkpoint loads them, with their folders."""

    def __init__(self, reader: CheckpointReader, history: list[tuple[str, Piece]]) -> None:
        self._reader = reader
        self._deletions = [
            (position, folder, piece)
            for position, (folder, piece) in enumerate(history)
            if piece.deleted
        ]

    def deletes_after(self, position: int) -> bool:
        return bool(self._deletions) and self._deletions[-1][0] > position

    def is_deleted_after(self, position: int, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        deleted_keys, positions = self._last_deletions
        nearest = np.searchsorted(deleted_keys, keys).clip(max=deleted_keys.size - 1)
        return np.asarray((deleted_keys[nearest] == keys) & (positions[nearest] > position))

    @cached_property
    def _last_deletions(self) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """The deleted keys in order, and the position of the last piece that deletes each."""
        positions, folders, deletions = zip(*reversed(self._deletions), strict=True)
        batches = [chunk.keys for chunk in map(self._reader.read_rows, folders, deletions)]
        keys, first_indices = np.unique(np.concatenate(batches), return_index=True)
        return keys, np.repeat(positions, list(map(len, batches)))[first_indices]


class _Use(NamedTuple):
    """One checkpoint's need for a piece, which is at `position` in the history of its table."""

    reader: CheckpointReader
    folder: str
    piece: Piece
    history: _TableHistory
    position: int


def purge(store: CheckpointStore) -> None:
    """Leave each row only where a checkpoint that was saved while it existed needs it."""
    # Listed before the manifests are read, so that no file of a later save is ever deleted.
    row_files = {
        folder: [file for file in store.files(folder) if ".rows" in file or ".update" in file]
        for name in repository.list_names(store)
        for folder in repository.save_folders(store, name)
    }
    readers = _open_all(store)
    obsolete_layers = _rewrite(store, readers)
    for folder in row_files.keys() - _folders_of(readers):
        if row_files[folder]:
            _wait_until_quiet(store, folder)

    readers = _open_all(store)
    for reader in readers.values():
        if not obsolete_layers.isdisjoint(reader.manifest.layers):
            raise _concurrent_change_error(reader.name)
    needed_folders = _folders_of(readers)
    needed_keys = {
        key_of(folder, piece)
        for reader in readers.values()
        for _, (folder, deltas) in _saves_of(reader, readers)
        for delta in deltas.values()
        for piece in delta.all_pieces
    }
    for folder, files in sorted(row_files.items()):
        if files and folder not in needed_folders:
            repository.delete_folder(store, folder)
        else:
            for key in sorted({f"{folder}/{file}" for file in files} - needed_keys):
                store.delete(key)


def _rewrite(store: CheckpointStore, readers: Readers) -> set[Layer]:
    """Make every checkpoint use pieces without deleted rows. Return the layers that it replaced."""
    uses, layer_tables = defaultdict[str, list[_Use]](list), defaultdict[Layer, set[str]](set)
    layer_readers: dict[Layer, CheckpointReader] = {}
    for reader in readers.values():
        histories = defaultdict[str, list[tuple[str, Piece]]](list)
        for layer, (folder, deltas) in _saves_of(reader, readers):
            if layer is not None and folder not in readers:
                layer_tables[layer].update(deltas)
                layer_readers[layer] = reader
            for table, delta in deltas.items():
                histories[table] += [(folder, piece) for piece in delta.pieces]
        for entries in histories.values():
            history = _TableHistory(reader, entries)
            for position, (folder, piece) in enumerate(entries):
                uses[key_of(folder, piece)].append(_Use(reader, folder, piece, history, position))
    replacements = {key: _without_deleted_rows(store, key, uses[key]) for key in uses}

    def replaced(folder: str, old_pieces: list[Piece]) -> list[Piece]:
        return [
            new.model_copy(update={"folder": old.folder})
            for old in old_pieces
            if (new := replacements.get(key_of(folder, old))) is not None
        ]

    new_layers = {}
    for layer, tables in layer_tables.items():
        deltas = {}
        for table, fields in layer_readers[layer].read_index(layer).items():
            if table in tables:
                delta = TableDelta.model_validate(fields)
                changes = {"pieces": replaced(layer.folder, delta.pieces), "update": None}
                deltas[table] = delta.model_copy(update=changes)
        if (new_layer := _with_index(store, layer, deltas)) != layer:
            new_layers[layer] = new_layer

    for reader in readers.values():
        manifest = reader.manifest
        layers = [new_layers.get(layer, layer) for layer in manifest.layers]
        # Only in format 1 does a manifest itself list the pieces of earlier saves.
        saved_tables = {
            table: saved.model_copy(update={"pieces": replaced(reader.folder, saved.pieces)})
            for table, saved in manifest.tables.items()
        }
        purged = manifest.model_copy(update={"layers": layers, "tables": saved_tables})
        if purged != manifest:
            if repository.read_if_intact(store, reader.name) != manifest:
                raise _concurrent_change_error(reader.name)
            repository.write_manifest(store, reader.name, purged)
    return set(new_layers)


def _saves_of(
    reader: CheckpointReader, readers: Readers
) -> Iterator[tuple[Layer | None, SaveLayer]]:
    """Yield a checkpoint's layers in order, and then its own save, which has no `Layer`.

    The layers up to that of another stored checkpoint are left out. That one needs all that this
    one does of them, and deletes no more.
    """
    layers, first = reader.manifest.layers, 0
    for number in reversed(range(len(layers))):
        if (other := readers.get(layers[number].folder)) is not None:
            other_layers = other.manifest.layers
            if other_layers[len(other_layers) - number :] == layers[:number]:
                first = number + 1
                break
    for number, layer in enumerate([*layers[first:], None], first):
        yield layer, reader.save_at(number, reader.manifest.tables)


def _without_deleted_rows(store: CheckpointStore, key: str, uses: list[_Use]) -> Piece | None:
    """Return the piece, or a new one without the rows that all its users delete, or None."""
    reader, folder, piece, *_ = uses[0]
    if piece.deleted or not all(use.history.deletes_after(use.position) for use in uses):
        return piece
    chunk = reader.read_rows(folder, piece)
    is_deleted = np.all([use.history.is_deleted_after(use.position, chunk.keys) for use in uses], 0)
    if not is_deleted.any():
        return piece
    if is_deleted.all():
        return None
    new_piece, parts = pieces.encode_piece(piece.file, piece.shard, chunk.take(~is_deleted))
    file = f"purged-{new_piece.checksum}.rows"  # so that a repeated purge makes no second copy
    store.put(f"{key.rpartition('/')[0]}/{file}", parts)
    return new_piece.with_changes({"file": file})


def _with_index(store: CheckpointStore, layer: Layer, deltas: dict[str, TableDelta]) -> Layer:
    """Return the layer with an index of these deltas, which is written if it is new."""
    content = encode_index(deltas)
    if (digest := checksum([content])) == layer.checksum:
        return layer
    store.put(f"{layer.folder}/index-{digest}.json", [memoryview(content)])
    size_bytes = sum(piece.bytes for delta in deltas.values() for piece in delta.pieces)
    return Layer(layer.name, layer.save_id, digest, size_bytes, f"index-{digest}.json")


def _open_all(store: CheckpointStore) -> Readers:
    """Open every checkpoint, oldest first. Raise if one that may need pieces cannot be read."""
    manifests, unreadable = repository.read_all(store, repository.names_to_search(store))
    for name, error in unreadable.items():
        if error.code == "store_failed":
            raise error
        content = repository.manifest_bytes(store, name) or b""
        if repository.save_folders(store, name) or repository.folders_named_in(content):
            error.detail += ". A purge cannot tell which rows it needs: delete it, and purge again"
            raise error
    readers = [CheckpointReader(store, name, manifest) for name, manifest in manifests.items()]
    return {reader.folder: reader for reader in readers}


def _folders_of(readers: Readers) -> set[str]:
    return {
        folder for reader in readers.values() for folder in reader.manifest.folders(reader.name)
    }


def _wait_until_quiet(store: CheckpointStore, folder: str) -> None:
    """Wait for as long as another cluster seems to be saving into a folder.

    If that save has only stalled, the purge deletes its pieces, and the save then fails.
    """
    earlier = None
    while (files := store.files(folder)) != earlier:
        age_s = time.time() - max((file.modified for file in files.values()), default=0)
        if age_s > _QUIET_S:
            return
        time.sleep(_QUIET_S)
        earlier = files


def _concurrent_change_error(name: str) -> CheckpointError:
    detail = f"another cluster changed checkpoint {name!r} during the purge: purge again"
    return CheckpointError(detail, "store_failed")
