"""The optional parts and the settings of a node."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shardwell.transport.peer import RetryPolicy
from shardwell_server.coordinator.schedule import SaveSchedule
from shardwell_server.monitoring.settings import ProcessSettings
from shardwell_server.node.failures import FailureCounts
from shardwell_server.replication.lease_state import Lease
from shardwell_server.resizing.machine_share import MachineShare
from shardwell_server.serving.targets import TargetSource
from shardwell_server.shard.maintenance import SpillConfig
from shardwell_server.storage.lsm.folder import RunFolder
from shardwell_server.wal.write_ahead_log import WriteAheadLog


@dataclass(frozen=True)
class NodeConfig:
    """With the defaults, a node holds its rows in memory only, and has no replica."""

    wal: WriteAheadLog | None = None
    log_bytes_min: int = 1 << 30  # the log's size at which a snapshot may be taken
    spill: SpillConfig | None = None
    rows: RunFolder | None = None  # where a shard without a log spills its rows
    lease: Lease | None = None  # elects the primary among two replicas
    replica: int = 0  # which of the two this process is
    schedule: SaveSchedule | None = None
    store_id: str | None = None  # equal on shards that were given the same checkpoint store
    serves: TargetSource | None = None  # names the checkpoint that a read-only shard serves
    namespace: str = ""  # of that checkpoint
    quantizes: bool = False  # whether a read-only shard keeps its sparse rows as 8-bit codes
    url: str | None = None  # this shard's URL, which a spare cannot find in its layout
    url_of: Callable[[int], str] | None = None  # returns any shard's URL, given its number
    reported: ProcessSettings = field(default_factory=ProcessSettings)  # for status and doctor
    retry_policy: RetryPolicy = field(default_factory=RetryPolicy)  # for calls to other shards
    failures: FailureCounts | None = None  # to share the counts with `wal`, which is built first
    request_stop: Callable[[], None] | None = None  # begins the process's graceful shutdown
    request_shards: Callable[[int], None] | None = None  # asks a launcher to start spares
    machine_share: MachineShare | None = None  # if its limits depend on the number of shards
