"""`materialize`: a model as ordinary PyTorch again. Its operations all export to ONNX."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.specs import PaddleSpec, Zeros
from shardwell.torch.collection import EmbeddingCollection
from shardwell.torch.courier import Courier
from shardwell.torch.customs import custom_part_of
from shardwell.torch.modules import Embedding, EmbeddingBag
from shardwell.torch.reducer import DataParallel
from shardwell.torch.table_module import TableModule


def materialize(model: nn.Module, *, rows_as_inputs: bool = False) -> nn.Module:
    """A copy with no cluster behind it. It holds every row, and an id that has none gives zeros.

    With `rows_as_inputs` it holds no row, and takes them before the model's own arguments: as a
    mapping from each module's name to a row for each of its ids, or a list if it is called again.
    """
    model = _unwrapped(model)
    _require_known(model)
    given, tables, made = Given(), dict[tuple[Courier, str], nn.Module](), dict[int, Any]()
    for name, module in model.named_modules():
        if isinstance(module, Embedding | EmbeddingBag):
            if rows_as_inputs:
                rows: nn.Module = GivenRows(name, given)
            elif (key := (module.slot.courier, module.slot.name)) in tables:
                rows = tables[key]
            else:
                rows = tables[key] = StoredRows(module)
            if not rows_as_inputs:
                module.slot.warn_if_stale_copy()
                _warn_if_missing_differs(module)
            made[id(module)] = (Bag if isinstance(module, EmbeddingBag) else Single)(module, rows)
    for module in model.modules():
        if isinstance(module, EmbeddingCollection):
            made[id(module)] = Collection({name: made[id(each)] for name, each in module.items()})
            made[id(module)].training = module.training
    plain = copy.deepcopy(model, made)
    return TakingRows(plain, given) if rows_as_inputs else plain


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of DDP and `torch.compile`."""
    if isinstance(model, nn.parallel.DistributedDataParallel | DataParallel):
        return _unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _require_known(model: nn.Module) -> None:
    for name, module in model.named_modules():
        for kind in (Embedding, EmbeddingBag, EmbeddingCollection):
            if isinstance(module, kind) and (part := custom_part_of(module, kind)):
                raise InvalidInputError(
                    f"module {name!r} has {part}, which its materialized form would lack. "
                    "Move that to a module around it"
                )


class StoredRows(nn.Module):
    """A table's rows in the order of their keys, and then one of zeros."""

    keys: torch.Tensor

    def __init__(self, module: TableModule) -> None:
        super().__init__()
        pages, width = list(module.plain_table.scan()), module.embedding_dim
        keys = np.concatenate(
            [np.empty(0, np.int64), *(page.keys.view(np.int64) for page in pages)]
        )
        order = np.argsort(keys)
        rows = np.concatenate([*(page.rows for page in pages), np.zeros((1, width), np.float32)])
        weight = torch.from_numpy(rows[np.append(order, keys.size)]).to(module.anchor)
        self.weight = nn.Parameter(weight, module.anchor.requires_grad)
        self.register_buffer("keys", torch.from_numpy(np.append(keys[order], 0)).to(weight.device))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """A binary search, since ONNX has no `searchsorted`."""
        ids, count = ids.long(), len(self.keys) - 1
        place, left = torch.zeros_like(ids), count
        while left > 1:
            middle = place + left // 2
            place, left = torch.where(self.keys[middle] <= ids, middle, place), left - left // 2
        return nn.functional.embedding(
            torch.where(self.keys[place] == ids, place, count), self.weight, count
        )


class Given:
    """The rows of the call that is under way, by module."""

    def __init__(self) -> None:
        self.rows: dict[str, list[torch.Tensor]] = {}


class GivenRows(nn.Module):
    def __init__(self, name: str, given: Given) -> None:
        super().__init__()
        self.name = name
        self.given = given

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if not (waiting := self.given.rows.get(self.name)):
            raise InvalidInputError(f"the rows lack those for a call of module {self.name!r}")
        if (rows := waiting.pop(0)).shape[:-1] != ids.shape:
            raise InvalidInputError(f"module {self.name!r} needs a row for each of its ids")
        return rows


