"""Works out the writes that bring a served table to a checkpoint, without loading a second copy.

Usually these are the incremental saves since the served one. A new base has them too, as its
`update`. If no saves lead there, as after the training cluster has restarted, the table is compared
with the checkpoint's full rows.
"""

from collections.abc import AsyncIterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.protocol.specs import DenseSpec
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import pieces, repository
from shardwell_server.checkpoints.manifest import TableDelta
from shardwell_server.checkpoints.reader import CheckpointReader, SaveLayer
from shardwell_server.storage.table import STEP_ROWS, Keys, Table, ranges_from

_LAYERS_SEARCHED_MAX = 16  # for one that covers the served save
_BASES_CROSSED_MAX = 4
_DIFFERING_SHARE_MAX = 1 / 3  # beyond it, the new and old values take more memory than a copy
_SNAPSHOT_BYTES_PER_KEY = 48  # besides its weights: two copies of the key, and two index slots
_EMPTY_SNAPSHOT_BYTES = 160 << 10  # mostly its two indexes

Changes = AsyncIterator[Chunk]  # rows to write; a chunk without weights has keys to delete


class Layers:
    """Reads a checkpoint's layers for one table at a time, but each layer's index only once."""

    def __init__(self, source: CheckpointReader) -> None:
        self.source = source
        self._read = cache(partial(source.save_at, tables=source.manifest.tables))

    def save_at(self, number: int, table: str) -> SaveLayer:
        folder, deltas = self._read(number)
        return SaveLayer(folder, {table: deltas[table]})

    def saves_from(self, first: int, table: str) -> list[SaveLayer]:
        numbers = range(first, len(self.source.manifest.layers) + 1)
        return [self.save_at(number, table) for number in numbers]


class TableUpdate(NamedTuple):
    """A plan to update `live` to the `source`'s `table`: write `chunks`, and then the `saves`."""

    live: Table
    source: CheckpointReader
    table: str
    chunks: list[Chunk]
    saves: list[SaveLayer]

    @property
    def is_empty(self) -> bool:
        return not (self.chunks or any(save.pieces for save in self.saves))

    @property
    def expected_keys(self) -> int:
        saved_rows = sum(piece.rows for save in self.saves for piece in save.pieces)
        return self._chunk_rows + self.live.place.layout.share_of(saved_rows)

    @property
    def snapshot_bytes(self) -> int:
        """The most memory that one version needs for the old values that it still serves."""
        if self.is_empty or isinstance(self.live.spec, DenseSpec):  # which is copied instead
            return 0
        saved_by = ShardLayout.of_size(self.source.manifest.shards)
        preserved_rows_max = 2 * self._chunk_rows + sum(
            piece.rows * (2 if piece.deleted else 1)  # a delete also moves another row
            for save in self.saves
            for piece in save.pieces
            if self.live.overlaps(ShardPlace(piece.shard, saved_by))
        )
        size_bytes = preserved_rows_max * (4 * self.live.spec.dim + _SNAPSHOT_BYTES_PER_KEY)
        return size_bytes + _EMPTY_SNAPSHOT_BYTES

    async def changes(self) -> Changes:
        """Yield the deletions and weights for this shard, oldest first. Call it only once."""
        while self.chunks:
            yield self.chunks.pop()
        for save in self.saves:
            async for chunk in _served_rows(self.live, self.source, save, self.table):
                yield chunk

    @property
    def _chunk_rows(self) -> int:
        return sum(chunk.keys.size for chunk in self.chunks)


async def from_saves(
    live: Table, table: str, layers: Layers, served_save: str
) -> TableUpdate | None:
    """Plan an update by the saves since `served_save`, or return None if none lead from there."""
    saves = await in_thread(_saves_after, layers, table, served_save, _BASES_CROSSED_MAX)
    return None if saves is None else TableUpdate(live, layers.source, table, [], saves)


