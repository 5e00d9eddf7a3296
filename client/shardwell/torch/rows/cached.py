"""`CachedStore`, the `RowStore` that keeps rows in a `RowCache`."""

import dataclasses
import multiprocessing.util
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.cache.row_cache import Reservation, RowCache
from shardwell.cache.stats import CacheStats
from shardwell.cache.updates import CachedPush
from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import InvalidInputError, ShardwellError
from shardwell.protocol.layout import ONE_SHARD
from shardwell.protocol.plans import Plan, plan_of
from shardwell.runtime import buffers
from shardwell.sync import LoopThread
from shardwell.tables.inputs import Keys
from shardwell.tables.routing import deduplicate, flat_runs, route, scatter_rows
from shardwell.torch.rows.pooling import ADDRESS
from shardwell.torch.rows.request_queue import RequestQueue
from shardwell.torch.rows.routed import routed_by, routed_rows
from shardwell.torch.rows.store import Gradients, PendingRows, Rows, RowStore

Mask = NDArray[np.bool_]
_THREAD_IDS_MIN = 4096  # fewer ids take less time to reserve than to hand to a thread


class _Request(NamedTuple):
    """The distinct keys of a lookup, as in `Rows`, and a reservation for those that are cached."""

    plan: Plan
    sizes: NDArray[np.int64]
    keys: Keys
    inverse: NDArray[np.int64]
    reservation: Reservation


class CachedStore:
    """Serves the tables `names` from a cache, and any others from the queue's former store.

    `open_cache` takes a lease and makes the cache. It is called again once this client has loaded
    the tables. Several ranks all get the same gradients, and only the one that `is_writer` pushes
    those of the uncached tables.
    """

    needs_all_keys = True

    def __init__(
        self,
        queue: RequestQueue,
        thread: LoopThread,
        names: Sequence[str],
        open_cache: Callable[[CacheStats], RowCache],
        *,
        is_writer: bool,
    ) -> None:
        self.inner: RowStore = queue.store
        self.names = frozenset(names)
        self._order = tuple(names)
        self._queue = queue
        self._thread = thread
        self._connection = queue.planner.connection
        self._open_cache = open_cache
        self._is_writer = is_writer
        self._stats = CacheStats()
        self._cache = open_cache(self._stats)
        self._addresses = self._connection.plan(self._order).addresses
        self._look_ahead = ThreadPoolExecutor(1, "shardwell-cache")
        thread.before_call.append(self._settle)
        thread.before_stop.append(self.close)
        # Unlike atexit, this also runs at the end of a process that multiprocessing has forked.
        self._close_once = multiprocessing.util.Finalize(None, self._close, exitpriority=0)

    @property
    def batches_ahead(self) -> int:
        return self._cache.batches_ahead

    @property
    def stats(self) -> CacheStats:
        rows, used_bytes = self._cache.usage()
        return dataclasses.replace(self._stats, rows=rows, bytes=used_bytes)

    def pull(self, plan: Plan, sizes: list[int], ids: Keys) -> Rows:
        if self.names.isdisjoint(plan.names):
            return self.inner.pull(plan, sizes, ids)
        return self._read(self._deduplicate(plan, sizes, ids))

    def prefetch(self, plan: Plan, sizes: list[int], ids: Keys, *, exact: bool) -> PendingRows:
        """Reserve slots for a later batch. Their rows are read late, and so are never stale."""
        if self.names.isdisjoint(plan.names):  # stale rows would be `batches_ahead` steps old
            return self.inner.prefetch(plan, sizes, ids, exact=True)

        def reserve(cache: RowCache) -> _Request:
            request = self._deduplicate(plan, sizes, ids)
            with suppress(ShardwellError):  # the read tries again, and raises in its own step
                cache.prefetch(request.reservation)
            return request

        if ids.size < _THREAD_IDS_MIN:
            return _PendingCachedRows(self._read, reserve(self._current_cache()))
        reserving = self._look_ahead.submit(reserve, self._current_cache())
        return _PendingCachedRows(self._read, reserving)

    def prepare(self, gradients: Gradients | None) -> Callable[[], None]:
        if gradients is None:
            return lambda: None
        if self.names.issuperset(gradients.tables):
            return self._prepare_cached(gradients)
        is_cached = self._are_cached(gradients.tables)
        update = (
            self._prepare_cached(_gradients_of(gradients, is_cached)) if is_cached.any() else None
        )
        push = self.inner.prepare(_gradients_of(gradients, ~is_cached))

        def push_and_update() -> None:
            if self._is_writer or self.inner.needs_all_keys:
                push()
                self._queue.settle()  # other ranks may pull these rows after the step
            if update is not None:
                update()

        return push_and_update

    def finish_step(self) -> None:
        """Return at once, since the update has already been applied."""

    def flush(self) -> None:
        self._cache.flush()

    def close(self) -> None:
        """Write back, and give up the lease. A repeat does nothing."""
        self._close_once()

    def _close(self) -> None:
        self._look_ahead.shutdown(wait=False, cancel_futures=True)
        self._cache.close()

    def _settle(self) -> None:
        """Let any other call of the client see this trainer's steps."""
        self._cache.settle()

    def _current_cache(self) -> RowCache:
        """Return the cache, which is a new one if this client has loaded the tables."""
        self._thread.require_usable()
        if (addresses := self._connection.plan(self._order).addresses) != self._addresses:
            self._cache.close()
            self._cache, self._addresses = self._open_cache(self._stats), addresses
        return self._cache

    def _are_cached(self, tables: Sequence[str]) -> Mask:
        return np.array([name in self.names for name in tables])

    def _deduplicate(self, plan: Plan, sizes: list[int], ids: Keys) -> _Request:
        distinct, keys, inverse = deduplicate(sizes, ids)
        cached_part = plan, distinct, keys
        if not plan.names <= self.names:
            cached_part = _keys_of(*cached_part, self._are_cached(plan.order))
        return _Request(plan, distinct, keys, inverse, Reservation(*cached_part))

    def _read(self, request: _Request) -> Rows:
        cache, (plan, sizes, keys, inverse, reservation) = self._current_cache(), request
        fits = cache.fits(reservation)
        if fits and reservation.plan is plan:
            return _rows_in(cache, reservation, inverse)
        routing = dataclasses.replace(route(plan, sizes, keys, ONE_SHARD), inverse=inverse)
        values = buffers.flat(routing.words, np.float32)
        runs, is_cached = flat_runs(values, sizes, plan.widths), self._are_cached(plan.order) & fits
        if fits:
            cached_values, offsets = cache.read(reservation)
            scatter_rows(cached_values, np.arange(offsets.size), offsets, runs[is_cached])
        else:  # which is an error only if the lookup is trained
            cache.flush()
        plan, sizes, keys = _keys_of(plan, sizes, keys, ~is_cached)
        rows = self.inner.pull(plan, sizes.tolist(), keys)
        scatter_rows(rows.values(), rows.inverse, rows.offsets, runs[~is_cached])
        return routed_rows(routing, lambda: values)

    def _prepare_cached(self, gradients: Gradients) -> Callable[[], None]:
        cache, tables = self._current_cache(), tuple(dict.fromkeys(gradients.tables))
        if len(tables) < len(gradients.tables):  # modules share a table, but not a parameter
            summed_push = routed_by(gradients, self._connection.plan(tables), ONE_SHARD)
            return cache.prepare_update(
                Reservation.of(summed_push.routing), CachedPush.of(summed_push)
            )
        if not isinstance(reservation := gradients.rows and gradients.rows.origin, Reservation):
            reservation = Reservation(
                self._connection.plan(tables), gradients.sizes, gradients.keys()
            )
        addresses, counts = gradients.runs[:, ADDRESS].copy(), gradients.counts
        push = CachedPush(
            reservation.sizes, reservation.keys, addresses, counts, gradients.rates, gradients
        )
        return cache.prepare_update(reservation, push)


