"""Log entries: what the recovery log, snapshots and replication are all made of.

See docs/recovery.md for the format.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson
import xxhash

from shardwell.protocol import frames, requests, shard_requests
from shardwell.protocol.errors import Problem
from shardwell.protocol.requests import WriteId

_MAGIC = b"SWL1"
_HEAD = struct.Struct("<4sIQQQ")  # magic, bytes of JSON, all bytes, number, checksum of the rest
_PREFIX_BYTES = 64  # the head, its own checksum and padding
# The log stores these names, and the classes' fields. A class may be renamed, but neither of those.
_KINDS: dict[str, type[requests.Record[Any]]] = {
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
    problem: Problem | None = None  # what the writer was told, though this much was applied
    ends_snapshot: bool = False


def encode(entry: Entry) -> list[memoryview]:
    fields = requests.fields_of(entry.record)
    memo: Any = entry.memo and list(entry.memo)
    if entry.memo and memo and entry.memo.content and "arrays" in entry.memo.content:
        memo[2] = dict(entry.memo.content)
        fields["arrays"] = memo[2].pop("arrays")  # such a memo comes with a Note, which has none
    facts = {
        "kind": _NAMES[type(entry.record)],
        "write_id": entry.write_id and list(entry.write_id),
        "memo": memo,
        "problem": entry.problem and entry.problem.model_dump(),
        "ends_snapshot": entry.ends_snapshot,
    }
    text = orjson.dumps(facts)
    parts = [memoryview(text + b" " * (-len(text) % 64)), *frames.encode(fields)]
    size, digest = _PREFIX_BYTES + sum(map(len, parts)), xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    head = _HEAD.pack(_MAGIC, len(parts[0]), size, entry.number, digest.intdigest())
    prefix = (head + xxhash.xxh3_64_digest(head)).ljust(_PREFIX_BYTES, b"\0")
    return [memoryview(prefix), *parts, memoryview(bytes(-size % 64))]


def size_of(data: memoryview) -> int | None:
    """The bytes of the entry that starts here, or None if no entry does."""
    head, stated = data[: _HEAD.size], data[_HEAD.size : _HEAD.size + 8]
    if len(data) < _PREFIX_BYTES or head[:4] != _MAGIC or xxhash.xxh3_64_digest(head) != stated:
        return None
    size: int = _HEAD.unpack(head)[2]
    return size + -size % 64


def decode(data: memoryview) -> Entry | None:
    """None unless `data` is one whole entry. Its arrays are views of `data`."""
    if size_of(data) != len(data):
        return None
    _, text_bytes, size, number, checksum = _HEAD.unpack_from(data)
    body = data[_PREFIX_BYTES:size]
    if xxhash.xxh3_64_intdigest(body) != checksum:
        return None
    facts, fields = orjson.loads(body[:text_bytes]), frames.decode(body[text_bytes:])
    memo: Any = facts["memo"] and Memo(*facts["memo"])
    if memo and facts["kind"] == "Note" and "arrays" in fields:
        memo.content["arrays"] = {name: each.copy() for name, each in fields.pop("arrays").items()}
    return Entry(
        number,
        _KINDS[facts["kind"]](**fields),
        facts["write_id"] and WriteId(*facts["write_id"]),
        memo,
        facts["problem"] and Problem(**facts["problem"]),
        facts["ends_snapshot"],
    )


def starts_in(data: bytes) -> Iterator[int]:
    """The places in `data` where an entry starts, or seems to."""
    at = -1
    while (at := data.find(_MAGIC, at + 1)) >= 0:
        if size_of(memoryview(data)[at : at + _PREFIX_BYTES]):
            yield at
