"""The follower, which keeps a read-only shard's tables at the checkpoint that it should serve.

It polls for a target, loads its weights, and then switches versions atomically. If the target has
incremental saves since the served one, a table is updated in place, and the served version is read
through a snapshot meanwhile. Otherwise, or if the snapshots of all tables would not fit in memory,
the table is loaded in full beside the old one. A switch that fails is rolled back, and no pull sees
any of it.

The follower is the only writer of these tables. Calls of `catch_up` must not overlap.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any, NamedTuple

from shardwell.cluster.versions import newest_common
from shardwell.protocol import shard_requests
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import NotFoundError, ShardwellError
from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.protocol.model import checkpoint_in, qualified, split_name
from shardwell.protocol.optimizers import Sum
from shardwell.protocol.replies import ReplicaStatus
from shardwell.protocol.specs import DenseSpec, PaddleSpec, SparseSpec, Spec, Zeros
from shardwell.runtime.threads import in_thread
from shardwell.transport.cluster import Cluster
from shardwell_server.checkpoints import pieces
from shardwell_server.checkpoints.reader import CheckpointReader, SaveLayer
from shardwell_server.serving.targets import ServingTarget, TargetSource
from shardwell_server.serving.versions import ServedVersion, VersionManager
from shardwell_server.shard.records import ReinstateTables
from shardwell_server.storage.table import IndexedSnapshot, ReserveMemory, Table
from shardwell_server.wal.commit_pipeline import CommitPipeline

_GENERATION = "loaded-followed"  # constant, so that clients need not reopen tables after a switch
_STEP_ROWS = 2048  # rows written under one write lock, for which pulls of their table wait
_POLL_S = 1.0
_PAUSE_WHEN_BUSY_S = 0.001
_RETRY_AFTER_S = 10.0  # before a target that failed twice in a row is read again
_LARGE_COPY_GRACE_S = 30.0  # a large previous version stays for calls in flight and quick rollbacks
_PEER_TIMEOUT_S = 0.5
_LAYERS_SEARCHED_MAX = 16  # for one that covers the served save
_SNAPSHOT_BYTES_PER_KEY = 48  # besides its weights: two copies of the key, and two index slots
_EMPTY_SNAPSHOT_BYTES = 160 << 10  # mostly its two indexes
_log = logging.getLogger("shardwell")

Changes = AsyncIterator[Chunk]  # rows to write; a chunk without weights has keys to delete


class _StepSizes(NamedTuple):
    """How many rows one step writes, depending on whether clients are pulling."""

    when_busy: int
    when_idle: int


class _Update(NamedTuple):
    """A plan to update a `live` table in place, from the `saves` of the checkpoint's `table`."""

    live: Table
    table: str
    saves: list[SaveLayer]
    expected_keys: int
    snapshot_bytes: int  # at most, for the old values that one version still serves


class _Layers:
    """Reads a checkpoint's layers for one table at a time, but each layer's index only once."""

    def __init__(self, source: CheckpointReader) -> None:
        self.source = source
        self._read = cache(partial(source.save_at, tables=source.manifest.tables))

    def save_at(self, number: int, table: str) -> SaveLayer:
        folder, deltas = self._read(number)
        return SaveLayer(folder, {table: deltas[table]})


