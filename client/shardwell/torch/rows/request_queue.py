"""Sends the pulls and pushes of one client's or communicator's tables to the shards, in order."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shardwell.communicators.communicator import Communicator
from shardwell.communicators.handles import SharedDenseTable, SharedSparseTable
from shardwell.protocol.bundles import Floats
from shardwell.protocol.plans import Plan
from shardwell.sync import (
    LoopThread,
    SyncCommunicator,
    SyncSharedDenseTable,
    SyncSharedSparseTable,
    SyncSparseTable,
)
from shardwell.tables.inputs import Keys
from shardwell.tables.planner import Planner
from shardwell.tables.routed_push import RoutedPush
from shardwell.tables.routing import Routing
from shardwell.torch.rows.patching import Patch
from shardwell.torch.rows.preloading import Preloaded
from shardwell.torch.rows.routed import routed_push, routed_rows
from shardwell.torch.rows.store import Gradients, PendingRows, Rows, RowStore

R = TypeVar("R")
Handle = SyncSparseTable | SyncSharedSparseTable | SyncSharedDenseTable | SyncCommunicator
_queues = weakref.WeakKeyDictionary[object, "RequestQueue"]()  # by communicator or planner
_PRELOADED_MAX = 8


class RequestQueue:
    """A queue that runs one request at a time, so that a pull sees every earlier push.

    It is the `RowStore` of the shards. Steps go through `store`, which a cache may replace.
    """

    batches_ahead = 1
    needs_all_keys = False

    def __init__(
        self, thread: LoopThread, planner: Planner, communicator: Communicator | None
    ) -> None:
        self.store: RowStore = self
        self.has_dense = False  # whether it carries a model's dense parameters
        self.has_other_ranks = communicator is not None  # whose pushes an early pull could miss
        self.overlaps = 0  # prefetchers at work; while there is one, a step does not wait
        self.steps = 0
        self.misses = 0  # lookups that no preloaded rows served
        self.version = 0  # counts the events other than steps that may have changed rows
        self.unreachable_until = 0.0  # the time before which `state_dict` does not ask again
        self.preloaded: list[Preloaded] = []
        self.watchers = weakref.WeakKeyDictionary[object, list[Routing]]()  # told of each push
        # Called before each call of the client, by the holders of rows that may have been written.
        self.write_backs = weakref.WeakKeyDictionary[Any, Callable[[Any], None]]()
        # These are weak, because the queue lives for as long as they do.
        self._planner = weakref.ref(planner)
        self._communicator = communicator and weakref.ref(communicator)
        self._thread = thread
        self._turn = asyncio.Lock()
        self._lock = threading.RLock()  # any thread's call of the client sends the held push
        self._held: RoutedPush | None = None
        self._pushing: Future[Any] | None = None
        self._pusher: int | None = None  # the thread that must hear of a failed push
        self._local = threading.local()

    @staticmethod
    def of(handle: Handle) -> "RequestQueue":
        wrapped, communicator = handle.wrapped, None
        if isinstance(wrapped, Communicator):
            planner, communicator = wrapped.client.planner, wrapped
        elif isinstance(wrapped, SharedSparseTable | SharedDenseTable):
            assert isinstance(wrapped.communicator, Communicator)
            planner, communicator = wrapped.table.planner, wrapped.communicator
        else:
            planner = wrapped.planner
        if (owner := communicator or planner) not in _queues:
            queue = _queues[owner] = RequestQueue(handle.thread, planner, communicator)
            handle.thread.before_call.append(queue.before_call)
            if communicator is None:
                handle.thread.before_stop.append(queue.settle)
        return _queues[owner]

    @property
    def planner(self) -> Planner:
        planner = self._planner()
        assert planner is not None, "the handles that lead here keep it"
        return planner

    @property
    def communicator(self) -> Communicator | None:
        return self._communicator() if self._communicator else None

    def rows_for(self, plan: Plan, sizes: list[int], ids: Keys) -> Rows:
        """Return preloaded rows if they cover these ids, and otherwise pull them from the store."""
        for preloaded in reversed(self.preloaded):
            if (
                rows := preloaded.serve(plan, sizes, ids, self.planner.connection.cluster.layout)
            ) is not None:
                return rows
        self.misses += 1
        return self.store.pull(plan, sizes, ids)

    def add_preloaded(self, preloaded: Preloaded) -> None:
        self.preloaded = [*self.preloaded[1 - _PRELOADED_MAX :], preloaded]

    def remove_preloaded(self, preloaded: Preloaded) -> None:
        self.preloaded = [other for other in self.preloaded if other is not preloaded]

    def forget_rows(self) -> None:
        """Mark all rows that the trainer holds as out of date."""
        self.version += 1
        self.preloaded = []

    @contextmanager
    def own_calls(self) -> Iterator[None]:
        """Call the client without that counting as a possible change of rows."""
        was_own, self._local.is_own = getattr(self._local, "is_own", False), True
        try:
            yield
        finally:
            self._local.is_own = was_own

    def scan(self, table: SyncSparseTable) -> tuple[Keys, Floats]:
        """Return all of a table's keys and rows, in the order of the keys as int64 ids."""
        with self.own_calls():
            pages = list(table.scan())
        keys = np.concatenate([np.empty(0, np.uint64), *(page.keys for page in pages)])
        rows = np.concatenate([np.empty((0, table.spec.dim), np.float32), *(p.rows for p in pages)])
        order = np.argsort(keys.view(np.int64))
        return keys[order], rows[order]

    def pull(self, plan: Plan, sizes: list[int], ids: Keys) -> Rows:
        routing, values = self.planner.route_uncached(plan, sizes, ids), None
        is_direct = self._communicator is None and self._held is None and self._pushing is None
        if is_direct and self._thread.is_usable:
            values = self.planner.try_fetch_blocking(routing)
        rows = self.start_pull(routing).result() if values is None else values
        return routed_rows(routing, lambda: rows)

    def prefetch(self, plan: Plan, sizes: list[int], ids: Keys, *, exact: bool) -> PendingRows:
        return _EarlyPull(self, partial(self.planner.route_uncached, plan, sizes, ids), exact)

    def prepare(self, gradients: Gradients | None) -> Callable[[], None]:
        return partial(self.push, self.checked_pushes(gradients))

    def checked_pushes(self, gradients: Gradients | None) -> list[RoutedPush]:
        if gradients is None:
            return []
        (push := routed_push(gradients, self.planner)).require_finite()
        return [push]

    def start_pull(self, routing: Routing) -> Future[Floats]:
        with self._lock:
            if self._held is None:
                return self._start(self._fetch(routing))
            push, self._held = self._held, None
            self._pushing = future = self._start(self.planner.push(push, routing))
            return future

    def push(self, pushes: list[RoutedPush]) -> None:
        """Start one step's push. Only a communicator takes more than one."""
        self.settle()
        self._pusher = threading.get_ident()
        for writes in self.watchers.values() if self.watchers else ():
            writes += (push.routing for push in pushes)
        if (communicator := self.communicator) is not None:
            self._pushing = self._start(_take_step(communicator, pushes))
        elif pushes:
            (self._held,) = pushes  # a prefetcher's next pull takes it along
            if not self.overlaps:
                self.send()

    def finish_step(self) -> None:
        if not self.overlaps:
            self.settle()

    def send(self) -> None:
        """Send the push that is held, if there is one."""
        with self._lock:
            if self._held is not None:
                push, self._held = self._held, None
                self._pushing = self._start(self.planner.push(push))

    def wait(self) -> None:
        """Wait for the last push. Its error is kept for `settle`."""
        self.send()
        if (pushing := self._pushing) is not None:
            wait([pushing])

    def settle(self) -> None:
        """Wait for the last push, and raise its error. Only the thread that pushed clears that."""
        self.send()
        if (pushing := self._pushing) is not None:
            try:
                pushing.result()
            finally:
                if pushing.done() and self._pusher == threading.get_ident():
                    self._pushing = None

    def run(self, request: Coroutine[Any, Any, R]) -> R:
        self.send()
        return self._start(request).result()

    def before_call(self) -> None:
        if self._thread.is_running:
            self.settle()
            if not getattr(self._local, "is_own", False):
                for holder, write_back in list(self.write_backs.items()):
                    write_back(holder)
                self.forget_rows()

    async def _fetch(self, routing: Routing) -> Floats:
        return await (self.communicator or self.planner).fetch(routing)

    def _start(self, request: Coroutine[Any, Any, R]) -> Future[R]:
        try:
            return self._thread.start(self._in_turn(request))
        except BaseException:
            request.close()
            raise

    async def _in_turn(self, request: Coroutine[Any, Any, R]) -> R:
        async with self._turn:
            return await request


