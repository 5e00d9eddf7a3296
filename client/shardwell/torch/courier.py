"""Carries the pulls and pushes of one client's or communicator's tables, in order."""

import asyncio
import weakref
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwell.communicators.communicator import Communicator
from shardwell.protocol.arrays import require_finite
from shardwell.tables.bundles import Wanted, pull_all, push_all, push_then_pull
from shardwell.tables.gradients import Gradient

R = TypeVar("R")
_couriers = weakref.WeakKeyDictionary[object, "Courier"]()  # by communicator or connection


class Courier:
    """Each errand starts when the one before has ended, so a pull sees every earlier push."""

    def __init__(self, thread: Any, communicator: Communicator | None) -> None:
        self._communicator = communicator and weakref.ref(communicator)  # or it would never go
        self.has_dense = False  # whether it carries a model's dense parameters
        self.overlaps = 0  # prefetchers at work; while there is one, a step does not wait
        self._thread = thread
        self._turn = asyncio.Lock()
        if communicator is None:
            thread.before_stop.append(self.settle)
        self._held: Sequence[Gradient] = ()
        self._pushing: Future[Any] | None = None

    @property
    def communicator(self) -> Communicator | None:
        return self._communicator() if self._communicator else None

    @staticmethod
    def of(handle: Any) -> "Courier":
        """For a blocking handle to a table or a communicator."""
        wrapped = handle._wrapped
        communicator = (
            wrapped
            if isinstance(wrapped, Communicator)
            else getattr(wrapped, "_communicator", None)
        )
        owner = communicator or wrapped._connection
        return _couriers.get(owner) or _couriers.setdefault(
            owner, Courier(handle._thread, communicator)
        )

    def pull(self, wanted: Sequence[Wanted]) -> Future[list[NDArray[np.float32]]]:
        if self._held:
            held, self._held = self._held, ()
            self._pushing = pulling = self._start(push_then_pull(held, wanted))
            return pulling
        return self._start((self.communicator._pull_all if self.communicator else pull_all)(wanted))

    def push(self, gradients: Sequence[Gradient]) -> None:
        """It returns at once: `settle` waits."""
        self.settle()
        if self.overlaps and self.communicator is None:
            self._held = gradients  # the prefetcher's next pull takes them along
        else:
            self._pushing = self._start(self._step(gradients))

    def wait(self) -> None:
        """For the last push. Its error is kept for `settle`."""
        if self._held:
            self.pull(())
        wait(filter(None, [self._pushing]))

    def settle(self) -> None:
        """Wait for the last push, and raise its error."""
        self.wait()
        pushing, self._pushing = self._pushing, None
        if pushing is not None:
            pushing.result()

    def run(self, errand: Coroutine[Any, Any, R]) -> R:
        return self._start(errand).result()

    def _start(self, errand: Coroutine[Any, Any, R]) -> Future[R]:
        async def in_turn() -> R:
            async with self._turn:
                return await errand

        try:
            return self._thread.start(in_turn())  # type: ignore[no-any-return]
        except BaseException:
            errand.close()
            raise

    async def _step(self, gradients: Sequence[Gradient]) -> None:
        if self.communicator is None:
            await push_all(gradients)
            return
        for gradient in gradients:
            require_finite(gradient.values)
        for gradient in gradients:
            await self.communicator._push(gradient)
        await self.communicator.step()


def plain(handle: Any) -> Any:
    """The async handle that goes straight to the shards."""
    return getattr(handle._wrapped, "table", handle._wrapped)


def by_courier(items: Iterable[tuple[Any, R]]) -> dict[Courier, list[R]]:
    """From pairs of a handle and anything."""
    grouped: dict[Courier, list[R]] = {}
    for handle, item in items:
        grouped.setdefault(Courier.of(handle), []).append(item)
    return grouped
