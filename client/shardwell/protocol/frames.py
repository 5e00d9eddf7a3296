"""The binary format of request bodies and checkpoint pieces; see docs/wire.md."""

import math
import struct
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shardwell.protocol.arrays import DTYPES
from shardwell.protocol.errors import InvalidInputError, explain
from shardwell.protocol.limits import ARRAY_AXES_MAX, FRAME_HEADER_BYTES_MAX

MEDIA_TYPE = "application/vnd.shardwell.frame"
VERSION = 1

_MAGIC = b"SHWL"
_PREFIX = struct.Struct("<4sII")  # magic, version, header bytes
_ALIGNMENT = 64
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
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


def encode(content: Mapping[str, Any]) -> list[memoryview]:
    """The frame, as buffers to be sent in order. Arrays are not copied."""
    content = dict(content)
    content |= {f"{_NAMED}/{name}": array for name, array in content.pop(_NAMED, {}).items()}
    arrays = {name: value for name, value in content.items() if isinstance(value, np.ndarray)}
    header = orjson.dumps(
        {
            "fields": {name: value for name, value in content.items() if name not in arrays},
            "arrays": [
                {"name": name, "dtype": _DTYPE_NAMES[array.dtype], "shape": array.shape}
                for name, array in arrays.items()
            ],
        },
        default=dict,  # for nested models
    )
    header += b" " * (-(_PREFIX.size + len(header)) % _ALIGNMENT)
    parts = [memoryview(_PREFIX.pack(_MAGIC, VERSION, len(header)) + header)]
    for array in arrays.values():
        if padding := -len(parts[-1]) % _ALIGNMENT:
            parts.append(memoryview(bytes(padding)))
        parts.append(array.reshape(-1).view(np.uint8).data)
    return [part for part in parts if part]


def decode(frame: memoryview) -> dict[str, Any]:
    """A frame's fields and arrays by name. The arrays are views of `frame`."""
    header, offset = _read_header(frame)
    content = dict(header.fields)
    for entry in header.arrays:
        offset += -offset % _ALIGNMENT
        if entry.dtype not in DTYPES or math.prod(filter(None, entry.shape)) >= 1 << 31:
            raise _malformed(f"array {entry.name!r} has an unknown dtype or too large a shape")
        dtype, count = DTYPES[entry.dtype], math.prod(entry.shape)
        end = offset + count * dtype.itemsize
        if end > len(frame):
            raise _malformed(f"array {entry.name!r} ends at byte {end}, of {len(frame)}")
        if entry.name in content:
            raise _malformed(f"{entry.name!r} is given twice")
        array: NDArray[Any] = np.frombuffer(frame, dtype, count, offset)
        content[entry.name] = array.reshape(entry.shape)
        offset = end
    if offset != len(frame):
        raise _malformed(f"{len(frame) - offset} bytes follow its last array")
    if named := [name for name in content if name.startswith(f"{_NAMED}/")]:
        content[_NAMED] = {name.partition("/")[2]: content.pop(name) for name in named}
    return content


def _read_header(frame: memoryview) -> tuple[_Header, int]:
    if len(frame) < _PREFIX.size or frame[: len(_MAGIC)] != _MAGIC:
        raise _malformed(f"it does not start with {_MAGIC.decode()}, a version and a length")
    _, version, header_bytes = _PREFIX.unpack_from(frame)
    if version != VERSION:
        raise InvalidInputError(
            f"the frame has version {version}; this release reads {VERSION}", "unsupported_version"
        )
    end = _PREFIX.size + header_bytes
    if header_bytes > FRAME_HEADER_BYTES_MAX or end > len(frame):
        raise _malformed(
            f"its header of {header_bytes} bytes is cut off or over {FRAME_HEADER_BYTES_MAX}"
        )
    try:
        return _Header.model_validate_json(bytes(frame[_PREFIX.size : end])), end
    except ValidationError as error:
        raise _malformed(f"in its header, {explain(error)}") from None


def _malformed(cause: str) -> InvalidInputError:
    return InvalidInputError(f"the frame is malformed: {cause}", "malformed_body")
