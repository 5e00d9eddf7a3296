"""The interface that a training loop uses in every mode.

Pushes go through a bounded queue to one background sender task. `step` and `flush` put a marker
into the same queue, and wait until the sender has delivered everything ahead of it.

Sync and half-async mode hold pushes until that marker. Async mode also sends them once `queue_max`
are queued, or the oldest is `age_max_s` old. Geo mode queues no pushes: it applies them to its
local copy at once.
"""

import asyncio
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict, Unpack, overload

import numpy as np

from shardwell.client import Client
from shardwell.communicators.batch_queue import BatchQueue
from shardwell.communicators.delivery import CommunicatorSettings, Delivery, Mode
from shardwell.communicators.geo import GeoDelivery
from shardwell.communicators.handles import SharedDenseTable, SharedSparseTable
from shardwell.communicators.sync_mode import SyncDelivery
from shardwell.groups.all_or_fail import AllOrFail
from shardwell.groups.group import Group
from shardwell.groups.membership import Deadline
from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import (
    CheckpointError,
    ClusterError,
    GroupError,
    InvalidInputError,
    ShardwellError,
)
from shardwell.protocol.specs import DenseSpec, SparseSpec
from shardwell.runtime.threads import run_to_completion
from shardwell.tables.handles import SparseTable
from shardwell.tables.inputs import Keys
from shardwell.tables.routed_push import RoutedPush
from shardwell.tables.routing import Routing

_DELIVERIES = {"sync": SyncDelivery, "half-async": Delivery, "async": Delivery, "geo": GeoDelivery}
_REOPEN = "For a communicator's handle, reopen the table with the communicator's create_table"
_REJOIN = "This communicator has failed: join a new group, and open the table there"
_INTERRUPTED_FLUSH_TIMEOUT_S = 5.0


class CommunicatorOptions(TypedDict, total=False):
    """The keyword arguments of `Member.communicator`."""

    workers: int
    queue_max: int
    age_max_s: float
    steps_per_round: int
    deltas: Literal["auto", "mean", "sum"]
    cache: int | str | None


@dataclass(eq=False)
class _Marker:
    """A queue entry that the sender finishes once it has delivered all earlier entries."""

    is_step: bool
    done: asyncio.Event = field(default_factory=asyncio.Event)
    error: BaseException | None = None

    def finish(self, error: BaseException | None) -> None:
        if not self.done.is_set():
            self.error = error
            self.done.set()


