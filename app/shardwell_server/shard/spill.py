"""Pulls and writes on a shard that keeps its cold rows on disk.

Work reads what it needs from the disk before its turn, so that requests go on meanwhile.
That only saves time: what is still not in memory when its turn comes is read within the turn.
Afterwards it waits, if it must, until the cache is within its size again.
"""

import asyncio
import math
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, TypeVar

from shardwell.network.fan_out import read_all
from shardwell.protocol import requests, shard_requests
from shardwell.protocol.bundles import Bundle, Floats, PushBundle, SetBundle
from shardwell.protocol.errors import (
    ClusterError,
    DiskFullError,
    MemoryLimitError,
    UnavailableError,
)
from shardwell.protocol.replies import DiskUse
from shardwell.runtime.threads import by_size, in_thread
from shardwell_server.shard import version_1
from shardwell_server.shard.memory import CACHE, FROM_DISK, give_back
from shardwell_server.shard.shard import Shard
from shardwell_server.shard.upkeep import Spilling, Upkeep
from shardwell_server.tables.spill.cache import Backing, Looked, Miss, NotInMemoryError
from shardwell_server.tables.spill.folder import RunFolder
from shardwell_server.tables.table import Keys, Table
from shardwell_server.tables.table_set import Attempt, TableSet

R = TypeVar("R")

_READERS_MAX = 2  # or a slow disk would take the threads that other requests need
_PART_KEYS = 8192  # of a large fetch
_TRIES_MAX = 4  # of a write for which the cache has to give way
_GROWTH_MAX = 8  # rows in memory, with their state, over the bytes of the request that wrote them
_ROW_WRITES = (PushBundle, SetBundle, requests.RowWrite, requests.Pushes, requests.Restore)


