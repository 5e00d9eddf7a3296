"""Log entries: what the recovery log, snapshots and replication are all made of.

See docs/formats.md for the format.
"""

import struct
from typing import Any, NamedTuple

import orjson
import xxhash

from shardwell.protocol import bundle_frames, frames, requests, resize_requests, shard_requests
from shardwell.protocol.bundles import PushBundle, SetBundle
from shardwell.protocol.errors import InvalidInputError, Problem
from shardwell.protocol.model import Model
from shardwell.protocol.requests import WriteId
from shardwell_server.tables.spill.record import DiskRows

VERSION = 2
PREFIX_BYTES = 64  # the head, its own checksum and padding
_MAGIC = b"SWL1"
_HEAD = struct.Struct("<4sIQQQ")  # magic, bytes of JSON, all bytes, number, checksum of the rest
_PADDING = memoryview(bytes(64))
# The log stores these names, and the classes' fields. A class may be renamed, but neither of those.
_FIRST_KINDS: dict[str, type[requests.Record[Any]]] = {
    "Push": requests.Push,
    "Pushes": requests.Pushes,
    "Set": requests.Set,
    "Delete": requests.Delete,
    "Restore": requests.Restore,
    "AddPart": shard_requests.AddPart,
    "DropPart": shard_requests.DropPart,
    "ConfigurePart": shard_requests.ConfigurePart,
    "ClearPart": shard_requests.ClearPart,
    "ShrinkRange": shard_requests.ShrinkRange,
    "LoadRows": shard_requests.LoadRows,
    "StageImport": shard_requests.StageImport,
    "CommitLoad": shard_requests.CommitLoad,
    "DiscardLoad": shard_requests.DiscardLoad,
    "Note": shard_requests.Note,
}
_KINDS = _FIRST_KINDS | {
    "PushBundle": PushBundle,
    "SetBundle": SetBundle,
    "MergeRange": shard_requests.MergeRange,
    "Placement": resize_requests.Placement,
    "CleanRange": resize_requests.CleanRange,
    "DiskRows": DiskRows,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


class Memo(NamedTuple):
    """Something to remember, under a key of a topic. Without a key, the topic is forgotten."""

    topic: str
    key: str | None = None
    content: dict[str, Any] | None = None  # JSON, and NumPy arrays under "arrays"


class Entry(NamedTuple):
    """`number` counts a shard's records. A snapshot's entries have 0, but for its last."""

    number: int
    record: requests.Record[Any]
    write_id: WriteId | None = None
    memo: Memo | None = None
    problem: Problem | None = None  # only in version 1: the writer's error, if a part was applied
    ends_snapshot: bool = False


class Body(NamedTuple):
    """An entry but for its number, which is known only under the journal's lock."""

    parts: list[memoryview]
    checksum: int

    def numbered(self, number: int) -> list[memoryview]:
        size = PREFIX_BYTES + sum(map(len, self.parts))
        head = _HEAD.pack(_MAGIC, len(self.parts[0]), size, number, self.checksum)
        prefix = (head + xxhash.xxh3_64_digest(head)).ljust(PREFIX_BYTES, b"\0")
        return [memoryview(prefix), *self.parts, _PADDING[: -size % 64]]


def encode(entry: Entry) -> list[memoryview]:
    return encode_body(entry).numbered(entry.number)


def encode_body(entry: Entry) -> Body:
    memo: Any = entry.memo and list(entry.memo)
    if entry.memo and entry.memo.content and "arrays" in entry.memo.content:
        assert isinstance(entry.record, shard_requests.Note), "only a Note has room for arrays"
        memo[2] = {name: each for name, each in entry.memo.content.items() if name != "arrays"}
    facts = {
        "kind": _NAMES[type(entry.record)],
        "write_id": entry.write_id and list(entry.write_id),
        "memo": memo,
        "problem": None,
        "ends_snapshot": entry.ends_snapshot,
    }
    text, digest = orjson.dumps(facts), xxhash.xxh3_64()
    parts = [memoryview(text + b" " * (-len(text) % 64)), *_frame_of(entry)]
    for part in parts:
        digest.update(part)
    return Body(parts, digest.intdigest())


def array_bytes(record: requests.Record[Any]) -> int:
    if isinstance(record, PushBundle | SetBundle):
        return record.bundle.nbytes
    assert isinstance(record, Model)
    return requests.array_bytes(record)


def fits_version_1(entry: Entry) -> bool:
    """Whether the first release can read it."""
    record = entry.record
    is_new = isinstance(record, shard_requests.CommitLoad) and record.is_merged is not None
    is_new |= isinstance(record, shard_requests.ShrinkRange) and record.staged is not None
    is_known = _NAMES[type(record)] in _FIRST_KINDS and not is_new
    return is_known and frames.fits_the_wire(_frame_of(entry))


def size_of(data: memoryview) -> int | None:
    """The bytes of the entry that starts here, or None if no entry does."""
    head, stated = data[: _HEAD.size], data[_HEAD.size : _HEAD.size + 8]
    if len(data) < PREFIX_BYTES or head[:4] != _MAGIC or xxhash.xxh3_64_digest(head) != stated:
        return None
    size: int = _HEAD.unpack(head)[2]
    return size + -size % 64


def number_of(data: memoryview) -> int:
    return int(_HEAD.unpack_from(data)[3])


def decode(data: memoryview) -> Entry | None:
    """None unless `data` is one whole entry. Its arrays are views of `data`."""
    if size_of(data) != len(data):
        return None
    _, text_bytes, size, number, checksum = _HEAD.unpack_from(data)
    body = data[PREFIX_BYTES:size]
    if xxhash.xxh3_64_intdigest(body) != checksum:
        return None
    facts, frame = orjson.loads(body[:text_bytes]), body[text_bytes:]
    memo: Any = facts["memo"] and Memo(*facts["memo"])
    if (kind := _KINDS.get(facts["kind"])) is None:
        detail = (
            f"record {number} is of the unknown kind {facts['kind']!r}: it needs a newer release"
        )
        raise InvalidInputError(detail, "unsupported_version")
    if kind is PushBundle or kind is SetBundle:
        record: Any = bundle_frames.decode(frame, kind)[0]
    else:
        fields = frames.decode(frame, is_stored=True)
        if memo and kind is shard_requests.Note and "arrays" in fields:
            memo.content["arrays"] = {n: each.copy() for n, each in fields.pop("arrays").items()}
        record = kind(**fields)
    return Entry(
        number,
        record,
        facts["write_id"] and WriteId(*facts["write_id"]),
        memo,
        facts["problem"] and Problem(**facts["problem"]),
        facts["ends_snapshot"],
    )


def has_start(data: bytes, after: int) -> bool:
    """Whether an entry with a number above `after` starts anywhere in `data`, or seems to."""
    at = -1
    while (at := data.find(_MAGIC, at + 1)) >= 0:
        if size_of(head := memoryview(data)[at : at + PREFIX_BYTES]) and number_of(head) > after:
            return True
    return False


def _frame_of(entry: Entry) -> list[memoryview]:
    record = entry.record
    if isinstance(record, PushBundle | SetBundle):
        return bundle_frames.encode(type(record)(record.bundle))  # without any pull
    assert isinstance(record, Model)
    fields = requests.fields_of(record)
    if entry.memo and entry.memo.content and "arrays" in entry.memo.content:
        fields["arrays"] = entry.memo.content["arrays"]
    return frames.encode(fields)
