"""`offload`: a model's own embeddings become tables."""

import logging
import re
import secrets
import sys
import warnings
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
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
from shardwell.torch.customs import custom_part_of, has_hooks
from shardwell.torch.modules import Embedding, EmbeddingBag
from shardwell.torch.team import Team

M = TypeVar("M", bound=nn.Module)
Own = nn.Embedding | nn.EmbeddingBag
_ITEMS_MAX = 10_000  # a longer container is a vocabulary or the like, and is not looked through


def offload(
    model: M,
    ps: SyncClient,
    *,
    optimizer: Optimizer = AdaGrad(),
    initializer: Initializer | None = None,
    prefix: str = "",
    keep: tuple[str, ...] | list[str] = (),
) -> M:
    """Replace each `nn.Embedding` and `nn.EmbeddingBag` by a module with a table, in place.

    A table is named `prefix` plus its module's name, and starts with the module's weights, unless
    it has rows already. Other ids start from the `initializer`: by default `Uniform()`, or the
    range in TorchRec's config. The modules named in `keep` stay. Every rank calls this, before it
    builds an optimizer or wraps the model in DDP.
    """
    named = dict(model.named_modules(remove_duplicate=False))
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in named.values()):
        raise InvalidInputError("DDP would go on using the old weights: offload first, then wrap")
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
    torchrec = import_module("shardwell.torch.torchrec") if "torchrec" in sys.modules else None
    configured = torchrec.initializers_in(model) if torchrec and not initializer else {}
    specs = {
        weight: SparseSpec(
            _table_name(prefix, names[0]),
            weight.shape[1],
            optimizer,
            initializer or configured.get(weight, Uniform()),
            seed_for(names[0]),
        )
        for weight, names in tied.items()
    }
    _require_apart(model, chosen, tied, [spec.name for spec in specs.values()])

    def fill() -> None:
        for weight, spec in specs.items():
            _fill(ps, spec, weight)

    Team({"model": model}).once(fill)
    tables = {weight: ps.create_table(spec) for weight, spec in specs.items()}
    made = {module: _in_place_of(module, tables[module.weight]) for module in chosen.values()}
    for name, module in chosen.items():
        made[module].tie_to(made[chosen[tied[module.weight][0]]])
        if name:
            model.set_submodule(name, made[module])
    _warn_of_leftovers(model, chosen)
    if torchrec is not None:
        model = torchrec.with_collections_replaced(model)
    return cast(M, made.get(model, model))  # type: ignore[call-overload]


def seed_for(name: str) -> int:
    """Tables start with different rows, and each one's spec stays when others come or go."""
    return zlib.crc32(name.encode())


def _table_name(prefix: str, module: str) -> str:
    return prefix + re.sub(r"[^A-Za-z0-9_.-]", "_", module or "embedding")


def _require_supported(name: str, module: Own) -> None:
    kind = nn.Embedding if isinstance(module, nn.Embedding) else nn.EmbeddingBag
    custom = custom_part_of(module, kind)
    lacking = {
        "max_norm": module.max_norm is not None,
        "scale_grad_by_freq": module.scale_grad_by_freq,
        custom: custom is not None,
        "a hook on its weight": has_hooks(module.weight),
        "other parameters than its weight": [n for n, _ in module.named_parameters()] != ["weight"],
    }
    for what in (what for what, is_there in lacking.items() if is_there):
        raise _refusal(name, f"has {what}, which a table lacks")
    weight = module.weight
    if weight.numel() and not weight.is_meta and not all(map(torch.isfinite, weight.aminmax())):
        raise _refusal(name, "has NaN or infinity among its weights, which no table takes")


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


def _warn_of_leftovers(model: nn.Module, chosen: dict[str, Own]) -> None:
    """PyTorch knows nothing of what a plain list, tuple or dict holds."""
    old = {id(each): name for name, own in chosen.items() for each in (own, own.weight) if name}
    for module in model.modules():
        for attribute, held in vars(module).items():
            for name in {old[id(each)] for each in _within(held) if id(each) in old}:
                warnings.warn(
                    f"{type(module).__name__}.{attribute} still holds the old module {name!r} "
                    "or its weight, which is no longer trained. Use an nn.ModuleList there",
                    stacklevel=3,
                )


def _within(held: object, depth: int = 4) -> Iterator[object]:
    if depth and isinstance(held, list | tuple | dict) and len(held) <= _ITEMS_MAX:
        for each in held.values() if isinstance(held, dict) else held:
            yield each
            yield from _within(each, depth - 1)


def _refusal(name: str, cause: str) -> InvalidInputError:
    return InvalidInputError(f"module {name!r} {cause}. Leave it as it is, with keep=[{name!r}]")


def _fill(ps: SyncClient, spec: SparseSpec, weight: torch.Tensor) -> None:
    """Under another name first, so that no process meets the table half filled."""
    live = ps.tables().get(spec.name)
    if live is not None and live.spec != spec:
        return
    if live is not None and live.rows:
        logging.getLogger("shardwell").warning(
            "table %r has rows already, which are used in place of its module's weights. "
            "To start afresh, drop it or give offload another prefix",
            spec.name,
        )
        return
    if weight.is_meta:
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
    made.keep_padding_row()
    made.slot.offloaded = weakref.ref(weight)
    vars(made)["num_embeddings"] = module.num_embeddings
    made.to("cpu" if weight.is_meta else weight.device, weight.dtype)
    return made.requires_grad_(weight.requires_grad).train(module.training)
