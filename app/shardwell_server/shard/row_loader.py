"""Loads rows from the sorted runs on disk into the tables' caches.

A prefetch reads with no lock held, so that other requests can run meanwhile. It is only an
optimization: a row that is still missing once a write has its lock is loaded under that lock.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from typing import TypeVar

from shardwell.protocol.errors import MemoryLimitError
from shardwell.runtime.threads import in_thread, run_by_size
from shardwell.transport.fan_out import gather_replies
from shardwell_server.shard.catalog import TableCatalog
from shardwell_server.shard.memory import CACHE, FROM_DISK, MemoryBudget
from shardwell_server.storage.lsm.cache import CacheMiss, DiskLookup
from shardwell_server.storage.lsm.folder import RunFolder
from shardwell_server.storage.spilled import SpilledTable
from shardwell_server.storage.table import Keys

R = TypeVar("R")

_READERS_MAX = 2  # so that a slow disk cannot tie up the threads that other requests need
_PART_KEYS = 8192  # a larger prefetch is split into parts of about this many keys


class RowLoader:
    """Implements `DiskBacking` for a shard's spilled tables.

    `on_prefetch` receives the size of every prefetch, in bytes.
    """

    def __init__(
        self,
        folder: RunFolder,
        memory: MemoryBudget,
        catalog: TableCatalog,
        on_prefetch: Callable[[int], None],
    ) -> None:
        self.folder = folder
        self._memory = memory
        self._catalog = catalog
        self._on_prefetch = on_prefetch
        self._readers = asyncio.Semaphore(_READERS_MAX)

    def reserve_memory(self, size_bytes: int) -> None:
        self._memory.require_available(size_bytes, FROM_DISK)

    def load(self, misses: Sequence[CacheMiss]) -> None:
        for miss in misses:
            self.reserve_memory(miss.size_bytes)
            miss.cache.insert_fetched(miss, miss.read())

    async def prefetch_keys(self, table: SpilledTable, keys: Keys) -> None:
        async with self._catalog.locked(table):
            misses = await in_thread(table.misses, keys.reshape(-1))
        if misses:
            write_lock = partial(self._catalog.locked, table, writes=True)
            await self.prefetch(misses, write_lock, lambda: True)

    async def prefetch(
        self,
        misses: list[CacheMiss],
        write_lock: Callable[[], AbstractAsyncContextManager[None]],
        is_current: Callable[[], bool],
    ) -> None:
        """Read the missed rows, and add them to their caches under `write_lock`.

        Tables are locked by name, and a table may be replaced during the read. `is_current` must
        return whether the lock still covers the caches that missed.
        """

        async def prefetch_parts(parts: Iterable[Sequence[CacheMiss]]) -> None:
            for part in parts:
                rows = await self._read(partial(_read_rows, part))
                async with write_lock():
                    if is_current():
                        await run_by_size(4 * _size_of(part), _insert_rows, part, rows)

        size_bytes = _size_of(misses)
        with self._try_reserve(size_bytes) as is_reserved:
            if not is_reserved:
                return
            part_count = sum(miss.keys.size for miss in misses) // _PART_KEYS
            if part_count < 2:
                await prefetch_parts([misses])
            else:  # the disk reads one part while another is checked and inserted
                small_misses = await in_thread(_split, misses)
                # The readers share this generator, so each part is read once.
                parts = (small_misses[first::part_count] for first in range(part_count))
                await gather_replies(
                    {reader: prefetch_parts(parts) for reader in range(_READERS_MAX)}
                )
            self._on_prefetch(size_bytes)

    @asynccontextmanager
    async def pin_blocks(self, table: SpilledTable, positions: range) -> AsyncIterator[None]:
        spans = [span for cache in table.caches for span in cache.lsm_version.spans_at(positions)]
        size_bytes = sum(run.block_bytes * len(span) for run, span in spans)
        blocks: object = None
        with self._try_reserve(size_bytes) as is_reserved:
            if is_reserved:
                blocks = await self._read(lambda: [run.pin(span) for run, span in spans])
        spans.clear()  # so that files which are compacted meanwhile can be deleted
        yield
        del blocks  # the runs serve these blocks from memory for as long as they are referenced

    async def _read(self, read: Callable[[], R]) -> R:
        async with self._readers:
            return await in_thread(read)

    @contextmanager
    def _try_reserve(self, size_bytes: int) -> Iterator[bool]:
        """Reserve memory for a prefetch. Yield False if there is none, so that it is skipped."""
        try:
            self._memory.reserve(size_bytes, CACHE)
        except MemoryLimitError:
            yield False
            return
        try:
            yield True
        finally:
            self._memory.release_reservation(size_bytes)


def _size_of(misses: Sequence[CacheMiss]) -> int:
    return sum(miss.size_bytes for miss in misses)


def _split(misses: Sequence[CacheMiss]) -> list[CacheMiss]:
    return [part for miss in misses for part in miss.split(_PART_KEYS)]


def _read_rows(misses: Sequence[CacheMiss]) -> list[DiskLookup]:
    return [miss.read() for miss in misses]


def _insert_rows(misses: Sequence[CacheMiss], rows_by_miss: list[DiskLookup]) -> None:
    for miss, rows in zip(misses, rows_by_miss, strict=True):
        miss.cache.insert_fetched(miss, rows)
