"""`WriteBack`, which sends a cache's dirty rows to the shards."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from shardwell.cache.arena import RowArena
from shardwell.cache.stats import CacheStats
from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import ShardwellError

WriteRows = Callable[[NDArray[np.int64], NDArray[np.uint64], Floats], Awaitable[None]]

PERIOD_S = 0.9  # from the start of one sweep to the next, which leaves time for the write itself
LAG_MAX_S = 3.0  # training waits while an older step is unwritten
_WRITES_IN_FLIGHT = 2  # so that the shards work on one while they sync the other


class WriteBack:
    """Writes an arena's dirty rows in *sweeps*, a part of `part_bytes` at a time.

    Training goes on during a sweep, so each row is as of the end of some step, but not all of the
    same one. Sweeps never overlap, so a row's writes arrive in order.

    The trainer counts its `steps` here, and the shards have all those up to `written_steps`.
    """

    def __init__(
        self, arena: RowArena, write: WriteRows, part_bytes: int, stats: CacheStats
    ) -> None:
        self.arena = arena
        self.steps = self.written_steps = 0
        self._needs_room = asyncio.Event()
        self._write = write
        self._part_bytes = part_bytes
        self._stats = stats
        self._turn = asyncio.Lock()
        self._written_at = time.monotonic()  # every step before this time is on the shards

    @property
    def is_behind(self) -> bool:
        """Whether the next step must wait. After a failure it must, so that it meets the error."""
        return time.monotonic() - self._written_at > LAG_MAX_S

    async def run(self) -> None:
        """Sweep periodically and on demand, until cancelled."""
        next_sweep = time.monotonic() + PERIOD_S
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(next_sweep - time.monotonic()):
                    await self._needs_room.wait()
            self._needs_room.clear()
            with suppress(ShardwellError):
                if time.monotonic() < next_sweep:
                    await self.make_room()
                else:
                    next_sweep = time.monotonic() + PERIOD_S
                    await self.flush()

    async def flush(self) -> None:
        """Return once the shards have every step so far."""
        steps = self.steps
        async with self._turn:
            # An idle cache has nothing to write, but must still note that it is not behind.
            if self.written_steps < steps or self.written_steps == self.steps:
                await self._write_all()

    async def catch_up(self) -> None:
        async with self._turn:
            if self.is_behind:
                await self._write_all()

    async def make_room(self) -> None:
        """Write the rows that are next to be evicted. Hot ones would only be dirty again."""
        async with self._turn:
            await self._sweep(is_cold_only=True)

    async def make_room_soon(self) -> None:
        self._needs_room.set()

    async def _write_all(self) -> None:
        with self.arena.rows_lock:
            started, steps = time.monotonic(), self.steps
        if self.written_steps < steps:
            await self._sweep(is_cold_only=False)
        self._written_at, self.written_steps = started, steps

    async def _sweep(self, *, is_cold_only: bool) -> None:
        arena = self.arena
        start: int | None = 0

        async def write_parts() -> None:
            nonlocal start
            while start is not None:
                offsets, start = arena.take_dirty(
                    start, self._part_bytes, is_cold_only=is_cold_only
                )
                try:
                    await self._write_part(arena, offsets)
                except BaseException:
                    start, self._written_at = None, -math.inf
                    arena.finish_write(offsets, has_failed=True)
                    raise
                arena.finish_write(offsets, has_failed=False)

        writers = [write_parts() for _ in range(_WRITES_IN_FLIGHT)]
        for failure in await asyncio.gather(*writers, return_exceptions=True):
            if failure is not None:
                raise failure

    async def _write_part(self, arena: RowArena, offsets: NDArray[np.int64]) -> None:
        if offsets.size:
            rows = arena.copy_rows(batch := arena.batch_of(offsets))
            await self._write(batch.sizes, batch.keys, rows)
            self._stats.rows_written += batch.keys.size
            self._stats.bytes_written += rows.nbytes + batch.keys.nbytes
