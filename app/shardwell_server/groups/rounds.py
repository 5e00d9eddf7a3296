"""A meeting of ranks: each brings something, and all get one result."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from shardwell.protocol.replies import Met
from shardwell_server.shard.sessions import POLL_S, Outcome, start, unwrap

T = TypeVar("T")
Remember = Callable[[str, dict[str, Any]], Awaitable[None]]  # under a key, across restarts


async def briefly(waiting: Awaitable[object]) -> None:
    """For no longer than a request is held: the client then asks again."""
    with suppress(TimeoutError):
        async with asyncio.timeout(POLL_S):
            await waiting


class Round(Generic[T]):
    def __init__(self, conclude: Callable[[dict[int, T]], Awaitable[Met]]) -> None:
        self.brought: dict[int, T] = {}
        self._conclude = conclude
        self._outcome: Outcome | None = None
        self._is_full = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self._outcome is None

    @property
    def is_concluding(self) -> bool:
        return self._outcome is not None and not self._outcome.done()

    def missing(self, expected: list[int]) -> list[int]:
        return [rank for rank in expected if rank not in self.brought] if self.is_open else []

    def close_if_full(self, expected: list[int]) -> bool:
        if self.is_open and self.brought and not self.missing(expected):
            in_order, self.brought = dict(sorted(self.brought.items())), {}
            self._outcome = start(lambda: self._conclude(in_order))
            self._is_full.set()
        return not self.is_open

    async def wait_briefly(self) -> None:
        await briefly(self._is_full.wait())

    async def result(self) -> Met:
        assert self._outcome is not None
        met = unwrap(await asyncio.shield(self._outcome))
        assert isinstance(met, Met)
        return met
