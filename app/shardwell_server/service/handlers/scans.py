"""Handles scans: of all of this shard's rows, or of those that changed since a checkpoint.

The first page of a scan for changes lists their keys. The change feed knows them if this process
made the save, and not too long ago. Otherwise the table is compared with the checkpoint.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import InvalidInputError, NotFoundError
from shardwell.protocol.model import split_name
from shardwell.protocol.replies import ScanReply
from shardwell.protocol.requests import Scan
from shardwell.protocol.specs import DenseSpec
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import pieces
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable
from shardwell_server.service.polled_reads import PolledReads
from shardwell_server.service.turns import CHANGE_LISTS_AT_ONCE
from shardwell_server.storage.retrieval import saved_rows
from shardwell_server.storage.retrieval.saved_rows import SavedRows
from shardwell_server.storage.table import POSITIONS, Keys, Table
from shardwell_server.stores.store import CheckpointStore
from shardwell_server.wal.commit_pipeline import CommitPipeline

_LIST_IDLE_S = 60.0  # after which the next page lists the changes again
_SORT_BYTES_PER_KEY = 48

KeyFilter = Callable[[Keys], NDArray[np.bool_]]  # says which keys are in a scan's share


class _ChangeList(NamedTuple):
    """The keys that were written or deleted, in the order of their `positions`."""

    keys: Keys
    positions: NDArray[np.int64]


class ScanHandler:
    """`get_store` raises if the shard was started without a store."""

    def __init__(self, pipeline: CommitPipeline, get_store: Callable[[], CheckpointStore]) -> None:
        self._pipeline = pipeline
        self._shard = pipeline.shard
        self._get_store = get_store
        self._change_lists = PolledReads[_ChangeList](CHANGE_LISTS_AT_ONCE, _LIST_IDLE_S, 0)

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._scan, Scan)

    async def _scan(self, request: Scan, _: RequestContext) -> ScanReply:
        address = request.table, request.generation
        table = self._shard.catalog.find_for_client(*address)
        if request.cursor >= POSITIONS:
            raise InvalidInputError(f"{request.cursor} is not a cursor that a scan has returned")
        share = [POSITIONS * rank // request.size for rank in (request.rank, request.rank + 1)]
        remaining = range(max(request.cursor, share[0]), share[1])
        if request.since is not None:
            return await self._scan_changes(request, request.since, table, remaining)
        stop = min(table.page(remaining.start, request.rows).stop, remaining.stop)
        async with table.prefetched(positions := range(remaining.start, stop)):
            chunks = await self._shard.read(
                "scan", *address, lambda table: table.chunks_at(positions, state=request.state)
            )
        return _page(request, chunks, stop if stop < remaining.stop else None)

    async def _scan_changes(
        self, request: Scan, since: str, table: Table, remaining: range
    ) -> ScanReply:
        address = request.table, request.generation
        read_id = *address, since, request.rank, request.size, request.read_id, table.place
        listing = partial(self._list_changes, table, since, remaining)
        changes = await self._change_lists.poll(read_id, listing, 0)  # it reserves its own memory
        start = int(changes.positions.searchsorted(remaining.start))
        stop = min(start + table.page_rows(request.rows), changes.keys.size)
        if start < stop:  # keys of one position must be on one page
            stop = int(changes.positions.searchsorted(changes.positions[stop - 1], "right"))
        keys = changes.keys[start:stop]
        chunks, deleted = await self._shard.read(
            "scan", *address, lambda table: table.chunks_of(keys)
        )
        # A listed key that waits for admission has lost its row, and was then seen again.
        waiting = [chunk.keys for chunk in chunks if not chunk.weights.shape[1]]
        chunks = [chunk for chunk in chunks if chunk.weights.shape[1]]
        if is_last := stop == changes.keys.size:
            self._change_lists.release(read_id)
        cursor = None if is_last else int(changes.positions[stop])
        return _page(request, chunks, cursor, np.concatenate([deleted, *waiting]))

    async def _list_changes(self, table: Table, since: str, positions: range) -> _ChangeList:
        reader = await in_thread(CheckpointReader.of, self._get_store(), since)
        manifest, name = reader.manifest, split_name(table.spec.name).bare
        if isinstance(table.spec, DenseSpec):
            raise InvalidInputError(f"table {name!r} is dense: it has no keys")
        if name not in manifest.tables:
            detail = f"checkpoint {split_name(since).bare!r} has no table {name!r}"
            raise NotFoundError(detail, "table_not_found")
        if (layout := manifest.tables[name].spec.layout) != table.spec.layout:
            detail = f"table {name!r} is {table.spec.layout}, and in that checkpoint {layout}"
            raise InvalidInputError(f"{detail}: scan it in full")

        def in_share(keys: Keys) -> NDArray[np.bool_]:
            found = table.positions_of(keys)
            return (positions.start <= found) & (found < positions.stop) & table.owns(keys)

        async with self._shard.catalog.locked(table):
            # A shard's feed lacks the deletions of the keys that a resize has given it.
            is_resized = (
                table.foreign_rows is not None or manifest.shards != table.place.layout.count
            )
            base = None if is_resized else manifest.save_id
            snapshot = table.snapshot(self._pipeline.scratch_dir, base)
        chunks = self._shard.run_steps("scan", table, snapshot.steps)
        if snapshot.since is not None:
            parts = [chunk.keys async for chunk in chunks if chunk.weights.size]
            parts += snapshot.since.deleted
        else:
            saved = manifest.tables[name]
            key_count = table.place.layout.share_of(max(saved.rows, saved.stored_rows))
            key_count = (key_count + table.key_count) * len(positions) // POSITIONS
            with self._shard.reserved_for_read(saved_rows.BYTES_PER_KEY * key_count):
                rows, parts = await _read_saved_rows(table, reader, name, in_share), []
                async for chunk in chunks:
                    if chunk.weights.size:
                        parts.append(await in_thread(_differing, rows, chunk, in_share))
                parts.append(rows.unseen())
        with self._shard.reserved_for_read(_SORT_BYTES_PER_KEY * sum(map(len, parts))):
            return await in_thread(_in_scan_order, table, parts, in_share)


async def _read_saved_rows(
    table: Table, reader: CheckpointReader, name: str, in_share: KeyFilter
) -> SavedRows:
    def add(chunk: Chunk) -> None:
        chunk = chunk.take(in_share(chunk.keys))
        rows.add(
            chunk.keys, table.as_stored(chunk.weights) if chunk.weights.size else chunk.weights
        )

    rows = SavedRows()
    for number in range(len(reader.manifest.layers) + 1):
        if name in (save := await in_thread(reader.save_at, number, [name])).deltas:
            async for chunk, _ in pieces.rows_for(table, reader, save, name, True):
                await in_thread(add, chunk)
    await in_thread(rows.finish)
    return rows


def _differing(rows: SavedRows, chunk: Chunk, in_share: KeyFilter) -> Keys:
    is_selected = in_share(chunk.keys)
    return rows.differing(chunk.keys[is_selected], chunk.weights[is_selected])


def _in_scan_order(table: Table, parts: list[Keys], in_share: KeyFilter) -> _ChangeList:
    keys = np.concatenate([np.empty(0, np.uint64), *parts])
    keys = np.unique(keys[in_share(keys)])
    positions = table.positions_of(keys)
    order = positions.argsort()
    return _ChangeList(keys[order], positions[order])


def _page(
    request: Scan, chunks: list[Chunk], cursor: int | None, deleted: Keys | None = None
) -> ScanReply:
    if request.keys_only:
        chunks = [
            chunk._replace(weights=chunk.weights[:, :0])
            for chunk in chunks
            if chunk.weights.shape[1]
        ]
    if not request.state:
        chunks = [chunk._replace(state=chunk.state[:, :0]) for chunk in chunks]
    arrays = {
        f"{number}.{name}": array
        for number, chunk in enumerate(chunks)
        for name, array in chunk._asdict().items()
    }
    return ScanReply(cursor, arrays, deleted)
