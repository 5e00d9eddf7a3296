"""The interface that a training loop uses in every mode.

Pushes and marks go through one channel to one background task, so they keep their order.
"""

import asyncio
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict, Unpack, overload

import numpy as np

from shardwell.client import Client
from shardwell.communicators.channel import Channel
from shardwell.communicators.delivery import Delivery, Mode, Settings
from shardwell.communicators.geo import Geo
from shardwell.communicators.handles import SharedDenseTable, SharedSparseTable
from shardwell.communicators.lockstep import Lockstep
from shardwell.groups.group import Group
from shardwell.groups.membership import Deadline
from shardwell.groups.together import Together
from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import (
    CheckpointError,
    ClusterError,
    GroupError,
    InvalidInputError,
    ShardwellError,
)
from shardwell.protocol.specs import DenseSpec, SparseSpec
from shardwell.runtime.threads import uninterrupted
from shardwell.tables.handles import SparseTable
from shardwell.tables.outgoing import Outgoing
from shardwell.tables.routing import Routing

_DELIVERIES = {"sync": Lockstep, "half-async": Delivery, "async": Delivery, "geo": Geo}
_REOPEN = "Open it again with the communicator's create_table"
_REJOIN = "This communicator cannot go on: join a new group, and open the table there"


class CommunicatorOptions(TypedDict, total=False):
    workers: int
    queue_max: int
    age_max_s: float
    steps_per_round: int
    deltas: Literal["auto", "mean", "sum"]


@dataclass(eq=False)
class _Mark:
    """Everything queued before it is delivered before it is done."""

    is_step: bool
    done: asyncio.Event = field(default_factory=asyncio.Event)
    error: BaseException | None = None

    def finish(self, error: BaseException | None) -> None:
        if not self.done.is_set():
            self.error = error
            self.done.set()


