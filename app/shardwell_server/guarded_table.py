"""Gives requests their turns at one table."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

from shardwell.protocol.errors import UnavailableError
from shardwell.runtime.threads import by_size
from shardwell_server.tables.table import Reader, Table

R = TypeVar("R")

LARGE = 1 << 62  # work that always leaves the event loop
_QUEUE_WAIT_MAX_S = 5.0


class GuardedTable:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._lock = asyncio.Lock()

    async def run(
        self, phase: str, work_bytes: int, work: Callable[[Table], R], *, patient: bool = False
    ) -> R:
        """Turns are in order of arrival. Unless `patient`, a long wait ends in a refusal."""
        asked = time.perf_counter()
        try:
            async with asyncio.timeout(None if patient else _QUEUE_WAIT_MAX_S):
                await self._lock.acquire()
        except TimeoutError:
            raise UnavailableError(
                f"table {self.table.spec.name!r} has had a queue for {_QUEUE_WAIT_MAX_S:g} s",
                "busy",
            ) from None
        started = time.perf_counter()
        try:
            return await by_size(work_bytes, work, self.table)
        finally:
            self.seconds["queue"] += started - asked
            self.seconds[phase] += time.perf_counter() - started
            self._lock.release()

    async def walk(self, phase: str, read: Reader[R]) -> AsyncIterator[R]:
        """Every key that is here now, a chunk at a time. Other requests run in between."""
        for step in await self.run(phase, 0, lambda table: table.walk(read), patient=True):
            yield await self.run(phase, LARGE, partial(_call, step), patient=True)


def _call(step: Callable[[], R], _: Table) -> R:
    return step()
