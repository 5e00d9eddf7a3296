"""Lineage ids, which tell dense weights that continue a checkpoint from unrelated ones.

A layer gets a random id when it is first saved, and takes the saved id when it is loaded. A save
that lacks an id of the checkpoint which it replaces keeps that checkpoint under another name.

The id is a plain attribute of the layer. It is therefore not in `state_dict()`, it follows a deep
copy, and it does not depend on wrappers such as `DistributedDataParallel`.
"""

import secrets
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch

from shardwell.torch.modules.base import TableModule

_ATTRIBUTE = "_shardwell_lineage"


def ids_of(objects: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the ids of each object's layers, giving a new one to any layer that has none."""
    return {
        # `secrets` leaves the seeded generators alone, and differs between runs with one seed.
        key: [vars(layer).setdefault(_ATTRIBUTE, secrets.token_hex(8)) for layer in _layers(model)]
        for key, model in objects.items()
    }


def restore(model: object, ids: Iterable[str]) -> None:
    """Give the layers of `model` the ids that were saved with the weights which it has loaded."""
    for layer, lineage_id in zip(_layers(model), ids, strict=False):
        vars(layer)[_ATTRIBUTE] = lineage_id


def _layers(model: object) -> list[torch.nn.Module]:
    """Return the submodules that hold tensors themselves. A table has an origin instead."""
    if not isinstance(model, torch.nn.Module):
        return []
    return [
        module
        for module in model.modules()
        if not isinstance(module, TableModule)
        and list(chain(module.parameters(recurse=False), module.buffers(recurse=False)))
    ]
