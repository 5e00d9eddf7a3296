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
    pieces: list[Piece]

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)


class Manifest(Model):
    save_id: Name
    created: datetime
    shards: Annotated[int, Field(ge=1)]
    tables: dict[Name, SavedTable]
    metadata: dict[str, JsonValue]

    @property
    def pieces(self) -> list[Piece]:
        return [piece for table in self.tables.values() for piece in table.pieces]

    def summary(self, name: str) -> Checkpoint:
        return Checkpoint(
            name=name,
            created=self.created,
            tables={table: saved.rows for table, saved in self.tables.items()},
            bytes=sum(piece.bytes for piece in self.pieces),
            metadata=self.metadata,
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
