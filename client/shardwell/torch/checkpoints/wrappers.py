"""Fits a saved state to a model, whichever of the two was wrapped in DDP or by `torch.compile`.

Those wrappers hold the model as a child, and so put a prefix before every name.
"""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from shardwell.torch.distributed.data_parallel import DataParallel

_COMPILED_CHILD = "_orig_mod"
_WRAPPER_CHILDREN = ("module", _COMPILED_CHILD)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Return the model inside any wrappers."""
    for name, child in model.named_children():
        if name == _COMPILED_CHILD or isinstance(model, DistributedDataParallel | DataParallel):
            return unwrapped(child)
    return model


def renamed_for(model: object, state: Any) -> Any:
    """Return a saved state with the prefix that this model's names have in place of its own."""
    if not (isinstance(model, torch.nn.Module) and state):
        return state
    old_prefix, new_prefix = _prefix_of(state), _prefix_of(model.state_dict())
    return {new_prefix + name.removeprefix(old_prefix): value for name, value in state.items()}


def _prefix_of(state: Mapping[str, Any]) -> str:
    """Return the leading names of wrappers' children that all entries have in common."""
    parts_by_depth = zip(*(name.split(".")[:-1] for name in state), strict=False)
    wrapper_names = takewhile(
        lambda parts: len(set(parts)) == 1 and parts[0] in _WRAPPER_CHILDREN, parts_by_depth
    )
    return "".join(f"{parts[0]}." for parts in wrapper_names)
