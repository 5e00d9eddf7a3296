"""Keeps a shard that spills within its memory and its disk: it sweeps caches, and merges runs.

Sweeps go round all tables at one pace, as a clock's hand does, so memory goes to the rows that are
used most, whichever table has them. Files are written between turns, while requests go on.
"""

import asyncio
import logging
import math
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from shardwell.protocol.errors import DiskFullError, MemoryLimitError, ShardwellError
from shardwell.protocol.replies import DiskUse
from shardwell.runtime.threads import in_thread
from shardwell_server.shard.disk_room import DiskRoom
from shardwell_server.tables.spill.cache import HOTTEST, RUNS_MAX, Cache, Flush, Merge
from shardwell_server.tables.spill.folder import RunFolder, no_room
from shardwell_server.tables.table import POSITIONS, Table

if TYPE_CHECKING:
    from shardwell_server.shard.shard import Shard

R = TypeVar("R")

_LOOK_EVERY_S = 0.05
_RETRY_AFTER_S = 1
_SNAPSHOT_WAIT_S = 5
_FILLED_SHARE = 0.9  # of the cache, beyond which rows leave before any request has to wait for it
_CACHE_SHARE_MIN = 1 / 8  # of the memory for rows
_LAPS_MAX = 5  # in which any row that is left alone cools
_STEP_BYTES_MIN, _SLICE_BYTES_MIN = 8 << 20, 32 << 20
_READS_TO_REPLAY_MAX = 1 << 20
_log = logging.getLogger("shardwell")


class Spilling(NamedTuple):
    """`cache_bytes` is for tests. Without it, the cache has what the shard's memory leaves."""

    disk_bytes: int | None = None
    cache_bytes: int | None = None


