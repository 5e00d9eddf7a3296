"""The background work that keeps a spilling shard within its memory and disk limits.

`Evictor` moves rows from the caches to sorted runs, and `Compactor` merges the runs. `CacheBudget`
and `DiskBudget` tell them how much space there is. `LsmMaintenance` schedules both, and is all that
the storage engine uses.

Everything here is called on the event loop, and does its I/O on worker threads. One eviction step
and one compaction may run at a time. Each holds a table's write lock only to change the table's
state in memory, so requests continue while files are written.
"""

from shardwell_server.shard.maintenance.config import SpillConfig
from shardwell_server.shard.maintenance.scheduler import LsmMaintenance

__all__ = ["LsmMaintenance", "SpillConfig"]
