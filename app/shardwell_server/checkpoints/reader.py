"""Reads a checkpoint's layers and pieces, and verifies their checksums. Every method blocks."""

import random
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import orjson

from shardwell.protocol import frames
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import CheckpointError, InvalidInputError
from shardwell.protocol.replies import Piece
from shardwell_server.checkpoints import repository
from shardwell_server.checkpoints.manifest import Layer, Manifest, TableDelta, checksum, damaged
from shardwell_server.stores.store import CheckpointStore

_DAMAGED = "damaged"  # a marker file in a save's folder: later saves must not build on it
_REQUEST_AS_BYTES = 256 << 10  # the fixed cost of one store request, expressed in bytes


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
    def of(cls, store: CheckpointStore, name: str) -> Self:
        return cls(store, name, repository.read(store, name))

    @property
    def folder(self) -> str:
        return f"{self.name}/{self.manifest.save_id}"

    def saves(self, tables: Collection[str]) -> Iterator[SaveLayer]:
        """Yield the layers in the order in which they apply, ending with this save's."""
        for number in range(len(self.manifest.layers) + 1):
            yield self.save_at(number, tables)

    def save_at(self, number: int, tables: Collection[str]) -> SaveLayer:
        """Return layer `number`, without the pieces that a shard's later full save supersedes."""
        saved, layers = self.manifest.tables, self.manifest.layers
        if number == len(layers):
            return SaveLayer(self.folder, {table: saved[table] for table in tables})
        tables_in_layer = [
            name for name in tables if min(saved[name].since, default=len(layers)) <= number
        ]
        index, deltas = self._index(layers[number]) if tables_in_layer else {}, {}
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

    def verify(self, skip_saves: Collection[str] = ()) -> None:
        """Read and check every file that it needs, except those of the save ids in `skip_saves`."""
        for save in self.saves(self.manifest.tables):
            for piece in () if save.folder.partition("/")[2] in skip_saves else save.pieces:
                self.read_rows(save.folder, piece)
        for piece in self.manifest.attachment_pieces:
            self.read(self.folder, piece)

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

    def is_valid_base(self) -> bool:
        """Return whether its files seem complete and undamaged, so that a save can build on it."""
        for layer in [*self.manifest.layers, self.manifest.as_layer(self.name)]:
            files = self.store.files(layer.folder)
            rows_bytes = sum(file.size for name, file in files.items() if name.endswith(".rows"))
            if _DAMAGED in files or repository.INDEX not in files or rows_bytes < layer.bytes:
                return False
        stored_index = self.store.get(f"{self.folder}/{repository.INDEX}")
        return stored_index is not None and stored_index == self.manifest.index()

    def _index(self, layer: Layer) -> dict[str, object]:
        return dict(
            orjson.loads(self._read_verified(layer.folder, repository.INDEX, layer.checksum))
        )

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
