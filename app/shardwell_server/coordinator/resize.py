"""The coordinator's side of a resize: a transaction whose prepare phase has several rounds.

The rounds are plan, copy, hold steps, fence and confirm. Training continues until the steps are
held, and a client can cancel until then. The shards clean up after the transaction has ended, so a
table that cannot be cleaned holds up nothing else. resizing/participant.py is the shards' side.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from shardwell.cluster.state import ClusterState
from shardwell.protocol import resize_requests as requests
from shardwell.protocol.errors import ConflictError, ShardwellError
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.replies import ShardInfo
from shardwell.protocol.shard_requests import AddPart, DescribeShard
from shardwell.transport.fan_out import gather_replies
from shardwell.transport.http import check_url
from shardwell_server.coordinator.commands import CommandBroadcaster
from shardwell_server.coordinator.transaction import LAYOUT_SUBJECT, Transaction, TransactionOutcome
from shardwell_server.coordinator.two_phase_commit import TransactionManager
from shardwell_server.resizing import checks
from shardwell_server.resizing.machine_share import MachineShare
from shardwell_server.shard.shard import Shard

_POLL_EVERY_S = 0.2
_log = logging.getLogger("shardwell")


class ResizeCoordinator:
    """Runs one resize at a time. The caller brackets `resize` with `begin` and `end`.

    `save_lock` keeps saves away from the switch, so that each sees all shards in one layout.
    `url_of` returns a shard's URL by its number, and is None if the flags give no such pattern.
    `request_shards` tells a launcher (`shardwell up`) how many shard processes must run, and is
    None if no launcher started this shard. `machine_share` is set if its shards divide a machine.
    """

    def __init__(
        self,
        shard: Shard,
        commands: CommandBroadcaster,
        transactions: TransactionManager,
        save_lock: asyncio.Lock,
        url_of: Callable[[int], str] | None,
        request_shards: Callable[[int], None] | None,
        machine_share: MachineShare | None,
    ) -> None:
        self._shard = shard
        self._commands = commands
        self._transactions = transactions
        self._save_lock = save_lock
        self._url_of = url_of
        self._machine_share = machine_share
        self._request_shards = request_shards or (lambda shards: None)
        self._is_active = False  # between `begin` and `end`
        self._cancelled: asyncio.Event | None = None  # None unless a resize can be cancelled
        self._launch_failure: str | None = None

    def begin(self) -> None:
        """Register a request before it waits for the lock, so that it can be cancelled there."""
        if self._is_active:
            raise checks.resize_refused("another resize is under way")
        self._is_active, self._cancelled = True, asyncio.Event()

    def end(self) -> None:
        """Unregister the request, and let the launcher stop the shards that are not needed."""
        self._is_active, self._cancelled = False, None
        self.notify_launcher()

    def notify_launcher(self) -> None:
        """Request as many shards as the layout, or an interrupted resize, involves."""
        if self._is_active:  # `resize` has asked for its spares, which must keep running
            return
        pending = self._transactions.pending
        counts = [len(urls) for transaction in pending if (urls := transaction.peers)]
        self._request_shards(max([self._shard.place.layout.count, *counts]))

    def report_launch_failure(self, cause: str) -> None:
        """Stop waiting for a spare that the launcher cannot start. Any thread may call this."""
        self._launch_failure = cause

    def cancel(self) -> None:
        """Abort the active resize, or raise if it has finished copying."""
        if self._cancelled is None:
            raise ConflictError("no resize is under way, or it has committed", "resize_refused")
        self._cancelled.set()

    async def resize(self, request: requests.Resize, resize_id: str) -> dict[str, Any]:
        """Run a resize, and return the fields of its reply. The caller holds the change lock."""
        try:
            reply = self._transactions.stored_reply(resize_id)
            return reply or await self._check_and_run(request, resize_id)
        finally:
            if self._shard.placement.stage == "cleaning" and not self._transactions.pending:
                try:
                    await self._commands.broadcast(requests.CleanResize())
                except ShardwellError as error:  # the shard keeps trying
                    _log.warning("a resize has ended, but has left rows behind: %s", error)

    async def _check_and_run(self, request: requests.Resize, resize_id: str) -> dict[str, Any]:
        layout, target = self._shard.place.layout, self._target_of(request)
        checks.require_same_prefix(layout, target)
        reply = {"peers": list(target.peers)}
        if target.peers == layout.peers:
            return reply
        # One layout is a prefix of the other, so the longer one lists every participant.
        urls = max(layout.peers, target.peers, key=len)
        if (machine := self._machine_share) is not None and target.count > layout.count:
            machine.require_space_for_shards(target.count)
        # Shards that the client gave by URL need not be the launcher's.
        spares = await self._wait_for_spares(urls, needs_launcher=not request.peers)
        cluster_state = await self._commands.describe_cluster(joining=spares)
        if any(shard.resizing for shard in cluster_state.shards):  # an interrupted one's rows
            await self._commands.broadcast(requests.CleanResize())
            cluster_state = await self._commands.describe_cluster(joining=spares)

        changes = {"resize": resize_id, "stage": "copying", "target": target.peers}
        placement = self._shard.placement.with_changes(changes)
        if machine is not None:
            machine.require_space_for_copy([*cluster_state.shards, *spares], target)
            members = [machine.during_resize(info, placement) for info in cluster_state.shards]
            spares = [machine.during_resize(info, placement) for info in spares]
            cluster_state = ClusterState(members)
        checks.require_ready(cluster_state, spares, target)

        plan = requests.PlanResize(
            resize_id, placement, self._tables_for_spares(cluster_state, target)
        )
        rate_per_shard = None
        if request.rows_per_second is not None:
            rate_per_shard = max(1, layout.share_of(int(request.rows_per_second)))
        transaction = Transaction(
            id=resize_id,
            subjects=[LAYOUT_SUBJECT],
            prepare=requests.ConfirmResize(resize_id),
            commit=requests.EndResize(resize_id, is_committed=True),
            abort=[requests.EndResize(resize_id, is_committed=False)],
            retries_prepare=False,  # the copy's progress is in memory only
            outcome=TransactionOutcome(reply),
            peers=list(urls),
        )
        async with AsyncExitStack() as until_ended:

            async def early_rounds() -> None:
                await self._copy_rows(plan, rate_per_shard, urls)
                await until_ended.enter_async_context(self._save_lock)
                await self._fence(resize_id, urls)

            return await self._transactions.execute(transaction, early_rounds)

    async def _wait_for_spares(
        self, urls: Sequence[str], *, needs_launcher: bool
    ) -> list[ShardInfo]:
        """Have the launcher start the shards beyond the current layout, and describe them."""
        self._launch_failure = None
        self._request_shards(len(urls))
        spares = self._commands.cluster.peers_at(urls)[self._shard.place.layout.count :]
        call: Awaitable[Any] = gather_replies(
            {index: spare.call(DescribeShard()) for index, spare in enumerate(spares)}
        )
        if needs_launcher:
            call = self._unless_launch_fails(call)
        (descriptions,) = await self._unless_cancelled([call])
        return list(descriptions.values())

    async def _copy_rows(
        self, plan: requests.PlanResize, rows_per_second: float | None, urls: Sequence[str]
    ) -> None:
        """Have every shard log the plan, and send the rows that leave it."""
        commands, resize_id = self._commands, plan.resize
        # Shard 0 plans first: a shard aborts any resize that shard 0 does not report.
        await commands.broadcast(plan, urls[:1])
        await commands.broadcast(plan, urls)
        copy = await commands.with_term(requests.CopyRows(resize_id, rows_per_second))
        await self._unless_cancelled([peer.call(copy) for peer in commands.cluster.peers_at(urls)])

    async def _fence(self, resize_id: str, urls: Sequence[str]) -> None:
        """Stop training on every shard, and have each send its last changes."""
        self._require_not_cancelled()
        commands, self._cancelled = self._commands, None
        # Pause each sync group at the latest step that any shard has applied.
        latest_steps: dict[str, int] = {}
        for reply in await commands.broadcast(requests.HoldSteps(resize_id), urls):
            for group, step in reply.steps.items():
                latest_steps[group] = max(step, latest_steps.get(group, 0))
        if latest_steps:
            catch_up = requests.HoldSteps(resize_id, latest_steps)
            await commands.broadcast(catch_up, commands.cluster.layout.peers)
        await commands.broadcast(requests.FenceRows(resize_id), urls)

    async def _unless_launch_fails(self, call: Awaitable[Any]) -> Any:
        """Await `call`, but raise as soon as the launcher reports a failure."""
        task = asyncio.ensure_future(call)
        try:
            while True:
                await asyncio.wait([task], timeout=_POLL_EVERY_S)
                if task.done():
                    return task.result()
                if self._launch_failure is not None:
                    raise checks.resize_refused(self._launch_failure)
        finally:
            task.cancel()

    async def _unless_cancelled(self, calls: list[Any]) -> list[Any]:
        """Await all `calls`, but raise as soon as one fails or the resize is cancelled."""
        assert self._cancelled is not None
        tasks = list(map(asyncio.ensure_future, calls))
        results = asyncio.gather(*tasks)
        cancellation = asyncio.ensure_future(self._cancelled.wait())
        try:
            futures: list[asyncio.Future[Any]] = [results, cancellation]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            self._require_not_cancelled()
            return results.result()
        finally:
            for task in (*tasks, cancellation):
                task.cancel()
            await asyncio.gather(results, *tasks, cancellation, return_exceptions=True)

    def _require_not_cancelled(self) -> None:
        if self._cancelled is not None and self._cancelled.is_set():
            raise ConflictError("the resize was cancelled, and nothing changed", "resize_failed")

    def _target_of(self, request: requests.Resize) -> ShardLayout:
        """Return the layout that a request asks for, by URLs or by a shard count."""
        layout = self._shard.place.layout
        if layout.peers == ("local",):
            raise checks.resize_refused("a local shard has no peers")
        if request.peers is not None:
            return ShardLayout(layout.epoch + 1, tuple(map(check_url, request.peers)))
        assert request.shards is not None
        new_shards = range(layout.count, request.shards)
        if new_shards and self._url_of is None:
            raise checks.resize_refused("--peers has no {shard}, so give the URLs of all shards")
        new_urls = [self._url_of(shard) for shard in new_shards] if self._url_of else []
        return ShardLayout(layout.epoch + 1, (*layout.peers[: request.shards], *new_urls))

    def _tables_for_spares(self, cluster_state: ClusterState, target: ShardLayout) -> list[AddPart]:
        """Return the commands with which a spare creates its empty part of every table."""
        rows = {name: target.share_of(table.rows) for name, table in cluster_state.tables.items()}
        return [
            AddPart(
                spec=table.spec,
                generation=table.generation,
                optimizer=table.optimizer,
                salt=table.salt,
                expected_rows=0 if table.spec.count_columns else rows[name],
            )
            for name, table in self._shard.catalog.tables.items()
        ]