class _EarlyPull:
    """A pull for the next batch. An exact one pulls again the rows that were written since."""

    def __init__(self, queue: RequestQueue, route: Callable[[], Routing], is_exact: bool) -> None:
        self._queue = queue
        self._route = route
        self._is_exact = is_exact
        self._patch: Patch | None = None
        self._values: Future[Floats] | None = None
        # Only a lone trainer knows every key that a step wrote. Others pull after the step.
        if not (is_exact and queue.has_other_ranks):
            self._start()
            if is_exact:
                queue.watchers[self] = []

    def catch_up(self) -> None:
        if not self._is_exact:
            return
        queue = self._queue
        writes = queue.watchers.pop(self, None)
        if writes is None or self._version != queue.version:
            self._start()
        elif writes:
            self._patch = Patch(self._routing, writes, queue.planner, queue.start_pull)

    def result(self) -> Rows:
        assert self._values is not None
        values = self._values.result()
        if self._patch is not None:
            self._patch.apply(values)
        return routed_rows(self._routing, lambda: values)

    def cancel(self) -> None:
        wait([self._values] if self._values else [])

    def _start(self) -> None:
        self._version, self._routing = self._queue.version, self._route()
        self._values = self._queue.start_pull(self._routing)


async def _take_step(communicator: Communicator, pushes: list[RoutedPush]) -> None:
    for push in pushes:
        await communicator.enqueue(push)
    await communicator.step()
