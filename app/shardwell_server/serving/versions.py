"""The versions of a model that a serving shard can answer from: the current one and earlier ones.

A pull is answered from exactly one version, even while the follower changes the tables in place.
Shards switch at different moments, so a client whose replies mix two versions asks again for one
that every shard still holds. All calls run on the event loop.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from shardwell.protocol.bundles import Floats, PullBundle
from shardwell.protocol.errors import ClusterError, NotFoundError, ShardwellError, UnavailableError
from shardwell.protocol.model import checkpoint_in
from shardwell.protocol.plans import PLANNED_TABLES_MAX, Plan
from shardwell.runtime.cache import BoundedCache
from shardwell.runtime.threads import in_thread
from shardwell_server.shard.shard import Shard
from shardwell_server.storage.factory import make_table_set
from shardwell_server.storage.table import IndexedSnapshot, ReserveMemory, Table
from shardwell_server.storage.table_set import TableSet

_LARGE_COPY_SHARE = 0.25  # of the current version's bytes


@dataclass(eq=False)
class ServedVersion:
    """One version of the model.

    Versions share a table when a release updates it in place. `snapshots` then has, by table name,
    the table as it was in this version.
    """

    id: str
    tables: dict[str, Table]
    snapshots: dict[str, IndexedSnapshot] = field(default_factory=dict)
    table_sets: BoundedCache[Plan, TableSet] = field(
        default_factory=lambda: BoundedCache(PLANNED_TABLES_MAX)
    )


class VersionManager:
    """A serving shard's versions. The follower changes them, and pulls read them."""

    def __init__(self, shard: Shard) -> None:
        self.current = ServedVersion("", {})
        self.earlier: dict[str, ServedVersion] = {}  # by id, the newest first
        self.is_switching = False  # whether the live tables may differ from the current version
        self._shard = shard

    @property
    def ids(self) -> list[str]:
        """The ids of the versions that the shard holds, newest first."""
        return [self.current.id, *self.earlier] if self.current.id else []

    async def snapshot_before_writes(
        self, table: Table, expected_keys: int, reserve_memory: ReserveMemory
    ) -> list[IndexedSnapshot]:
        """Give every version that shares this table a snapshot of it, and return them all."""
        name = table.spec.name
        sharing = [version for version in self._all() if version.tables.get(name) is table]
        for version in sharing:
            if name not in version.snapshots:
                async with self._shard.catalog.locked(table):
                    version.snapshots[name] = await in_thread(
                        table.indexed_snapshot, expected_keys, reserve_memory
                    )
        return [version.snapshots[name] for version in sharing]

    def switch(self, version_id: str) -> None:
        """Make the live tables, as they now are, the current version."""
        self.earlier = {
            version.id: version for version in self._all() if version.id not in ("", version_id)
        }
        self.current = ServedVersion(version_id, dict(self._shard.catalog.tables))
        self.is_switching = False
        self._retain_tables()

    async def release_except(self, ids: Container[str | None]) -> None:
        """Drop every earlier version whose id is not in `ids`."""
        released = [
            self.earlier.pop(version_id)
            for version_id in list(self.earlier)
            if version_id not in ids
        ]
        self._retain_tables()
        await in_thread(released.clear)  # unmapping their rows takes a while

    def is_large_copy(self, version: ServedVersion) -> bool:
        """Return whether a version has large tables that the current one does not share."""
        current = self.current.tables
        unshared = [
            table for name, table in version.tables.items() if table is not current.get(name)
        ]
        served_bytes = sum(table.describe().bytes for table in current.values())
        return sum(table.describe().bytes for table in unshared) > _LARGE_COPY_SHARE * served_bytes

    async def pull(self, request: PullBundle) -> Floats:
        """Read the request's rows, and set `request.version` to the version that they came from."""
        bundle, version = request.bundle, self.current

        def find_tables(plan: Plan) -> TableSet:
            nonlocal version
            version = self.find(request.version)
            return version.table_sets.get(plan) or self._make_table_set(version, plan)

        def after_read(rows: Floats) -> None:
            request.version = version.id  # only now, since another attempt may find a newer one
            for wanted, key_span, word_span in bundle.spans() if version.snapshots else ():
                if (snapshot := version.snapshots.get(wanted.table)) is not None:
                    table_rows = rows[word_span].reshape(-1, wanted.width)
                    keys = bundle.keys[key_span]
                    snapshot.roll_back(keys, wanted.select, wanted.missing, table_rows)

        storage = self._shard.storage
        return await storage.pull(bundle, request.into, find_tables, after_read, wait_forever=False)

    def flush_timings(self) -> None:
        for tables in self.current.table_sets.values():
            tables.flush_timings()

    def find(self, version_id: str | None) -> ServedVersion:
        """Return the version with this id, or the current one if no id is given."""
        if not version_id or version_id == self.current.id:
            return self.current
        if version_id not in self.earlier:
            raise ClusterError(f"the shard does not hold version {version_id!r}", "version_gone")
        return self.earlier[version_id]

    def _all(self) -> list[ServedVersion]:
        return [self.current, *self.earlier.values()]

    def _retain_tables(self) -> None:
        """Tell the catalog which tables still take up memory or disk, though not all are live."""
        tables = [table for version in self._all() for table in version.tables.values()]
        self._shard.catalog.retain(tables)

    def _make_table_set(self, version: ServedVersion, plan: Plan) -> TableSet:
        if missing_names := plan.names - version.tables.keys():
            raise _missing_table_error(version, min(missing_names))
        tables = [version.tables[name] for name in plan.order]
        return version.table_sets.put(
            plan, make_table_set(plan, tables, self._shard.place), len(tables)
        )


def _missing_table_error(version: ServedVersion, name: str) -> ShardwellError:
    """Return the error for a table that the version lacks.

    The code is never `table_lost`: a client would then refuse the table even after a rollback
    brings it back.
    """
    if not version.id:
        return UnavailableError("the shard has not been able to read a checkpoint yet", "busy")
    checkpoint = checkpoint_in(version.id)
    detail = f"the shard serves checkpoint {checkpoint!r}, which has no table {name!r}"
    return NotFoundError(detail, "table_not_found")
