"""The follower, which keeps a read-only shard's tables at the checkpoint that it should serve.

It waits for a new target, loads its weights, and then switches versions atomically. A table is
updated in place if `updates` finds a way, and the served version is read through a snapshot
meanwhile. Otherwise, or if the snapshots of all tables would not fit in memory, the table is loaded
in full beside the old one. A switch that fails is rolled back, and no pull sees any of it.

The follower is the only writer of these tables. Calls of `catch_up` must not overlap.
"""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from shardwell.cluster.versions import newest_common
from shardwell.protocol import shard_requests
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import NotFoundError, ShardwellError
from shardwell.protocol.model import checkpoint_in, qualified, split_name
from shardwell.protocol.optimizers import Sum
from shardwell.protocol.replies import ReplicaStatus
from shardwell.protocol.specs import DenseSpec, PaddleSpec, SparseSpec, Spec, Zeros
from shardwell.runtime.threads import in_thread
from shardwell.transport.cluster import Cluster
from shardwell_server.checkpoints import pieces
from shardwell_server.serving import updates
from shardwell_server.serving.targets import ServingTarget, TargetSource
from shardwell_server.serving.updates import Changes, Layers, TableUpdate
from shardwell_server.serving.versions import ServedVersion, VersionManager
from shardwell_server.shard.records import ReinstateTables
from shardwell_server.storage.table import IndexedSnapshot, ReserveMemory, Table
from shardwell_server.wal.commit_pipeline import CommitPipeline

_GENERATION = "loaded-followed"  # constant, so that clients need not reopen tables after a switch
_STEP_ROWS = 2048  # rows written under one write lock, for which pulls of their table wait
_POLL_S = 1.0  # even if the watched file does not change
_PAUSE_WHEN_BUSY_S = 0.001
_RETRY_AFTER_S = 10.0  # before a target that failed twice in a row is read again
_LARGE_COPY_GRACE_S = 30.0  # a large previous version stays for calls in flight and quick rollbacks
_PEER_TIMEOUT_S = 0.5
# Keys fill an index's partitions unevenly. Without slack, many would grow in the last steps.
_SNAPSHOT_SLACK = 1.25
_log = logging.getLogger("shardwell")


class _StepSizes(NamedTuple):
    """How many rows one step writes, depending on whether clients are pulling."""

    when_busy: int
    when_idle: int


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
        """Wait for new targets, and release old versions, until cancelled."""
        while True:
            await self._targets.watch.wait(_POLL_S)
            await self.catch_up()
            await self._release_all_but(self._previous_worth_keeping())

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
            if target_id is not None:
                self._targets.invalidate()
            has_failed_before = target_id == self._failed_id
            self._retry_at = _now() + (_RETRY_AFTER_S if has_failed_before else 0)
            self._problem, self._failed_id = str(error), target_id
            await self._pipeline.commit(shard_requests.DiscardLoad())

    def _previous_worth_keeping(self) -> set[str]:
        """Return the previous version's id, unless it is a large copy whose grace has ended.

        Only the id leaves here. Whoever drops the last reference to a version unmaps its rows,
        which must not happen on the event loop.
        """
        previous = next(iter(self.versions.earlier.values()), None)
        is_recent = _now() < self._switched_at + _LARGE_COPY_GRACE_S
        if previous is not None and (is_recent or not self.versions.is_large_copy(previous)):
            return {previous.id}
        return set()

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
        pipeline, specs, planned = self._pipeline, dict[str, Spec](), list[TableUpdate]()
        layers = {source.folder: Layers(source) for source in target.sources.values()}
        for table, source in target.sources.items():
            spec = _serving_spec(source.manifest.tables[table].spec, self._qualified(table))
            live, specs[table] = pipeline.shard.catalog.tables.get(spec.name), spec
            if live is None or live.spec != spec:
                continue
            if update := await self._plan(live, table, layers[source.folder]):
                planned.append(update)
        for update in self._within_memory(planned):
            del specs[update.table]
            if update.is_empty:
                continue
            if isinstance(update.live.spec, DenseSpec):
                await self._replace_dense(update)
            else:
                await self._apply(update.live, update.changes(), update.expected_keys)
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

    async def _plan(self, live: Table, table: str, layers: Layers) -> TableUpdate | None:
        """Return the writes that bring a live table up to date, or None if it must be loaded."""
        assert self._served is not None
        served, target = self._served.sources[table].manifest, layers.source.manifest
        if update := await updates.from_saves(live, table, layers, served.save_id):
            return update
        # Comparing a spilled table would take a read from the disk for each row.
        is_in_memory = self._pipeline.shard.storage.snapshot_bytes_max == math.inf
        is_same_model = served.origin_of(table) == target.tables[table].origin
        if is_in_memory and is_same_model and not isinstance(live.spec, DenseSpec):
            return await updates.by_comparison(live, table, layers)
        return None

    def _within_memory(self, planned: list[TableUpdate]) -> Iterator[TableUpdate]:
        """Yield the updates whose snapshots fit in memory together, for every version held.

        Those that change the least of their table go first, since a full load costs them the most.
        """
        version_count = 1 + len(self.versions.earlier)
        free_bytes = self._pipeline.shard.storage.snapshot_bytes_max / version_count
        planned.sort(key=lambda update: update.expected_keys / max(1, update.live.key_count))
        for update in planned:
            if update.snapshot_bytes <= free_bytes:
                free_bytes -= update.snapshot_bytes
                yield update

    async def _replace_dense(self, update: TableUpdate) -> None:
        """Write the changes to a copy of a dense table, whose pulls cannot read a snapshot."""
        pipeline, live = self._pipeline, update.live
        await pipeline.commit(shard_requests.AddPart(live.spec, _GENERATION, staged=True))
        old_rows = pipeline.shard.run_steps("load", live, live.snapshot(None).steps)
        for chunks in (old_rows, update.changes()):
            async for chunk in chunks:
                async for step in self._in_steps(_NEW_ROWS, chunk):
                    await pipeline.commit(shard_requests.LoadRows(live.spec.name, True, *step))
        await pipeline.commit(shard_requests.CommitLoad(_GENERATION, False))

    async def _apply(self, table: Table, changes: Changes, expected_keys: int) -> None:
        """Write changes to a live table in small steps, between which pulls are answered."""
        with self._reservation() as reserve_memory:
            snapshots = await self.versions.snapshot_before_writes(
                table, int(_SNAPSHOT_SLACK * min(expected_keys, table.key_count)), reserve_memory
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


async def _reverting_changes(snapshot: IndexedSnapshot) -> Changes:
    for chunk in snapshot.reverting_changes(_STEP_ROWS):
        yield chunk


def _serving_spec(spec: Spec, name: str) -> Spec:
    """Return a spec without optimizer state or counts, which gives an absent key the same value."""
    if isinstance(spec, DenseSpec):
        return spec.with_changes({"name": name, "optimizer": Sum()})
    initializer = Zeros() if isinstance(spec, PaddleSpec) or spec.admission else spec.initializer
    return SparseSpec(name, spec.dim, Sum(), initializer, spec.seed, dtype=spec.dtype)
