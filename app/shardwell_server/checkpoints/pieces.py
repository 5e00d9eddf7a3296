"""Saves one shard's rows as a checkpoint's pieces, and loads them back.

Both directions work on one piece at a time, which bounds their memory and lets other requests run.
"""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

import numpy as np

from shardwell.protocol import frames, shard_requests
from shardwell.protocol.chunks import CHUNK_BYTES, Chunk
from shardwell.protocol.counts import Counts
from shardwell.protocol.errors import CheckpointError, ClusterError, InvalidInputError
from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.protocol.replies import Piece, SavedPart, SavedPieces
from shardwell.protocol.spec_changes import row_contents
from shardwell.runtime import buffers
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import non_finite
from shardwell_server.checkpoints.manifest import checksum, damaged
from shardwell_server.checkpoints.reader import CheckpointReader, SaveLayer
from shardwell_server.shard.record_handlers import is_being_merged
from shardwell_server.storage.table import STEP_ROWS, ChangesSinceSave, Table, ranges_from
from shardwell_server.stores.store import CheckpointStore
from shardwell_server.wal.commit_pipeline import CommitPipeline

KEYS_PER_RECORD = 1 << 17  # inserting a full piece of narrow rows needs several times its size
_UPDATE_SHARE_MAX = 0.25  # of the rows, for the update beside a save that has no usable base


class _Content(NamedTuple):
    """What a save writes for one table, from a snapshot of it."""

    key_count: int
    since: ChangesSinceSave | None
    chunks: AsyncIterator[Chunk]


async def save(
    pipeline: CommitPipeline,
    store: CheckpointStore,
    request: shard_requests.SavePart,
    recall: AbstractAsyncContextManager[None],
) -> SavedPieces:
    """Write this shard's pieces, from a snapshot of all the tables at one instant.

    Writes are blocked only while the snapshot is taken. `recall` surrounds that moment.
    """
    shard, folder = pipeline.shard, f"{request.name}/{request.save_id}"
    snapshots = {}
    async with recall, pipeline.block_writes():
        tables = {
            name: shard.catalog.find(name, generation)
            for name, generation in request.tables.items()
        }
        for name, table in tables.items():
            if is_being_merged(shard, name):
                detail = f"a merge into table {name!r} has not finished. Load the table, or drop it"
                raise ClusterError(detail, "shards_disagree").with_table(name)
            # The update comes first, because the other snapshot becomes the table's last save.
            update = _snapshot_update(pipeline, table, request)
            snapshots[name] = update, _snapshot_rows(pipeline, table, request)

    # File names are unique to this attempt, because a primary that was replaced may still be
    # writing its pieces of the same save.
    attempt, number, parts = secrets.token_hex(4), shard.place.shard, {}
    for position, (name, (update, content)) in enumerate(snapshots.items()):
        stem = f"{folder}/table{position}-shard{number}-{attempt}"
        since, update_pieces = content.since or ChangesSinceSave([], [], []), None
        if update is not None and update.since is not None:
            update_pieces = await _write_pieces(store, stem, ".update", number, update)
            since = since._replace(saves=update.since.saves)
        pieces = await _write_pieces(store, stem, ".rows", number, content)
        rows = content.key_count if content.since else sum(piece.rows for piece in pieces)
        parts[name] = SavedPart(
            pieces, rows, bool(content.since), since.decays, since.saves, update_pieces
        )
    buffers.release_idle()
    return SavedPieces(parts)


def encode_piece(
    file: str, shard: int, chunk: Chunk, *, is_deleted: bool = False
) -> tuple[Piece, list[memoryview]]:
    """Return a piece with these rows, or with only their keys as deleted ones, and its content."""
    names = ["keys"] if is_deleted else ["keys", "weights", "state"]
    names += ["counts"] if chunk.counts.size else []
    parts = frames.encode({name: getattr(chunk, name) for name in names})
    size_bytes, bad_rows = sum(map(len, parts)), int(non_finite.row_mask(chunk.weights).sum())
    piece = Piece(
        file, shard, chunk.keys.size, size_bytes, checksum(parts), is_deleted, non_finite=bad_rows
    )
    return piece, parts


