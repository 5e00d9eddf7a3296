"""PyTorch's modules after `offload`, which changes their classes and keeps everything else."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.specs import Normal
from shardwell.torch.modules import state_dicts
from shardwell.torch.modules.base import TableModule
from shardwell.torch.modules.copies import class_with, new_copy
from shardwell.torch.modules.embedding import Embedding, EmbeddingBag
from shardwell.torch.weights.parameter import TableParameter, guard
from shardwell.torch.weights.weight import TableWeight

_OWN_ATTRIBUTES = "table_weight", "settings", "missing", "keeps_padding_row", "class_before"


class Offloaded(TableModule):
    """The base of an offloaded module, whose `weight` can become the full matrix."""

    parameter_name = "weight"
    class_before: Any

    @property
    def stock_class(self) -> Any:
        return nn.EmbeddingBag if isinstance(self, nn.EmbeddingBag) else nn.Embedding

    def look_up(self, arguments: tuple[Any, ...], shows: Any, clicks: Any) -> torch.Tensor:
        is_replaced = self._parameters.get("weight") is not self.table_weight.parameter
        if is_replaced and not getattr(self, "_is_replica", False):
            # Pruning, a parametrization or `functional_call` computes the weight.
            return self.stock_class.forward(self, *arguments)  # type: ignore[no-any-return]
        return super().look_up(arguments, shows, clicks)

    def reset_parameters(self) -> None:
        if self.table_weight.has_matrix_room:
            self.stock_class.reset_parameters(self)
            return
        super().reset_parameters()
        if self.table.spec.initializer != Normal(std=1):
            raise InvalidInputError(
                f"reset_parameters cannot reach table {self.table.name!r}, which is over offload's "
                "matrix_bytes_max. For PyTorch's distribution, give initializer=Normal(std=1)"
            )

    def extra_repr(self) -> str:
        return f"{self.stock_class.extra_repr(self)}, table={self.table.name!r}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight" or not isinstance(value, nn.Parameter) or value is self.anchor:
            super().__setattr__(name, value)
            return
        weight = self.table_weight
        if isinstance(value, TableParameter):
            self.bind(value.table_weight)
        elif type(value) is not nn.Parameter or value.shape != weight.parameter.shape:
            raise InvalidInputError(
                f"table {weight.name!r} takes only a plain weight of the same shape. Change it "
                "before offload. Under FSDP, list the module's parameters in ignored_params"
            )
        elif len(weight.registries) > 1:
            raise InvalidInputError(
                f"other modules share table {weight.name!r}, and a new weight would replace their "
                "rows too. Untie them before offload, or write to the weight in place"
            )
        else:
            weight.replace_parameter(value)
            guard(weight)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Describe an ordinary PyTorch module with all the rows, for a copy or a pickle."""
        if not self._fits_in_memory():
            raise InvalidInputError(
                f"table {self.table.name!r} is over offload's matrix_bytes_max, so its module "
                "cannot be pickled. Use shardwell.torch.save"
            )
        if protocol is not None and parametrize.is_parametrized(self):
            raise InvalidInputError("PyTorch pickles no parametrized module: save its state_dict")
        parameter, (keys, values) = self.anchor, state_dicts.other_rows(self.table_weight)
        state = {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}
        state["_parameters"] = {n: p for n, p in self._parameters.items() if n != "other_rows"}
        if keys.size:
            rows = torch.from_numpy(values).to(parameter.device, parameter.dtype)
            state["_parameters"]["other_values"] = nn.Parameter(rows, parameter.requires_grad)
            ids = torch.from_numpy(keys.view(np.int64)).to(rows.device)
            state |= {"_buffers": self._buffers | {"other_ids": ids}}
            state |= {"class_before": self.class_before}
        return new_copy, (self.class_before, keys.size > 0), state

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self._fits_in_memory():
            return super().__deepcopy__(memo)
        build, arguments, state = self.__reduce_ex__(None)
        module = memo[id(self)] = build(*arguments)
        vars(module).update(copy.deepcopy(state, memo))
        if parametrize.is_parametrized(self):  # its class has a property for each such tensor
            properties = {name: getattr(type(self), name) for name in module.parametrizations}
            module.__class__ = type(type(self).__name__, (type(module),), properties)
        if "other_values" in state["_parameters"]:  # which tied modules share
            module.other_values = memo.setdefault(id(self.table_weight), module.other_values)
        return module

    def _fits_in_memory(self) -> bool:
        weight = self.table_weight
        if not weight.has_matrix_room:
            return False
        return 4 * weight.dim * self.plain_table.stats().rows <= weight.bytes_max


class OffloadedEmbedding(Offloaded, Embedding, nn.Embedding):  # type: ignore[misc]
    """An `nn.Embedding` after `offload`."""


class OffloadedEmbeddingBag(Offloaded, EmbeddingBag, nn.EmbeddingBag):  # type: ignore[misc]
    """An `nn.EmbeddingBag` after `offload`."""


def offload_module(module: nn.Embedding | nn.EmbeddingBag, weight: TableWeight) -> None:
    """Make the module read the weight's table. A subclass's own methods still come first."""
    base = OffloadedEmbeddingBag if isinstance(module, nn.EmbeddingBag) else OffloadedEmbedding
    old_class: Any = type(module)
    vars(module)["class_before"], module.__class__ = old_class, class_with(old_class, base)
    assert isinstance(module, Offloaded)
    module.bind(weight)
    module.keep_padding_row()


def names_in_use(module: nn.Module) -> list[str]:
    """Return the attributes of a module that `offload` would need for itself."""
    names = *_OWN_ATTRIBUTES, "table", "anchor", "bind", "feature", "look_up"
    return [name for name in names if hasattr(module, name)]
