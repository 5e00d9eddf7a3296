"""Disk space accounting for a spilling shard: how much is left, and how much must stay free.

Only compaction frees space, and it must write its output before it can drop its inputs. Even then
the inputs stay on disk until the next snapshot, and for as long as a save reads them. The budget
therefore keeps working space free, so that a full shard can still delete rows and compact.

The folder refuses any write beyond --max-disk. The only exemptions are for a folder that has no
working space even without obsolete files, as after the limit was lowered, and for log replay.
"""

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from shardwell.protocol.errors import DiskFullError
from shardwell.runtime.threads import in_thread
from shardwell_server.shard.maintenance.cache_budget import CacheBudget
from shardwell_server.storage.lsm.compaction import output_bytes_max
from shardwell_server.storage.lsm.folder import RunFile, RunFolder

_LOG_BYTES_MIN = 16 << 20  # always left free for the write-ahead log


class DiskBudget:
    """Checks planned writes against --max-disk and against the free space last measured."""

    def __init__(self, folder: RunFolder, cache_budget: CacheBudget) -> None:
        self.is_replaying = True  # until the shard has started
        self._folder = folder
        self._cache_budget = cache_budget
        self._free_bytes = math.inf
        self._log_bytes = 0  # at the time when `_free_bytes` was measured

    async def delete_obsolete_files(self) -> None:
        """Delete the files that nothing refers to, and measure the free space again."""
        folder = self._folder

        def delete_and_measure() -> tuple[int, int]:
            folder.delete_unused()
            log_bytes = folder.log_bytes()  # a snapshot may truncate the log meanwhile
            return folder.disk.free_bytes(), max(log_bytes, folder.log_bytes())

        self._free_bytes, self._log_bytes = await in_thread(delete_and_measure)

    async def delete_partial_file(self, error: DiskFullError) -> None:
        """Delete the output of a failed write, which the error's traceback would keep alive."""
        traceback.clear_frames(error.__traceback__)
        await self.delete_obsolete_files()

    def live_files(self) -> frozenset[RunFile]:
        """Return the files of every table's current version."""
        file_sets = (cache.lsm_version.files for cache in self._cache_budget.tables_by_cache)
        return frozenset[RunFile]().union(*file_sets)

    def retained_bytes(self) -> int:
        """Return the size of the files that only a snapshot pins, which the next one frees."""
        folder, sizes = self._folder, self._cache_budget.sizes
        if folder.used_bytes == sizes.file_bytes():
            return 0
        pinned_files = folder.snapshot_files | folder.pending_snapshot_files
        return sum(
            file.size_bytes for file in pinned_files if file.number not in sizes.file_numbers
        )

    def shortage(self) -> str | None:
        """Return why there is too little working space right now, or None if there is enough."""
        return self._shortage_for(self.working_bytes())

    def permanent_shortage(self) -> str | None:
        """Return the cause of a shortage that no compaction or snapshot can end, or None.

        Cached rows count as if they were on disk, because shrinking a table rewrites all of them.
        """
        if (cause := self.shortage()) and not (self.is_worth_compacting() or self.retained_bytes()):
            return cause
        sizes = self._cache_budget.sizes
        # Cached rows are in no slice's size yet, so allow an eighth more for compacting them.
        needed_bytes = sizes.compacted_bytes() + sizes.cached_bytes() // 8
        return self._shortage_for(needed_bytes + self.working_bytes() - self._folder.used_bytes)

    def is_worth_compacting(self) -> bool:
        return self._cache_budget.sizes.reclaimable_bytes() > self.working_bytes() / 8

    def working_bytes(self) -> int:
        """Return the space kept free for the flushes and compactions of a delete or a shrink."""
        return 2 * self._cleanup_bytes() + self._cache_budget.step_bytes

    # Whether one file may be written now.

    def could_compact_after(self, flush_bytes: int) -> bool:
        """Return whether a flush of this size would leave enough space for any compaction."""
        return not self._shortage_for(2 * flush_bytes + self._cleanup_bytes())

    def has_space_for_rows(self, flush_bytes: int) -> bool:
        """Return whether a flush fits, and leaves space to compact once obsolete files are gone."""
        needed_bytes = 2 * flush_bytes + self._cleanup_bytes()  # its slice grows by as much
        fits_later = self._live_bytes + needed_bytes <= self._folder.limit_bytes
        return fits_later and not self._exceeds_limit(flush_bytes)

    def has_space_for_cleanup(self, size_bytes: int) -> bool:
        """Return whether a compaction or a flush of tombstones may write this much."""
        return not self._exceeds_limit(size_bytes) or self.is_only_way_out(size_bytes)

    def is_only_way_out(self, size_bytes: int) -> bool:
        """Return whether a write exceeds --max-disk, and waiting for deletions would not help."""
        obsolete_bytes = self._folder.used_bytes - self._live_bytes
        exceeds_limit = self._live_bytes + size_bytes > self._folder.limit_bytes
        return exceeds_limit and obsolete_bytes <= self._cache_budget.step_bytes

    @contextmanager
    def exemption(self, is_exempt: bool) -> Iterator[None]:
        """Let the block's write exceed --max-disk, if it `is_exempt`."""
        self._folder.exempt_writes += is_exempt
        try:
            yield
        finally:
            self._folder.exempt_writes -= is_exempt

    @property
    def _live_bytes(self) -> int:
        return self._cache_budget.sizes.file_bytes()

    def _exceeds_limit(self, more_bytes: int) -> bool:
        return self._folder.used_bytes + more_bytes > self._folder.limit_bytes

    def _cleanup_bytes(self) -> int:
        """Return the most that must be written to free any space: tombstones, and a compaction."""
        budget = self._cache_budget
        return budget.step_bytes + output_bytes_max(budget.sizes.slice_bytes_max())

    def _shortage_for(self, size_bytes: int) -> str | None:
        if self._exceeds_limit(size_bytes):
            return "its files are near --max-disk"
        # The log gives way: its budget has it truncated before it takes the space counted here.
        available_bytes = self._free_bytes + self._log_bytes - _LOG_BYTES_MIN
        snapshot_bytes = self._cache_budget.used_bytes  # a snapshot may copy every cached row
        if available_bytes < size_bytes + snapshot_bytes:
            return "the disk is nearly full"
        return None