def _snapshot_rows(
    pipeline: CommitPipeline, table: Table, request: shard_requests.SavePart
) -> _Content:
    """Snapshot the changes since the table's base, or all its rows if those are unknown.

    During a resize, a table also holds rows of other shards. It is then saved in full, so that its
    own rows can be counted.
    """
    shard, base = pipeline.shard, request.bases.get(table.spec.name)
    if table.foreign_rows is None:
        snapshot = table.snapshot(pipeline.scratch_dir, base, request.save_id)
        chunks = shard.run_steps("save", table, snapshot.steps)
    else:
        snapshot = table.snapshot(pipeline.scratch_dir)
        chunks = shard.run_steps("save", table, snapshot.steps)
        chunks = _owned_rows(chunks, shard.place, table.blocks)
    return _Content(snapshot.key_count, snapshot.since, chunks)


def _snapshot_update(
    pipeline: CommitPipeline, table: Table, request: shard_requests.SavePart
) -> _Content | None:
    """For a table that will be saved in full, snapshot the weights that a serving shard lacks.

    Those changed since the base that was asked for, or else since the last save if they are few.
    """
    name, feed = table.spec.name, table.feed
    if table.foreign_rows is not None or feed.knows(request.bases.get(name)):
        return None
    base = request.rebased.get(name)
    if not feed.knows(base):
        base = feed.last_save_within(_UPDATE_SHARE_MAX * table.key_count)
    if base is None:
        return None
    key_count, since, steps = table.snapshot(pipeline.scratch_dir, base)
    assert since is not None
    chunks = _weights_only(pipeline.shard.run_steps("save", table, steps))
    return _Content(key_count, since._replace(saves=[base, *since.saves]), chunks)


