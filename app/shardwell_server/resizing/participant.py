"""A shard's side of a resize, as a participant in the coordinator's two-phase commit.

The prepare phase is `plan`, `copy`, `hold_steps`, `fence` and `confirm`, in that order, and `end`
applies the commit or abort. `clean` follows it. Other shards call the `receive_` methods meanwhile.

The shard logs its placement and the rows that it receives, but not the progress of its copy. A
restart or a failover before the commit therefore aborts the resize. One after it loses nothing.
"""

import asyncio
from collections.abc import Callable, Iterable

from shardwell.cluster.state import reach_primaries
from shardwell.protocol import resize_requests as requests
from shardwell.protocol.errors import ClusterError, ConflictError, ShardwellError
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.replies import ResizeProgress, RowCountReply, StepsReached
from shardwell.protocol.resize_requests import Placement
from shardwell.protocol.shard_requests import (
    DescribePart,
    DropPart,
    LoadRows,
    MarkLoss,
    NoOpRecord,
    Reconcile,
)
from shardwell.transport.cluster import Cluster
from shardwell.transport.peer import Peer
from shardwell_server.groups.registry import GroupRegistry
from shardwell_server.resizing.mover import RowMover
from shardwell_server.resizing.outcome import (
    CoordinatorState,
    LayoutOfferDecision,
    ParticipantState,
    ResizeDecision,
    decide,
    decide_on_offer,
    placement_after_decision,
)
from shardwell_server.storage.table import STEP_ROWS, ranges_from
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.entries import MetadataEntry

_METADATA_ENTRIES_PER_REQUEST = 200
# The families of metadata topics that every member has, and that a spare must therefore be sent.
_CLUSTER_WIDE_FAMILIES = ("group", "clear", "table-leases")


