"""One shard's rows into a checkpoint's pieces, and back, a piece at a time."""

import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any

import numpy as np

from shardwell.protocol import frames, shard_requests
from shardwell.protocol.chunks import CHUNK_BYTES, Chunk
from shardwell.protocol.counts import Counts
from shardwell.protocol.errors import CheckpointError, InvalidInputError
from shardwell.protocol.layout import Layout, Place
from shardwell.protocol.replies import Piece, SavedPart, SavedPieces
from shardwell.runtime import buffers
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints.contents import Contents, Written
from shardwell_server.checkpoints.manifest import checksum, damaged
from shardwell_server.log.journal import Journal
from shardwell_server.stores.store import Store
from shardwell_server.tables.table import STEP_ROWS, Since, Table, ranges_from

KEYS_PER_RECORD = 1 << 17  # placing a piece of narrow rows at once takes several times its size


async def save(journal: Journal, store: Store, request: shard_requests.SavePart) -> SavedPieces:
    """All tables as they are at one instant. Other requests run between pieces."""
    folder, number = f"{request.name}/{request.save_id}", journal.shard.place.shard

    def write(file: str, arrays: dict[str, Any]) -> Piece:
        parts = frames.encode(arrays)
        store.put(f"{folder}/{file}", parts)
        return Piece(
            file,
            number,
            arrays["keys"].size,
            sum(map(len, parts)),
            checksum(parts),
            len(arrays) == 1,
        )

    # A primary that was replaced may still be writing its own pieces of this save.
    shard, cuts, attempt = journal.shard, {}, secrets.token_hex(4)
    async with journal.frozen():
        tables = {name: shard.find(name, generation) for name, generation in request.tables.items()}
        for name, table in tables.items():
            base = request.bases.get(name)
            frozen = table.freeze(journal.scratch, base, request.save_id, request.takes_decays)
            chunks = shard.take_steps("save", table, frozen.steps)
            since = frozen.since or Since([], [], [])
            part = SavedPart([], frozen.keys_held, bool(frozen.since), since.decays, since.saves)
            cuts[name] = part, np.concatenate([np.empty(0, np.uint64), *since.deleted]), chunks
    for position, (part, deleted, chunks) in enumerate(cuts.values()):
        stem, pieces = f"table{position}-shard{number}-{attempt}", part.pieces
        for start in range(0, deleted.size, CHUNK_BYTES // 8):
            keys = {"keys": deleted[start : start + CHUNK_BYTES // 8]}
            pieces.append(await in_thread(write, f"{stem}-{len(pieces)}.rows", keys))
        async for chunk in chunks:
            arrays = {
                name: each
                for name, each in chunk._asdict().items()
                if name != "counts" or each.size
            }
            if chunk.keys.size:
                pieces.append(await in_thread(write, f"{stem}-{len(pieces)}.rows", arrays))
            del chunk, arrays
    buffers.release_idle()
    return SavedPieces({name: part for name, (part, _, _) in cuts.items()})


async def _in_records(chunk: Chunk) -> AsyncIterator[Chunk]:
    for start in range(0, chunk.keys.size, KEYS_PER_RECORD):
        yield chunk.take(slice(start, start + KEYS_PER_RECORD))


async def stage(
    journal: Journal,
    store: Store,
    request: shard_requests.StageLoad,
    in_steps: Callable[[Chunk], AsyncIterator[Chunk]] = _in_records,
) -> None:
    """Build the checkpoint's tables beside the live ones, which are not touched."""
    shard, name = journal.shard, request.name
    contents = await in_thread(Contents.of, store, name)
    manifest = contents.manifest
    if manifest.save_id != request.save_id:
        raise CheckpointError(
            f"checkpoint {name!r} is not the one that shard 0 read: it was replaced "
            "during the load, or the shards do not share one store",
            "store_failed",
        )
    sources = [plan.source for plan in request.tables]
    if strangers := [source for source in sources if source not in manifest.tables]:
        raise InvalidInputError(f"checkpoint {name!r} has no such table {strangers[0]!r}")
    await journal.commit(shard_requests.DiscardLoad())
    for plan in request.tables:
        saved = manifest.tables[plan.source]
        has_counts = saved.spec.count_columns or plan.spec.count_columns
        add = shard_requests.AddPart(
            spec=plan.spec,
            generation=request.generation,
            optimizer=plan.optimizer,
            staged=True,
            expected_rows=0 if has_counts else shard.place.layout.share_of(saved.rows),
        )
        await journal.commit(add, is_synced=False)
    for number in range(len(manifest.layers) + 1):
        save = await in_thread(contents.save_at, number, sources)
        for plan in (plan for plan in request.tables if plan.source in save.deltas):
            spec, table = manifest.tables[plan.source].spec, shard.staged[plan.spec.name]
            shape = None if spec.layout == plan.spec.layout else getattr(spec, "shape", ())
            for decay in save.deltas[plan.source].decays if table.spec.count_columns else ():
                await _decay(journal, table, decay)
            async for chunk, piece in rows_for(
                table, contents, save, plan.source, plan.weights_only, is_reshaped=bool(shape)
            ):
                try:
                    async for some in in_steps(chunk):
                        await journal.commit(
                            shard_requests.LoadRows(
                                plan.spec.name, True, *some, shape, piece.deleted
                            )
                        )
                except InvalidInputError as error:
                    raise damaged(name, f"in {piece.file}, {error}") from None
    await journal.until_safe(is_synced=True)  # or a power cut could leave a part to be committed


async def rows_for(
    table: Table,
    contents: Contents,
    save: Written,
    source: str,
    weights_only: bool,
    *,
    is_reshaped: bool = False,
) -> AsyncIterator[tuple[Chunk, Piece]]:
    """Of the pieces that one save wrote of `source`, the rows that belong in this shard's table."""
    saved_by = Layout.of_size(contents.manifest.shards)

    def read(piece: Piece) -> Chunk:
        chunk = contents.rows(save.folder, piece)
        if not is_reshaped and not (mine := table.owns(chunk.keys)).all():
            chunk = chunk.take(mine)
        return table.without_state(chunk) if weights_only and not piece.deleted else chunk

    for piece in save.deltas[source].pieces:
        if is_reshaped or table.overlaps(Place(piece.shard, saved_by)):
            yield await in_thread(read, piece), piece


async def _decay(journal: Journal, table: Table, decay: float) -> None:
    """As a shrink did. What that evicted is among the save's deleted keys."""
    address = table.spec.name, table.generation
    for positions in ranges_from(0, len(table.page(0, STEP_ROWS))):
        await journal.commit(
            shard_requests.ShrinkRange(
                *address, Counts(decay), positions.start, positions.stop, True
            )
        )
