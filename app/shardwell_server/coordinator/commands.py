"""Sends the coordinator's commands to all shards.

Every command carries the coordinator's term, which acts as a fencing token: a shard rejects a
command whose term is older than one that it has seen, so a replaced coordinator can do no harm.
"""

from collections.abc import Awaitable, Callable, Sequence

from shardwell.cluster.state import ClusterState, describe_cluster, reach_primaries
from shardwell.protocol.model import EVERY_NAMESPACE
from shardwell.protocol.replies import ShardInfo
from shardwell.protocol.requests import R, Write
from shardwell.protocol.shard_requests import Command
from shardwell.transport.cluster import Cluster
from shardwell.transport.fan_out import Failures, gather_outcomes

_TERM_MAX = (1 << 63) - 1


class CommandBroadcaster:
    """The coordinator's connection to the shards, itself included.

    `confirm` raises unless this process is still shard 0's primary. It returns the term of the
    Lease, or None if the shard has no replicas.
    """

    def __init__(self, cluster: Cluster, confirm: Callable[[], Awaitable[int | None]]) -> None:
        self.cluster = cluster
        self.confirm_primary = confirm
        # Used if there is no Lease. Each process picks a term above all that the shards have seen.
        self._local_term: int | None = None

    async def describe_cluster(
        self,
        only: str | None = None,
        joining: Sequence[ShardInfo] = (),
        *,
        namespace: str = EVERY_NAMESPACE,
    ) -> ClusterState:
        """Return the state of a namespace's tables, or of the table `only`, and update the term.

        The term also accounts for the shards that are `joining` in a resize, because one of them
        may have seen a later term before it was retired.
        """
        await reach_primaries(self.cluster.peers)
        cluster_state = await describe_cluster(self.cluster, only, namespace=namespace)
        latest_term = max(shard.obeys for shard in (*cluster_state.shards, *joining))
        if self._local_term is None or self._local_term < latest_term:
            self._local_term = min(latest_term + 1, _TERM_MAX)
        return cluster_state

    async def with_term(self, command: Write[R]) -> Write[R]:
        """Return a copy of `command` with the current term. Raise if this is not the primary."""
        assert isinstance(command, Command)
        lease_term = await self.confirm_primary()
        term = self._local_term if lease_term is None else lease_term
        return command.model_copy(update={"term": term})

    async def broadcast_collecting_errors(
        self, command: Write[R], urls: Sequence[str] | None = None
    ) -> tuple[dict[int, R], Failures]:
        """Send to `urls`, or to the cluster's shards. Return the replies and errors by shard."""
        command = await self.with_term(command)
        peers = self.cluster.peers if urls is None else self.cluster.peers_at(urls)
        return await gather_outcomes(
            {shard: peer.call(command) for shard, peer in enumerate(peers)}
        )

    async def broadcast(self, command: Write[R], urls: Sequence[str] | None = None) -> list[R]:
        """Return every shard's reply, or raise the first shard's error once all have answered."""
        replies, failures = await self.broadcast_collecting_errors(command, urls)
        if failures:
            raise next(iter(failures.values()))
        return list(replies.values())
