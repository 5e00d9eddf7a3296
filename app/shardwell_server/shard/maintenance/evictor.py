"""CLOCK eviction across the caches of all spilled tables.

Every cache has a hand that sweeps over its positions. The cache whose hand is furthest behind goes
next, so all hands advance together as one clock. Memory thus goes to the rows that are used most,
whichever table they belong to.
"""

import asyncio
from operator import attrgetter

from shardwell.protocol.errors import DiskFullError
from shardwell.runtime.threads import in_thread
from shardwell_server.shard.catalog import TableCatalog
from shardwell_server.shard.maintenance.cache_budget import CacheBudget
from shardwell_server.shard.maintenance.compactor import Compactor
from shardwell_server.shard.maintenance.disk_budget import DiskBudget
from shardwell_server.shard.memory import MemoryBudget
from shardwell_server.storage.lsm.blocks import BlockFormat
from shardwell_server.storage.lsm.cache import REFERENCES_MAX, Flush, LsmStore
from shardwell_server.storage.lsm.folder import disk_full
from shardwell_server.storage.table import POSITIONS

# An unused row's reference count reaches 0 within this many laps. If the caches are still too
# large by then, their rows are all in use, and any of them may be evicted.
_LAPS_MAX = 5
_TOMBSTONES_ONLY = -1  # a reference limit that no row meets


class Evictor:
    """Shrinks the caches, by dropping clean rows and flushing dirty ones to new sorted runs."""

    def __init__(
        self,
        catalog: TableCatalog,
        memory: MemoryBudget,
        cache_budget: CacheBudget,
        disk_budget: DiskBudget,
        compactor: Compactor,
    ) -> None:
        self._catalog = catalog
        self._memory = memory
        self._cache_budget = cache_budget
        self._disk_budget = disk_budget
        self._compactor = compactor
        self._lock = asyncio.Lock()
        self._laps = 0
        # A detail and a code, since the exception itself would pin files through its traceback.
        self._failure: tuple[str, str] | None = None

    @property
    def failure(self) -> DiskFullError | None:
        """The error that ended the latest eviction, if it failed."""
        return None if self._failure is None else DiskFullError(*self._failure)

    @property
    def is_stuck(self) -> bool:
        """True if the caches are over their limit and eviction is failing."""
        budget = self._cache_budget
        return self._failure is not None and budget.used_bytes > budget.limit_bytes

    async def evict_to(self, size_bytes: int) -> None:
        """Evict until the caches take at most `size_bytes`, or raise `DiskFullError`."""
        first_lap, self._failure = self._laps, None
        while self._cache_budget.used_bytes > size_bytes:
            try:
                async with self._lock:
                    if self._cache_budget.used_bytes <= size_bytes:
                        return  # another task evicted enough while this one waited
                    references_max = REFERENCES_MAX if self._laps > first_lap + _LAPS_MAX else 0
                    if not await self._advance_clock(references_max):
                        return
            except DiskFullError as error:
                await self._disk_budget.delete_partial_file(error)
                if error.code != "disk_full" or not await self._compactor.free_disk_space():
                    self._failure = error.detail, error.code
                    raise
            if self._compactor.is_behind:  # a write stall, as backpressure
                await self._compactor.compact_next(is_disk_low=False)

    async def wait_for_flush(self) -> None:
        """Return once the flush that is in progress, if any, has been installed."""
        async with self._lock:
            pass

    async def flush_tombstones(self) -> None:
        """Write the tombstones in memory to runs, so that compaction can drop the deleted rows."""
        async with self._lock:
            for cache in self._cache_budget.sizes.occupied_stores():
                if cache.tombstones.count:
                    cache.clock_hand = 0
                while cache.tombstones.count and cache.clock_hand < POSITIONS:
                    if not self._disk_budget.has_space_for_cleanup(self._cache_budget.step_bytes):
                        return
                    await self._evict_slice(cache, _TOMBSTONES_ONLY)

    async def _advance_clock(self, references_max: int) -> bool:
        """Sweep a slice of the cache that is furthest behind. Return False if all are empty."""
        if not (candidates := self._cache_budget.sizes.occupied_stores()):
            return False
        next_cache = min(candidates, key=attrgetter("clock_hand"))
        if next_cache.clock_hand == POSITIONS:
            self._laps += 1
            for cache in self._cache_budget.tables_by_cache:
                cache.clock_hand = 0
        await self._evict_slice(next_cache, references_max)
        return True

    async def _evict_slice(self, cache: LsmStore, references_max: int) -> None:
        if (table := self._cache_budget.tables_by_cache.get(cache)) is None:
            cache.clock_hand = POSITIONS  # its table has been dropped
            return
        step_bytes = self._cache_budget.step_bytes
        async with self._catalog.locked(table, writes=True):
            flush = await in_thread(cache.evict_next_slice, step_bytes, references_max)
        if flush is None:
            return
        flush, is_exempt = await self._fit_to_disk(flush, cache.lsm_version.block_format)
        with self._disk_budget.exemption(is_exempt):
            run = await in_thread(flush.write, cache.lsm_version)
        async with self._catalog.locked(table, writes=True):
            await in_thread(cache.finish_flush, flush, run)
        await self._disk_budget.delete_obsolete_files()

    async def _fit_to_disk(self, flush: Flush, block_format: BlockFormat) -> tuple[Flush, bool]:
        """Free disk space for a flush, and return as much of it as may be written.

        Also return whether that may exceed --max-disk. Rows may do so in a replay, which must not
        fail, or if the files are over the limit already and memory is short as well.
        """
        disk_budget, size_bytes = self._disk_budget, flush.file_bytes(block_format)
        while not disk_budget.could_compact_after(size_bytes):
            if not await self._compactor.free_disk_space():
                break
        if disk_budget.has_space_for_rows(size_bytes):
            return flush, False
        if disk_budget.is_replaying or (
            disk_budget.is_only_way_out(0) and self._memory.excess_bytes()
        ):
            return flush, True
        flush = flush._replace(rows=flush.rows[:0], dirty_epochs=flush.dirty_epochs[:0])
        size_bytes = flush.file_bytes(block_format)
        if not (flush.tombstones.size and disk_budget.has_space_for_cleanup(size_bytes)):
            raise disk_full("--max-disk is reached")
        return flush, disk_budget.is_only_way_out(size_bytes)
