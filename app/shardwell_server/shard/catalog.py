"""The tables of one shard by name, with a cache of the table sets that requests have resolved.

A table's generation is an id that changes when the table is created or loaded again. Requests carry
it, so that a client cannot write to another table of the same name. All methods run on the event
loop.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager

from shardwell.protocol.errors import ClusterError, NotFoundError, Problem, from_problem, loss_error
from shardwell.protocol.layout import without_epoch
from shardwell.protocol.model import EVERY_NAMESPACE, split_name
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.plans import PLANNED_TABLES_MAX, Plan
from shardwell.protocol.replies import TablePart
from shardwell_server.shard.locks import STAGED, TableLocks
from shardwell_server.shard.ownership import Ownership
from shardwell_server.storage.factory import make_table_set
from shardwell_server.storage.table import Table
from shardwell_server.storage.table_set import TableSet


class TableCatalog:
    """A shard's live `tables`, and the `staged` tables of a load that is not yet committed.

    Both are read-only views. Every change goes through a method here, which also invalidates the
    cached table sets.
    """

    def __init__(self, ownership: Ownership, locks: TableLocks) -> None:
        self._ownership = ownership
        self._locks = locks
        self._live: dict[str, Table] = {}
        self._names: dict[str, dict[str, None]] = {}  # of the live tables, by namespace
        self._staged: dict[str, Table] = {}
        self.tables: Mapping[str, Table] = self._live
        self.staged: Mapping[str, Table] = self._staged
        self.on_tables_changed: Callable[[], None] = lambda: None  # or their placement
        self._retained: list[Table] = []
        self._quarantined: dict[tuple[str, str], Problem] = {}  # by name and generation
        self._refuses_losses = False
        self._sets: dict[Plan, TableSet] = {}
        self._cached_table_count = 0  # over all of `_sets`, to bound the cache

    # Lookups.

    def find(self, name: str, generation: str | None = None) -> Table:
        """Return a live table for internal use. Raise if it is missing or of another generation."""
        table = self._live.get(name)
        if table is None:
            self._ownership.require_epoch(None)
        if table is None and generation is None:
            raise NotFoundError(f"there is no table {name!r}", "table_not_found")
        if table is None:
            raise ClusterError(
                f"table {name!r} is gone: the shard restarted empty, or the table was dropped. "
                "Load it from a checkpoint",
                "table_lost",
            ).with_table(name)
        if generation is not None and without_epoch(generation) != table.generation:
            raise ClusterError(
                f"table {name!r} was loaded or created anew since this client opened it. "
                f"Open it again with table({name!r})",
                "table_replaced",
            )
        return table

    def find_for_client(self, name: str, generation: str | None) -> Table:
        """Return a client's live table. Also raise if it is quarantined, or the layout changed."""
        self._ownership.require_epoch(None)
        table = self._find_healthy(name, generation)
        if generation not in (None, self._ownership.place.layout.with_epoch(table.generation)):
            raise self._ownership.resized_error()
        return table

    def table_set_for(self, plan: Plan) -> TableSet:
        """Return the tables that a client's plan names, as a set that handles its bundles."""
        if (cached := self._sets.get(plan)) is not None:
            return cached
        self._ownership.require_epoch(None)
        tables = [self._find_healthy(item.table, item.generation) for item in plan.tables]
        if self._cached_table_count > PLANNED_TABLES_MAX:
            self._invalidate_sets()
        self._sets[plan] = make_table_set(plan, tables, self._ownership.place)
        self._cached_table_count += 1 + len(tables)
        return self._sets[plan]

    def all_tables(self) -> Iterable[Table]:
        """Return every table that takes up memory or disk: live, staged or retained."""
        return dict.fromkeys([*self._live.values(), *self._staged.values(), *self._retained])

    def describe(self, only: str | None, namespace: str) -> dict[str, TablePart]:
        """Return the statistics of a namespace's live tables, or of the one named `only`."""
        for table_set in self._sets.values():
            table_set.flush_timings()
        names: Iterable[str]
        if only is not None:
            names = [only] if only in self._live else []
        else:
            names = self._live if namespace == EVERY_NAMESPACE else self._names.get(namespace, ())
        return {name: self._live[name].describe() for name in names}

    @asynccontextmanager
    async def locked(self, table: Table, *, writes: bool = False) -> AsyncIterator[None]:
        """Lock a table, even one that is renamed, staged or committed during the wait."""
        lock = self._locks.write_lock if writes else self._locks.read_lock
        while True:
            name, is_staged = table.spec.name, table is self._staged.get(table.spec.name)
            async with lock(STAGED if is_staged else frozenset([name])):
                if (name, is_staged) == (table.spec.name, table is self._staged.get(name)):
                    yield
                    return

    # Changes that records make, under their write locks.

    def put(self, table: Table, *, staged: bool = False) -> Table | None:
        """Add a table under its spec's name. Return the table that it replaces, if any."""
        tables, name = self._staged if staged else self._live, table.spec.name
        replaced, tables[name] = tables.get(name), table
        if not staged:
            self._names.setdefault(split_name(name).namespace, {})[name] = None
        self._apply_placement(table)
        self.on_tables_changed()
        if replaced is not None:
            self._invalidate_sets()
        return replaced

    def remove(self, name: str) -> Table | None:
        """Remove a live table and return it, or return None if there is none."""
        self._invalidate_sets()
        names = self._names.get(namespace := split_name(name).namespace, {})
        names.pop(name, None)
        if not names:
            self._names.pop(namespace, None)
        table = self._live.pop(name, None)
        self.on_tables_changed()
        return table

    def unstage(self, name: str) -> Table:
        """Remove a staged table and return it."""
        table = self._staged.pop(name)
        self.on_tables_changed()
        return table

    def set_optimizer(self, table: Table, optimizer: Optimizer) -> None:
        table.optimizer = optimizer
        self._invalidate_sets()

    def set_generation(self, table: Table, generation: str) -> None:
        if table.generation != generation:
            table.generation = generation
            self._invalidate_sets()

    def set_loss(self, table: Table, cause: str | None) -> None:
        table.loss = cause
        self._invalidate_sets()

    def on_placement_changed(self) -> None:
        """Tell the live tables which keys they own under the shard's new placement."""
        for table in self._live.values():
            self._apply_placement(table)
        self.on_tables_changed()
        self._invalidate_sets()

    # Changes that are not logged.

    def quarantine(self, problems: dict[str, Problem], generations: dict[str, list[str]]) -> None:
        """Quarantine tables that another shard has lost: clients' requests for them fail.

        By table name, `problems` gives the error and `generations` the generations that it applies
        to. This replaces any earlier quarantine.
        """
        self._quarantined = {
            (name, generation): problem
            for name, problem in problems.items()
            for generation in generations.get(name, ())
        }
        self._invalidate_sets()

    def set_serving(self, is_serving: bool) -> None:
        """Say whether requests now come from clients, who are refused a table that has a `loss`.

        In recovery and on a backup they are logged records, which must be applied to any table.
        """
        self._refuses_losses = is_serving
        self._invalidate_sets()

    def retain(self, tables: Iterable[Table]) -> None:
        """Count these tables in `all_tables` until the next call, even if they are not live.

        A read-only shard still answers from the tables of its earlier versions.
        """
        self._retained = list(tables)
        self.on_tables_changed()

    def _find_healthy(self, name: str, generation: str | None) -> Table:
        table = self.find(name, generation)
        if table.loss is not None and self._refuses_losses:
            raise loss_error(name, table.loss)
        if (problem := self._quarantined.get((name, table.generation))) is not None:
            raise from_problem(problem)
        return table

    def _apply_placement(self, table: Table) -> None:
        is_resizing = self._ownership.placement.resize is not None
        table.place = self._ownership.place
        table.foreign_rows = (table.foreign_rows or 0) if is_resizing else None

    def _invalidate_sets(self) -> None:
        for table_set in self._sets.values():
            table_set.flush_timings()
        self._sets, self._cached_table_count = {}, 0
