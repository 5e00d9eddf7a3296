"""The rendezvous behind barriers and sync steps: every rank contributes, and all get one result."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from shardwell.protocol.replies import BarrierResult
from shardwell_server.shard.dedup import POLL_S, ResultFuture, start_capturing_errors, unwrap

T = TypeVar("T")
# Stores metadata under a key in the write-ahead log, so that it survives a restart.
Persist = Callable[[str, dict[str, Any]], Awaitable[None]]


async def wait_one_poll(waiting: Awaitable[object]) -> None:
    """Wait for at most one long-poll interval. The client then sends its request again."""
    with suppress(TimeoutError):
        async with asyncio.timeout(POLL_S):
            await waiting


class Round(Generic[T]):
    """Collects one contribution per rank, then calls `complete` once with all of them."""

    def __init__(self, complete: Callable[[dict[int, T]], Awaitable[BarrierResult]]) -> None:
        self.contributions: dict[int, T] = {}
        self._complete = complete
        self._outcome: ResultFuture | None = None
        self._is_full = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self._outcome is None

    @property
    def is_completing(self) -> bool:
        return self._outcome is not None and not self._outcome.done()

    def missing(self, expected: list[int]) -> list[int]:
        return [rank for rank in expected if rank not in self.contributions] if self.is_open else []

    def close_if_full(self, expected: list[int]) -> bool:
        """Start completing if all expected ranks have contributed. Return whether it is closed."""
        if self.is_open and self.contributions and not self.missing(expected):
            in_order, self.contributions = dict(sorted(self.contributions.items())), {}
            self._outcome = start_capturing_errors(lambda: self._complete(in_order))
            self._is_full.set()
        return not self.is_open

    async def wait_one_poll(self) -> None:
        await wait_one_poll(self._is_full.wait())

    async def result(self) -> BarrierResult:
        assert self._outcome is not None
        result = unwrap(await asyncio.shield(self._outcome))
        assert isinstance(result, BarrierResult)
        return result
