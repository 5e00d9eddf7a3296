"""Reads a checkpoint's layers and pieces, and verifies their checksums. Every method blocks."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple, Self

import numpy as np
import orjson

from shardwell.protocol import frames
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import CheckpointError, InvalidInputError, checkpoint_replaced
from shardwell.protocol.replies import Piece
from shardwell_server.checkpoints import repository
from shardwell_server.checkpoints.manifest import (
    INDEX,
    Layer,
    Manifest,
    TableDelta,
    checksum,
    damaged,
)
from shardwell_server.stores.store import CheckpointStore

_DAMAGED = "damaged"  # a marker file in a save's folder: later saves must not build on it
_REQUEST_AS_BYTES = 256 << 10  # the fixed cost of one store request, expressed in bytes
# Between two saves or releases, this many layers' folders are listed, and more as time passes.
_LISTED_LAYERS_MIN, _LISTED_LAYERS_PER_S = 4, 2


class SaveLayer(NamedTuple):
    """The changes that a checkpoint needs from one save, by table, and that save's folder."""

    folder: str
    deltas: dict[str, TableDelta]

    @property
    def pieces(self) -> list[Piece]:
        return [piece for delta in self.deltas.values() for piece in delta.pieces]


@dataclass(frozen=True)
class CheckpointReader:
    """Reads the files of the checkpoint that `manifest` describes."""

    store: CheckpointStore
    name: str
    manifest: Manifest

    @classmethod
    def of(cls, store: CheckpointStore, name: str, save_id: str | None = None) -> Self:
        """Open a checkpoint. With `save_id`, raise if another save has replaced that one."""
        manifest = repository.read(store, name)
        if save_id not in (None, manifest.save_id):
            raise checkpoint_replaced(name)
        return cls(store, name, manifest)

    @classmethod
    def checked(cls, store: CheckpointStore, name: str, check: Callable[[Self], None]) -> Self:
        """Open a checkpoint and `check` it, again if a purge replaces its pieces meanwhile."""
        while True:
            reader = cls.of(store, name)
            try:
                check(reader)
                return reader
            except CheckpointError:
                if repository.read(store, name) == reader.manifest:
                    raise

    @property
    def folder(self) -> str:
        return f"{self.name}/{self.manifest.save_id}"

    def saves(self, tables: Collection[str]) -> Iterator[SaveLayer]:
        """Yield the layers in the order in which they apply, ending with this save's."""
        for number in range(len(self.manifest.layers) + 1):
            yield self.save_at(number, tables)

    def needed_pieces(self) -> Iterator[tuple[str, list[Piece]]]:
        """Yield the attachments' pieces and then each layer's, with their save's folder."""
        yield self.folder, self.manifest.attachment_pieces
        for save in self.saves(self.manifest.tables):
            yield save.folder, save.pieces

    def save_at(self, number: int, tables: Collection[str]) -> SaveLayer:
        """Return layer `number`, without the pieces that a shard's later full save supersedes."""
        saved, layers = self.manifest.tables, self.manifest.layers
        if number == len(layers):
            return SaveLayer(self.folder, {table: saved[table] for table in tables})
        tables_in_layer = [
            name for name in tables if min(saved[name].since, default=len(layers)) <= number
        ]
        index, deltas = self.read_index(layers[number]) if tables_in_layer else {}, {}
        for table in tables_in_layer:
            delta, since = TableDelta.model_validate(index[table]), saved[table].since
            pieces = [piece for piece in delta.pieces if since[piece.shard] <= number]
            deltas[table] = delta.model_copy(update={"pieces": pieces})
        return SaveLayer(layers[number].folder, deltas)

    def read(self, folder: str, piece: Piece) -> memoryview:
        folder = "/".join(piece.folder) if piece.folder else folder
        return self._read_verified(folder, piece.file, piece.checksum)

    def read_rows(self, folder: str, piece: Piece) -> Chunk:
        content = self.read(folder, piece)
        try:
            arrays = {name: np.asarray(array) for name, array in frames.decode(content).items()}
            if piece.deleted:
                arrays["weights"] = np.empty((arrays["keys"].size, 0), np.float32)
            return Chunk.of(**arrays)
        except (InvalidInputError, TypeError, KeyError) as error:
            raise damaged(self.name, f"{piece.file} cannot be read: {error}") from None

    def files(self) -> list[str]:
        """Return the key of every file that the checkpoint has, apart from its manifest."""
        keys = [f"{layer.folder}/{layer.index}" for layer in self.manifest.layers]
        keys += [key_of(self.folder, piece) for piece in self.manifest.attachment_pieces]
        for folder, deltas in self.saves(self.manifest.tables):
            keys += [key_of(folder, piece) for d in deltas.values() for piece in d.all_pieces]
        return list(dict.fromkeys(keys))

    def verify(self, verified_layers: Mapping[str, int] | None = None) -> None:
        """Read and check every file that it has, but skip each table's first `verified_layers`."""
        starts = {table: (verified_layers or {}).get(table, 0) for table in self.manifest.tables}
        for number in range(min(starts.values(), default=0), len(self.manifest.layers) + 1):
            tables = [table for table, start in starts.items() if start <= number]
            folder, deltas = self.save_at(number, tables)
            for piece in (piece for delta in deltas.values() for piece in delta.all_pieces):
                self.read_rows(folder, piece)
        for piece in self.manifest.attachment_pieces:
            self.read(self.folder, piece)

    def layers_shared_with(self, other: "CheckpointReader") -> dict[str, int]:
        """Count, by table, the first layers of which `other` has every piece that this needs."""
        layers, other_layers = self.manifest.layers, other.manifest.layers
        other_numbers = {layer.folder: number for number, layer in enumerate(other_layers)}
        other_numbers[other.folder] = len(other_layers)
        shared = [number for number, layer in enumerate(layers) if layer.folder in other_numbers]
        if not shared:
            return {}
        last, other_last = shared[-1], other_numbers[layers[shared[-1]].folder]
        counts = {}
        for table in self.manifest.tables.keys() & other.manifest.tables.keys():
            starts = zip(self.starts_of(table), other.starts_of(table), strict=False)
            # A shard that has saved all its rows since then has cut off the shared layers.
            if all(start > last or other_start <= other_last for start, other_start in starts):
                counts[table] = last + 1
        return counts

    def starts_of(self, table: str) -> list[int]:
        """Return, by shard, the number of the layer that has all its rows of a table."""
        manifest = self.manifest
        return manifest.tables[table].since or [len(manifest.layers)] * manifest.shards

    def verify_sample(self, size_bytes: int) -> None:
        """Check a random sample of the pieces, of about `size_bytes` in total."""
        layers = [*self.manifest.layers, self.manifest.as_layer(self.name)]
        requests = len(layers) * len(self.manifest.pieces)  # an estimate for reading everything
        cost_bytes = max(1, sum(layer.bytes for layer in layers), requests * _REQUEST_AS_BYTES)
        share = size_bytes / cost_bytes
        for save in self.saves(self.manifest.tables):
            for piece in save.pieces:
                if random.random() < share:
                    self.read(save.folder, piece)

    def first_missing_piece(self, folder: str, pieces: list[Piece]) -> str | None:
        """Return the name of the first piece that is missing or has the wrong size, if any."""
        folders = ["/".join(piece.folder) if piece.folder else folder for piece in pieces]
        files = {path: self.store.files(path) for path in set(folders)}
        for piece_folder, piece in zip(folders, pieces, strict=True):
            if (file := files[piece_folder].get(piece.file)) is None or file.size != piece.bytes:
                return self._display_path(piece_folder, piece.file)
        return None

    def seems_intact(self, checked_at: datetime, suspects: Collection[str] = ()) -> bool:
        """Return whether its files seem complete and undamaged, without reading any piece.

        It lists its own folder, those in `suspects`, and a random sample of its other layers,
        which grows with the time since they were `checked_at`.
        """
        layers, age_s = self.manifest.layers, (datetime.now(UTC) - checked_at).total_seconds()
        count = min(len(layers), _LISTED_LAYERS_MIN + int(_LISTED_LAYERS_PER_S * max(0, age_s)))
        listed = [self.manifest.as_layer(self.name), *random.sample(layers, count)]
        for layer in listed + [layer for layer in layers if layer.folder in suspects]:
            files = self.store.files(layer.folder)
            rows_bytes = sum(file.size for name, file in files.items() if name.endswith(".rows"))
            if _DAMAGED in files or layer.index not in files or rows_bytes < layer.bytes:
                return False
        stored_index = self.store.get(f"{self.folder}/{INDEX}")
        return stored_index is not None and stored_index == self.manifest.index()

    def read_index(self, layer: Layer) -> dict[str, object]:
        return dict(orjson.loads(self._read_verified(layer.folder, layer.index, layer.checksum)))

    def _read_verified(self, folder: str, file: str, expected: str) -> memoryview:
        content = self.store.get(f"{folder}/{file}")
        if content is None:
            raise damaged(self.name, f"{self._display_path(folder, file)} is missing")
        if checksum([content]) != expected:
            with suppress(CheckpointError):  # the store may be read-only for this process
                self.store.put(f"{folder}/{_DAMAGED}", [memoryview(file.encode())])
            raise damaged(
                self.name, f"{self._display_path(folder, file)} does not match its checksum"
            )
        return content

    def _display_path(self, folder: str, file: str) -> str:
        return file if folder == self.folder else f"{folder}/{file}"


def key_of(folder: str, piece: Piece) -> str:
    """Return where a piece is stored, given the folder of the save that lists it."""
    return "/".join([*(piece.folder or [folder]), piece.file])
