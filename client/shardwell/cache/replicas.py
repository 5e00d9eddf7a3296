"""The caches of data-parallel ranks, which all apply the same gradients to their own copies.

Only rank 0, the *writer*, writes rows back. The other ranks, its *followers*, keep a changed row
until the writer reports that the shards have its step. The ranks meet in each step, after they have
fetched its rows and before any applies it. A row that a rank lacks is therefore current on the
shards: it misses no step that the rank has applied, and has none that the rank has yet to apply.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, Literal, Protocol

import numpy as np

from shardwell.cache.arena import RowArena
from shardwell.cache.fetching import ReadRows
from shardwell.cache.row_cache import ClientLoop, Reservation, RowCache
from shardwell.cache.stats import CacheStats
from shardwell.cache.write_back import WriteBack
from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import GroupError, ShardwellError
from shardwell.runtime.jit import Ints, Keys
from shardwell.tables.planner import Planner

# How many steps the shards have, and how many a follower is waiting for. Both start at 0.
StepCount = Literal["written", "wanted"]

_POLL_S = 0.005


class CacheGroup(Protocol):
    """What the ranks' caches share. Any thread may use the counts, whatever other ranks are doing.

    `get` and `set` raise a `GroupError` once the group has ended.
    """

    job: str

    def meet(self) -> None:
        """Wait for every rank."""

    def get(self, count: StepCount) -> int: ...

    def set(self, count: StepCount, steps: int) -> None: ...


class _Replica(RowCache):
    def __init__(
        self,
        thread: ClientLoop,
        planner: Planner,
        names: Sequence[str],
        size_bytes: int,
        stats: CacheStats,
        group: CacheGroup,
    ) -> None:
        self._group = group
        super().__init__(thread, planner, names, size_bytes, stats, group.job)


class WriterCache(_Replica):
    def _update(self, reservation: Reservation, try_to_update: Callable[[RowArena], bool]) -> None:
        self._resolve(reservation)
        self._group.meet()
        super()._update(reservation, try_to_update)

    def _new_write_back(self) -> WriteBack:
        write_back = _ReportedWriteBack(
            self._fetcher.arena, self.lease.write, self._part_bytes, self._stats
        )
        write_back.group = self._group
        return write_back


class _ReportedWriteBack(WriteBack):
    group: CacheGroup

    async def run(self) -> None:
        await asyncio.gather(super().run(), self._serve_followers())

    async def make_room(self) -> None:
        await self.flush()  # followers can count only on complete sweeps

    async def _serve_followers(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            with suppress(ShardwellError):
                if self.written_steps < self.steps and self.written_steps < self.group.get(
                    "wanted"
                ):
                    await self.flush()

    async def _write_all(self) -> None:
        before = self.written_steps
        await super()._write_all()
        if self.written_steps > before:
            with suppress(GroupError):  # then no follower is left to tell
                self.group.set("written", self.written_steps)


class FollowerCache(_Replica):
    _applied_steps = 0

    def close(self) -> None:
        self._write_back.written_steps = self._write_back.steps  # the writer may already be gone
        super().close()

    def _update(self, reservation: Reservation, try_to_update: Callable[[RowArena], bool]) -> None:
        arena = self._resolve(reservation)
        self._group.meet()
        self._applied_steps += 1
        if not try_to_update(arena):
            # After a recall, rows from the shards may or may not have this step already.
            with self._updating:
                self._write_back.steps += 1
                self._replace_arena()

    def _new_reader(self) -> ReadRows:
        """Return a read that waits until the shards have the steps in the rows forgotten."""
        missing_steps = self._applied_steps

        async def read(sizes: Ints, keys: Keys) -> Floats:
            nonlocal missing_steps
            if missing_steps:
                self._group.set("wanted", missing_steps)
                await self._until_written(missing_steps)
                missing_steps = 0
            return await self.lease.read(sizes, keys)

        return read

    def _new_write_back(self) -> WriteBack:
        write_back = _AwaitedWriteBack(
            self._fetcher.arena, self.lease.write, self._part_bytes, self._stats
        )
        write_back.until_written = self._until_written
        return write_back

    async def _write_everything(self, forget: bool) -> None:
        if forget:
            with self._updating:
                self._replace_arena()

    def _wait_for_writes(self, work: Coroutine[Any, Any, None]) -> None:
        with suppress(GroupError):
            self._group.set("wanted", self._write_back.steps)
        super()._wait_for_writes(work)

    async def _until_written(self, steps: int) -> None:
        with suppress(GroupError):  # the writer's process has ended, so no more will be written
            while self._group.get("written") < steps:
                self.lease.check()
                await asyncio.sleep(_POLL_S)


class _AwaitedWriteBack(WriteBack):
    """Writes nothing, but keeps the dirty rows until the writer has written them."""

    until_written: Callable[[int], Coroutine[Any, Any, None]]

    async def _sweep(self, *, is_cold_only: bool) -> None:
        arena, taken = self.arena, [np.empty(0, np.int64)]
        start: int | None = 0
        while start is not None:
            offsets, start = arena.take_dirty(start, self._part_bytes, is_cold_only=False)
            taken.append(offsets.copy())
        has_failed = True
        try:
            await self.until_written(self.steps)
            has_failed = False
        finally:
            arena.finish_write(np.concatenate(taken), has_failed=has_failed)
