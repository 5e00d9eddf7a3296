"""Asks every shard for its state, and one of them for the contents of the checkpoint store.

A survey never waits long, and never fails because a shard or the store does.
"""

import time
from dataclasses import dataclass, field
from functools import cached_property

from shardwell.cluster.state import ClusterState
from shardwell.protocol.admin_requests import Channels, GetHealth, ListChannels, ShardHealth
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.replies import Checkpoints, ShardInfo
from shardwell.protocol.requests import ListCheckpoints, R, Request
from shardwell.protocol.shard_requests import DescribeShard
from shardwell.transport.cluster import Cluster
from shardwell.transport.fan_out import gather_outcomes
from shardwell.transport.peer import Peer, RetryPolicy

DEADLINE_S = 3.0
_LISTING_LIFE_S = 10  # a listing reads every manifest, which is too much for each refresh


@dataclass(frozen=True)
class StoreListing:
    """The checkpoints and channels, or else the `error` that prevented their listing."""

    checkpoints: Checkpoints = field(default_factory=lambda: Checkpoints([], {}))
    channels: Channels = field(default_factory=lambda: Channels({}, {}))
    error: ShardwellError | None = None
    taken_at: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Survey:
    """The cluster at one `time`. Each shard is in both `shards` and `health`, or in `failures`."""

    time: float
    layout: ShardLayout
    shards: dict[int, ShardInfo]
    health: dict[int, ShardHealth]
    failures: dict[int, ShardwellError]
    store: StoreListing

    @cached_property
    def state(self) -> ClusterState:
        return ClusterState(list(self.shards.values()))

    @property
    def is_read_only(self) -> bool:
        return any(info.standing.role == "follower" for info in self.shards.values())


class Surveyor:
    """Takes surveys of one cluster. It waits `store_deadline_s` for a listing of the store."""

    def __init__(self, cluster: Cluster, store_deadline_s: float = DEADLINE_S) -> None:
        self._cluster = cluster
        self._store_deadline_s = store_deadline_s
        self._listing: StoreListing | None = None

    async def survey(self) -> Survey:
        layout, peers = self._cluster.layout, self._cluster.peers
        calls = {shard: _describe(peer) for shard, peer in enumerate(peers)}
        answers, failures = await gather_outcomes(calls)
        surveyed_at = time.time()
        if not answers:
            self._listing = StoreListing(error=failures[0], taken_at=0)
        elif self._listing is None or time.monotonic() > self._listing.taken_at + _LISTING_LIFE_S:
            self._listing = await self._list_store(peers[min(answers)])
        shards = {shard: info for shard, (info, _) in answers.items()}
        health = {shard: health for shard, (_, health) in answers.items()}
        return Survey(surveyed_at, layout, shards, health, failures, self._listing)

    async def _list_store(self, peer: Peer) -> StoreListing:
        try:
            checkpoints = await ask(peer, ListCheckpoints(), self._store_deadline_s)
            return StoreListing(
                checkpoints, await ask(peer, ListChannels(), self._store_deadline_s)
            )
        except ShardwellError as error:
            return StoreListing(error=error)


async def ask(peer: Peer, request: Request[R], deadline_s: float = DEADLINE_S) -> R:
    """Call a shard with a short deadline, even if it is starting: a recovery may take minutes."""
    policy = RetryPolicy(timeout_s=deadline_s, deadline_s=deadline_s, waits_for_start=False)
    return await Peer(peer.link, peer.shard, policy).call(request)


async def _describe(peer: Peer) -> tuple[ShardInfo, ShardHealth]:
    return await ask(peer, DescribeShard()), await ask(peer, GetHealth())
