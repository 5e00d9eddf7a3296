"""Handlers for the records that commit or discard a load or an import.

A load first builds staged tables beside the live ones, where clients cannot see them. Its commit
puts them in place of the live tables. A merging load instead moves their rows into the live tables,
one `MergeRange` at a time, before it commits. A load's tables are those of its generation, so one
that cannot finish does not keep a load of other tables from being staged.
"""

from collections.abc import Awaitable

from shardwell.protocol.errors import ConflictError
from shardwell.protocol.replies import Done, RowCountReply
from shardwell.protocol.shard_requests import CommitLoad, DiscardLoad, MergeRange, StageImport
from shardwell.protocol.spec_changes import row_contents
from shardwell_server.shard.locks import STAGED
from shardwell_server.shard.memory import Reservation
from shardwell_server.shard.record_handlers.base import (
    CATALOG_LOCK,
    Change,
    HandlerRegistry,
    discard_staged,
    free_tables,
    merging_generation,
    no_change,
    not_staged_error,
    require_under_table_limit,
    staged_table,
    table_lock,
    timed_change,
    writable_table,
)
from shardwell_server.shard.records import ReinstateTables
from shardwell_server.shard.shard import Shard, timed
from shardwell_server.storage.table import Table

handlers = HandlerRegistry()


def tables_to_merge(shard: Shard, record: CommitLoad) -> list[str]:
    """Return the names of the staged tables that this commit merges into live ones.

    Raise if the record's load is not staged, or if two such tables are incompatible.
    """
    catalog = shard.catalog
    names = [
        name for name in _tables_to_commit(shard, record) if record.merge and name in catalog.tables
    ]
    for name in names:
        specs = catalog.staged[name].spec, catalog.tables[name].spec
        if len({(spec.layout, row_contents(spec)) for spec in specs}) > 1:
            raise ConflictError(f"table {name!r} has another layout than the rows to merge into it")
    return names


def _tables_to_commit(shard: Shard, record: CommitLoad) -> list[str]:
    staged = shard.catalog.staged
    if not (names := [name for name in staged if staged[name].generation == record.generation]):
        raise not_staged_error()
    return [name for name in names if name not in (record.held_back or ())]


@handlers.register(
    StageImport, locks=lambda record: CATALOG_LOCK | STAGED | table_lock(record.table)
)
async def _prepare_stage_import(shard: Shard, record: StageImport, _: Reservation) -> Change:
    """Turn the temporary table that an import has filled into a staged table."""
    if any(table.generation == record.new_generation for table in shard.catalog.staged.values()):
        return no_change  # idempotent, because the coordinator repeats an interrupted import
    table = writable_table(shard, record.table, record.generation)
    require_under_table_limit(shard, record.into)

    async def change() -> Done:
        replaced = discard_staged(shard, [record.into])
        shard.catalog.remove(record.table)
        table.spec = table.spec.with_changes({"name": record.into})
        table.generation = record.new_generation
        shard.catalog.put(table, staged=True)
        return await free_tables(shard, replaced)

    return change


@handlers.register(MergeRange, locks=lambda record: STAGED | table_lock(record.table))
async def _prepare_merge_range(shard: Shard, record: MergeRange, _: Reservation) -> Change:
    staged, live = staged_table(shard, record.table), shard.catalog.find(record.table)
    positions = range(record.start, record.stop)
    apply = await timed(
        live, "load", lambda: live.prepare_merge(staged, positions, record.weights_only)
    )

    def change() -> Awaitable[Done | RowCountReply]:
        shard.catalog.set_generation(live, merging_generation(staged))
        return timed_change(live, "load", apply)()

    return change


@handlers.register(CommitLoad, locks=lambda _: None)
async def _prepare_commit(shard: Shard, record: CommitLoad, _: Reservation) -> Change:
    """Put the staged tables in service. Earlier records have moved the rows of merged ones."""
    catalog, merged_names = shard.catalog, tables_to_merge(shard, record)
    assert record.is_merged or not merged_names, "a merge's steps come before its commit"

    async def change() -> Done:
        replaced: list[Table | None] = []
        for name in _tables_to_commit(shard, record):
            if name in merged_names:
                catalog.set_generation(live := catalog.tables[name], record.generation)
                catalog.set_loss(live, live.loss or catalog.staged[name].loss)
                replaced.append(catalog.unstage(name))
            else:
                replaced.append(catalog.put(catalog.unstage(name)))
                catalog.tables[name].reset_change_count()
        return await free_tables(shard, replaced)

    return change


@handlers.register(DiscardLoad, locks=lambda _: CATALOG_LOCK | STAGED)
async def _prepare_discard(shard: Shard, record: DiscardLoad, _: Reservation) -> Change:
    return lambda: free_tables(shard, discard_staged(shard, record.tables))


@handlers.register(ReinstateTables, locks=lambda _: None)
async def _prepare_reinstate(shard: Shard, record: ReinstateTables, _: Reservation) -> Change:
    async def change() -> Done:
        replaced = [shard.catalog.remove(name) for name in list(shard.catalog.tables)]
        for table in record.tables:
            shard.catalog.put(table)
        return await free_tables(shard, replaced)

    return change
