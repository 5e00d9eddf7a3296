"""Starts and stops a node.

A server calls `recover`, and keeps `run_background_tasks` running. To stop, it calls `drain` while
it still takes requests, then closes its port, cancels the background tasks, and calls `close`.
"""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from shardwell.protocol.errors import ShardwellError
from shardwell.transport.cluster import Cluster
from shardwell.transport.link import Link
from shardwell_server.coordinator.coordinator import Coordinator
from shardwell_server.coordinator.schedule import SaveSchedule
from shardwell_server.coordinator.shutdown_save import ShutdownSave
from shardwell_server.coordinator.witness import LogWitness
from shardwell_server.node.failures import FailureCounts
from shardwell_server.node.repair import RepairLoops
from shardwell_server.replication.replica import Replica
from shardwell_server.resizing.participant import ResizeParticipant
from shardwell_server.service.availability import Availability
from shardwell_server.service.recalls import RecallManager
from shardwell_server.service.table_leases import TableLeases
from shardwell_server.serving.follower import Follower
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.recovery import recover, require_known_count
from shardwell_server.wal.snapshots import Snapshotter

_log = logging.getLogger("shardwell")


@dataclass(frozen=True, eq=False, kw_only=True)
class Lifecycle:
    pipeline: CommitPipeline
    availability: Availability
    cluster: Cluster
    links: Sequence[Link]  # all that were dialed; a resize adds more
    coordinator: Coordinator
    participant: ResizeParticipant
    repair: RepairLoops
    witness: LogWitness | None
    table_leases: TableLeases
    recalls: RecallManager
    shutdown_save: ShutdownSave
    failures: FailureCounts
    schedule: SaveSchedule | None
    snapshotter: Snapshotter | None
    replica: Replica | None
    follower: Follower | None

    async def recover(self) -> None:
        """Load the rows, from the data folder or the checkpoint to serve, and become ready."""
        shard = self.pipeline.shard
        configured = shard.placement  # from the command line
        shard.memory.set_baseline()
        if self.pipeline.wal is not None:
            await recover(self.pipeline, self.pipeline.wal)
        await shard.storage.start()
        if self.witness is not None and self.pipeline.wal is not None:
            await self.witness.start(configured.peers)
            require_known_count(shard, configured, self.pipeline.wal.data_dir)
        shard.catalog.set_serving(self.replica is None)
        if self.follower is not None:
            await self.follower.catch_up()
        self.availability.mark_ready()

    async def run_background_tasks(self) -> None:
        """Run until cancelled. If this raises, the process must exit."""
        shard, wal = self.pipeline.shard, self.pipeline.wal
        tasks = [
            shard.memory.trim_loop(),
            self.pipeline.wait_for_fault(),
            self.repair.cleanup_loop(),
        ]
        if self.follower is None:
            tasks.append(self.repair.reconcile_loop())
            tasks.append(self.table_leases.expiry_loop(self.availability.is_primary))
        if wal is not None and self.snapshotter is not None:
            tasks += wal.sync_loop(), self.snapshotter.snapshot_loop()
        tasks += (role.run() for role in (self.replica, self.follower, self.witness) if role)
        tasks.append(shard.storage.run())
        if shard.place.shard == 0 and self.follower is None:
            tasks += self._coordinator_tasks()
        await asyncio.gather(*tasks)

    async def drain(self) -> None:
        """Do the part of a graceful shutdown during which other shards must still reach us."""
        if self.replica is not None:
            await self.replica.hand_over()
        # Rows that are only in memory would be lost, so take a last scheduled save.
        if self.pipeline.wal is None and self.schedule and self.pipeline.shard.place.is_member:
            async with self.recalls.for_revocation(self.pipeline.shard.catalog.tables):
                self.availability.mark_stopping()
            await self.shutdown_save.request()
        await self.pipeline.dedup.finish_slow_writes()
        if self.witness is not None and self.availability.is_ready:
            await self.witness.compare()

    async def close(self) -> None:
        """Wait for the writes that are running, make them durable, and close all connections."""
        self.participant.abort_copy()
        await self.pipeline.dedup.finish()
        if (wal := self.pipeline.wal) is not None and self.availability.is_ready:
            await wal.check()
            if self.witness is not None:
                await self.witness.store_marks()
            if wal.is_broken and self.snapshotter is not None and self.replica is None:
                try:
                    await self.snapshotter.take_snapshot()  # some rows may be only in memory
                except ShardwellError as error:
                    _log.error("the shard stops, though its data folder may lack rows: %s", error)
        if self.replica is not None:
            await self.replica.close()
        for link in self.links:
            await link.close()

    def _coordinator_tasks(self) -> list[Coroutine[Any, Any, None]]:
        is_primary, failures = self.availability.is_primary, self.failures
        tasks = [
            self.coordinator.reconcile_loop(is_primary),
            self.coordinator.saves.scrub_loop(failures.record),
        ]
        if self.schedule is not None:
            tasks.append(self.schedule.run(self.cluster, is_primary, failures.record_failed_save))
        return tasks