class Communicator:
    """One trainer's way to its tables in sync, half-async, async or geo mode; from a `Member`."""

    def __init__(
        self, client: Client, group: Group, mode: Mode, **options: Unpack[CommunicatorOptions]
    ) -> None:
        self.settings = Settings(mode, **options)
        self.client = client
        self.group = group
        self._channel = Channel[Outgoing | _Mark](self.settings.queue_max)
        self._sender: asyncio.Task[None] | None = None
        self._failure: BaseException | None = None
        self._workers, self._arrived, self._steps = self.settings.workers, 0, 0
        self._step_mark = _Mark(is_step=True)
        self._marks: list[_Mark] = []  # that are not done yet

    async def __aenter__(self) -> Self:
        self._delivery = _DELIVERIES[self.settings.mode](self.client, self.group, self.settings)
        self._sender = asyncio.create_task(self._send_forever())
        return self

    async def __aexit__(self, _: object, error: BaseException | None, *__: object) -> None:
        failed = True
        try:
            if error is None:
                await self.flush()
                failed = False
            elif isinstance(error, Exception) and self.settings.mode != "sync":
                await self._flush_despite(error)
        finally:
            sender, self._sender = self._sender, None
            await self._channel.close()
            if sender is not None:
                sender.cancel()
                await asyncio.wait([sender])
            for mark in [self._step_mark, *self._marks]:
                mark.finish(InvalidInputError("the communicator was closed during this wait"))
            await self._delivery.close(failed=failed)

    @overload
    async def create_table(self, spec: SparseSpec) -> "SharedSparseTable": ...
    @overload
    async def create_table(self, spec: DenseSpec) -> "SharedDenseTable": ...
    async def create_table(
        self, spec: SparseSpec | DenseSpec
    ) -> "SharedSparseTable | SharedDenseTable":
        """Create or open a table, with a handle whose pushes go through this communicator."""
        self._check()
        table = await self._delivery.create_table(spec)
        if isinstance(table, SparseTable):
            return SharedSparseTable(table, self)
        assert isinstance(spec, DenseSpec)
        return SharedDenseTable(table, self, spec)

    async def step(self) -> None:
        """End a step. In sync and half-async mode, wait until its gradients are applied."""
        self._check()
        if self.settings.mode in ("sync", "half-async"):
            await self._step_together()
        elif self.settings.mode == "geo":
            self._steps += 1
            if self._steps % self.settings.steps_per_round == 0:
                await self.flush()

    async def worker_done(self) -> None:
        """One of several `workers` has run out of data: steps no longer wait for it."""
        self._check()
        self._workers -= 1
        await self._release_workers()
        self._workers = self._workers or self.settings.workers  # for the next pass

    async def flush(self) -> None:
        """Return once everything pushed so far is applied on the shards."""
        self._marks.append(mark := _Mark(is_step=False))
        await self._put(mark)
        await self._wait(mark)

    async def barrier(self) -> list[int]:
        """Flush, and wait for every rank to do so. All then see the same values."""
        await self.flush()
        return await self._delivery.meet()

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
        """Save one consistent step. All ranks call it, and the lowest saves, with its metadata.

        Each rank's dataset `position` is added to that, in a list by rank named `positions`.
        """
        if position is not None and "positions" in (metadata or {}):
            raise InvalidInputError("with a position, the metadata's key 'positions' is taken")
        saver = min(await self.barrier())
        if position is not None:
            own = np.zeros((self.group.size, len(position)), np.int64)
            own[self.group.rank] = position
            met = await self.group.meet("positions", {"own": own}, None, stepping=True)
            metadata = {**(metadata or {}), "positions": met.arrays["own"].tolist()}
        detail = f"rank {saver} could not save checkpoint {name!r}: see its error"
        async with Together(self.who_failed, lambda _: CheckpointError(detail, "store_failed")):
            if self.group.rank == saver:
                await self.client.save(
                    name, tables=tables, metadata=metadata, base=base, attachments=attachments
                )

    # The next three serve handles and PyTorch, and are not public.

    async def who_failed(self, own: bool) -> list[int]:
        # A save takes what it takes, so this has no limit. If a rank dies, its lease ends it.
        return await self.group.who_failed(own, math.inf, stepping=True)

    async def fetch(self, routing: Routing) -> Floats:
        self._check()
        try:
            return await self._delivery.fetch(routing)
        except ClusterError as error:
            _advise(error, _REOPEN)
            raise

    async def enqueue(self, push: Outgoing) -> None:
        self._check()
        try:
            queued = await self._delivery.accept(push)
        except ClusterError as error:
            _advise(error, _REOPEN)
            raise
        if queued is not None:
            await self._put(queued)

    def _check(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._sender is None:
            raise InvalidInputError("the communicator is closed, or was not entered")

    async def _put(self, item: Outgoing | _Mark) -> None:
        self._check()
        await self._channel.put(item)

    async def _flush_despite(self, error: Exception) -> None:
        try:
            await self.flush()
        except ShardwellError as failure:
            if failure is not error:
                error.add_note(f"Queued gradients were not delivered either: {failure}")

    async def _step_together(self) -> None:
        mark, deadline = self._step_mark, Deadline(self.group.timeout_s)
        self._arrived += 1
        try:
            await self._release_workers()
            while mark is self._step_mark and not mark.done.is_set():
                if deadline.has_passed:
                    raise deadline.error(f"{self._workers - self._arrived} of this rank's workers")
                with suppress(TimeoutError):
                    await asyncio.wait_for(mark.done.wait(), 1)
        finally:
            if mark is self._step_mark:
                self._arrived -= 1
        await self._wait(mark)

    async def _release_workers(self) -> None:
        if self._arrived and self._arrived >= self._workers:
            mark, self._step_mark, self._arrived = self._step_mark, _Mark(is_step=True), 0
            self._marks.append(mark)
            await uninterrupted(self._channel.put(mark))

    async def _wait(self, mark: _Mark) -> None:
        await mark.done.wait()
        if mark.error is not None:
            raise mark.error

    async def _send_forever(self) -> None:
        settings, held = self.settings, list[Outgoing]()
        eager = settings.mode == "async"
        age_s = settings.age_max_s if eager else 0
        while batch := await self._channel.get_batch(
            settings.queue_max, age_s, lambda item: isinstance(item, _Mark)
        ):
            for item in batch:
                if isinstance(item, Outgoing):
                    held.append(item)
                else:
                    item.finish(await self._deliver(held, item.is_step))
                    self._marks.remove(item)
                    held = []
            if eager and held:
                await self._deliver(held, is_step=False)
                held = []

    async def _deliver(self, gradients: list[Outgoing], is_step: bool) -> BaseException | None:
        if self._failure is None:
            try:
                await self._delivery.deliver(gradients, is_step=is_step)
            except GroupError as error:
                return error  # the step is kept, and goes on if the missing rank returns
            except Exception as error:
                # Sending it again might apply it twice, so every later call raises this.
                _advise(error, _REJOIN)
                self._failure = error
        return self._failure


def _advise(error: Exception, remedy: str) -> None:
    """A shard's own advice is for a plain handle."""
    if isinstance(error, ClusterError) and error.code == "table_replaced":
        error.detail = f"{error.detail.partition('. Open it again')[0]}. {remedy}"
        error.args = (error.detail,)
