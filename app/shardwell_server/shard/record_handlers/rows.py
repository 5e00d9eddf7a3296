"""Handlers for the records that write or remove rows of existing tables."""

import time
from collections.abc import Awaitable
from functools import partial

import numpy as np

from shardwell.protocol import requests
from shardwell.protocol.arrays import require_finite
from shardwell.protocol.bundles import Bundle, PushBundle, SetBundle
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.plans import plan_of, plan_table
from shardwell.protocol.replies import Done
from shardwell.protocol.resize_requests import DropForeignRange
from shardwell.protocol.shard_requests import LoadRows, ShrinkRange
from shardwell.protocol.specs import DenseSpec
from shardwell.runtime.threads import run_by_size
from shardwell_server.shard.memory import Reservation
from shardwell_server.shard.record_handlers.base import (
    DONE,
    Change,
    HandlerRegistry,
    no_change,
    staged_table,
    table_lock,
    timed_change,
    writable_table,
)
from shardwell_server.shard.records import PushSequence
from shardwell_server.shard.shard import Shard, timed
from shardwell_server.storage.lsm.record import DiskRows
from shardwell_server.storage.table import Apply, Table

_INLINE_LOAD_BYTES_MAX = 128 << 10

handlers = HandlerRegistry()


@handlers.register(PushBundle, locks=lambda record: record.bundle.plan.names)
def _prepare_push(shard: Shard, record: PushBundle, reservation: Reservation) -> Awaitable[Change]:
    return _prepare_bundle(shard, record.bundle, reservation, is_push=True)


@handlers.register(SetBundle, locks=lambda record: record.bundle.plan.names)
def _prepare_set(shard: Shard, record: SetBundle, reservation: Reservation) -> Awaitable[Change]:
    return _prepare_bundle(shard, record.bundle, reservation, is_push=False)


async def _prepare_bundle(
    shard: Shard, bundle: Bundle, reservation: Reservation, *, is_push: bool
) -> Change:
    """Prepare a push or a set of a bundle's rows."""
    tables, started_at = shard.catalog.table_set_for(bundle.plan), time.perf_counter()
    if shard.catalog.staged:  # only then can a merge be in progress
        for name in shard.catalog.staged.keys() & bundle.plan.names:
            writable_table(shard, name, None)
    await tables.load_for_write(bundle)
    work_bytes = tables.work_bytes(bundle)
    apply = await run_by_size(
        work_bytes // 2, tables.prepare, bundle, is_push, reservation.for_rows
    )
    prepare_s = time.perf_counter() - started_at

    async def change() -> Done:
        apply_started_at = time.perf_counter()
        await run_by_size(work_bytes, apply)
        work_s = prepare_s + time.perf_counter() - apply_started_at
        wait_s = started_at - reservation.asked_at
        tables.record_timing(bundle, "push" if is_push else "set", work_s, wait_s)
        shard.activity.keys_pushed += bundle.keys.size
        return DONE

    return change


@handlers.register(
    PushSequence,
    locks=lambda record: frozenset(name for bundle in record.bundles for name in bundle.plan.order),
)
async def _prepare_push_sequence(
    shard: Shard, record: PushSequence, reservation: Reservation
) -> Change:
    """Prepare every bundle before any is applied, which makes the sequence atomic."""
    # Load all rows first. Rows that were read from disk later could take the memory that an earlier
    # bundle has reserved.
    for bundle in record.bundles:
        await shard.catalog.table_set_for(bundle.plan).load_for_write(bundle)
    changes = [
        await _prepare_bundle(shard, bundle, reservation, is_push=True) for bundle in record.bundles
    ]

    async def change() -> Done:
        written_tables: set[str] = set()
        for bundle, apply in zip(record.bundles, changes, strict=True):
            if not written_tables.isdisjoint(bundle.plan.names):
                # An earlier bundle has changed the table, so this preparation is stale. Repeating
                # it cannot fail: the bundle is valid, and its memory is already reserved.
                apply = await _prepare_bundle(shard, bundle, reservation.unlimited(), is_push=True)
            await apply()
            written_tables |= bundle.plan.names
        return DONE

    return change


