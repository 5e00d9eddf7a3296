"""PyTorch state dictionaries as a safetensors file. Nothing is pickled.

Its tensor `tree` is JSON, with the format's version and the dictionaries, which name the others.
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


def encode(state: dict[str, Any]) -> bytes:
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
    return safetensors.torch.save(
        tensors | {"tree": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}
    )


def from_floats(floats: NDArray[np.float32]) -> bytes:
    """The first release's form: three bytes to a float, of the file's length in 8 and the file."""
    stream = floats.astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3].tobytes()
    return stream[8 : 8 + int.from_bytes(stream[:8], "little")]


def decode(content: bytes) -> dict[str, Any]:
    tensors = safetensors.torch.load(content)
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
