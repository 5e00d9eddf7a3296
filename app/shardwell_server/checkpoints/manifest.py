"""A checkpoint's manifest, which describes its tables and lists their files; see docs/formats.md.

A checkpoint exists once its manifest is written. An incremental checkpoint is a stack of "layers",
the earlier saves that it builds on, with its own changes on top.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Annotated

import orjson
import xxhash
from pydantic import Field, JsonValue, ValidationError

from shardwell.protocol.errors import CheckpointError, describe_errors
from shardwell.protocol.model import Model, Name
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.replies import Checkpoint, Piece
from shardwell.protocol.specs import Spec
from shardwell.runtime import checksummed_json

VERSION = 3
INDEX = "index.json"


class BaseUpdate(Model):
    """The weights that changed, written beside a full table for serving shards. No load reads them.

    They apply to each of the saves whose ids are in `covers`. The checkpoint `base` may be one.
    """

    pieces: list[Piece]
    covers: list[Name]
    base: Name | None = None


class TableDelta(Model):
    """The changes that one save wrote for one table.

    To apply them, multiply all counts by each of `decays`, then apply `pieces` in order. They apply
    to the save's base, and equally to each of the later saves whose ids are in `covers`.
    """

    pieces: list[Piece]
    decays: list[float] = Field(default_factory=list, kw_only=True)
    covers: list[Name] = Field(default_factory=list, kw_only=True)
    update: BaseUpdate | None = Field(default=None, kw_only=True)

    @property
    def all_pieces(self) -> list[Piece]:
        return [*self.pieces, *(self.update.pieces if self.update else ())]


class SavedTable(TableDelta):
    """One table in a manifest.

    Shard `n`'s rows start in layer `since[n]`. If `since` is empty, this save has the entire table.

    `origin` is an id that stays the same while one table is trained, saved and loaded. `stamp` is a
    fingerprint that changes when its rows do. `stored_rows` counts the rows in all the pieces that
    a load reads, including rows that later layers overwrite. `is_finite` says that none of
    those has a NaN or infinite weight.
    """

    spec: Spec
    optimizer: Optimizer
    live_rows: int | None = None
    origin: str = ""
    stamp: str = ""
    since: list[Annotated[int, Field(ge=0)]] = Field(default_factory=list)
    stored_rows: int = 0
    is_finite: bool = False

    @property
    def rows(self) -> int:
        return (
            sum(piece.rows for piece in self.pieces) if self.live_rows is None else self.live_rows
        )


class Layer(Model):
    """An earlier save that a checkpoint builds on.

    `checksum` is that of its `index` file, and `bytes` is the size of its pieces.
    """

    name: Name
    save_id: Name
    checksum: str
    bytes: int
    index: Name = INDEX

    @property
    def folder(self) -> str:
        return f"{self.name}/{self.save_id}"


class Manifest(Model):
    """The contents of `manifest.json`. `shards` is the size of the cluster that saved it."""

    save_id: Name
    created: datetime
    shards: Annotated[int, Field(ge=1)]
    tables: dict[Name, SavedTable]
    metadata: dict[str, JsonValue]
    base: Name | None = None
    root: Name | None = None  # the full checkpoint at the start of the chain of bases
    layers: list[Layer] = Field(default_factory=list)  # oldest first
    ancestors: list[Name] = Field(default_factory=list)  # the rest of the chain, oldest first
    attachments: dict[Name, list[Piece]] = Field(default_factory=dict)
    saved_as: Name | None = None  # the name under which its attachments were uploaded

    @property
    def pieces(self) -> list[Piece]:
        """The pieces that this save wrote. Format version 1 also lists those of its bases."""
        return [piece for table in self.tables.values() for piece in table.pieces]

    @property
    def attachment_pieces(self) -> list[Piece]:
        return [piece for pieces in self.attachments.values() for piece in pieces]

    def folders(self, name: str) -> set[str]:
        """Return every save folder that the checkpoint needs, given that its name is `name`."""
        others = {
            "/".join(piece.folder)
            for piece in [*self.pieces, *self.attachment_pieces]
            if piece.folder
        }
        return {f"{name}/{self.save_id}", *others, *(layer.folder for layer in self.layers)}

    def origin_of(self, table: str) -> str:
        """Return the origin. Format 1 has none, so only a model that loaded it is related to it."""
        return self.tables[table].origin or checksum([self.save_id.encode()])

    def index(self) -> bytes:
        """Return the index file, which lists this save's pieces for the saves that build on it.

        They cannot use the manifest, because that may be replaced or deleted.
        """
        return encode_index(self.tables)

    def as_layer(self, name: str) -> Layer:
        size_bytes = sum(piece.bytes for piece in self.pieces)
        return Layer(name, self.save_id, checksum([self.index()]), size_bytes)

    def summary(self, name: str) -> Checkpoint:
        pieces = [piece for table in self.tables.values() for piece in table.all_pieces]
        written = [piece for piece in pieces if not piece.folder or self.save_id in piece.folder]
        return Checkpoint(
            name=name,
            created=self.created,
            tables={table: saved.rows for table, saved in self.tables.items()},
            bytes=sum(piece.bytes for piece in [*written, *self.attachment_pieces]),
            metadata=self.metadata,
            base=self.base,
            root=self.root,
            origins={table: self.origin_of(table) for table in self.tables},
            attachments=list(self.attachments),
            stamps={table: saved.stamp for table, saved in self.tables.items() if saved.stamp},
            save_id=self.save_id,
        )


def checksum(parts: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def damaged(name: str, cause: str) -> CheckpointError:
    return CheckpointError(f"checkpoint {name!r} is damaged: {cause}")


def encode_index(deltas: Mapping[str, TableDelta]) -> bytes:
    fields = set(TableDelta.model_fields)
    return orjson.dumps(
        {
            name: delta.model_dump(include=fields, exclude_defaults=True)
            for name, delta in deltas.items()
        }
    )


def encode(manifest: Manifest) -> bytes:
    fields = manifest.model_dump(mode="json")
    for layer in (layer for layer in fields["layers"] if layer["index"] == INDEX):
        del layer["index"]
    return checksummed_json.encode({"version": VERSION} | fields)


def decode(name: str, content: bytes) -> Manifest:
    try:
        fields = checksummed_json.decode(content, required_since=0)
    except ValueError as error:
        raise damaged(name, f"its manifest {error}") from None
    if (version := int(fields.pop("version"))) > VERSION:
        raise CheckpointError(
            f"checkpoint {name!r} has format version {version}, and this Shardwell reads up to "
            f"{VERSION}: load it with a newer Shardwell",
            "checkpoint_too_new",
        )
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        raise damaged(name, f"in its manifest, {describe_errors(error)}") from None
    return manifest if manifest.saved_as in (None, name) else _as_copied(manifest, name)


def _as_copied(manifest: Manifest, name: str) -> Manifest:
    """Make a checkpoint whose folder was copied or renamed use the attachments in that folder."""

    def moved(piece: Piece) -> Piece:
        if piece.folder and piece.folder[0] == manifest.saved_as:
            return piece.with_changes({"folder": (name, piece.folder[1])})
        return piece

    attachments = {key: list(map(moved, pieces)) for key, pieces in manifest.attachments.items()}
    return manifest.model_copy(update={"attachments": attachments, "saved_as": name})
