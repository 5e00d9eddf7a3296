"""Gives requests their turns at one table."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import TypeVar

from shardwell.protocol.errors import UnavailableError
from shardwell.runtime.threads import by_size
from shardwell_server.tables.table import Table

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
        asked = time.perf_counter()
        await take_turn(self._lock, f"table {self.table.spec.name!r}", patient=patient)
        started = time.perf_counter()
        try:
            return await by_size(work_bytes, work, self.table)
        finally:
            self._lock.release()
            self.seconds["queue"] += started - asked
            self.seconds[phase] += time.perf_counter() - started

    async def steps(self, phase: str, walk: Iterator[Callable[[], R]]) -> AsyncIterator[R]:
        """Take a walk of the table. Other requests run between its steps."""
        for step in walk:
            yield await self.run(phase, LARGE, partial(_call, step), patient=True)


async def take_turn(lock: asyncio.Lock, what: str, *, patient: bool) -> None:
    """Turns are in order of arrival. Unless `patient`, a long wait ends in a refusal."""
    if patient or not lock.locked():
        await lock.acquire()
        return
    try:
        async with asyncio.timeout(_QUEUE_WAIT_MAX_S):
            await lock.acquire()
    except TimeoutError:
        detail = f"{what} has had a queue for {_QUEUE_WAIT_MAX_S:g} s"
        raise UnavailableError(detail, "busy") from None


def _call(step: Callable[[], R], _: Table) -> R:
    return step()
