"""What each kind of record does to a shard. Only the journal calls this.

A record is first prepared: checked whole, with its memory reserved, and nothing changed. That may
refuse it. What is prepared is then applied, which may not. Both happen in the record's turn.
"""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardwell.protocol import requests, resize_requests, shard_requests
from shardwell.protocol.arrays import require_finite
from shardwell.protocol.bundles import Bundle, PushBundle, SetBundle
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import (
    ClusterError,
    ConflictError,
    InvalidInputError,
    ShardwellError,
    UnavailableError,
)
from shardwell.protocol.limits import TABLES_MAX
from shardwell.protocol.model import is_temporary
from shardwell.protocol.plans import plan_of, planned
from shardwell.protocol.replies import Done, Removed
from shardwell.protocol.spec_changes import row_contents
from shardwell.runtime import buffers
from shardwell.runtime.threads import by_size, in_thread
from shardwell_server.shard import version_1
from shardwell_server.shard.memory import Reservation
from shardwell_server.shard.shard import Shard, timed
from shardwell_server.shard.turns import STAGED, Names
from shardwell_server.tables.kinds import make_table
from shardwell_server.tables.spill.cache import bring_in
from shardwell_server.tables.spill.record import DiskRows
from shardwell_server.tables.table import STEP_ROWS, Apply, Keys, Table, ranges_from

K = TypeVar("K", bound=requests.Record[Any])
Change = Callable[[], Awaitable[Done | Removed]]
Prepare = Callable[[Shard, K, Reservation], Awaitable[Change]]

DONE = Done()
_FEW_BYTES = 128 << 10
_CATALOG = frozenset(["/catalog"])  # for records that count the tables


class Kind(NamedTuple):
    tables: Callable[[Any], Names]  # whose turn a record needs
    prepare: Prepare[Any]


_KINDS: dict[type, Kind] = {}


def kind_of(record: requests.Record[Any]) -> Kind:
    if (kind := _KINDS.get(type(record))) is None:
        raise ShardwellError(f"it has no rule for a record of the kind {type(record).__name__}")
    return kind


def is_being_merged(shard: Shard, name: str) -> bool:
    live, loaded = shard.tables.get(name), shard.staged.get(name)
    return live is not None and loaded is not None and live.generation == _while_merging(loaded)


async def retire(shard: Shard, tables: list[Table | None]) -> Done:
    """They are no longer among the shard's, and the caller has no other reference to them."""
    shard.forget_sets()
    await in_thread(tables.clear)  # unmapping gigabytes takes a while
    buffers.release_idle()
    shard.memory.give_back_soon()
    return DONE


def _prepares(*kinds: type[K], tables: Callable[[K], Names]) -> Callable[[Prepare[K]], Prepare[K]]:
    def register(prepare: Prepare[K]) -> Prepare[K]:
        _KINDS.update(dict.fromkeys(kinds, Kind(tables, prepare)))
        return prepare

    return register


def _own(name: str) -> frozenset[str]:
    return frozenset([name])


def _to_write(shard: Shard, name: str, generation: str | None) -> Table:
    table = shard.find(name, generation)
    if shard.staged and is_being_merged(shard, name):
        raise UnavailableError(f"a load is being merged into table {name!r}", "busy")
    return table


def _timed(table: Table, phase: str, apply: Apply, *, is_quick: bool = False) -> Change:
    async def change() -> Done | Removed:
        removed = await timed(table, phase, apply, is_quick=is_quick)
        return DONE if removed is None else Removed(removed)

    return change


async def _prepared(table: Table, phase: str, prepare: Callable[[], Apply]) -> Apply:
    """For what takes no time to prepare, unless that reads the disk."""
    return await timed(table, phase, prepare) if table.caches else prepare()


async def _bring_in(shard: Shard, bundle: Bundle) -> None:
    if shard.backing and (misses := await shard.set_for(bundle.plan).misses(bundle, heats=True)):
        await in_thread(bring_in, misses, shard.backing.claim)


def _note_write(shard: Shard, table: Table, keys: Keys) -> None:
    """Whoever reads those keys for it waits for this record's turn to end."""
    if shard.on_write is not None:
        plan = plan_of((planned(table.spec, None),))
        shard.on_write(Bundle(plan, np.array([keys.size]), keys.reshape(-1), 0))


# Rows.