class Upkeep:
    def __init__(self, shard: "Shard", folder: RunFolder, settings: Spilling) -> None:
        self.folder = folder
        self.room = DiskRoom(
            folder, lambda: (c for _, c in self._caches()), lambda: self.step_bytes
        )
        self.on_failure: Callable[[str], None] = lambda code: None
        self._shard = shard
        self._settings = settings
        self._sweeping, self._merging = asyncio.Lock(), asyncio.Lock()
        self._laps = 0
        self._is_running = False
        self._sweep_failure: tuple[str, str] | None = None  # its detail and code
        self._complaint = ""

    # Memory.

    @property
    def cached_bytes(self) -> int:
        return sum(cache.cached_bytes for _, cache in self._caches())

    @property
    def cache_bytes_max(self) -> int:
        if self._settings.cache_bytes is not None:
            return self._settings.cache_bytes
        return max(self._unfixed_bytes(), int(_CACHE_SHARE_MIN * self._shard.memory.rows_bytes))

    @property
    def step_bytes(self) -> int:
        """Of rows that move at a time."""
        return self._within_disk(max(_STEP_BYTES_MIN, self._planned_bytes // 512), 64)

    async def settle(self) -> None:
        """After rows have come into memory. What fails here is for a later write to report."""
        try:
            await self.shrink_to(self._target_bytes(1))
            if self.room.lack():
                await self._reclaim()
            elif not self._is_running:  # as in a recovery
                await self._merge(is_pressed=False)
        except DiskFullError as error:
            self._complain(error)

    async def shrink_to(self, size_bytes: int) -> None:
        first_lap, self._sweep_failure = self._laps, None
        while self.cached_bytes > size_bytes:
            try:
                async with self._sweeping:
                    heat_max = HOTTEST if self._laps > first_lap + _LAPS_MAX else 0
                    if self.cached_bytes <= size_bytes or not await self._sweep_next(heat_max):
                        return
            except DiskFullError as error:
                await self._clear_up_after(error)
                if error.code != "disk_full" or not await self._free_some():
                    self._sweep_failure = error.detail, error.code
                    raise
            if any(cache.tiers.most_runs > 3 * RUNS_MAX for _, cache in self._caches()):
                await self._merge(is_pressed=False)  # merges are behind, so writes wait for them

    @property
    def is_stuck(self) -> bool:
        """Whether the cache is full, and its rows cannot leave."""
        return self._sweep_failure is not None and self.cached_bytes > self.cache_bytes_max

    def refusal(self) -> ShardwellError | None:
        """Why it takes no more rows, if it does not."""
        if self._sweep_failure is not None and self.is_stuck:
            return DiskFullError(*self._sweep_failure)
        if cause := self.room.lasting_lack():
            return no_room(cause)
        if self._unfixed_bytes() < _CACHE_SHARE_MIN * self._shard.memory.rows_bytes:
            return MemoryLimitError(
                "its dense tables and the index of its rows on disk leave too little memory for a "
                "cache. It still serves pulls, saves and deletes. Add memory or shards"
            )
        return None

    # The disk.

    def wants_snapshot(self, log_bytes: int) -> bool:
        """One frees the files that only the last still lists, and spares a restart its reads.

        It also replaces one that has all rows in it, as a new backup's does.
        """
        retained, cached = self.room.retained_bytes(), self.cached_bytes
        written = self.folder.written_bytes - self.folder.snapshot_at_bytes
        return (
            (not self.folder.kept and written > self.cache_bytes_max)
            or retained > max(cached, (self.folder.used_bytes - retained) // 8)
            or bool(retained and (self._sweep_failure or self.room.lack()))
            or (self.folder.blocks_read > _READS_TO_REPLAY_MAX and log_bytes > cached)
        )

    def describe(self, keys_missed: int) -> DiskUse:
        caches = [cache for _, cache in self._caches()]
        return DiskUse(
            rows_in_memory=sum(cache.count for cache in caches),
            rows_on_disk=sum(cache.cold_rows for cache in caches),
            cache_bytes=self.cached_bytes,
            cache_limit_bytes=self.cache_bytes_max,
            keys_missed=keys_missed,
            used_bytes=self.folder.used_bytes,
            limit_bytes=self._settings.disk_bytes,
            written_bytes=self.folder.written_bytes,
            backlog_bytes=int(sum(each.part.size_bytes() for c in caches for each in c.merges_due)),
            refusal=refusal.detail if (refusal := self.refusal()) else None,
        )

    async def run(self) -> None:
        """Until it is cancelled."""
        self._is_running = True
        async with asyncio.TaskGroup() as tasks:
            for work in (self._sweep_ahead, self._merge_ahead):
                tasks.create_task(self._repeat(work))

    async def _repeat(self, work: Callable[[], Awaitable[bool]]) -> None:
        while True:
            try:
                await asyncio.sleep(0 if await work() else _LOOK_EVERY_S)
            except DiskFullError as error:
                self._complain(error)
                await asyncio.sleep(_RETRY_AFTER_S)

    async def _sweep_ahead(self) -> bool:
        await self.shrink_to(self._target_bytes(_FILLED_SHARE))
        return False

    async def _merge_ahead(self) -> bool:
        await self.room.tidy()
        return await (self._reclaim() if self.room.lack() else self._merge(is_pressed=False))

    def _tables(self) -> Iterable[Table]:
        shard = self._shard
        return dict.fromkeys([*shard.tables.values(), *shard.staged.values(), *shard.also_served()])

    def _caches(self) -> Iterator[tuple[Table, Cache]]:
        return ((table, cache) for table in self._tables() for cache in table.caches)

    @property
    def _planned_bytes(self) -> int:
        return self._settings.cache_bytes or self._shard.memory.rows_bytes

    def _within_disk(self, size_bytes: int, parts: int) -> int:
        """So that a small disk is not all set aside for the work on it."""
        return int(min(size_bytes, (self._settings.disk_bytes or math.inf) / parts))

    def _unfixed_bytes(self) -> int:
        fixed = sum(table.nbytes for table in self._tables() if not table.caches)
        return self._shard.memory.rows_bytes - fixed - sum(c.fixed_bytes for _, c in self._caches())

    def _target_bytes(self, share: float) -> int:
        """The cache also gives way to whatever else has grown."""
        target = int(share * self.cache_bytes_max)
        excess = self._shard.memory.excess_bytes()
        return min(target, max(0, self.cached_bytes - excess)) if excess else target

    async def _sweep_next(self, heat_max: int) -> bool:
        filled = [each for each in self._caches() if each[1].count or each[1].gone.count]
        if not filled:
            return False
        if all(cache.hand == POSITIONS for _, cache in filled):
            self._laps += 1
            for _, cache in self._caches():
                cache.hand = 0
        await self._sweep(*min(filled, key=lambda each: each[1].hand), heat_max)
        return True

    async def _sweep(self, table: Table, cache: Cache, heat_max: int) -> None:
        step_bytes = self.step_bytes
        flush = await self._in_turn(table, lambda: cache.sweep(step_bytes, heat_max))
        if flush is not None:
            flush = await self._fitted(flush)
            run = await in_thread(flush.write, cache.tiers)
            await self._in_turn(table, lambda: cache.finish_flush(flush, run))
            await self.room.tidy()

    async def _merge(self, *, is_pressed: bool) -> bool:
        """The most urgent one, if any is due."""
        if not (is_pressed or any(cache.merges_due for _, cache in self._caches())):
            return False
        async with self._merging:
            due = [
                (table, cache, merge)
                for table, cache in self._caches()
                for merge in (cache.merges_under_pressure() if is_pressed else cache.merges_due)
            ]
            if not due or self.room.holds_up_merges():
                return False
            chosen = max(due, key=lambda each: each[2].gain if is_pressed else each[2].urgency)
            due.clear()
            await self._carry_out(*chosen)
            del chosen  # so that the merged files can go
            await self.room.tidy()
        return True

    async def _carry_out(self, table: Table, cache: Cache, merge: Merge) -> None:
        slice_bytes = self._within_disk(max(_SLICE_BYTES_MIN, self._planned_bytes // 2), 16)
        if merge.is_whole and merge.part.size_bytes() > slice_bytes and merge.can_be_split:
            await self._in_turn(table, lambda: cache.split(merge.part.positions))
            return
        try:
            run = await in_thread(cache.write_merge, merge)
        except DiskFullError as error:
            cache.plan_merges()  # around a run that has proved damaged
            await self._clear_up_after(error)
            raise
        await self._in_turn(table, lambda: cache.finish_merge(merge, run))

    async def _fitted(self, flush: Flush) -> Flush:
        """--max-disk holds back neither tombstones nor the rows that there is no memory for."""
        rows_bytes = flush.rows.nbytes
        while not self.room.could_merge_after(rows_bytes) and await self._free_some():
            pass
        if not self.room.passes_limit(rows_bytes) or (
            self._shard.memory.excess_bytes() and not self.room.holds_up_merges()
        ):
            return flush
        if not flush.gone.size:
            raise no_room("--max-disk is reached")
        return flush._replace(rows=flush.rows[:0], stamps=flush.stamps[:0])

    async def _reclaim(self) -> bool:
        """One step towards room on disk, if there is enough to gain."""
        if self.room.retained_bytes():
            return await self._until_snapshot()
        if not self.room.is_worth_merging():
            return False
        async with self._sweeping:
            for table, cache in [each for each in self._caches() if each[1].gone.count]:
                cache.hand = 0
                while cache.hand < POSITIONS and not self.room.holds_up_merges():
                    await self._sweep(table, cache, -1)
        return await self._merge(is_pressed=True)

    async def _free_some(self) -> bool:
        """It waits for a snapshot, but not for a save, which may keep old files for long."""
        try:
            if not self.room.retained_bytes() and await self._merge(is_pressed=True):
                return True
        except DiskFullError as error:
            self._complain(error)
        return await self._until_snapshot()  # perhaps after another's merge

    async def _until_snapshot(self) -> bool:
        retained = self.room.retained_bytes()
        for _ in range(int(_SNAPSHOT_WAIT_S / _LOOK_EVERY_S) if self._is_running else 0):
            if not (retained and self.room.lack()):  # or none would be taken
                break
            await asyncio.sleep(_LOOK_EVERY_S)
            if self.room.retained_bytes() < retained:
                await self.room.tidy()
                return True
        return False

    async def _clear_up_after(self, error: DiskFullError) -> None:
        """Its frames refer to the file that was begun, which would keep that on the disk."""
        traceback.clear_frames(error.__traceback__)
        await self.room.tidy()

    async def _in_turn(self, table: Table, work: Callable[[], R]) -> R:
        async with self._shard.turn_at(table, writes=True):
            return await in_thread(work)

    def _complain(self, error: ShardwellError) -> None:
        self.on_failure(error.code)
        if error.detail != self._complaint:
            _log.error("%s", error)
        self._complaint = error.detail
