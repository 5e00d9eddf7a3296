"""This shard's groups by name, and where each of their requests goes."""

from typing import Any

from shardwell.protocol import group_requests as requests
from shardwell.protocol import replies
from shardwell.protocol.errors import ClusterError, InvalidInputError
from shardwell.protocol.limits import GROUPS_MAX
from shardwell_server.groups.barriers import Barriers
from shardwell_server.groups.mailboxes import Mailboxes
from shardwell_server.groups.roster import Roster
from shardwell_server.groups.steps import Steps
from shardwell_server.shard import Shard


class _Group:
    def __init__(self, request: requests.Join, shard: Shard) -> None:
        self.roster = Roster(request.group, request.size)
        self.barriers = Barriers(self.roster)
        self.steps = Steps(self.roster, shard)
        self.mailboxes = Mailboxes(self.roster)

    def leave(self, request: requests.Leave) -> replies.Left:
        seat = self.roster.seat_of(request)
        seat.has_left, seat.alive_until = not request.failed, 0
        self.mailboxes.acknowledge(request.rank, request.received)
        self.barriers.forget(request.rank)
        self.barriers.advance()
        self.steps.advance()
        return replies.Left(self.mailboxes.unread(request.rank))


class Groups:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._groups: dict[str, _Group] = {}

    async def answer(self, request: requests.FromMember[Any]) -> replies.Reply:
        if isinstance(request, requests.Join):
            return self._join(request)
        group = self._groups.get(request.group)
        if group is None:
            raise ClusterError(
                f"it does not know group {request.group!r}: it has restarted", "group_lost"
            )
        seat = group.roster.seat_of(request)
        if arrays := getattr(request, "arrays", None):
            self._shard.memory.claim_for_groups(sum(array.nbytes for array in arrays.values()))
        match request:
            case requests.Leave():
                return group.leave(request)
            case requests.Heartbeat():
                group.mailboxes.acknowledge(request.rank, request.received)
            case requests.Meet():
                return await group.barriers.meet(request)
            case requests.Step():
                return await group.steps.contribute(request)
            case requests.StopStepping():
                seat.is_stepping = False
                group.steps.advance()
                group.barriers.advance()
            case requests.Send():
                return await group.mailboxes.send(request)
            case requests.Receive():
                return await group.mailboxes.receive(request)
        return replies.Done()

    def _join(self, request: requests.Join) -> replies.Joined:
        if request.rank >= request.size:
            raise InvalidInputError(f"a group of {request.size} has no rank {request.rank}")
        group = self._groups.get(request.group)
        if group is None or group.roster.is_new_run(request):
            self._make_room()
            group = self._groups[request.group] = _Group(request, self._shard)
        if group.roster.admit(request):
            group.barriers.forget(request.rank)
            group.steps.forget(request.rank)
        return replies.Joined(group.steps.number)

    def _make_room(self) -> None:
        if len(self._groups) >= GROUPS_MAX:
            groups = self._groups.items()
            self._groups = {name: each for name, each in groups if not each.roster.is_deserted}
        if len(self._groups) >= GROUPS_MAX:
            raise InvalidInputError(f"a cluster is limited to {GROUPS_MAX} groups", "too_large")
