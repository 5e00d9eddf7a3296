"""The version that a shard serves, and earlier ones, each exactly, also while rows change.

Shards switch at different moments. A client whose answers are of two versions asks again for one
that they all still hold.
"""

import time
from collections.abc import AsyncIterator, Container, Iterator
from dataclasses import dataclass, field

import numpy as np

from shardwell.protocol.bundles import Bundle, Floats, PullBundle
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import ClusterError, NotFoundError, ShardwellError, UnavailableError
from shardwell.protocol.model import checkpoint_in
from shardwell.protocol.optimizers import Sum
from shardwell.protocol.plans import PLANNED_TABLES_MAX, Plan
from shardwell.protocol.requests import Scan
from shardwell.protocol.specs import SparseSpec
from shardwell.runtime.cache import Cache
from shardwell.runtime.threads import in_thread
from shardwell.tables.planner import held_version
from shardwell_server.shard.shard import Shard
from shardwell_server.tables.kinds import make_table
from shardwell_server.tables.table import Claim, Keys, Table
from shardwell_server.tables.table_set import Attempt, TableSet

STEP_ROWS = 2048  # that change in one turn, for which pulls of their table wait
_COPIES_SHARE_MAX = 0.25

Changes = AsyncIterator[Chunk]  # rows, or with no weights, keys that have no row


class Undo:
    """What a table had for the keys that have changed since: a row, or none."""

    def __init__(self, table: Table, expected_keys: int, claim: Claim) -> None:
        self.table = table
        place = table.generation, table.place
        self._rows, self._keys = (
            make_table(
                spec, spec.optimizer, *place, claim, expected_rows=expected_keys, is_brief=True
            )
            for spec in (table.spec, SparseSpec(table.spec.name, 1, Sum()))
        )

    @property
    def keys_held(self) -> int:
        return self._keys.keys_held

    def keep(self, keys: Keys, claim: Claim) -> Iterator[None]:
        """They are about to change. Pulls may be answered wherever it yields."""
        keys = keys[self._keys.read(keys, "exists", "zeros") == 0]
        if keys.size:
            for chunk in self.table.chunks_of(keys)[0]:
                yield
                self._rows.prepare_restore(chunk, None, claim)()
            yield
            self._keys.prepare_set(keys, np.zeros((keys.size, 1), np.float32), claim)()

    def patch(self, bundle: Bundle, rows: Floats) -> None:
        for wanted, run, words in bundle.spans():
            if wanted.table == self.table.spec.name:
                keys = bundle.keys[run]
                changed = self._keys.read(keys, "exists", "zeros") > 0
                earlier = self._rows.read(keys[changed], wanted.select, wanted.missing)
                rows[words].reshape(-1, wanted.width)[changed] = earlier.reshape(-1, wanted.width)

    async def steps(self) -> Changes:
        """The changes that bring the table back."""
        cursor: int | None = 0
        while cursor is not None:
            page = self._keys.scan(Scan(self.table.spec.name, cursor=cursor, rows=STEP_ROWS))
            (chunks, gone), cursor = self._rows.chunks_of(page.arrays["0.keys"]), page.cursor
            for chunk in [*chunks, Chunk.of(gone, np.empty((gone.size, 0), np.float32))]:
                yield chunk


@dataclass(eq=False)
class Version:
    """Its `tables` may have changed since, and `undos` then lead back to it."""

    id: str
    tables: dict[str, Table]
    undos: dict[str, Undo] = field(default_factory=dict)
    sets: Cache[Plan, TableSet] = field(default_factory=lambda: Cache(PLANNED_TABLES_MAX))


