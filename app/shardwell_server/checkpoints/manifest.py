"""The file that makes a checkpoint exist and says where its rows are; see docs/formats.md."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any

import orjson
import xxhash
from pydantic import Field, JsonValue, ValidationError

from shardwell.protocol.errors import CheckpointError, explain
from shardwell.protocol.model import Model, Name
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.replies import Checkpoint, Piece
from shardwell.protocol.specs import Spec

VERSION = 2
_BLANK = b"0" * 16
_SINCE_VERSION_1: dict[str, Any] = {
    "layers": True,
    "ancestors": True,
    "attachments": True,
    "tables": {"__all__": {"decays", "covers", "origin", "since", "stamp", "stored_rows"}},
}


class Delta(Model):
    """What one save wrote of one table: first `decays` of all counts, then `pieces` in order.

    It also leads on from each of the saves that it `covers`, which came after its base.
    """

    pieces: list[Piece]
    decays: list[float] = Field(default_factory=list, kw_only=True)
    covers: list[Name] = Field(default_factory=list, kw_only=True)


class SavedTable(Delta):
    """Shard `n`'s rows start in layer `since[n]`. With no `since`, the table is whole here.

    `origin` stays the same for as long as one table is trained, saved and loaded, and
    `stamp` until its rows change. `stored_rows` are those of all the pieces that a load reads.
    """

    spec: Spec
    optimizer: Optimizer
    live_rows: int | None = None
    origin: str = ""
    stamp: str = ""
    since: list[Annotated[int, Field(ge=0)]] = Field(default_factory=list)
    stored_rows: int = 0

    @property
    def rows(self) -> int:
        return sum(each.rows for each in self.pieces) if self.live_rows is None else self.live_rows


class Layer(Model):
    """An earlier save that this one builds on. `checksum` is its index's, and `bytes` its rows'."""

    name: Name
    save_id: Name
    checksum: str
    bytes: int

    @property
    def folder(self) -> str:
        return f"{self.name}/{self.save_id}"


class Manifest(Model):
    save_id: Name
    created: datetime
    shards: Annotated[int, Field(ge=1)]
    tables: dict[Name, SavedTable]
    metadata: dict[str, JsonValue]
    base: Name | None = None
    root: Name | None = None  # the first of its line of bases
    layers: list[Layer] = Field(default_factory=list)  # oldest first
    ancestors: list[Name] = Field(default_factory=list)  # the rest of that line, oldest first
    attachments: dict[Name, list[Piece]] = Field(default_factory=dict)

    @property
    def pieces(self) -> list[Piece]:
        """Its own. In version 1, also those of its bases."""
        return [piece for table in self.tables.values() for piece in table.pieces]

    @property
    def attached(self) -> list[Piece]:
        return [piece for pieces in self.attachments.values() for piece in pieces]

    def folders(self, name: str) -> set[str]:
        others = {"/".join(each.folder) for each in [*self.pieces, *self.attached] if each.folder}
        return {f"{name}/{self.save_id}", *others, *(layer.folder for layer in self.layers)}

    def origin_of(self, table: str) -> str:
        return self.tables[table].origin or checksum([self.save_id.encode()])

    def index(self) -> bytes:
        """What a later save needs of this one, which may by then have lost its manifest."""
        fields = set(Delta.model_fields)
        tables = self.tables.items()
        return orjson.dumps(
            {
                name: table.model_dump(include=fields, exclude_defaults=True)
                for name, table in tables
            }
        )

    def as_layer(self, name: str) -> Layer:
        size_bytes = sum(piece.bytes for piece in self.pieces)
        return Layer(name, self.save_id, checksum([self.index()]), size_bytes)

    def summary(self, name: str) -> Checkpoint:
        own = [piece for piece in self.pieces if piece.folder is None]
        return Checkpoint(
            name=name,
            created=self.created,
            tables={table: saved.rows for table, saved in self.tables.items()},
            bytes=sum(piece.bytes for piece in [*own, *self.attached]),
            metadata=self.metadata,
            base=self.base,
            root=self.root,
            origins={table: self.origin_of(table) for table in self.tables},
            attachments=list(self.attachments),
        )


def checksum(parts: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def damaged(name: str, cause: str) -> CheckpointError:
    return CheckpointError(f"checkpoint {name!r} is damaged: {cause}")


def encode(manifest: Manifest, version: int = VERSION) -> bytes:
    assert version == VERSION or not (manifest.layers or manifest.attachments)
    fields = manifest.model_dump(mode="json", exclude=_SINCE_VERSION_1 if version == 1 else None)
    if not manifest.ancestors:  # so that a shard which lacks the field reads all that it can
        fields.pop("ancestors", None)
    blank = orjson.dumps({"version": version, "checksum": _BLANK.decode()} | fields)
    return blank.replace(_BLANK, checksum([blank]).encode(), 1)


def decode(name: str, content: bytes) -> Manifest:
    try:
        fields = dict(orjson.loads(content))
        version, stated = int(fields.pop("version")), str(fields.pop("checksum", "")).encode()
    except (ValueError, TypeError, KeyError):
        raise damaged(name, "its manifest cannot be read") from None
    if version > VERSION:
        raise CheckpointError(
            f"checkpoint {name!r} has format version {version}, and this release reads up to "
            f"{VERSION}: load it with a newer Shardwell",
            "checkpoint_too_new",
        )
    if checksum([content.replace(stated, _BLANK, 1)]).encode() != stated:
        raise damaged(name, "its manifest does not match its checksum")
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise damaged(name, f"in its manifest, {explain(error)}") from None
