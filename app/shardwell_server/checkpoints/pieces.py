"""One shard's rows into a checkpoint's pieces, and back, a piece at a time."""

import secrets
from typing import Any

import numpy as np

from shardwell.protocol import frames, shard_requests
from shardwell.protocol.chunks import CHUNK_BYTES, Chunk
from shardwell.protocol.errors import CheckpointError, InvalidInputError
from shardwell.protocol.layout import Layout, Place
from shardwell.protocol.replies import Checkpoint, Piece, SavedPart, SavedPieces
from shardwell.runtime import buffers
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import library
from shardwell_server.checkpoints.manifest import Manifest, checksum, damaged
from shardwell_server.log.journal import Journal
from shardwell_server.stores.store import Store
from shardwell_server.tables.table import Table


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
            frozen = table.freeze(journal.scratch, request.bases.get(name), request.save_id)
            chunks = shard.take_steps("save", table, frozen.steps)
            cuts[name] = SavedPart([], frozen.keys_held, frozen.is_change), frozen.deleted, chunks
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


async def stage(journal: Journal, store: Store, request: shard_requests.StageLoad) -> None:
    """Build the checkpoint's tables beside the live ones, which are not touched."""
    shard, name = journal.shard, request.name
    manifest = await in_thread(library.read, store, name)
    if manifest.save_id != request.save_id:
        raise CheckpointError(
            f"checkpoint {name!r} is not the one that shard 0 read: it was replaced "
            "during the load, or the shards do not share one store",
            "store_failed",
        )
    if strangers := [plan.source for plan in request.tables if plan.source not in manifest.tables]:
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
        await journal.commit(add)
        shape = None if saved.spec.layout == plan.spec.layout else getattr(saved.spec, "shape", ())
        table = shard.staged[plan.spec.name]
        await take_in(journal, store, name, manifest, saved.pieces, table, plan.weights_only, shape)


async def take_in(
    journal: Journal,
    store: Store,
    name: str,
    manifest: Manifest,
    pieces: list[Piece],
    table: Table,
    weights_only: bool,
    shape: tuple[int, ...] | None = None,
) -> None:
    """Apply those of the pieces' rows that belong in this shard's table, live or staged."""
    is_staged = table is journal.shard.staged.get(table.spec.name)
    saved_by = Layout.of_size(manifest.shards)

    def record(piece: Piece) -> shard_requests.LoadRows:
        chunk = read_piece(store, name, manifest, piece)
        if not shape and not (mine := table.owns(chunk.keys)).all():
            chunk = chunk.take(mine)
        chunk = table.without_state(chunk) if weights_only and not piece.deleted else chunk
        return shard_requests.LoadRows(table.spec.name, is_staged, *chunk, shape, piece.deleted)

    for piece in pieces:
        if shape or table.overlaps(Place(piece.shard, saved_by)):
            try:
                await journal.commit(await in_thread(record, piece))
            except InvalidInputError as error:
                raise damaged(name, f"in {piece.file}, {error}") from None


def verify(store: Store, name: str) -> Checkpoint:
    manifest = library.read(store, name)
    for piece in manifest.pieces:
        read_piece(store, name, manifest, piece)
    return manifest.summary(name)


def read_piece(store: Store, name: str, manifest: Manifest, piece: Piece) -> Chunk:
    content = store.get(f"{manifest.folder_of(name, piece)}/{piece.file}")
    file = "/".join([*(piece.folder or ()), piece.file])
    if content is None:
        raise damaged(name, f"{file} is missing")
    if checksum([content]) != piece.checksum:
        raise damaged(name, f"{file} does not match its checksum")
    try:
        arrays = {each: np.asarray(array) for each, array in frames.decode(content).items()}
        if piece.deleted:
            arrays["weights"] = np.empty((arrays["keys"].size, 0), np.float32)
        return Chunk.of(**arrays)
    except (InvalidInputError, TypeError, KeyError) as error:
        raise damaged(name, f"{file} cannot be read: {error}") from None
