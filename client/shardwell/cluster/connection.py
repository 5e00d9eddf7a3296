"""The state that a client shares with its table handles: the cluster and the open tables."""

from collections.abc import Awaitable, Callable, Iterable

from shardwell.cluster.state import ClusterState, describe_stable_cluster, was_loaded
from shardwell.protocol.errors import (
    ClusterError,
    NotFoundError,
    Problem,
    ShardwellError,
    from_problem,
)
from shardwell.protocol.layout import without_epoch
from shardwell.protocol.plans import PLANNED_TABLES_MAX, Plan, plan_table
from shardwell.protocol.replies import TableStats
from shardwell.protocol.requests import ClusterWrite, Missing, R, Request, Save, Select
from shardwell.runtime.cache import BoundedCache
from shardwell.transport.cluster import Cluster


class ClusterConnection:
    """Remembers the generation at which each table was opened, and which tables are lost.

    Requests name that generation, so a shard rejects them once the table has been replaced.
    """

    def __init__(self, cluster: Cluster, request_bytes_max: int) -> None:
        self.cluster = cluster
        self.request_bytes_max = request_bytes_max
        self.kept_specs: set[str] = set()  # tables whose spec a load must not replace
        self._opened: dict[str, tuple[TableStats, list[str]]] = {}  # with the shards' boot ids
        self._broken: dict[str, Problem] = {}  # tables that some shard has lost
        self._tokens: dict[str, str] = {}  # for the tables whose lease this client holds
        self.before_close: list[Callable[[], Awaitable[None]]] = []
        self._plans = BoundedCache[object, Plan](PLANNED_TABLES_MAX)

    async def describe_cluster(
        self, only: str | None = None, *, list_if_missing: bool = True
    ) -> ClusterState:
        return await describe_stable_cluster(self.cluster, only, list_if_missing=list_if_missing)

    async def call_coordinator(self, request: ClusterWrite[R]) -> R:
        """Ask shard 0, the coordinator, to make a change on all shards."""
        # Contacting every shard first also reports a dead one within this client's own deadline.
        cluster_state = await self.describe_cluster(request.subject, list_if_missing=False)
        if isinstance(request, Save):
            self.require_not_lost(request.tables, cluster_state)
        return await self.cluster.peers[0].call(request)

    def open(self, name: str, cluster_state: ClusterState) -> None:
        """Make this client's handles refer to the table that now has this name."""
        self._opened[name] = self.healthy_table(name, cluster_state), cluster_state.boot_ids
        self._broken.pop(name, None)
        self._plans.clear()

    async def open_all(self, names: Iterable[str]) -> None:
        """Open any of these tables that this client has not opened yet."""
        if unopened := [name for name in names if name not in self._opened]:
            cluster_state = await self.describe_cluster()
            for name in unopened:
                self.open(name, cluster_state)

    def plan(
        self,
        names: tuple[str, ...],
        select: Select = "weights",
        missing: Missing | tuple[Missing, ...] = "initial",
    ) -> Plan:
        """Return the plan for these open tables. `missing` is one value, or one per table."""
        if (plan := self._plans.get((names, select, missing))) is not None:
            return plan
        policies = (missing,) * len(names) if isinstance(missing, str) else missing
        tables = [
            plan_table(
                self.opened_table(name).spec,
                without_epoch(self.generation(name)),
                select,
                policy,
                self._tokens.get(name),
            )
            for name, policy in zip(names, policies, strict=True)
        ]
        return self._plans.put((names, select, missing), Plan(tables), len(names))

    def use_token(self, token: str, names: Iterable[str]) -> None:
        """Make the plans of these tables, and of no others, carry a table lease's token."""
        others = {name: other for name, other in self._tokens.items() if other != token}
        self._tokens = others | dict.fromkeys(names, token)
        self._plans.clear()

    def opened_table(self, name: str) -> TableStats:
        """Return a table's spec and statistics from when it was opened."""
        if name not in self._opened:
            raise NotFoundError(f"table {name!r} was dropped", "table_not_found")
        return self._opened[name][0]

    def generation(self, name: str) -> str:
        """Return the generation to send with a request about an open table.

        Raise if any shard has lost the table. Otherwise the healthy shards would keep training
        their part of it.
        """
        if name in self._broken:
            raise from_problem(self._broken[name])
        return self.cluster.layout.with_epoch(self.opened_table(name).generation)

    def close_table(self, name: str) -> bool:
        """Close a table, and return whether it was open."""
        self._plans.clear()
        self.kept_specs.discard(name)
        return self._opened.pop(name, None) is not None

    async def call(self, shard: int, request: Request[R]) -> R:
        """Call one shard, and remember if it replies that a table is lost."""
        try:
            return await self.cluster.peers[shard].call(request)
        except ClusterError as error:
            self.record_lost_table(error)
            raise

    def healthy_table(self, name: str, cluster_state: ClusterState) -> TableStats:
        """Return a table's statistics from `cluster_state`.

        If it is lost, remember that and raise.
        """
        try:
            self.require_not_lost([name], cluster_state)
            return cluster_state.healthy_table(name)
        except ClusterError as error:
            self.record_lost_table(error)
            raise

    def record_lost_table(self, error: ShardwellError) -> None:
        """If `error` says that a table is lost, fail all calls on it until it is opened again."""
        if isinstance(error, ClusterError) and error.table is not None:
            self._broken[error.table] = error.to_problem()
            self._plans.clear()

    def require_not_lost(self, names: Iterable[str] | None, cluster_state: ClusterState) -> None:
        """Raise if a restart has lost one of these tables. None means all open tables.

        If every shard restarts empty, the shards agree with each other. Only a client that opened
        the table earlier can notice the loss, by comparing generations and boot ids.
        """
        for name in self._opened.keys() & (self._opened if names is None else names):
            (opened, boots), live = self._opened[name], cluster_state.tables.get(name)
            if live and (
                without_epoch(live.generation) == without_epoch(opened.generation)
                or was_loaded(live.generation)
            ):
                continue
            for peer, old, new in zip(
                self.cluster.peers, boots, cluster_state.boot_ids, strict=False
            ):
                if old != new:
                    raise ClusterError(
                        f"the shard restarted empty and lost table {name!r}. "
                        "Load the table from a checkpoint, or drop it",
                        "table_lost",
                        peer.shard,
                        peer.link.url,
                    ).with_table(name)
