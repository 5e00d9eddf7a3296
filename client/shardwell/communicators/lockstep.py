"""Sync mode: every rank sends every shard a numbered contribution to each step."""

from collections import deque
from typing import Any

from shardwell.client import Client
from shardwell.communicators.delivery import Delivery, Settings
from shardwell.groups.group import Group
from shardwell.groups.membership import Deadline
from shardwell.network.cluster import read_all
from shardwell.protocol.group_requests import Step
from shardwell.protocol.replies import Met
from shardwell.protocol.requests import packed
from shardwell.runtime.threads import by_size
from shardwell.tables.gradients import Gradient, merge


class Lockstep(Delivery):
    def __init__(self, client: Client, group: Group, settings: Settings) -> None:
        super().__init__(client, group, settings)
        self._membership = group._membership
        self._number = max(self._membership.steps)
        self._is_retry = False
        self._is_meeting = False  # whether the last step queued is an idle one, and not over
        self._last_reply = Met()
        # By shard, what it has not applied yet. A rank that died may have left some a step behind.
        self._unapplied = [
            deque(self._step(number) for number in range(reached, self._number))
            for reached in self._membership.steps
        ]

    async def deliver(self, gradients: list[Gradient], *, is_step: bool) -> None:
        """After an error that names a rank, calling again waits for that same step."""
        if self._is_meeting and not (gradients or is_step):
            return  # a barrier is being called again, and needs that step's result
        self._is_meeting = False
        if gradients or (is_step and not self._is_retry):
            self._queue(await by_size(_size(gradients), self._contributions, gradients))
        self._is_retry = True
        await self._exchange()
        self._is_retry = False

    async def meet(self) -> list[int]:
        """Contributes nothing until all do, so that a rank with more data can finish it."""
        while True:
            if not self._is_meeting:
                self._queue([self._step(self._number, idle=True)] * len(self._unapplied))
            self._is_meeting = True
            await self._exchange()
            self._is_meeting = False
            if self._last_reply.idle:
                return self._last_reply.ranks

    def _step(self, number: int, **fields: Any) -> Step:
        return Step(**self._membership.address, number=number, **fields)

    def _contributions(self, gradients: list[Gradient]) -> list[Step]:
        split = [gradient.by_shard() for gradient in merge(gradients)]
        steps = []
        for shard in range(len(self._unapplied)):
            pushes, arrays = packed([each[shard] for each in split if shard in each])
            steps.append(self._step(self._number, pushes=pushes, arrays=arrays))
        return steps

    def _queue(self, steps: list[Step]) -> None:
        for queue, step in zip(self._unapplied, steps, strict=True):
            queue.append(step)
        self._number += 1

    async def _exchange(self) -> None:
        await read_all({shard: self._send(shard) for shard in range(len(self._unapplied))})

    async def _send(self, shard: int) -> None:
        peer, queue = self._membership.cluster.peers[shard], self._unapplied[shard]
        while queue:
            deadline, number = Deadline(self._group.timeout_s), queue[0].number
            reply = await peer.call(queue[0])
            while reply.missing:
                if deadline.has_passed:
                    raise deadline.error(f"ranks {reply.missing} at sync step {number}")
                is_lost = self._group.rank in reply.missing  # in a restart
                reply = await peer.call(queue[0] if is_lost else self._step(number, is_poll=True))
            queue.popleft()
            if shard == 0:
                self._last_reply = reply


def _size(gradients: list[Gradient]) -> int:
    return sum(2 * each.values.nbytes for each in gradients)
