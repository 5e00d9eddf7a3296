"""Inspects the attachment that `swt.save` writes, without PyTorch; see docs/formats.md.

The attachment can be larger than a shard's free memory, so it is read one piece at a time.
"""

import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from shardwell.protocol.model import TORCH_ATTACHMENT
from shardwell_server.checkpoints.reader import CheckpointReader

_JSON_BYTES_MAX = 100 << 20  # the limit that safetensors puts on a header


class _FloatFormat(NamedTuple):
    """Without the sign bit, a value is infinite at `infinity` and NaN above it."""

    size_bytes: int
    infinity: int


_FLOAT_FORMATS = {
    "F64": _FloatFormat(8, 0x7FF0_0000_0000_0000),
    "F32": _FloatFormat(4, 0x7F80_0000),
    "C64": _FloatFormat(4, 0x7F80_0000),
    "F16": _FloatFormat(2, 0x7C00),
    "BF16": _FloatFormat(2, 0x7F80),
    "F8_E5M2": _FloatFormat(1, 0x7C),
    "F8_E4M3": _FloatFormat(1, 0x7F),  # it has no infinity, and this is its NaN
}


class _Weight(NamedTuple):
    """A floating-point tensor outside any optimizer's state, and its byte range in the file."""

    start: int
    stop: int
    owner: str
    name: str
    format: _FloatFormat
    is_buffer: bool


class TorchState:
    """The PyTorch state of a checkpoint. The constructor and the methods block.

    `objects` are the names that `swt.save` was given. There are none if the attachment is absent
    or has another format, since a caller of `ps.save` may store any bytes under that name.
    `lineages` has the lineage ids of each object's layers, or is None if none were stored.
    """

    def __init__(self, reader: CheckpointReader) -> None:
        self._reader = reader
        self._pieces = reader.manifest.attachments.get(TORCH_ATTACHMENT, [])
        self._cached = -1, memoryview(b"")  # the number and content of the last piece read
        try:
            self.objects, self._weights, self.lineages = self._parse()
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            self.objects, self._weights, self.lineages = set[str](), list[_Weight](), None

    @property
    def models(self) -> set[str]:
        """The objects that have dense weights, unlike an optimizer or a scheduler."""
        return {weight.owner for weight in self._weights}

    def weight_names(self, owners: Collection[str]) -> set[str]:
        """Return the dotted names of the dense weights of these objects."""
        return {
            f"{weight.owner}.{weight.name}" for weight in self._weights if weight.owner in owners
        }

    def non_finite_weights(self) -> list[str]:
        """Return the names of the parameters with NaN or infinity, and of the buffers with NaN.

        A healthy buffer can be infinite, as an attention mask is.
        """
        return [
            f"{weight.owner}.{weight.name}"
            for weight in sorted(self._weights)
            if self._is_non_finite(weight)
        ]

    def _is_non_finite(self, weight: _Weight) -> bool:
        size_bytes, infinity = weight.format
        unsigned, leftover = (1 << (8 * size_bytes - 1)) - 1, b""
        for part in self._read(weight.start, weight.stop):
            data = leftover + part  # a value may straddle two pieces
            bits = np.frombuffer(data, f"<u{size_bytes}", len(data) // size_bytes)
            leftover = data[bits.nbytes :]
            largest = int((bits & unsigned).max(initial=0))
            if largest > infinity or (largest == infinity and not weight.is_buffer):
                return True
        return False

    def _parse(self) -> tuple[set[str], list[_Weight], dict[str, set[str]] | None]:
        data_start = 8 + int.from_bytes(b"".join(self._read(0, 8)), "little")
        header = self._json(8, data_start)

        def byte_range(tensor: str) -> tuple[int, int]:
            start, stop = header[tensor]["data_offsets"]
            return data_start + int(start), data_start + int(stop)

        tree = self._json(*byte_range("tree"))
        states, buffers = dict(_children(tree["state"])), set(tree.get("buffers", ()))
        weights = [
            _Weight(*byte_range(tensor), owner, name, float_format, tensor in buffers)
            for owner, state in states.items()
            for name, tensor in _tensors(state, "")
            if (float_format := _FLOAT_FORMATS.get(header[tensor]["dtype"]))
        ]
        if "lineages" not in tree:
            return set(states), weights, None
        return set(states), weights, {owner: set(ids) for owner, ids in tree["lineages"].items()}

    def _json(self, start: int, stop: int) -> Any:
        if stop - start > _JSON_BYTES_MAX:
            raise ValueError("too long for a header")
        return json.loads(b"".join(self._read(start, stop)))  # orjson rejects Infinity

    def _read(self, start: int, stop: int) -> Iterator[memoryview]:
        offset = 0
        for number, piece in enumerate(self._pieces):
            if start < offset + piece.bytes and offset < stop:
                if self._cached[0] != number:
                    self._cached = number, self._reader.read(self._reader.folder, piece)
                yield self._cached[1][max(0, start - offset) : stop - offset]
            offset += piece.bytes


def _children(node: list[Any]) -> list[tuple[str, Any]]:
    """Return a container's items by key or position. A dictionary holds `["tuple", key, value]`."""
    if node[0] in ("dict", "counter"):
        return [(str(key), value) for _, key, value in node[1:]]
    return [(str(position), value) for position, value in enumerate(node[1:])]


def _tensors(node: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yield each tensor's dotted path and its name in the file, skipping optimizers."""
    if not isinstance(node, list):
        return
    if node[0] == "tensor":
        yield path, node[1]
    elif "param_groups" not in (children := dict(_children(node))):
        for key, child in children.items():
            yield from _tensors(child, f"{path}.{key}" if path else key)
