"""`EmbeddingCollection`: all of a model's features in one lookup."""

from collections.abc import Mapping
from typing import Any

import torch

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.lookups.embedding import embed
from shardwell.torch.lookups.features import Feature, counts_given
from shardwell.torch.lookups.joint import JointLookups, note_calls
from shardwell.torch.lookups.tracing import outside_graphs, refuse_tracing
from shardwell.torch.modules.base import TableModule
from shardwell.torch.modules.embedding import Embedding, EmbeddingBag

_FORWARDS = Embedding.forward, EmbeddingBag.forward
_NONE: Mapping[str, Any] = {}


class EmbeddingCollection(torch.nn.ModuleDict):
    """`Embedding` and `EmbeddingBag` modules by feature name, looked up in one request per shard.

    Features may share a module or a table.
    """

    def __init__(self, modules: Mapping[str, Embedding | EmbeddingBag]) -> None:
        if not isinstance(modules, Mapping) or not modules:
            raise InvalidInputError("a collection takes a mapping from feature names to modules")
        super().__init__()
        for name, module in modules.items():
            if not isinstance(name, str) or not name or "." in name:
                raise InvalidInputError(
                    f"a feature's name must be text without a dot, not {name!r}"
                )
            if not isinstance(module, Embedding | EmbeddingBag):
                raise InvalidInputError("a collection holds Shardwell's Embedding and EmbeddingBag")
            if type(module).forward not in _FORWARDS:
                raise InvalidInputError("a collection would pass over a module's own forward")
            self._modules[name] = module  # `add_module` would refuse names such as "items"
        if len({module.table_weight.queue for module in modules.values()}) > 1:
            raise InvalidInputError("a collection's tables must be of one client or communicator")

    @outside_graphs
    def forward(
        self, ids: Mapping[str, Any], *, joined: bool = False, shows: Any = None, clicks: Any = None
    ) -> dict[str, torch.Tensor] | torch.Tensor:
        """Return each feature's rows, by name, as its module gives them. A bag may take a tuple.

        That is `(ids, offsets)` or `(ids, offsets, weights)`. With `joined`, the answer is one
        tensor of shape (batch, sum of dims), in the collection's order. `shows` and `clicks` map
        names to what their modules take. Without `joined`, features may be left out.
        """
        return look_up_together(self._modules, ids, joined=joined, shows=shows, clicks=clicks)


def look_up_together(
    modules: Mapping[str, Any],
    ids: Mapping[str, Any],
    *,
    joined: bool = False,
    shows: Any = None,
    clicks: Any = None,
) -> dict[str, torch.Tensor] | torch.Tensor:
    """Do what a collection of these modules does. Any that has hooks is called by itself."""
    names = names_in(modules, ids, shows=shows, clicks=clicks)
    if joined and len(names) < len(modules):
        raise InvalidInputError(f"joined=True also needs {min(modules.keys() - ids.keys())!r}")
    shows, clicks = shows or _NONE, clicks or _NONE
    joint_names = [name for name in names if _is_plain(modules[name])]
    is_all, outputs = len(joint_names) == len(names), {}
    if joint_names:
        refuse_tracing()
        members = [modules[name] for name in joint_names]
        for member in members:
            member.require_usable()
        features = features_of(modules, joint_names, ids, shows, clicks)
        note_calls(members, (feature.ids for feature in features))
        settings = tuple([member.settings for member in members])
        rows = embed(settings, features, joined=joined and is_all)
        if joined and is_all:
            return rows  # type: ignore[no-any-return]
        outputs = dict(zip(joint_names, rows, strict=True))
    if is_all:
        return outputs
    for name in [name for name in names if name not in outputs]:
        arguments = ids[name] if isinstance(ids[name], tuple | list) else (ids[name],)
        counts = counts_given(shows.get(name), clicks.get(name)) or {}
        outputs[name] = modules[name](*arguments, **counts)
    outputs = {name: outputs[name] for name in names}
    return torch.cat(list(outputs.values()), 1) if joined else outputs


def join_lookups_in(model: torch.nn.Module) -> None:
    """Have each module that calls several table modules learn to join their lookups."""
    for module in model.modules():
        has_forward = type(module).forward is not torch.nn.Module.forward
        if has_forward and _tables_called_by(module) > 1:
            JointLookups.install(module)


def _tables_called_by(module: torch.nn.Module) -> int:
    if isinstance(module, EmbeddingCollection):
        return 0
    return isinstance(module, TableModule) + sum(map(_tables_called_by, module.children()))


def names_in(modules: Mapping[str, Any], ids: Any, **others: Any) -> list[str]:
    """Return the features that have ids, in the modules' order."""
    for argument, mapping in (("ids", ids), *others.items()):
        if mapping is None and argument != "ids":
            continue
        if not isinstance(mapping, Mapping):
            raise InvalidInputError(f"a collection takes its {argument} as a mapping by feature")
        if unknown_names := mapping.keys() - modules.keys():
            raise InvalidInputError(f"the collection has no feature {unknown_names.pop()!r}")
    return list(modules) if len(ids) == len(modules) else [name for name in modules if name in ids]


def features_of(
    modules: Mapping[str, Any],
    names: list[str],
    ids: Mapping[str, Any],
    shows: Mapping[str, Any] = _NONE,
    clicks: Mapping[str, Any] = _NONE,
) -> list[Feature]:
    features = []
    try:
        for name in names:
            counts = counts_given(shows.get(name), clicks.get(name)) if shows or clicks else None
            features.append(modules[name].feature(ids[name], counts))
    except InvalidInputError as error:
        raise InvalidInputError(f"feature {name!r}: {error}") from None
    return features


def _is_plain(module: Any) -> bool:
    return type(module).forward in _FORWARDS and not (
        module._forward_hooks  # noqa: SLF001
        or module._forward_pre_hooks  # noqa: SLF001
        or module._backward_hooks  # noqa: SLF001
        or module._backward_pre_hooks  # noqa: SLF001
    )
