"""Reads a checkpoint's layers and pieces, and checks them. Every method blocks."""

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
from shardwell_server.checkpoints import library
from shardwell_server.checkpoints.manifest import Delta, Layer, Manifest, checksum, damaged
from shardwell_server.stores.store import Store

_DAMAGED = "damaged"  # a file in a save's folder, which tells later saves not to build on it
_REQUEST_AS_BYTES = 256 << 10  # what reading the smallest piece costs


class Written(NamedTuple):
    """What a checkpoint needs of one save, by table."""

    folder: str
    deltas: dict[str, Delta]

    @property
    def pieces(self) -> list[Piece]:
        return [piece for delta in self.deltas.values() for piece in delta.pieces]


@dataclass(frozen=True)
class Contents:
    store: Store
    name: str
    manifest: Manifest

    @classmethod
    def of(cls, store: Store, name: str) -> Self:
        return cls(store, name, library.read(store, name))

    @property
    def folder(self) -> str:
        return f"{self.name}/{self.manifest.save_id}"

    def saves(self, tables: Collection[str]) -> Iterator[Written]:
        """In the order in which they apply, which ends with its own."""
        for number in range(len(self.manifest.layers) + 1):
            yield self.save_at(number, tables)

    def save_at(self, number: int, tables: Collection[str]) -> Written:
        saved, layers = self.manifest.tables, self.manifest.layers
        if number == len(layers):
            return Written(self.folder, {table: saved[table] for table in tables})
        users = [each for each in tables if min(saved[each].since, default=len(layers)) <= number]
        index, deltas = self._index(layers[number]) if users else {}, {}
        for table in users:
            delta, since = Delta.model_validate(index[table]), saved[table].since
            pieces = [piece for piece in delta.pieces if since[piece.shard] <= number]
            deltas[table] = delta.model_copy(update={"pieces": pieces})
        return Written(layers[number].folder, deltas)

    def read(self, folder: str, piece: Piece) -> memoryview:
        folder = "/".join(piece.folder) if piece.folder else folder
        return self._checked(folder, piece.file, piece.checksum)

    def rows(self, folder: str, piece: Piece) -> Chunk:
        content = self.read(folder, piece)
        try:
            arrays = {each: np.asarray(array) for each, array in frames.decode(content).items()}
            if piece.deleted:
                arrays["weights"] = np.empty((arrays["keys"].size, 0), np.float32)
            return Chunk.of(**arrays)
        except (InvalidInputError, TypeError, KeyError) as error:
            raise damaged(self.name, f"{piece.file} cannot be read: {error}") from None

    def verify(self, but: Collection[str] = ()) -> None:
        """All that it needs, `but` for the saves with these ids."""
        for save in self.saves(self.manifest.tables):
            for piece in () if save.folder.partition("/")[2] in but else save.pieces:
                self.rows(save.folder, piece)
        for piece in self.manifest.attached:
            self.read(self.folder, piece)

    def verify_some(self, size_bytes: int) -> None:
        """Pieces at random, of about this many bytes in all."""
        layers = [*self.manifest.layers, self.manifest.as_layer(self.name)]
        requests = len(layers) * len(self.manifest.pieces)  # about, if all were read
        cost_bytes = max(1, sum(layer.bytes for layer in layers), requests * _REQUEST_AS_BYTES)
        share = size_bytes / cost_bytes
        for save in self.saves(self.manifest.tables):
            for piece in save.pieces:
                if random.random() < share:
                    self.read(save.folder, piece)

    def absent_piece(self, folder: str, pieces: list[Piece]) -> str | None:
        """The first that is missing or has the wrong size."""
        folders = ["/".join(piece.folder) if piece.folder else folder for piece in pieces]
        files = {each: self.store.files(each) for each in set(folders)}
        for own, piece in zip(folders, pieces, strict=True):
            if (file := files[own].get(piece.file)) is None or file.size != piece.bytes:
                return self._shown(own, piece.file)
        return None

    def can_be_built_on(self) -> bool:
        """Whether it seems whole, and no check has found otherwise."""
        for layer in [*self.manifest.layers, self.manifest.as_layer(self.name)]:
            files = self.store.files(layer.folder)
            rows_bytes = sum(file.size for name, file in files.items() if name.endswith(".rows"))
            if _DAMAGED in files or library.INDEX not in files or rows_bytes < layer.bytes:
                return False
        own = self.store.get(f"{self.folder}/{library.INDEX}")
        return own is not None and own == self.manifest.index()

    def _index(self, layer: Layer) -> dict[str, object]:
        return dict(orjson.loads(self._checked(layer.folder, library.INDEX, layer.checksum)))

    def _checked(self, folder: str, file: str, expected: str) -> memoryview:
        content = self.store.get(f"{folder}/{file}")
        if content is None:
            raise damaged(self.name, f"{self._shown(folder, file)} is missing")
        if checksum([content]) != expected:
            with suppress(CheckpointError):  # a reader may have no right to write
                self.store.put(f"{folder}/{_DAMAGED}", [memoryview(file.encode())])
            raise damaged(self.name, f"{self._shown(folder, file)} does not match its checksum")
        return content

    def _shown(self, folder: str, file: str) -> str:
        return file if folder == self.folder else f"{folder}/{file}"
