"""Reads Paddle's binary tensors (LoDTensor), and their names from a program file."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_DTYPES = dict(enumerate(("bool", "<i2", "<i4", "<i8", "<f2", "<f4", "<f8")))
_DTYPES |= {20: "uint8", 21: "int8", 22: ml_dtypes.bfloat16.__name__, 23: "<c8", 24: "<c16"}
_DESCRIPTION_BYTES_MAX = 1024
_LOD_LEVELS_MAX = 64
_TENSOR = 7  # VarType.LOD_TENSOR


def read_tensors(content: memoryview) -> Iterator[NDArray[Any]]:
    """Yield views of the consecutive tensors in `content`. Raise ValueError if it is damaged."""
    at = 0

    def take(size: int) -> memoryview:
        nonlocal at
        if size > len(content) - at:
            raise ValueError("it is cut off, or is not a Paddle tensor")
        at += size
        return content[at - size : at]

    while at < len(content):
        version, levels = struct.unpack("<IQ", take(12))
        if version or levels > _LOD_LEVELS_MAX:
            raise ValueError(f"at byte {at - 12} there is no Paddle tensor of version 0")
        for _ in range(levels):
            take(*struct.unpack("<Q", take(8)))
        version, size = struct.unpack("<II", take(8))
        if version or size > _DESCRIPTION_BYTES_MAX:
            raise ValueError(f"at byte {at - 8} there is no Paddle tensor of version 0")
        description = _fields(take(size))
        kinds, shape = description[1], description[2]
        if len(kinds) != 1 or not all(isinstance(number, int) for number in (*kinds, *shape)):
            raise ValueError("a tensor's description is damaged")
        if kinds[0] not in _DTYPES:
            raise ValueError(f"a tensor has the unknown type {kinds[0]}")
        dtype = np.dtype(_DTYPES[kinds[0]])
        yield np.frombuffer(take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def parameter_names(program: memoryview) -> list[str]:
    """List the persistable tensors of a ProgramDesc's first block."""
    try:
        variables = map(_fields, _fields(_fields(program)[1][0])[3])
        return [
            str(variable[1][0], "utf-8")
            for variable in variables
            if any(variable[3]) and _fields(variable[2][0])[1] == [_TENSOR]
        ]
    except (IndexError, TypeError):
        raise ValueError("it is not a Paddle program") from None


def _fields(message: memoryview) -> defaultdict[int, list[Any]]:
    """Decode a protobuf message into lists of integers or bytes, by field number."""
    fields, at = defaultdict[int, list[Any]](list), 0

    def varint() -> int:
        nonlocal at
        value = 0
        for place, byte in enumerate(message[at : at + 10]):
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                at += place + 1
                return value
        raise ValueError("a description is cut off")

    while at < len(message):
        field, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            fields[field].append(varint())
        elif wire_type in (1, 2, 5):
            size = varint() if wire_type == 2 else 8 if wire_type == 1 else 4
            fields[field].append(message[at : at + size])
            at += size
        else:
            raise ValueError("a description is damaged")
    return fields
