"""The binary encoding of log entries, of which the log, snapshots and replication all consist.

An entry has three parts, and is padded to a multiple of 64 bytes. The padding is never read.

1. A prefix of 64 bytes: `_HEAD`, whose checksum covers the other two parts; the checksum of
   `_HEAD` and, since folder version 3, that of the JSON header, both big-endian; and zeros.
2. The JSON header: the record's `kind`, and the fields of `LogEntry`, with the metadata as `memo`.
   Since version 3, `rows_of` and `staged` say which tables lose rows if the record is damaged.
3. The record as a frame (docs/wire.md): of version 2 for `PushBundle` and `SetBundle`, and
   otherwise of version 1. A `PushSequence` has a size and a frame of version 2 for each bundle.

These functions are pure, so any thread may call them.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson
import xxhash

from shardwell.protocol import bundle_frames, frames, requests, resize_requests, shard_requests
from shardwell.protocol.bundles import Bundle, PushBundle, SetBundle
from shardwell.protocol.errors import InvalidInputError, Problem
from shardwell.protocol.model import Model
from shardwell.protocol.requests import WriteId
from shardwell_server.shard.records import PushSequence
from shardwell_server.storage.lsm.record import DiskRows

PREFIX_BYTES = 64  # the head, its checksum, the JSON header's checksum, and padding
_ALIGNMENT = 64
_MAGIC = b"SWL1"
# The magic, the size of the JSON header, the entry's unpadded size, the LSN, the body's checksum.
_HEAD = struct.Struct("<4sIQQQ")
_FRAME_SIZE = struct.Struct("<Q")  # precedes each bundle's frame in a PushSequence
_PADDING = memoryview(bytes(_ALIGNMENT))
# Entries store these names and the classes' field names, so neither may change. A class may be
# renamed. Adding a kind needs a new `identity.VERSION`, so that older releases refuse the folder.
_RECORD_CLASSES: dict[str, type[requests.Record[Any]]] = {
    "PushBundle": PushBundle,
    "PushSequence": PushSequence,
    "SetBundle": SetBundle,
    "Delete": requests.Delete,
    "Restore": requests.Restore,
    "AddPart": shard_requests.AddPart,
    "DropPart": shard_requests.DropPart,
    "ConfigurePart": shard_requests.ConfigurePart,
    "ClearPart": shard_requests.ClearPart,
    "ShrinkRange": shard_requests.ShrinkRange,
    "LoadRows": shard_requests.LoadRows,
    "StageImport": shard_requests.StageImport,
    "MergeRange": shard_requests.MergeRange,
    "CommitLoad": shard_requests.CommitLoad,
    "DiscardLoad": shard_requests.DiscardLoad,
    "Note": shard_requests.NoOpRecord,
    "Placement": resize_requests.Placement,
    "CleanRange": resize_requests.DropForeignRange,
    "DiskRows": DiskRows,
    "MarkLoss": shard_requests.MarkLoss,
    "AcceptPart": shard_requests.AcceptPart,
    # Only earlier versions logged these. `legacy_records` converts them.
    "Push": requests.Push,
    "Pushes": requests.Pushes,
    "Set": requests.Set,
}
_STORED_NAMES = {record_class: name for name, record_class in _RECORD_CLASSES.items()}


class MetadataEntry(NamedTuple):
    """An update to the `MetadataStore`: store `content` under a key of a topic.

    An entry without a key deletes the topic.
    """

    topic: str
    key: str | None = None
    content: dict[str, Any] | None = None  # JSON values, and NumPy arrays under "arrays"


class LogEntry(NamedTuple):
    """A record, with the write id and the metadata update that are committed atomically with it.

    `lsn`, the log sequence number, counts a shard's records from 1. In a snapshot it is 0, except
    in the last entry, which has the LSN at which the snapshot was taken.
    """

    lsn: int
    record: requests.Record[Any]
    write_id: WriteId | None = None
    metadata: MetadataEntry | None = None
    # Only 0.1 set this: the error that the writer got, if just a part of its write was applied.
    problem: Problem | None = None
    ends_snapshot: bool = False


class EncodedEntry(NamedTuple):
    """An entry's body, which is encoded before the commit pipeline assigns the entry's LSN."""

    parts: list[memoryview]
    checksum: int

    def with_lsn(self, lsn: int) -> list[memoryview]:
        """Return the complete entry as buffers. The body is not copied."""
        size = PREFIX_BYTES + sum(map(len, self.parts))
        head = _HEAD.pack(_MAGIC, len(self.parts[0]), size, lsn, self.checksum)
        checksums = xxhash.xxh3_64_digest(head) + xxhash.xxh3_64_digest(self.parts[0])
        prefix = (head + checksums).ljust(PREFIX_BYTES, b"\0")
        return [memoryview(prefix), *self.parts, _PADDING[: -size % _ALIGNMENT]]


def encode(entry: LogEntry) -> list[memoryview]:
    """Return an entry as buffers to be written in order."""
    return encode_body(entry).with_lsn(entry.lsn)


def encode_body(entry: LogEntry) -> EncodedEntry:
    """Encode and checksum everything but the prefix. Large arrays are not copied."""
    metadata: Any = entry.metadata and list(entry.metadata)
    arrays = None
    if entry.metadata and entry.metadata.content and "arrays" in entry.metadata.content:
        # JSON cannot hold arrays, so they go into the frame, which a no-op record leaves empty.
        assert isinstance(entry.record, shard_requests.NoOpRecord)
        content = dict(entry.metadata.content)
        arrays = content.pop("arrays")
        metadata[2] = content
    header = {
        "kind": _STORED_NAMES[type(entry.record)],
        "write_id": entry.write_id and list(entry.write_id),
        "memo": metadata,
        "problem": None,
        "ends_snapshot": entry.ends_snapshot,
        "rows_of": _tables_written_by(entry.record),
        "staged": bool(getattr(entry.record, "staged", False)),
    }
    text = orjson.dumps(header)
    text += b" " * (-len(text) % _ALIGNMENT)
    parts, digest = [memoryview(text), *_encode_record(entry.record, arrays)], xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return EncodedEntry(parts, digest.intdigest())


def decode(data: memoryview) -> LogEntry | None:
    """Decode exactly one entry, or return None if `data` is truncated or fails a checksum.

    The record's arrays are views of `data`.
    """
    if size_of(data) != len(data):
        return None
    _, header_bytes, size, lsn, checksum = _HEAD.unpack_from(data)
    body = data[PREFIX_BYTES:size]
    if xxhash.xxh3_64_intdigest(body) != checksum:
        return None
    header, frame = orjson.loads(body[:header_bytes]), body[header_bytes:]
    metadata: Any = header["memo"] and MetadataEntry(*header["memo"])
    if (record_class := _RECORD_CLASSES.get(header["kind"])) is None:
        detail = f"record {lsn} is of the unknown kind {header['kind']!r}: it needs a newer release"
        raise InvalidInputError(detail, "unsupported_version")
    record: Any
    if record_class is PushBundle or record_class is SetBundle:
        record = bundle_frames.decode(frame, record_class)[0]
    elif record_class is PushSequence:
        record = PushSequence(_decode_bundles(frame))
    else:
        fields = frames.decode(frame, is_stored=True)
        if metadata and record_class is shard_requests.NoOpRecord and "arrays" in fields:
            # Metadata outlives the entry, so it must not keep the read buffer alive.
            arrays = fields.pop("arrays")
            metadata.content["arrays"] = {name: array.copy() for name, array in arrays.items()}
        record = record_class(**fields)
    return LogEntry(
        lsn,
        record,
        header["write_id"] and WriteId(*header["write_id"]),
        metadata,
        header["problem"] and Problem(**header["problem"]),
        header["ends_snapshot"],
    )


def salvage(data: memoryview, cause: str) -> LogEntry | None:
    """Return an entry to replay instead of a damaged one, which marks its tables with the loss.

    Return None unless the entry only held rows, and its header still says of which tables.
    """
    if size_of(data) != len(data):
        return None
    text = data[PREFIX_BYTES:][: _HEAD.unpack_from(data)[1]]
    if xxhash.xxh3_64_digest(text) != data[_HEAD.size + 8 : _HEAD.size + 16]:
        return None
    header = orjson.loads(text)
    if not (names := header["rows_of"]):
        return None
    record = loss_record(
        cause, names, is_staged=header["staged"], discards_rows=header["kind"] == "DiskRows"
    )
    return LogEntry(lsn_of(data), record, None, header["memo"] and MetadataEntry(*header["memo"]))


def loss_record(
    cause: str, names: Sequence[str], *, is_staged: bool, discards_rows: bool
) -> shard_requests.MarkLoss:
    """Build the record that marks these live or staged tables as having lost writes."""
    cause += ", so the shard has discarded its rows" if discards_rows else ""
    live, staged = ([], list(names)) if is_staged else (list(names), [])
    return shard_requests.MarkLoss(cause, live, staged, discards_rows)


def array_bytes(record: requests.Record[Any]) -> int:
    """Return the size of a record's arrays, as an estimate of the work to encode it."""
    if isinstance(record, PushBundle | SetBundle):
        return record.bundle.nbytes
    if isinstance(record, PushSequence):
        return sum(bundle.nbytes for bundle in record.bundles)
    assert isinstance(record, Model)
    return requests.array_bytes(record)


