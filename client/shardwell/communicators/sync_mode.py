"""Sync mode: a shard applies a step once every rank has sent it a contribution to that step.

Steps are numbered, which makes resending safe. A rank sends every shard a contribution to every
step, even if it has no keys for that shard.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from shardwell.client import Client
from shardwell.communicators.delivery import CommunicatorSettings, Delivery
from shardwell.groups.group import Group
from shardwell.groups.membership import Deadline
from shardwell.protocol.bundles import Bundle, StepBundle
from shardwell.protocol.group_requests import Step
from shardwell.protocol.replies import BarrierResult
from shardwell.tables.routed_push import RoutedPush, merge
from shardwell.transport.fan_out import gather_replies
from shardwell.transport.peer import Peer


class _ShardContribution(NamedTuple):
    """What this rank sends to one shard for one step.

    `pieces` are that shard's part of `gradients`, which are kept to be split again after a resize.
    """

    step: Step
    pieces: list[Bundle]
    gradients: RoutedPush | None = None


class SyncDelivery(Delivery):
    def __init__(self, client: Client, group: Group, settings: CommunicatorSettings) -> None:
        super().__init__(client, group, settings)
        self._membership = group.membership
        self._next_step = max(self._membership.steps)
        self._layout = self._membership.layout_at_join  # the layout that `_unapplied` is split for
        self._is_retry = False  # whether the last `deliver` failed, leaving its step queued
        self._is_idle_step_pending = (
            False  # whether the last queued step is an unfinished idle step
        )
        self._last_reply = BarrierResult()  # from shard 0
        # By shard, the contributions that it has not applied yet. If this rank's previous process
        # died in mid-step, some shards are a step behind, and first get an empty contribution.
        self._unapplied = [
            deque(
                _ShardContribution(self._step_request(number), [])
                for number in range(open_step, self._next_step)
            )
            for open_step in self._membership.steps
        ]

    async def deliver(self, pushes: list[RoutedPush], *, is_step: bool) -> None:
        """Send the pushes as one step. After a `GroupError`, the next call resumes that step."""
        if self._is_idle_step_pending and not (pushes or is_step):
            return  # a barrier is being retried, and needs the idle step's result
        self._is_idle_step_pending = False
        if pushes or (is_step and not self._is_retry):
            self._queue_step(self._step_request(self._next_step), await self._merged(pushes))
        self._is_retry = True
        await self._exchange()
        self._is_retry = False

    async def barrier(self) -> list[int]:
        """Take idle steps until all ranks are idle, so that ranks with more data can finish."""
        while True:
            if not self._is_idle_step_pending:
                self._queue_step(self._step_request(self._next_step, idle=True), None)
            self._is_idle_step_pending = True
            await self._exchange()
            self._is_idle_step_pending = False
            if self._last_reply.idle:
                return self._last_reply.ranks

    def _step_request(self, number: int, **fields: Any) -> Step:
        return Step(**self._membership.address, number=number, epoch=self._layout.epoch, **fields)

    def _queue_step(self, step: Step, merged: RoutedPush | None) -> None:
        for queue, contribution in zip(self._unapplied, self._split(step, merged), strict=True):
            queue.append(contribution)
        self._next_step += 1

    def _split(self, step: Step, gradients: RoutedPush | None) -> list[_ShardContribution]:
        """Return a step's contribution for each shard of the current layout."""
        layout = self._layout
        step = step.model_copy(update={"epoch": layout.epoch})
        if gradients is None or not gradients.routing.keys.size:
            return [_ShardContribution(step, [])] * layout.count
        if gradients.routing.layout is not layout:
            bundles = [bundle for _, bundle, _ in gradients.bundles()]
            gradients = merge(bundles, gradients.routing.plan, layout, first_rate=True)
        pieces = {
            shard: self._planner.split_bundle(bundle) for shard, bundle, _ in gradients.bundles()
        }
        # A step uses the lowest rank's learning rates, so they go even to shards that get no keys.
        return [
            _ShardContribution(
                step, pieces.get(shard) or [_rates_only_bundle(gradients)], gradients
            )
            for shard in layout.shards
        ]

    async def _exchange(self) -> None:
        """Send all queued contributions, and wait until the shards have applied them."""
        cluster = self._membership.cluster

        async def exchange() -> None:
            while self._layout is not cluster.layout:
                await self._split_after_resize()
            await gather_replies(
                {n: self._send_all(n, peer) for n, peer in enumerate(cluster.peers)}
            )

        await cluster.retry_across_resizes(exchange)

    async def _split_after_resize(self) -> None:
        """Split the queued steps again for a new layout, dropping those that were applied.

        A resize commits between two steps, so each step was applied on all shards or on none. An
        unanswered step is resent to shard 0 in either case, because `barrier` needs its reply.
        """
        open_steps = await self._membership.open_steps()
        self._layout = self._membership.cluster.layout
        queued = {entry.step.number: entry for queue in self._unapplied for entry in queue}
        unanswered = {entry.step.number for entry in self._unapplied[0]}
        self._unapplied = [deque() for _ in open_steps]
        for number, (step, _, gradients) in sorted(queued.items()):
            for shard, contribution in enumerate(self._split(step, gradients)):
                if number >= open_steps[shard] or (shard == 0 and number in unanswered):
                    self._unapplied[shard].append(contribution)

    async def _send_all(self, shard: int, peer: Peer) -> None:
        """Send one shard its contributions in order, polling until each step is applied."""
        queue = self._unapplied[shard]
        while queue:
            deadline, number = Deadline(self._group.timeout_s), queue[0].step.number
            reply = await _send_contribution(peer, queue[0])
            while reply.missing:
                if deadline.has_passed:
                    raise deadline.error(f"ranks {reply.missing} at sync step {number}")
                if self._group.rank in reply.missing:  # the shard lost our contribution
                    reply = await _send_contribution(peer, queue[0])
                else:
                    reply = await peer.call(self._step_request(number, is_poll=True))
            queue.popleft()
            if shard == 0:
                self._last_reply = reply


def _rates_only_bundle(gradients: RoutedPush) -> Bundle:
    """Return a bundle that has the learning rates of `gradients`, but no keys."""
    routing = gradients.routing
    sizes = np.zeros_like(routing.plan.widths)
    return Bundle(
        routing.plan, sizes, routing.keys[:0], 0, gradients.values[:0], rates=gradients.rates
    )


async def _send_contribution(peer: Peer, contribution: _ShardContribution) -> BarrierResult:
    step, pieces, _ = contribution
    replies = [
        await peer.call(StepBundle(piece, step, number, len(pieces)))
        for number, piece in enumerate(pieces)
    ]
    return replies[-1] if replies else await peer.call(step)
