"""For TorchRec: a stand-in for its `EmbeddingBagCollection`, which `offload` swaps in."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
import torchrec
from torchrec.modules.embedding_configs import pooling_type_to_str
from torchrec.modules.embedding_modules import process_pooled_embeddings, reorder_inverse_indices
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.optimizers import AdaGrad, Optimizer
from shardwell.protocol.specs import SparseSpec, Uniform
from shardwell.sync import SyncClient
from shardwell.torch.collection import EmbeddingCollection
from shardwell.torch.customs import custom_part_of
from shardwell.torch.modules import EmbeddingBag
from shardwell.torch.offloading import seed_for

__all__ = ["EmbeddingBagCollection"]
M = TypeVar("M", bound=torch.nn.Module)
_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}


class EmbeddingBagCollection(torch.nn.Module):
    """It takes TorchRec's configs, and any int64 id. Each table is named `prefix` plus its own.

    A `KeyedJaggedTensor` goes in, and a `KeyedTensor` comes out. In place of a client, `ps` may map
    the configs' names to `EmbeddingBag` modules with `include_last_offset=True`.
    """

    def __init__(
        self,
        tables: Sequence[Any],
        ps: SyncClient | Mapping[str, EmbeddingBag],
        *,
        is_weighted: bool = False,
        optimizer: Optimizer = AdaGrad(),
        prefix: str = "",
    ) -> None:
        super().__init__()
        if len(set(names := [each.name for each in tables])) < len(names):
            raise InvalidInputError(f"two tables have one name, among {names}")
        bags = _new_bags(tables, ps, optimizer, prefix) if isinstance(ps, SyncClient) else ps
        if not isinstance(bags, Mapping) or not all(
            getattr(bags.get(name), "include_last_offset", False) for name in names
        ):
            raise InvalidInputError(
                "it takes a client from connect_sync, or for each table an EmbeddingBag with "
                "include_last_offset=True"
            )
        for config in tables:  # as TorchRec's own does, whose models count on it
            config.feature_names = config.feature_names or [config.name]
        pairs = [(feature, each) for each in tables for feature in each.feature_names]
        uses = Counter(feature for feature, _ in pairs)
        self._configs, self._is_weighted = list(tables), is_weighted
        self._features = [feature for feature, _ in pairs]
        self._keys = [name if uses[name] == 1 else f"{name}@{each.name}" for name, each in pairs]
        self._lengths = [config.embedding_dim for _, config in pairs]
        self._places = {config.name: str(n) for n, (_, config) in enumerate(pairs)}
        self.collection = EmbeddingCollection(
            {str(n): bags[config.name] for n, (_, config) in enumerate(pairs)}
        )

    @property
    def embedding_bags(self) -> dict[str, torch.nn.Module]:
        """Each table's module, by the name in its config."""
        return {name: self.collection[place] for name, place in self._places.items()}

    @property
    def device(self) -> torch.device:
        """That of its modules."""
        return next(self.parameters()).device

    def ids(self, features: Any) -> dict[str, Any]:
        """What `self.collection` is called with, as a `Prefetcher` needs it."""
        jagged = maybe_td_to_kjt(features, None).to_dict()
        if lacking := set(self._features) - jagged.keys():
            raise InvalidInputError(f"the batch has no feature {min(lacking)!r}")
        return {
            str(number): (own.values(), own.offsets(), own.weights() if self._is_weighted else None)
            for number, own in enumerate(jagged[name] for name in self._features)
        }

    def forward(self, features: Any) -> Any:
        """The pooled rows of every feature, in float32."""
        features = maybe_td_to_kjt(features, None)
        if (inverse := features.inverse_indices_or_none()) is None:
            values = self.collection(self.ids(features), joined=True)
        else:  # each feature has only its distinct bags, which these spread over the batch
            pooled = [each.float() for each in self.collection(self.ids(features)).values()]
            order = reorder_inverse_indices(inverse, self._features)
            values = process_pooled_embeddings(pooled, order)
        return torchrec.KeyedTensor(self._keys, self._lengths, values.float())

    def reset_parameters(self) -> None:
        """It warns of each table that has rows, since those stay."""
        for module in self.embedding_bags.values():
            cast(EmbeddingBag, module).reset_parameters()

    def embedding_bag_configs(self) -> list[Any]:
        """The configs that it was given."""
        return self._configs

    def is_weighted(self) -> bool:
        """Whether each id comes with a weight."""
        return self._is_weighted


def with_collections_replaced(model: M) -> M:
    """TorchRec's own, if their bags have all been offloaded. Others work too, bag by bag."""
    made, kind = {}, torchrec.EmbeddingBagCollection
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module) is kind and not custom_part_of(module, kind):
            bags = dict(module.embedding_bags.items())
            if module not in made and all(isinstance(each, EmbeddingBag) for each in bags.values()):
                configs, is_weighted = module.embedding_bag_configs(), module.is_weighted()
                made[module] = EmbeddingBagCollection(configs, bags, is_weighted=is_weighted)
                made[module].training = made[module].collection.training = module.training
            if name and module in made:
                model.set_submodule(name, made[module])
    return cast(M, made.get(model, model))


def initializers_in(model: torch.nn.Module) -> dict[torch.Tensor, Uniform]:
    """By weight, for the tables of TorchRec's own collections."""
    found = {}
    for module in model.modules():
        if isinstance(module, torchrec.EmbeddingBagCollection):
            configs, modules = module.embedding_bag_configs(), module.embedding_bags
        elif isinstance(module, torchrec.EmbeddingCollection):
            configs, modules = module.embedding_configs(), module.embeddings
        else:
            continue
        for config in configs:
            weight = getattr(modules[config.name], "weight", None)  # none if it is offloaded
            if weight is not None and (weight.is_meta or _is_uniform(config)):
                found[weight] = _initializer(config)
    return found


def _new_bags(
    configs: Sequence[Any], ps: SyncClient, optimizer: Optimizer, prefix: str
) -> dict[str, EmbeddingBag]:
    """Every config is checked before a table is made."""
    plans = [
        (_spec(each, optimizer, prefix), pooling_type_to_str(each.pooling)) for each in configs
    ]
    return {
        config.name: EmbeddingBag(ps.create_table(spec), mode, include_last_offset=True)
        for config, (spec, mode) in zip(configs, plans, strict=True)
    }


def _spec(config: Any, optimizer: Optimizer, prefix: str) -> SparseSpec:
    if (dtype := _DTYPES.get(config.data_type.name)) is None:
        raise InvalidInputError(f"table {config.name!r} has the data_type {config.data_type.name}")
    name, dim, seed = prefix + config.name, config.embedding_dim, seed_for(config.name)
    return SparseSpec(name, dim, optimizer, _initializer(config), seed, dtype=cast(Any, dtype))


def _is_uniform(config: Any) -> bool:
    return getattr(config.init_fn, "func", None) is torch.nn.init.uniform_


def _initializer(config: Any) -> Uniform:
    if not _is_uniform(config):
        raise InvalidInputError(
            f"table {config.name!r} has an init_fn, which needs all rows at once. Use offload "
            "on TorchRec's own collection, with real weights or with an initializer"
        )
    return Uniform(config.init_fn.keywords.get("a", 0.0), config.init_fn.keywords.get("b", 1.0))
