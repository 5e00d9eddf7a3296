"""Sync mode for a group of one rank, which takes its steps in a `RowCache`."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shardwell.cache.row_cache import Reservation, RowCache, checked_size
from shardwell.cache.slots import copy_rows
from shardwell.cache.stats import CacheStats
from shardwell.cache.updates import CachedPush
from shardwell.client import Client
from shardwell.communicators.delivery import CommunicatorSettings, Delivery
from shardwell.groups.group import Group
from shardwell.protocol import full_rows
from shardwell.protocol.bundles import Bundle, Floats
from shardwell.protocol.errors import InvalidInputError, ShardwellError
from shardwell.protocol.layout import ONE_SHARD
from shardwell.protocol.specs import DenseSpec, SparseSpec
from shardwell.runtime import buffers
from shardwell.runtime.threads import run_by_size, runs_inline
from shardwell.tables.handles import DenseTable, SparseTable
from shardwell.tables.inputs import Keys
from shardwell.tables.planner import KEY_WORK_BYTES
from shardwell.tables.routed_push import RoutedPush, merge, tables_in
from shardwell.tables.routing import Routing, distinct

R = TypeVar("R")
_CANCELLED_WAIT_S = 5.0


class CachedDelivery(Delivery):
    """Caches all the communicator's tables. Whatever is too large for that goes to the shards.

    The cache is opened when it is first needed, since its lease is on all tables at once.
    """

    def __init__(self, client: Client, group: Group, settings: CommunicatorSettings) -> None:
        super().__init__(client, group, settings)
        if settings.mode != "sync" or group.size != 1:
            raise InvalidInputError("a communicator's cache needs sync mode, and a single rank")
        assert settings.cache is not None
        self._size_bytes = checked_size(settings.cache, self._planner)
        self._names: set[str] = set()
        self._cache: RowCache | None = None
        self._lock = asyncio.Lock()
        self._worker = _CacheWorker()

    async def create_table(self, spec: SparseSpec | DenseSpec) -> SparseTable | DenseTable:
        full_rows.width(spec)
        async with self._lock:
            await self._worker.run(self._close_cache)
            table = await super().create_table(spec)
            self._names.add(spec.name)
        return table

    async def fetch(self, routing: Routing) -> Floats:
        wanted = Reservation.of(routing)
        has_counts = any(table.select == "counted" for table in routing.plan.tables)
        async with self._lock:
            cache = await self._current_cache()
            if not has_counts and cache.fits(wanted):
                return await self._run(cache, wanted, partial(_read, cache, wanted, routing))
            await self._worker.run(cache.flush)
            return await super().fetch(routing)

    async def warm(self, table: SparseTable, keys: Keys) -> None:
        keys = (await run_by_size(KEY_WORK_BYTES * keys.size, distinct, keys)).keys
        plan = self._planner.connection.plan((table.name,))
        async with self._lock:
            cache = await self._current_cache()
            if cache.fits(wanted := Reservation(plan, np.array([keys.size]), keys)):
                await self._worker.run(partial(cache.read, wanted))

    async def deliver(self, pushes: list[RoutedPush], *, is_step: bool) -> None:
        async with self._lock:
            if bundles := [bundle for push in pushes for _, bundle, _ in push.bundles()]:
                await self._apply(bundles)
            if not is_step and self._cache is not None:
                await self._worker.run(self._cache.flush)

    async def close(self, *, failed: bool) -> None:
        """Write the finished steps back. A task that is being cancelled waits only briefly."""
        task = asyncio.current_task()
        try:
            async with asyncio.timeout(_CANCELLED_WAIT_S if task and task.cancelling() else None):
                await self._worker.run(self._close_cache)
        except (ShardwellError, TimeoutError) as error:  # only a failed rank has not flushed yet
            cause = str(error) or "no reply in time"
            logging.getLogger("shardwell").warning("Cached steps may have been lost: %s", cause)
        finally:
            self._worker.stop()
        await super().close(failed=failed)

    async def _apply(self, bundles: list[Bundle]) -> None:
        cache, plan = await self._current_cache(), self._planner.connection.plan(tables_in(bundles))
        merging = partial(merge, bundles, plan, ONE_SHARD, first_rate=False)
        step = await run_by_size(2 * sum(bundle.nbytes for bundle in bundles), merging)
        wanted, push = Reservation.of(step.routing), CachedPush.of(step)
        if cache.fits(wanted):
            await self._run(cache, wanted, lambda: cache.prepare_update(wanted, push)())
        else:
            await self._worker.run(self._close_cache)
            await super().deliver([step], is_step=True)

    async def _run(self, cache: RowCache, wanted: Reservation, work: Callable[[], R]) -> R:
        """Call `work` here if it is short and need not wait, which saves two thread switches."""
        is_short = runs_inline(int(wanted.sizes @ (KEY_WORK_BYTES + 8 * wanted.plan.widths)))
        return work() if is_short and cache.is_ready(wanted) else await self._worker.run(work)

    async def _current_cache(self) -> RowCache:
        """Return the open cache, once any work of a cancelled call has ended."""
        if self._cache is not None and self._worker.is_idle:
            return self._cache
        return await self._worker.run(self._open_cache)

    def _open_cache(self) -> RowCache:
        if self._cache is None:
            names, stats = sorted(self._names), CacheStats()
            self._cache = RowCache(self._worker, self._planner, names, self._size_bytes, stats)
        return self._cache

    def _close_cache(self) -> None:
        cache, self._cache = self._cache, None
        if cache is not None:
            cache.close()


class _CacheWorker:
    """The thread for a cache's blocking calls, and the `ClientLoop` that they wait for."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "shardwell-cache")
        self._calls: set[Future[Any]] = set()
        self._requests: set[Future[Any]] = set()
        self._is_stopped = False

    @property
    def is_idle(self) -> bool:
        return not self._calls

    async def run(self, call: Callable[[], R]) -> R:
        return await asyncio.wrap_future(_tracked(self._thread.submit(call), self._calls))

    def start(self, coroutine: Coroutine[Any, Any, None]) -> Future[None]:
        if self._is_stopped:
            coroutine.close()
            raise InvalidInputError("the communicator is closed")
        request = _tracked(asyncio.run_coroutine_threadsafe(coroutine, self._loop), self._requests)
        if self._is_stopped:  # since the check above
            request.cancel()
        return request

    def stop(self) -> None:
        """Cancel the requests, so that the thread ends even if a shard never answers."""
        self._is_stopped = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        for request in self._requests.copy():
            request.cancel()


def _tracked(future: Future[R], unfinished: set[Future[Any]]) -> Future[R]:
    unfinished.add(future)
    future.add_done_callback(unfinished.discard)
    return future


def _read(cache: RowCache, wanted: Reservation, routing: Routing) -> Floats:
    (values, offsets), rows = cache.read(wanted), buffers.flat(routing.words, np.float32)
    copy_rows(values, offsets, wanted.sizes, routing.plan.widths, routing.offsets, rows)
    return rows
