"""The coordinator, which runs on shard 0 and handles every request that changes the whole cluster.

`execute` may be called concurrently. Changes to tables and to the layout are transactions
(two_phase_commit.py), and hold the change lock. Saves and deletions of checkpoints hold the save
lock. A change to tables or a purge takes both, in that order. A resize takes the save lock only to
switch the layout, so that saves continue while it copies. Publishing and rolling back take neither.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import xxhash

from shardwell.cluster.state import ClusterState
from shardwell.protocol import replies, requests
from shardwell.protocol.errors import CheckpointError, PartialWriteError, ShardwellError
from shardwell.protocol.model import EVERY_NAMESPACE, is_temporary, split_name
from shardwell.protocol.requests import WriteId
from shardwell.protocol.resize_requests import Resize
from shardwell.protocol.shard_requests import PurgePart
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import channels, purge, repository
from shardwell_server.checkpoints.manifest_cache import CheckpointLister
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.coordinator import loads, releases, table_changes
from shardwell_server.coordinator.commands import CommandBroadcaster
from shardwell_server.coordinator.origins import OriginRegistry
from shardwell_server.coordinator.reconciler import Reconciler
from shardwell_server.coordinator.resize import ResizeCoordinator
from shardwell_server.coordinator.saves import SaveCoordinator
from shardwell_server.coordinator.transaction import LAYOUT_SUBJECT, Transaction
from shardwell_server.coordinator.transaction_log import TransactionLog
from shardwell_server.coordinator.two_phase_commit import StuckTransaction, TransactionManager
from shardwell_server.resizing.machine_share import MachineShare
from shardwell_server.stores.store import CheckpointStore
from shardwell_server.wal.commit_pipeline import CommitPipeline


class Coordinator:
    """Serializes cluster-wide requests, and hands each to the part that carries it out.

    `store` returns the checkpoint store, or raises if there is none. A resize uses `url_of` to get
    a new shard's URL from its number, and `request_shards` to have `up` run that many processes.
    """

    def __init__(
        self,
        pipeline: CommitPipeline,
        commands: CommandBroadcaster,
        store: Callable[[], CheckpointStore],
        url_of: Callable[[int], str] | None = None,
        request_shards: Callable[[int], None] | None = None,
        machine_share: MachineShare | None = None,
    ) -> None:
        self.checkpointed_at = time.monotonic()  # of the last save or load, or else of the start
        self.origins = OriginRegistry(pipeline)
        self.transactions = TransactionManager(TransactionLog(pipeline), commands)
        self._lock, self._save_lock = asyncio.Lock(), asyncio.Lock()
        self.resizer = ResizeCoordinator(
            pipeline.shard,
            commands,
            self.transactions,
            self._save_lock,
            url_of,
            request_shards,
            machine_share,
        )
        self.saves = SaveCoordinator(commands, self.origins, store)
        self._commands = commands
        self._store = store
        self._lister = CheckpointLister()
        self._reconciler = Reconciler(commands, self.transactions, self.resizer, self._both_locks)
        self._checkpoint_being_saved: str | None = None

    async def execute(
        self, request: requests.ClusterWrite[Any], write_id: WriteId | None = None
    ) -> replies.Reply:
        """Carry out a request. A retry with the same `write_id` does not repeat a transaction."""
        change_id = _change_id(write_id)
        match request:
            case Resize():
                return await self._resize(request, change_id)
            case requests.Publish():
                return await self._publish(request, change_id)
            case requests.Rollback():
                await self._commands.confirm_primary()
                store = self._store()
                return await in_thread(channels.roll_back, store, request.channel, change_id)
            case requests.DeleteCheckpoint() | requests.Prune() | requests.Save():
                async with self._save_lock:
                    await self._commands.confirm_primary()
                    return await self._change_store(request)
        async with self._both_locks():
            await self._commands.confirm_primary()
            if isinstance(request, requests.Load):
                return await self._load(request, change_id)
            if isinstance(request, requests.Purge):
                return await self._purge()
            reply = await self._transact(request, change_id)
            if isinstance(request, requests.AcceptLoss):
                await self._reconciler.update_quarantine()
            return replies.RowCountReply(**reply) if reply else replies.Done()

    def request_reconcile(self) -> None:
        """Make `reconcile_loop` check the cluster soon, as is needed after a shard's restart."""
        self._reconciler.request()

    async def reconcile_loop(self, is_primary: Callable[[], bool]) -> None:
        """Finish interrupted transactions, and quarantine lost tables, until cancelled."""
        await self._reconciler.run(is_primary)

    @asynccontextmanager
    async def _both_locks(self) -> AsyncIterator[None]:
        async with self._lock, self._save_lock:
            yield

    async def _resize(self, request: Resize, change_id: str) -> replies.ResizeReply:
        self.resizer.begin()
        try:
            async with self._lock:
                await self._commands.confirm_primary()
                async with self._save_lock:
                    await self.transactions.finish_pending()
                reply = await self.resizer.resize(request, change_id)
        except ShardwellError as error:
            reply = self.transactions.reply_after_error(change_id, error)
        finally:
            if self.transactions.pending:
                self.request_reconcile()
            self.resizer.end()
        return replies.ResizeReply(**reply)

    async def _publish(self, request: requests.Publish, change_id: str) -> replies.Release:
        """Publish a release.

        This skips the locks: queued behind a long save, it could take effect after its caller had
        timed out.
        """
        store = self._store()
        channel = await in_thread(channels.read_for_publish, store, request)
        reader = await in_thread(releases.verify, store, request, channel)
        await self._commands.confirm_primary()
        # A published checkpoint cannot be replaced, so the save would fail at its very end.
        if request.name == self._checkpoint_being_saved:
            detail = f"checkpoint {request.name!r} is being replaced: publish it once it is saved"
            raise CheckpointError(detail, "store_failed")
        return await in_thread(releases.add, reader, request, change_id, channel)

    async def _purge(self) -> replies.Done:
        """Purge every shard's data folder, and then the store, unless this cluster only serves."""
        await self.transactions.finish_pending([LAYOUT_SUBJECT])
        cluster_state = await self._commands.describe_cluster()
        await self._commands.broadcast(PurgePart())
        try:
            if cluster_state.shards[0].standing.role != "follower":
                await in_thread(purge.purge, self._store())
        except CheckpointError as error:
            if error.code != "no_checkpoint_store":
                raise
        return replies.Done()

    async def _change_store(
        self, request: requests.DeleteCheckpoint | requests.Prune | requests.Save
    ) -> replies.Reply:
        match request:
            case requests.DeleteCheckpoint():
                await in_thread(releases.delete, self._store(), request.name)
                return replies.Done()
            case requests.Prune():
                return await in_thread(releases.prune, self._store(), self._lister, request)
        return await self._save(request)

    async def _save(self, request: requests.Save) -> replies.Checkpoint:
        self._checkpoint_being_saved = request.name
        try:
            for stuck in await self.transactions.try_pending([LAYOUT_SUBJECT]):
                if stuck.transaction.phase == "commit":  # otherwise all shards keep their layout
                    raise stuck.error
            namespaces = {split_name(name).namespace for name in request.tables or [request.name]}
            namespace = namespaces.pop() if len(namespaces) == 1 else EVERY_NAMESPACE
            only = request.subject
            cluster_state = await self._commands.describe_cluster(only, namespace=namespace)
            if only is not None and only not in cluster_state.tables:  # its error lists the others
                cluster_state = await self._commands.describe_cluster(namespace=namespace)
            tables = self._tables_to_save(request, cluster_state)
            checkpoint = await self.saves.save(request, tables, cluster_state)
            self.checkpointed_at = time.monotonic()
            return checkpoint
        finally:
            self._checkpoint_being_saved = None

    def _tables_to_save(self, request: requests.Save, cluster_state: ClusterState) -> list[str]:
        """Return the requested tables, or by default those of the checkpoint's namespace."""
        if request.tables is not None:
            return request.tables
        # A table that is half created or half dropped must not keep the others from being saved.
        incomplete: set[str] = set()
        for transaction in self.transactions.pending:
            incomplete |= transaction.droppable_tables
        namespace = split_name(request.name).namespace
        return [
            name
            for name in cluster_state.tables
            if split_name(name).namespace == namespace
            and not (is_temporary(name) or name in incomplete)
        ]

    async def _load(self, request: requests.Load, change_id: str) -> replies.LoadReply:
        reply = await self._transact(request, change_id)
        self.checkpointed_at = time.monotonic()
        if "metadata" in reply:
            return replies.LoadReply(**reply)
        # This is a stored outcome, which omits the checkpoint's metadata because that can be large.
        try:
            manifest = await in_thread(repository.read, self._store(), request.name)
        except ShardwellError as error:
            # Other errors mean that nothing changed, but the load has committed.
            raise PartialWriteError(
                f"checkpoint {request.name!r} was loaded, but its metadata cannot be read: {error}"
            ) from error
        return replies.LoadReply(**reply, metadata=manifest.metadata)

    async def _transact(
        self, request: requests.ClusterWrite[Any], change_id: str
    ) -> dict[str, Any]:
        """Run a change to tables as a transaction, and return the fields of its reply."""
        try:
            cluster_state, stuck = await self._finish_earlier(request)
            if (reply := self.transactions.stored_reply(change_id)) is not None:
                return reply
            for earlier in stuck:
                if earlier.transaction.id == change_id:  # this request is its retry
                    raise earlier.error
            _require_unblocked(request, [request.subject], stuck)
            transaction, extra_fields = None, {}
            if isinstance(request, requests.Load):
                reader = await in_thread(
                    CheckpointReader.of, self._store(), request.name, request.save_id
                )
                extra_fields = {"metadata": reader.manifest.metadata}
                transaction = await loads.load_transaction(
                    request, change_id, cluster_state, reader, self.origins
                )
            else:
                transaction = await self._transaction_for(request, change_id, cluster_state)
            if transaction is None:
                return {}
            _require_unblocked(request, transaction.subjects, stuck)
            return await self.transactions.execute(transaction) | extra_fields
        except ShardwellError as error:
            if self.transactions.pending:
                self.request_reconcile()
            return self.transactions.reply_after_error(change_id, error)

    async def _finish_earlier(
        self, request: requests.ClusterWrite[Any]
    ) -> tuple[ClusterState, list[StuckTransaction]]:
        """Try the pending transactions on the request's subject, and describe the cluster then."""
        subject = request.subject  # None if the request may touch any table
        await self.transactions.finish_pending([LAYOUT_SUBJECT])
        cluster_state = await self._commands.describe_cluster(subject)
        if not self.transactions.pending:
            return cluster_state, []
        stuck = await self.transactions.try_pending(None if subject is None else [subject])
        await self._reconciler.update_quarantine()
        return await self._commands.describe_cluster(subject), stuck

    async def _transaction_for(
        self, request: requests.ClusterWrite[Any], change_id: str, cluster_state: ClusterState
    ) -> Transaction | None:
        """Return the transaction for a change to one table, or None if there is nothing to do."""
        if isinstance(request, requests.Adopt):
            return await loads.import_transaction(request, change_id, cluster_state, self.origins)
        if isinstance(request, requests.CreateTable):
            return table_changes.create_transaction(request, change_id, cluster_state)
        assert isinstance(request, requests.TableChange)
        if request.table not in cluster_state.tables:
            # Fetch all tables, so that the coming error can list the ones that exist.
            cluster_state = await self._commands.describe_cluster()
        return table_changes.change_transaction(request, change_id, cluster_state)


def _require_unblocked(
    request: requests.ClusterWrite[Any],
    tables: Sequence[str | None],
    stuck: list[StuckTransaction],
) -> None:
    """Raise if a stuck transaction has one of these tables, unless the request supersedes it."""
    replaces_tables = isinstance(request, requests.DropTable) or (
        isinstance(request, requests.Load | requests.Adopt) and not request.merge
    )
    for transaction, error in stuck:
        shared = [table for table in tables if table in transaction.subjects]
        if shared and not (replaces_tables and transaction.can_be_superseded):
            way_out = ", unless you drop or load the table" if transaction.can_be_superseded else ""
            error.detail = (
                f"an earlier change to table {shared[0]!r} must end first{way_out}: {error.detail}"
            )
            raise error


def _change_id(write_id: WriteId | None) -> str:
    """Return an id that is the same for a request's retries, also at a later coordinator."""
    if write_id is None:
        return secrets.token_hex(8)
    return xxhash.xxh3_64_hexdigest(repr((write_id.client, write_id.sequence)).encode())
