"""Frames of version 2, which hold bundles under fixed binary heads; see docs/wire.md."""

import struct
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from shardwell.protocol import frames
from shardwell.protocol.arrays import for_transfer
from shardwell.protocol.bundles import (
    COUNT_COLUMNS,
    Bundle,
    BundleRequest,
    Floats,
    PullBundle,
    PushBundle,
    SetBundle,
    StepBundle,
)
from shardwell.protocol.group_requests import Step
from shardwell.protocol.halves import dtype_named, widen
from shardwell.protocol.limits import FRAME_HEADER_BYTES_MAX
from shardwell.protocol.plans import Plan, read_plan
from shardwell.protocol.requests import WriteId, fields_of
from shardwell.runtime import buffers
from shardwell.runtime.jit import Int, Ints, kernel

VERSION = 2
ROWS_MEDIA_TYPE = "application/vnd.shardwell.rows; version=2"

# Magic, version, the write id's client, sequence and floor, then the bytes of a step's JSON.
_HEAD = struct.Struct("<4sI32sQQQ")
# The plan's bytes, flags, keys, and the words of the values that are in half precision.
_BUNDLE = struct.Struct("<IIQQ")
_HAS_VALUES, _HAS_COUNTS, _HAS_RATES, _IS_BFLOAT16 = 1, 2, 4, 8
_NO_WRITE_ID = WriteId("", 0, 0)
_JOINED_BYTES_MAX = 32 << 10  # up to here a copy is cheaper than a view of each array
_INT64, _UINT64, _FLOAT32, _FLOAT64 = map(np.dtype, ("<i8", "<u8", "<f4", "<f8"))


def overhead_bytes(plan: Plan) -> int:
    """At most, what a frame takes for a bundle besides its keys, counts and rows."""
    return 1024 + len(plan.text) + 2 * plan.widths.nbytes


def encode(
    request: BundleRequest, write_id: WriteId | None = None, transfer: str | None = None
) -> list[memoryview]:
    """The frame, as buffers to be sent in order. Large arrays are not copied."""
    client, sequence, floor = write_id or _NO_WRITE_ID
    text, bundle = b"", request.bundle
    if type(request) is StepBundle:
        text = orjson.dumps([fields_of(request.step), request.piece, request.pieces])
        text += b" " * (-len(text) % 8)
    head = _HEAD.pack(frames.MAGIC, VERSION, client.encode(), sequence, floor, len(text))
    parts: list[Any] = [head + text]
    words = bundle.keys.size + bundle.words
    _add(bundle, None if type(request) is SetBundle else transfer, parts)
    if type(request) is PushBundle and request.then_pull is not None:
        words += request.then_pull.keys.size
        _add(request.then_pull, None, parts)
    if words <= _JOINED_BYTES_MAX // 4:
        return [memoryview(b"".join(parts))]
    return [memoryview(part).cast("B") for part in parts if len(part)]


def decode(frame: memoryview, kind: type[BundleRequest]) -> tuple[BundleRequest, WriteId | None]:
    """The request's arrays are views of `frame`."""
    if len(frame) < _HEAD.size:
        frames.require_version(frame, VERSION)
        raise frames.malformed("its head is cut off")
    magic, version, client, sequence, floor, text_bytes = _HEAD.unpack_from(frame)
    if magic != frames.MAGIC or version != VERSION:
        frames.require_version(frame, VERSION)
    if text_bytes % 8 or text_bytes > FRAME_HEADER_BYTES_MAX or (sequence | floor) >> 63:
        raise frames.malformed("a number in its head is out of range")
    request: BundleRequest
    try:
        bundle, end = _read(frame, _HEAD.size + text_bytes, kind is not PullBundle)
        if kind is StepBundle:
            request = _step(bundle, frame[_HEAD.size : _HEAD.size + text_bytes])
        elif kind is PushBundle and end < len(frame):
            then_pull, end = _read(frame, end, False)
            request = PushBundle(bundle, then_pull)
        else:
            request = kind(bundle)  # type: ignore[call-arg]
        name = client.rstrip(b"\0").decode("ascii")
    except (struct.error, OverflowError, TypeError, ValueError) as error:
        if hasattr(error, "code"):  # one of ours
            raise
        raise frames.malformed(f"it is cut off, or its parts do not fit: {error}") from None
    if end != len(frame):
        raise frames.malformed(f"it has {len(frame)} bytes, and its arrays end at {end}")
    return request, WriteId(name, sequence, floor) if name else None