class Communicator:
    """Carries one trainer's pulls and pushes in one of four modes. A `Member` creates it."""

    def __init__(
        self, client: Client, group: Group, mode: Mode, **options: Unpack[CommunicatorOptions]
    ) -> None:
        self.settings = CommunicatorSettings(mode, **options)
        self.client = client
        self.group = group
        self._queue = BatchQueue[RoutedPush | _Marker](self.settings.queue_max)
        self._sender: asyncio.Task[None] | None = None
        self._failure: BaseException | None = None  # once set, every call raises it
        self._active_workers = self.settings.workers  # those that have not called `worker_done`
        self._arrived_workers = 0  # workers that are waiting in `step` for the others
        self._steps = 0
        self._step_marker = _Marker(is_step=True)  # queued when the last worker arrives
        self._pending_markers: list[_Marker] = []  # queued and not yet finished

    async def __aenter__(self) -> Self:
        kind = _DELIVERIES[self.settings.mode]
        if self.settings.cache is not None:
            # Not at the top, because a shard loads every imported kernel before it is ready.
            from shardwell.communicators.cached import CachedDelivery

            kind = CachedDelivery
        self._delivery = kind(self.client, self.group, self.settings)
        self._sender = asyncio.create_task(self._sender_loop())
        return self

    async def __aexit__(self, _: object, error: BaseException | None, *__: object) -> None:
        failed = True
        try:
            if error is None:
                await self.flush()
                failed = False
            elif self.settings.mode != "sync":  # there, only an unfinished step can be queued
                await self._flush_after_error(error)
        finally:
            sender, self._sender = self._sender, None
            await self._queue.close()
            if sender is not None:
                sender.cancel()
                await asyncio.wait([sender])
            for marker in [self._step_marker, *self._pending_markers]:
                marker.finish(InvalidInputError("the communicator was closed during this wait"))
            await self._delivery.close(failed=failed)

    @overload
    async def create_table(self, spec: SparseSpec) -> "SharedSparseTable": ...
    @overload
    async def create_table(self, spec: DenseSpec) -> "SharedDenseTable": ...
    async def create_table(
        self, spec: SparseSpec | DenseSpec
    ) -> "SharedSparseTable | SharedDenseTable":
        """Create or open a table, with a handle whose pushes go through this communicator."""
        self._require_usable()
        table = await self._delivery.create_table(spec)
        if isinstance(table, SparseTable):
            return SharedSparseTable(table, self)
        assert isinstance(spec, DenseSpec)
        return SharedDenseTable(table, self, spec)

    async def step(self) -> None:
        """End a step. In sync and half-async mode, wait until its gradients are applied."""
        self._require_usable()
        if self.settings.mode in ("sync", "half-async"):
            await self._wait_for_step()
        elif self.settings.mode == "geo":
            self._steps += 1
            if self._steps % self.settings.steps_per_round == 0:
                await self.flush()

    async def worker_done(self) -> None:
        """Report that one of the `workers` is out of data, so that steps stop waiting for it."""
        self._require_usable()
        self._active_workers -= 1
        await self._queue_step_if_ready()
        self._active_workers = (
            self._active_workers or self.settings.workers
        )  # all done: reset for the next pass

    async def flush(self) -> None:
        """Wait until everything pushed so far has been applied on the shards."""
        self._pending_markers.append(marker := _Marker(is_step=False))
        await self._put(marker)
        await self._wait(marker)

    async def barrier(self) -> list[int]:
        """Flush, and wait for every rank to do so. All then see the same values."""
        await self.flush()
        return await self._delivery.barrier()

    async def save(
        self,
        name: str,
        *,
        tables: Sequence[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        position: Sequence[int] | None = None,
        base: str | None = None,
        attachments: Mapping[str, bytes] | None = None,
    ) -> None:
        """Save a checkpoint between steps. All ranks call this, and the lowest rank saves.

        The metadata is that rank's, plus the list `positions` of every rank's dataset `position`.
        """
        if position is not None and "positions" in (metadata or {}):
            raise InvalidInputError("with a position, the metadata's key 'positions' is taken")
        saver = min(await self.barrier())
        if position is not None:
            # Each rank fills only its row, so the barrier's sum gathers all the positions.
            by_rank = np.zeros((self.group.size, len(position)), np.int64)
            by_rank[self.group.rank] = position
            summed = await self.group.reduce_at_barrier(
                "positions", {"by_rank": by_rank}, None, stepping=True
            )
            metadata = {**(metadata or {}), "positions": summed.arrays["by_rank"].tolist()}
        detail = f"rank {saver} could not save checkpoint {name!r}: see its error"
        async with AllOrFail(
            self.gather_failures, lambda _: CheckpointError(detail, "store_failed")
        ):
            if self.group.rank == saver:
                await self.client.save(
                    name, tables=tables, metadata=metadata, base=base, attachments=attachments
                )

    # `gather_failures`, `fetch`, `warm` and `enqueue` are internal to the package.

    async def gather_failures(self, has_failed: bool) -> list[int]:
        # A save can take any time, so there is no timeout. A dead rank's lease still ends the wait.
        return await self.group.gather_failures(has_failed, math.inf, stepping=True)

    async def fetch(self, routing: Routing) -> Floats:
        self._require_usable()
        try:
            return await self._delivery.fetch(routing)
        except ClusterError as error:
            _add_remedy(error, _REOPEN)
            raise

    async def warm(self, table: SparseTable, keys: Keys) -> None:
        self._require_usable()
        await self._delivery.warm(table, keys)

    async def enqueue(self, push: RoutedPush) -> None:
        self._require_usable()
        try:
            queued = await self._delivery.accept(push)
        except ClusterError as error:
            _add_remedy(error, _REOPEN)
            raise
        if queued is not None:
            await self._put(queued)

    def _require_usable(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._sender is None:
            raise InvalidInputError("the communicator is closed, or was not entered")

    async def _put(self, item: RoutedPush | _Marker) -> None:
        self._require_usable()
        await self._queue.put(item)

    async def _flush_after_error(self, error: BaseException) -> None:
        """Deliver the queued gradients while `error` propagates, and report it if that fails.

        After Ctrl-C, `sys.exit` or cancellation the wait is short, so that the program still stops.
        """
        is_interrupt = not isinstance(error, Exception)
        timeout_s = _INTERRUPTED_FLUSH_TIMEOUT_S if is_interrupt else None
        if self._sender is not None and self._sender.cancelling():  # the loop is shutting down
            timeout_s = 0
        try:
            async with asyncio.timeout(timeout_s):
                await self.flush()
        except (ShardwellError, TimeoutError) as failure:
            message = f"Queued gradients may have been lost: {str(failure) or 'no reply in time'}"
            if is_interrupt:  # which usually prints no traceback, and so no note
                logging.getLogger("shardwell").warning("%s", message)
            elif failure is not error:
                error.add_note(message)

    async def _wait_for_step(self) -> None:
        """Wait for this rank's other workers to call `step`, and then for the step's delivery."""
        marker, deadline = self._step_marker, Deadline(self.group.timeout_s)
        self._arrived_workers += 1
        try:
            await self._queue_step_if_ready()
            while marker is self._step_marker and not marker.done.is_set():
                if deadline.has_passed:
                    raise deadline.error(
                        f"{self._active_workers - self._arrived_workers} of this rank's workers"
                    )
                with suppress(TimeoutError):
                    await asyncio.wait_for(marker.done.wait(), 1)
        finally:
            if marker is self._step_marker:
                self._arrived_workers -= 1
        await self._wait(marker)

    async def _queue_step_if_ready(self) -> None:
        """Queue the step's marker if every active worker has arrived."""
        if self._arrived_workers and self._arrived_workers >= self._active_workers:
            marker, self._step_marker, self._arrived_workers = (
                self._step_marker,
                _Marker(is_step=True),
                0,
            )
            self._pending_markers.append(marker)
            await run_to_completion(self._queue.put(marker))

    async def _wait(self, marker: _Marker) -> None:
        await marker.done.wait()
        if marker.error is not None:
            raise marker.error

    async def _sender_loop(self) -> None:
        """Deliver pushes when a marker follows them or, in async mode, after every batch."""
        settings, pushes = self.settings, list[RoutedPush]()
        is_async = settings.mode == "async"
        age_s = settings.age_max_s if is_async else 0
        while batch := await self._queue.get_batch(
            settings.queue_max, age_s, lambda item: isinstance(item, _Marker)
        ):
            for item in batch:
                if isinstance(item, RoutedPush):
                    pushes.append(item)
                else:
                    item.finish(await self._deliver(pushes, item.is_step))
                    self._pending_markers.remove(item)
                    pushes = []
            if is_async and pushes:
                await self._deliver(pushes, is_step=False)
                pushes = []

    async def _deliver(self, gradients: list[RoutedPush], is_step: bool) -> BaseException | None:
        """Deliver the gradients, and return the error if that fails."""
        if self._failure is None:
            try:
                await self._delivery.deliver(gradients, is_step=is_step)
            except GroupError as error:
                return error  # the step is kept, and resumes if the missing rank rejoins
            except Exception as error:
                # Resending might apply the gradients twice, so the communicator fails for good.
                _add_remedy(error, _REJOIN)
                self._failure = error
        return self._failure


def _add_remedy(error: Exception, remedy: str) -> None:
    """Append `remedy` to a `table_replaced` error, whose advice only suits a direct handle."""
    if isinstance(error, ClusterError) and error.code == "table_replaced":
        error.detail = f"{error.detail}. {remedy}"
        error.args = (error.detail,)