class Versions:
    def __init__(self, shard: Shard) -> None:
        self.current = Version("", {})
        self.earlier: dict[str, Version] = {}  # by id, the newest first
        self.is_moving = False  # whether the live tables may differ from the current version
        self._shard = shard
        shard.also_served, shard.in_version = self._all_tables, self._table_asked_for

    @property
    def ids(self) -> list[str]:
        return [self.current.id, *self.earlier] if self.current.id else []

    async def undos_of(self, table: Table, expected_keys: int, claim: Claim) -> list[Undo]:
        """One for each version that has the table. They must `keep` whatever changes in it."""
        name, held = table.spec.name, (self.current, *self.earlier.values())
        sharing = [version for version in held if version.tables.get(name) is table]
        for version in sharing:
            if name not in version.undos:  # at its full size, since growing would hold up pulls
                version.undos[name] = await in_thread(Undo, table, expected_keys, claim)
        return [version.undos[name] for version in sharing]

    def switch(self, version_id: str) -> None:
        """To the live tables as they now are."""
        held = (self.current, *self.earlier.values())
        self.earlier = {each.id: each for each in held if each.id not in ("", version_id)}
        self.current, self.is_moving = Version(version_id, dict(self._shard.tables)), False

    async def release_all_but(self, ids: Container[str | None]) -> None:
        released = [self.earlier.pop(own) for own in list(self.earlier) if own not in ids]
        await in_thread(released.clear)  # unmapping their rows takes a while

    def is_costly(self, version: Version) -> bool:
        """Whether it has whole tables of its own that are large beside the current ones."""
        current = self.current.tables
        own = [table for name, table in version.tables.items() if table is not current.get(name)]
        served_bytes = sum(table.describe().bytes for table in current.values())
        return sum(table.describe().bytes for table in own) > _COPIES_SHARE_MAX * served_bytes

    async def pull(self, request: PullBundle) -> Floats:
        """It sets the request's version to the one that the rows are of."""
        shard, bundle, asked_at = self._shard, request.bundle, time.perf_counter()
        version = self.current

        def find_tables() -> TableSet:
            nonlocal version
            version = self._find(request.version)
            return version.sets.get(bundle.plan) or self._set_of(version, bundle.plan)

        async def read(tables: TableSet, attempt: Attempt) -> Floats:
            rows = await shard.read_rows(tables, bundle, request.into, asked_at, attempt)
            request.version = version.id  # only now, since another attempt may find a newer one
            for name in version.undos.keys() & bundle.plan.names if version.undos else ():
                version.undos[name].patch(bundle, rows)
            return rows

        if shard.spill is not None:
            return await shard.spill.pull(bundle, find_tables, read, patient=False)
        async with shard.turns.reading(bundle.plan.names, patient=False):
            return await read(find_tables(), Attempt.FIRST)

    def pass_on_seconds(self) -> None:
        for tables in self.current.sets.values():
            tables.pass_on_seconds()

    def _all_tables(self) -> list[Table]:
        held = (self.current, *self.earlier.values())
        return [table for version in held for table in version.tables.values()]

    def _table_asked_for(self, name: str) -> Table | None:
        return self._find(held_version.get()).tables.get(name)

    def _find(self, wanted: str | None) -> Version:
        if not wanted or wanted == self.current.id:
            return self.current
        if wanted not in self.earlier:
            raise ClusterError(f"it does not hold version {wanted!r} now", "version_gone")
        return self.earlier[wanted]

    def _set_of(self, version: Version, plan: Plan) -> TableSet:
        if lacking := plan.names - version.tables.keys():
            raise _no_table(version, min(lacking))
        tables = [version.tables[name] for name in plan.order]
        return version.sets.keep(plan, TableSet(plan, tables, self._shard.place), len(tables))


def _no_table(version: Version, name: str) -> ShardwellError:
    """Not as for a table that is lost, which a client would refuse even once it is back."""
    if not version.id:
        return UnavailableError("it has not been able to read a checkpoint yet", "busy")
    detail = f"it serves checkpoint {checkpoint_in(version.id)!r}, which has no table {name!r}"
    return NotFoundError(detail, "table_not_found")
