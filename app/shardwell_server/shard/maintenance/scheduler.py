"""Decides when to evict, compact and take a snapshot, and when to refuse writes."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable

from shardwell.protocol.errors import DiskFullError, MemoryLimitError, ShardwellError
from shardwell.protocol.replies import DiskUse
from shardwell_server.shard.catalog import TableCatalog
from shardwell_server.shard.maintenance.cache_budget import CacheBudget
from shardwell_server.shard.maintenance.compactor import Compactor
from shardwell_server.shard.maintenance.config import SpillConfig
from shardwell_server.shard.maintenance.disk_budget import DiskBudget
from shardwell_server.shard.maintenance.evictor import Evictor
from shardwell_server.shard.memory import MemoryBudget
from shardwell_server.storage.lsm.folder import RunFolder, disk_full

_POLL_INTERVAL_S = 0.05
_RETRY_AFTER_S = 1
# Background eviction starts at this share of the cache limit, so that requests rarely wait for it.
_HIGH_WATERMARK = 0.9
_REPLAY_READS_MAX = 1 << 20  # block reads that a restart would repeat while it replays the log
_log = logging.getLogger("shardwell")


class LsmMaintenance:
    """Builds a shard's evictor and compactor, and drives them in the background and after writes.

    `on_failure` receives the error code of every failed eviction or compaction.
    """

    def __init__(
        self,
        catalog: TableCatalog,
        memory: MemoryBudget,
        folder: RunFolder,
        config: SpillConfig,
        on_failure: Callable[[str], None],
    ) -> None:
        self.folder = folder
        folder.limit_bytes = config.disk_bytes or math.inf
        self._config = config
        self._on_failure = on_failure
        self._is_running = False
        self._last_logged_detail = ""
        self.cache_budget = CacheBudget(catalog, memory, folder, config)
        self.disk_budget = DiskBudget(folder, self.cache_budget)
        self.compactor = Compactor(
            catalog,
            self.cache_budget,
            self.disk_budget,
            expects_snapshots=lambda: self._is_running,
            report_failure=self._report_failure,
        )
        self.evictor = Evictor(catalog, memory, self.cache_budget, self.disk_budget, self.compactor)

    async def start(self) -> None:
        """Start refusing what exceeds --max-disk, now that the log has been replayed."""
        self.disk_budget.is_replaying = False
        await self.disk_budget.delete_obsolete_files()

    async def run(self) -> None:
        """Evict and compact in the background until cancelled."""
        self._is_running = True
        async with asyncio.TaskGroup() as tasks:
            for step in (self._eviction_step, self._compaction_step):
                tasks.create_task(self._repeat(step))

    async def enforce_limits(self) -> None:
        """Bring the caches back within their limit, after a request has added rows to them.

        That request has already succeeded, so a failure is only logged. `write_refusal` reports it
        to later writes.
        """
        try:
            await self.evictor.evict_to(self.cache_budget.target_bytes(1))
            if self.disk_budget.shortage():
                await self._reclaim_disk_space()
            elif not self._is_running:  # nothing else compacts during recovery
                await self.compactor.compact_next(is_disk_low=False)
        except DiskFullError as error:
            self._report_failure(error)

    def write_refusal(self) -> ShardwellError | None:
        """Return the error for a write that adds rows, or None if there is space for it."""
        if self.evictor.is_stuck:
            return self.evictor.failure
        if not self.disk_budget.is_replaying and (cause := self.disk_budget.permanent_shortage()):
            return disk_full(cause)
        if self.cache_budget.is_starved:
            return MemoryLimitError(
                "dense tables and the index of the rows on disk leave the shard too little memory "
                "for a cache. Pulls, saves and deletes still work. Add memory or shards"
            )
        return None

    def wants_snapshot(self, log_bytes: int) -> bool:
        """Return whether a snapshot now would free enough disk space or recovery time."""
        folder, cached_bytes = self.folder, self.cache_budget.used_bytes
        # A snapshot that lists no runs, such as a new backup's, holds a second copy of every row.
        written_bytes = folder.written_bytes - folder.snapshot_at_bytes
        if not folder.snapshot_files and written_bytes > self.cache_budget.limit_bytes:
            return True
        # A new snapshot releases the compacted files that only the previous one pins.
        retained_bytes = self.disk_budget.retained_bytes()
        if retained_bytes > max(cached_bytes, (folder.used_bytes - retained_bytes) // 8):
            return True
        if retained_bytes and (self.evictor.failure is not None or self.disk_budget.shortage()):
            return True
        return folder.blocks_read > _REPLAY_READS_MAX and log_bytes > cached_bytes

    def describe(self, keys_missed: int) -> DiskUse:
        sizes, refusal = self.cache_budget.sizes, self.write_refusal()
        return DiskUse(
            rows_in_memory=sizes.rows_in_memory(),
            rows_on_disk=sizes.rows_on_disk(),
            cache_bytes=self.cache_budget.used_bytes,
            cache_limit_bytes=self.cache_budget.limit_bytes,
            keys_missed=keys_missed,
            used_bytes=self.folder.used_bytes,
            limit_bytes=self._config.disk_bytes,
            written_bytes=self.folder.written_bytes,
            backlog_bytes=self.compactor.backlog_bytes,
            refusal=refusal.detail if refusal else None,
        )

    async def _repeat(self, step: Callable[[], Awaitable[bool]]) -> None:
        """Run a step forever, pausing whenever it returns False to say that no work is left."""
        while True:
            try:
                await asyncio.sleep(0 if await step() else _POLL_INTERVAL_S)
            except DiskFullError as error:
                self._report_failure(error)
                await asyncio.sleep(_RETRY_AFTER_S)

    async def _eviction_step(self) -> bool:
        await self.evictor.evict_to(self.cache_budget.target_bytes(_HIGH_WATERMARK))
        return False

    async def _compaction_step(self) -> bool:
        await self.disk_budget.delete_obsolete_files()
        if self.disk_budget.shortage():
            return await self._reclaim_disk_space()
        return await self.compactor.compact_in_background()

    async def _reclaim_disk_space(self) -> bool:
        """Take one step to free disk space, if worthwhile, and return whether it succeeded."""
        if self.disk_budget.retained_bytes():
            return await self.compactor.wait_for_snapshot()
        if not self.disk_budget.is_worth_compacting():
            return False
        await self.evictor.flush_tombstones()
        return await self.compactor.compact_next(is_disk_low=True)

    def _report_failure(self, error: DiskFullError) -> None:
        """Count every failure, but log a repeated one only once."""
        self._on_failure(error.code)
        if error.detail != self._last_logged_detail:
            _log.error("%s", error)
        self._last_logged_detail = error.detail
