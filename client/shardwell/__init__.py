"""A parameter server for embedding tables that outgrow one machine.

The names exported here are the public API. Submodules are internal.
"""

from shardwell.client import Client, connect
from shardwell.hashing import hash_ids
from shardwell.protocol.errors import (
    AccessError,
    CheckpointError,
    ClusterError,
    ConflictError,
    InvalidInputError,
    MemoryLimitError,
    NotFoundError,
    PartialWriteError,
    ShardwellError,
    UnavailableError,
)
from shardwell.protocol.optimizers import SGD, AdaGrad, Adam, Ftrl, RowWiseAdaGrad, Sum
from shardwell.protocol.replies import Checkpoint, ShardInfo, TableStats
from shardwell.protocol.specs import DenseSpec, Normal, SparseSpec, Uniform, Zeros
from shardwell.sync import SyncClient, SyncDenseTable, SyncSparseTable, connect_sync
from shardwell.tables import DenseTable, SparseTable

__all__ = [
    "SGD",
    "AccessError",
    "AdaGrad",
    "Adam",
    "Checkpoint",
    "CheckpointError",
    "Client",
    "ClusterError",
    "ConflictError",
    "DenseSpec",
    "DenseTable",
    "Ftrl",
    "InvalidInputError",
    "MemoryLimitError",
    "Normal",
    "NotFoundError",
    "PartialWriteError",
    "RowWiseAdaGrad",
    "ShardInfo",
    "ShardwellError",
    "SparseSpec",
    "SparseTable",
    "Sum",
    "SyncClient",
    "SyncDenseTable",
    "SyncSparseTable",
    "TableStats",
    "UnavailableError",
    "Uniform",
    "Zeros",
    "connect",
    "connect_sync",
    "hash_ids",
]
