"""`offload`: a model's own embeddings become tables."""

import fnmatch
import secrets
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwell.protocol.chunks import CHUNK_BYTES
from shardwell.protocol.errors import ConflictError, InvalidInputError, ShardwellError
from shardwell.protocol.model import IMPORT_PREFIX
from shardwell.protocol.optimizers import AdaGrad, Optimizer
from shardwell.protocol.requests import AdoptIfNew
from shardwell.protocol.spec_changes import without_rates
from shardwell.protocol.specs import Initializer, SparseSpec, Uniform
from shardwell.sync import SyncClient, SyncSparseTable
from shardwell.torch.modules.base import TableModule
from shardwell.torch.modules.collection import join_lookups_in
from shardwell.torch.modules.offloaded import names_in_use, offload_module
from shardwell.torch.naming import seed_for, table_name
from shardwell.torch.training.coordinator import RankCoordinator
from shardwell.torch.weights.parameter import guard, overlaps
from shardwell.torch.weights.weight import MATRIX_BYTES_MAX, TableWeight

M = TypeVar("M", bound=nn.Module)
StockModule = nn.Embedding | nn.EmbeddingBag
_TABLE_FIELDS = SparseSpec.model_fields.keys() - {"kind", "name", "dim"}


def offload(
    model: M,
    ps: SyncClient,
    *,
    optimizer: Optimizer = AdaGrad(),
    initializer: Initializer | None = None,
    prefix: str = "",
    keep: tuple[str, ...] | list[str] = (),
    tables: Mapping[str, Mapping[str, Any]] | None = None,
    resume: bool = False,
    matrix_bytes_max: int = MATRIX_BYTES_MAX,
) -> M:
    """Move the rows of each `nn.Embedding` and `nn.EmbeddingBag` to a table, in place.

    A table is named `prefix` plus its module's name, and starts with the module's weights. Other
    ids start from the `initializer`: by default `Uniform()`, or the range in TorchRec's config.
    `tables` maps patterns of module names to fields of their `SparseSpec`. The modules named in
    `keep` stay. A table that has rows already keeps them, and is trained only with `resume` or
    after a load. Up to `matrix_bytes_max`, a module's `weight` works as the full matrix.
    Every rank calls this, before it wraps the model in DDP. On a read-only cluster, it opens the
    served tables, whatever their optimizer and other settings.
    """
    modules_by_name = dict(model.named_modules(remove_duplicate=False))
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise InvalidInputError("DDP would go on using the old weights: offload first, then wrap")
    if unknown_names := set(keep) - modules_by_name.keys():
        raise InvalidInputError(f"the model has no module {min(unknown_names)!r} to keep")
    kept_prefixes = tuple(f"{name}." for name in keep)
    embeddings = {
        name: module
        for name, module in modules_by_name.items()
        if isinstance(module, StockModule)
        and not isinstance(module, TableModule)
        and not f"{name}.".startswith(kept_prefixes)
    }
    if not embeddings:
        raise InvalidInputError("the model has no nn.Embedding or nn.EmbeddingBag to offload")
    names_by_weight = defaultdict[Any, list[str]](list)
    for name, module in embeddings.items():
        _require_supported(name, module)
        names_by_weight[module.weight].append(name)
    torchrec = import_module("shardwell.torch.torchrec") if "torchrec" in sys.modules else None
    initializers = torchrec.initializers_in(model) if torchrec and not initializer else {}
    specs = {}
    for weight, names in names_by_weight.items():
        fields: dict[str, Any] = {"optimizer": optimizer, "seed": seed_for(names[0])}
        fields["initializer"] = initializer or initializers.get(weight, Uniform())
        fields |= _fields_for(names, tables or {})
        specs[weight] = SparseSpec(table_name(prefix, names[0]), weight.shape[1], **fields)
    for pattern in tables or ():
        if not fnmatch.filter(embeddings, pattern):
            raise InvalidInputError(f"tables= has {pattern!r}, which matches no offloaded module")
    if len(set(table_names := [spec.name for spec in specs.values()])) < len(specs):
        raise InvalidInputError(f"two modules would have one table's name, among {table_names}")
    _require_own_memory(model, names_by_weight)
    _require_matrices(model, names_by_weight, matrix_bytes_max)
    if ps.shards()[0].standing.role == "follower":
        handles, had_rows = (
            [_served_table(ps, spec) for spec in specs.values()],
            [True] * len(specs),
        )
    else:
        had_rows = _fill_all(ps, model, specs)
        handles = [ps.create_table(spec) for spec in specs.values()]
    for (parameter, names), table, is_foreign in zip(
        names_by_weight.items(), handles, had_rows, strict=True
    ):
        modules = list(dict.fromkeys(embeddings[name] for name in names))
        weight = _weight_for(table, parameter)
        weight.bytes_max = matrix_bytes_max
        weight.foreign_generation = weight.generation if is_foreign and not resume else None
        weight.has_trained_padding = len({module.padding_idx for module in modules}) > 1
        for module in modules:
            offload_module(module, weight)
        if weight.has_hooks and weight.has_matrix_room:
            weight.expand()
    if torchrec is not None:
        torchrec.join_lookups(model)
    join_lookups_in(model)
    return model