async def _write_pieces(
    store: CheckpointStore, stem: str, suffix: str, shard: int, content: _Content
) -> list[Piece]:
    """Write the deleted keys and then the rows, as files that are numbered after `stem`."""
    pieces: list[Piece] = []

    def write(chunk: Chunk, is_deleted: bool) -> None:
        key = f"{stem}-{len(pieces)}{suffix}"
        piece, parts = encode_piece(key.rpartition("/")[2], shard, chunk, is_deleted=is_deleted)
        store.put(key, parts)
        pieces.append(piece)

    batches = content.since.deleted if content.since else []
    deleted = np.concatenate([np.empty(0, np.uint64), *batches])
    for start in range(0, deleted.size, CHUNK_BYTES // 8):
        keys = deleted[start : start + CHUNK_BYTES // 8]
        await in_thread(write, Chunk.of(keys, np.empty((keys.size, 0), np.float32)), True)
    async for chunk in content.chunks:
        if chunk.keys.size:
            await in_thread(write, chunk, False)
        del chunk
    return pieces


async def _weights_only(chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
    async for chunk in chunks:
        yield Chunk.of(chunk.keys, chunk.weights)


async def _owned_rows(
    chunks: AsyncIterator[Chunk], place: ShardPlace, blocks: int
) -> AsyncIterator[Chunk]:
    async for chunk in chunks:
        yield await in_thread(lambda rows: rows.take(place.owns(rows.keys, blocks)), chunk)


async def _split_into_records(chunk: Chunk) -> AsyncIterator[Chunk]:
    for start in range(0, chunk.keys.size, KEYS_PER_RECORD):
        yield chunk.take(slice(start, start + KEYS_PER_RECORD))


async def stage(
    pipeline: CommitPipeline,
    store: CheckpointStore,
    request: shard_requests.StageLoad,
    in_steps: Callable[[Chunk], AsyncIterator[Chunk]] = _split_into_records,
) -> None:
    """Prepare a load: build the checkpoint's tables beside the live ones, which are untouched.

    `in_steps` splits each chunk of rows into the batches that become log records.
    """
    shard, name = pipeline.shard, request.name
    reader = await in_thread(CheckpointReader.of, store, name)
    manifest = reader.manifest
    if manifest.save_id != request.save_id:
        raise CheckpointError(
            f"checkpoint {name!r} is not the one that shard 0 read: it was replaced "
            "during the load, or the shards do not share one store",
            "store_failed",
        )
    sources = [table_load.source for table_load in request.tables]
    if unknown := [source for source in sources if source not in manifest.tables]:
        raise InvalidInputError(f"checkpoint {name!r} has no such table {unknown[0]!r}")
    await pipeline.commit(shard_requests.DiscardLoad([load.spec.name for load in request.tables]))
    for table_load in request.tables:
        saved = manifest.tables[table_load.source]
        has_counts = saved.spec.count_columns or table_load.spec.count_columns
        add = shard_requests.AddPart(
            spec=table_load.spec,
            generation=request.generation,
            optimizer=table_load.optimizer,
            staged=True,
            expected_rows=0 if has_counts else shard.place.layout.share_of(saved.rows),
        )
        await pipeline.commit(add, is_synced=False)
    for number in range(len(manifest.layers) + 1):
        save = await in_thread(reader.save_at, number, sources)
        for table_load in (
            table_load for table_load in request.tables if table_load.source in save.deltas
        ):
            spec, table = (
                manifest.tables[table_load.source].spec,
                shard.catalog.staged[table_load.spec.name],
            )
            shape = None if spec.layout == table_load.spec.layout else getattr(spec, "shape", ())
            for decay in save.deltas[table_load.source].decays if table.spec.count_columns else ():
                await _decay(pipeline, table, decay)
            async for chunk, piece in rows_for(
                table,
                reader,
                save,
                table_load.source,
                table_load.weights_only,
                is_reshaped=bool(shape),
            ):
                try:
                    async for batch in in_steps(chunk):
                        await pipeline.commit(
                            shard_requests.LoadRows(
                                table_load.spec.name, True, *batch, shape, piece.deleted
                            )
                        )
                except InvalidInputError as error:
                    raise damaged(name, f"in {piece.file}, {error}") from None
    # Sync before replying, or after a power cut the coordinator could commit an incomplete table.
    await pipeline.wait_durable(is_synced=True)


async def rows_for(
    table: Table,
    reader: CheckpointReader,
    save: SaveLayer,
    source: str,
    weights_only: bool,
    *,
    is_reshaped: bool = False,
) -> AsyncIterator[tuple[Chunk, Piece]]:
    """Yield the rows that one save wrote for the table `source`, and that this shard owns."""
    saved_layout = ShardLayout.of_size(reader.manifest.shards)
    is_converted = row_contents(reader.manifest.tables[source].spec) != row_contents(table.spec)
    # Half precision gives an optimizer without state one word of it, which is not carried over.
    keeps_state = not weights_only and any(
        group.optimizer.initial_state(1).size for group in table.spec.weight_groups
    )

    def read(piece: Piece) -> Chunk:
        chunk = reader.read_rows(save.folder, piece)
        if not is_reshaped and not (is_owned := table.owns(chunk.keys)).all():
            chunk = chunk.take(is_owned)
        if piece.deleted or not (weights_only or is_converted):
            return chunk
        bare = table.without_state(chunk)
        return bare._replace(state=chunk.state) if keeps_state and bare.keys.size else bare

    for piece in save.deltas[source].pieces:
        if is_reshaped or table.overlaps(ShardPlace(piece.shard, saved_layout)):
            yield await in_thread(read, piece), piece


async def _decay(pipeline: CommitPipeline, table: Table, decay: float) -> None:
    """Replay a shrink's decay of the counts.

    The keys it evicted are in the save's deleted pieces.
    """
    address = table.spec.name, table.generation
    for positions in ranges_from(0, len(table.page(0, STEP_ROWS))):
        await pipeline.commit(
            shard_requests.ShrinkRange(
                *address, Counts(decay), positions.start, positions.stop, True
            )
        )
