"""This shard's groups by name, and where each of their requests goes.

With a log, their members, steps and barriers outlive the process. Their messages do not.
"""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from shardwell.protocol import group_requests as requests
from shardwell.protocol import replies
from shardwell.protocol.bundles import StepBundle
from shardwell.protocol.errors import ClusterError, ConflictError, InvalidInputError
from shardwell.protocol.layout import Layout
from shardwell.protocol.limits import GROUPS_MAX
from shardwell.protocol.requests import array_bytes
from shardwell.protocol.resize_requests import MoveMessage
from shardwell.protocol.shard_requests import Note
from shardwell_server.groups.barriers import Barriers
from shardwell_server.groups.mailboxes import Mailboxes
from shardwell_server.groups.roster import Roster, Seat
from shardwell_server.groups.steps import Steps
from shardwell_server.log.entries import Memo
from shardwell_server.log.journal import Journal
from shardwell_server.shard.memory import GROUPS
from shardwell_server.shard.sessions import POLL_S

_ALIGN_WITHIN_S = 10
_HAS_MESSAGES = "messages"  # the key of a memo
_IDLE_LOOKS_MAX = 20  # counted, not timed: after a pause of the shard, all members seem dead


class _Group:
    def __init__(self, name: str, size: int, journal: Journal) -> None:
        self._journal = journal
        self._topic = _topic(name)
        memos = journal.memos.of(self._topic)
        self.roster = Roster(name, size)
        for key, memo in memos.items():
            if key.startswith("seat/"):
                self.roster.recall(memo["rank"], Seat(**memo["seat"]), is_alive=memo["is_alive"])
        self.barriers = Barriers(self.roster, self.remember, memos)
        self.steps = Steps(self.roster, journal, self._topic)
        self.mailboxes = Mailboxes(self.roster, journal.shard.place.layout.epoch)
        self.holds_arrays = False
        self.idle_looks = 0
        # Messages that were sent before it was made were in an earlier process's memory.
        self.lost_messages = self.has_messages = _HAS_MESSAGES in memos

    async def remember(self, key: str, content: dict[str, Any]) -> None:
        await self._journal.note(Memo(self._topic, key, content))

    async def remember_seat(self, rank: int) -> None:
        seat, size = self.roster.seats[rank], self.roster.size
        memo = {"rank": rank, "size": size, "seat": asdict(seat), "is_alive": not seat.is_dead}
        await self.remember(f"seat/{rank}", memo)

    async def note_messages(self) -> None:
        if not self.has_messages:
            await self.remember(_HAS_MESSAGES, {})
            self.has_messages = True

    def release(self) -> None:
        """A rank that does come back is asked for its gradients again, and told of lost mail."""
        self.lost_messages |= self.mailboxes.clear()
        for rank in self.roster.seats:
            self.steps.forget(rank)
            self.barriers.forget(rank)
        self.holds_arrays = False

    def leave(self, request: requests.Leave) -> replies.Left:
        seat = self.roster.seat_of(request)
        seat.has_left, seat.alive_until = not request.failed, 0
        self.mailboxes.acknowledge(request.rank, request.received)
        self.barriers.forget(request.rank)
        self.barriers.advance()
        self.steps.advance()
        return replies.Left(self.mailboxes.unread(request.rank))


