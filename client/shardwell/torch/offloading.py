"""`offload`: a model's own embeddings become tables."""

import re
import secrets
import sys
from collections import defaultdict
from contextlib import suppress
from typing import TypeVar, cast

import numpy as np
import torch
from torch import nn

from shardwell.protocol.chunks import CHUNK_BYTES
from shardwell.protocol.errors import InvalidInputError, ShardwellError
from shardwell.protocol.model import IMPORT_PREFIX
from shardwell.protocol.optimizers import AdaGrad, Optimizer
from shardwell.protocol.requests import AdoptIfNew
from shardwell.protocol.specs import Initializer, SparseSpec, Uniform
from shardwell.sync import SyncClient, SyncSparseTable
from shardwell.torch.modules import Embedding, EmbeddingBag
from shardwell.torch.team import Team

M = TypeVar("M", bound=nn.Module)
Own = nn.Embedding | nn.EmbeddingBag


def offload(
    model: M,
    ps: SyncClient,
    *,
    optimizer: Optimizer = AdaGrad(),
    initializer: Initializer = Uniform(),
    prefix: str = "",
    keep: tuple[str, ...] | list[str] = (),
) -> M:
    """Replace each `nn.Embedding` and `nn.EmbeddingBag` by a module with a table, in place.

    A table is named `prefix` plus its module's name, and starts with the module's weights, unless
    it has rows already. Other ids start from the `initializer`. The modules named in `keep` stay.
    Every rank calls this, before any optimizer is built.
    """
    named = dict(model.named_modules(remove_duplicate=False))
    if strangers := set(keep) - named.keys():
        raise InvalidInputError(f"the model has no module {min(strangers)!r} to keep")
    inside = tuple(f"{name}." for name in keep)
    chosen = {
        name: module
        for name, module in named.items()
        if isinstance(module, Own) and not f"{name}.".startswith(inside)
    }
    if not chosen:
        raise InvalidInputError("the model has no nn.Embedding or nn.EmbeddingBag to offload")
    tied = defaultdict[torch.Tensor, list[str]](list)
    for name, module in chosen.items():
        _require_supported(name, module)
        tied[module.weight].append(name)
    specs = {
        weight: SparseSpec(
            _table_name(prefix, names[0]), weight.shape[1], optimizer, initializer, seed
        )
        for seed, (weight, names) in enumerate(tied.items())
    }
    _require_apart(model, chosen, tied, [spec.name for spec in specs.values()])

    def fill() -> None:
        for weight, spec in specs.items():
            _fill(ps, spec, weight)

    Team({"model": model}).once(fill)
    tables = {weight: ps.create_table(spec) for weight, spec in specs.items()}
    made = {module: _in_place_of(module, tables[module.weight]) for module in chosen.values()}
    for name, module in chosen.items():
        if name:
            model.set_submodule(name, made[module])
    if "torchrec" in sys.modules:
        from shardwell.torch.torchrec import with_collections_replaced

        model = with_collections_replaced(model)
    return cast(M, made.get(model, model))  # type: ignore[call-overload]


def _table_name(prefix: str, module: str) -> str:
    return prefix + re.sub(r"[^A-Za-z0-9_.-]", "_", module or "embedding")


def _require_supported(name: str, module: Own) -> None:
    kind = nn.Embedding if isinstance(module, nn.Embedding) else nn.EmbeddingBag
    hooks = (
        each for attribute, each in vars(module).items() if re.search("ward.*hooks$", attribute)
    )
    lacking = {
        "max_norm": module.max_norm is not None,
        "scale_grad_by_freq": module.scale_grad_by_freq,
        "a forward of its own": type(module).forward is not kind.forward
        or "forward" in vars(module),
        "a hook": any(hooks),
        "other parameters than its weight": [n for n, _ in module.named_parameters()] != ["weight"],
    }
    for what in (what for what, is_there in lacking.items() if is_there):
        raise _refusal(name, f"has {what}, which a table lacks")


def _require_apart(
    model: nn.Module, chosen: dict[str, Own], tied: dict[torch.Tensor, list[str]], tables: list[str]
) -> None:
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in tied and name.rpartition(".")[0] not in tied[parameter]:
            raise _refusal(
                tied[parameter][0], f"shares its weight with {name!r}, which needs it whole"
            )
    for names in tied.values():
        paddings = {chosen[name].padding_idx for name in names}
        for name in names if len(paddings) > 1 else ():
            if isinstance(chosen[name], nn.Embedding) and chosen[name].padding_idx is not None:
                raise _refusal(name, "has a padding_idx whose row another module trains")
    if len(set(tables)) < len(tables):
        raise InvalidInputError(f"two modules would have one table's name, among {tables}")


def _refusal(name: str, cause: str) -> InvalidInputError:
    return InvalidInputError(f"module {name!r} {cause}. Leave it as it is, with keep=[{name!r}]")


def _fill(ps: SyncClient, spec: SparseSpec, weight: torch.Tensor) -> None:
    """Under another name first, so that no process meets the table half filled."""
    live = ps.tables().get(spec.name)
    if weight.is_meta or (live is not None and (live.rows or live.spec != spec)):
        return
    filling = ps.create_table(spec.changed({"name": IMPORT_PREFIX + secrets.token_hex(8)}))
    connection, step = ps.wrapped.planner.connection, max(1, 4 * CHUNK_BYTES // (4 * spec.dim))
    try:
        for start in range(0, len(weight), step):
            rows = weight[start : start + step]
            filling.set(np.arange(start, start + len(rows)), rows)
        adopt = AdoptIfNew(filling.name, connection.generation(filling.name), spec.name)
        ps.thread.run(connection.coordinate(adopt))
    except BaseException:
        with suppress(ShardwellError):
            ps.drop_table(filling.name)
        raise
    finally:
        connection.forget(filling.name)


def _in_place_of(module: Own, table: SyncSparseTable) -> Embedding | EmbeddingBag:
    weight, padding = module.weight, module.padding_idx
    made: Embedding | EmbeddingBag
    if isinstance(module, nn.EmbeddingBag):
        options = {"padding_idx": padding, "include_last_offset": module.include_last_offset}
        made = EmbeddingBag(table, module.mode, **options)  # type: ignore[arg-type]
    else:
        made = Embedding(table, padding)
        if padding is not None and not weight.is_meta and (row := table.pull([padding])[0]).any():
            made.padding_row = torch.from_numpy(row)
    vars(made)["num_embeddings"] = module.num_embeddings
    made.to("cpu" if weight.is_meta else weight.device, weight.dtype)
    return made.requires_grad_(weight.requires_grad).train(module.training)
