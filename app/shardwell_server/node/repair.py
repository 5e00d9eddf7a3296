"""Background loops that complete work which a restart or a failover has interrupted."""

import asyncio
import logging
from dataclasses import dataclass, field

from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.shard_requests import Reconcile
from shardwell.transport.cluster import Cluster
from shardwell_server.coordinator import table_jobs
from shardwell_server.groups.registry import GroupRegistry
from shardwell_server.resizing.participant import ResizeParticipant
from shardwell_server.service.availability import Availability
from shardwell_server.wal.commit_pipeline import CommitPipeline

_CLEANUP_EVERY_S = 0.2
_RECONCILE_EVERY_S = 10
_RETRY_AFTER_S = 1
_log = logging.getLogger("shardwell")


@dataclass(frozen=True, eq=False)
class RepairLoops:
    """Both loops run until they are cancelled."""

    pipeline: CommitPipeline
    availability: Availability
    cluster: Cluster
    groups: GroupRegistry
    participant: ResizeParticipant
    long_job_lock: asyncio.Lock
    _logged: set[str] = field(default_factory=set)

    async def cleanup_loop(self) -> None:
        """Free the memory of abandoned groups, and finish any interrupted merge of a load."""
        while True:
            self.groups.release_abandoned()
            try:
                if self.availability.is_primary() and self._has_idle_staged_load():
                    async with self.long_job_lock:
                        await table_jobs.finish_merge(self.pipeline)
            except ShardwellError as error:
                self._log_once(f"a merge that was cut off cannot be finished yet: {error}")
                await asyncio.sleep(_RETRY_AFTER_S)
            await asyncio.sleep(_CLEANUP_EVERY_S)

    async def reconcile_loop(self) -> None:
        """Keep this shard's layout equal to shard 0's, and tell shard 0 when to reconcile.

        Shard 0 must reconcile the cluster after this process starts or is promoted, and for as
        long as a staged load waits here for its commit or abort.
        """
        shard, is_primary = self.pipeline.shard, self.availability.is_primary
        must_notify, has_logged_mismatch = True, False
        while True:
            (number, layout), resize = shard.place, shard.placement.resize
            try:
                if is_primary() and number and (must_notify or layout.epoch or resize):
                    await self.participant.reconcile_with_coordinator()
                if is_primary() and must_notify:
                    await self.cluster.peers[0].call(Reconcile())
                must_notify = not is_primary()
            except ShardwellError as error:
                must_notify = True
                if error.code == "upgrade_needed" and not has_logged_mismatch:
                    _log.error("this shard cannot join its cluster: %s", error)
                    has_logged_mismatch = True
            if is_primary():
                await self._clean_after_resize()
            else:
                self.participant.abort_copy()
            # Without a log, shard 0 forgets a resize when it restarts. Shard 1 soon reminds it.
            is_witness = number == 1 and layout.epoch and self.pipeline.wal is None
            is_urgent = must_notify or resize or is_witness
            await asyncio.sleep(_RETRY_AFTER_S if is_urgent else _RECONCILE_EVERY_S)
            must_notify |= self._has_idle_staged_load()

    async def _clean_after_resize(self) -> None:
        try:
            await self.participant.clean()
        except ShardwellError as error:
            self._log_once(f"the rows that a resize left behind cannot be deleted yet: {error}")

    def _log_once(self, problem: str) -> None:
        if problem not in self._logged:
            self._logged.add(problem)
            _log.error("%s", problem)

    def _has_idle_staged_load(self) -> bool:
        return bool(self.pipeline.shard.catalog.staged) and not self.long_job_lock.locked()
