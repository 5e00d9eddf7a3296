"""One shard's part in a resize. Only its placement is logged.

So a restart or a failover before the commit makes the resize fail, and one after it costs nothing.
"""

import asyncio
from collections.abc import Callable, Iterable

from shardwell.cluster.catalog import reach_primaries
from shardwell.network.cluster import Cluster
from shardwell.network.peer import Peer
from shardwell.protocol import resize_requests as requests
from shardwell.protocol.errors import ClusterError, ConflictError
from shardwell.protocol.replies import Removed, Resizing, StepsReached
from shardwell.protocol.resize_requests import Placement
from shardwell.protocol.shard_requests import DescribePart, DropPart, LoadRows, Note, Reconcile
from shardwell_server.groups.registry import Groups
from shardwell_server.log.entries import Memo
from shardwell_server.log.journal import Journal
from shardwell_server.resizing.mover import Mover
from shardwell_server.tables.table import STEP_ROWS, ranges_from

_MEMOS_PER_REQUEST = 200
_SHARED_FAMILIES = ("group", "clear")


class Participant:
    def __init__(
        self, journal: Journal, groups: Groups, cluster: Cluster, term: Callable[[], int | None]
    ) -> None:
        self._journal = journal
        self._shard = journal.shard
        self._groups = groups
        self._cluster = cluster
        self._term = term
        self._mover: Mover | None = None
        self._moving: asyncio.Task[None] | None = None
        self._planned_in: int | None = None  # the term
        self._ending = asyncio.Lock()

    @property
    def progress(self) -> Resizing | None:
        placement, mover = self._shard.placement, self._mover
        if placement.resize is None or placement.stage is None:
            return None
        return Resizing(
            id=placement.resize,
            stage=placement.stage,
            peers=placement.target or placement.peers,
            share_copied=mover.share_copied if mover else float(placement.stage != "copying"),
            rows_moved=mover.sent_rows.total() if mover else 0,
        )

    async def plan(self, order: requests.PlanResize) -> None:
        shard, placement = self._shard, order.placement
        if shard.placement.resize == order.resize:
            self._own(order.resize)
            return
        if shard.placement.resize is not None or (not shard.place.is_member and shard.tables):
            raise ConflictError("it is still in another resize", "resize_refused")
        if shard.place.is_member and placement.layout != shard.place.layout:
            raise ConflictError("it has another layout than shard 0", "resize_refused")
        if placement.target is None or placement.resize != order.resize:
            raise ConflictError("the plan is not that of this resize", "resize_refused")
        self._planned_in = self._term()
        await self._journal.commit(placement, is_synced=True)
        for add in () if shard.place.is_member else order.tables:
            await self._journal.commit(add, is_synced=False)
        peers = dict(enumerate(self._cluster.peers_at(placement.target)))
        self._mover = Mover(shard, order.resize, placement.next_layout, peers)

    async def copy(self, order: requests.CopyRows) -> None:
        mover = self._own(order.resize)
        if self._moving is None:
            self._shard.on_write = mover.note
            self._moving = asyncio.create_task(mover.run(order.rows_per_second))
            self._moving.add_done_callback(lambda _: self._stop_watching())
        copied = asyncio.create_task(mover.has_copied.wait())
        await asyncio.wait([self._moving, copied], return_when=asyncio.FIRST_COMPLETED)
        copied.cancel()
        self._own(order.resize)

    async def hold_steps(self, order: requests.HoldSteps) -> StepsReached:
        self._own(order.resize)
        return StepsReached(await self._groups.hold_steps(order.steps))

    async def fence(self, order: requests.FenceRows) -> None:
        mover, shard = self._own(order.resize), self._shard
        if self._moving is None or not mover.has_copied.is_set():
            raise ConflictError("it has not copied its rows yet", "resize_refused")
        shard.valve.close()
        await self._journal.commit(shard.placement.changed({"stage": "fenced"}), is_synced=True)
        mover.finish()
        await asyncio.wait([self._moving])
        await self._journal.sessions.finish_quick_writes()
        self._own(order.resize)
        await self._hand_over(order.resize)

    async def confirm(self, order: requests.ConfirmResize) -> None:
        self._own(order.resize)
        await self._journal.until_safe(is_synced=True)

    async def end(self, order: requests.EndResize) -> None:
        async with self._ending:
            if (placement := self._shard.placement).resize != order.resize:
                return
            if placement.stage != "cleaning":
                await self._settle(placement, order.is_committed)
            await self._clean()
            done = self._shard.placement.changed({"resize": None, "stage": None})
            await self._journal.commit(done, is_synced=True)

    async def take_rows(self, request: requests.MoveRows) -> Removed:
        self._own(request.resize)
        await self._shard.warm(self._shard.find(request.table, None), request.keys)
        self._own(request.resize)  # still
        chunk = request.keys, request.weights, request.state, request.counts
        record = LoadRows(request.table, False, *chunk, None, request.deleted)
        grown = await self._journal.commit(record)
        assert isinstance(grown, Removed)
        return grown

    async def take_memos(self, request: requests.MoveMemos) -> None:
        for memo in request.memos:
            self._own(request.resize)
            await self._journal.commit(Note(), memo=Memo(*memo))

    async def take_message(self, request: requests.MoveMessage) -> None:
        self._own(request.resize)
        await self._groups.expect(request)

    async def take_layout(self, request: requests.TakeLayout) -> None:
        shard, placement = self._shard, request.placement
        if placement.epoch <= shard.placement.epoch or shard.placement.resize:
            return
        if shard.tables:
            raise ClusterError(
                f"shard {shard.place.shard} restarted with the count of before a resize, "
                f"{shard.place.layout.count}, and has other tables since. Restart it with the "
                "present flags and load a checkpoint, or restart the others with its flags",
                "shards_disagree",
            )
        plain = placement.changed({"resize": None, "stage": None, "target": None})
        await self._journal.commit(plain, is_synced=True)

    async def agree_with_shard_0(self) -> None:
        """For a shard that has missed its word on a resize, or where one has forgotten a resize."""
        own = self._shard.placement
        if own.resize is not None:
            await reach_primaries(self._cluster.peers[:1])
        first = await self._cluster.peers[0].call(DescribePart("_"))
        if own is not self._shard.placement:  # what shard 0 said may be older
            return
        if own.resize is not None and (first.resizing is None or first.resizing.id != own.resize):
            # A retired shard may have missed later resizes, but none begins before every member
            # has been told that the last one failed.
            is_committed = first.epoch > own.epoch and (
                self._shard.place.is_member or first.peers == own.target
            )
            await self.end(requests.EndResize(own.resize, is_committed))
        elif own.resize is None and first.epoch > own.epoch:
            number = self._shard.place.shard
            if own.epoch and own.layout.count <= number < first.shards:
                return  # no resize has named it, so another process has its number
            newer = Placement(first.epoch, first.peers, [*own.counts, first.shards])
            if not self._shard.tables:
                await self.take_layout(requests.TakeLayout(newer))
        elif own.resize is None and first.epoch < own.epoch and self._shard.place.is_member:
            await self._tell_shard_0(own)

    def give_up(self) -> None:
        """What is only in this process's memory."""
        if self._moving is not None:
            self._moving.cancel()
        self._mover = self._moving = None
        self._stop_watching()

    async def _tell_shard_0(self, own: Placement) -> None:
        """If it has gone on alone, it cannot fence this shard's rows, which are now stale."""
        shard, first = self._shard, self._cluster.peers[0]
        try:
            await first.call(requests.TakeLayout(own))
        except ClusterError as error:
            if error.code != "shards_disagree":
                raise
            generations = {name: [table.generation] for name, table in shard.tables.items()}
            shard.fence(dict.fromkeys(shard.tables, error.to_problem()), generations)
        else:
            await first.call(Reconcile())

    def _own(self, resize: str) -> Mover:
        mover, moving = self._mover, self._moving
        if mover is None or mover.resize != resize or self._planned_in != self._term():
            raise ConflictError("it has restarted, or the resize has ended", "resize_failed")
        if moving is not None and moving.done():
            moving.result()
        return mover

    def _stop_watching(self) -> None:
        if self._moving is None or self._moving.done():
            if self._moving is not None and not self._moving.cancelled():
                self._moving.exception()  # whoever asks next is told
            self._shard.on_write = None
            self._shard.valve.speed_up()

    async def _settle(self, placement: Placement, is_committed: bool) -> None:
        shard, sent = self._shard, self._mover.sent_rows if self._mover else {}
        self.give_up()
        changes: dict[str, object] = {"stage": "cleaning", "target": None}
        if is_committed:
            layout = placement.next_layout
            changes |= {"epoch": layout.epoch, "peers": layout.peers}
            changes["retired"] = placement.peers[layout.count :]
            changes["counts"] = sorted({*placement.counts, layout.count})
        await self._journal.commit(placement.changed(changes), is_synced=True)
        for name, table in shard.tables.items() if is_committed else ():
            table.strangers = sent.get(name, 0)

    async def _clean(self) -> None:
        journal, shard, clock = self._journal, self._shard, asyncio.get_running_loop().time
        for name in list(shard.tables):
            if not shard.place.is_member:
                await journal.commit(DropPart(name), is_synced=False)
                continue
            for positions in ranges_from(0, len(shard.tables[name].page(0, STEP_ROWS // 2))):
                began = clock()
                async with shard.holding(shard.find(name, None), positions):
                    await journal.commit(requests.CleanRange(name, positions.start, positions.stop))
                await asyncio.sleep(shard.rest_after(clock() - began))
        for family in () if shard.place.is_member else _SHARED_FAMILIES:
            for topic in journal.memos.family(family):
                await journal.note(Memo(topic))
            self._groups.forget_all()

    async def _hand_over(self, resize: str) -> None:
        journal, (own, layout) = self._journal, self._shard.place
        target = self._shard.placement.next_layout
        peers = self._cluster.peers_at(target.peers)
        if own == 0:
            topics = [topic for each in _SHARED_FAMILIES for topic in journal.memos.family(each)]
            memos = [
                Memo(topic, key, content)
                for topic in topics
                for key, content in journal.memos.of(topic).items()
                if not key.startswith(("barrier/", "messages"))
            ]
            for spare in peers[layout.count :]:
                await _send_memos(spare, resize, memos)
        elif own not in target.shards:
            await _send_memos(peers[0], resize, journal.memos.for_an_heir())
        for message in self._groups.leaving(resize, target):
            await peers[target.home_of(message.to)].call(message)


async def _send_memos(peer: Peer, resize: str, memos: Iterable[Memo]) -> None:
    listed: list[tuple[str, str, dict[str, object]]] = list(memos)  # type: ignore[arg-type]
    for start in range(0, len(listed), _MEMOS_PER_REQUEST):
        await peer.call(requests.MoveMemos(resize, listed[start : start + _MEMOS_PER_REQUEST]))
