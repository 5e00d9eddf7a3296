"""`materialize`: a model as ordinary PyTorch again. Its operations all export to ONNX."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.checkpoints.wrappers import unwrapped
from shardwell.torch.lookups.joint import JointLookups
from shardwell.torch.modules.base import TableModule
from shardwell.torch.modules.collection import EmbeddingCollection
from shardwell.torch.modules.embedding import Embedding, EmbeddingBag
from shardwell.torch.modules.offloaded import Offloaded

_HOOKS = "ward_hooks", "ward_pre_hooks"


def materialize(model: nn.Module, *, rows_as_inputs: bool = False) -> nn.Module:
    """Return a copy that holds every row and needs no cluster. An id with no row gives zeros.

    A module with hooks, `max_norm`, a computed weight or its own `forward` is deep-copied.
    With `rows_as_inputs` it holds no row, and takes them before the model's own arguments: as a
    mapping from each module's name to a row for each of its ids, or a list if it is called again.
    """
    model = unwrapped(model)
    custom_modules = _modules_to_copy(model, rows_as_inputs)
    call_rows, tables, replacements = Given(), dict[object, nn.Module](), dict[int, Any]()
    for name, module in model.named_modules():
        if isinstance(module, Embedding | EmbeddingBag) and module not in custom_modules:
            if rows_as_inputs:
                rows: nn.Module = GivenRows(name, call_rows)
            elif (key := (module.table_weight.queue, module.table.name)) in tables:
                rows = tables[key]
            else:
                rows = tables[key] = StoredRows(module)
            if not rows_as_inputs:
                module.table_weight.run_checks()
            replacements[id(module)] = (Bag if isinstance(module, EmbeddingBag) else Single)(
                module, rows
            )
    for module in model.modules():
        if isinstance(module, EmbeddingCollection):
            replacements[id(module)] = Collection(
                {name: copy.deepcopy(member, replacements) for name, member in module.items()}
            )
            replacements[id(module)].training = module.training
    plain = copy.deepcopy(model, replacements)
    for module in plain.modules():
        JointLookups.remove(module)
    return TakingRows(plain, call_rows) if rows_as_inputs else plain


def _modules_to_copy(model: nn.Module, rows_as_inputs: bool) -> list[nn.Module]:
    """Return the modules that do more than a lookup, which only their deep copies would keep."""
    modules = []
    for name, module in model.named_modules():
        for kind in (Embedding, EmbeddingBag, EmbeddingCollection):
            if not isinstance(module, kind):
                continue
            part = _custom_part_of(module, kind)
            if isinstance(module, TableModule) and module.settings.max_norm is not None:
                part = "max_norm"
            has_matrix = isinstance(module, TableModule) and module.table_weight.has_matrix_room
            if part and (rows_as_inputs or not has_matrix):
                raise InvalidInputError(
                    f"module {name!r} has {part}, which its materialized form would lack. "
                    "Move that to a module around it"
                )
            modules += [module] if part else []
    return modules


def _custom_part_of(module: nn.Module, kind: type[nn.Module]) -> str | None:
    """Name what a user has added to a module of this kind, if anything."""
    if type(module).forward is not kind.forward or "forward" in vars(module):
        return "a forward of its own"
    is_offloaded = isinstance(module, Offloaded)
    if is_offloaded and dict(module.named_parameters()).get("weight") is not module.anchor:
        return "a weight that is computed"
    hooks = (registry for name, registry in vars(module).items() if name.endswith(_HOOKS))
    is_custom = any(
        not JointLookups.owns(hook) for hook_registry in hooks for hook in hook_registry.values()
    )
    return "a hook" if is_custom else None


class StoredRows(nn.Module):
    """A table's rows in the order of their keys, and then one of zeros."""

    keys: torch.Tensor

    def __init__(self, module: TableModule) -> None:
        super().__init__()
        module.table_weight.write_back_if_allowed()
        keys, rows = module.table_weight.queue.scan(module.plain_table)
        parameter = module.anchor
        weight = torch.from_numpy(np.pad(rows, ((0, 1), (0, 0)))).to(
            parameter.device, parameter.dtype
        )
        self.weight = nn.Parameter(weight, parameter.requires_grad)
        ids = torch.from_numpy(np.append(keys.view(np.int64), 0))
        self.register_buffer("keys", ids.to(parameter.device))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Find the ids' rows by a binary search, since ONNX has no `searchsorted`."""
        ids, count = ids.long(), len(self.keys) - 1
        place, span = torch.zeros_like(ids), count
        while span > 1:
            middle = place + span // 2
            place, span = torch.where(self.keys[middle] <= ids, middle, place), span - span // 2
        return nn.functional.embedding(
            torch.where(self.keys[place] == ids, place, count), self.weight, count
        )


class Given:
    """The rows of the call that is under way, by module."""

    def __init__(self) -> None:
        self.rows: dict[str, list[torch.Tensor]] = {}


