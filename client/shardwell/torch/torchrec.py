"""For TorchRec: a stand-in for its `EmbeddingBagCollection`, which `offload` swaps in."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
import torchrec
from torchrec.modules.embedding_configs import pooling_type_to_str

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.optimizers import AdaGrad, Optimizer
from shardwell.protocol.specs import SparseSpec, Uniform
from shardwell.sync import SyncClient
from shardwell.torch.collection import EmbeddingCollection
from shardwell.torch.modules import EmbeddingBag

__all__ = ["EmbeddingBagCollection"]
M = TypeVar("M", bound=torch.nn.Module)
_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}


class EmbeddingBagCollection(torch.nn.Module):
    """It takes TorchRec's configs, and any int64 id. Each table is named `prefix` plus its own.

    A `KeyedJaggedTensor` goes in, and a `KeyedTensor` comes out.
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
        if isinstance(ps, SyncClient):
            specs = [_spec(each, optimizer, prefix, seed) for seed, each in enumerate(tables)]
            ps = {
                config.name: EmbeddingBag(
                    ps.create_table(spec),
                    pooling_type_to_str(config.pooling),
                    include_last_offset=True,
                )
                for config, spec in zip(tables, specs, strict=True)
            }
        pairs = [
            (feature, each) for each in tables for feature in each.feature_names or [each.name]
        ]
        uses = Counter(feature for feature, _ in pairs)
        self._configs, self._is_weighted = list(tables), is_weighted
        self._features = [feature for feature, _ in pairs]
        self._keys = [name if uses[name] == 1 else f"{name}@{each.name}" for name, each in pairs]
        self._lengths = [config.embedding_dim for _, config in pairs]
        self.collection = EmbeddingCollection(
            {str(n): ps[c.name] for n, (_, c) in enumerate(pairs)}
        )

    def ids(self, features: Any) -> dict[str, Any]:
        """What `self.collection` is called with, as a `Prefetcher` needs it."""
        jagged = features.to_dict()
        return {
            str(number): (own.values(), own.offsets(), own.weights() if self._is_weighted else None)
            for number, own in enumerate(jagged[name] for name in self._features)
        }

    def forward(self, features: Any) -> Any:
        if features.variable_stride_per_key():
            raise InvalidInputError("every feature must have the same batch size")
        values = self.collection(self.ids(features), joined=True)
        return torchrec.KeyedTensor(keys=self._keys, length_per_key=self._lengths, values=values)

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted


def with_collections_replaced(model: M) -> M:
    """TorchRec's own, if their bags have all been offloaded."""
    made = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module) is torchrec.EmbeddingBagCollection:
            bags = dict(module.embedding_bags.items())
            if module not in made and all(isinstance(each, EmbeddingBag) for each in bags.values()):
                configs, is_weighted = module.embedding_bag_configs(), module.is_weighted()
                made[module] = EmbeddingBagCollection(configs, bags, is_weighted=is_weighted)
            if name and module in made:
                model.set_submodule(name, made[module])
    return cast(M, made.get(model, model))


def _spec(config: Any, optimizer: Optimizer, prefix: str, seed: int) -> SparseSpec:
    if (dtype := _DTYPES.get(config.data_type.name)) is None:
        raise InvalidInputError(f"table {config.name!r} has the data_type {config.data_type.name}")
    if getattr(config.init_fn, "func", None) is not torch.nn.init.uniform_:
        raise InvalidInputError(
            f"table {config.name!r} has an init_fn, which needs all rows at once: build TorchRec's "
            "own collection, and use shardwell.torch.offload"
        )
    first = Uniform(config.get_weight_init_min(), config.get_weight_init_max())
    name, dim = prefix + config.name, config.embedding_dim
    return SparseSpec(name, dim, optimizer, first, seed, dtype=cast(Any, dtype))
