"""Messages between ranks. A rank's mailboxes, one per type, are on shard `rank % shards`."""

import asyncio
import itertools
from collections import deque

from shardwell.protocol.group_requests import Receive, Send
from shardwell.protocol.layout import ShardPlace
from shardwell.protocol.limits import MAILBOX_BYTES_MAX, MAILBOX_MESSAGES_MAX, MAILBOXES_MAX
from shardwell.protocol.replies import ReceiveReply, SendReply
from shardwell.protocol.resize_requests import MoveMessage
from shardwell_server.groups.roster import Roster
from shardwell_server.groups.rounds import wait_one_poll


class Mailboxes:
    """One group's mailboxes on this shard, held in memory only.

    A message stays queued until its receiver acknowledges it, so a lost reply loses no message.
    """

    def __init__(self, roster: Roster, epoch: int) -> None:
        self._roster = roster
        self._boxes: dict[tuple[int, str], deque[tuple[ReceiveReply, int]]] = {}  # (message, bytes)
        self._number_from(epoch)
        self._changed = asyncio.Condition()

    async def send(self, request: Send) -> SendReply:
        key = request.to, request.type
        size_bytes = sum(array.nbytes for array in request.arrays.values())

        def has_space() -> bool:
            box = self._boxes.get(key)
            if box is None:
                return len(self._boxes) < MAILBOXES_MAX
            total_bytes = size_bytes + sum(size for _, size in box)
            # The oldest message may be read but not yet acknowledged, so it does not count.
            return len(box) <= MAILBOX_MESSAGES_MAX and total_bytes - box[0][1] <= MAILBOX_BYTES_MAX

        async with self._changed:
            await wait_one_poll(self._changed.wait_for(has_space))
            if not has_space() or request.to not in self._roster.expected_ranks():
                self._roster.require_alive([request.to], present=True)
                return SendReply(accepted=False)
            arrays = {name: array.copy() for name, array in request.arrays.items()}
            message = ReceiveReply(sender=request.rank, number=next(self._numbers), arrays=arrays)
            self._boxes.setdefault(key, deque()).append((message, size_bytes))
            self._changed.notify_all()
        return SendReply(accepted=True)

    async def receive(self, request: Receive) -> ReceiveReply:
        key = request.rank, request.type
        async with self._changed:
            self.acknowledge(request.rank, {request.type: request.after})
            self._changed.notify_all()
            await wait_one_poll(self._changed.wait_for(lambda: key in self._boxes))
            if key in self._boxes:
                return self._boxes[key][0][0]
        if request.watch == []:
            self._roster.require_other_ranks(request.rank)
        watched = self._roster.expected_ranks() if request.watch is None else request.watch
        self._roster.require_alive(watched, present=True)
        return ReceiveReply()

    def acknowledge(self, rank: int, received: dict[str, int]) -> None:
        """Drop a rank's messages up to the number that `received` gives for each type."""
        for type, number in received.items():
            box = self._boxes.get((rank, type), deque())
            while box and box[0][0].number <= number:
                box.popleft()
            if not box:
                self._boxes.pop((rank, type), None)

    def pending_messages(self) -> list[tuple[int, str, ReceiveReply]]:
        """Return the recipient, the type and the content of every queued message."""
        return [(*key, message) for key, box in self._boxes.items() for message, _ in box]

    def apply_resize(self, place: ShardPlace, arrived: list[MoveMessage]) -> None:
        """Drop the mailboxes that a resize moved away, and queue the messages that it moved here.

        A moved message keeps its number, and all later messages get higher numbers.
        """
        owners = {key: place.layout.mailbox_shard(key[0]) for key in self._boxes}
        self._boxes = {key: box for key, box in self._boxes.items() if owners[key] == place.shard}
        for moved in arrived:
            message = ReceiveReply(sender=moved.sender, number=moved.number, arrays=moved.arrays)
            size_bytes = sum(array.nbytes for array in moved.arrays.values())
            self._boxes.setdefault((moved.to, moved.type), deque()).append((message, size_bytes))
        self._number_from(place.layout.epoch)

    def _number_from(self, epoch: int) -> None:
        """Restart the message numbers above any that a shard gave out in an earlier epoch."""
        self._numbers = itertools.count((epoch << 40) + 1)

    def clear(self) -> bool:
        """Drop all messages, and return whether there were any."""
        had_any, self._boxes = bool(self._boxes), {}
        return had_any

    def unread(self, rank: int) -> int:
        return sum(len(box) for (owner, _), box in self._boxes.items() if owner == rank)
