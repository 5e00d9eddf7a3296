"""`TableLease`, which makes a job the only writer of some tables, so that it can cache their rows.

One task for each shard renews the lease, by a long poll whose reply lists that shard's recalls.
Another has the lease's owner write its rows back, and holds off reads and writes until the recalls
have ended. The shards' side is in `service/table_leases.py` and `service/recalls.py`.
"""

import asyncio
import math
import os
import secrets
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol import full_rows
from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import (
    ConflictError,
    InvalidInputError,
    ShardwellError,
    UnavailableError,
)
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.lease_requests import AcquireTables, RecallKind, ReleaseTables, RenewTables
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.plans import Plan
from shardwell.runtime.changes import ChangeSignal
from shardwell.tables.full_rows import write_full_rows
from shardwell.tables.inputs import Keys
from shardwell.tables.planner import Planner
from shardwell.transport.fan_out import gather_replies
from shardwell.transport.peer import Peer

# Writes back every changed row, as of the end of one step. If its argument is true, it also forgets
# all rows.
OnRecall = Callable[[bool], Awaitable[None]]
Sizes = NDArray[np.int64]

_DURATION_S = 15.0
_RENEW_EVERY_S = 0.5  # while a recall waits for the owner, and the shards hold no poll
_SAVE_SKEW_S = 2.0  # how long after one shard another may begin its part of a save
_RELEASE_TIMEOUT_S = 5.0


@dataclass
class _Pause:
    """The time from the owner's write-back for a recall until it may write again.

    One for a "change" answers any recall but a revocation, and one for a save only that save's.
    """

    kind: RecallKind
    save_id: str = ""
    answered: set[tuple[RecallKind, str, int]] = field(default_factory=set)  # kind, id and shard

    def answers(self, recall_id: str, kind: RecallKind) -> bool:
        return kind != "revoke" if self.kind == "change" else recall_id == self.save_id

    def has_whole_saves(self, shard_count: int) -> bool:
        """Return whether each save that was answered on one shard has been answered on all."""
        shards = Counter(recall_id for kind, recall_id, _ in self.answered if kind == "save")
        return all(shards[save] >= shard_count for save in {*shards, self.save_id} - {""})


