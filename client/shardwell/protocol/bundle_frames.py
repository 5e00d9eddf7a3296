"""Encodes and decodes version 2 frames, which carry bundles after a fixed binary header.

docs/wire.md specifies the format. A "word" is one float32 value.
"""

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
from shardwell.protocol.half_precision import dtype_named, widen
from shardwell.protocol.limits import FRAME_HEADER_BYTES_MAX
from shardwell.protocol.plans import Plan, read_plan
from shardwell.protocol.requests import WriteId, fields_of
from shardwell.runtime import buffers
from shardwell.runtime.jit import Int, Ints, kernel

VERSION = 2
ROWS_MEDIA_TYPE = "application/vnd.shardwell.rows; version=2"

# The frame header: magic, version, the write id (client, sequence, floor), and the length of a sync
# step's JSON.
_FRAME_HEADER = struct.Struct("<4sI32sQQQ")
# A bundle's header: the plan's length, flags, the number of keys, and the number of values that are
# in half precision.
_BUNDLE_HEADER = struct.Struct("<IIQQ")
_HAS_VALUES, _HAS_COUNTS, _HAS_RATES, _IS_BFLOAT16 = 1, 2, 4, 8
_NO_WRITE_ID = WriteId("", 0, 0)
_JOINED_BYTES_MAX = 32 << 10  # up to this size, one copy is cheaper than a view of each array
_INT64, _UINT64, _FLOAT32, _FLOAT64 = map(np.dtype, ("<i8", "<u8", "<f4", "<f8"))


def overhead_bytes(plan: Plan) -> int:
    """Return an upper bound on a bundle's size in a frame, apart from keys, counts and rows."""
    return 1024 + len(plan.text) + 2 * plan.widths.nbytes


def encode(
    request: BundleRequest, write_id: WriteId | None = None, transfer: str | None = None
) -> list[memoryview]:
    """Return the frame as buffers to be sent in order. Large arrays are not copied.

    `transfer` names the half precision in which gradients are sent, if any.
    """
    client, sequence, floor = write_id or _NO_WRITE_ID
    text, bundle = b"", request.bundle
    if type(request) is StepBundle:
        text = orjson.dumps([fields_of(request.step), request.piece, request.pieces])
        text += b" " * (-len(text) % 8)
    head = _FRAME_HEADER.pack(frames.MAGIC, VERSION, client.encode(), sequence, floor, len(text))
    parts: list[Any] = [head + text]
    words = bundle.keys.size + bundle.words
    _append_bundle(bundle, None if type(request) is SetBundle else transfer, parts)
    if type(request) is PushBundle and request.then_pull is not None:
        words += request.then_pull.keys.size
        _append_bundle(request.then_pull, None, parts)
    if words <= _JOINED_BYTES_MAX // 4:
        return [memoryview(b"".join(parts))]
    return [memoryview(part).cast("B") for part in parts if len(part)]


def decode(frame: memoryview, kind: type[BundleRequest]) -> tuple[BundleRequest, WriteId | None]:
    """Parse a frame as a request of the class `kind`. Its arrays are views of `frame`."""
    if len(frame) < _FRAME_HEADER.size:
        frames.require_version(frame, VERSION)
        raise frames.malformed("its head is cut off")
    magic, version, client, sequence, floor, text_bytes = _FRAME_HEADER.unpack_from(frame)
    if magic != frames.MAGIC or version != VERSION:
        frames.require_version(frame, VERSION)
    if text_bytes % 8 or text_bytes > FRAME_HEADER_BYTES_MAX or (sequence | floor) >> 63:
        raise frames.malformed("a number in its head is out of range")
    request: BundleRequest
    try:
        bundle, end = _read_bundle(frame, _FRAME_HEADER.size + text_bytes, kind is not PullBundle)
        if kind is StepBundle:
            request = _read_step(
                bundle, frame[_FRAME_HEADER.size : _FRAME_HEADER.size + text_bytes]
            )
        elif kind is PushBundle and end < len(frame):
            then_pull, end = _read_bundle(frame, end, False)
            request = PushBundle(bundle, then_pull)
        else:
            request = kind(bundle)  # type: ignore[call-arg]
        name = client.rstrip(b"\0").decode("ascii")
    except (struct.error, OverflowError, TypeError, ValueError) as error:
        if hasattr(error, "code"):  # an InvalidInputError, which already names the cause
            raise
        raise frames.malformed(f"it is cut off, or its parts are inconsistent: {error}") from None
    if end != len(frame):
        raise frames.malformed(f"it has {len(frame)} bytes, and its arrays end at {end}")
    return request, WriteId(name, sequence, floor) if name else None


