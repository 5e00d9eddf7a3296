"""FSDP2's sharded tensors. A checkpoint holds them whole, so it loads into any number of ranks."""

from collections.abc import Mapping
from typing import Any

import torch


def is_sharded(objects: Mapping[str, Any]) -> bool:
    models = (value for value in objects.values() if isinstance(value, torch.nn.Module))
    return any(_is_dtensor(parameter) for model in models for parameter in model.parameters())


def gather(state: Any) -> Any:
    """Return `state` with each sharded tensor whole and on the host. Every rank calls this."""
    if type(state) is dict or hasattr(state, "_metadata"):  # the second is a module's
        return {key: gather(value) for key, value in state.items()}
    return state.full_tensor().cpu() if _is_dtensor(state) else state


def shard_for(target: Any, state: Any) -> Any:
    """Return a saved state with this rank's shard of whatever `target` holds sharded."""
    if isinstance(target, torch.nn.Module):
        live_state = target.state_dict()
        return {key: _shard_like(live_state.get(key), value) for key, value in state.items()}
    if isinstance(target, torch.optim.Optimizer) and "param_groups" in state:
        parameters: dict[int, torch.Tensor] = {}
        for saved_group, group in zip(state["param_groups"], target.param_groups, strict=False):
            parameters.update(zip(saved_group["params"], group["params"], strict=False))
        sharded_state = {
            number: {
                key: _shard_like(parameters.get(number), value)
                for key, value in parameter_state.items()
            }
            for number, parameter_state in state["state"].items()
        }
        return {**state, "state": sharded_state}
    return state


def _shard_like(live_tensor: Any, saved_value: Any) -> Any:
    if not _is_dtensor(live_tensor) or getattr(saved_value, "shape", None) != live_tensor.shape:
        return saved_value
    from torch.distributed.tensor import distribute_tensor

    # Every rank has the whole tensor, so nothing is sent.
    return distribute_tensor(
        saved_value, live_tensor.device_mesh, live_tensor.placements, src_data_rank=None
    )


def _is_dtensor(value: object) -> bool:
    """Test for a `DTensor` without importing its class, which would slow every program's start."""
    return isinstance(value, torch.Tensor) and hasattr(type(value), "full_tensor")
