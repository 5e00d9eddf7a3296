"""PyTorch state dictionaries as finite floats that a dense table can hold. Nothing is pickled.

Each float is three bytes of a stream: its length in 8 bytes, then a safetensors file. The tensor
`tree` there is JSON, with the format's version and the dictionaries, which name the other tensors.
"""

import json
from collections import Counter
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from shardwell.protocol.errors import CheckpointError, InvalidInputError

_VERSION = 1
_CONTAINERS: dict[str, Any] = {"counter": Counter, "dict": dict, "tuple": tuple, "list": list}


def encode(state: dict[str, Any]) -> NDArray[np.float32]:
    tensors: dict[str, torch.Tensor] = {}

    def tree(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors[name := str(len(tensors))] = (
                value.detach().to_dense().cpu().contiguous().clone()
            )
            return ["tensor", name]
        for tag, kind in _CONTAINERS.items():
            if isinstance(value, kind):
                return [tag, *map(tree, value.items() if isinstance(value, dict) else value)]
        if value is None or isinstance(value, str | int | float | np.number | np.bool_):
            return value.item() if isinstance(value, np.generic) else value
        raise InvalidInputError(
            f"a state dictionary holds a {type(value).__name__}, which cannot be saved"
        )

    text = json.dumps({"version": _VERSION, "state": tree(state)})
    content = safetensors.torch.save(
        tensors | {"tree": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}
    )
    stream = len(content).to_bytes(8, "little") + content + bytes(-(8 + len(content)) % 3)
    words = np.pad(np.frombuffer(stream, np.uint8).reshape(-1, 3), ((0, 0), (0, 1)))
    return words.view("<u4").reshape(-1).astype(np.float32)


def decode(floats: NDArray[np.float32]) -> dict[str, Any]:
    stream = floats.astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3].tobytes()
    tensors = safetensors.torch.load(stream[8 : 8 + int.from_bytes(stream[:8], "little")])
    saved = json.loads(tensors["tree"].numpy().tobytes())
    if saved["version"] > _VERSION:
        raise CheckpointError("its PyTorch state is from a newer Shardwell", "checkpoint_too_new")

    def value(tree: Any) -> Any:
        if not isinstance(tree, list):
            return tree
        if tree[0] == "tensor":
            return tensors[tree[1]].clone()
        items = map(value, tree[1:])
        return _CONTAINERS[tree[0]](dict(items) if tree[0] in ("counter", "dict") else items)

    return value(saved["state"])  # type: ignore[no-any-return]
