"""A parameter server for embedding tables that outgrow one machine.

docs/api.md lists the public API, with that of `shardwell.data`, `.paddle` and `.torch`.
"""

from shardwell.client import Client, connect
from shardwell.communicators.communicator import Communicator
from shardwell.groups.scores import Scores
from shardwell.launching.launch import launch
from shardwell.member import Member
from shardwell.protocol.counts import AdmitByCount, AdmitByProbability, AdmitByScore, Counts
from shardwell.protocol.description import Description
from shardwell.protocol.errors import (
    AccessError,
    CheckpointError,
    ClusterError,
    ConflictError,
    DiskFullError,
    GroupError,
    InvalidInputError,
    MemoryLimitError,
    NotFoundError,
    PartialWriteError,
    ShardwellError,
    UnavailableError,
)
from shardwell.protocol.optimizers import (
    SGD,
    AdaGrad,
    Adam,
    AdamW,
    Ftrl,
    PaddleAdaGrad,
    PaddleAdaGradV2,
    PaddleAdam,
    PaddleD2SumAdam,
    PaddleDenseAdam,
    PaddleSGD,
    PaddleSharedAdam,
    PaddleStdAdaGrad,
    PaddleSummary,
    RowWiseAdaGrad,
    Sum,
)
from shardwell.protocol.replies import Checkpoint, Release, ShardInfo, TableStats
from shardwell.protocol.specs import DenseSpec, Normal, SparseSpec, Uniform, Zeros
from shardwell.sync import (
    SyncClient,
    SyncCommunicator,
    SyncDenseTable,
    SyncMember,
    SyncSparseTable,
    connect_sync,
)
from shardwell.tables.handles import DenseTable, SparseTable
from shardwell.tables.hashing import hash_ids

__all__ = [
    "SGD",
    "AccessError",
    "AdaGrad",
    "Adam",
    "AdamW",
    "AdmitByCount",
    "AdmitByProbability",
    "AdmitByScore",
    "Checkpoint",
    "CheckpointError",
    "Client",
    "ClusterError",
    "Communicator",
    "ConflictError",
    "Counts",
    "DenseSpec",
    "DenseTable",
    "Description",
    "DiskFullError",
    "Ftrl",
    "GroupError",
    "InvalidInputError",
    "Member",
    "MemoryLimitError",
    "Normal",
    "NotFoundError",
    "PaddleAdaGrad",
    "PaddleAdaGradV2",
    "PaddleAdam",
    "PaddleD2SumAdam",
    "PaddleDenseAdam",
    "PaddleSGD",
    "PaddleSharedAdam",
    "PaddleStdAdaGrad",
    "PaddleSummary",
    "PartialWriteError",
    "Release",
    "RowWiseAdaGrad",
    "Scores",
    "ShardInfo",
    "ShardwellError",
    "SparseSpec",
    "SparseTable",
    "Sum",
    "SyncClient",
    "SyncCommunicator",
    "SyncDenseTable",
    "SyncMember",
    "SyncSparseTable",
    "TableStats",
    "UnavailableError",
    "Uniform",
    "Zeros",
    "connect",
    "connect_sync",
    "hash_ids",
    "launch",
]
