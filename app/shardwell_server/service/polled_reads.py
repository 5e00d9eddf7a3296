"""Runs reads that may outlast a request's timeout, while their clients poll for the result.

A poll repeats the request with the same read id. Unlike a write's outcome, a result is not kept for
retries, since it can be large: a read that the shard does not know simply runs again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from shardwell.protocol.errors import UnavailableError
from shardwell_server.shard.dedup import POLL_S

R = TypeVar("R")

_READS_MAX = 256  # running, waiting for a turn, or finished and not yet released


@dataclass
class _Read(Generic[R]):
    task: asyncio.Task[R]
    size_bytes: int
    expiry: asyncio.TimerHandle


class PolledReads(Generic[R]):
    """Reads of one kind, of which `at_once` run. One that is not polled for `idle_s` is dropped.

    A read outlives its requests, so their budget cannot limit it. Together the reads may hold
    `bytes_max`, which only a single one may exceed.
    """

    def __init__(self, at_once: int, idle_s: float, bytes_max: int) -> None:
        self._free_turns = asyncio.Semaphore(at_once)
        self._idle_s = idle_s
        self._bytes_max = bytes_max
        self._reads: dict[Hashable, _Read[R]] = {}  # the least recently polled first

    async def poll(self, read_id: Hashable, work: Callable[[], Awaitable[R]], size_bytes: int) -> R:
        """Start `work` unless this read is known. Return its result, or raise `still_running`."""
        if (read := self._reads.pop(read_id, None)) is None:
            self._make_room(size_bytes)
            task = asyncio.create_task(self._run(work))
        else:
            read.expiry.cancel()
            task = read.task
        expiry = asyncio.get_running_loop().call_later(self._idle_s, self.release, read_id)
        self._reads[read_id] = _Read(task, size_bytes, expiry)
        if not task.done():
            await asyncio.wait([task], timeout=POLL_S)
        if not task.done() or task.cancelled():
            detail = "the read is still running: send it again for the result"
            raise UnavailableError(detail, "still_running")
        if task.exception() is not None:
            self.release(read_id)
        return task.result()

    async def take(self, read_id: Hashable, work: Callable[[], Awaitable[R]], size_bytes: int) -> R:
        """Poll a read, and release it once it has a result."""
        result = await self.poll(read_id, work, size_bytes)
        self.release(read_id)
        return result

    def release(self, read_id: Hashable) -> None:
        """Forget a read, and stop it if it is still running."""
        if (read := self._reads.pop(read_id, None)) is not None:
            read.expiry.cancel()
            if not read.task.cancel() and not read.task.cancelled():
                read.task.exception()  # prevents the "exception was never retrieved" warning

    def _make_room(self, size_bytes: int) -> None:
        """Drop finished reads until another fits, or raise `busy`."""
        while self._reads and (
            len(self._reads) >= _READS_MAX
            or size_bytes + sum(read.size_bytes for read in self._reads.values()) > self._bytes_max
        ):
            finished = [read_id for read_id, read in self._reads.items() if read.task.done()]
            if not finished:
                raise UnavailableError("the shard has too many such reads unfinished", "busy")
            self.release(finished[0])

    async def _run(self, work: Callable[[], Awaitable[R]]) -> R:
        async with self._free_turns:
            return await work()
