"""PyTorch modules whose rows live in tables, and a reducer for sparse gradients."""

from shardwell.torch.checkpoints import load, save
from shardwell.torch.collection import EmbeddingCollection
from shardwell.torch.materializing import materialize
from shardwell.torch.modules import Embedding, EmbeddingBag
from shardwell.torch.offloading import offload
from shardwell.torch.optimizer import TableOptimizer
from shardwell.torch.prefetching import Prefetcher, preload
from shardwell.torch.reducer import DataParallel
from shardwell.torch.served import Served

__all__ = [
    "DataParallel",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "Prefetcher",
    "Served",
    "TableOptimizer",
    "load",
    "materialize",
    "offload",
    "preload",
    "save",
]