def size_of(data: memoryview) -> int | None:
    """Return the padded size of the entry that `data` starts with, or None without a valid head."""
    head, checksum = data[: _HEAD.size], data[_HEAD.size : _HEAD.size + 8]
    if len(data) < PREFIX_BYTES or head[:4] != _MAGIC or xxhash.xxh3_64_digest(head) != checksum:
        return None
    size: int = _HEAD.unpack(head)[2]
    return size + -size % _ALIGNMENT


def lsn_of(data: memoryview) -> int:
    """Return the LSN from a head that `size_of` has accepted."""
    return int(_HEAD.unpack_from(data)[3])


def contains_entry_after(data: bytes, lsn: int) -> bool:
    """Return whether `data` has a valid head with a higher LSN, at any offset."""
    offset = -1
    while (offset := data.find(_MAGIC, offset + 1)) >= 0:
        prefix = memoryview(data)[offset : offset + PREFIX_BYTES]
        if size_of(prefix) and lsn_of(prefix) > lsn:
            return True
    return False


def _tables_written_by(record: requests.Record[Any]) -> Sequence[str]:
    """Return the tables of a record that carries rows or keys. Other records have none."""
    if isinstance(record, PushBundle | SetBundle):
        return record.bundle.plan.order
    if isinstance(record, PushSequence):
        return [name for bundle in record.bundles for name in bundle.plan.order]
    fields = vars(record)
    return [fields["table"]] if "keys" in fields or isinstance(record, DiskRows) else []


def _encode_record(record: requests.Record[Any], metadata_arrays: Any) -> list[memoryview]:
    if isinstance(record, PushBundle | SetBundle):
        return bundle_frames.encode(type(record)(record.bundle))  # without a push's `then_pull`
    if isinstance(record, PushSequence):
        return _encode_bundles(record.bundles)
    assert isinstance(record, Model)
    fields = requests.fields_of(record)
    if metadata_arrays is not None:
        fields["arrays"] = metadata_arrays
    return frames.encode(fields)


def _encode_bundles(bundles: list[Bundle]) -> list[memoryview]:
    parts: list[memoryview] = []
    for bundle in bundles:
        frame = bundle_frames.encode(PushBundle(bundle))
        parts += memoryview(_FRAME_SIZE.pack(sum(map(len, frame)))), *frame
    return parts


def _decode_bundles(data: memoryview) -> list[Bundle]:
    bundles = []
    while data:
        end = _FRAME_SIZE.size + _FRAME_SIZE.unpack_from(data)[0]
        bundles.append(bundle_frames.decode(data[_FRAME_SIZE.size : end], PushBundle)[0].bundle)
        data = data[end:]
    return bundles
