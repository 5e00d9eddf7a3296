"""The version that a shard serves, and the one before, each exactly, also while rows change.

Shards switch at different moments. A client whose answers are of two versions asks again for one
that they all still have.
"""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import numpy as np

from shardwell.protocol.bundles import Bundle, Floats, PullBundle
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import ClusterError
from shardwell.protocol.optimizers import Sum
from shardwell.protocol.plans import PLANNED_TABLES_MAX, Plan
from shardwell.protocol.requests import Scan
from shardwell.protocol.specs import SparseSpec
from shardwell.runtime.cache import Cache
from shardwell_server.shard.shard import Shard
from shardwell_server.tables.kinds import make_table
from shardwell_server.tables.table import Claim, Keys, Table, no_limit
from shardwell_server.tables.table_set import TableSet

STEP_ROWS = 2048  # that change in one turn, for which pulls of their table wait


class Undo:
    """What a table had for the keys that have changed since: a row, or none."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._rows, self._keys = (
            make_table(spec, spec.optimizer, table.generation, table.place, no_limit)
            for spec in (table.spec, SparseSpec(table.spec.name, 1, Sum()))
        )

    def keep(self, keys: Keys, claim: Claim) -> None:
        """They are about to change."""
        keys = np.unique(keys[self._keys.read(keys, "exists", "zeros") == 0])
        held = keys[self.table.read(keys, "exists", "zeros") > 0]
        self._rows.prepare_set(held, self.table.read(held, "weights", "zeros"), claim)()
        self._keys.prepare_set(keys, np.zeros((keys.size, 1), np.float32), claim)()

    def patch(self, bundle: Bundle, rows: Floats) -> None:
        for wanted, run, words in bundle.spans():
            if wanted.table == self.table.spec.name:
                keys = bundle.keys[run]
                changed = self._keys.read(keys, "exists", "zeros") > 0
                earlier = self._rows.read(keys[changed], wanted.select, wanted.missing)
                rows[words].reshape(-1, wanted.width)[changed] = earlier.reshape(-1, wanted.width)

    async def steps(self) -> AsyncIterator[tuple[Chunk, bool]]:
        """The changes that bring the table back: rows, or with True, keys that go."""
        cursor: int | None = 0
        while cursor is not None:
            page = self._keys.scan(Scan(self.table.spec.name, cursor=cursor, rows=STEP_ROWS))
            keys, cursor = page.arrays["0.keys"], page.cursor
            is_held = self._rows.read(keys, "exists", "zeros") > 0
            held, gone = keys[is_held], keys[~is_held]
            yield Chunk.of(held, self._rows.read(held, "weights", "zeros")), False
            yield Chunk.of(gone, np.empty((gone.size, 0), np.float32)), True


@dataclass(eq=False)
class Version:
    """`undos` lead back to it from the next one, or from the live tables while those change."""

    id: str
    tables: dict[str, Table]
    undos: dict[str, Undo] = field(default_factory=dict)
    sets: Cache[Plan, TableSet] = field(default_factory=lambda: Cache(PLANNED_TABLES_MAX))


class Versions:
    def __init__(self, shard: Shard) -> None:
        self.current = Version("", {})
        self.previous: Version | None = None
        self.is_moving = False  # whether the live tables may differ from the current version
        self._shard = shard

    def switch(self, version_id: str) -> None:
        """To the live tables as they now are."""
        self.previous = self.current if self.current.id else None
        self.current, self.is_moving = Version(version_id, dict(self._shard.tables)), False

    def release_whole_copies(self) -> None:
        """The previous version stays only if it costs no more than its changes."""
        tables = self.previous.tables.items() if self.previous else ()
        if any(table is not self.current.tables.get(name) for name, table in tables):
            self.previous = None

    async def pull(self, request: PullBundle) -> Floats:
        """It sets the request's version to the one that the rows are of."""
        shard, bundle, into, asked_at = (
            self._shard,
            request.bundle,
            request.into,
            time.perf_counter(),
        )
        async with shard.turns.reading(bundle.plan.names, patient=False):
            current, version = self.current, self._find(request.version)
            request.version = version.id
            if version is current and not self.is_moving:
                return await shard.read_rows(shard.set_for(bundle.plan), bundle, into, asked_at)
            undos = [
                undo
                for each in dict.fromkeys([current, version])  # the later one's first
                for name in each.undos.keys() & bundle.plan.names
                if (undo := each.undos[name]).table is version.tables.get(name)
            ]
            rows = await shard.read_rows(self._set_of(version, bundle.plan), bundle, into, asked_at)
            for undo in undos:
                undo.patch(bundle, rows)
            return rows

    def _find(self, wanted: str | None) -> Version:
        if wanted in (None, self.current.id):
            return self.current
        if self.previous is None or wanted != self.previous.id:
            raise ClusterError(f"it does not hold version {wanted!r} now", "version_gone")
        return self.previous

    def _set_of(self, version: Version, plan: Plan) -> TableSet:
        if (known := version.sets.get(plan)) is not None:
            return known
        if lacking := plan.names - version.tables.keys():
            raise ClusterError(
                f"version {version.id!r} has no table {min(lacking)!r}", "version_gone"
            )
        tables = [version.tables[name] for name in plan.order]
        return version.sets.keep(plan, TableSet(plan, tables, self._shard.place), len(tables))
