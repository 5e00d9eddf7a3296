"""Builds a shard from its parts. Only this module decides whether its rows spill to disk."""

from collections.abc import Callable

from shardwell.protocol.layout import ShardPlace
from shardwell_server.shard.activity import ClientActivity
from shardwell_server.shard.catalog import TableCatalog
from shardwell_server.shard.engine import StorageEngine
from shardwell_server.shard.locks import TableLocks
from shardwell_server.shard.maintenance import LsmMaintenance, SpillConfig
from shardwell_server.shard.memory import MemoryBudget
from shardwell_server.shard.ownership import Ownership
from shardwell_server.shard.shard import Shard
from shardwell_server.shard.spill import SpillingEngine
from shardwell_server.storage.lsm.folder import RunFolder


def make_shard(
    place: ShardPlace,
    memory: MemoryBudget,
    folder: RunFolder | None = None,
    spilling: SpillConfig | None = None,
    *,
    quantizes: bool = False,
    on_placement: Callable[[], None] = lambda: None,
    on_failure: Callable[[str], None] = lambda code: None,
) -> Shard:
    """Build an empty shard, which spills if it has both a `folder` and `spilling` settings.

    `on_placement` is called after every change of placement. `on_failure` gets the error code of
    every failed eviction or compaction.
    """
    ownership, locks, activity = Ownership(place), TableLocks(), ClientActivity()
    catalog = TableCatalog(ownership, locks)
    if folder is None or spilling is None:
        storage = StorageEngine(locks, memory, activity, folder, quantizes)
    else:
        maintenance = LsmMaintenance(catalog, memory, folder, spilling, on_failure)
        storage = SpillingEngine(
            locks, memory, activity, catalog, ownership.throttle, maintenance, quantizes
        )
    return Shard(ownership, catalog, locks, memory, activity, storage, on_placement)
