"""Keeps a read-only shard's tables, with weights only, at the checkpoint that it is to serve."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from shardwell.cluster.versions import newest_common
from shardwell.network.cluster import Cluster
from shardwell.protocol import shard_requests
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import NotFoundError, ShardwellError
from shardwell.protocol.layout import Layout, Place
from shardwell.protocol.model import checkpoint_in, qualified, split_name
from shardwell.protocol.optimizers import Sum
from shardwell.protocol.replies import Standing
from shardwell.protocol.specs import DenseSpec, PaddleSpec, SparseSpec, Spec, Zeros
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import pieces
from shardwell_server.checkpoints.contents import Contents, Written
from shardwell_server.log.journal import Journal
from shardwell_server.serving.targets import Target, Targets
from shardwell_server.serving.versions import STEP_ROWS, Changes, Undo, Version, Versions
from shardwell_server.shard.memory import Reservation
from shardwell_server.tables.table import Claim, Table

_GENERATION = "loaded-followed"  # it never changes, so clients need not open tables again
_POLL_S = 1.0
_PAUSE_WHEN_BUSY_S = 0.001
_RETRY_AFTER_S = 10.0
_COSTLY_KEPT_S = 30.0  # for calls that are under way, and a quick rollback
_ASK_S = 0.5
_COVERED_MAX = 16  # layers that are searched for a save which they cover
_UNDO_SHARE_MAX = 1 / 8  # of the memory for rows, for one table of a shard that spills
_UNDO_BYTES_PER_KEY = 48
_log = logging.getLogger("shardwell")


class _Pace(NamedTuple):
    """The rows of one step."""

    when_busy: int
    when_idle: int


_CHANGED_ROWS = _Pace(STEP_ROWS // 8, STEP_ROWS)
_NEW_ROWS = _Pace(STEP_ROWS, pieces.KEYS_PER_RECORD)  # of a table that no pull waits for yet


class Follower:
    def __init__(
        self, journal: Journal, cluster: Cluster, targets: Targets, namespace: str = ""
    ) -> None:
        self.versions = Versions(journal.shard)
        self._journal = journal
        self._cluster = cluster
        self._targets = targets
        self._namespace = namespace
        self._served: Target | None = None
        self._switched_at = 0.0
        self._others_hold: dict[int, list[str]] = {}  # by shard, as it last said
        self._failed: str | None = None  # the id of a target that is not read again at every poll
        self._retry_at = 0.0
        self._complaint: str | None = None

    @property
    def standing(self) -> Standing:
        if self._served is None:
            return Standing("follower", problem=self._complaint)
        newest = self._served.newest
        return Standing(
            role="follower",
            in_step=not self._complaint,
            version=checkpoint_in(newest.name),
            lag_s=(datetime.now(UTC) - newest.manifest.created).total_seconds(),
            holds=self.versions.ids,
            problem=self._complaint,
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
        versions = self.versions
        while True:
            await asyncio.sleep(_POLL_S - time.time() % _POLL_S)  # so that shards look together
            await self.catch_up()
            is_recent = _now() < self._switched_at + _COSTLY_KEPT_S
            last = list(versions.earlier)[:1]
            await self._release_all_but(
                {own for own in last if is_recent or not versions.is_costly(versions.earlier[own])}
            )

    async def catch_up(self) -> None:
        wanted = None
        try:
            await self._take_back()
            target = await self._look()
            if target is not None and (wanted := target.id) != self.versions.current.id:
                if wanted == self._failed and _now() < self._retry_at:
                    return
                await self._move_to(target)
            self._complaint = self._failed = None
        except ShardwellError as error:
            if self._complaint != str(error):
                _log.error("it serves on what it has, and cannot follow: %s", error)
            self._retry_at = _now() + _RETRY_AFTER_S * (wanted == self._failed)
            self._complaint, self._failed = str(error), wanted
            await self._journal.commit(shard_requests.DiscardLoad())

    async def _look(self) -> Target | None:
        """A store that is not mounted must not pass for one that has nothing yet."""
        if (target := await in_thread(self._targets.look)) is not None:
            return target
        own, layout = self._journal.shard.place
        neighbours = {own - 1, own + 1}.intersection(layout.shards)
        await asyncio.gather(*map(self._ask, neighbours))
        serving = [shard for shard in neighbours if self._others_hold.get(shard)]
        # It looks again, since the first release may just have come.
        if serving and (target := await in_thread(self._targets.look)) is None:
            detail = f"its store has nothing to serve, though shard {min(serving)} serves"
            raise NotFoundError(f"{detail}: see that it is the same store", "checkpoint_not_found")
        return target

    async def _move_to(self, target: Target) -> None:
        versions = self.versions
        await self._release_all_but({target.id})
        versions.is_moving = True
        if target.id in versions.earlier:
            await self._return_to(versions.earlier[target.id])
        else:
            await self._read(target)
        versions.switch(target.id)
        self._served, self._switched_at = target, _now()
        _log.info("it now serves checkpoint %r", target.newest.name)

    async def _release_all_but(self, ids: set[str]) -> None:
        """Also the newest that all shards hold stays, however far one of them falls behind."""
        versions, own = self.versions, self._journal.shard.place.shard
        if versions.earlier.keys() - ids:
            await asyncio.gather(
                *(self._ask(shard) for shard in range(self._cluster.layout.count) if shard != own)
            )
            common = newest_common([versions.ids, *filter(None, self._others_hold.values())])
            await versions.release_all_but({*ids, common})

    async def _ask(self, shard: int) -> None:
        with suppress(ShardwellError, TimeoutError):
            async with asyncio.timeout(_ASK_S):
                standing = await self._cluster.peers[shard].link.send(shard_requests.GetStanding())
            self._others_hold[shard] = standing.holds

    async def _take_back(self) -> None:
        """What a move that failed has done, which no pull has seen."""
        versions = self.versions
        if versions.is_moving:
            await self._return_to(versions.current)
            versions.current.undos, versions.is_moving = {}, False

    async def _return_to(self, version: Version) -> None:
        shard = self._journal.shard
        async with shard.turns.writing(None):
            shard.tables = dict(version.tables)
            shard.forget_sets()
        for undo in version.undos.values():
            await self._apply(undo.table, undo.steps(), undo.keys_held)

    async def _read(self, target: Target) -> None:
        journal, whole = self._journal, defaultdict[str, list[shard_requests.TableLoad]](list)
        for table, source in target.sources.items():
            spec = _served_as(source.manifest.tables[table].spec, self._named(table))
            live = journal.shard.tables.get(spec.name)
            if live is None or live.spec != spec or not await self._update(live, table, source):
                load = shard_requests.TableLoad(table, spec, spec.optimizer, True)
                whole[source.folder].append(load)
        for loads in whole.values():
            source = target.sources[loads[0].source]
            stage = shard_requests.StageLoad(
                source.name, source.manifest.save_id, _GENERATION, False, loads
            )
            await pieces.stage(journal, source.store, stage, partial(self._in_steps, _NEW_ROWS))
            await journal.commit(shard_requests.CommitLoad(_GENERATION, False))
        for name in journal.shard.tables.keys() - set(map(self._named, target.sources)):
            await journal.commit(shard_requests.DropPart(name))

    async def _update(self, live: Table, table: str, source: Contents) -> bool:
        """In place, if the source has the changes since what is served."""
        assert self._served is not None
        held = self._served.sources[table].manifest.save_id
        if held == source.manifest.save_id:
            return True
        if isinstance(live.spec, DenseSpec):
            return False
        if (first := await in_thread(_first_save_after, source, table, held)) is None:
            return False
        numbers = range(first, len(source.manifest.layers) + 1)
        saves = [await in_thread(source.save_at, number, [table]) for number in numbers]
        saved_by = Layout.of_size(source.manifest.shards)
        found = [piece for save in saves for piece in save.pieces]
        if live.caches:  # the rows that lead back to the last version stay in memory
            most = sum(each.rows for each in found if live.overlaps(Place(each.shard, saved_by)))
            undo_bytes = most * (4 * live.spec.dim + _UNDO_BYTES_PER_KEY)
            if undo_bytes > _UNDO_SHARE_MAX * self._journal.shard.memory.rows_bytes:
                return False
        rows = live.place.layout.share_of(sum(piece.rows for piece in found))
        await self._apply(live, _saved_changes(live, source, table, saves), rows)
        return True

    async def _apply(self, table: Table, changes: Changes, expected_keys: int) -> None:
        """In small steps, between which pulls are answered."""
        with self._room() as claim:
            undos = await self.versions.undos_of(table, min(expected_keys, table.keys_held), claim)
        async for chunk in changes:
            are_gone = not chunk.weights.shape[1]
            async for step in self._in_steps(_CHANGED_ROWS, chunk):
                if (step := await self._about_to_apply(table, step, undos)).keys.size:
                    await asyncio.sleep(0)
                    rows = shard_requests.LoadRows(table.spec.name, False, *step, None, are_gone)
                    await self._journal.commit(rows)

    async def _in_steps(self, pace: _Pace, chunk: Chunk) -> AsyncIterator[Chunk]:
        """While pulls come, the steps are short, and the pulls get most of the time."""
        end = 0
        while (start := end) < chunk.keys.size:
            is_busy = self._journal.shard.is_busy()
            await asyncio.sleep(_PAUSE_WHEN_BUSY_S if is_busy else 0)
            end = start + (pace.when_busy if is_busy else pace.when_idle)
            yield chunk.take(slice(start, end))

    async def _about_to_apply(self, table: Table, step: Chunk, undos: list[Undo]) -> Chunk:
        """Returns the part of it that changes anything."""

        def keep(claim: Claim) -> Iterator[None]:
            nonlocal step
            if not step.weights.shape[1]:  # many only wait for admission, and never had a row
                step = step.take(table.read(step.keys, "exists", "zeros") > 0)
            for undo in undos:
                yield from undo.keep(step.keys, claim)

        with self._room() as claim:
            if table.caches:  # so it may read the disk
                await self._journal.shard.warm(table, step.keys)
                async with self._journal.shard.turn_at(table, writes=True):
                    await in_thread(lambda: list(keep(claim)))
            else:
                for _ in keep(claim):
                    await asyncio.sleep(0)
        return step

    @contextmanager
    def _room(self) -> Iterator[Claim]:
        room = Reservation(self._journal.shard.memory, False)
        try:
            yield room.for_load
        finally:
            room.release()

    def _named(self, table: str) -> str:
        return qualified(table, self._namespace)


def _now() -> float:
    return asyncio.get_running_loop().time()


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


async def _saved_changes(
    live: Table, source: Contents, table: str, saves: list[Written]
) -> Changes:
    for save in saves:
        async for chunk, _ in pieces.rows_for(live, source, save, table, False):
            yield await in_thread(live.without_state, chunk) if chunk.weights.shape[1] else chunk


def _served_as(spec: Spec, name: str) -> Spec:
    """With no state or counts, but the same answer for a key that has no row."""
    if isinstance(spec, DenseSpec):
        return spec.changed({"name": name, "optimizer": Sum()})
    initializer = Zeros() if isinstance(spec, PaddleSpec) or spec.admission else spec.initializer
    return SparseSpec(name, spec.dim, Sum(), initializer, spec.seed, dtype=spec.dtype)
