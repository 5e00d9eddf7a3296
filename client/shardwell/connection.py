"""What a client and its table handles share: the cluster, and the tables opened on it."""

from shardwell.catalog import Catalog, settled_survey
from shardwell.network.cluster import Cluster
from shardwell.protocol.errors import ClusterError, NotFoundError
from shardwell.protocol.replies import TableStats
from shardwell.protocol.requests import ClusterWrite, R
from shardwell.routing import Router


class Connection:
    def __init__(self, cluster: Cluster, request_bytes_max: int) -> None:
        self.cluster = cluster
        self.request_bytes_max = request_bytes_max
        self.router = Router(len(cluster.peers))
        self._opened: dict[str, tuple[TableStats, list[str]]] = {}

    async def survey(self) -> Catalog:
        return await settled_survey(self.cluster)

    async def coordinate(self, request: ClusterWrite[R]) -> R:
        await self.survey()  # so that a dead shard is named within this client's deadline
        return await self.cluster.peers[0].call(request)

    def open(self, name: str, catalog: Catalog) -> None:
        """Make this client's handles refer to the table that now has this name."""
        self.require_not_lost(name, catalog)
        self._opened[name] = catalog.healthy(name), catalog.boots

    def opened(self, name: str) -> TableStats:
        if name not in self._opened:
            raise NotFoundError(f"table {name!r} was dropped", "table_not_found")
        return self._opened[name][0]

    def forget(self, name: str) -> bool:
        return self._opened.pop(name, None) is not None

    def require_not_lost(self, name: str, catalog: Catalog) -> None:
        """When every shard restarted they all agree, and only a client can know better."""
        if name in catalog.tables or name not in self._opened:
            return
        for peer, then, now in zip(
            self.cluster.peers, self._opened[name][1], catalog.boots, strict=True
        ):
            if then != now:
                raise ClusterError(
                    f"it restarted empty and lost table {name!r}. "
                    "Load the table from a checkpoint, or drop it",
                    "table_lost",
                    peer.shard,
                    peer.link.url,
                )
