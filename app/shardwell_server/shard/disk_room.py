"""How much room a shard that spills has on disk, and how much of it must stay free.

Only a merge frees room, and it needs room first. What it frees is then still listed by the last
snapshot, and perhaps read by a save, so it comes back only later.
"""

import math
from collections.abc import Callable, Iterable

from shardwell.runtime.threads import in_thread
from shardwell_server.tables.spill.cache import Cache
from shardwell_server.tables.spill.folder import RunFile, RunFolder

_LOG_BYTES_MIN = 16 << 20  # of the disk that rows leave free


class DiskRoom:
    """`step_bytes` gives the size of a flush."""

    def __init__(
        self,
        folder: RunFolder,
        caches: Callable[[], Iterable[Cache]],
        step_bytes: Callable[[], int],
    ) -> None:
        self._folder = folder
        self._caches = caches
        self._step_bytes = step_bytes
        self._free_bytes = math.inf

    async def tidy(self) -> None:
        """Delete the files that nothing needs, and see what that leaves free."""

        def tidy() -> int:
            self._folder.delete_unused()
            return self._folder.disk.free_bytes()

        self._free_bytes = await in_thread(tidy)

    def files(self) -> frozenset[RunFile]:
        return frozenset[RunFile]().union(*(cache.tiers.files for cache in self._caches()))

    def retained_bytes(self) -> int:
        """Of the files that a snapshot would free."""
        folder = self._folder
        return sum(file.size_bytes for file in (folder.kept | folder.listed) - self.files())

    def lack(self) -> str | None:
        """Why it has too little just now, if it has."""
        return self._lack_of(self._working_bytes())

    def lasting_lack(self) -> str | None:
        """One that no merge mends. The cache's rows count too, since a shrink writes them all."""
        if (cause := self.lack()) and not (self.is_worth_merging() or self.retained_bytes()):
            return cause
        # An eighth more for those, as they have no slices yet to size the merges by.
        needed = sum(cache.merged_bytes + cache.cached_bytes // 8 for cache in self._caches())
        return self._lack_of(needed + self._working_bytes() - self._folder.used_bytes)

    def could_merge_after(self, flush_bytes: int) -> bool:
        return not self._lack_of(2 * flush_bytes + self._merge_bytes())

    def passes_limit(self, more_bytes: int) -> bool:
        return self._folder.used_bytes + more_bytes > self._folder.limit_bytes

    def holds_up_merges(self) -> bool:
        """A merge may pass --max-disk, but not while what an earlier one freed is still there."""
        if not self.passes_limit(self._merge_bytes()):
            return False
        old_bytes = self._folder.used_bytes - sum(file.size_bytes for file in self.files())
        return old_bytes > self._step_bytes()

    def is_worth_merging(self) -> bool:
        return sum(cache.stale_bytes for cache in self._caches()) > self._working_bytes() / 8

    def _merge_bytes(self) -> int:
        """At most, before a merge frees any."""
        return max((cache.tiers.largest_bytes for cache in self._caches()), default=0)

    def _working_bytes(self) -> int:
        """For the flushes and merges that a delete or a shrink brings."""
        return 2 * (self._step_bytes() + self._merge_bytes())

    def _lack_of(self, size_bytes: int) -> str | None:
        if self.passes_limit(size_bytes):
            return "it is near --max-disk"
        snapshot_bytes = sum(cache.cached_bytes for cache in self._caches())
        if self._free_bytes < size_bytes + snapshot_bytes + _LOG_BYTES_MIN:
            return "the disk is nearly full"
        return None
