"""Carries the pulls and pushes of one client's or communicator's tables, in order."""

import asyncio
import weakref
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from shardwell.communicators.communicator import Communicator
from shardwell.communicators.handles import SharedDenseTable, SharedSparseTable
from shardwell.protocol.bundles import Floats
from shardwell.sync import (
    LoopThread,
    SyncCommunicator,
    SyncSharedDenseTable,
    SyncSharedSparseTable,
    SyncSparseTable,
)
from shardwell.tables.outgoing import Outgoing
from shardwell.tables.planner import Planner
from shardwell.tables.routing import Routing

R = TypeVar("R")
Handle = SyncSparseTable | SyncSharedSparseTable | SyncSharedDenseTable | SyncCommunicator
_couriers = weakref.WeakKeyDictionary[object, "Courier"]()  # by communicator or planner


class Courier:
    """Each errand starts when the one before has ended, so a pull sees every earlier push."""

    def __init__(self, thread: LoopThread, planner: Planner, shared: Communicator | None) -> None:
        self.has_dense = False  # whether it carries a model's dense parameters
        self.overlaps = 0  # prefetchers at work; while there is one, a step does not wait
        self.steps = 0
        self.other_calls = 0  # that its client has made, any of which may have changed rows
        self.watchers = weakref.WeakKeyDictionary[object, list[Routing]]()  # told of each push
        self.lent_stamps: dict[str, tuple[Any, float]] = {}  # by table: see `stamps.lend`
        # Weak, or neither would ever go.
        self._planner = weakref.ref(planner)
        self._communicator = shared and weakref.ref(shared)
        self._thread = thread
        self._turn = asyncio.Lock()
        self._held: Outgoing | None = None
        self._pushing: Future[Any] | None = None
        thread.before_call.append(self._before_other_call)
        if shared is None:
            thread.before_stop.append(self.settle)

    @staticmethod
    def of(handle: Handle) -> "Courier":
        wrapped, shared = handle.wrapped, None
        if isinstance(wrapped, Communicator):
            planner, shared = wrapped.client.planner, wrapped
        elif isinstance(wrapped, SharedSparseTable | SharedDenseTable):
            assert isinstance(wrapped.carrier, Communicator)
            planner, shared = wrapped.table.planner, wrapped.carrier
        else:
            planner = wrapped.planner
        if (owner := shared or planner) not in _couriers:
            _couriers[owner] = Courier(handle.thread, planner, shared)
        return _couriers[owner]

    @property
    def planner(self) -> Planner:
        planner = self._planner()
        assert planner is not None, "the handles that lead here keep it"
        return planner

    @property
    def communicator(self) -> Communicator | None:
        return self._communicator() if self._communicator else None

    def pull(self, routing: Routing) -> Future[Floats]:
        if self._held is not None:
            held, self._held = self._held, None
            self._pushing = pulling = self._start(self.planner.push(held, routing))
            return pulling
        return self._start((self.communicator or self.planner).fetch(routing))

    def pull_now(self, routing: Routing) -> Floats:
        is_direct = self._communicator is None and self._held is None and self._pushing is None
        rows = self.planner.fetch_here(routing) if is_direct and self._thread.is_usable else None
        return self.pull(routing).result() if rows is None else rows

    def push(self, pushes: list[Outgoing]) -> None:
        """A step's. It returns at once: `settle` waits. Only a communicator takes more than one."""
        self.settle()
        self.steps += bool(pushes)
        for written in self.watchers.values() if self.watchers else ():
            written += (each.routing for each in pushes)
        if (communicator := self.communicator) is not None:
            self._pushing = self._start(_take_step(communicator, pushes))
        elif pushes:
            (self._held,) = pushes  # a prefetcher's next pull takes it along
            if not self.overlaps:
                self.send()

    def send(self) -> None:
        """The push that is held, if one is."""
        if self._held is not None:
            held, self._held = self._held, None
            self._pushing = self._start(self.planner.push(held))

    def wait(self) -> None:
        """For the last push. Its error is kept for `settle`."""
        self.send()
        if self._pushing is not None:
            wait([self._pushing])

    def settle(self) -> None:
        """Wait for the last push, and raise its error."""
        self.send()
        if (pushing := self._pushing) is not None:
            try:
                pushing.result()
            finally:
                if pushing.done():  # else it was Ctrl-C
                    self._pushing = None

    def run(self, errand: Coroutine[Any, Any, R]) -> R:
        self.send()
        return self._start(errand).result()

    def _before_other_call(self) -> None:
        self.other_calls += 1
        if self._thread.is_running:
            self.settle()

    def _start(self, errand: Coroutine[Any, Any, R]) -> Future[R]:
        try:
            return self._thread.start(self._in_turn(errand))
        except BaseException:
            errand.close()
            raise

    async def _in_turn(self, errand: Coroutine[Any, Any, R]) -> R:
        async with self._turn:
            return await errand


async def _take_step(communicator: Communicator, pushes: list[Outgoing]) -> None:
    for push in pushes:
        await communicator.enqueue(push)
    await communicator.step()
