"""Runs the compactions of all spilled tables, one at a time and the most urgent first.

`storage.lsm.compaction` decides which compactions are due. This module chooses among them, and
keeps them within the disk budget.
"""

import asyncio
import math
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import NamedTuple

from shardwell.protocol.errors import DiskFullError
from shardwell.runtime.threads import in_thread
from shardwell_server.shard.catalog import TableCatalog
from shardwell_server.shard.maintenance.cache_budget import CacheBudget
from shardwell_server.shard.maintenance.disk_budget import DiskBudget
from shardwell_server.storage.lsm.cache import RUNS_MAX, Compaction, LsmStore
from shardwell_server.storage.lsm.compaction import OVERDUE_RUNS, overdue_compactions
from shardwell_server.storage.lsm.folder import disk_full
from shardwell_server.storage.table import POSITIONS, Table

_WRITE_STALL_RUNS = 3 * RUNS_MAX  # in one slice
_BUSY_FOR_S = 1.0  # after a pull has missed
_PAUSE_PER_WORK = 6  # so that compaction takes a seventh of a busy disk's time
_OBSOLETE_SHARE_MAX = 0.4  # of the rows' bytes; beyond it, compaction does not pause
_SNAPSHOT_WAIT_S = 5
_SNAPSHOT_POLL_S = 0.05


class _CompactionJob(NamedTuple):
    table: Table
    cache: LsmStore
    compaction: Compaction


