"""The coordinator's recovery loop, which repairs what a crash or a failover has left behind.

It finishes interrupted transactions, discards staged loads that no transaction refers to, and
quarantines tables. A table is quarantined when some shard has lost its part of it: the other shards
then refuse to serve theirs, so that no client trains on a fraction of a model.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from shardwell.cluster.state import ClusterState
from shardwell.protocol import shard_requests
from shardwell.protocol.errors import ShardwellError
from shardwell_server.coordinator.commands import CommandBroadcaster
from shardwell_server.coordinator.resize import ResizeCoordinator
from shardwell_server.coordinator.transaction import LAYOUT_SUBJECT
from shardwell_server.coordinator.two_phase_commit import TransactionManager

_POLL_EVERY_S = 0.2
_RETRY_AFTER_S = 1
_log = logging.getLogger("shardwell")


class Reconciler:
    """Reconciles the cluster at start-up, after a promotion, and whenever it is requested.

    `lock` takes the coordinator's locks, which keep recovery from overlapping a client's request.
    """

    def __init__(
        self,
        commands: CommandBroadcaster,
        transactions: TransactionManager,
        resizer: ResizeCoordinator,
        lock: Callable[[], AbstractAsyncContextManager[None]],
    ) -> None:
        self._commands = commands
        self._transactions = transactions
        self._resizer = resizer
        self._lock = lock
        self._is_requested = True
        self._may_have_quarantine = True  # an earlier process may have left some

    def request(self) -> None:
        """Make `run` reconcile the cluster soon."""
        self._is_requested = True

    async def run(self, is_primary: Callable[[], bool]) -> None:
        """Serve requests until cancelled, and retry each until it succeeds."""
        last_error = ""
        while True:
            if self._is_requested and is_primary():
                try:
                    await self._reconcile()
                    last_error = ""
                except ShardwellError as error:
                    if str(error) != last_error and self._transactions.pending:
                        _log.warning("an interrupted change cannot be finished yet: %s", error)
                    self._is_requested, last_error = True, str(error)
                    await asyncio.sleep(_RETRY_AFTER_S)
            if not is_primary():
                self.request()  # for the moment when this backup is promoted
            await asyncio.sleep(_POLL_EVERY_S)

    async def update_quarantine(self) -> ClusterState:
        """Quarantine exactly the tables that are unhealthy now, and return the cluster's state.

        The caller holds the lock.
        """
        cluster_state = await self._commands.describe_cluster()
        if cluster_state.faults or self._may_have_quarantine:
            self._may_have_quarantine = True  # also if the broadcast reaches only some shards
            problems = {table: error.to_problem() for table, error in cluster_state.faults.items()}
            generations = {table: cluster_state.generations_of(table) for table in problems}
            await self._commands.broadcast(shard_requests.Fence(problems, generations))
            self._may_have_quarantine = bool(problems)
        return cluster_state

    async def _reconcile(self) -> None:
        # An interrupted resize comes first, because the shards may disagree until it has ended.
        pending = self._transactions.pending
        if any(LAYOUT_SUBJECT in transaction.subjects for transaction in pending):
            self._resizer.notify_launcher()
            async with self._lock():
                await self._transactions.finish_pending([LAYOUT_SUBJECT])
        self._resizer.notify_launcher()
        # Wait for unreachable shards here, outside the lock, so that no change queues behind us.
        await self._commands.describe_cluster()
        async with self._lock():
            self._is_requested = False
            try:
                await self._transactions.finish_pending()
            finally:
                cluster_state = await self.update_quarantine()
            # No transaction is pending now, so whatever is still staged is an orphan.
            if any(shard.staged for shard in cluster_state.shards):
                await self._commands.broadcast(shard_requests.DiscardLoad())
