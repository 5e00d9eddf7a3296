"""What a client and its table handles share: the cluster, and the tables opened on it."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from shardwell.cluster.catalog import Catalog, settled_survey, was_loaded
from shardwell.network.cluster import Cluster
from shardwell.protocol.errors import ClusterError, NotFoundError, Problem, from_problem
from shardwell.protocol.replies import TableStats
from shardwell.protocol.requests import ClusterWrite, R, Request, Save
from shardwell.tables.routing import Router


class Connection:
    def __init__(self, cluster: Cluster, request_bytes_max: int) -> None:
        self.cluster = cluster
        self.request_bytes_max = request_bytes_max
        self.router = Router(len(cluster.peers))
        self._opened: dict[str, tuple[TableStats, list[str]]] = {}
        self._broken: dict[str, Problem] = {}

    async def survey(self) -> Catalog:
        return await settled_survey(self.cluster)

    async def coordinate(self, request: ClusterWrite[R]) -> R:
        catalog = await self.survey()  # also names a dead shard within this client's deadline
        if isinstance(request, Save):
            self.require_not_lost(request.tables, catalog)
        return await self.cluster.peers[0].call(request)

    def open(self, name: str, catalog: Catalog) -> None:
        """Make this client's handles refer to the table that now has this name."""
        self._opened[name] = self.checked(name, catalog), catalog.boots
        self._broken.pop(name, None)

    def opened(self, name: str) -> TableStats:
        if name not in self._opened:
            raise NotFoundError(f"table {name!r} was dropped", "table_not_found")
        return self._opened[name][0]

    def generation(self, name: str) -> str:
        """Refused once the table is known to be broken, so that no shard trains on alone."""
        if name in self._broken:
            raise from_problem(self._broken[name])
        return self.opened(name).generation

    def forget(self, name: str) -> bool:
        return self._opened.pop(name, None) is not None

    async def call(self, shard: int, request: Request[R]) -> R:
        """A request about tables, whose answer may be that one of them is lost."""
        try:
            return await self.cluster.peers[shard].call(request)
        except ClusterError as error:
            self._note(error)
            raise

    def shaped(self, shard: int, rows: NDArray[Any] | None, shape: tuple[int, ...]) -> NDArray[Any]:
        """A shard's answer, if it has the shape that was asked for: kernels will trust it."""
        if rows is None or rows.shape != shape:
            detail = f"it answered with shape {getattr(rows, 'shape', None)}, not {shape}"
            raise ClusterError(detail, None, shard, self.cluster.peers[shard].link.url)
        return rows

    def checked(self, name: str, catalog: Catalog) -> TableStats:
        try:
            self.require_not_lost([name], catalog)
            return catalog.healthy(name)
        except ClusterError as error:
            self._note(error)
            raise

    def _note(self, error: ClusterError) -> None:
        if error.table is not None:
            self._broken[error.table] = error.to_problem()

    def require_not_lost(self, names: Iterable[str] | None, catalog: Catalog) -> None:
        """When every shard restarted they all agree, and only a client can know better."""
        for name in self._opened.keys() & (self._opened if names is None else names):
            (mine, boots), live = self._opened[name], catalog.tables.get(name)
            if live and (live.generation == mine.generation or was_loaded(live.generation)):
                continue
            for peer, then, now in zip(self.cluster.peers, boots, catalog.boots, strict=True):
                if then != now:
                    raise ClusterError(
                        f"it restarted empty and lost table {name!r}. "
                        "Load the table from a checkpoint, or drop it",
                        "table_lost",
                        peer.shard,
                        peer.link.url,
                    ).about(name)