_CHANGED_ROWS = _StepSizes(_STEP_ROWS // 8, _STEP_ROWS)
_NEW_ROWS = _StepSizes(
    _STEP_ROWS, pieces.KEYS_PER_RECORD
)  # for a staged table, which no pull reads


class Follower:
    """The background task of one serving shard. `versions` answers its pulls."""

    def __init__(
        self, pipeline: CommitPipeline, cluster: Cluster, targets: TargetSource, namespace: str = ""
    ) -> None:
        self.versions = VersionManager(pipeline.shard)
        self._pipeline = pipeline
        self._cluster = cluster
        self._targets = targets
        self._namespace = namespace
        self._served: ServingTarget | None = None
        self._switched_at = 0.0
        self._peer_versions: dict[int, list[str]] = {}  # by shard, from its last reply
        self._failed_id: str | None = None  # the target that could not be read last time
        self._retry_at = 0.0
        self._problem: str | None = None

    @property
    def status(self) -> ReplicaStatus:
        if self._served is None:
            return ReplicaStatus("follower", problem=self._problem)
        newest = self._served.newest
        return ReplicaStatus(
            role="follower",
            in_step=not self._problem,
            version=checkpoint_in(newest.name),
            lag_s=(datetime.now(UTC) - newest.manifest.created).total_seconds(),
            holds=self.versions.ids,
            problem=self._problem,
        )

    def checkpoint_fields(self, name: str) -> dict[str, Any]:
        """Return the fields of a served table's description that come from its checkpoint."""
        table = split_name(name).bare
        if self._served is None or table not in self._served.sources:
            return {}
        saved = self._served.sources[table].manifest.tables[table]
        spec = saved.spec.model_copy(update={"name": name})
        return {"saved_spec": spec, "loaded_stamp": saved.stamp, "changes": 0}

    async def run(self) -> None:
        """Poll for new targets, and release old versions, until cancelled."""
        versions = self.versions
        while True:
            await asyncio.sleep(_POLL_S - time.time() % _POLL_S)  # so that all shards poll at once
            await self.catch_up()
            is_recent = _now() < self._switched_at + _LARGE_COPY_GRACE_S
            previous = next(iter(versions.earlier.values()), None)
            if previous is not None and (is_recent or not versions.is_large_copy(previous)):
                await self._release_all_but({previous.id})
            else:
                await self._release_all_but(set())

    async def catch_up(self) -> None:
        """Switch to the current target, if it is new. A failure is reported through `status`."""
        target_id = None
        try:
            await self._undo_failed_switch()
            target = await self._poll_target()
            if target is not None and (target_id := target.id) != self.versions.current.id:
                if target_id == self._failed_id and _now() < self._retry_at:
                    return
                await self._switch_to(target)
            self._problem = self._failed_id = None
        except ShardwellError as error:
            if self._problem != str(error):
                _log.error(
                    "the shard cannot update, and keeps serving its current version: %s", error
                )
            has_failed_before = target_id == self._failed_id
            self._retry_at = _now() + (_RETRY_AFTER_S if has_failed_before else 0)
            self._problem, self._failed_id = str(error), target_id
            await self._pipeline.commit(shard_requests.DiscardLoad())

    async def _poll_target(self) -> ServingTarget | None:
        """Return the target, or None if nothing has been published yet.

        A store that is not mounted also looks empty. So an empty store is an error if a
        neighbouring shard is serving.
        """
        if (target := await in_thread(self._targets.poll)) is not None:
            return target
        this_shard, layout = self._pipeline.shard.place
        neighbours = {this_shard - 1, this_shard + 1}.intersection(layout.shards)
        await asyncio.gather(*map(self._refresh_peer, neighbours))
        serving = [shard for shard in neighbours if self._peer_versions.get(shard)]
        # Poll again, since the first release may have been published meanwhile.
        if serving and (target := await in_thread(self._targets.poll)) is None:
            detail = (
                f"the checkpoint store has nothing to serve, though shard {min(serving)} serves"
            )
            raise NotFoundError(
                f"{detail}: check that both use the same store", "checkpoint_not_found"
            )
        return target

    async def _switch_to(self, target: ServingTarget) -> None:
        versions = self.versions
        await self._release_all_but({target.id})
        versions.is_switching = True
        if target.id in versions.earlier:
            await self._roll_back_to(versions.earlier[target.id])
        else:
            await self._load(target)
        versions.switch(target.id)
        self._served, self._switched_at = target, _now()
        _log.info("the shard now serves checkpoint %r", target.newest.name)

    async def _release_all_but(self, ids: set[str]) -> None:
        """Release earlier versions, except those in `ids` and the newest that all shards hold.

        Clients need that common version, however far one shard falls behind.
        """
        versions, this_shard = self.versions, self._pipeline.shard.place.shard
        if versions.earlier.keys() - ids:
            await asyncio.gather(
                *(
                    self._refresh_peer(shard)
                    for shard in range(self._cluster.layout.count)
                    if shard != this_shard
                )
            )
            common = newest_common([versions.ids, *filter(None, self._peer_versions.values())])
            await versions.release_except({*ids, common})

    async def _refresh_peer(self, shard: int) -> None:
        """Ask a shard which versions it holds. If it is unreachable, its last reply stands."""
        with suppress(ShardwellError, TimeoutError):
            async with asyncio.timeout(_PEER_TIMEOUT_S):
                replica_status = await self._cluster.peers[shard].link.send(
                    shard_requests.GetStanding()
                )
            self._peer_versions[shard] = replica_status.holds

    async def _undo_failed_switch(self) -> None:
        """Return the live tables to the current version, if a switch failed halfway."""
        versions = self.versions
        if versions.is_switching:
            await self._roll_back_to(versions.current)
            versions.current.snapshots = {}
            versions.is_switching = False

    async def _roll_back_to(self, version: ServedVersion) -> None:
        """Make the live tables equal a version that the shard holds, without reading the store."""
        await self._pipeline.commit(ReinstateTables(list(version.tables.values())))
        for name, snapshot in version.snapshots.items():
            changes = _reverting_changes(snapshot)
            await self._apply(version.tables[name], changes, snapshot.changed_key_count)

    async def _load(self, target: ServingTarget) -> None:
        """Make the live tables equal the target, by reading its checkpoints."""
        pipeline, specs, updates = self._pipeline, dict[str, Spec](), list[_Update]()
        layers = {source.folder: _Layers(source) for source in target.sources.values()}
        for table, source in target.sources.items():
            spec = _serving_spec(source.manifest.tables[table].spec, self._qualified(table))
            live, specs[table] = pipeline.shard.catalog.tables.get(spec.name), spec
            if live is None or live.spec != spec:
                continue
            if update := await self._plan(live, table, layers[source.folder]):
                updates.append(update)
        for update in self._within_memory(updates):
            del specs[update.table]
            if update.saves:
                changes = _saved_changes(update, target.sources[update.table])
                await self._apply(update.live, changes, update.expected_keys)
        full_loads = defaultdict[str, list[shard_requests.TableLoad]](list)
        for table, spec in specs.items():
            load = shard_requests.TableLoad(table, spec, spec.optimizer, True)
            full_loads[target.sources[table].folder].append(load)
        for loads in full_loads.values():
            source = target.sources[loads[0].source]
            stage = shard_requests.StageLoad(
                source.name, source.manifest.save_id, _GENERATION, False, loads
            )
            await pieces.stage(pipeline, source.store, stage, partial(self._in_steps, _NEW_ROWS))
            await pipeline.commit(shard_requests.CommitLoad(_GENERATION, False))
        for name in pipeline.shard.catalog.tables.keys() - set(
            map(self._qualified, target.sources)
        ):
            await pipeline.commit(shard_requests.DropPart(name))

    async def _plan(self, live: Table, table: str, layers: _Layers) -> _Update | None:
        """Return the incremental saves that bring a live table up to date, if there are any."""
        assert self._served is not None
        source, served_save = layers.source, self._served.sources[table].manifest.save_id
        if served_save == source.manifest.save_id:
            return _Update(live, table, [], 0, 0)
        if isinstance(live.spec, DenseSpec):
            return None
        if (first := await in_thread(_first_save_after, layers, table, served_save)) is None:
            return None
        numbers = range(first, len(source.manifest.layers) + 1)
        saves = [await in_thread(layers.save_at, number, table) for number in numbers]
        saves = [save for save in saves if save.pieces]
        saved_by = ShardLayout.of_size(source.manifest.shards)
        saved_pieces = [piece for save in saves for piece in save.pieces]
        preserved_rows_max = sum(
            piece.rows * (2 if piece.deleted else 1)  # a delete also moves another row
            for piece in saved_pieces
            if live.overlaps(ShardPlace(piece.shard, saved_by))
        )
        snapshot_bytes = preserved_rows_max * (4 * live.spec.dim + _SNAPSHOT_BYTES_PER_KEY)
        snapshot_bytes += _EMPTY_SNAPSHOT_BYTES if saves else 0
        rows = live.place.layout.share_of(sum(piece.rows for piece in saved_pieces))
        return _Update(live, table, saves, rows, snapshot_bytes)

    def _within_memory(self, updates: list[_Update]) -> Iterator[_Update]:
        """Yield the updates whose snapshots fit in memory together, for every version held.

        Those that change the least of their table go first, since a full load costs them the most.
        """
        version_count = 1 + len(self.versions.earlier)
        free_bytes = self._pipeline.shard.storage.snapshot_bytes_max / version_count
        updates.sort(key=lambda update: update.expected_keys / max(1, update.live.key_count))
        for update in updates:
            if update.snapshot_bytes <= free_bytes:
                free_bytes -= update.snapshot_bytes
                yield update

    async def _apply(self, table: Table, changes: Changes, expected_keys: int) -> None:
        """Write changes to a live table in small steps, between which pulls are answered."""
        with self._reservation() as reserve_memory:
            snapshots = await self.versions.snapshot_before_writes(
                table, min(expected_keys, table.key_count), reserve_memory
            )
        step_sizes = _StepSizes._make(map(table.page_rows, _CHANGED_ROWS))
        async for chunk in changes:
            is_delete = not chunk.weights.shape[1]
            async for step in self._in_steps(step_sizes, chunk):
                await table.ensure_resident(step.keys)
                record = shard_requests.LoadRows(table.spec.name, False, *step, None, is_delete)
                with self._reservation() as reserve_memory:
                    for snapshot in snapshots:
                        reserve_memory(snapshot.bytes_for(step.keys.size))
                    await self._pipeline.commit(record)

    async def _in_steps(self, step_sizes: _StepSizes, chunk: Chunk) -> AsyncIterator[Chunk]:
        """Split a chunk into steps. While clients are pulling, steps are small and have pauses."""
        end = 0
        while (start := end) < chunk.keys.size:
            is_busy = self._pipeline.shard.activity.is_busy()
            await asyncio.sleep(_PAUSE_WHEN_BUSY_S if is_busy else 0)
            end = start + (step_sizes.when_busy if is_busy else step_sizes.when_idle)
            yield chunk.take(slice(start, end))

    @contextmanager
    def _reservation(self) -> Iterator[ReserveMemory]:
        reservation = self._pipeline.shard.storage.new_reservation()
        try:
            yield reservation.for_load
        finally:
            reservation.release()

    def _qualified(self, table: str) -> str:
        return qualified(table, self._namespace)


def _now() -> float:
    return asyncio.get_running_loop().time()


def _first_save_after(layers: _Layers, table: str, served_save: str) -> int | None:
    """Return the number of the first save that a table at `served_save` needs from a checkpoint.

    Return None if its incremental saves cannot bring that table up to date.
    """
    manifest = layers.source.manifest
    ids, since = [layer.save_id for layer in manifest.layers], manifest.tables[table].since
    earliest = max(since, default=len(ids)) + 1  # some shard saved all its rows before this
    if served_save in ids[earliest - 1 :]:
        return ids.index(served_save) + 1
    for number in range(len(ids), max(earliest, len(ids) - _LAYERS_SEARCHED_MAX) - 1, -1):
        if served_save in layers.save_at(number, table).deltas[table].covers:
            return number
    return None


async def _reverting_changes(snapshot: IndexedSnapshot) -> Changes:
    for chunk in snapshot.reverting_changes(_STEP_ROWS):
        yield chunk


async def _saved_changes(update: _Update, source: CheckpointReader) -> Changes:
    """Yield the deletions and weights that an update's saves have for this shard, oldest first."""
    live = update.live
    for save in update.saves:
        async for chunk, _ in pieces.rows_for(live, source, save, update.table, False):
            yield await in_thread(live.without_state, chunk) if chunk.weights.shape[1] else chunk


def _serving_spec(spec: Spec, name: str) -> Spec:
    """Return a spec without optimizer state or counts, which gives an absent key the same value."""
    if isinstance(spec, DenseSpec):
        return spec.with_changes({"name": name, "optimizer": Sum()})
    initializer = Zeros() if isinstance(spec, PaddleSpec) or spec.admission else spec.initializer
    return SparseSpec(name, spec.dim, Sum(), initializer, spec.seed, dtype=spec.dtype)
