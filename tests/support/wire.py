"""A frame writer and reader made from docs/wire.md alone, as another language's client would be."""

import json
import struct

import numpy as np

FRAME = {"content-type": "application/vnd.shardwell.frame"}
INTERNAL = {"shardwell-protocol": "3"}  # for the routes that docs/wire.md does not offer
AS_A_SHARD = INTERNAL | {"shardwell-namespace": "*"}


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


def bundle(*tables, rates=None):
    """From a (name, width, keys) for each table, with its rows as a fourth item for a write."""
    plan = json.dumps([[name, None, width] for name, width, *_ in tables]).encode()
    plan += b" " * (-len(plan) % 8)
    keys = np.concatenate([np.array(table[2], "<u8") for table in tables])
    values = b"".join(np.array(table[3], "<f4").tobytes() for table in tables if table[3:])
    flags = (len(tables[0]) > 3) | 4 * (rates is not None)
    body = struct.pack("<IIQQ", len(plan), flags, keys.size, 0) + plan
    body += np.array([len(table[2]) for table in tables], "<i8").tobytes() + keys.tobytes()
    body += np.array(rates or [], "<f8").tobytes() + values
    return body + bytes(-len(body) % 8)


def frame_2(*bundles, client="", number=0, floor=0):
    head = struct.pack("<4sI32sQQQ", b"SHWL", 2, client.encode(), number, floor, 0)
    return head + b"".join(bundles)
