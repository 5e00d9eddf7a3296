"""Messages between ranks. A rank's mailboxes, one per type, are on shard `rank % shards`."""

import asyncio
import itertools
from collections import deque

from shardwell.protocol.group_requests import Receive, Send
from shardwell.protocol.layout import Place
from shardwell.protocol.limits import MAILBOX_BYTES_MAX, MAILBOX_MESSAGES_MAX, MAILBOXES_MAX
from shardwell.protocol.replies import Received, Sent
from shardwell.protocol.resize_requests import MoveMessage
from shardwell_server.groups.roster import Roster
from shardwell_server.groups.rounds import briefly


class Mailboxes:
    """A message stays until the next receive acknowledges it, so a lost reply loses nothing."""

    def __init__(self, roster: Roster, epoch: int) -> None:
        self._roster = roster
        self._boxes: dict[tuple[int, str], deque[tuple[Received, int]]] = {}  # with their bytes
        self._number_from(epoch)
        self._changed = asyncio.Condition()

    async def send(self, request: Send) -> Sent:
        key = request.to, request.type
        size_bytes = sum(array.nbytes for array in request.arrays.values())

        def has_room() -> bool:
            box = self._boxes.get(key)
            if box is None:
                return len(self._boxes) < MAILBOXES_MAX
            total_bytes = size_bytes + sum(size for _, size in box)
            # The oldest may have been read already, and so does not count.
            return len(box) <= MAILBOX_MESSAGES_MAX and total_bytes - box[0][1] <= MAILBOX_BYTES_MAX

        async with self._changed:
            await briefly(self._changed.wait_for(has_room))
            if not has_room() or request.to not in self._roster.expected():
                self._roster.require_alive([request.to], present=True)
                return Sent(accepted=False)
            arrays = {name: array.copy() for name, array in request.arrays.items()}
            message = Received(sender=request.rank, number=next(self._numbers), arrays=arrays)
            self._boxes.setdefault(key, deque()).append((message, size_bytes))
            self._changed.notify_all()
        return Sent(accepted=True)

    async def receive(self, request: Receive) -> Received:
        key = request.rank, request.type
        async with self._changed:
            self.acknowledge(request.rank, {request.type: request.after})
            self._changed.notify_all()
            await briefly(self._changed.wait_for(lambda: key in self._boxes))
            if key in self._boxes:
                return self._boxes[key][0][0]
        if request.watch == []:
            self._roster.require_company(request.rank)
        watched = self._roster.expected() if request.watch is None else request.watch
        self._roster.require_alive(watched, present=True)
        return Received()

    def acknowledge(self, rank: int, received: dict[str, int]) -> None:
        for type, number in received.items():
            box = self._boxes.get((rank, type), deque())
            while box and box[0][0].number <= number:
                box.popleft()
            if not box:
                self._boxes.pop((rank, type), None)

    def waiting(self) -> list[tuple[int, str, Received]]:
        """Each message, with whom it is for and its type."""
        return [(*key, message) for key, box in self._boxes.items() for message, _ in box]

    def move_in(self, place: Place, arrived: list[MoveMessage]) -> None:
        """After a resize. A message keeps its number, and all later ones get higher numbers."""
        homes = {key: place.layout.home_of(key[0]) for key in self._boxes}
        self._boxes = {key: box for key, box in self._boxes.items() if homes[key] == place.shard}
        for each in arrived:
            message = Received(sender=each.sender, number=each.number, arrays=each.arrays)
            size_bytes = sum(array.nbytes for array in each.arrays.values())
            self._boxes.setdefault((each.to, each.type), deque()).append((message, size_bytes))
        self._number_from(place.layout.epoch)

    def _number_from(self, epoch: int) -> None:
        self._numbers = itertools.count((epoch << 40) + 1)

    def clear(self) -> bool:
        """Whether there was any message."""
        had_any, self._boxes = bool(self._boxes), {}
        return had_any

    def unread(self, rank: int) -> int:
        return sum(len(box) for (owner, _), box in self._boxes.items() if owner == rank)
