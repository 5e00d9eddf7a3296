"""Changes to the whole cluster. Shard 0 makes them, one at a time, so that no two race."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import xxhash

from shardwell.cluster.catalog import Catalog, new_generation, survey
from shardwell.network.cluster import Cluster
from shardwell.protocol import replies, requests, shard_requests
from shardwell.protocol.counts import no_counts
from shardwell.protocol.errors import (
    CheckpointError,
    ConflictError,
    InvalidInputError,
    PartialWriteError,
    ShardwellError,
)
from shardwell.protocol.model import IMPORT_PREFIX, STATE_PREFIX
from shardwell.protocol.requests import R, WriteId
from shardwell.protocol.spec_changes import differences, other_layout, require_same_rows, resizing
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import library
from shardwell_server.checkpoints.manifest import Manifest, SavedTable, damaged
from shardwell_server.cluster.load_plan import plan_load
from shardwell_server.stores.store import Store

_LAYERS_MAX = 100
_ROWS_ALWAYS = 1 << 16


class Coordinator:
    def __init__(
        self,
        cluster: Cluster,
        store: Callable[[], Store],
        term: Callable[[], Awaitable[int | None]],
    ) -> None:
        """`term` raises unless this process is still the primary."""
        self._term = term
        self._cluster = cluster
        self._store = store
        self.checkpointed_at = time.monotonic()
        self._turn = asyncio.Lock()
        self._makers: dict[str, str] = {}  # by table of PyTorch state, the client that created it

    async def carry_out(
        self, request: requests.ClusterWrite[Any], write_id: WriteId | None = None
    ) -> replies.Reply:
        async with self._turn:
            self._write_id = write_id
            await self._term()
            match request:
                case requests.CreateTable():
                    await self._create(request, await survey(self._cluster, request.table))
                case requests.DropTable():
                    await self._drop(request, await survey(self._cluster))
                case requests.Configure():
                    await self._configure(request, await survey(self._cluster))
                case requests.Shrink() | requests.Clear():
                    return await self._remove_rows(request, await survey(self._cluster))
                case requests.Adopt():
                    await self._adopt(request, await survey(self._cluster))
                case requests.Save():
                    try:
                        return await self._save(request, await survey(self._cluster))
                    finally:
                        await self._free_state(request)
                case requests.Load():
                    return await self._load(request, await survey(self._cluster))
                case requests.DeleteCheckpoint():
                    await in_thread(library.delete, self._store(), request.name)
            return replies.Done()

    async def _in_term(self, order: requests.Write[R]) -> requests.Write[R]:
        assert isinstance(order, shard_requests.Order)
        return order.changed({"term": await self._term()})

    async def _apply_on_all(self, order: requests.Write[R]) -> list[R]:
        return await self._cluster.apply_on_all(await self._in_term(order))

    async def _ask_all(self, order: requests.Write[R]) -> list[R]:
        return await self._cluster.ask_all(await self._in_term(order))

    async def _create(self, request: requests.CreateTable, catalog: Catalog) -> None:
        generation = new_generation(loaded=False, token=_token(self._write_id))
        existing = catalog.tables.get(request.table)
        if existing is None or existing.generation == generation:
            try:
                await self._apply_on_all(shard_requests.AddPart(request.spec, generation))
            except PartialWriteError as error:  # one shard is out of memory, say
                drop = shard_requests.DropPart(request.table, term=await self._term())
                for shard in error.applied:
                    await self._cluster.peers[shard].call(drop)
                raise next(iter(error.failed.values())) from None
            if request.table.startswith(STATE_PREFIX) and self._write_id is not None:
                self._makers[request.table] = self._write_id.client
        elif found := differences(catalog.healthy(request.table).spec, request.spec):
            raise ConflictError(
                f"table {request.table!r} exists with another spec: {'; '.join(found)}"
            )

    async def _drop(self, request: requests.DropTable, catalog: Catalog) -> None:
        catalog.known(request.table)
        self._makers.pop(request.table, None)
        await self._apply_on_all(shard_requests.DropPart(request.table))

    async def _free_state(self, request: requests.Save) -> None:
        """Only what the same client created for this save, so that it needs no right to drop."""
        for table in request.tables or ():
            if self._write_id is not None and self._makers.get(table) == self._write_id.client:
                del self._makers[table]
                with suppress(ShardwellError):  # it must not change the save's outcome
                    await self._apply_on_all(shard_requests.DropPart(table))

    async def _configure(self, request: requests.Configure, catalog: Catalog) -> None:
        table = catalog.healthy(request.table)
        changes = request.model_dump(exclude={"table", "generation"}, exclude_unset=True)
        optimizer = table.optimizer.changed(changes)
        await self._apply_on_all(
            shard_requests.ConfigurePart(
                request.table, request.generation or table.generation, optimizer
            )
        )

    async def _remove_rows(
        self, request: requests.Shrink | requests.Clear, catalog: Catalog
    ) -> replies.Removed:
        table = catalog.healthy(request.table)
        address = request.table, request.generation or table.generation
        record: requests.Write[replies.Removed] = shard_requests.ClearPart(*address)
        if isinstance(request, requests.Shrink):
            if (counts := getattr(table.spec, "counts", None)) is None:
                raise no_counts(request.table)
            changes = request.model_dump(exclude={"table", "generation"}, exclude_unset=True)
            record = shard_requests.ShrinkPart(
                *address, counts.changed(changes), _token(self._write_id)
            )
        return replies.Removed(sum(each.rows for each in await self._apply_on_all(record)))

    async def _adopt(self, request: requests.Adopt, catalog: Catalog) -> None:
        spec, live = catalog.healthy(request.table).spec, catalog.tables.get(request.into)
        if not request.table.startswith(IMPORT_PREFIX):
            raise InvalidInputError(f"table {request.table!r} was not filled by an import")
        if live is not None and live.spec.layout != spec.layout:
            raise other_layout(live.spec, spec, "the import")
        if live is not None and request.merge:
            require_same_rows(catalog.healthy(request.into).spec, spec)
        generation = new_generation(loaded=True)
        fields = request.table, request.generation, request.into, generation, request.merge
        commit = shard_requests.CommitLoad(generation, request.merge, request.weights_only)
        await self._stage_and_commit(shard_requests.StageImport(*fields), commit)

    async def _save(self, request: requests.Save, catalog: Catalog) -> replies.Checkpoint:
        store, name = self._store(), request.name
        passing = IMPORT_PREFIX, STATE_PREFIX
        names = request.tables or [n for n in catalog.tables if not n.startswith(passing)]
        tables = {table: catalog.healthy(table) for table in names}
        if not tables:  # as after a restart of every shard, when it would replace a good model
            raise ConflictError("the cluster has no tables to save", "nothing_to_save")
        await in_thread(library.prepare, store, name)
        base = await in_thread(library.read, store, request.base) if request.base else None
        save_id = library.new_save_id()
        generations = {table: stats.generation for table, stats in tables.items()}
        bases = {
            table: base.save_id
            for table in tables
            if base and table in base.tables and _can_extend(base.tables[table])
        }
        try:
            parts = await self._ask_all(shard_requests.SavePart(name, save_id, generations, bases))
            saved = {
                table: SavedTable(
                    stats.spec,
                    stats.optimizer,
                    _pieces(table, parts, request.base, base),
                    sum(part.tables[table].rows for part in parts),
                )
                for table, stats in tables.items()
            }
            root = (base.root or request.base) if base else None
            manifest = Manifest(
                save_id, datetime.now(UTC), len(parts), saved, request.metadata, request.base, root
            )
            await in_thread(library.require_pieces, store, name, manifest)
        except ShardwellError:
            with suppress(CheckpointError):
                await in_thread(store.delete, f"{name}/{save_id}")
            raise
        # The pieces stay if this fails: a store may yet carry out a write that timed out.
        await self._term()
        await in_thread(library.publish, store, name, manifest)
        self.checkpointed_at = time.monotonic()
        return manifest.summary(name)

    async def _load(self, request: requests.Load, catalog: Catalog) -> replies.Loaded:
        store, name = self._store(), request.name
        manifest = await in_thread(library.read, store, name)
        plans = plan_load(request, manifest, catalog)
        needed = manifest.changed({"tables": {p.source: manifest.tables[p.source] for p in plans}})
        if piece := await in_thread(library.absent_piece, store, name, needed):
            raise damaged(name, f"{piece} is missing or has the wrong size")
        generation = new_generation(loaded=True)
        stage = shard_requests.StageLoad(name, manifest.save_id, generation, request.merge, plans)
        await self._stage_and_commit(
            stage, shard_requests.CommitLoad(generation, request.merge, request.weights_only)
        )
        self.checkpointed_at = time.monotonic()
        resized = {
            plan.spec.name: resizing(saved, plan.spec)
            for plan in plans
            if (saved := manifest.tables[plan.source].spec).layout != plan.spec.layout
        }
        return replies.Loaded([plan.spec.name for plan in plans], manifest.metadata, resized)

    async def _stage_and_commit(
        self, stage: requests.Write[replies.Done], commit: shard_requests.CommitLoad
    ) -> None:
        try:
            await self._ask_all(stage)
        except ShardwellError:
            with suppress(ShardwellError):
                await self._ask_all(shard_requests.DiscardLoad())
            raise
        await self._apply_on_all(commit)


def _token(write_id: WriteId | None) -> str:
    """The same for a write's retry, so that the next coordinator finishes what one began."""
    if write_id is None:
        return secrets.token_hex(8)
    return xxhash.xxh3_64_hexdigest(repr(write_id[:2]).encode())


def _can_extend(base: SavedTable) -> bool:
    """A long line of changes would be slower to load than the table itself."""
    layers = len({piece.folder for piece in base.pieces})
    return (
        layers < _LAYERS_MAX
        and sum(piece.rows for piece in base.pieces) <= 4 * base.rows + _ROWS_ALWAYS
    )


def _pieces(
    table: str, parts: list[replies.SavedPieces], name: str | None, base: Manifest | None
) -> list[replies.Piece]:
    """A shard that knew its changes has the base's pieces before its own."""
    inherited = [
        piece.changed({"folder": piece.folder or (name, base.save_id)})
        for piece in (base.tables[table].pieces if base and table in base.tables else ())
        if base and len(parts) == base.shards and parts[piece.shard].tables[table].is_change
    ]
    return [*inherited, *(piece for part in parts for piece in part.tables[table].pieces)]
