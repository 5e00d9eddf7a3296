"""One shard's rows into a checkpoint's pieces, and back, a piece at a time."""

from functools import partial

import numpy as np

from shardwell.protocol import frames
from shardwell.protocol.errors import CheckpointError, InvalidInputError
from shardwell.protocol.placement import Place
from shardwell.protocol.replies import Piece, SavedPieces
from shardwell.protocol.requests import SavePart, StageLoad, TableLoad
from shardwell.runtime import buffers
from shardwell.runtime.threads import in_thread
from shardwell_server.guarded_table import LARGE
from shardwell_server.shard import Shard
from shardwell_server.storage import checkpoints
from shardwell_server.storage.manifest import Manifest, checksum, damaged
from shardwell_server.storage.store import Store
from shardwell_server.tables import make_table
from shardwell_server.tables.table import Chunk, Table


async def save(shard: Shard, store: Store, request: SavePart) -> SavedPieces:
    """Other requests run between pieces. Each row is saved whole, as some update left it."""
    folder, number = f"{request.name}/{request.save_id}", shard.place.shard

    def write(file: str, chunk: Chunk) -> Piece:
        parts = frames.encode(chunk._asdict())
        store.put(f"{folder}/{file}", parts)
        return Piece(file, number, chunk.keys.size, sum(map(len, parts)), checksum(parts))

    saved: dict[str, list[Piece]] = {}
    for position, (name, generation) in enumerate(request.tables.items()):
        guard = shard.find(name, generation)
        saved[name] = []
        for count, rows in enumerate(guard.table.chunks()):
            chunk = await guard.run(
                "save", LARGE, partial(Table.copy_chunk, rows=rows), patient=True
            )
            file = f"table{position}-shard{number}-{count}.rows"
            saved[name].append(await in_thread(write, file, chunk))
            del chunk
    buffers.release_idle()
    return SavedPieces(saved)


async def stage(shard: Shard, store: Store, request: StageLoad) -> None:
    """Build the checkpoint's tables beside the live ones, which are not touched."""
    await shard.discard_staged()
    manifest = await in_thread(checkpoints.read, store, request.name)
    if manifest.save_id != request.save_id:
        raise CheckpointError(
            f"checkpoint {request.name!r} is not the one that shard 0 read: it was replaced "
            "during the load, or the shards do not share one store",
            "store_failed",
        )
    tables = [
        await in_thread(_read_table, store, request, manifest, plan, shard)
        for plan in request.tables
    ]
    if request.merge:  # which copies them, and must not run out half way
        shard.memory.claim_for_rows(sum(table.store.nbytes for table in tables))
    shard.stage(request.generation, tables)


def _read_table(
    store: Store, request: StageLoad, manifest: Manifest, plan: TableLoad, shard: Shard
) -> Table:
    saved = manifest.tables.get(plan.source)
    if saved is None or saved.spec.layout != plan.spec.layout:
        raise InvalidInputError(f"checkpoint {request.name!r} has no such table {plan.source!r}")
    place, claim = shard.place, shard.memory.claim_for_load
    table = make_table(plan.spec, plan.optimizer, request.generation, place, claim)
    pieces = [each for each in saved.pieces if table.overlaps(Place(each.shard, manifest.shards))]
    expected = min(sum(each.rows for each in pieces), saved.rows // place.shards)
    if not table.store.count:
        table.store.expect(expected)
    for piece in pieces:
        chunk = _read_piece(store, request, piece)
        if plan.weights_only:
            chunk = chunk._replace(state=np.empty((piece.rows, 0), np.float32))
        state_columns = 0 if plan.weights_only else table.state_columns
        if [(each.dtype.name, each.shape) for each in chunk] != [
            ("uint64", (piece.rows,)),
            ("float32", (piece.rows, table.dim)),
            ("float32", (piece.rows, state_columns)),
        ]:
            raise damaged(request.name, f"{piece.file} does not fit table {plan.source!r}")
        table.restore(chunk)
    return table


def _read_piece(store: Store, request: StageLoad, piece: Piece) -> Chunk:
    content = store.get(f"{request.name}/{request.save_id}/{piece.file}")
    if content is None:
        raise damaged(request.name, f"{piece.file} is missing")
    if checksum([content]) != piece.checksum:
        raise damaged(request.name, f"{piece.file} does not match its checksum")
    try:
        return Chunk(**{name: np.asarray(each) for name, each in frames.decode(content).items()})
    except (InvalidInputError, TypeError) as error:
        raise damaged(request.name, f"{piece.file} cannot be read: {error}") from None
