"""PyTorch state dictionaries as a safetensors file. Nothing is pickled.

Its tensor `tree` is JSON, with the format's version and the dictionaries, which name the others.
"""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from shardwell.cluster import attachments
from shardwell.protocol.errors import CheckpointError, InvalidInputError
from shardwell.protocol.model import TORCH_ATTACHMENT
from shardwell.sync import SyncClient

_VERSION = 1
_CONTAINERS: dict[str, Any] = {"counter": Counter, "dict": dict, "tuple": tuple, "list": list}


class SavedNames(NamedTuple):
    """What `matching` needs to load a checkpoint into a model that has changed."""

    tables: dict[str, str]  # by the path of the module or dense parameter
    optimizer_kinds: dict[str, str]  # by table
    parameters: dict[str, list[list[str | None]]]  # by optimizer, the paths in each of its groups


class SavedState(NamedTuple):
    """Each object's state dictionary. Releases before 0.3 stored no lineage ids and no names."""

    states: dict[str, Any]
    lineages: dict[str, list[str]] | None
    names: SavedNames | None


def encode(saved: SavedState, objects: Mapping[str, Any]) -> bytes:
    """Serialize the objects' state, and mark their buffers, in which `publish` allows infinity."""
    tensors: dict[str, torch.Tensor] = {}
    buffer_names: list[str] = []
    buffer_ids = {
        id(saved.states[key][name])
        for key, model in objects.items()
        if isinstance(model, torch.nn.Module)
        for name, _ in model.named_buffers(remove_duplicate=False)
        if name in saved.states[key]
    }

    def tree(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors[name := str(len(tensors))] = (
                value.detach().to_dense().cpu().contiguous().clone()
            )
            if id(value) in buffer_ids:
                buffer_names.append(name)
            return ["tensor", name]
        for tag, kind in _CONTAINERS.items():
            if isinstance(value, kind):
                return [tag, *map(tree, value.items() if isinstance(value, dict) else value)]
        if value is None or isinstance(value, str | int | float | np.number | np.bool_):
            return value.item() if isinstance(value, np.generic) else value
        raise InvalidInputError(
            f"a state dictionary holds a {type(value).__name__}, which cannot be saved"
        )

    fields = {"version": _VERSION, "state": tree(saved.states), "buffers": buffer_names}
    names = saved.names and saved.names._asdict()
    text = json.dumps(fields | {"lineages": saved.lineages, "names": names})
    return safetensors.torch.save(
        tensors | {"tree": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}
    )


def from_floats(floats: NDArray[np.float32]) -> bytes:
    """Unpack the first release's form: the file's length and the file, three bytes to a float."""
    stream = floats.astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3].tobytes()
    return stream[8 : 8 + int.from_bytes(stream[:8], "little")]


def decode(content: bytes) -> SavedState:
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

    names = SavedNames(**saved["names"]) if "names" in saved else None
    return SavedState(value(saved["state"]), saved.get("lineages"), names)


def download(ps: SyncClient, checkpoint: str, save_id: str | None = None) -> SavedState:
    cluster = ps.wrapped.planner.connection.cluster
    return decode(
        ps.thread.run(attachments.download(cluster, checkpoint, TORCH_ATTACHMENT, save_id))
    )
