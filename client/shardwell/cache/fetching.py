"""`Fetcher`, which loads the rows that a cache has missed."""

import asyncio
from collections.abc import Awaitable, Callable

import numpy as np
from numpy.typing import NDArray

from shardwell.cache.arena import RowArena
from shardwell.cache.stats import CacheStats
from shardwell.protocol.bundles import Floats

ReadRows = Callable[[NDArray[np.int64], NDArray[np.uint64]], Awaitable[Floats]]


class Fetcher:
    """A queue of an arena's new slots. Batches that wait share a read, of up to `part_bytes`.

    Batches are numbered from 1. Those up to number `loaded` have their rows, and a background
    load has been started for those up to `requested`.
    """

    def __init__(self, arena: RowArena, read: ReadRows, part_bytes: int, stats: CacheStats) -> None:
        self.arena = arena
        self._read = read
        self._part_bytes = part_bytes
        self._stats = stats
        self._waiting: list[NDArray[np.int64]] = []
        self._turn = asyncio.Lock()
        self.queued = self.requested = self.loaded = 0

    def add(self, offsets: NDArray[np.int64]) -> None:
        """Queue a batch. Only one thread at a time may call this."""
        self._waiting.append(offsets)
        self.queued += 1

    async def load_through(self, number: int) -> None:
        """Return once this batch is loaded. After a failure, its slots stay in the queue."""
        async with self._turn:
            while self.loaded < number:
                arena, waiting = self.arena, self._waiting.copy()
                rows_max = self._part_bytes * arena.row_count // arena.used_bytes
                totals = np.cumsum([offsets.size for offsets in waiting])
                count = max(1, int(np.count_nonzero(totals <= rows_max)))
                batch = arena.batch_of(np.concatenate(waiting[:count]))
                arena.load(batch, await self._read(batch.sizes, batch.keys))
                del self._waiting[:count]
                self.loaded += count
                self._stats.bytes_fetched += int(batch.sizes @ (8 + 4 * arena.row_words))