class Spill:
    def __init__(self, shard: Shard, folder: RunFolder, settings: Spilling) -> None:
        self.upkeep = Upkeep(shard, folder, settings)
        self.backing = Backing(folder, lambda size: shard.memory.require_room(size, FROM_DISK))
        self._shard = shard
        self._settings = settings
        self._readers = asyncio.Semaphore(_READERS_MAX)
        self._keys_missed = 0
        self._unmeasured_max = self._unmeasured_bytes = 0
        shard.memory.spills = True

    async def start(self) -> None:
        """Once it has recovered. Until then it has no limit, since the log must be replayed."""
        self.backing.folder.limit_bytes = self._settings.disk_bytes or math.inf
        await self.upkeep.room.tidy()

    def describe(self) -> DiskUse:
        return self.upkeep.describe(self._keys_missed)

    async def pull(
        self,
        bundle: Bundle,
        find_tables: Callable[[], TableSet],
        read: Callable[[TableSet, Attempt], Awaitable[Floats]],
        *,
        patient: bool,
    ) -> Floats:
        """Both are called in the tables' turn."""
        shard, has_fetched = self._shard, False
        for attempt in Attempt:
            async with shard.turns.reading(bundle.plan.names, patient=patient):
                try:
                    rows = await read(tables := find_tables(), attempt)
                    break
                except NotInMemoryError as error:
                    misses = error.misses
                    traceback.clear_frames(error.__traceback__)  # they hold the answer's buffer
            if attempt is Attempt.FIRST:
                self._keys_missed += sum(miss.keys.size for miss in misses)
            if not self.upkeep.is_stuck:
                await self._fetch_into(tables, misses, find_tables)
                has_fetched = True
            misses.clear()  # so that files which are merged meanwhile can go
            if shard.valve.is_closed and not patient:
                await shard.valve.pass_through(writes=False)
        if has_fetched:
            await self._settle(bundle)
        return rows

    async def write(
        self,
        record: requests.Record[Any],
        enact: Callable[[], Awaitable[R]],
        *,
        is_clients: bool,
        is_replay: bool,
    ) -> R:
        """`enact` is the journal's one try. The shard's own records keep their order of arrival."""
        is_bundle = isinstance(record, PushBundle | SetBundle)
        if not is_replay and not (is_bundle and self._unmeasured_bytes):
            self._check(record)
        if is_clients and self.backing.folder.has_files:
            await self._fetch_for(record)
        for tries in range(1, _TRIES_MAX + 1):
            if (
                is_clients
                and isinstance(record, requests.DataWrite)
                and self._shard.valve.is_closed
            ):
                raise UnavailableError("it is waiting for a resize", "not_ready")  # since it came
            try:
                reply = await enact()
                break
            except MemoryLimitError as error:
                cached, shortfall = self.upkeep.cached_bytes, self._shard.memory.shortfall_bytes
                is_hopeless = tries > 1 and shortfall > cached
                if isinstance(error, DiskFullError) or is_hopeless or tries == _TRIES_MAX:
                    raise
            await self.upkeep.shrink_to(max(0, cached - max(2 * shortfall, cached * tries // 4)))
            await in_thread(give_back)
        if not isinstance(record, shard_requests.Note):
            await self._settle(
                record.bundle if isinstance(record, PushBundle | SetBundle) else None
            )
        return reply

    async def warm(self, table: Table, keys: Keys) -> None:
        """Bring these keys' rows into memory."""
        async with self._shard.turn_at(table):
            misses = await in_thread(table.misses, keys.reshape(-1))
        if misses:
            turn = partial(self._shard.turn_at, table, writes=True)
            await self._fetch(misses, turn, lambda: True)

    @asynccontextmanager
    async def holding(self, table: Table, positions: range) -> AsyncIterator[None]:
        """Within it, the files' blocks for these positions are in memory."""
        spans = [each for cache in table.caches for each in cache.tiers.spans_at(positions)]
        size_bytes = sum(run.block_bytes * len(span) for run, span in spans)
        held: object = None
        with self._room_for(size_bytes) as has_room:
            if has_room:
                held = await self._read(lambda: [run.hold(span) for run, span in spans])
        spans.clear()  # so that files which are merged meanwhile can go
        yield
        del held

    def _check(self, record: requests.Record[Any]) -> None:
        is_load = isinstance(record, shard_requests.LoadRows) and not record.deleted
        if (is_load or isinstance(record, _ROW_WRITES)) and (refusal := self.upkeep.refusal()):
            raise refusal
        if (
            isinstance(record, shard_requests.CommitLoad)
            and record.merge
            and not record.is_merged
            and self._shard.staged.keys() & self._shard.tables.keys()
        ):
            detail = "a merge into tables on disk goes in steps, which its older backup cannot take"
            raise ClusterError(f"{detail}: upgrade that first", "upgrade_needed")

    async def _settle(self, bundle: Bundle | None) -> None:
        """Measuring all tables takes longer than a small request, so those share a measure."""
        if bundle is not None:
            self._unmeasured_bytes += _GROWTH_MAX * bundle.nbytes
            if self._unmeasured_bytes < self._unmeasured_max:
                return
        await self.upkeep.settle()
        self._unmeasured_bytes = 0
        self._unmeasured_max = min(self.upkeep.step_bytes, self.upkeep.cache_bytes_max // 32)

    async def _fetch_for(self, record: requests.Record[Any]) -> None:
        shard = self._shard
        for write in record.unpacked() if isinstance(record, requests.Pushes) else [record]:
            if isinstance(write, PushBundle | SetBundle):
                bundle = write.bundle
            elif isinstance(write, requests.RowWrite):
                bundle = version_1.as_bundle(shard, write)
            else:
                if isinstance(write, requests.Delete | requests.Restore):
                    await shard.warm(shard.find(write.table, write.generation), write.keys)
                continue
            async with shard.turns.reading(bundle.plan.names, patient=False):
                tables = shard.set_for(bundle.plan)
                misses = await tables.misses(bundle)
            if misses:
                await self._fetch_into(tables, misses, partial(shard.set_for, bundle.plan))

    async def _fetch_into(
        self, tables: TableSet, misses: list[Miss], find_tables: Callable[[], TableSet]
    ) -> None:
        turn = partial(self._shard.turns.writing, tables.plan.names)
        await self._fetch(misses, turn, lambda: find_tables() is tables)

    async def _fetch(
        self,
        misses: list[Miss],
        turn: Callable[[], AbstractAsyncContextManager[None]],
        is_own: Callable[[], bool],
    ) -> None:
        """`is_own` says whether the turn is still that of the misses' tables."""

        async def fetch_each(parts: Iterable[Sequence[Miss]]) -> None:
            for part in parts:
                looked = await self._read(partial(_read_each, part))
                async with turn():
                    if is_own():
                        await by_size(4 * _size_of(part), _take_in, part, looked)

        size_bytes = _size_of(misses)
        with self._room_for(size_bytes) as has_room:
            if not has_room:
                return
            if (count := sum(miss.keys.size for miss in misses) // _PART_KEYS) < 2:
                await fetch_each([misses])
            else:  # the disk reads one part while another is checked and taken in
                small = await in_thread(_split_each, misses)
                parts = (small[first::count] for first in range(count))
                await read_all({reader: fetch_each(parts) for reader in range(_READERS_MAX)})
            self._unmeasured_bytes += size_bytes

    async def _read(self, read: Callable[[], R]) -> R:
        async with self._readers:
            return await in_thread(read)

    @contextmanager
    def _room_for(self, size_bytes: int) -> Iterator[bool]:
        """Nothing is read ahead unless there is memory for it."""
        try:
            self._shard.memory.promise(size_bytes, CACHE)
        except MemoryLimitError:
            yield False
            return
        try:
            yield True
        finally:
            self._shard.memory.kept(size_bytes)


def _size_of(misses: Sequence[Miss]) -> int:
    return sum(miss.size_bytes for miss in misses)


def _split_each(misses: Sequence[Miss]) -> list[Miss]:
    return [part for miss in misses for part in miss.split(_PART_KEYS)]


def _read_each(misses: Sequence[Miss]) -> list[Looked]:
    return [miss.read() for miss in misses]


def _take_in(misses: Sequence[Miss], looked: list[Looked]) -> None:
    for miss, rows in zip(misses, looked, strict=True):
        miss.cache.take_in(miss, rows)
