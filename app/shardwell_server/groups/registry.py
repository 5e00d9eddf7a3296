"""This shard's groups by name, and where each of their requests goes.

With a log, their members, steps and barriers outlive the process. Their messages do not.
"""

import asyncio
from dataclasses import asdict
from typing import Any

from shardwell.protocol import group_requests as requests
from shardwell.protocol import replies
from shardwell.protocol.bundles import StepBundle
from shardwell.protocol.errors import ClusterError, InvalidInputError
from shardwell.protocol.limits import GROUPS_MAX
from shardwell.protocol.requests import array_bytes
from shardwell.protocol.shard_requests import Note
from shardwell_server.groups.barriers import Barriers
from shardwell_server.groups.mailboxes import Mailboxes
from shardwell_server.groups.roster import Roster, Seat
from shardwell_server.groups.steps import Steps
from shardwell_server.log.entries import Memo
from shardwell_server.log.journal import Journal
from shardwell_server.shard.memory import GROUPS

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
        self.mailboxes = Mailboxes(self.roster)
        self.holds_arrays = False
        self.idle_looks = 0
        self.lost_messages = self.has_messages = "messages" in memos

    async def remember(self, key: str, content: dict[str, Any]) -> None:
        await self._journal.note(Memo(self._topic, key, content))

    async def remember_seat(self, rank: int) -> None:
        seat, size = self.roster.seats[rank], self.roster.size
        memo = {"rank": rank, "size": size, "seat": asdict(seat), "is_alive": not seat.is_dead}
        await self.remember(f"seat/{rank}", memo)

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
        self._joining = asyncio.Lock()

    def forget_all(self) -> None:
        """They are made again from what the journal remembers."""
        self._groups.clear()

    def release_deserted(self) -> None:
        """Free the gradients and messages of groups whose members have all gone."""
        for group in self._groups.values():
            is_idle = group.holds_arrays and group.roster.is_abandoned
            group.idle_looks = group.idle_looks + 1 if is_idle else 0
            if group.idle_looks > _IDLE_LOOKS_MAX:
                group.release()

    async def answer(
        self, request: requests.FromMember[Any], piece: StepBundle | None = None
    ) -> replies.Reply:
        """A step may come with a `piece` of its gradients."""
        if isinstance(request, requests.Join):
            async with self._joining:
                return await self._join(request)
        group = self._find(request.group)
        if group is None and isinstance(request, requests.Leave) and self._journal.log:
            return replies.Left(0)  # all had left before the restart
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
                if not group.has_messages:
                    await group.remember("messages", {})
                    group.has_messages = True
                return await group.mailboxes.send(request)
            case requests.Receive():
                return await group.mailboxes.receive(request)
        return replies.Done()

    def _find(self, name: str) -> _Group | None:
        if name not in self._groups:
            memos = self._journal.memos.of(_topic(name)).values()
            if size := next((memo["size"] for memo in memos if "size" in memo), None):
                self._groups[name] = _Group(name, size, self._journal)
        return self._groups.get(name)

    async def _join(self, request: requests.Join) -> replies.Joined:
        if request.rank >= request.size:
            raise InvalidInputError(f"a group of {request.size} has no rank {request.rank}")
        group = self._find(request.group)
        if group is None or group.roster.is_new_run(request):
            self._make_room()
            if self._journal.memos.of(_topic(request.group)):
                await self._journal.commit(Note(), memo=Memo(_topic(request.group)))
            group = self._groups[request.group] = _Group(request.group, request.size, self._journal)
        if group.roster.admit(request):
            group.barriers.forget(request.rank)
            group.steps.forget(request.rank)
        await group.remember_seat(request.rank)
        return replies.Joined(group.steps.number)

    def _make_room(self) -> None:
        if len(self._groups) >= GROUPS_MAX:
            groups = self._groups.items()
            self._groups = {name: each for name, each in groups if not each.roster.is_deserted}
        if len(self._groups) >= GROUPS_MAX:
            raise InvalidInputError(f"a cluster is limited to {GROUPS_MAX} groups", "too_large")


def _topic(group: str) -> str:
    return f"group/{group}"