class Compactor:
    """Merges sorted runs, to bound read amplification and to free disk space.

    `expects_snapshots` returns whether snapshots are being taken, which is not so during recovery.
    `report_failure` receives the errors that are not raised to the caller.
    """

    def __init__(
        self,
        catalog: TableCatalog,
        cache_budget: CacheBudget,
        disk_budget: DiskBudget,
        expects_snapshots: Callable[[], bool],
        report_failure: Callable[[DiskFullError], None],
    ) -> None:
        self._catalog = catalog
        self._cache_budget = cache_budget
        self._disk_budget = disk_budget
        self._expects_snapshots = expects_snapshots
        self._report_failure = report_failure
        self._lock = asyncio.Lock()
        self._last_miss_at = self._paused_until = -math.inf

    @property
    def is_behind(self) -> bool:
        """True if a slice has so many runs that flushes must wait for compaction."""
        return self._cache_budget.sizes.runs_per_slice_max() > _WRITE_STALL_RUNS

    @property
    def backlog_bytes(self) -> int:
        """The size of the inputs of all compactions that are due."""
        return int(sum(job.compaction.key_slice.size_bytes() for job in self._due_jobs(False)))

    async def compact_next(self, *, is_disk_low: bool) -> bool:
        """Run the most urgent compaction, and return whether there was one that could run.

        With `is_disk_low`, run the one that may free the most space, even if it is not yet due.
        """
        if not (is_disk_low or self._cache_budget.sizes.due_stores()):
            return False
        priority = attrgetter("compaction.gain" if is_disk_low else "compaction.urgency")
        return await self._run(lambda: max(self._due_jobs(is_disk_low), key=priority, default=None))

    async def compact_in_background(self) -> bool:
        """Like `compact_next`, but leave most of the disk's time to pulls that need it.

        All slices grow alike, so they fall due together, and to merge them back to back would
        starve the pulls for as long as it takes to rewrite the table.
        """
        clock = asyncio.get_running_loop().time
        started_at = clock()
        is_disk_busy = started_at < self._last_miss_at + _BUSY_FOR_S
        if is_disk_busy and started_at < self._paused_until and not self._is_short_of_space():
            has_overdue = self._cache_budget.sizes.runs_per_slice_max() > OVERDUE_RUNS
            return has_overdue and await self._run(lambda: next(self._overdue_jobs(), None))
        has_compacted = await self.compact_next(is_disk_low=False)
        self._paused_until = clock() + _PAUSE_PER_WORK * (clock() - started_at)
        return has_compacted

    async def rewrite_all(self) -> None:
        """Compact every slice once, without the records that memory has newer ones for."""
        for cache, table in list(self._cache_budget.tables_by_cache.items()):
            position = 0
            while position < POSITIONS and cache in self._cache_budget.tables_by_cache:
                if (next_position := await self._rewrite_slice(table, cache, position)) is not None:
                    position = next_position
                elif not await self.wait_for_snapshot():
                    raise disk_full("--max-disk leaves no space to rewrite a part of a table")
                await self._disk_budget.delete_obsolete_files()

    def note_missed_pull(self) -> None:
        self._last_miss_at = asyncio.get_running_loop().time()

    async def free_disk_space(self) -> bool:
        """Compact once, or wait for a snapshot to release files. Return whether either happened.

        This never waits for a save, which can pin old files for a long time.
        """
        try:
            if not self._disk_budget.retained_bytes() and await self.compact_next(is_disk_low=True):
                return True
        except DiskFullError as error:
            self._report_failure(error)
        # Even if no file was retained above, another task's compaction may have ended since.
        return await self.wait_for_snapshot()

    async def wait_for_snapshot(self) -> bool:
        """Wait briefly for a snapshot to release compacted files, and return whether one did."""
        if not self._expects_snapshots():
            return False
        retained_bytes = self._disk_budget.retained_bytes()
        for _ in range(int(_SNAPSHOT_WAIT_S / _SNAPSHOT_POLL_S)):
            if not (retained_bytes and self._disk_budget.shortage()):
                break  # no snapshot is due
            await asyncio.sleep(_SNAPSHOT_POLL_S)
            if self._disk_budget.retained_bytes() < retained_bytes:
                await self._disk_budget.delete_obsolete_files()
                return True
        return False

    def _is_short_of_space(self) -> bool:
        """Return whether old records, or the space to compact a slice, have grown too large."""
        sizes, slice_bytes_max = self._cache_budget.sizes, 2 * self._cache_budget.slice_bytes_max
        is_wasteful = sizes.reclaimable_bytes() > _OBSOLETE_SHARE_MAX * sizes.compacted_bytes()
        return is_wasteful or sizes.slice_bytes_max() > slice_bytes_max

    def _overdue_jobs(self) -> Iterator[_CompactionJob]:
        for cache in self._cache_budget.sizes.due_stores():
            for compaction in overdue_compactions(cache.lsm_version):
                yield _CompactionJob(self._cache_budget.tables_by_cache[cache], cache, compaction)

    def _due_jobs(self, is_disk_low: bool) -> list[_CompactionJob]:
        sizes, jobs = self._cache_budget.sizes, list[_CompactionJob]()
        for cache in sizes.stores if is_disk_low else sizes.due_stores():
            table = self._cache_budget.tables_by_cache[cache]
            compactions = cache.compactions_to_free_disk() if is_disk_low else cache.due_compactions
            jobs += [_CompactionJob(table, cache, compaction) for compaction in compactions]
        return jobs

    async def _run(self, choose_job: Callable[[], _CompactionJob | None]) -> bool:
        """Choose a job once no other runs, and return whether there was one that had the space."""
        disk_budget = self._disk_budget
        async with self._lock:
            if (job := choose_job()) is None:
                return False
            output_bytes = job.compaction.output_bytes_max
            if not disk_budget.has_space_for_cleanup(output_bytes):
                return False
            with disk_budget.exemption(disk_budget.is_only_way_out(output_bytes)):
                await self._compact(*job)
            del job  # it pins the input files
            await disk_budget.delete_obsolete_files()
        return True

    async def _rewrite_slice(self, table: Table, cache: LsmStore, position: int) -> int | None:
        """Take one step of `rewrite_all`. Return where to go on, or None if space is short."""
        async with self._lock:
            async with self._catalog.locked(table):
                compaction = await in_thread(cache.purging_compaction, position)
            if compaction.key_slice.runs:
                output_bytes = compaction.output_bytes_max
                if not self._disk_budget.has_space_for_cleanup(output_bytes):
                    return None
                with self._disk_budget.exemption(self._disk_budget.is_only_way_out(output_bytes)):
                    if not await self._compact(table, cache, compaction):
                        return position
            return compaction.key_slice.positions.stop

    async def _compact(self, table: Table, cache: LsmStore, compaction: Compaction) -> bool:
        """Run a compaction. If its slice is too large for that, split it and return False."""
        is_too_large = compaction.key_slice.size_bytes() > self._cache_budget.slice_bytes_max
        if compaction.is_full and is_too_large and compaction.can_be_split:
            async with self._catalog.locked(table, writes=True):
                await in_thread(cache.split, compaction.key_slice.positions)
            return False
        try:
            run = await in_thread(cache.write_compaction, compaction)
        except DiskFullError as error:
            cache.plan_compactions()  # an input may have proved damaged, and is then left out
            await self._disk_budget.delete_partial_file(error)
            raise
        async with self._catalog.locked(table, writes=True):
            await in_thread(cache.finish_compaction, compaction, run)
        return True
