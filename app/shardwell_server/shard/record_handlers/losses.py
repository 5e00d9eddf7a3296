"""Handlers for the records that mark a table's part as having lost writes, or remove that mark.

A marked part refuses clients until a load or a drop replaces it, or an operator accepts the loss.
"""

from shardwell.protocol.replies import Done
from shardwell.protocol.shard_requests import AcceptPart, MarkLoss
from shardwell_server.shard.memory import Reservation
from shardwell_server.shard.record_handlers.base import (
    DONE,
    Change,
    HandlerRegistry,
    empty_like,
    free_tables,
    table_lock,
)
from shardwell_server.shard.shard import Shard
from shardwell_server.storage.table import Table

handlers = HandlerRegistry()


@handlers.register(MarkLoss, locks=lambda _: None)
async def _prepare_mark(shard: Shard, record: MarkLoss, reservation: Reservation) -> Change:
    catalog, marked = shard.catalog, []
    for is_staged, names, tables in (
        (False, record.tables, catalog.tables),
        (True, record.staged, catalog.staged),
    ):
        for name in filter(tables.__contains__, names):
            table = tables[name]
            if record.discards_rows:
                table = await empty_like(shard, table, reservation.require_for_replay)
            marked.append((table, is_staged))

    async def change() -> Done:
        replaced: list[Table | None] = []
        for table, is_staged in marked:
            replaced.append(catalog.put(table, staged=is_staged))
            catalog.set_loss(table, record.cause)
        return await free_tables(shard, replaced)

    return change


@handlers.register(AcceptPart, locks=lambda record: table_lock(record.table))
async def _prepare_accept(shard: Shard, record: AcceptPart, _: Reservation) -> Change:
    table = shard.catalog.find(record.table, record.generation)

    async def change() -> Done:
        shard.catalog.set_loss(table, None)
        return DONE

    return change
