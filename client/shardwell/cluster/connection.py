"""What a client and its table handles share: the cluster, and the tables opened on it."""

from collections.abc import Iterable

from shardwell.cluster.catalog import Catalog, settled_survey, was_loaded
from shardwell.network.cluster import Cluster
from shardwell.protocol.errors import (
    ClusterError,
    NotFoundError,
    Problem,
    ShardwellError,
    from_problem,
)
from shardwell.protocol.layout import unstamped
from shardwell.protocol.plans import PLANNED_TABLES_MAX, Plan, planned
from shardwell.protocol.replies import TableStats
from shardwell.protocol.requests import ClusterWrite, Missing, R, Request, Save, Select
from shardwell.runtime.cache import Cache


class Connection:
    def __init__(self, cluster: Cluster, request_bytes_max: int) -> None:
        self.cluster = cluster
        self.request_bytes_max = request_bytes_max
        self._opened: dict[str, tuple[TableStats, list[str]]] = {}
        self._broken: dict[str, Problem] = {}
        self._plans = Cache[object, Plan](PLANNED_TABLES_MAX)

    async def survey(self, only: str | None = None, *, explains: bool = True) -> Catalog:
        return await settled_survey(self.cluster, only, explains=explains)

    async def coordinate(self, request: ClusterWrite[R]) -> R:
        # This also names a dead shard within this client's deadline.
        catalog = await self.survey(request.subject, explains=False)
        if isinstance(request, Save):
            self.require_not_lost(request.tables, catalog)
        return await self.cluster.peers[0].call(request)

    def open(self, name: str, catalog: Catalog) -> None:
        """Make this client's handles refer to the table that now has this name."""
        self._opened[name] = self.checked(name, catalog), catalog.boots
        self._broken.pop(name, None)
        self._plans.clear()

    async def open_all(self, names: Iterable[str]) -> None:
        """Open those that this client has not."""
        if unknown := [name for name in names if name not in self._opened]:
            catalog = await self.survey()
            for name in unknown:
                self.open(name, catalog)

    def plan(
        self,
        names: tuple[str, ...],
        select: Select = "weights",
        missing: Missing | tuple[Missing, ...] = "initial",
    ) -> Plan:
        """For these tables as they were opened. `missing` is for all of them, or for each."""
        if (plan := self._plans.get((names, select, missing))) is not None:
            return plan
        each_missing = (missing,) * len(names) if isinstance(missing, str) else missing
        tables = [
            planned(self.opened(name).spec, unstamped(self.generation(name)), select, own)
            for name, own in zip(names, each_missing, strict=True)
        ]
        return self._plans.keep((names, select, missing), Plan(tables), len(names))

    def opened(self, name: str) -> TableStats:
        if name not in self._opened:
            raise NotFoundError(f"table {name!r} was dropped", "table_not_found")
        return self._opened[name][0]

    def generation(self, name: str) -> str:
        """Refused once the table is known to be broken, so that no shard trains on alone."""
        if name in self._broken:
            raise from_problem(self._broken[name])
        return self.cluster.layout.stamped(self.opened(name).generation)

    def forget(self, name: str) -> bool:
        self._plans.clear()
        return self._opened.pop(name, None) is not None

    async def call(self, shard: int, request: Request[R]) -> R:
        """A request about tables, whose answer may be that one of them is lost."""
        try:
            return await self.cluster.peers[shard].call(request)
        except ClusterError as error:
            self.note(error)
            raise

    def checked(self, name: str, catalog: Catalog) -> TableStats:
        try:
            self.require_not_lost([name], catalog)
            return catalog.healthy(name)
        except ClusterError as error:
            self.note(error)
            raise

    def note(self, error: ShardwellError) -> None:
        if isinstance(error, ClusterError) and error.table is not None:
            self._broken[error.table] = error.to_problem()
            self._plans.clear()

    def require_not_lost(self, names: Iterable[str] | None, catalog: Catalog) -> None:
        """When every shard restarted they all agree, and only a client can know better."""
        for name in self._opened.keys() & (self._opened if names is None else names):
            (mine, boots), live = self._opened[name], catalog.tables.get(name)
            if live and (
                unstamped(live.generation) == unstamped(mine.generation)
                or was_loaded(live.generation)
            ):
                continue
            for peer, then, now in zip(self.cluster.peers, boots, catalog.boots, strict=False):
                if then != now:
                    raise ClusterError(
                        f"it restarted empty and lost table {name!r}. "
                        "Load the table from a checkpoint, or drop it",
                        "table_lost",
                        peer.shard,
                        peer.link.url,
                    ).about(name)