class TakingRows(nn.Module):
    def __init__(self, model: nn.Module, given: Given) -> None:
        super().__init__()
        self.model = model
        self.given = given
        self.training = model.training

    def forward(self, rows: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        listed = {n: list(r) if isinstance(r, list | tuple) else [r] for n, r in rows.items()}
        self.given.rows = listed
        try:
            return self.model(*args, **kwargs)
        finally:
            self.given.rows = {}


class Single(nn.Module):
    padding_row: torch.Tensor

    def __init__(self, module: TableModule, rows: nn.Module) -> None:
        super().__init__()
        self.rows = rows
        self.embedding_dim = module.embedding_dim
        self.padding_idx, self.padding = module.padding_idx, module.padding_id
        if "num_embeddings" in vars(module):  # of the module that it was offloaded from
            self.num_embeddings = module.num_embeddings
        row = getattr(module, "padding_row", None)
        self.register_buffer(
            "padding_row", module.anchor.detach().new_zeros(1) if row is None else row.clone()
        )
        self.train(module.training)

    def forward(self, input: torch.Tensor, *, clicks: Any = None) -> torch.Tensor:
        if input.is_nested:
            offsets = input.offsets()  # type: ignore[attr-defined]
            return torch.nested.nested_tensor_from_jagged(self(input.values()), offsets)
        rows: torch.Tensor = self.rows(input)
        if self.padding is None:
            return rows
        return torch.where((input.long() == self.padding)[..., None], self.padding_row, rows)


class Bag(Single):
    def __init__(self, module: Any, rows: nn.Module) -> None:
        super().__init__(module, rows)
        self.mode, self.include_last_offset = module.mode, module.include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        *,
        clicks: Any = None,
    ) -> torch.Tensor:
        weights, has_end = per_sample_weights, self.include_last_offset
        if input.is_nested:
            input, offsets, has_end = input.values(), input.offsets(), True  # type: ignore[attr-defined]
            weights = None if weights is None else weights.values()
        rows, ids = self.rows(input), input.long()
        is_kept = (ids == ids if self.padding is None else ids != self.padding)[..., None]
        rows = rows if weights is None else rows * weights[..., None]
        least = -torch.inf if self.mode == "max" else 0.0
        rows, ones = torch.where(is_kept, rows, least), is_kept.to(rows.dtype)
        if offsets is None:
            pooled, counts = rows.amax(1) if self.mode == "max" else rows.sum(1), ones.sum(1)
        else:
            starts = ids.new_zeros(ids.shape[0] + 1).scatter_add(
                0, offsets.long(), torch.ones_like(offsets).long()
            )
            bags, count = (starts.cumsum(0) - 1)[:-1, None], offsets.shape[0]
            pooled = rows.new_full((count, self.embedding_dim), least)
            pooled = pooled.scatter_reduce(
                0, bags.expand_as(rows), rows, "amax" if least else "sum"
            )
            counts = ones.new_zeros(count, 1).scatter_add(0, bags, ones)
            pooled, counts = (pooled[:-1], counts[:-1]) if has_end else (pooled, counts)
        if self.mode == "mean":
            pooled = pooled / counts.clamp(min=1)
        return torch.where(counts > 0, pooled, 0.0)


class Collection(nn.ModuleDict):
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._modules.update(modules)

    def forward(self, ids: Mapping[str, Any], *, joined: bool = False, clicks: Any = None) -> Any:
        found = {
            name: module(*given) if isinstance(given := ids[name], tuple | list) else module(given)
            for name, module in self._modules.items()
            if module is not None and (joined or name in ids)
        }
        return torch.cat(list(found.values()), 1) if joined else found


def _warn_if_missing_differs(module: TableModule) -> None:
    spec = module.table.spec
    gives_zeros = (
        isinstance(spec.initializer, Zeros) or isinstance(spec, PaddleSpec) or spec.admission
    )
    if module.missing != "zeros" and not gives_zeros:
        warnings.warn(
            f"an id with no row in table {spec.name!r} gives zeros in the materialized model, but "
            "its first value in the live one. Set the module's missing='zeros' to make them alike",
            stacklevel=3,
        )
