"""Registers a rank of a group on every shard, and renews its lease with heartbeats."""

import asyncio
import math
import secrets
import time
from contextlib import suppress
from typing import Any, TypeVar

from shardwell.protocol import group_requests as requests
from shardwell.protocol.errors import ClusterError, GroupError, InvalidInputError, ShardwellError
from shardwell.protocol.requests import R
from shardwell.transport.cluster import Cluster
from shardwell.transport.peer import Peer

Q = TypeVar("Q", bound=requests.MemberRequest[Any])


class Membership:
    """One process's claim to a rank. A random member id tells it from a restarted process."""

    def __init__(self, cluster: Cluster, name: str, rank: int, size: int, lease_s: float) -> None:
        self.cluster = cluster
        self.steps: list[int] = []  # by shard, its open sync step when this rank joined
        # By message type, the number of the last message that was read but not yet acknowledged.
        self.received: dict[str, int] = {}
        self._address = {"group": name, "rank": rank, "member": secrets.token_hex(8)}
        self._join_request = requests.Join(size=size, lease_s=lease_s, **self._address)  # type: ignore[arg-type]
        self._heartbeat_task: asyncio.Task[None] | None = None

    @property
    def address(self) -> dict[str, Any]:
        """The fields that identify this member in a request."""
        if self._heartbeat_task is None:
            raise InvalidInputError("the group was left, or was not entered with `async with`")
        return self._address

    async def call_all(self, request: requests.MemberRequest[R]) -> list[R]:
        """Send an idempotent request to every shard, and again if the cluster is resized."""
        return await self.cluster.retry_across_resizes(
            lambda: self.cluster.call_all(self._with_epoch(request))
        )

    async def ask_mailbox_shard(self, rank: int, request: requests.MemberRequest[R]) -> R:
        """Send a request to the shard that holds a rank's mailboxes."""
        cluster = self.cluster
        return await cluster.retry_across_resizes(
            lambda: cluster.peers[cluster.layout.mailbox_shard(rank)].call(
                self._with_epoch(request)
            )
        )

    def _with_epoch(self, request: Q) -> Q:
        return request.model_copy(update={"epoch": self.cluster.layout.epoch})

    async def join(self) -> None:
        if self.steps:
            raise InvalidInputError("a member joins once: make a new one to rejoin")
        self.steps, self.layout_at_join = await self.open_steps(), self.cluster.layout
        self._heartbeat_task = asyncio.create_task(self._heartbeat_loop())

    async def open_steps(self) -> list[int]:
        """Send the idempotent join request, and return each shard's open sync step."""
        layout = None
        while layout is not self.cluster.layout:
            layout, replies = self.cluster.layout, await self.call_all(self._join_request)
        return [reply.step for reply in replies]

    async def leave(self, *, failed: bool) -> None:
        """Stop the heartbeats and leave. With `failed`, ranks that wait for this one get errors."""
        request = requests.Leave(**self.address, failed=failed, received=self.received)
        heartbeat_task, self._heartbeat_task = self._heartbeat_task, None
        assert heartbeat_task is not None
        heartbeat_task.cancel()
        await asyncio.wait([heartbeat_task])
        if failed:  # best effort: it must not delay or mask the caller's exception
            with suppress(TimeoutError, ShardwellError):
                await asyncio.wait_for(self.call_all(request), 1)
        elif unread := sum(reply.unread for reply in await self.call_all(request)):
            raise GroupError(f"this rank left with {unread} messages unread", "unread_messages")

    async def _heartbeat_loop(self) -> None:
        """Send heartbeats, in a task per shard so that an unreachable one delays no other."""
        calls: dict[Peer, asyncio.Task[None]] = {}
        try:
            while True:
                await asyncio.sleep(self._join_request.lease_s / 4)
                calls = {peer: task for peer, task in calls.items() if not task.done()}
                for peer in set(self.cluster.peers) - calls.keys():
                    calls[peer] = asyncio.create_task(self._send_heartbeat(peer))
        finally:
            for task in calls.values():
                task.cancel()
            await asyncio.gather(*calls.values(), return_exceptions=True)

    async def _send_heartbeat(self, peer: Peer) -> None:
        layout = self.cluster.layout
        # The heartbeat to the shard with this rank's mailboxes also acknowledges messages.
        acked = (
            dict(self.received)
            if peer.shard == layout.mailbox_shard(self._join_request.rank)
            else {}
        )
        with suppress(ShardwellError):  # the member's next call will report the same failure
            try:
                await peer.call(
                    self._with_epoch(requests.Heartbeat(**self.address, received=acked))
                )
            except ClusterError as error:
                if error.code == "resized":
                    await self.cluster.wait_for_new_layout(layout)
                raise
            self.received = dict(self.received.items() - acked.items())


class Deadline:
    """The time limit on one wait for other ranks."""

    def __init__(self, timeout_s: float | None) -> None:
        self.timeout_s = math.inf if timeout_s is None else timeout_s
        self._end = time.monotonic() + self.timeout_s

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._end

    def error(self, waited_for: str) -> GroupError:
        return GroupError(f"waited {self.timeout_s:g} s for {waited_for}", "group_timeout")