class TableLease:
    """One process's hold on tables, acquired once. Call all but `check` on the client's loop.

    Processes that give the same `job` share the lease. `holder` names them to operators and to
    refused writers. They all lose the lease if one is silent for `duration_s`.
    """

    def __init__(
        self,
        planner: Planner,
        names: Sequence[str],
        on_recall: OnRecall,
        *,
        job: str | None = None,
        holder: str | None = None,
        duration_s: float = _DURATION_S,
    ) -> None:
        self.names = tuple(names)
        self.error: BaseException | None = None  # why the lease has ended
        self.optimizers: list[Optimizer] = []  # as configured now, by table
        self._planner = planner
        self._connection = planner.connection
        self._cluster = planner.connection.cluster
        self._on_recall = on_recall
        self._token = secrets.token_hex(16)
        self._job = job or self._token
        self._holder = holder or f"process {os.getpid()} on {socket.gethostname()}"
        self._duration_s = duration_s
        self._plan = Plan([])
        self._task: asyncio.Task[None] | None = None
        self._changes = ChangeSignal()
        self._recalls: dict[int, dict[str, RecallKind]] = {}  # by shard, from its last reply
        self._confirmed_layout: ShardLayout | None = None  # all its shards had the lease
        self._confirmed_at = 0.0  # at this time
        self._pause: _Pause | None = _Pause("change")
        self._times_forgotten = 0
        self._writes_in_flight = 0

    @property
    def widths(self) -> Sizes:
        """The number of words in a full row, by table."""
        return self._plan.widths

    def check(self) -> None:
        """Raise if the lease has ended. Any thread may call this."""
        if self.error is not None:
            raise self.error

    async def acquire(self) -> None:
        """Take the lease, or raise "table_leased". This waits out the lease of a job that died."""
        connection = self._connection
        await connection.open_all(self.names)
        for name in self.names:
            full_rows.width(connection.opened_table(name).spec)
        connection.before_close.append(self.release)
        try:
            await self._cluster.retry_across_resizes(self._acquire_on_shards)
            connection.use_token(self._token, self.names)
            self._plan = connection.plan(self.names, "full")
            self._task = asyncio.create_task(self._hold())
            await self._until(lambda: self._pause is None)
        except BaseException as error:
            self.error = self.error or error
            await self.release()
            raise

    async def release(self) -> None:
        """Give the lease up, once the owner has written its rows back. A repeat does nothing."""
        if self.release not in self._connection.before_close:
            return
        self._connection.before_close.remove(self.release)
        self._end(InvalidInputError("the lease on these tables was released"))
        if self._task is not None:
            await _cancel([self._task])
        await self._release_on_shards()

    async def read(self, sizes: Sizes, keys: Keys) -> Floats:
        """Return flat full rows in the order of the keys, of which table `n` has `sizes[n]`."""
        while True:
            await self._until(lambda: self._pause is None or self._pause.kind == "save")
            times_forgotten = self._times_forgotten
            rows = await self._planner.fetch_in_order(self._plan, sizes, keys)
            if times_forgotten == self._times_forgotten:  # or a recall may have changed the rows
                self.check()
                return rows

    async def write(self, sizes: Sizes, keys: Keys, rows: Floats) -> None:
        """Store flat full rows. Writes that are in flight together must have no key in common.

        If a shard is unavailable past the deadline, the lease ends, since the write could still
        arrive after a later one. After any other error, the write may be repeated.
        """

        async def write_in_layout() -> None:
            await self._confirm()
            await write_full_rows(self._planner, self._plan, sizes, keys, rows)

        times_forgotten = self._times_forgotten
        await self._until(lambda: self._pause is None or self._pause.kind == "change")
        if self._pause is not None or times_forgotten != self._times_forgotten:
            raise InvalidInputError("these rows were read before a recall, and may be stale")
        self._writes_in_flight += 1
        try:
            await self._cluster.retry_across_resizes(write_in_layout)
        except ShardwellError as error:
            if isinstance(error, UnavailableError) or error.code.startswith("lease_"):
                self._end(error)
            raise
        except asyncio.CancelledError:
            self._end(UnavailableError("a write-back was cancelled, and may yet be applied"))
            raise
        finally:
            self._writes_in_flight -= 1
            self._changes.notify()

    # Acquiring and releasing.

    async def _acquire_on_shards(self) -> None:
        """Ask shard 0 first, so that of two jobs that start together, one gets every shard."""
        tables = {name: self._connection.generation(name) for name in self.names}
        request = AcquireTables(self._job, self._token, tables, self._holder, self._duration_s)
        first, *others = self._cluster.peers
        while self._confirmed_layout is None:
            await first.call(request)
            await gather_replies({shard: peer.call(request) for shard, peer in enumerate(others)})
            try:
                await self._confirm()
            except ConflictError as error:  # one shard took so long that another's grant expired
                if error.code != "lease_expired":
                    raise

    async def _release_on_shards(self) -> None:
        """Tell the shards that can be reached. On the others, the lease expires."""
        cluster = self._cluster
        with suppress(ShardwellError, TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                await cluster.retry_across_resizes(
                    lambda: cluster.call_all(ReleaseTables(self._token, cluster.layout.epoch))
                )

    async def _confirm(self) -> None:
        """Raise unless every shard still has the lease, if there is any doubt of that.

        After a long silence, it may have ended on some shards and not yet on others. After a
        resize, a new shard has shard 0's leases, but may have rows from one where it has ended.
        """
        clock = asyncio.get_running_loop().time
        while (layout := self._cluster.layout) is not self._confirmed_layout or (
            clock() - self._confirmed_at > self._duration_s / 2
        ):
            await self._cluster.call_all(RenewTables(self._token, layout.epoch))
            self._confirmed_layout, self._confirmed_at = layout, clock()

    def _end(self, error: BaseException) -> None:
        self.error = self.error or error
        self._connection.use_token(self._token, ())
        self._changes.notify()

    async def _until(self, condition: Callable[[], object], timeout_s: float = math.inf) -> None:
        """Wait for a condition, but raise as soon as the lease has ended."""
        await self._changes.wait_for(lambda: self.error or condition(), timeout_s)
        self.check()

    # The background tasks.

    async def _hold(self) -> None:
        """Renew the lease and answer its recalls until it ends, and then release it."""
        renewing = asyncio.create_task(self._renew())
        try:
            await self._answer_recalls()
        except Exception as error:
            self._end(error)
        finally:
            await _cancel([renewing])
        await self._release_on_shards()

    async def _renew(self) -> None:
        try:
            await self._cluster.retry_across_resizes(self._renew_on_shards)
        except Exception as error:
            self._end(error)

    async def _renew_on_shards(self) -> None:
        layout, peers = self._cluster.layout, self._cluster.peers
        self._recalls = {shard: r for shard, r in self._recalls.items() if shard < layout.count}
        tasks = [asyncio.create_task(self._renew_on(*each, layout)) for each in enumerate(peers)]
        try:
            await asyncio.gather(*tasks)
        finally:
            await _cancel(tasks)

    async def _renew_on(self, shard: int, peer: Peer, layout: ShardLayout) -> None:
        """Renew the lease on one shard, and keep `_recalls` as that shard lists them."""
        answered: list[str] = []

        def has_news() -> bool:
            now_answered = self._answered_on(shard)
            return now_answered != answered or len(now_answered) == len(self._recalls[shard])

        while True:
            answered, has_replied = self._answered_on(shard), shard in self._recalls
            if self._pause is not None:
                self._pause.answered |= {(self._recalls[shard][r], r, shard) for r in answered}
            try:
                request = RenewTables(self._token, layout.epoch, answered, waits=has_replied)
                self._recalls[shard] = (await peer.call(request)).recalls
            except UnavailableError:
                if self._pause is not None:  # or the owner could wait for ever
                    raise
                await asyncio.sleep(_RENEW_EVERY_S)
            else:
                self._changes.notify()
                await self._until(has_news, _RENEW_EVERY_S)

    def _answered_on(self, shard: int) -> list[str]:
        """Return the ids of those of a shard's recalls that the pause answers."""
        if self._pause is None or self._writes_in_flight:
            return []
        recalls = self._recalls.get(shard, {})
        return [key for key, kind in recalls.items() if self._pause.answers(key, kind)]

    async def _answer_recalls(self) -> None:
        """Have the owner write back for the recalls that are listed, and pause until they end."""
        await self._until(lambda: len(self._recalls) == self._cluster.layout.count)
        while self._pause is not None:
            await self._resume(self._pause)
            await self._until(lambda: any(self._recalls.values()))
            recalls = {key: kind for each in self._recalls.values() for key, kind in each.items()}
            forgets = set(recalls.values()) != {"save"}
            await self._on_recall(forgets)
            self._pause = _Pause("change") if forgets else _Pause("save", next(iter(recalls)))
            self._times_forgotten += forgets
            self._changes.notify()
            await self._until(lambda: not self._writes_in_flight)
            if "revoke" in recalls.values():
                raise ConflictError(
                    "this job's lease was revoked: one of its tables was loaded, cleared or "
                    "dropped, or an in-memory shard has stopped",
                    "lease_revoked",
                )

    async def _resume(self, pause: _Pause) -> None:
        """End a pause, once no shard lists a recall that it has answered."""

        def have_ended() -> bool:
            return not any(map(self._answered_on, self._recalls))

        answered_count = -1
        while answered_count < len(pause.answered) or not have_ended():
            # All shards must save the same step, and a save does not reach them at one instant.
            await self._until(lambda: pause.has_whole_saves(len(self._recalls)), _SAVE_SKEW_S)
            await self._until(have_ended)
            answered_count = len(pause.answered)
            if pause.kind == "change":  # which may have been a `configure`
                tables = (await self._connection.describe_cluster()).tables
                self.optimizers = [tables[name].optimizer for name in self.names if name in tables]
        self._pause = None
        self._changes.notify()


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
