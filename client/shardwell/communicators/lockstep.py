"""Sync mode: every rank sends every shard a numbered contribution to each step."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from shardwell.client import Client
from shardwell.communicators.delivery import Delivery, Settings
from shardwell.groups.group import Group
from shardwell.groups.membership import Deadline
from shardwell.network.fan_out import read_all
from shardwell.network.peer import Peer
from shardwell.protocol.bundles import Bundle, StepBundle
from shardwell.protocol.group_requests import Step
from shardwell.protocol.replies import Met
from shardwell.tables.outgoing import Outgoing, merge


class _Contribution(NamedTuple):
    """One shard's `pieces` of the `whole`, which is kept in case the cluster is resized."""

    step: Step
    pieces: list[Bundle]
    whole: Outgoing | None = None


class Lockstep(Delivery):
    def __init__(self, client: Client, group: Group, settings: Settings) -> None:
        super().__init__(client, group, settings)
        self._membership = group.membership
        self._number = max(self._membership.steps)
        self._layout = self._membership.layout_at_join  # that the queues below are for
        self._is_retry = False
        self._is_meeting = False  # whether the last step queued is an idle one, and not over
        self._last_reply = Met()
        # By shard, what it has not applied yet. A rank that died may have left some a step behind.
        self._unapplied = [
            deque(_Contribution(self._step(number), []) for number in range(reached, self._number))
            for reached in self._membership.steps
        ]

    async def deliver(self, pushes: list[Outgoing], *, is_step: bool) -> None:
        """After an error that names a rank, calling again waits for that same step."""
        if self._is_meeting and not (pushes or is_step):
            return  # a barrier is being called again, and needs that step's result
        self._is_meeting = False
        if pushes or (is_step and not self._is_retry):
            self._queue(self._step(self._number), await self._merged(pushes))
        self._is_retry = True
        await self._exchange()
        self._is_retry = False

    async def meet(self) -> list[int]:
        """Contributes nothing until all do, so that a rank with more data can finish it."""
        while True:
            if not self._is_meeting:
                self._queue(self._step(self._number, idle=True), None)
            self._is_meeting = True
            await self._exchange()
            self._is_meeting = False
            if self._last_reply.idle:
                return self._last_reply.ranks

    def _step(self, number: int, **fields: Any) -> Step:
        return Step(**self._membership.address, number=number, epoch=self._layout.epoch, **fields)

    def _queue(self, step: Step, merged: Outgoing | None) -> None:
        for queue, own in zip(self._unapplied, self._split(step, merged), strict=True):
            queue.append(own)
        self._number += 1

    def _split(self, step: Step, whole: Outgoing | None) -> list[_Contribution]:
        layout = self._layout
        step = step.model_copy(update={"epoch": layout.epoch})
        if whole is None or not whole.routing.keys.size:
            return [_Contribution(step, [])] * layout.count
        if whole.routing.layout is not layout:
            bundles = [bundle for _, bundle, _ in whole.bundles()]
            whole = merge(bundles, whole.routing.plan, layout, first_rate=True)
        shares = {shard: self._planner.cut(own) for shard, own, _ in whole.bundles()}
        # The lowest rank's rates hold on every shard, also on one that gets none of its keys.
        return [
            _Contribution(step, shares.get(shard) or [_rates_alone(whole)], whole)
            for shard in layout.shards
        ]

    async def _exchange(self) -> None:
        cluster = self._membership.cluster

        async def exchange() -> None:
            while self._layout is not cluster.layout:
                await self._split_anew()
            await read_all({n: self._send_all(n, peer) for n, peer in enumerate(cluster.peers)})

        await cluster.across_resizes(exchange)

    async def _split_anew(self) -> None:
        """A resize comes between two steps: all shards have applied one, and none the next."""
        reached = await self._membership.open_steps()
        self._layout = self._membership.cluster.layout
        unsure = {each.step.number: each for queue in self._unapplied for each in queue}
        unanswered = {each.step.number for each in self._unapplied[0]}
        self._unapplied = [deque() for _ in reached]
        for number, (step, _, whole) in sorted(unsure.items()):
            for shard, own in enumerate(self._split(step, whole)):
                if number >= reached[shard] or (shard == 0 and number in unanswered):
                    self._unapplied[shard].append(own)

    async def _send_all(self, shard: int, peer: Peer) -> None:
        queue = self._unapplied[shard]
        while queue:
            deadline, number = Deadline(self._group.timeout_s), queue[0].step.number
            reply = await _send(peer, queue[0])
            while reply.missing:
                if deadline.has_passed:
                    raise deadline.error(f"ranks {reply.missing} at sync step {number}")
                if self._group.rank in reply.missing:  # it was lost in a restart
                    reply = await _send(peer, queue[0])
                else:
                    reply = await peer.call(self._step(number, is_poll=True))
            queue.popleft()
            if shard == 0:
                self._last_reply = reply


def _rates_alone(whole: Outgoing) -> Bundle:
    routing = whole.routing
    sizes = np.zeros_like(routing.plan.widths)
    return Bundle(routing.plan, sizes, routing.keys[:0], 0, whole.values[:0], rates=whole.rates)


async def _send(peer: Peer, contribution: _Contribution) -> Met:
    step, pieces, _ = contribution
    replies = [
        await peer.call(StepBundle(piece, step, number, len(pieces)))
        for number, piece in enumerate(pieces)
    ]
    return replies[-1] if replies else await peer.call(step)