def halvable_words(bundle: Bundle) -> int:
    first = bundle.plan.halvable
    return int(bundle.sizes[:first] @ bundle.plan.widths[:first])


def in_halves(rows: Floats, bundle: Bundle, transfer: str) -> list[NDArray[Any]]:
    """The bundle's rows as they travel: the halves, perhaps none, and then the float32 ones."""
    words = halvable_words(bundle)
    halves = for_transfer(rows[None, :words], transfer)[0]
    return [rows[:0], rows] if halves.itemsize == 4 else [halves.view(np.uint16), rows[words:]]


def widen_into(rows: Floats, body: memoryview, transfer: str) -> None:
    """The reverse of `in_halves`. The body's length says how many words are halves."""
    if halved := (rows.nbytes - len(body)) // 2:
        rows[:halved] = widen(np.frombuffer(body, dtype_named(transfer), halved))
    rows[halved:] = np.frombuffer(body[2 * halved :], _FLOAT32)


def _add(bundle: Bundle, transfer: str | None, parts: list[Any]) -> None:
    flags = halved = 0
    arrays: list[Any] = [bundle.sizes, bundle.keys]
    if bundle.rates is not None:
        flags |= _HAS_RATES
        arrays.append(bundle.rates)
    if bundle.values is not None:
        flags |= _HAS_VALUES
        size_bytes = bundle.values.nbytes
        if bundle.counts is not None:
            flags, size_bytes = flags | _HAS_COUNTS, size_bytes + bundle.counts.nbytes
            arrays.append(bundle.counts)
        if transfer is None:
            arrays.append(bundle.values)
        else:
            arrays += in_halves(bundle.values, bundle, transfer)
            flags, halved = flags | _IS_BFLOAT16 * (transfer == "bfloat16"), arrays[-2].size
        arrays.append(bytes(-(size_bytes - 2 * halved) % 8))
    text = bundle.plan.text
    parts += _BUNDLE.pack(len(text), flags, bundle.keys.size, halved) + text, *arrays


def _read(frame: memoryview, at: int, has_values: bool) -> tuple[Bundle, int]:
    text_bytes, flags, count, halved = _BUNDLE.unpack_from(frame, at)
    at += _BUNDLE.size
    if text_bytes % 8 or flags > 15 or (flags & _HAS_VALUES == 0 if has_values else flags):
        raise frames.malformed("a bundle's flags or padding are not right for this route")
    plan = read_plan(bytes(frame[at : at + text_bytes]))
    tables = len(plan.tables)
    sizes = np.frombuffer(frame, _INT64, tables, at + text_bytes)
    keys = np.frombuffer(frame, _UINT64, count, at := at + text_bytes + 8 * tables)
    at += 8 * count
    if (words := _words_of(sizes, plan.widths, count)) < 0 or halved > words:
        raise frames.malformed("a bundle's sizes do not add up")
    bundle = Bundle(plan, sizes, keys, words)
    if flags & _HAS_RATES:
        bundle.rates, at = np.frombuffer(frame, _FLOAT64, tables, at), at + 8 * tables
    if flags & _HAS_COUNTS:
        counts = np.frombuffer(frame, _FLOAT32, COUNT_COLUMNS * count, at)
        bundle.counts, at = counts.reshape(count, COUNT_COLUMNS), at + counts.nbytes
    if halved:
        body = np.frombuffer(frame, np.uint8, 4 * words - 2 * halved, at).data
        bundle.values, at = buffers.flat(words, np.float32), at + len(body)
        widen_into(bundle.values, body, "bfloat16" if flags & _IS_BFLOAT16 else "float16")
    elif has_values:
        bundle.values, at = np.frombuffer(frame, _FLOAT32, words, at), at + 4 * words
    return bundle, at + -at % 8


def _step(bundle: Bundle, text: memoryview) -> StepBundle:
    fields, piece, pieces = orjson.loads(text)
    if not (type(piece) is type(pieces) is int and 0 <= piece < pieces):
        raise frames.malformed("a step's piece must be one of its pieces")
    return StepBundle(bundle, Step(**fields), piece, pieces)


@kernel
def _words_of(sizes: Ints, widths: Ints, keys: Int) -> int:
    """Or -1, unless the sizes add up to `keys`."""
    words = 0
    for table in range(sizes.size):
        if not 0 <= sizes[table] <= keys:
            return -1
        keys, words = keys - sizes[table], words + sizes[table] * widths[table]
    return -1 if keys else words