def halvable_words(bundle: Bundle) -> int:
    """Return how many of the bundle's leading values may be sent in half precision."""
    first = bundle.plan.halvable
    return int(bundle.sizes[:first] @ bundle.plan.widths[:first])


def in_halves(rows: Floats, bundle: Bundle, transfer: str) -> list[NDArray[Any]]:
    """Return the rows as they are sent: a half-precision array, maybe empty, and a float32 one."""
    words = halvable_words(bundle)
    halves = for_transfer(rows[None, :words], transfer)[0]
    return [rows[:0], rows] if halves.itemsize == 4 else [halves.view(np.uint16), rows[words:]]


def widen_into(rows: Floats, body: memoryview, transfer: str) -> None:
    """Reverse `in_halves`. The length of `body` tells how many values are in half precision."""
    if halved := (rows.nbytes - len(body)) // 2:
        rows[:halved] = widen(np.frombuffer(body, dtype_named(transfer), halved))
    rows[halved:] = np.frombuffer(body[2 * halved :], _FLOAT32)


def _append_bundle(bundle: Bundle, transfer: str | None, parts: list[Any]) -> None:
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
            halved = arrays[-2].size
            if transfer == "bfloat16":
                flags |= _IS_BFLOAT16
        arrays.append(bytes(-(size_bytes - 2 * halved) % 8))
    text = bundle.plan.text
    parts += _BUNDLE_HEADER.pack(len(text), flags, bundle.keys.size, halved) + text, *arrays


def _read_bundle(frame: memoryview, offset: int, has_values: bool) -> tuple[Bundle, int]:
    """Parse the bundle at `offset`, and return it with the offset of whatever follows it."""
    text_bytes, flags, key_count, half_words = _BUNDLE_HEADER.unpack_from(frame, offset)
    offset += _BUNDLE_HEADER.size
    if text_bytes % 8 or flags > 15 or (flags & _HAS_VALUES == 0 if has_values else flags):
        raise frames.malformed("a bundle's flags or padding are not right for this route")
    plan = read_plan(bytes(frame[offset : offset + text_bytes]))
    tables = len(plan.tables)
    sizes = np.frombuffer(frame, _INT64, tables, offset + text_bytes)
    keys = np.frombuffer(frame, _UINT64, key_count, offset := offset + text_bytes + 8 * tables)
    offset += 8 * key_count
    if (words := _count_words(sizes, plan.widths, key_count)) < 0 or half_words > words:
        raise frames.malformed("a bundle's sizes do not add up")
    bundle = Bundle(plan, sizes, keys, words)
    if flags & _HAS_RATES:
        bundle.rates, offset = np.frombuffer(frame, _FLOAT64, tables, offset), offset + 8 * tables
    if flags & _HAS_COUNTS:
        counts = np.frombuffer(frame, _FLOAT32, COUNT_COLUMNS * key_count, offset)
        bundle.counts, offset = counts.reshape(key_count, COUNT_COLUMNS), offset + counts.nbytes
    if half_words:
        body = np.frombuffer(frame, np.uint8, 4 * words - 2 * half_words, offset).data
        bundle.values, offset = buffers.flat(words, np.float32), offset + len(body)
        widen_into(bundle.values, body, "bfloat16" if flags & _IS_BFLOAT16 else "float16")
    elif has_values:
        bundle.values, offset = np.frombuffer(frame, _FLOAT32, words, offset), offset + 4 * words
    return bundle, offset + -offset % 8


def _read_step(bundle: Bundle, text: memoryview) -> StepBundle:
    fields, piece, pieces = orjson.loads(text)
    if not (type(piece) is type(pieces) is int and 0 <= piece < pieces):
        raise frames.malformed("a step's piece must be one of its pieces")
    return StepBundle(bundle, Step(**fields), piece, pieces)


@kernel
def _count_words(sizes: Ints, widths: Ints, keys: Int) -> int:
    """Return the number of values in all rows, or -1 if the sizes do not add up to `keys`."""
    words = 0
    for table in range(sizes.size):
        if not 0 <= sizes[table] <= keys:
            return -1
        keys, words = keys - sizes[table], words + sizes[table] * widths[table]
    return -1 if keys else words
