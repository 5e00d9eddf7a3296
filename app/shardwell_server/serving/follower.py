"""Keeps a read-only shard's tables, with weights only, at the checkpoint that it is to serve."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

from shardwell.protocol import shard_requests
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.model import checkpoint_in, qualified, split_name
from shardwell.protocol.optimizers import Sum
from shardwell.protocol.replies import Standing
from shardwell.protocol.specs import DenseSpec, PaddleSpec, SparseSpec, Spec, Zeros
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import pieces
from shardwell_server.checkpoints.contents import Contents
from shardwell_server.log.journal import Journal
from shardwell_server.serving.targets import Target, Targets
from shardwell_server.serving.versions import STEP_ROWS, Undo, Versions
from shardwell_server.shard.memory import Reservation
from shardwell_server.tables.table import Table

_GENERATION = "loaded-followed"  # it never changes, so clients need not open tables again
_POLL_S = 1.0
_RETRY_AFTER_S = 10.0
_WHOLE_COPY_KEPT_S = 30.0  # for the other shards to switch in
_COVERED_MAX = 16  # layers that are searched for a save which they cover
_log = logging.getLogger("shardwell")

Changes = AsyncIterator[tuple[Chunk, bool]]  # rows, or with True, keys that go


class Follower:
    def __init__(self, journal: Journal, targets: Targets, namespace: str = "") -> None:
        self.versions = Versions(journal.shard)
        self._journal = journal
        self._targets = targets
        self._namespace = namespace
        self._served: Target | None = None
        self._before: Target | None = None
        self._switched_at = 0.0
        self._failed: Target | None = None  # which is not read again at every poll
        self._retry_at = 0.0
        self._complaint = ""

    @property
    def standing(self) -> Standing:
        if self._served is None:
            return Standing("follower")
        newest, previous = self._served.newest, self.versions.previous
        return Standing(
            role="follower",
            in_step=not self._complaint,
            version=checkpoint_in(newest.name),
            lag_s=(datetime.now(UTC) - newest.manifest.created).total_seconds(),
            holds=[each.id for each in (self.versions.current, previous) if each],
        )

    def facts_of(self, name: str) -> dict[str, Any]:
        """What a served table's checkpoint says of it, as fields of its description."""
        table = split_name(name)[0]
        if self._served is None or table not in self._served.sources:
            return {}
        saved = self._served.sources[table].manifest.tables[table]
        spec = saved.spec.model_copy(update={"name": name})
        return {"saved_spec": spec, "loaded_stamp": saved.stamp, "changes": 0}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            await self.catch_up()
            if _now() > self._switched_at + _WHOLE_COPY_KEPT_S:
                self.versions.release_whole_copies()

    async def catch_up(self) -> None:
        target = None
        try:
            target = await in_thread(self._targets.look)
            if target is not None and _id_of(target) != self.versions.current.id:
                if target is self._failed and _now() < self._retry_at:
                    return
                await self._move_to(target)
            self._complaint = ""
        except ShardwellError as error:
            if self._complaint != str(error):
                _log.error("it serves on what it has, and cannot follow: %s", error)
            self._retry_at = _now() + _RETRY_AFTER_S * (target is self._failed)
            self._complaint, self._failed = str(error), target
            await self._journal.commit(shard_requests.DiscardLoad())

    async def _move_to(self, target: Target) -> None:
        journal, versions = self._journal, self.versions
        if versions.is_moving:
            await self._take_back()
        versions.is_moving = True
        whole = defaultdict[str, list[shard_requests.TableLoad]](list)
        for table, source in target.sources.items():
            name = self._named(table)
            spec = _served_as(source.manifest.tables[table].spec, name)
            live = journal.shard.tables.get(name)
            changes = (
                await self._changes(table, source, live) if live and live.spec == spec else None
            )
            if live is None or changes is None:
                whole[source.folder].append(
                    shard_requests.TableLoad(table, spec, spec.optimizer, True)
                )
            else:
                await self._apply(live, changes)
        for loads in whole.values():
            source = target.sources[loads[0].source]
            stage = shard_requests.StageLoad(
                source.name, source.manifest.save_id, _GENERATION, False, loads
            )
            await pieces.stage(journal, source.store, stage)
            await journal.commit(shard_requests.CommitLoad(_GENERATION, False))
        for name in journal.shard.tables.keys() - set(map(self._named, target.sources)):
            await journal.commit(shard_requests.DropPart(name))
        versions.switch(_id_of(target))
        self._before, self._served = self._served, target
        self._switched_at = _now()

    async def _take_back(self) -> None:
        """What a move that failed has done, which no reader has seen."""
        shard, current = self._journal.shard, self.versions.current
        async with shard.turns.writing(None):
            shard.tables = dict(current.tables)
            shard.forget_sets()
        for undo in current.undos.values():
            await self._apply(undo.table, undo.steps())
        current.undos = {}

    async def _changes(self, table: str, source: Contents, live: Table) -> Changes | None:
        """From what is served to the source's table; or None if that takes a whole load."""
        served, before, previous = self._served, self._before, self.versions.previous
        if served is None or table not in served.sources:
            return None
        held, name = served.sources[table].manifest.save_id, live.spec.name
        if held == source.manifest.save_id:
            return _nothing()
        earlier = before.sources.get(table) if before and previous else None
        if previous and earlier and earlier.folder == source.folder and name in previous.undos:
            return previous.undos[name].steps()
        if isinstance(live.spec, DenseSpec):
            return None
        first = await in_thread(_first_save_after, source, table, held)
        return None if first is None else _saved_changes(live, source, table, first)

    async def _apply(self, table: Table, changes: Changes) -> None:
        journal, name, undos = self._journal, table.spec.name, self.versions.current.undos
        async for chunk, is_deleted in changes:
            for start in range(0, chunk.keys.size, STEP_ROWS):
                step, room = (
                    chunk.take(slice(start, start + STEP_ROWS)),
                    Reservation(journal.shard.memory, False),
                )
                async with journal.shard.turns.writing(frozenset([name])):
                    try:
                        if name not in undos:
                            undos[name] = Undo(table)
                        undos[name].keep(step.keys, room.for_load)
                    finally:
                        room.release()
                await asyncio.sleep(0)
                await journal.commit(shard_requests.LoadRows(name, False, *step, None, is_deleted))
                await asyncio.sleep(0)

    def _named(self, table: str) -> str:
        return qualified(table, self._namespace)


