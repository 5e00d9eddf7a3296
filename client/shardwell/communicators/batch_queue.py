"""A bounded queue that can be closed, and is read in batches."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from shardwell.protocol.errors import InvalidInputError

T = TypeVar("T")


class BatchQueue(Generic[T]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: deque[tuple[float, T]] = deque()  # with the time of each `put`
        self._changed = asyncio.Condition()
        self._closed = False

    async def put(self, item: T) -> None:
        """Append an item, waiting while the queue is full."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._closed or len(self._items) < self._capacity)
            if self._closed:
                raise InvalidInputError("the communicator is closed")
            self._items.append((time.monotonic(), item))
            self._changed.notify_all()

    async def get_batch(self, count: int, age_s: float, urgent: Callable[[T], bool]) -> list[T]:
        """Remove and return up to `count` items.

        Wait until there are that many, the queue is full, an item is `urgent`, or the oldest has
        waited for `age_s`. A closed queue returns its remaining items, and then empty batches.
        """

        def is_due() -> bool:
            full = len(self._items) >= min(count, self._capacity)
            return self._closed or full or any(urgent(item) for _, item in self._items)

        async with self._changed:
            await self._changed.wait_for(lambda: self._closed or bool(self._items))
            with suppress(TimeoutError):
                while not is_due() and (wait_s := self._items[0][0] + age_s - time.monotonic()) > 0:
                    async with asyncio.timeout(wait_s):
                        await self._changed.wait()
            self._changed.notify_all()
            return [self._items.popleft()[1] for _ in range(min(count, len(self._items)))]

    async def close(self) -> None:
        async with self._changed:
            self._closed = True
            self._changed.notify_all()