class Groups:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._shard = journal.shard
        self._groups: dict[str, _Group] = {}
        self._arriving: dict[str, list[MoveMessage]] = {}  # by group, until a resize commits
        self._joining = asyncio.Lock()
        self._holds_steps = False
        self._epoch = self._shard.place.layout.epoch

    def forget_all(self) -> None:
        """They are made again from what the journal remembers."""
        self._groups.clear()
        self._arriving.clear()

    def release_deserted(self) -> None:
        """Free the gradients and messages of groups whose members have all gone."""
        for group in self._groups.values():
            is_idle = group.holds_arrays and group.roster.is_abandoned
            group.idle_looks = group.idle_looks + 1 if is_idle else 0
            if group.idle_looks > _IDLE_LOOKS_MAX:
                group.release()
                self._shard.memory.give_back_soon()

    async def hold_steps(self, wanted: Mapping[str, int]) -> dict[str, int]:
        """Apply no step but up to those `wanted`. It gives the open step of each living group."""
        self._holds_steps, clock = True, asyncio.get_running_loop().time
        names = [topic.partition("/")[2] for topic in self._journal.memos.family("group")]
        living = {name: g for name in names if (g := self._find(name)) and not g.roster.is_deserted}
        for name, group in self._groups.items():
            group.steps.limit = max(group.steps.number, wanted.get(name, 0))
            group.steps.advance()
        deadline = clock() + _ALIGN_WITHIN_S
        for name, group in self._groups.copy().items():
            while group.steps.is_applying or (
                name in living and group.steps.number < wanted.get(name, 0)
            ):
                if clock() > deadline:
                    detail = f"a sync step of group {name!r} has reached only some shards"
                    raise ConflictError(detail, "resize_failed")
                await asyncio.sleep(0.002)
        return {name: group.steps.number for name, group in living.items()}

    def leaving(self, resize: str, target: Layout) -> list[MoveMessage]:
        """The messages whose mailboxes are elsewhere in that layout."""
        (shard, layout), messages = self._shard.place, list[MoveMessage]()
        for name, group in self._groups.items():
            messages += [
                MoveMessage(resize, name, to, type, each.sender or 0, each.number, each.arrays)
                for to, type, each in group.mailboxes.waiting()
            ]
            if group.lost_messages and not group.roster.is_deserted:
                ranks = [rank for rank in range(group.roster.size) if layout.home_of(rank) == shard]
                one_for_each_home = {target.home_of(rank): rank for rank in ranks}.values()
                messages += [
                    MoveMessage(resize, name, to, "_", 0, 0, is_lost=True)
                    for to in one_for_each_home
                ]
        return [each for each in messages if target.home_of(each.to) != shard]

    async def expect(self, message: MoveMessage) -> None:
        """It does not look for the group: shard 0 may still be telling this shard of that."""
        self._shard.memory.require_room(array_bytes(message), GROUPS)
        if message.group not in self._arriving:
            await self._journal.note(Memo(_topic(message.group), _HAS_MESSAGES, {}))
        arrays = {name: array.copy() for name, array in message.arrays.items()}
        self._arriving.setdefault(message.group, []).append(message.changed({"arrays": arrays}))

    def follow_placement(self) -> None:
        """Once a resize has committed or failed, steps go on. Ranks send their parts anew."""
        before, self._epoch = self._epoch, self._shard.place.layout.epoch
        if self._shard.placement.stage in ("copying", "fenced"):
            return
        self._holds_steps = False
        if self._epoch != before:
            self._enter_new_layout()
        self._arriving.clear()
        for group in self._groups.values():
            group.steps.limit = math.inf
            group.steps.advance()

    async def answer(
        self, request: requests.FromMember[Any], piece: StepBundle | None = None
    ) -> replies.Reply:
        """A step may come with a `piece` of its gradients."""
        self._require_right_shard(request)
        if isinstance(request, requests.Join):
            async with self._joining:
                return await self._join(request)
        group = self._find(request.group)
        may_have_ended = self._journal.log is not None or self._epoch > 0
        if group is None and isinstance(request, requests.Leave) and may_have_ended:
            return replies.Left(0)  # all had left before the restart, or the resize
        if group is None:
            raise ClusterError(
                f"it does not know group {request.group!r}: it has restarted", "group_lost"
            )
        if isinstance(request, requests.Send | requests.Receive) and group.lost_messages:
            detail = f"it may have lost messages of group {request.group!r}: it has restarted, "
            detail += "or no rank was left"
            raise ClusterError(detail, "group_lost")
        seat = group.roster.seat_of(request)
        if held_bytes := array_bytes(request) + (piece.bundle.nbytes if piece else 0):
            self._shard.memory.require_room(held_bytes, GROUPS)
            group.holds_arrays = True
        match request:
            case requests.Leave():
                left = group.leave(request)
                await group.remember_seat(request.rank)
                if not group.roster.expected():
                    await self._journal.note(Memo(_topic(request.group)))
                return left
            case requests.Heartbeat():
                group.mailboxes.acknowledge(request.rank, request.received)
            case requests.Meet():
                return await group.barriers.meet(request)
            case requests.Step():
                return await group.steps.contribute(request, piece)
            case requests.StopStepping():
                seat.is_stepping = False
                await group.remember_seat(request.rank)
                group.steps.advance()
                group.barriers.advance()
            case requests.Send():
                group.roster.require_rank(request.to)
                await group.note_messages()
                return await group.mailboxes.send(request)
            case requests.Receive():
                return await group.mailboxes.receive(request)
        return replies.Done()

    def _require_right_shard(self, request: requests.FromMember[Any]) -> None:
        """A client of the first release names no epoch, but a mailbox that has moved shows it."""
        self._shard.require_epoch(request.epoch)
        if self._epoch and isinstance(request, requests.Send | requests.Receive):
            shard, layout = self._shard.place
            rank = request.to if isinstance(request, requests.Send) else request.rank
            if layout.home_of(rank) != shard:
                self._shard.require_epoch(layout.epoch - 1)

    def _enter_new_layout(self) -> None:
        for name in self._arriving.keys() - self._groups.keys():
            if (new := self._find(name)) is not None:  # else it has ended
                new.lost_messages = False  # its only ones are those that arrive now
        for name, group in self._groups.items():
            arrived = self._arriving.get(name, [])
            group.lost_messages |= any(each.is_lost for each in arrived)
            group.holds_arrays |= bool(arrived)
            messages = [each for each in arrived if not each.is_lost]
            group.mailboxes.move_in(self._shard.place, messages)
            for rank in group.roster.seats:
                group.steps.forget(rank)

    def _find(self, name: str) -> _Group | None:
        if name not in self._groups:
            memos = self._journal.memos.of(_topic(name)).values()
            if size := next((memo["size"] for memo in memos if "size" in memo), None):
                self._start(name, size)
        return self._groups.get(name)

    async def _join(self, request: requests.Join) -> replies.Joined:
        if request.rank >= request.size:
            raise InvalidInputError(f"a group of {request.size} has no rank {request.rank}")
        group = self._find(request.group)
        if group is None or group.roster.is_new_run(request):
            self._make_room()
            if self._journal.memos.of(_topic(request.group)):
                await self._journal.commit(Note(), memo=Memo(_topic(request.group)))
            group = self._start(request.group, request.size)
        if group.roster.admit(request):
            group.barriers.forget(request.rank)
            group.steps.forget(request.rank)
            # The whole job may have been killed and started again. A rank that still waits asks
            # all the time, and would only bring its part anew.
            for rank, seat in group.roster.seats.items():
                if seat.silent_s > 1.5 * POLL_S:
                    group.barriers.forget_waits(rank)
                    group.steps.forget(rank)
        await group.remember_seat(request.rank)
        return replies.Joined(group.steps.number)

    def _start(self, name: str, size: int) -> _Group:
        group = self._groups[name] = _Group(name, size, self._journal)
        if self._holds_steps:
            group.steps.limit = group.steps.number
        return group

    def _make_room(self) -> None:
        if len(self._groups) >= GROUPS_MAX:
            groups = self._groups.items()
            self._groups = {name: each for name, each in groups if not each.roster.is_deserted}
        if len(self._groups) >= GROUPS_MAX:
            raise InvalidInputError(f"a cluster is limited to {GROUPS_MAX} groups", "too_large")


def _topic(group: str) -> str:
    return f"group/{group}"
