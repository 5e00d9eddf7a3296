"""How shard 0 reaches all shards. Its orders carry a term, so that late ones are not obeyed."""

from collections.abc import Awaitable, Callable, Sequence

from shardwell.cluster.catalog import Catalog, reach_primaries, survey
from shardwell.network.cluster import Cluster
from shardwell.network.fan_out import Failures, settle
from shardwell.protocol.replies import ShardInfo
from shardwell.protocol.requests import R, Write
from shardwell.protocol.shard_requests import Order

_TERM_MAX = (1 << 63) - 1


class Orders:
    def __init__(self, cluster: Cluster, confirm: Callable[[], Awaitable[int | None]]) -> None:
        """`confirm` raises unless this process is still the primary, and gives its Lease's term."""
        self.cluster = cluster
        self.confirm = confirm
        self._own_term: int | None = None  # with no Lease, each start takes the next

    async def survey(self, only: str | None = None, joining: Sequence[ShardInfo] = ()) -> Catalog:
        """A shard that is `joining` may have obeyed a later term before it was retired."""
        await reach_primaries(self.cluster.peers)
        catalog = await survey(self.cluster, only)
        latest = max(shard.obeys for shard in (*catalog.shards, *joining))
        if catalog.speaks > 1 and (self._own_term is None or self._own_term < latest):
            self._own_term = min(latest + 1, _TERM_MAX)
        return catalog

    async def in_term(self, order: Write[R]) -> Write[R]:
        assert isinstance(order, Order)
        term = await self.confirm()
        return order.model_copy(update={"term": self._own_term if term is None else term})

    async def settle(
        self, order: Write[R], urls: Sequence[str] | None = None
    ) -> tuple[dict[int, R], Failures]:
        """By default it goes to the cluster's shards."""
        order = await self.in_term(order)
        peers = self.cluster.peers if urls is None else self.cluster.peers_at(urls)
        return await settle({shard: peer.call(order) for shard, peer in enumerate(peers)})

    async def to_all(self, order: Write[R], urls: Sequence[str] | None = None) -> list[R]:
        """Every shard's reply, or the first shard's error once all have ended."""
        replies, failed = await self.settle(order, urls)
        if failed:
            raise next(iter(failed.values()))
        return list(replies.values())
