"""The file that makes a checkpoint exist and lists its pieces; see docs/checkpoints.md."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated

import orjson
import xxhash
from pydantic import Field, JsonValue, ValidationError

from shardwell.protocol.errors import CheckpointError, explain
from shardwell.protocol.model import Model, Name
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.replies import Checkpoint, Piece
from shardwell.protocol.specs import Spec

VERSION = 1
_BLANK = b"0" * 16


class SavedTable(Model):
    spec: Spec
    optimizer: Optimizer
    pieces: list[Piece]  # later ones overrule earlier ones
    live_rows: int | None = None

    @property
    def rows(self) -> int:
        return sum(each.rows for each in self.pieces) if self.live_rows is None else self.live_rows


class Manifest(Model):
    save_id: Name
    created: datetime
    shards: Annotated[int, Field(ge=1)]
    tables: dict[Name, SavedTable]
    metadata: dict[str, JsonValue]
    base: Name | None = None
    root: Name | None = None  # the first of its line of bases

    def folder_of(self, name: str, piece: Piece) -> str:
        return "/".join(piece.folder or (name, self.save_id))

    def folders(self, name: str) -> set[str]:
        return {f"{name}/{self.save_id}", *(self.folder_of(name, each) for each in self.pieces)}

    @property
    def pieces(self) -> list[Piece]:
        return [piece for table in self.tables.values() for piece in table.pieces]

    def summary(self, name: str) -> Checkpoint:
        return Checkpoint(
            name=name,
            created=self.created,
            tables={table: saved.rows for table, saved in self.tables.items()},
            bytes=sum(piece.bytes for piece in self.pieces if piece.folder is None),
            metadata=self.metadata,
            base=self.base,
        )


def checksum(parts: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def damaged(name: str, cause: str) -> CheckpointError:
    return CheckpointError(f"checkpoint {name!r} is damaged: {cause}")


def encode(manifest: Manifest) -> bytes:
    head = {"version": VERSION, "checksum": _BLANK.decode()}
    blank = orjson.dumps(head | manifest.model_dump(mode="json"), option=orjson.OPT_INDENT_2)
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