def _fields_for(names: list[str], tables: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the fields of every pattern that matches one of the names. A later one wins."""
    if not isinstance(tables, Mapping) or not all(isinstance(v, Mapping) for v in tables.values()):
        raise InvalidInputError("tables= maps patterns of module names to mappings of spec fields")
    fields: dict[str, Any] = {}
    for pattern, overrides in tables.items():
        if unknown_fields := overrides.keys() - _TABLE_FIELDS:
            raise InvalidInputError(
                f"tables= takes {sorted(_TABLE_FIELDS)}, not {min(unknown_fields)!r}"
            )
        if fnmatch.filter(names, pattern):
            fields |= overrides
    return fields


def _require_supported(name: str, module: StockModule) -> None:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if type(weight) is not nn.Parameter or weight.ndim != 2:
        raise _refusal(name, "has no plain matrix as its weight, as after a parametrization")
    if getattr(weight, "_optimizer_classes", None):
        raise _refusal(name, "has an optimizer that steps during backward")
    if conflicts := names_in_use(module):
        raise _refusal(name, f"has an attribute {conflicts[0]!r}, which a table's module needs")
    if weight.numel() and not weight.is_meta and not all(map(torch.isfinite, weight.aminmax())):
        raise _refusal(name, "has NaN or infinity among its weights, which no table takes")


def _require_own_memory(model: nn.Module, names_by_weight: Mapping[Any, list[str]]) -> None:
    """Refuse a tie that was made through `.data`, which would end when the rows move."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    plain_tensors = [(name, t) for name, t in tensors if type(t) in (nn.Parameter, torch.Tensor)]
    for weight, names in names_by_weight.items():
        for name, tensor in plain_tensors:
            is_trained = weight.requires_grad or tensor.requires_grad
            if is_trained and tensor is not weight and overlaps(weight, tensor):
                cause = (
                    f"shares memory with {name!r}, which is another tensor. Give both one weight"
                )
                raise InvalidInputError(f"module {names[0]!r} {cause}, or use keep=[{names[0]!r}]")


def _require_matrices(
    model: nn.Module, names_by_weight: Mapping[Any, list[str]], bytes_max: int
) -> None:
    if not isinstance(bytes_max, int | float) or not bytes_max >= 0:
        raise InvalidInputError(f"matrix_bytes_max must be a number of bytes, not {bytes_max!r}")
    for name, parameter in model.named_parameters(remove_duplicate=False):
        is_shared = (
            parameter in names_by_weight
            and name.rpartition(".")[0] not in names_by_weight[parameter]
        )
        if is_shared and 4 * parameter.numel() > bytes_max:
            cause = f"shares its weight with {name!r}, and is over matrix_bytes_max"
            raise _refusal(names_by_weight[parameter][0], cause)


def _refusal(name: str, cause: str) -> InvalidInputError:
    return InvalidInputError(f"module {name!r} {cause}. Leave it as it is, with keep=[{name!r}]")


def _served_table(ps: SyncClient, spec: SparseSpec) -> SyncSparseTable:
    """Open a read-only cluster's table. How it was trained does not matter to a reader."""
    table = ps.table(spec.name)
    if not isinstance(table, SyncSparseTable) or table.spec.dim != spec.dim:
        raise ConflictError(
            f"served table {spec.name!r} is {table.spec.layout}, but its module is {spec.layout}"
        )
    return table


def _fill_all(ps: SyncClient, model: nn.Module, specs: Mapping[Any, SparseSpec]) -> list[bool]:
    """Have the lowest rank fill each weight's table. Return which had rows already."""
    had_rows = [False] * len(specs)

    def fill() -> None:
        had_rows[:] = [_fill(ps, spec, weight) for weight, spec in specs.items()]

    coordinator = RankCoordinator({"model": model})
    coordinator.once(fill)
    return coordinator.broadcast(had_rows)


def _fill(ps: SyncClient, spec: SparseSpec, weight: torch.Tensor) -> bool:
    """Give a new table the weight's rows. Return whether it had rows already.

    It is filled under another name, so that no process meets the table half filled.
    """
    connection = ps.wrapped.planner.connection
    cluster_state = ps.thread.run(connection.describe_cluster(spec.name, list_if_missing=False))
    live_table = cluster_state.tables.get(spec.name)
    if live_table is not None and (
        live_table.rows or without_rates(live_table.spec) != without_rates(spec)
    ):
        return live_table.rows > 0
    if weight.is_meta:
        return False
    staging_table = ps.create_table(
        spec.with_changes({"name": IMPORT_PREFIX + secrets.token_hex(8)})
    )
    step = max(1, 4 * CHUNK_BYTES // (4 * spec.dim))
    try:
        for start in range(0, len(weight), step):
            rows = weight[start : start + step]
            staging_table.set(np.arange(start, start + len(rows)), rows)
        request = AdoptIfNew(
            staging_table.name, connection.generation(staging_table.name), spec.name
        )
        ps.thread.run(connection.call_coordinator(request))
    except BaseException:
        with suppress(ShardwellError):
            ps.drop_table(staging_table.name)
        raise
    finally:
        connection.close_table(staging_table.name)
    return False


def _weight_for(table: SyncSparseTable, parameter: nn.Parameter) -> TableWeight:
    """Take over the parameter itself, which other layers and optimizers may hold."""
    weight = TableWeight(table, parameter, len(parameter))
    weight.release_values()
    guard(weight)
    return weight
