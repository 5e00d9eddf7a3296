"""A save of the whole cluster: every shard writes its pieces, and then shard 0 the manifest."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import UTC, datetime

from shardwell.cluster.catalog import Catalog
from shardwell.protocol import requests
from shardwell.protocol.errors import CheckpointError, ConflictError, ShardwellError
from shardwell.protocol.model import new_save_id, split_name
from shardwell.protocol.replies import Checkpoint, SavedPart, SavedPieces, TableStats
from shardwell.protocol.shard_requests import SavePart
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import channels, library
from shardwell_server.checkpoints.contents import Contents
from shardwell_server.checkpoints.manifest import VERSION, Layer, Manifest, SavedTable
from shardwell_server.cluster.orders import Orders
from shardwell_server.cluster.origins import Origins, supersedes
from shardwell_server.stores.store import Store

_LAYERS_MAX = 100
_ANCESTORS_ALWAYS = 1000
_ROWS_ALWAYS = 1 << 16
_SWEEP_EVERY_S = 600
_CHECKED_BYTES_MIN = 256 << 20  # after each incremental save; or twice what it wrote
_log = logging.getLogger("shardwell")


class Saves:
    def __init__(self, orders: Orders, origins: Origins, store: Callable[[], Store]) -> None:
        self._orders = orders
        self._origins = origins
        self._store = store
        self._swept_at = -math.inf
        self._to_check = asyncio.Queue[tuple[Contents, int]](1)

    async def save(self, request: requests.Save, names: list[str], catalog: Catalog) -> Checkpoint:
        store, name = self._store(), request.name
        tables = {table: catalog.healthy(table) for table in names}
        if not tables and request.tables is None:  # it would replace a good model by nothing
            raise ConflictError("the cluster has no tables to save", "nothing_to_save")
        if (replaced := await in_thread(library.replaced_by_a_save, store, name)) is not None:
            await in_thread(channels.require_unprotected, store, name, "replaced")
        await self._sweep(store, name)
        base = await in_thread(_base, store, request.base) if request.base else None
        # A shard of the first release could not load what builds on layers.
        is_old = catalog.speaks < 2 and not request.attachments
        is_sound = bool(base and catalog.speaks > 1 and await in_thread(base.can_be_built_on))
        extended = _extendable(base.manifest, catalog) if base and is_sound else {}
        order = SavePart(
            name,
            new_save_id(),
            {table: stats.generation for table, stats in tables.items()},
            {table: extended[_bare(table)] for table in tables if _bare(table) in extended},
            **({"takes_decays": True} if catalog.speaks > 1 else {}),
        )
        try:
            parts = await self._orders.to_all(order)
            origins = {
                table: (self._origins.of(table, catalog), catalog.stamp_of(table))
                for table in tables
            }
            manifest = await in_thread(assemble, request, order, tables, origins, parts, base)
            await in_thread(_require_pieces, contents := Contents(store, name, manifest))
        except ShardwellError:
            with suppress(CheckpointError):
                await in_thread(store.delete, f"{name}/{order.save_id}")
            raise
        # The pieces stay if this fails: a store may yet carry out a write that timed out.
        await self._orders.confirm()
        await in_thread(_put, contents, 1 if is_old else VERSION, replaced is not None)
        saved = await in_thread(Contents.of, store, name) if is_old else contents
        summary = saved.manifest.summary(name)
        if manifest.layers and not self._to_check.full():
            self._to_check.put_nowait((contents, max(_CHECKED_BYTES_MIN, 2 * summary.bytes)))
        if replaced is None or supersedes(manifest.summary(name), replaced.summary(name)):
            return summary
        warning = (
            f"checkpoint {name!r} of {replaced.created:%Y-%m-%d %H:%M} UTC was replaced by a model "
            "that was not trained on from it. To go on with a model, load it first"
        )
        _log.warning("%s", warning)
        return summary.changed({"warning": warning})

    async def keep_checking(self, on_failure: Callable[[str], None]) -> None:
        """Old pieces, which no save reads. Damage is marked, and the next save is then whole."""
        while True:
            contents, size_bytes = await self._to_check.get()
            try:
                await in_thread(contents.verify_some, size_bytes)
            except CheckpointError as error:
                with suppress(ShardwellError):  # it may only have been deleted meanwhile
                    now = await in_thread(library.read, contents.store, contents.name)
                    if now.save_id == contents.manifest.save_id:
                        _log.error("%s", error)
                        on_failure(error.code)

    async def _sweep(self, store: Store, name: str) -> None:
        now, names = asyncio.get_running_loop().time(), [name]
        if now - self._swept_at > _SWEEP_EVERY_S:
            self._swept_at, names = now, await in_thread(library.names, store)
        with suppress(CheckpointError):  # the save itself will say what is wrong with the store
            await in_thread(library.sweep, store, names)


def assemble(
    request: requests.Save,
    order: SavePart,
    tables: dict[str, TableStats],
    origins: dict[str, tuple[str, str]],
    parts: list[SavedPieces],
    base: Contents | None,
) -> Manifest:
    """A shard that knew its changes goes on from its layers in the base."""
    layers = [*base.manifest.layers, base.manifest.as_layer(base.name)] if base else []
    starts: dict[str, list[int]] = {}
    for table in order.bases:
        assert base is not None
        before = base.manifest.tables[_bare(table)].since or [len(layers) - 1] * len(parts)
        pairs = zip(before, parts, strict=True)
        starts[table] = [n if part.tables[table].is_change else len(layers) for n, part in pairs]
    first = min((min(each) for each in starts.values()), default=len(layers))
    saved = {}
    for table, stats in tables.items():
        own = [part.tables[table] for part in parts]
        changes = [each for each in own if each.is_change]
        pieces = [piece for each in own for piece in each.pieces]
        earlier_rows = base.manifest.tables[_bare(table)].stored_rows if base and changes else 0
        saved[_bare(table)] = SavedTable(
            spec=stats.spec.changed({"name": _bare(table)}),
            optimizer=stats.optimizer,
            pieces=pieces,
            decays=_decays_of(table, changes),
            covers=sorted(set.intersection(*(set(each.covers) for each in own))),
            live_rows=sum(each.rows for each in own),
            origin=origins[table][0],
            stamp=origins[table][1],
            since=[start - first for start in starts[table]] if changes else [],
            stored_rows=earlier_rows + sum(piece.rows for piece in pieces),
        )
    return Manifest(
        save_id=order.save_id,
        created=datetime.now(UTC),
        shards=len(parts),
        tables=saved,
        metadata=request.metadata,
        base=base.name if base else None,
        root=(base.manifest.root or base.name) if base else None,
        layers=layers[first:],
        ancestors=_ancestors(base, layers[first:]) if base else [],
        attachments=request.attachments,
    )


def _ancestors(base: Contents, layers: list[Layer]) -> list[str]:
    """A follower of any of them needs these, once the checkpoints in between are deleted."""
    before = base.manifest
    line = [*before.ancestors, *(each.name for each in before.layers), before.base]
    named = {base.name, before.root, *(each.name for each in layers)}
    names = [name for name in dict.fromkeys(line) if name and name not in named]
    old, recent = names[:-_ANCESTORS_ALWAYS], names[-_ANCESTORS_ALWAYS:]
    stored = set(library.names(base.store) if old else ())
    return [*(name for name in old if name in stored), *recent]


def _put(contents: Contents, version: int, is_replacing: bool) -> None:
    """A channel may have come to need the earlier one during a long save."""
    store, name = contents.store, contents.name
    with channels.unprotected(store, name, "replaced") if is_replacing else nullcontext():
        library.put(store, name, contents.manifest, version)


def _base(store: Store, name: str) -> Contents | None:
    """A base that is damaged must not stop saves. They are whole instead."""
    try:
        return Contents.of(store, name)
    except CheckpointError as error:
        if error.code != "checkpoint_damaged":
            raise
        _log.warning("%s. The save over it is whole", error)
        return None


def _bare(table: str) -> str:
    """A checkpoint's tables have no namespace, so that any namespace can load it."""
    return split_name(table)[0]


def _extendable(base: Manifest, catalog: Catalog) -> dict[str, str]:
    """By table, the base's id. A long line of changes would be slower to load than the table."""
    return {
        table: base.save_id
        for table, saved in base.tables.items()
        if len(catalog.shards) == base.shards
        and len(base.layers) - min(saved.since, default=len(base.layers)) < _LAYERS_MAX
        and saved.stored_rows <= 4 * saved.rows + _ROWS_ALWAYS
    }


def _decays_of(table: str, changes: list[SavedPart]) -> list[float]:
    if any(each.decays != changes[0].decays for each in changes):
        detail = f"a shrink of table {table!r} has reached only some shards: save it with no base"
        raise CheckpointError(detail, "store_failed")
    return changes[0].decays if changes else []


def _require_pieces(contents: Contents) -> None:
    manifest = contents.manifest
    if piece := contents.absent_piece(contents.folder, [*manifest.pieces, *manifest.attached]):
        raise CheckpointError(
            f"checkpoint {contents.name!r} was not saved: shard 0 cannot see the piece {piece}. "
            "All shards must share one checkpoint store",
            "store_failed",
        )