class ResizeParticipant:
    """Handles the resize commands that reach one shard.

    `term` returns the term of this shard's Lease, or None if it has no replicas.
    """

    def __init__(
        self,
        pipeline: CommitPipeline,
        groups: GroupRegistry,
        cluster: Cluster,
        term: Callable[[], int | None],
    ) -> None:
        self._pipeline = pipeline
        self._shard = pipeline.shard
        self._groups = groups
        self._cluster = cluster
        self._term = term
        self._mover: RowMover | None = None
        self._mover_task: asyncio.Task[None] | None = None
        self._term_at_plan: int | None = None
        self._end_lock = asyncio.Lock()  # the coordinator and the shard's own loop both take it

    @property
    def progress(self) -> ResizeProgress | None:
        """This shard's progress in the current resize, or None if it is in none."""
        placement, mover = self._shard.placement, self._mover
        if placement.resize is None or placement.stage is None:
            return None
        return ResizeProgress(
            id=placement.resize,
            stage=placement.stage,
            peers=placement.target or placement.peers,
            share_copied=mover.share_copied if mover else float(placement.stage != "copying"),
            rows_moved=mover.sent_rows.total() if mover else 0,
        )

    async def plan(self, command: requests.PlanResize) -> None:
        """Log the plan, and get ready to send and receive rows. A spare creates the tables."""
        shard, placement = self._shard, command.placement
        if shard.placement.resize == command.resize:
            self._require_active(command.resize)
            return
        has_leftover_tables = not shard.place.is_member and bool(shard.catalog.tables)
        if shard.placement.resize is not None or has_leftover_tables:
            raise ConflictError("the shard has not finished an earlier resize", "resize_refused")
        if shard.place.is_member and placement.layout != shard.place.layout:
            raise ConflictError("the shard's layout differs from shard 0's", "resize_refused")
        if placement.target is None or placement.resize != command.resize:
            raise ConflictError("the plan does not describe this resize", "resize_refused")
        self._term_at_plan = self._term()
        await self._pipeline.commit(placement, is_synced=True)
        if not shard.place.is_member:
            for add_table in command.tables:
                await self._pipeline.commit(add_table, is_synced=False)
        peers = dict(enumerate(self._cluster.peers_at(placement.target)))
        self._mover = RowMover(shard, command.resize, placement.next_layout, peers)

    async def copy(self, command: requests.CopyRows) -> None:
        """Start the mover, and return once it has sent every row. It keeps sending changes."""
        mover = self._require_active(command.resize)
        if self._mover_task is None:
            self._mover_task = asyncio.create_task(mover.run(command.rows_per_second))
            self._mover_task.add_done_callback(_mark_error_seen)
        copied = asyncio.create_task(mover.has_copied.wait())
        await asyncio.wait([self._mover_task, copied], return_when=asyncio.FIRST_COMPLETED)
        copied.cancel()
        self._require_active(command.resize)

    async def hold_steps(self, command: requests.HoldSteps) -> StepsReached:
        """Pause the sync groups between two steps, and return the step that each has reached."""
        self._require_active(command.resize)
        return StepsReached(await self._groups.hold_steps(command.steps))

    async def fence(self, command: requests.FenceRows) -> None:
        """Block clients' requests, and send the last changed rows, metadata and messages."""
        mover, shard = self._require_active(command.resize), self._shard
        if self._mover_task is None or not mover.has_copied.is_set():
            raise ConflictError("the shard has not copied its rows yet", "resize_refused")
        shard.ownership.throttle.block_all()
        fenced = shard.placement.with_changes({"stage": "fenced"})
        await self._pipeline.commit(fenced, is_synced=True)
        mover.finish()
        await asyncio.wait([self._mover_task])
        await self._pipeline.dedup.finish_quick_writes()
        self._require_active(command.resize)
        await self._send_metadata_and_messages(command.resize)

    async def confirm(self, command: requests.ConfirmResize) -> None:
        """Vote to commit, once everything that this shard has received is durable."""
        self._require_active(command.resize)
        await self._pipeline.wait_durable(is_synced=True)

    async def end(self, command: requests.EndResize) -> None:
        """Apply the commit or abort. A shard outside the layout also empties itself. Idempotent."""
        shard = self._shard
        if shard.placement.stage != "cleaning":  # or this would wait for the cleaning
            async with self._end_lock:
                placement = shard.placement
                if placement.resize == command.resize and placement.stage != "cleaning":
                    await self._apply_decision(placement, command.is_committed)
        if not shard.place.is_member:
            await self.clean()
        await self._pipeline.wait_durable(is_synced=True)

    async def clean(self, _: requests.CleanResize | None = None) -> None:
        """Delete the rows that a resize has left behind, if there are any. That completes it."""
        async with self._end_lock:
            if self._shard.placement.stage != "cleaning":
                return
            if self._shard.place.is_member:
                await self._drop_foreign_rows()
            else:
                await self._drop_everything()
            finished = self._shard.placement.with_changes({"resize": None, "stage": None})
            await self._pipeline.commit(finished, is_synced=True)

    async def receive_rows(self, request: requests.MoveRows) -> RowCountReply:
        """Store or delete another shard's rows, and return the change in this shard's row count."""
        self._require_active(request.resize)
        await self._shard.catalog.find(request.table).ensure_resident(request.keys)
        self._require_active(request.resize)  # the resize may have ended during the wait
        record = LoadRows(
            table=request.table,
            staged=False,
            keys=request.keys,
            weights=request.weights,
            state=request.state,
            counts=request.counts,
            deleted=request.deleted,
        )
        reply = await self._pipeline.commit(record)
        assert isinstance(reply, RowCountReply)
        return reply

    async def receive_metadata(self, request: requests.MoveMemos) -> None:
        """Log metadata entries that another shard has handed over."""
        for entry in request.memos:
            self._require_active(request.resize)
            await self._pipeline.commit(NoOpRecord(), metadata=MetadataEntry(*entry))

    async def receive_message(self, request: requests.MoveMessage) -> None:
        """Stage a group's message, whose mailbox moves to this shard if the resize commits."""
        self._require_active(request.resize)
        await self._groups.stage_message(request)

    async def adopt_layout(self, request: requests.TakeLayout) -> None:
        """Take a newer layout that this shard has missed, or forgotten in a restart with no log."""
        match decide_on_offer(self._state(), request.placement.epoch):
            case LayoutOfferDecision.ADOPT:
                no_resize = {"resize": None, "stage": None, "target": None}
                placement = request.placement.with_changes(no_resize)
                await self._pipeline.commit(placement, is_synced=True)
            case LayoutOfferDecision.REFUSE:
                shard, layout = self._shard.place
                raise ClusterError(
                    f"shard {shard} restarted with --shards {layout.count}, which a resize had "
                    "changed, and has been given new tables since. Restart it with the current "
                    "flags and load a checkpoint, or restart the other shards with its flags",
                    "shards_disagree",
                )

    async def skip_to_layout(self, layout: ShardLayout, cause: str) -> None:
        """Take the cluster's layout, on a shard whose data folder is from before a resize.

        Its rows were placed by another layout, so it discards them, and marks its tables with
        `cause`. It does so before the change, in case of a crash, and again after it, which gives
        each dense table the blocks that this shard now owns.
        """
        async with self._end_lock:
            self.abort_copy()
            catalog, counts = self._shard.catalog, {*self._shard.placement.counts, layout.count}
            discard = MarkLoss(cause, list(catalog.tables), list(catalog.staged), True)
            placement = Placement(layout.epoch, list(layout.peers), sorted(counts))
            await self._pipeline.commit(discard)
            await self._pipeline.commit(placement)
            if self._shard.place.is_member:
                await self._pipeline.commit(discard)
            else:
                await self._drop_everything()
            await self._pipeline.wait_durable(is_synced=True)

    async def reconcile_with_coordinator(self) -> None:
        """Compare this shard's placement with shard 0's, and repair any difference.

        They differ after a lost commit or abort message, or after a restart without a log.
        """
        placement = self._shard.placement
        if placement.resize is not None:
            await reach_primaries(self._cluster.peers[:1])
        # Asking about one table that need not exist keeps the reply small.
        info = await self._cluster.peers[0].call(DescribePart("_"))
        if placement is not self._shard.placement:  # the reply may predate the new placement
            return
        layout = ShardLayout(info.epoch, tuple(info.peers))
        progress = info.resizing
        undecided = progress.id if progress and progress.stage != "cleaning" else None
        coordinator = CoordinatorState(layout, undecided)
        match decision := decide(self._state(), coordinator):
            case ResizeDecision.COMMIT | ResizeDecision.ABORT:
                assert placement.resize is not None
                is_committed = decision is ResizeDecision.COMMIT
                await self.end(requests.EndResize(placement.resize, is_committed))
            case ResizeDecision.ADOPT_LAYOUT:
                current = Placement(layout.epoch, info.peers, [*placement.counts, layout.count])
                await self.adopt_layout(requests.TakeLayout(current))
            case ResizeDecision.INFORM_COORDINATOR:
                await self._inform_coordinator(placement)

    def abort_copy(self) -> None:
        """Stop and forget the mover. The logged placement stays until `end` is called."""
        if self._mover_task is not None:
            self._mover_task.cancel()
        self._mover = self._mover_task = None

    def _state(self) -> ParticipantState:
        shard = self._shard
        return ParticipantState(shard.place.shard, shard.placement, bool(shard.catalog.tables))

    def _require_active(self, resize_id: str) -> RowMover:
        """Return the resize's mover. Raise if it failed, or was lost to a restart or failover."""
        mover, task = self._mover, self._mover_task
        if mover is None or mover.resize_id != resize_id or self._term_at_plan != self._term():
            raise ConflictError("the shard has restarted, or the resize has ended", "resize_failed")
        if task is not None and task.done():
            task.result()
        return mover

    async def _inform_coordinator(self, placement: Placement) -> None:
        """Send shard 0 the layout that it has forgotten.

        Shard 0 refuses if it has created or loaded tables in its old layout. This shard's rows are
        then stale, and it fences them itself, because shard 0 may not know that it exists.
        """
        catalog, coordinator = self._shard.catalog, self._cluster.peers[0]
        try:
            await coordinator.call(requests.TakeLayout(placement))
        except ClusterError as error:
            if error.code != "shards_disagree":
                raise
            generations = {name: [table.generation] for name, table in catalog.tables.items()}
            catalog.quarantine(dict.fromkeys(catalog.tables, error.to_problem()), generations)
        else:
            await coordinator.call(Reconcile())

    async def _apply_decision(self, placement: Placement, is_committed: bool) -> None:
        """Log the layout that the resize ends in, which also unblocks clients' requests."""
        sent_rows = self._mover.sent_rows if self._mover else {}
        self.abort_copy()
        decided = placement_after_decision(placement, is_committed=is_committed)
        await self._pipeline.commit(decided, is_synced=True)
        if is_committed:
            for name, table in self._shard.catalog.tables.items():
                table.foreign_rows = sent_rows.get(name, 0)

    async def _drop_foreign_rows(self) -> None:
        """Clean every table that is not clean yet, and then raise the first one's error."""
        tables, failures = self._shard.catalog.tables, []
        for name in [name for name in tables if tables[name].foreign_rows is not None]:
            try:
                await self._drop_foreign_rows_of(name)
            except ShardwellError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    async def _drop_foreign_rows_of(self, name: str) -> None:
        """Delete the rows that other shards own, in small steps that leave time for clients."""
        shard, clock = self._shard, asyncio.get_running_loop().time
        for positions in ranges_from(0, len(shard.catalog.find(name).page(0, STEP_ROWS // 2))):
            started_at = clock()
            record = requests.DropForeignRange(name, positions.start, positions.stop)
            async with shard.catalog.find(name).prefetched(positions):
                await self._pipeline.commit(record)
            await asyncio.sleep(shard.backoff_after(clock() - started_at))
        shard.catalog.find(name).foreign_rows = None

    async def _drop_everything(self) -> None:
        """Empty a shard that is outside the layout, so that a later resize can add it."""
        for name in list(self._shard.catalog.tables):
            await self._pipeline.commit(DropPart(name), is_synced=False)
        for family in _CLUSTER_WIDE_FAMILIES:
            for topic in self._pipeline.metadata_store.topics_in_family(family):
                await self._pipeline.commit_metadata(MetadataEntry(topic))
            self._groups.clear()

    async def _send_metadata_and_messages(self, resize_id: str) -> None:
        """Hand over everything other than rows that has a new owner in the target layout."""
        shard, layout = self._shard.place
        target = self._shard.placement.next_layout
        peers = self._cluster.peers_at(target.peers)
        if shard == 0:
            entries = self._metadata_for_spares()
            for spare in peers[layout.count :]:
                await _send_metadata(spare, resize_id, entries)
        elif shard not in target.shards:
            # Clients send a retired shard's retries to shard 0, which must deduplicate them.
            await _send_metadata(peers[0], resize_id, self._pipeline.metadata_store.dedup_entries())
        for message in self._groups.outgoing_messages(resize_id, target):
            await peers[target.mailbox_shard(message.to)].call(message)

    def _metadata_for_spares(self) -> list[MetadataEntry]:
        """Return the cluster-wide metadata, without the barriers and mailboxes of this shard."""
        store = self._pipeline.metadata_store
        return [
            MetadataEntry(topic, key, content)
            for family in _CLUSTER_WIDE_FAMILIES
            for topic in store.topics_in_family(family)
            for key, content in store.get_topic(topic).items()
            if not key.startswith(("barrier/", "messages"))
        ]


def _mark_error_seen(task: asyncio.Task[None]) -> None:
    """Keep asyncio from logging the mover's error, which the resize's next command raises."""
    if not task.cancelled():
        task.exception()


async def _send_metadata(peer: Peer, resize_id: str, entries: Iterable[MetadataEntry]) -> None:
    tuples: list[tuple[str, str, dict[str, object]]] = list(entries)  # type: ignore[arg-type]
    for start in range(0, len(tuples), _METADATA_ENTRIES_PER_REQUEST):
        batch = tuples[start : start + _METADATA_ENTRIES_PER_REQUEST]
        await peer.call(requests.MoveMemos(resize_id, batch))
