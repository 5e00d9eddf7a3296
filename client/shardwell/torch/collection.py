"""`EmbeddingCollection`: all of a model's features in one lookup."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.embed import embed
from shardwell.torch.features import Feature
from shardwell.torch.lookups import Lineup
from shardwell.torch.modules import Embedding, EmbeddingBag
from shardwell.torch.table_module import Slot
from shardwell.torch.tracing import outside_graphs, refuse_tracing

Member = Embedding | EmbeddingBag
_FORWARDS = Embedding.forward, EmbeddingBag.forward


class EmbeddingCollection(torch.nn.ModuleDict):
    """`Embedding` and `EmbeddingBag` modules by feature name, looked up in one request per shard.

    Features may share a module or a table.
    """

    def __init__(self, modules: Mapping[str, Member]) -> None:
        if not isinstance(modules, Mapping) or not modules:
            raise InvalidInputError("a collection takes a mapping from feature names to modules")
        super().__init__()
        for name, module in modules.items():
            if not isinstance(name, str) or not name or "." in name:
                raise InvalidInputError(
                    f"a feature's name must be text without a dot, not {name!r}"
                )
            self._modules[name] = module  # `add_module` would refuse names such as "items"
        self._lineups: dict[tuple[Any, ...], Lineup] = {}
        self.lineup_for(list(modules))

    @outside_graphs
    def forward(
        self, ids: Mapping[str, Any], *, joined: bool = False, clicks: Any = None
    ) -> dict[str, torch.Tensor] | torch.Tensor:
        """Each feature's rows, by name, as its module gives them. A bag may take a tuple.

        That is `(ids, offsets)` or `(ids, offsets, weights)`. With `joined`, the answer is one
        tensor of shape (batch, sum of dims), in the collection's order. `clicks` maps names to
        what their modules take. Without `joined`, features may be left out.
        """
        refuse_tracing()
        names, features = self.features(ids, clicks, every=joined)
        rows: Any = embed(self.lineup_for(names), features, joined=joined) if names else []
        return rows if joined else dict(zip(names, rows, strict=True))

    def features(
        self, ids: Mapping[str, Any], clicks: Any = None, *, every: bool = False
    ) -> tuple[list[str], list[Feature]]:
        members: dict[str, Any] = self._modules
        for what, given in (("ids", ids), ("clicks", {} if clicks is None else clicks)):
            if not isinstance(given, Mapping):
                raise InvalidInputError(f"a collection takes its {what} as a mapping by feature")
            if strangers := given.keys() - members.keys():
                raise InvalidInputError(f"the collection has no feature {strangers.pop()!r}")
        names = list(members) if len(ids) == len(members) else [n for n in members if n in ids]
        if every and len(names) < len(members):
            raise InvalidInputError(f"joined=True also needs {min(members.keys() - ids.keys())!r}")
        clicks, features = clicks or {}, []
        try:
            for name in names:
                member = members[name]
                if member._forward_hooks or member._forward_pre_hooks:  # noqa: SLF001
                    _warn_of_hook(name)
                features.append(member.feature(ids[name], clicks.get(name)))
        except InvalidInputError as error:
            raise InvalidInputError(f"feature {name!r}: {error}") from None
        return names, features

    def lineup_for(self, names: list[str]) -> Lineup:
        members: tuple[Any, ...] = tuple(map(self._modules.__getitem__, names))
        lineup = self._lineups.get(members)
        if lineup is None or lineup.settings_changed != Slot.settings_changed:
            if not all(isinstance(each, Member) for each in members):
                raise InvalidInputError("a collection holds Shardwell's Embedding and EmbeddingBag")
            if not all(type(each).forward in _FORWARDS for each in members):
                raise InvalidInputError("a collection would pass over a module's own forward")
            if len(self._lineups) > len(self):  # features that come and go must not fill memory
                self._lineups.clear()
            lineup = self._lineups[members] = Lineup(members)
        return lineup

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lineups": {}}


def _warn_of_hook(feature: str) -> None:
    warnings.warn(
        f"a collection does not call the module of feature {feature!r}, so its forward hook does "
        "not run. Put the hook on the collection",
        stacklevel=1,
    )