@handlers.register(requests.Delete, locks=lambda record: table_lock(record.table))
async def _prepare_delete(shard: Shard, record: requests.Delete, _: Reservation) -> Change:
    table, keys = _table_for_client_write(shard, record), record.keys
    if isinstance(table.spec, DenseSpec):
        raise InvalidInputError(f"table {record.table!r} is dense: it has no keys")
    if keys.ndim != 1:
        raise InvalidInputError(f"table {record.table!r} takes a flat list of keys")
    plan = plan_of((plan_table(table.spec, record.generation),))
    shard.catalog.table_set_for(plan).check_keys(Bundle(plan, np.array([keys.size]), keys, 0))
    apply = await timed(table, "delete", lambda: table.prepare_delete(keys), is_quick=True)
    return timed_change(table, "delete", apply)


@handlers.register(requests.Restore, locks=lambda record: table_lock(record.table))
async def _prepare_restore(
    shard: Shard, record: requests.Restore, reservation: Reservation
) -> Change:
    table = _table_for_client_write(shard, record)

    def prepare() -> Apply:
        chunk = Chunk.of(record.keys, record.weights, record.state, record.counts)
        require_finite(chunk.weights)
        require_finite(chunk.state)
        if record.shape is None and not table.owns(chunk.keys.reshape(-1)).all():
            raise InvalidInputError("some of these rows belong to other shards", "wrong_shard")
        return table.prepare_restore(chunk, record.shape, reservation.for_rows)

    return timed_change(table, "take_in", await timed(table, "take_in", prepare))


def _table_for_client_write(shard: Shard, record: requests.Delete | requests.Restore) -> Table:
    """Return the record's table. Also raise if it is quarantined, or the layout is stale."""
    writable_table(shard, record.table, record.generation)
    return shard.catalog.find_for_client(record.table, record.generation)


@handlers.register(ShrinkRange, locks=lambda record: table_lock(record.table, staged=record.staged))
async def _prepare_shrink(shard: Shard, record: ShrinkRange, _: Reservation) -> Change:
    if record.staged:
        table = staged_table(shard, record.table)
    else:
        table = writable_table(shard, record.table, record.generation)
    positions = range(record.start, record.stop)
    apply = await timed(
        table, "shrink", lambda: table.prepare_shrink(record.counts, positions), is_quick=True
    )
    return timed_change(table, "shrink", apply)


@handlers.register(LoadRows, locks=lambda record: table_lock(record.table, staged=record.staged))
async def _prepare_load_rows(shard: Shard, record: LoadRows, reservation: Reservation) -> Change:
    table = staged_table(shard, record.table) if record.staged else shard.catalog.find(record.table)
    chunk = Chunk(record.keys, record.weights, record.state, record.counts)
    reserve_memory = reservation.for_load if record.staged else reservation.for_rows
    # Pulls of a live table wait for this write lock, and a few rows take less time to store on the
    # event loop than to hand to a thread.
    is_quick = not (record.staged or record.shape) and chunk.nbytes < _INLINE_LOAD_BYTES_MAX
    if record.deleted:
        apply = await timed(table, "load", lambda: table.prepare_delete(record.keys), is_quick=True)
    else:
        prepare = partial(table.prepare_restore, chunk, record.shape, reserve_memory)
        apply = await timed(table, "load", prepare, is_quick=is_quick)

    def apply_and_count() -> int:
        rows_before = table.row_count
        apply()
        rows_added = table.row_count - rows_before
        # A resize copies in rows that this shard does not own yet. A chunk has only such rows or
        # none, so its first key decides.
        if table.foreign_rows is not None and chunk.keys.size and not table.owns(chunk.keys[:1])[0]:
            table.foreign_rows += rows_added
        return rows_added

    return timed_change(table, "load", apply_and_count, is_quick=is_quick)


@handlers.register(DiskRows, locks=lambda record: table_lock(record.table, staged=record.staged))
async def _prepare_disk_rows(shard: Shard, record: DiskRows, reservation: Reservation) -> Change:
    """Attach the files of rows that a snapshot lists.

    This changes the table while preparing. That is safe because the record occurs only in recovery,
    where an error ends the process or discards the table's rows. Later records are then skipped.
    """
    table = staged_table(shard, record.table) if record.staged else shard.catalog.find(record.table)
    if table.loss is None:
        await shard.storage.recover(table, record, reservation.require_for_replay)
    return no_change


@handlers.register(DropForeignRange, locks=lambda record: table_lock(record.table))
async def _prepare_drop_foreign(shard: Shard, record: DropForeignRange, _: Reservation) -> Change:
    table = shard.catalog.find(record.table)
    positions = range(record.start, record.stop)
    apply = await timed(
        table, "resize", lambda: table.prepare_drop_foreign(positions), is_quick=True
    )
    return timed_change(table, "resize", apply)
