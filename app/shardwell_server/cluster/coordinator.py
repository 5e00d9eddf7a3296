"""Changes to the whole cluster. Shard 0 makes them, one at a time, so that no two race."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import xxhash

from shardwell.cluster.catalog import Catalog, new_generation
from shardwell.protocol import replies, requests, shard_requests
from shardwell.protocol.counts import no_counts
from shardwell.protocol.errors import (
    CheckpointError,
    InvalidInputError,
    PartialWriteError,
    ShardwellError,
)
from shardwell.protocol.model import IMPORT_PREFIX, STATE_PREFIX, is_temporary, split_name
from shardwell.protocol.requests import WriteId
from shardwell.protocol.resize_requests import Resize
from shardwell.protocol.spec_changes import (
    other_layout,
    require_same_rows,
    require_same_spec,
    resizing,
)
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import channels, library
from shardwell_server.checkpoints.contents import Contents
from shardwell_server.checkpoints.manifest import damaged
from shardwell_server.cluster import releases
from shardwell_server.cluster.intents import LAYOUT, Intent, Intents, Outcome, order_in, stored
from shardwell_server.cluster.load_plan import plan_load
from shardwell_server.cluster.orders import Orders
from shardwell_server.cluster.origins import Origins
from shardwell_server.cluster.resize import Resizer
from shardwell_server.cluster.saves import Saves
from shardwell_server.log.journal import Journal
from shardwell_server.stores.store import Store

_STAGED = "/staged"  # the subject of loads and imports, since a shard stages one at a time
_LOOK_EVERY_S = 0.2
_RETRY_AFTER_S = 1
_log = logging.getLogger("shardwell")


class Coordinator:
    def __init__(
        self,
        journal: Journal,
        orders: Orders,
        store: Callable[[], Store],
        url_of: Callable[[int], str] | None = None,
    ) -> None:
        self.is_due = True  # whether something may be half done, or a table lost
        self.checkpointed_at = time.monotonic()
        self._orders = orders
        self._store = store
        self.origins = Origins(journal)
        self.intents = Intents(journal, orders)
        self.resizer = Resizer(journal.shard, orders, self.intents, url_of)
        self.saves = Saves(orders, self.origins, store)
        self._turn = asyncio.Lock()
        self._has_fenced = True  # perhaps, in an earlier process
        self._saving: str | None = None  # the checkpoint's name
        self._makers: dict[str, str] = {}  # by temporary table, the client that created it

    async def carry_out(
        self, request: requests.ClusterWrite[Any], write_id: WriteId | None = None
    ) -> replies.Reply:
        if isinstance(request, Resize):
            return await self._resize(request, _token(write_id))
        if isinstance(request, requests.Rollback):  # it must not wait for a long save or resize
            await self._orders.confirm()
            address = self._store(), request.channel
            return await in_thread(channels.roll_back, *address, _token(write_id))
        if isinstance(request, requests.Publish):
            return await self._publish(request, _token(write_id))
        async with self._turn:
            await self._orders.confirm()
            match request:
                case requests.DeleteCheckpoint():
                    await in_thread(releases.delete, self._store(), request.name)
                    return replies.Done()
                case requests.Prune():
                    return await in_thread(releases.prune, self._store(), request)
            if isinstance(request, requests.Save):
                return await self._save(request, write_id)
            try:
                reply = await self._change(request, token := _token(write_id))
            except ShardwellError as error:
                self.is_due |= bool(self.intents.pending)
                reply = self.intents.answer_despite(token, error)
            if write_id is not None:
                self._note_maker(request, write_id)
            if isinstance(request, requests.Load):
                self.checkpointed_at = time.monotonic()
                if "metadata" not in reply:  # which is too large to be recorded
                    reply = reply | {"metadata": await self._metadata_of_loaded(request.name)}
                return replies.Loaded(**reply)
            return replies.Removed(**reply) if reply else replies.Done()

    async def keep_whole(self, is_primary: Callable[[], bool]) -> None:
        """Until it is cancelled: finish or undo what is half done, and fence what is lost."""
        complaint = ""
        while True:
            if self.is_due and is_primary():
                try:
                    if any(LAYOUT in intent.subjects for intent in self.intents.pending):
                        self.resizer.tell_launcher()
                        async with self._turn:  # until it has ended, the shards may disagree
                            await self.intents.finish([LAYOUT])
                    self.resizer.tell_launcher()
                    await self._orders.survey()  # it may take long, which no change need wait for
                    async with self._turn:
                        self.is_due = False
                        await self._reconcile()
                    complaint = ""
                except ShardwellError as error:
                    if str(error) != complaint and self.intents.pending:
                        _log.warning("a change cannot be finished yet: %s", error)
                    self.is_due, complaint = True, str(error)
                    await asyncio.sleep(_RETRY_AFTER_S)
            self.is_due |= not is_primary()
            await asyncio.sleep(_LOOK_EVERY_S)

    async def _publish(self, request: requests.Publish, token: str) -> replies.Release:
        """It takes no turn, or it could come long after its caller had given up."""
        store = self._store()
        before = await in_thread(channels.open_to, store, request)
        save_id = await in_thread(releases.verify, store, request, before)
        await self._orders.confirm()
        if request.name == self._saving:  # or that save would be refused at its very end
            detail = f"checkpoint {request.name!r} is being replaced: publish it once it is saved"
            raise CheckpointError(detail, "store_failed")
        return await in_thread(channels.add_release, store, request, save_id, token, before)

    async def _metadata_of_loaded(self, name: str) -> dict[str, Any]:
        """The load has taken effect, so a failure here must not pass for a refusal."""
        try:
            return (await in_thread(library.read, self._store(), name)).metadata
        except ShardwellError as error:
            detail = f"checkpoint {name!r} was loaded, but its metadata cannot be read: {error}"
            raise PartialWriteError(detail) from error

    async def _resize(self, request: Resize, token: str) -> replies.Resized:
        self.resizer.begin()
        try:
            async with self._turn:
                await self._orders.confirm()
                await self.intents.finish()
                reply = self.intents.reply_to(token)
                return replies.Resized(**reply or await self.resizer.resize(request, token))
        except ShardwellError as error:
            return replies.Resized(**self.intents.answer_despite(token, error))
        finally:
            self.is_due |= bool(self.intents.pending)
            self.resizer.end()

    async def _reconcile(self) -> None:
        try:
            await self.intents.finish()
        finally:
            catalog = await self._fence()
        if any(shard.staged for shard in catalog.shards):  # by a load that nobody remembers
            await self._orders.to_all(shard_requests.DiscardLoad())

    async def _fence(self) -> Catalog:
        catalog = await self._orders.survey()
        if catalog.speaks > 1 and (catalog.faults or self._has_fenced):
            self._has_fenced = True
            problems = {table: error.to_problem() for table, error in catalog.faults.items()}
            generations = {table: catalog.generations_of(table) for table in problems}
            await self._orders.to_all(shard_requests.Fence(problems, generations))
            self._has_fenced = bool(problems)
        return catalog

    async def _change(self, request: requests.ClusterWrite[Any], token: str) -> dict[str, Any]:
        """The fields of its reply."""
        subject = request.subject
        await self.intents.finish([LAYOUT])
        catalog = await self._orders.survey(subject)
        if self.intents.pending:
            replaces = isinstance(request, requests.DropTable) or (
                isinstance(request, requests.Load) and not request.merge
            )
            await self.intents.finish(
                None if subject is None else [subject], may_leave_shrinks=replaces
            )
            await self._fence()
            catalog = await self._orders.survey(subject)
        if (reply := self.intents.reply_to(token)) is not None:
            return reply
        if isinstance(request, requests.Load):
            return await self._load(request, token, catalog)
        if isinstance(request, requests.Adopt):
            intent: Intent | None = await self._adopt(request, token, catalog)
        elif isinstance(request, requests.CreateTable):
            intent = _create(request, token, catalog)
        else:
            assert isinstance(request, requests.TableChange)
            if request.table not in catalog.tables:
                catalog = await self._orders.survey()  # for an error that names those there are
            intent = Intent(token, [request.table], stored(_order_for(request, token, catalog)))
        return {} if intent is None else await self.intents.carry_out(intent)

    async def _save(self, request: requests.Save, write_id: WriteId | None) -> replies.Checkpoint:
        self._saving = request.name
        try:
            await self.intents.finish([LAYOUT])
            catalog = await self._orders.survey()
            # A table that is half dropped or half created must not stop the others' saves.
            lasts = [order_in(each.last) for each in self.intents.pending if each.last]
            going = {each.table for each in lasts if isinstance(each, shard_requests.DropPart)}
            going |= {each.subjects[0] for each in self.intents.pending if each.last is None}
            every = [
                name
                for name in catalog.tables
                if split_name(name)[1] == split_name(request.name)[1]
                and not (is_temporary(name) or name in going)
            ]
            names = every if request.tables is None else request.tables
            saved = await self.saves.save(request, names, catalog)
            self.checkpointed_at = time.monotonic()
            return saved
        finally:
            self._saving = None
            # Only what the same client created for this save, so that it needs no right to drop.
            for table in request.tables or ():
                if write_id is not None and self._makers.get(table) == write_id.client:
                    del self._makers[table]
                    with suppress(ShardwellError):  # it must not change the save's outcome
                        await self._change(requests.DropTable(table), _token(None))

    def _note_maker(self, request: requests.ClusterWrite[Any], write_id: WriteId) -> None:
        table, has_changed = request.subject or "", self.intents.reply_to(_token(write_id))
        if table.startswith(STATE_PREFIX) and has_changed is not None:
            self._makers.pop(table, None)
            if isinstance(request, requests.CreateTable):
                self._makers[table] = write_id.client

    async def _adopt(self, request: requests.Adopt, token: str, catalog: Catalog) -> Intent:
        spec, live = catalog.healthy(request.table).spec, catalog.tables.get(request.into)
        if not request.table.startswith(IMPORT_PREFIX):
            raise InvalidInputError(f"table {request.table!r} was not filled by an import")
        if isinstance(request, requests.AdoptIfNew) and live and (live.rows or live.waiting):
            return Intent(token, [request.table], stored(shard_requests.DropPart(request.table)))
        if live is not None and live.spec.layout != spec.layout:
            raise other_layout(live.spec, spec, "the import")
        generation = new_generation(secrets.token_hex(8), loaded=True)
        if live is not None and request.merge:
            require_same_rows(catalog.healthy(request.into).spec, spec)
            origin = self.origins.of(request.into, catalog)
            await self.origins.note(generation, {request.into: (origin, "")}, catalog)
        fields = request.table, request.generation, request.into, generation, request.merge
        return Intent(
            id=token,
            subjects=[request.into, request.table, _STAGED],
            trial=stored(shard_requests.StageImport(*fields)),
            last=stored(shard_requests.CommitLoad(generation, request.merge, request.weights_only)),
            undo=stored(shard_requests.DiscardLoad()),
            after_undo=stored(shard_requests.DropPart(request.table)),  # where it was not staged
        )

    async def _load(self, request: requests.Load, token: str, catalog: Catalog) -> dict[str, Any]:
        name, generation = request.name, new_generation(secrets.token_hex(8), loaded=True)
        contents = await in_thread(Contents.of, self._store(), name)
        manifest = contents.manifest
        plans = plan_load(request, manifest, catalog)
        await in_thread(_require_pieces, contents, [plan.source for plan in plans])
        origins = {
            plan.spec.name: (manifest.origin_of(plan.source), manifest.tables[plan.source].stamp)
            for plan in plans
        }
        resized = {
            plan.spec.name: resizing(saved, plan.spec)
            for plan in plans
            if (saved := manifest.tables[plan.source].spec).layout != plan.spec.layout
        }
        if request.merge:
            origins |= {
                t: (self.origins.of(t, catalog), "") for t in origins.keys() & catalog.tables
            }
        await self.origins.note(generation, origins, catalog)
        stage = shard_requests.StageLoad(name, manifest.save_id, generation, request.merge, plans)
        intent = Intent(
            id=token,
            subjects=[*origins, _STAGED],
            trial=stored(stage),
            last=stored(shard_requests.CommitLoad(generation, request.merge, request.weights_only)),
            undo=stored(shard_requests.DiscardLoad()),
            resumes=False,  # its client may have given up, and training gone on
            outcome=Outcome({"tables": list(origins), "resized": resized}),
        )
        return await self.intents.carry_out(intent) | {"metadata": manifest.metadata}


def _create(request: requests.CreateTable, token: str, catalog: Catalog) -> Intent | None:
    if request.table not in catalog.tables:
        add = shard_requests.AddPart(request.spec, new_generation(token, loaded=False))
        drop = shard_requests.DropPart(request.table)
        return Intent(token, [request.table], trial=stored(add), undo=stored(drop))
    require_same_spec(catalog.healthy(request.table).spec, request.spec)
    return None


def _order_for(request: requests.TableChange[Any], token: str, catalog: Catalog) -> Any:
    if isinstance(request, requests.DropTable):
        catalog.known(request.table)
        return shard_requests.DropPart(request.table)
    assert isinstance(request, requests.Configure | requests.Shrink | requests.Clear)
    table = catalog.healthy(request.table)
    address = request.table, request.generation or table.generation
    changes = request.model_dump(exclude={"table", "generation"}, exclude_unset=True)
    if isinstance(request, requests.Configure):
        return shard_requests.ConfigurePart(*address, table.optimizer.changed(changes))
    if isinstance(request, requests.Clear):
        return shard_requests.ClearPart(*address, token if catalog.speaks > 1 else None)
    if (counts := getattr(table.spec, "counts", None)) is None:
        raise no_counts(request.table)
    return shard_requests.ShrinkPart(*address, counts.changed(changes), token)


def _require_pieces(contents: Contents, tables: list[str]) -> None:
    for save in contents.saves(tables):
        if piece := contents.absent_piece(save.folder, save.pieces):
            raise damaged(contents.name, f"{piece} is missing or has the wrong size")


def _token(write_id: WriteId | None) -> str:
    """The same for a write's retry, so that the next coordinator knows what became of it."""
    if write_id is None:
        return secrets.token_hex(8)
    return xxhash.xxh3_64_hexdigest(repr(write_id[:2]).encode())
