"""Copies a checkpoint to a store, as one that needs no file outside its own folder.

The copy keeps the layers of an incremental checkpoint, but only the pieces that a load reads. Each
layer gets a new save id, so a copy never writes into a folder that another checkpoint may use. Its
manifest is written last, once every file has been read back. Every function blocks.
"""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from shardwell.protocol.errors import CheckpointError, ConflictError
from shardwell.protocol.model import new_save_id
from shardwell.protocol.replies import Piece
from shardwell_server.checkpoints import channels, repository
from shardwell_server.checkpoints.manifest import Layer, Manifest, TableDelta
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.stores.store import CheckpointStore

_TRANSFERS_AT_ONCE = 4  # as many as a shard serves


class _Transfer(NamedTuple):
    """One piece, as the source and the copy list it, each with the folder of its save."""

    source_folder: str
    source: Piece
    folder: str
    copy: Piece


@dataclass(frozen=True)
class CheckpointCopy:
    """A planned copy. `indexes` has the index file of each earlier layer, by its key."""

    source: CheckpointReader
    target: CheckpointReader
    transfers: list[_Transfer]
    indexes: dict[str, bytes]

    @property
    def size_bytes(self) -> int:
        return sum(transfer.copy.bytes for transfer in self.transfers)

    def run(self, on_copied: Callable[[int], None]) -> None:
        """Write, verify and commit the copy. `on_copied` gets the size of each piece.

        A failure before the commit deletes what was written, and leaves the name as it was.
        """
        store, name, manifest = self.target.store, self.target.name, self.target.manifest
        earlier = repository.manifest_bytes(store, name)
        # No save may ever come to a backup's store, to clean up after a copy that was killed.
        repository.delete_abandoned(store, [name], [name])
        try:
            with ThreadPoolExecutor(_TRANSFERS_AT_ONCE) as pool:
                try:
                    for size_bytes in pool.map(self._transfer, self.transfers):
                        on_copied(size_bytes)
                finally:
                    pool.shutdown(cancel_futures=True)
            for key, index in self.indexes.items():
                store.put(key, [memoryview(index)])
            self._require_unchanged(earlier)
        except BaseException:
            self._delete_written()
            raise
        repository.put(store, name, manifest)

    def _transfer(self, transfer: _Transfer) -> int:
        try:
            content = self.source.read(transfer.source_folder, transfer.source)
        except CheckpointError:
            _require_same_save(self.source)
            raise
        self.target.store.put(f"{transfer.folder}/{transfer.copy.file}", [content])
        try:
            return len(self.target.read(transfer.folder, transfer.copy))
        except CheckpointError as error:
            detail = f"the destination did not return what was written to it: {error}"
            raise CheckpointError(detail, "store_failed") from error

    def _require_unchanged(self, earlier_manifest: bytes | None) -> None:
        """Raise if, during a long copy, the destination has lost a file or been saved to."""
        target = self.target
        for folder, pieces in target.needed_pieces():
            if missing := target.first_missing_piece(folder, pieces):
                raise CheckpointError(f"the destination has lost {missing}", "store_failed")
        if repository.manifest_bytes(target.store, target.name) != earlier_manifest:
            detail = f"another checkpoint was saved as {target.name!r} in the destination meanwhile"
            raise CheckpointError(detail, "store_failed")
        if earlier_manifest is not None:
            channels.require_unprotected(target.store, target.name, "replaced")

    def _delete_written(self) -> None:
        store, name = self.target.store, self.target.name
        with suppress(CheckpointError):  # a later save or copy deletes abandoned folders
            for folder in self.target.manifest.folders(name):
                store.delete(folder)
            if not store.folders(name) and not store.files(name):
                store.delete(name)


def plan_copy(source: CheckpointReader, store: CheckpointStore, name: str) -> CheckpointCopy:
    """Plan a copy of `source` as `name` in `store`. This reads only the source's indexes."""
    original, numbers, transfers = source.manifest, itertools.count(), list[_Transfer]()

    def copied(pieces: Iterable[Piece], source_folder: str, save_id: str) -> list[Piece]:
        copies = []
        for piece in pieces:
            # One save may list pieces of the same name from several folders.
            file = f"piece-{next(numbers)}{PurePath(piece.file).suffix}"
            copies.append(piece.with_changes({"file": file, "folder": None}))
            transfers.append(_Transfer(source_folder, piece, f"{name}/{save_id}", copies[-1]))
        return copies

    saves = []
    for folder, deltas in source.saves(original.tables):
        save_id, tables = new_save_id(), {}
        for table, delta in deltas.items():
            # The other fields of a delta relate it to saves that the destination does not have.
            own = TableDelta(copied(delta.pieces, folder, save_id), decays=delta.decays)
            fields = vars(own) | {"origin": original.origin_of(table)}
            tables[table] = original.tables[table].with_changes(fields)
        saves.append(Manifest(save_id, original.created, original.shards, tables, {}))
    *earlier, last = saves
    layers: list[Layer] = [save.as_layer(name) for save in earlier]
    attachments = {
        key: copied(pieces, source.folder, last.save_id)
        for key, pieces in original.attachments.items()
    }
    manifest = last.with_changes(
        {"metadata": original.metadata, "layers": layers, "attachments": attachments}
    )
    indexes = {f"{name}/{save.save_id}/{repository.INDEX}": save.index() for save in earlier}
    return CheckpointCopy(source, CheckpointReader(store, name, manifest), transfers, indexes)


def is_copied(copy: CheckpointCopy, *, may_replace: bool) -> bool:
    """Return whether the destination has this copy already, and verify it if so.

    Raise if it has anything else under that name, unless that may be replaced.
    """
    store, name = copy.target.store, copy.target.name
    if repository.manifest_bytes(store, name) is None:
        return False
    manifest, cause = repository.read_if_intact(store, name), "a damaged checkpoint"
    if manifest is not None:
        cause = f"another checkpoint, of {manifest.created:%Y-%m-%d %H:%M:%S} UTC,"
    if manifest is not None and _identity(manifest) == _identity(copy.source.manifest):
        cause = "this checkpoint, but not as an intact copy that stands alone,"
        with suppress(CheckpointError):
            if stands_alone(name, manifest):
                CheckpointReader(store, name, manifest).verify()
                return True
    if not may_replace:
        raise ConflictError(
            f"the destination has {cause} under the name {name!r}: give --name or --replace"
        )
    channels.require_unprotected(store, name, "replaced")
    return False


def stands_alone(name: str, manifest: Manifest) -> bool:
    """Return whether every file that a checkpoint needs is in the folder of its name."""
    return all(folder.partition("/")[0] == name for folder in manifest.folders(name))


def _identity(manifest: Manifest) -> object:
    """Return what a copy has in common with its original, and no other save has."""
    return manifest.created, {table: manifest.origin_of(table) for table in manifest.tables}


def _require_same_save(source: CheckpointReader) -> None:
    """Tell a checkpoint that was replaced or pruned during the copy from one that is damaged."""
    manifest = repository.read_if_intact(source.store, source.name)
    if manifest is None or manifest.save_id != source.manifest.save_id:
        detail = f"checkpoint {source.name!r} was replaced or deleted while it was copied"
        raise CheckpointError(detail, "store_failed")
