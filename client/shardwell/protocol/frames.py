"""Version 1 frames: a JSON header followed by raw arrays, as docs/wire.md specifies.

They are the binary format of request bodies and of checkpoint pieces.
"""

import math
import struct
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shardwell.protocol.arrays import DTYPES, NAMES
from shardwell.protocol.errors import InvalidInputError, describe_errors
from shardwell.protocol.half_precision import dtype_named
from shardwell.protocol.limits import ARRAY_AXES_MAX, FRAME_HEADER_BYTES_MAX

MEDIA_TYPE = "application/vnd.shardwell.frame"
VERSION = 1

MAGIC = b"SHWL"
_PREFIX = struct.Struct("<4sII")  # magic, version, header bytes
_ALIGNMENT = 64
_PADDING = memoryview(bytes(_ALIGNMENT))
_NAMED = "arrays"  # the field whose entries travel as arrays named "arrays/<name>"


class _ArrayHeader(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    name: Annotated[str, Field(max_length=256)]
    dtype: str
    shape: Annotated[
        list[Annotated[int, Field(ge=0, lt=1 << 31)]], Field(max_length=ARRAY_AXES_MAX)
    ]


class _Header(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    fields: dict[str, Any] = {}
    arrays: list[_ArrayHeader] = []


_parse_header = _Header.__pydantic_validator__.validate_json


def encode(content: Mapping[str, Any]) -> list[memoryview]:
    """Return the frame as buffers to be sent in order. Arrays are not copied."""
    fields, arrays, array_headers = {}, [], []
    for name, value in flattened(content).items():
        if isinstance(value, np.ndarray):
            arrays.append(value)
            array_headers.append(
                {
                    "name": name,
                    "dtype": NAMES.get(value.dtype) or value.dtype.name,
                    "shape": value.shape,
                }
            )
        else:
            fields[name] = value
    header = orjson.dumps(
        {"fields": fields, "arrays": array_headers}, default=dict
    )  # nested models
    header += b" " * (-(_PREFIX.size + len(header)) % _ALIGNMENT)
    parts = [memoryview(_PREFIX.pack(MAGIC, VERSION, len(header)) + header)]
    size = 0
    for array in arrays:
        if size % _ALIGNMENT:
            parts.append(_PADDING[size % _ALIGNMENT :])
        if size := array.nbytes:
            parts.append(array.reshape(-1).view(np.uint8).data)
    return parts


def flattened(content: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the content with the entries of its `arrays` field under their names in a frame."""
    if _NAMED not in content:
        return content
    named = {f"{_NAMED}/{name}": array for name, array in content[_NAMED].items()}
    return {name: value for name, value in content.items() if name != _NAMED} | named


def is_frame(body: memoryview) -> bool:
    return len(body) >= _PREFIX.size and body[: len(MAGIC)] == MAGIC


def decode(frame: memoryview, *, is_stored: bool = False) -> dict[str, Any]:
    """Return a frame's fields and arrays by name. The arrays are views of `frame`.

    With `is_stored`, the frame is one that a shard wrote, and its header may have any size.
    """
    header, offset = _read_header(frame, is_stored)
    content, named = header.fields.copy(), dict[str, Any]()
    for entry in header.arrays:
        name, shape = entry.name, entry.shape
        dtype = dtype_named(entry.dtype) if entry.dtype in DTYPES else None
        if dtype is None or math.prod(filter(None, shape)) >= 1 << 31:
            raise malformed(f"array {name!r} has an unknown dtype or too large a shape")
        offset += -offset % _ALIGNMENT
        end = offset + math.prod(shape) * dtype.itemsize
        if end > len(frame):
            raise malformed(f"array {name!r} ends at byte {end}, of {len(frame)}")
        field, slash, inner = name.partition("/")
        destination, key = (named, inner) if slash and field == _NAMED else (content, name)
        if key in destination:
            raise malformed(f"{name!r} is given twice")
        destination[key] = np.frombuffer(frame[offset:end], dtype).reshape(shape)
        offset = end
    if offset != len(frame):
        raise malformed(f"{len(frame) - offset} bytes follow its last array")
    if named:
        content[_NAMED] = named
    return content


def version_of(frame: memoryview) -> int:
    if not is_frame(frame):
        raise malformed(f"it does not start with {MAGIC.decode()}, a version and a length")
    return int(_PREFIX.unpack_from(frame)[1])


def require_version(frame: memoryview, expected: int) -> None:
    if (version := version_of(frame)) != expected:
        raise InvalidInputError(
            f"the frame has version {version}; this route reads {expected}", "unsupported_version"
        )


def _read_header(frame: memoryview, is_stored: bool) -> tuple[_Header, int]:
    require_version(frame, VERSION)
    header_bytes = _PREFIX.unpack_from(frame)[2]
    if (end := _PREFIX.size + header_bytes) > len(frame):
        raise malformed(f"its header of {header_bytes} bytes is cut off")
    if header_bytes > FRAME_HEADER_BYTES_MAX and not is_stored:
        detail = f"a frame's header is limited to {FRAME_HEADER_BYTES_MAX} bytes: send fewer arrays"
        raise InvalidInputError(detail, "too_large")
    try:
        return _parse_header(bytes(frame[_PREFIX.size : end])), end
    except ValidationError as error:
        raise malformed(f"in its header, {describe_errors(error)}") from None


def malformed(cause: str) -> InvalidInputError:
    return InvalidInputError(f"the frame is malformed: {cause}", "malformed_body")
