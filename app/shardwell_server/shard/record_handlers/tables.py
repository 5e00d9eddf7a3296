"""Handlers for the records that create, configure, clear or drop tables, or change placement."""

from shardwell.protocol.errors import ConflictError
from shardwell.protocol.replies import Done, RowCountReply
from shardwell.protocol.resize_requests import Placement
from shardwell.protocol.shard_requests import (
    AddPart,
    ClearPart,
    ConfigurePart,
    DropPart,
    NoOpRecord,
)
from shardwell.protocol.spec_changes import require_same_table
from shardwell.runtime.threads import in_thread
from shardwell_server.shard.locks import STAGED
from shardwell_server.shard.memory import Reservation
from shardwell_server.shard.record_handlers.base import (
    CATALOG_LOCK,
    DONE,
    Change,
    HandlerRegistry,
    discard_staged,
    empty_like,
    free_tables,
    no_change,
    require_under_table_limit,
    table_lock,
    writable_table,
)
from shardwell_server.shard.shard import Shard

handlers = HandlerRegistry()


async def drop_all_tables(shard: Shard) -> None:
    """Drop the live and the staged tables. The caller holds the write lock on all of them."""
    dropped = [shard.catalog.remove(name) for name in list(shard.catalog.tables)]
    dropped.extend(discard_staged(shard))
    await free_tables(shard, dropped)


@handlers.register(
    AddPart, locks=lambda record: CATALOG_LOCK | table_lock(record.spec.name, staged=record.staged)
)
async def _prepare_add(shard: Shard, record: AddPart, reservation: Reservation) -> Change:
    name = record.spec.name
    existing = (shard.catalog.staged if record.staged else shard.catalog.tables).get(name)
    if existing is not None and existing.generation == record.generation:
        return no_change  # idempotent, because the coordinator repeats an interrupted create
    if existing is not None:
        raise ConflictError(f"table {name!r} exists already")
    require_under_table_limit(shard, name)
    reserve_memory = reservation.for_load if record.staged else reservation.for_rows
    table = await in_thread(shard.storage.make_table, record, shard.place, reserve_memory)

    async def change() -> Done:
        shard.catalog.put(table, staged=record.staged)
        return DONE

    return change


@handlers.register(ConfigurePart, locks=lambda record: table_lock(record.table))
async def _prepare_configure(shard: Shard, record: ConfigurePart, _: Reservation) -> Change:
    table = writable_table(shard, record.table, record.generation)
    if type(record.optimizer) is not type(table.optimizer):
        raise ConflictError(f"table {record.table!r} has another kind of optimizer")
    if record.spec is not None:
        require_same_table(table.spec, record.spec)

    async def change() -> Done:
        table.spec = record.spec or table.spec
        shard.catalog.set_optimizer(table, record.optimizer)
        return DONE

    return change


@handlers.register(ClearPart, locks=lambda record: table_lock(record.table))
async def _prepare_clear(shard: Shard, record: ClearPart, reservation: Reservation) -> Change:
    """Swap in an empty table, so that saves and digests in progress keep reading the old rows."""
    old = writable_table(shard, record.table, record.generation)
    empty = await empty_like(shard, old, reservation.for_rows)
    reply = RowCountReply(old.key_count)

    async def change() -> RowCountReply:
        await free_tables(shard, [shard.catalog.put(empty)])
        return reply

    return change


@handlers.register(DropPart, locks=lambda record: CATALOG_LOCK | STAGED | table_lock(record.table))
async def _prepare_drop(shard: Shard, record: DropPart, _: Reservation) -> Change:
    """Drop a table, and with it any rows that an unfinished load has staged for it."""
    name = record.table
    return lambda: free_tables(shard, [shard.catalog.remove(name), *discard_staged(shard, [name])])


@handlers.register(Placement, locks=lambda _: None)
async def _prepare_placement(shard: Shard, record: Placement, _: Reservation) -> Change:
    async def change() -> Done:
        shard.set_placement(record)
        return DONE

    return change


@handlers.register(NoOpRecord, locks=lambda _: frozenset())
async def _prepare_no_op(*_: object) -> Change:
    return no_change
