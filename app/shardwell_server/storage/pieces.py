"""One shard's rows into a checkpoint's pieces, and back, a piece at a time."""

import numpy as np

from shardwell.protocol import frames
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.errors import CheckpointError, InvalidInputError
from shardwell.protocol.placement import Place
from shardwell.protocol.replies import Piece, SavedPieces
from shardwell.protocol.requests import SavePart, StageLoad, TableLoad
from shardwell.runtime import buffers
from shardwell.runtime.threads import in_thread
from shardwell_server.shard import Shard
from shardwell_server.storage import checkpoints
from shardwell_server.storage.manifest import Manifest, checksum, damaged
from shardwell_server.storage.store import Store
from shardwell_server.tables import make_table
from shardwell_server.tables.table import Table
from shardwell_server.tables.tier import Tier


async def save(shard: Shard, store: Store, request: SavePart) -> SavedPieces:
    """Other requests run between pieces. Each row is saved whole, as some update left it."""
    folder, number = f"{request.name}/{request.save_id}", shard.place.shard

    def write(file: str, chunk: Chunk) -> Piece:
        arrays = chunk._asdict()
        if not chunk.counts.size:
            del arrays["counts"]
        parts = frames.encode(arrays)
        store.put(f"{folder}/{file}", parts)
        return Piece(file, number, chunk.keys.size, sum(map(len, parts)), checksum(parts))

    saved: dict[str, list[Piece]] = {}
    for position, (name, generation) in enumerate(request.tables.items()):
        saved[name] = []
        async for chunk in shard.find(name, generation).walk("save", Tier.read):
            if chunk.keys.size:
                file = f"table{position}-shard{number}-{len(saved[name])}.rows"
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
    shard.stage(request.generation, tables, merge=request.merge)


def _read_table(
    store: Store, request: StageLoad, manifest: Manifest, plan: TableLoad, shard: Shard
) -> Table:
    saved = manifest.tables.get(plan.source)
    if saved is None:
        raise InvalidInputError(f"checkpoint {request.name!r} has no such table {plan.source!r}")
    shape = None if saved.spec.layout == plan.spec.layout else getattr(saved.spec, "shape", ())
    place, claim = shard.place, shard.memory.claim_for_load
    table = make_table(plan.spec, plan.optimizer, request.generation, place, claim)
    pieces = [
        each for each in saved.pieces if shape or table.overlaps(Place(each.shard, manifest.shards))
    ]
    if not table.keys_held and not (saved.spec.count_columns or plan.spec.count_columns):
        table.full.store.expect(min(sum(each.rows for each in pieces), saved.rows // place.shards))
    for piece in pieces:
        chunk = _read_piece(store, request, piece)
        try:
            table.restore(table.weights_of(chunk) if plan.weights_only else chunk, shape)
        except InvalidInputError as error:
            raise damaged(request.name, f"in {piece.file}, {error}") from None
    return table


def _read_piece(store: Store, request: StageLoad, piece: Piece) -> Chunk:
    content = store.get(f"{request.name}/{request.save_id}/{piece.file}")
    if content is None:
        raise damaged(request.name, f"{piece.file} is missing")
    if checksum([content]) != piece.checksum:
        raise damaged(request.name, f"{piece.file} does not match its checksum")
    try:
        return Chunk.of(**{name: np.asarray(each) for name, each in frames.decode(content).items()})
    except (InvalidInputError, TypeError) as error:
        raise damaged(request.name, f"{piece.file} cannot be read: {error}") from None