async def _prepare_rows(shard: Shard, bundle: Bundle, is_push: bool, room: Reservation) -> Change:
    tables, started = shard.set_for(bundle.plan), time.perf_counter()
    for name in shard.staged.keys() & bundle.plan.names if shard.staged else ():
        _to_write(shard, name, None)
    if shard.spill is not None:
        await _bring_in(shard, bundle)
    work_bytes = tables.work_bytes(bundle)
    apply = await by_size(work_bytes // 2, tables.prepare, bundle, is_push, room.for_rows)
    prepared_s = time.perf_counter() - started

    async def change() -> Done:
        resumed = time.perf_counter()
        await by_size(work_bytes, apply)
        seconds = prepared_s + time.perf_counter() - resumed
        tables.note(bundle, "push" if is_push else "set", seconds, started - room.asked_at)
        shard.keys_pushed += bundle.keys.size
        if shard.on_write is not None:
            shard.on_write(bundle)
        return DONE

    return change


@_prepares(PushBundle, tables=lambda record: record.bundle.plan.names)
def _push(shard: Shard, record: PushBundle, room: Reservation) -> Awaitable[Change]:
    return _prepare_rows(shard, record.bundle, True, room)


@_prepares(SetBundle, tables=lambda record: record.bundle.plan.names)
def _set(shard: Shard, record: SetBundle, room: Reservation) -> Awaitable[Change]:
    return _prepare_rows(shard, record.bundle, False, room)


@_prepares(requests.Push, requests.Set, tables=lambda record: _own(record.table))
def _one_table(shard: Shard, record: requests.RowWrite, room: Reservation) -> Awaitable[Change]:
    bundle = version_1.as_bundle(shard, record)
    return _prepare_rows(shard, bundle, isinstance(record, requests.Push), room)


@_prepares(requests.Pushes, tables=lambda record: frozenset(each.table for each in record.pushes))
async def _several_tables(shard: Shard, record: requests.Pushes, room: Reservation) -> Change:
    bundles = [version_1.as_bundle(shard, push) for push in record.unpacked()]
    for bundle in bundles:  # or rows from the disk would take the room that another has reserved
        await _bring_in(shard, bundle)
    changes = [await _prepare_rows(shard, bundle, True, room) for bundle in bundles]

    async def change() -> Done:
        pushed: set[str] = set()
        for bundle, prepared in zip(bundles, changes, strict=True):
            # A table that comes twice has changed since it was prepared, but has its memory.
            is_stale = not pushed.isdisjoint(bundle.plan.names)
            await (
                await _prepare_rows(shard, bundle, True, room.spent()) if is_stale else prepared
            )()
            pushed |= bundle.plan.names
        return DONE

    return change


@_prepares(requests.Delete, tables=lambda record: _own(record.table))
async def _delete(shard: Shard, record: requests.Delete, _: Reservation) -> Change:
    table = _to_write(shard, record.table, record.generation)
    asked = version_1.Asked(shard, requests.Pull(record.table, record.generation, record.keys))
    shard.set_for(asked.bundle.plan).check_keys(asked.bundle)
    _note_write(shard, table, record.keys)
    apply = await _prepared(table, "delete", lambda: table.prepare_delete(record.keys))
    return _timed(table, "delete", apply)


@_prepares(requests.Restore, tables=lambda record: _own(record.table))
async def _restore(shard: Shard, record: requests.Restore, room: Reservation) -> Change:
    table = _to_write(shard, record.table, record.generation)
    shard.current(record.table, record.generation)
    is_reshaped = record.shape is not None
    _note_write(
        shard, table, np.arange(table.blocks, dtype=np.uint64) if is_reshaped else record.keys
    )

    def prepare() -> Apply:
        chunk = Chunk.of(record.keys, record.weights, record.state, record.counts)
        require_finite(chunk.weights)
        require_finite(chunk.state)
        if record.shape is None and not table.owns(chunk.keys.reshape(-1)).all():
            raise InvalidInputError("some of these rows belong to other shards", "wrong_shard")
        return table.prepare_restore(chunk, record.shape, room.for_rows)

    return _timed(table, "take_in", await timed(table, "take_in", prepare))


@_prepares(
    shard_requests.ShrinkRange,
    tables=lambda record: STAGED if record.staged else _own(record.table),
)
async def _shrink(shard: Shard, record: shard_requests.ShrinkRange, _: Reservation) -> Change:
    address = record.table, record.generation
    table = staged_table(shard, record.table) if record.staged else _to_write(shard, *address)
    positions = range(record.start, record.stop)
    apply = await _prepared(table, "shrink", lambda: table.prepare_shrink(record.counts, positions))
    return _timed(table, "shrink", apply)


@_prepares(
    shard_requests.LoadRows, tables=lambda record: STAGED if record.staged else _own(record.table)
)
async def _load(shard: Shard, record: shard_requests.LoadRows, room: Reservation) -> Change:
    table = staged_table(shard, record.table) if record.staged else shard.find(record.table, None)
    chunk = Chunk(record.keys, record.weights, record.state, record.counts)
    claim = room.for_load if record.staged else room.for_rows
    # Pulls wait for its turn to end, and a few rows take less time than a trip to a thread.
    is_quick = not (record.staged or record.shape or table.caches) and chunk.nbytes < _FEW_BYTES
    if record.deleted:
        apply = await _prepared(table, "load", lambda: table.prepare_delete(record.keys))
    else:
        prepare = partial(table.prepare_restore, chunk, record.shape, claim)
        apply = await timed(table, "load", prepare, is_quick=is_quick)

    def apply_and_count() -> int:
        before = table.rows_held
        apply()
        if table.strangers is not None and chunk.keys.size and not table.owns(chunk.keys[:1])[0]:
            table.strangers += table.rows_held - before
        return table.rows_held - before

    return _timed(table, "load", apply_and_count, is_quick=is_quick)


@_prepares(DiskRows, tables=lambda record: STAGED if record.staged else _own(record.table))
async def _recover(shard: Shard, record: DiskRows, room: Reservation) -> Change:
    """Only a start meets one, and ends if that is refused. So it need not wait to be applied."""
    table = staged_table(shard, record.table) if record.staged else shard.find(record.table, None)
    if shard.rows_folder is None:
        raise InvalidInputError("only a snapshot in its own data folder can refer to rows on disk")
    await in_thread(table.recover, record, shard.rows_folder, room.at_once)
    return _nothing


@_prepares(resize_requests.CleanRange, tables=lambda record: _own(record.table))
async def _clean(shard: Shard, record: resize_requests.CleanRange, _: Reservation) -> Change:
    table = shard.find(record.table, None)
    positions = range(record.start, record.stop)
    apply = await _prepared(table, "resize", lambda: table.prepare_clean(positions))
    return _timed(table, "resize", apply)


@_prepares(resize_requests.Placement, tables=lambda _: None)
async def _place(shard: Shard, record: resize_requests.Placement, _: Reservation) -> Change:
    async def change() -> Done:
        shard.take_placement(record)
        return DONE

    return change


# Tables.


@_prepares(shard_requests.Note, tables=lambda _: frozenset())
async def _note(*_: object) -> Change:
    return _nothing


@_prepares(
    shard_requests.AddPart,
    tables=lambda record: _CATALOG | (STAGED if record.staged else _own(record.spec.name)),
)
async def _add(shard: Shard, record: shard_requests.AddPart, room: Reservation) -> Change:
    spec, tables = record.spec, shard.staged if record.staged else shard.tables
    if spec.name in tables and tables[spec.name].generation == record.generation:
        return _nothing  # a create that was cut off is being finished
    if spec.name in tables:
        raise ConflictError(f"table {spec.name!r} exists already")
    require_room_for(shard, spec.name)
    table = await in_thread(
        lambda: make_table(
            spec,
            record.optimizer or spec.optimizer,
            record.generation,
            shard.place,
            room.for_load if record.staged else room.for_rows,
            salt=record.salt,
            expected_rows=record.expected_rows,
            backing=shard.backing,
        )
    )

    async def change() -> Done:
        tables[spec.name] = table
        shard.seat(table)
        return DONE

    return change


@_prepares(shard_requests.ConfigurePart, tables=lambda record: _own(record.table))
async def _configure(shard: Shard, record: shard_requests.ConfigurePart, _: Reservation) -> Change:
    table = _to_write(shard, record.table, record.generation)
    if type(record.optimizer) is not type(table.optimizer):
        raise ConflictError(f"table {record.table!r} has another kind of optimizer")

    async def change() -> Done:
        table.optimizer = record.optimizer
        shard.forget_sets()
        return DONE

    return change


@_prepares(shard_requests.ClearPart, tables=lambda record: _own(record.table))
async def _clear(shard: Shard, record: shard_requests.ClearPart, room: Reservation) -> Change:
    """Saves and digests that are under way go on with the old rows."""
    old = _to_write(shard, record.table, record.generation)
    settings, salt = (old.spec, old.optimizer, old.generation, shard.place), old.salt
    emptied = await in_thread(
        lambda: make_table(*settings, room.for_rows, salt=salt, backing=shard.backing)
    )
    emptied.seconds, removed = old.seconds, Removed(old.keys_held)

    async def change() -> Removed:
        replaced: list[Table | None] = [shard.tables[record.table]]
        shard.tables[record.table] = emptied
        await retire(shard, replaced)
        return removed

    return change


@_prepares(shard_requests.DropPart, tables=lambda record: _CATALOG | _own(record.table))
async def _drop(shard: Shard, record: shard_requests.DropPart, _: Reservation) -> Change:
    return lambda: retire(shard, [shard.tables.pop(record.table, None)])


# Loads.


@_prepares(shard_requests.StageImport, tables=lambda record: _CATALOG | STAGED | _own(record.table))
async def _stage_import(shard: Shard, record: shard_requests.StageImport, _: Reservation) -> Change:
    if any(each.generation == record.new_generation for each in shard.staged.values()):
        return _nothing  # an import that was cut off is being finished
    table = _to_write(shard, record.table, record.generation)
    require_room_for(shard, record.into)

    async def change() -> Done:
        replaced = _unstaged(shard)
        shard.staged[record.into] = shard.tables.pop(record.table)
        table.spec = table.spec.changed({"name": record.into})
        table.generation = record.new_generation
        return await retire(shard, replaced)

    return change


@_prepares(shard_requests.MergeRange, tables=lambda record: STAGED | _own(record.table))
async def _merge(shard: Shard, record: shard_requests.MergeRange, _: Reservation) -> Change:
    loaded, live = staged_table(shard, record.table), shard.find(record.table, None)
    positions = range(record.start, record.stop)
    apply = await timed(
        live, "load", lambda: live.prepare_merge(loaded, positions, record.weights_only)
    )

    def change() -> Awaitable[Done | Removed]:
        if live.generation != _while_merging(loaded):
            live.generation = _while_merging(loaded)
            shard.forget_sets()
        return _timed(live, "load", apply)()

    return change


@_prepares(shard_requests.CommitLoad, tables=lambda _: None)
async def _commit(shard: Shard, record: shard_requests.CommitLoad, _: Reservation) -> Change:
    merged = tables_to_merge(shard, record)

    async def change() -> Done:
        replaced: list[Table | None] = []
        for name in merged if not record.is_merged else ():  # as the first release logs a merge
            await in_thread(_merge_whole, shard.staged[name], shard.tables[name], record)
        for name in list(shard.staged):
            if name in merged:
                shard.tables[name].generation = record.generation
                replaced.append(shard.staged.pop(name))
            else:
                replaced.append(shard.tables.get(name))
                shard.tables[name] = shard.staged.pop(name)
                shard.tables[name].enter_service()
        return await retire(shard, replaced)

    return change


@_prepares(shard_requests.DiscardLoad, tables=lambda _: _CATALOG | STAGED)
async def _discard(shard: Shard, *_: object) -> Change:
    return lambda: retire(shard, _unstaged(shard))


def tables_to_merge(shard: Shard, record: shard_requests.CommitLoad) -> list[str]:
    """It refuses a commit that cannot be made."""
    if {each.generation for each in shard.staged.values()} != {record.generation}:
        raise _not_staged()
    names = [name for name in shard.staged if record.merge and name in shard.tables]
    for name in names:
        specs = shard.staged[name].spec, shard.tables[name].spec
        if len({(spec.layout, row_contents(spec)) for spec in specs}) > 1:
            raise ConflictError(f"table {name!r} has another layout")
    return names


def require_room_for(shard: Shard, name: str) -> None:
    """Tables that are only passing through have as much room again."""
    names, passing = {*shard.tables, *shard.staged, name}, is_temporary(name)
    if (
        len(names) > TABLES_MAX
        and sum(is_temporary(each) == passing for each in names) > TABLES_MAX
    ):
        raise InvalidInputError(f"a cluster is limited to {TABLES_MAX} tables", "too_large")


def _merge_whole(loaded: Table, live: Table, record: shard_requests.CommitLoad) -> None:
    for positions in ranges_from(0, len(loaded.page(0, STEP_ROWS))):
        live.prepare_merge(loaded, positions, record.weights_only)()


def _while_merging(loaded: Table) -> str:
    """A generation that no other shard has, so that a merge that is cut off shows."""
    return f"{loaded.generation}-{loaded.place.shard}"


def staged_table(shard: Shard, name: str) -> Table:
    if name not in shard.staged:
        raise _not_staged()
    return shard.staged[name]


def _unstaged(shard: Shard) -> list[Table | None]:
    return [shard.staged.pop(name) for name in list(shard.staged)]


def _not_staged() -> ClusterError:
    return ClusterError("it has not read this load's checkpoint", "load_not_staged")


async def _nothing() -> Done:
    return DONE