def _rows_in(cache: RowCache, reservation: Reservation, inverse: NDArray[np.int64]) -> Rows:
    """Return rows that are the cache's own memory. They stay pinned for as long as they live."""
    (values, offsets), steps = cache.read(reservation), cache.steps

    def unchanged_values() -> Floats:
        if cache.steps != steps:
            raise InvalidInputError(
                "this backward pass needs the rows of its lookup, which a step has since updated "
                "in the cache. Call backward before the step"
            )
        return values

    sizes, keys = reservation.sizes, reservation.keys
    return Rows(unchanged_values, offsets, inverse, sizes, lambda: keys, reservation)


class _PendingCachedRows:
    """A later batch whose slots are reserved, or are being reserved on another thread."""

    def __init__(
        self,
        read: Callable[[_Request], Rows],
        request: _Request | Future[_Request],
    ) -> None:
        self._read = read
        self._request = request

    def catch_up(self) -> None:
        """Do nothing, since steps update the very rows that it will read."""

    def result(self) -> Rows:
        return self._read(
            self._request.result() if isinstance(self._request, Future) else self._request
        )

    def cancel(self) -> None:
        if isinstance(self._request, Future):
            self._request.cancel()


def _keys_of(
    plan: Plan, sizes: NDArray[np.int64], keys: Keys, is_chosen: Mask
) -> tuple[Plan, NDArray[np.int64], Keys]:
    """Return some of the tables, and their keys."""
    subplan = plan_of(tuple(compress(plan.tables, is_chosen)))
    return subplan, sizes[is_chosen], keys[np.repeat(is_chosen, sizes)]


def _gradients_of(gradients: Gradients, is_chosen: Mask) -> Gradients:
    """Return the gradients of some of the tables."""
    has_key = np.repeat(is_chosen, gradients.sizes)
    return Gradients(
        tuple(compress(gradients.tables, is_chosen)),
        gradients.sizes[is_chosen],
        gradients.runs[is_chosen],
        None,
        lambda: gradients.keys()[has_key],
        None if gradients.counts is None else gradients.counts[has_key],
        gradients.rates[is_chosen],
        gradients.memory,
    )
