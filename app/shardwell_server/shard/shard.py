"""One shard's tables, and how they are read. They change only by records: see `changes`."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, TypeVar

from shardwell.protocol.bundles import Bundle, Floats
from shardwell.protocol.errors import ClusterError, NotFoundError, Problem, from_problem
from shardwell.protocol.layout import Place, unstamped
from shardwell.protocol.plans import PLANNED_TABLES_MAX, Plan
from shardwell.protocol.replies import TablePart
from shardwell.protocol.resize_requests import Placement
from shardwell.runtime.threads import by_size, in_thread
from shardwell_server.shard.memory import Memory
from shardwell_server.shard.turns import STAGED, Turns
from shardwell_server.shard.valve import Valve
from shardwell_server.tables.spill.cache import Backing
from shardwell_server.tables.spill.folder import RunFolder
from shardwell_server.tables.table import Detached, Keys, Table
from shardwell_server.tables.table_set import Attempt, TableSet

if TYPE_CHECKING:
    from shardwell_server.shard.spill import Spill

R = TypeVar("R")
_BUSY_FOR_S = 0.1
_REST_PER_SECOND_WORKED = 3  # for each shard, since a trainer waits for whichever is working
_REST_MAX_S = 0.5  # so that a large cluster's job still gets on


class Shard:
    def __init__(self, place: Place, memory: Memory) -> None:
        self.place = place
        self.placement = Placement(
            place.layout.epoch, list(place.layout.peers), [place.layout.count]
        )
        self.valve = Valve()
        self.on_placement: Callable[[], None] = lambda: None
        self.on_write: Callable[[Bundle], None] | None = None  # told the keys of each write
        self.memory = memory
        self.rows_folder: RunFolder | None = None  # if it has a data folder
        self.spill: Spill | None = None  # if it keeps its cold rows there
        self.turns = Turns()
        self.keys_pulled = self.keys_pushed = 0
        self._keys_seen, self._busy_until = 0, 0.0
        self.tables: dict[str, Table] = {}
        self.staged: dict[str, Table] = {}  # of at most one load
        self.also_served: Callable[[], list[Table]] = list  # in a read-only shard's versions
        self.in_version: Callable[[str], Table | None] = lambda _: None  # that a request is for
        self._sets: dict[Plan, TableSet] = {}
        self._planned_tables = 0
        self._fenced: dict[tuple[str, str], Problem] = {}  # by name and generation

    @property
    def backing(self) -> Backing | None:
        return self.spill.backing if self.spill else None

    def is_busy(self) -> bool:
        """Whether clients are pulling or pushing, for a long job that asks at each step."""
        now = asyncio.get_running_loop().time()
        if (keys := self.keys_pulled + self.keys_pushed) != self._keys_seen:
            self._keys_seen, self._busy_until = keys, now + _BUSY_FOR_S
        return now < self._busy_until

    def rest_after(self, worked_s: float) -> float:
        """The seconds that a job which is in no hurry then leaves to clients."""
        rest_s = _REST_PER_SECOND_WORKED * self.place.layout.count * worked_s
        return min(rest_s, _REST_MAX_S) if self.is_busy() else 0.0

    def describe(self, only: str | None = None) -> dict[str, TablePart]:
        for each in self._sets.values():
            each.pass_on_seconds()
        names = self.tables if only is None else self.tables.keys() & {only}
        return {name: self.tables[name].describe() for name in names}

    def take_placement(self, placement: Placement) -> None:
        self.placement, self.place = placement, Place(self.place.shard, placement.layout)
        for table in self.tables.values():
            self.seat(table)
        self.valve.close() if placement.stage == "fenced" else self.valve.open()
        self.forget_sets()
        self.on_placement()

    def seat(self, table: Table) -> None:
        table.place = self.place
        table.strangers = None if self.placement.resize is None else table.strangers or 0

    def require_epoch(self, epoch: int | None) -> None:
        if not self.place.is_member:
            raise ClusterError(
                "it is a spare, or was retired by a resize: connect again", "resized"
            )
        if epoch not in (None, self.place.layout.epoch):
            raise self._resized()

    def current(self, name: str, generation: str | None) -> Table:
        """As `served`, for a request whose answer depends on its client's shard count."""
        self.require_epoch(None)
        table = self.served(name, generation)
        if generation not in (None, self.place.layout.stamped(table.generation)):
            raise self._resized()
        return table

    def to_pull(self, name: str, generation: str | None) -> Table:
        """As `current`, but the version that is asked for may have had another of that name."""
        return self.current(name, generation) if (held := self.in_version(name)) is None else held

    def _resized(self) -> ClusterError:
        count = self.place.layout.count
        return ClusterError(f"the cluster was resized to {count} shards: connect again", "resized")

    def find(self, name: str, generation: str | None) -> Table:
        table = self.tables.get(name)
        if table is None:
            self.require_epoch(None)
        if table is None and generation is None:
            raise NotFoundError(f"there is no table {name!r}", "table_not_found")
        if table is None:
            raise ClusterError(
                f"table {name!r} is gone: the shard restarted empty, or the table was dropped. "
                "Load it from a checkpoint",
                "table_lost",
            ).about(name)
        if generation is not None and unstamped(generation) != table.generation:
            raise ClusterError(
                f"table {name!r} was loaded or created anew since this client opened it. "
                f"Open it again with table({name!r})",
                "table_replaced",
            )
        return table

    def fence(self, problems: dict[str, Problem], generations: dict[str, list[str]]) -> None:
        self._fenced = {
            (name, generation): problem
            for name, problem in problems.items()
            for generation in generations.get(name, ())
        }
        self.forget_sets()

    def served(self, name: str, generation: str | None) -> Table:
        """As `find`, but for a client, who may not use a table that another shard has lost."""
        table = self.find(name, generation)
        if (problem := self._fenced.get((name, table.generation))) is not None:
            raise from_problem(problem)
        return table

    def set_for(self, plan: Plan) -> TableSet:
        if (known := self._sets.get(plan)) is not None:
            return known
        self.require_epoch(None)
        tables = [self.served(each.table, each.generation) for each in plan.tables]
        if self._planned_tables > PLANNED_TABLES_MAX:
            self.forget_sets()
        self._sets[plan] = TableSet(plan, tables, self.place)
        self._planned_tables += 1 + len(tables)
        return self._sets[plan]

    def forget_sets(self) -> None:
        """It must follow every change to which tables there are, or to their settings."""
        for each in self._sets.values():
            each.pass_on_seconds()
        self._sets, self._planned_tables = {}, 0

    async def pull(
        self, bundle: Bundle, into: Floats | None = None, *, patient: bool = False
    ) -> Floats:
        asked_at = time.perf_counter()
        if self.spill is not None:
            return await self.spill.pull(
                bundle,
                lambda: self.set_for(bundle.plan),
                lambda tables, attempt: self.read_rows(tables, bundle, into, asked_at, attempt),
                patient=patient,
            )
        async with self.turns.reading(bundle.plan.names, patient=patient):
            return await self.read_rows(self.set_for(bundle.plan), bundle, into, asked_at)

    async def read_rows(
        self,
        tables: TableSet,
        bundle: Bundle,
        into: Floats | None,
        asked_at: float,
        attempt: Attempt = Attempt.FIRST,
    ) -> Floats:
        """The caller has the tables' turn."""
        started = time.perf_counter()
        if attempt is Attempt.LAST:
            rows = await in_thread(tables.read, bundle, into, attempt)
        else:
            rows = await by_size(tables.work_bytes(bundle), tables.read, bundle, into, attempt)
        tables.note(bundle, "pull", time.perf_counter() - started, started - asked_at)
        self.keys_pulled += bundle.keys.size
        return rows

    async def read(
        self, phase: str, name: str, generation: str | None, work: Callable[[Table], R]
    ) -> R:
        async with self.turns.reading(frozenset([name]), patient=False):
            table = self.current(name, generation)
            return await timed(table, phase, lambda: work(table))

    async def warm(self, table: Table, keys: Keys) -> None:
        """Before a turn that needs these keys, so that nobody waits in it for the disk."""
        if self.spill is not None and table.caches:
            await self.spill.warm(table, keys)

    def holding(self, table: Table, positions: range) -> AbstractAsyncContextManager[None]:
        """As `warm`, but with `async with`, around a turn that needs these positions."""
        if self.spill is not None and table.caches:
            return self.spill.holding(table, positions)
        return nullcontext()

    async def take_steps(
        self, phase: str, table: Table, steps: Iterator[Callable[[], R]]
    ) -> AsyncIterator[R]:
        """Of a frozen table, which may by now be dropped or renamed. Writes go on in between."""
        for step in steps:
            async with nullcontext() if isinstance(step, Detached) else self.turn_at(table):
                result = await timed(table, phase, step)
            yield result
            del result

    @asynccontextmanager
    async def turn_at(self, table: Table, *, writes: bool = False) -> AsyncIterator[None]:
        """Under whichever name it has by then."""
        turn = self.turns.writing if writes else self.turns.reading
        while True:
            name, is_staged = table.spec.name, table is self.staged.get(table.spec.name)
            async with turn(STAGED if is_staged else frozenset([name])):
                if (name, is_staged) == (table.spec.name, table is self.staged.get(name)):
                    yield
                    return


async def timed(table: Table, phase: str, work: Callable[[], R], *, is_quick: bool = False) -> R:
    """In a thread, unless it `is_quick`."""
    started = time.perf_counter()
    try:
        return work() if is_quick else await in_thread(work)
    finally:
        table.seconds[phase] += time.perf_counter() - started
