"""Runs reads that may outlast a request's timeout, while their clients poll for the result.

A poll repeats the request with the same read id. Unlike a write's outcome, a result is not kept for
retries, since it can be large: a read that the shard does not know simply runs again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from shardwell.protocol.errors import UnavailableError
from shardwell_server.shard.dedup import POLL_S

R = TypeVar("R")

_READS_MAX = 256  # running, waiting for a turn, or finished and not yet released


class PolledReads(Generic[R]):
    """Reads of one kind, of which `at_once` run. One that is not polled for `idle_s` is dropped."""

    def __init__(self, at_once: int, idle_s: float) -> None:
        self._free_turns = asyncio.Semaphore(at_once)
        self._idle_s = idle_s
        self._tasks: dict[Hashable, asyncio.Task[R]] = {}
        self._timers: dict[Hashable, asyncio.TimerHandle] = {}

    async def poll(self, read_id: Hashable, work: Callable[[], Awaitable[R]]) -> R:
        """Start `work` unless this read is known. Return its result, or raise `still_running`."""
        if (task := self._tasks.get(read_id)) is None:
            if len(self._tasks) >= _READS_MAX:
                raise UnavailableError(f"the shard has {_READS_MAX} such reads unfinished", "busy")
            task = self._tasks[read_id] = asyncio.create_task(self._run(work))
        else:
            self._timers[read_id].cancel()
        loop = asyncio.get_running_loop()
        self._timers[read_id] = loop.call_later(self._idle_s, self.release, read_id)
        if not task.done():
            await asyncio.wait([task], timeout=POLL_S)
        if not task.done() or task.cancelled():
            detail = "the read is still running: send it again for the result"
            raise UnavailableError(detail, "still_running")
        if task.exception() is not None:
            self.release(read_id)
        return task.result()

    async def take(self, read_id: Hashable, work: Callable[[], Awaitable[R]]) -> R:
        """Poll a read, and release it once it has a result."""
        result = await self.poll(read_id, work)
        self.release(read_id)
        return result

    def release(self, read_id: Hashable) -> None:
        """Forget a read, and stop it if it is still running."""
        if (task := self._tasks.pop(read_id, None)) is not None:
            self._timers.pop(read_id).cancel()
            if not task.cancel() and not task.cancelled():
                task.exception()  # prevents the "exception was never retrieved" warning

    async def _run(self, work: Callable[[], Awaitable[R]]) -> R:
        async with self._free_turns:
            return await work()
