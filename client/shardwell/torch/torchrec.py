"""For TorchRec: its `EmbeddingBagCollection`, with all tables looked up in one request."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, cast

import torch
import torchrec
from torchrec.modules.embedding_configs import pooling_type_to_str
from torchrec.modules.embedding_modules import process_pooled_embeddings, reorder_inverse_indices
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.optimizers import AdaGrad, Optimizer
from shardwell.protocol.specs import SparseSpec, Uniform
from shardwell.sync import SyncClient
from shardwell.torch.modules.base import TableModule
from shardwell.torch.modules.collection import EmbeddingCollection, look_up_together
from shardwell.torch.modules.embedding import EmbeddingBag
from shardwell.torch.naming import seed_for

__all__ = ["EmbeddingBagCollection"]
_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}


class EmbeddingBagCollection(torchrec.EmbeddingBagCollection):  # type: ignore[misc]
    """Takes TorchRec's configs, and any int64 id. Each table is named `prefix` plus its own name.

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
        if len(set(names := [config.name for config in tables])) < len(names):
            raise InvalidInputError(f"two tables have one name, among {names}")
        super().__init__(list(tables), is_weighted, torch.device("meta"))
        bags = _new_bags(tables, ps, optimizer, prefix) if isinstance(ps, SyncClient) else ps
        if not isinstance(bags, Mapping) or not all(
            getattr(bags.get(name), "include_last_offset", False) for name in names
        ):
            raise InvalidInputError(
                "it takes a client from connect_sync, or for each table an EmbeddingBag with "
                "include_last_offset=True"
            )
        self.embedding_bags.update({name: bags[name] for name in names})

    @cached_property
    def collection(self) -> EmbeddingCollection:
        """The bags, for a `Prefetcher`. It is no submodule, so the parameters keep their names."""
        return EmbeddingCollection(self._bags_by_feature())

    @property
    def device(self) -> torch.device:
        """The device of its modules."""
        return cast(torch.device, next(chain(self.parameters(), self.buffers())).device)

    def ids(self, features: Any) -> dict[str, Any]:
        """Return what `self.collection` is called with, as a `Prefetcher` needs it."""
        jagged, names = maybe_td_to_kjt(features, None).to_dict(), self._flat_feature_names()
        if missing_names := set(names) - jagged.keys():
            raise InvalidInputError(f"the batch has no feature {min(missing_names)!r}")
        return {
            str(number): (
                feature.values(),
                feature.offsets(),
                feature.weights() if self._is_weighted else None,
            )
            for number, feature in enumerate(jagged[name] for name in names)
        }

    def forward(self, features: Any) -> Any:
        """Return the pooled rows of every feature, in float32."""
        features = maybe_td_to_kjt(features, None)
        inverse, bags = features.inverse_indices_or_none(), self._bags_by_feature()
        values: Any = look_up_together(bags, self.ids(features), joined=inverse is None)
        if inverse is not None:  # each feature has only its distinct bags, which these spread out
            outputs = [rows.float() for rows in values.values()]
            order = reorder_inverse_indices(inverse, self._flat_feature_names())
            values = process_pooled_embeddings(outputs, order)
        keys, lengths = self._embedding_names, self._lengths_per_embedding
        return torchrec.KeyedTensor(keys, lengths, values.float())

    def _bags_by_feature(self) -> dict[str, Any]:
        names = enumerate(self._table_of_each_feature())
        return {str(number): self.embedding_bags[name] for number, name in names}

    def _flat_feature_names(self) -> list[str]:
        return list(chain.from_iterable(self._feature_names))

    def _table_of_each_feature(self) -> list[str]:
        return [
            config.name for config in self.embedding_bag_configs() for _ in config.feature_names
        ]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # Releases before 0.3 stored the modules by feature number.
        for number, name in enumerate(self._table_of_each_feature()):
            if (stamp := state.pop(f"{prefix}collection.{number}.anchor", None)) is not None:
                state[f"{prefix}embedding_bags.{name}.anchor"] = stamp
        super()._load_from_state_dict(state, prefix, *args)


def join_lookups(model: torch.nn.Module) -> None:
    """Turn each of TorchRec's own collections that has offloaded bags into ours, in place."""
    for module in model.modules():
        is_torchrec = type(module) is torchrec.EmbeddingBagCollection
        if is_torchrec and any(isinstance(child, EmbeddingBag) for child in module.modules()):
            module.__class__ = EmbeddingBagCollection


def initializers_in(model: torch.nn.Module) -> dict[torch.Tensor, Uniform]:
    """Return the initializer that each table of TorchRec's collections has, by weight."""
    initializers = {}
    for module in model.modules():
        if isinstance(module, torchrec.EmbeddingBagCollection):
            configs, modules = module.embedding_bag_configs(), module.embedding_bags
        elif isinstance(module, torchrec.EmbeddingCollection):
            configs, modules = module.embedding_configs(), module.embeddings
        else:
            continue
        for config in configs:
            if not isinstance(embedding := modules[config.name], TableModule) and (
                embedding.weight.is_meta or _is_uniform(config)
            ):
                initializers[embedding.weight] = _initializer(config)
    return initializers


def _new_bags(
    configs: Sequence[Any], ps: SyncClient, optimizer: Optimizer, prefix: str
) -> dict[str, EmbeddingBag]:
    """Check every config, and only then create the tables."""
    plans = [
        (_spec(config, optimizer, prefix), pooling_type_to_str(config.pooling))
        for config in configs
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