def _now() -> float:
    return asyncio.get_running_loop().time()


def _id_of(target: Target) -> str:
    return target.newest.folder


def _first_save_after(source: Contents, table: str, held: str) -> int | None:
    """The number of the source's first save that a table needs, if it is as save `held` left it."""
    ids, since = (
        [layer.save_id for layer in source.manifest.layers],
        source.manifest.tables[table].since,
    )
    earliest = max(since, default=len(ids)) + 1  # before this, some shard's rows start anew
    if held in ids[earliest - 1 :]:
        return ids.index(held) + 1
    for number in range(len(ids), max(earliest, len(ids) - _COVERED_MAX) - 1, -1):
        if held in source.save_at(number, [table]).deltas[table].covers:
            return number
    return None


async def _saved_changes(live: Table, source: Contents, table: str, first: int) -> Changes:
    for number in range(first, len(source.manifest.layers) + 1):
        save = await in_thread(source.save_at, number, [table])
        async for chunk, piece in pieces.rows_for(live, source, save, table, True):
            yield chunk, piece.deleted


async def _nothing() -> Changes:
    for change in list[tuple[Chunk, bool]]():
        yield change


def _served_as(spec: Spec, name: str) -> Spec:
    """With no state or counts, but the same answer for a key that has no row."""
    if isinstance(spec, DenseSpec):
        return spec.changed({"name": name, "optimizer": Sum()})
    initializer = Zeros() if isinstance(spec, PaddleSpec) or spec.admission else spec.initializer
    return SparseSpec(name, spec.dim, Sum(), initializer, spec.seed, dtype=spec.dtype)
