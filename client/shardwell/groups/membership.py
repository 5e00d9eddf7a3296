"""One rank's place in a group, on every shard, kept alive by heartbeats."""

import asyncio
import math
import secrets
import time
from contextlib import suppress
from typing import Any

from shardwell.network.cluster import Cluster
from shardwell.network.fan_out import settle
from shardwell.network.peer import Peer
from shardwell.protocol import group_requests as requests
from shardwell.protocol.errors import GroupError, InvalidInputError, ShardwellError


class Membership:
    def __init__(self, cluster: Cluster, name: str, rank: int, size: int, lease_s: float) -> None:
        self.cluster = cluster
        self.steps: list[int] = []  # the sync step that each shard had reached at the join
        self.received: dict[str, int] = {}  # by type, the last message read and not yet dropped
        self._address = {"group": name, "rank": rank, "member": secrets.token_hex(8)}
        self._join = requests.Join(size=size, lease_s=lease_s, **self._address)  # type: ignore[arg-type]
        self._heartbeats: list[asyncio.Task[None]] = []

    @property
    def address(self) -> dict[str, Any]:
        if not self._heartbeats:
            raise InvalidInputError("the group was left, or was not entered with `async with`")
        return self._address

    def home_of(self, rank: int) -> Peer:
        """The shard that has a rank's mailboxes."""
        return self.cluster.peers[self.cluster.layout.home_of(rank)]

    async def join(self) -> None:
        if self.steps:
            raise InvalidInputError("a member joins once: make a new one to rejoin")
        self.steps = [reply.step for reply in await self.cluster.ask_all(self._join)]
        self._heartbeats = [asyncio.create_task(self._beat(peer)) for peer in self.cluster.peers]

    async def leave(self, *, failed: bool) -> None:
        request = requests.Leave(**self.address, failed=failed, received=self.received)
        heartbeats, self._heartbeats = self._heartbeats, []
        for task in heartbeats:
            task.cancel()
        await asyncio.wait(heartbeats)
        if failed:  # only a courtesy, which must not delay or hide the error
            with suppress(TimeoutError):
                calls = {shard: peer.call(request) for shard, peer in enumerate(self.cluster.peers)}
                await asyncio.wait_for(settle(calls), 1)
        elif unread := sum(reply.unread for reply in await self.cluster.ask_all(request)):
            raise GroupError(f"this rank left with {unread} messages unread", "unread_messages")

    async def _beat(self, peer: Peer) -> None:
        has_mailboxes = peer is self.home_of(self._join.rank)
        while True:
            await asyncio.sleep(self._join.lease_s / 4)
            read = dict(self.received) if has_mailboxes else {}
            with suppress(ShardwellError):  # the member's next call meets the same fault
                await peer.call(requests.Heartbeat(**self.address, received=read))
                if read:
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