class GivenRows(nn.Module):
    """A module that returns the rows which the caller of `TakingRows` has passed in."""

    def __init__(self, name: str, given: Given) -> None:
        super().__init__()
        self.name = name
        self.given = given

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if not (pending_rows := self.given.rows.get(self.name)):
            raise InvalidInputError(f"the rows lack those for a call of module {self.name!r}")
        if (rows := pending_rows.pop(0)).shape[:-1] != ids.shape:
            raise InvalidInputError(f"module {self.name!r} needs a row for each of its ids")
        return rows


class TakingRows(nn.Module):
    """A model that takes its modules' rows as its first argument."""

    def __init__(self, model: nn.Module, given: Given) -> None:
        super().__init__()
        self.model = model
        self.given = given
        self.training = model.training

    def forward(self, rows: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        row_lists = {n: list(r) if isinstance(r, list | tuple) else [r] for n, r in rows.items()}
        self.given.rows = row_lists
        try:
            return self.model(*args, **kwargs)
        finally:
            self.given.rows = {}


class Single(nn.Module):
    """The materialized form of an `Embedding`."""

    padding_row: torch.Tensor

    def __init__(self, module: TableModule, rows: nn.Module) -> None:
        super().__init__()
        self.rows = rows
        self.embedding_dim = module.embedding_dim
        self.padding_idx, self.padding = module.padding_idx, module.settings.padding_id
        if "num_embeddings" in vars(module):  # of the module that it was offloaded from
            self.num_embeddings = module.num_embeddings
        row = torch.zeros(1)
        if self.padding is not None and module.settings.keeps_padding_row:
            stored = module.table_weight.padding_row(self.padding)
            row = row if stored is None else torch.tensor(stored)
        self.register_buffer("padding_row", row.to(module.anchor.device, module.anchor.dtype))
        self.train(module.training)

    @property
    def weight(self) -> torch.Tensor:
        """The rows of ids 0 to `num_embeddings` - 1, for a model that scores against them all."""
        rows: torch.Tensor = self.rows(
            torch.arange(self.num_embeddings, device=self.padding_row.device)
        )
        return rows

    def forward(
        self, input: torch.Tensor, *, shows: Any = None, clicks: Any = None
    ) -> torch.Tensor:
        if input.is_nested:
            offsets = input.offsets()  # type: ignore[attr-defined]
            return torch.nested.nested_tensor_from_jagged(self(input.values()), offsets)
        rows: torch.Tensor = self.rows(input)
        if self.padding is None:
            return rows
        return torch.where((input.long() == self.padding)[..., None], self.padding_row, rows)


class Bag(Single):
    """The materialized form of an `EmbeddingBag`."""

    def __init__(self, module: Any, rows: nn.Module) -> None:
        super().__init__(module, rows)
        self.mode, self.include_last_offset = module.mode, module.include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        *,
        shows: Any = None,
        clicks: Any = None,
    ) -> torch.Tensor:
        weights, has_end = per_sample_weights, self.include_last_offset
        if input.is_nested:
            input, offsets, has_end = input.values(), input.offsets(), True  # type: ignore[attr-defined]
            weights = None if weights is None else weights.values()
        rows, ids = self.rows(input), input.long()
        is_kept = (ids == ids if self.padding is None else ids != self.padding)[..., None]
        rows = rows if weights is None else rows * weights[..., None]
        identity = -torch.inf if self.mode == "max" else 0.0
        rows, ones = torch.where(is_kept, rows, identity), is_kept.to(rows.dtype)
        if offsets is None:
            output, counts = rows.amax(1) if self.mode == "max" else rows.sum(1), ones.sum(1)
        else:
            starts = ids.new_zeros(ids.shape[0] + 1).scatter_add(
                0, offsets.long(), torch.ones_like(offsets).long()
            )
            bags, count = (starts.cumsum(0) - 1)[:-1, None], offsets.shape[0]
            output = rows.new_full((count, self.embedding_dim), identity)
            output = output.scatter_reduce(
                0, bags.expand_as(rows), rows, "amax" if identity else "sum"
            )
            counts = ones.new_zeros(count, 1).scatter_add(0, bags, ones)
            output, counts = (output[:-1], counts[:-1]) if has_end else (output, counts)
        if self.mode == "mean":
            output = output / counts.clamp(min=1)
        return torch.where(counts > 0, output, 0.0)


class Collection(nn.ModuleDict):
    """The materialized form of an `EmbeddingCollection`."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._modules.update(modules)

    def forward(
        self, ids: Mapping[str, Any], *, joined: bool = False, shows: Any = None, clicks: Any = None
    ) -> Any:
        outputs = {
            name: module(*arguments)
            if isinstance(arguments := ids[name], tuple | list)
            else module(arguments)
            for name, module in self._modules.items()
            if module is not None and (joined or name in ids)
        }
        return torch.cat(list(outputs.values()), 1) if joined else outputs
