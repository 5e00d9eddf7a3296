"""A frame writer and reader made from docs/wire.md alone, as another language's client would be."""

import json
import struct

import numpy as np

FRAME = {"content-type": "application/vnd.shardwell.frame"}


def frame(fields=None, version=1, **arrays):
    described = [{"name": n, "dtype": a.dtype.name, "shape": a.shape} for n, a in arrays.items()]
    header = json.dumps({"fields": fields or {}, "arrays": described}).encode()
    body = b"SHWL" + struct.pack("<II", version, len(header)) + header
    for array in arrays.values():
        body += bytes(-len(body) % 64) + array.tobytes()
    return body


def unframe(body):
    magic, version, length = struct.unpack_from("<4sII", body)
    assert (magic, version) == (b"SHWL", 1)
    offset, arrays = 12 + length, {}
    for entry in json.loads(body[12:offset])["arrays"]:
        offset += -offset % 64
        array = np.frombuffer(body, entry["dtype"], int(np.prod(entry["shape"])), offset)
        arrays[entry["name"]] = array.reshape(entry["shape"])
        offset += array.nbytes
    return arrays
