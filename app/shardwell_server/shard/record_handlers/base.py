"""The types, lock names and table lookups that all record handlers share."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from shardwell.protocol.errors import ClusterError, InvalidInputError, UnavailableError
from shardwell.protocol.limits import TABLES_MAX
from shardwell.protocol.model import is_temporary
from shardwell.protocol.replies import Done, RowCountReply
from shardwell.protocol.requests import Record
from shardwell.protocol.shard_requests import AddPart
from shardwell.runtime import buffers
from shardwell.runtime.threads import in_thread
from shardwell_server.shard.locks import STAGED, LockedTables
from shardwell_server.shard.memory import Reservation
from shardwell_server.shard.shard import Shard, timed
from shardwell_server.storage.table import Apply, ReserveMemory, Table

RecordT = TypeVar("RecordT", bound=Record[Any])
# What the prepare phase returns. Calling it is the apply phase, which gives the writer's reply.
Change = Callable[[], Awaitable[Done | RowCountReply]]
Prepare = Callable[[Shard, RecordT, Reservation], Awaitable[Change]]

DONE = Done()
# Taken by records that change the number of tables, so that they cannot race past its limit.
CATALOG_LOCK = frozenset(["/catalog"])


class RecordHandler(NamedTuple):
    """How to handle one kind of record."""

    locks: Callable[[Any], LockedTables]  # returns the names that a record must write-lock
    prepare: Prepare[Any]


class HandlerRegistry(dict[type, RecordHandler]):
    """Record handlers by the class of their record."""

    def register(
        self, kind: type[RecordT], *, locks: Callable[[RecordT], LockedTables]
    ) -> Callable[[Prepare[RecordT]], Prepare[RecordT]]:
        """Return a decorator that makes a function the prepare phase for records of `kind`."""

        def decorate(prepare: Prepare[RecordT]) -> Prepare[RecordT]:
            self[kind] = RecordHandler(locks, prepare)
            return prepare

        return decorate


def table_lock(name: str, *, staged: bool | None = False) -> frozenset[str]:
    """Return the lock name for a table. All staged tables share one lock."""
    return STAGED if staged else frozenset([name])


def writable_table(shard: Shard, name: str, generation: str | None) -> Table:
    """Return a live table. Raise a retryable error while a load is being merged into it."""
    table = shard.catalog.find(name, generation)
    if shard.catalog.staged and is_being_merged(shard, name):
        raise UnavailableError(f"a load is being merged into table {name!r}", "busy")
    return table


def staged_table(shard: Shard, name: str) -> Table:
    """Return a table of the load that is staged on this shard, or raise if there is none."""
    if name not in shard.catalog.staged:
        raise not_staged_error()
    return shard.catalog.staged[name]


def not_staged_error() -> ClusterError:
    return ClusterError("the shard has not read this load's checkpoint", "load_not_staged")


def merging_generation(staged: Table) -> str:
    """Return the generation that a live table has while `staged` is being merged into it.

    It differs on every shard, so an interrupted merge shows up as shards that disagree.
    """
    return f"{staged.generation}-{staged.place.shard}"


def is_being_merged(shard: Shard, name: str) -> bool:
    """Return whether a merge into this live table has started and is not yet committed."""
    live, staged = shard.catalog.tables.get(name), shard.catalog.staged.get(name)
    return live is not None and staged is not None and live.generation == merging_generation(staged)


def require_under_table_limit(shard: Shard, name: str) -> None:
    """Raise if a new table of this name would exceed the limit on the number of tables.

    Temporary tables, such as an import's, are counted separately against the same limit.
    """
    names = {*shard.catalog.tables, *shard.catalog.staged, name}
    if len(names) <= TABLES_MAX:
        return
    same_kind_count = sum(is_temporary(other) == is_temporary(name) for other in names)
    if same_kind_count > TABLES_MAX:
        raise InvalidInputError(f"a cluster is limited to {TABLES_MAX} tables", "too_large")


def discard_staged(shard: Shard, names: Iterable[str] | None = None) -> list[Table | None]:
    """Remove these staged tables from the catalog, or by default all, and return them."""
    catalog, discarded = shard.catalog, list[Table | None]()
    for name in list(catalog.staged) if names is None else catalog.staged.keys() & names:
        if is_being_merged(shard, name):
            catalog.set_loss(catalog.tables[name], "a merge into it was given up halfway")
        discarded.append(catalog.unstage(name))
    return discarded


async def empty_like(shard: Shard, table: Table, reserve_memory: ReserveMemory) -> Table:
    """Build a table that can take the place of `table`, and has none of its rows."""
    definition = AddPart(table.spec, table.generation, table.optimizer, salt=table.salt)
    empty = await in_thread(shard.storage.make_table, definition, shard.place, reserve_memory)
    empty.seconds = table.seconds
    return empty


async def free_tables(shard: Shard, tables: list[Table | None]) -> Done:
    """Release the memory of tables that have left the catalog.

    The list must be the caller's only reference to them. It is cleared in a thread, because
    unmapping gigabytes would stall the event loop.
    """
    await in_thread(tables.clear)
    buffers.release_idle()
    shard.memory.schedule_trim()
    return DONE


def timed_change(table: Table, phase: str, apply: Apply, *, is_quick: bool = False) -> Change:
    """Wrap a table's apply step as a `Change` whose time counts toward the table's `phase`."""

    async def change() -> Done | RowCountReply:
        row_count = await timed(table, phase, apply, is_quick=is_quick)
        return DONE if row_count is None else RowCountReply(row_count)

    return change


async def no_change() -> Done:
    return DONE