async def by_comparison(live: Table, table: str, layers: Layers) -> TableUpdate | None:
    """Plan an update by reading the table's full rows, or return None if too many differ.

    The table must be sparse, and nothing may write to it meanwhile.
    """
    source, since = layers.source, layers.source.starts_of(table)
    saved = source.manifest.tables[table]
    # An increment of format 1, or a copy of one, lists replaced and deleted rows as its own.
    if not saved.since and saved.rows != sum(piece.rows for piece in saved.pieces):
        return None
    full, later = list[SaveLayer](), list[SaveLayer]()
    for number, save in enumerate(
        await in_thread(layers.saves_from, min(since), table), min(since)
    ):
        for saves, is_full in ((full, True), (later, False)):
            chosen = [piece for piece in save.pieces if (since[piece.shard] == number) == is_full]
            saves.append(SaveLayer(save.folder, {table: TableDelta(chosen)}))

    update = TableUpdate(live, source, table, [], later)
    keys_left = _DIFFERING_SHARE_MAX * live.key_count - update.expected_keys
    common_keys, common_count = np.empty(live.key_count, np.uint64), 0
    for save in full:
        async for chunk in _served_rows(live, source, save, table):
            differing, keys = await in_thread(_compare, live, chunk)
            keys_left -= differing.keys.size
            if keys_left < 0:
                return None
            common_keys[common_count : common_count + keys.size] = keys
            common_count += keys.size
            update.chunks.extend([differing] if differing.keys.size else [])
    if live.key_count - common_count > keys_left:
        return None
    if common_count < live.key_count:
        update.chunks.append(
            await in_thread(_deletion_of_all_but, live, common_keys[:common_count])
        )
    return update


def _saves_after(
    layers: Layers, table: str, served_save: str, bases_max: int
) -> list[SaveLayer] | None:
    """Return the changes that a table at `served_save` lacks, or None if they are not stored."""
    store, manifest = layers.source.store, layers.source.manifest
    ids, since = [layer.save_id for layer in manifest.layers], manifest.tables[table].since
    start = max(since, default=len(ids))  # some shard saved all its rows there
    if served_save in [*ids[start:], manifest.save_id]:
        return layers.saves_from([*ids, manifest.save_id].index(served_save) + 1, table)
    for number in range(len(ids), max(start, len(ids) - _LAYERS_SEARCHED_MAX - 1), -1):
        if served_save in layers.save_at(number, table).deltas[table].covers:
            return layers.saves_from(number, table)

    folder, deltas = layers.save_at(start, table)
    if (update := deltas[table].update) is None:
        return None
    earlier: list[SaveLayer] | None = []
    if served_save not in update.covers:
        base = repository.read_if_intact(store, update.base) if update.base and bases_max else None
        if not (update.base and base and base.save_id in update.covers and table in base.tables):
            return None
        base_layers = Layers(CheckpointReader(store, update.base, base))
        earlier = _saves_after(base_layers, table, served_save, bases_max - 1)
    if earlier is None:
        return None
    crossing = SaveLayer(folder, {table: TableDelta(update.pieces)})
    return [*earlier, crossing, *layers.saves_from(start + 1, table)]


async def _served_rows(
    live: Table, source: CheckpointReader, save: SaveLayer, table: str
) -> Changes:
    """Yield one save's rows for this shard, with only their weights, or else its deleted keys."""
    async for chunk, piece in pieces.rows_for(live, source, save, table, True):
        if chunk.keys.size and (piece.deleted or chunk.weights.shape[1]):
            yield chunk


def _compare(live: Table, chunk: Chunk) -> tuple[Chunk, Keys]:
    """Return the chunk's rows that the table lacks or has otherwise, and the keys that it has."""
    (held,), absent_keys = live.chunks_of(chunk.keys)
    differs = np.isin(chunk.keys, absent_keys)
    saved_bits = live.as_stored(chunk.weights[~differs]).view(np.uint32)
    differs[~differs] = (saved_bits != held.weights.view(np.uint32)).any(axis=1)
    return chunk.take(differs), held.keys


def _deletion_of_all_but(live: Table, kept_keys: Keys) -> Chunk:
    kept_keys.sort()
    deleted = []
    for positions in ranges_from(0, len(live.page(0, STEP_ROWS))):
        for chunk in live.chunks_at(positions, state=False):
            keys = np.sort(chunk.keys)
            nearest = np.searchsorted(kept_keys, keys).clip(max=kept_keys.size - 1)
            deleted.append(keys[kept_keys[nearest] != keys])
    keys = np.concatenate(deleted)
    return Chunk.of(keys, np.empty((keys.size, 0), np.float32))
