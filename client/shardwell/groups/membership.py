"""One rank's place in a group, on every shard, kept alive by heartbeats."""

import asyncio
import math
import secrets
import time
from contextlib import suppress
from typing import Any, TypeVar

from shardwell.network.cluster import Cluster
from shardwell.network.peer import Peer
from shardwell.protocol import group_requests as requests
from shardwell.protocol.errors import ClusterError, GroupError, InvalidInputError, ShardwellError
from shardwell.protocol.requests import R

Q = TypeVar("Q", bound=requests.FromMember[Any])


class Membership:
    def __init__(self, cluster: Cluster, name: str, rank: int, size: int, lease_s: float) -> None:
        self.cluster = cluster
        self.steps: list[int] = []  # the sync step that each shard had reached at the join
        self.received: dict[str, int] = {}  # by type, the last message read and not yet dropped
        self._address = {"group": name, "rank": rank, "member": secrets.token_hex(8)}
        self._join = requests.Join(size=size, lease_s=lease_s, **self._address)  # type: ignore[arg-type]
        self._beating: asyncio.Task[None] | None = None

    @property
    def address(self) -> dict[str, Any]:
        if self._beating is None:
            raise InvalidInputError("the group was left, or was not entered with `async with`")
        return self._address

    async def ask_all(self, request: requests.FromMember[R]) -> list[R]:
        """Of every shard that the cluster has by then. It must be safe to repeat."""
        return await self.cluster.across_resizes(
            lambda: self.cluster.ask_all(self.in_layout(request))
        )

    async def ask_home(self, rank: int, request: requests.FromMember[R]) -> R:
        """Of the shard that has a rank's mailboxes."""
        cluster = self.cluster
        return await cluster.across_resizes(
            lambda: cluster.peers[cluster.layout.home_of(rank)].call(self.in_layout(request))
        )

    def in_layout(self, request: Q) -> Q:
        return request.model_copy(update={"epoch": self.cluster.layout.epoch})

    async def join(self) -> None:
        if self.steps:
            raise InvalidInputError("a member joins once: make a new one to rejoin")
        self.steps, self.layout_at_join = await self.open_steps(), self.cluster.layout
        self._beating = asyncio.create_task(self._beat())

    async def open_steps(self) -> list[int]:
        """The sync step that each shard has reached."""
        layout = None
        while layout is not self.cluster.layout:
            layout, replies = self.cluster.layout, await self.ask_all(self._join)
        return [reply.step for reply in replies]

    async def leave(self, *, failed: bool) -> None:
        request = requests.Leave(**self.address, failed=failed, received=self.received)
        beating, self._beating = self._beating, None
        assert beating is not None
        beating.cancel()
        await asyncio.wait([beating])
        if failed:  # only a courtesy, which must not delay or hide the error
            with suppress(TimeoutError, ShardwellError):
                await asyncio.wait_for(self.ask_all(request), 1)
        elif unread := sum(reply.unread for reply in await self.ask_all(request)):
            raise GroupError(f"this rank left with {unread} messages unread", "unread_messages")

    async def _beat(self) -> None:
        """Each shard has a task of its own, so that a silent one delays no other."""
        calls: dict[Peer, asyncio.Task[None]] = {}
        try:
            while True:
                await asyncio.sleep(self._join.lease_s / 4)
                calls = {peer: task for peer, task in calls.items() if not task.done()}
                for peer in set(self.cluster.peers) - calls.keys():
                    calls[peer] = asyncio.create_task(self._beat_at(peer))
        finally:
            for task in calls.values():
                task.cancel()
            await asyncio.gather(*calls.values(), return_exceptions=True)

    async def _beat_at(self, peer: Peer) -> None:
        layout = self.cluster.layout
        read = dict(self.received) if peer.shard == layout.home_of(self._join.rank) else {}
        with suppress(ShardwellError):  # the member's next call meets the same fault
            try:
                await peer.call(self.in_layout(requests.Heartbeat(**self.address, received=read)))
            except ClusterError as error:
                if error.code == "resized":
                    await self.cluster.relocate(layout)
                raise
            self.received = dict(self.received.items() - read.items())


class Deadline:
    def __init__(self, timeout_s: float | None) -> None:
        self.timeout_s = math.inf if timeout_s is None else timeout_s
        self._end = time.monotonic() + self.timeout_s

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._end

    def error(self, what: str) -> GroupError:
        return GroupError(f"waited {self.timeout_s:g} s for {what}", "group_timeout")
