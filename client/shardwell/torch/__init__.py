"""PyTorch modules whose rows live in tables, and a reducer for sparse gradients."""

from shardwell.torch.checkpoints.loading import load
from shardwell.torch.checkpoints.saving import save
from shardwell.torch.distributed.data_parallel import DataParallel
from shardwell.torch.materializing import materialize
from shardwell.torch.modules.collection import EmbeddingCollection
from shardwell.torch.modules.embedding import Embedding, EmbeddingBag
from shardwell.torch.offloading import offload
from shardwell.torch.served import Served
from shardwell.torch.training.optimizer import TableOptimizer
from shardwell.torch.training.prefetching import Prefetcher, preload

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
