"""Sparse tables that keep their cold rows on disk.

`SpilledTable` is mixed into each kind of in-memory table, and makes every segment's store an
`LsmStore`. A write first loads its keys into memory, and then runs the in-memory code, so results
are bit-identical. A read gets cold rows straight from disk without caching them, so it needs only
a read lock.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats
from shardwell.protocol.chunks import CHUNK_BYTES, Chunk
from shardwell.protocol.counts import Counts
from shardwell.protocol.layout import ShardPlace
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.replies import TablePart
from shardwell.protocol.requests import Missing, Select
from shardwell.protocol.specs import Spec
from shardwell.runtime.threads import in_thread
from shardwell_server.storage.counted import CountedTable, PaddleTable
from shardwell_server.storage.geo import GeoTable
from shardwell_server.storage.lsm.cache import CacheMiss, LsmStore, mark_referenced
from shardwell_server.storage.lsm.folder import RunFolder
from shardwell_server.storage.lsm.record import DiskRows
from shardwell_server.storage.lsm.snapshot import LsmSnapshot
from shardwell_server.storage.quantized import QuantizedTable
from shardwell_server.storage.row_table import R, Reader, RowTable
from shardwell_server.storage.rows.descriptor import KEY_WORDS
from shardwell_server.storage.rows.index import ABSENT
from shardwell_server.storage.rows.row_segment import RowSegment
from shardwell_server.storage.table import STEP_ROWS, Apply, Keys, LockFreeStep, ReserveMemory


class DiskBacking(Protocol):
    """What a spilled table needs from its shard, which has the locks and the memory budget."""

    folder: RunFolder

    def reserve_memory(self, size_bytes: int) -> None:
        """Raise unless this much memory is available, beyond what the write itself reserved."""

    def load(self, misses: Sequence[CacheMiss]) -> None:
        """Read rows into their caches, blocking on the disk.

        The caller must have held the write lock since it found the misses.
        """

    async def prefetch_keys(self, table: "SpilledTable", keys: Keys) -> None:
        """Read rows into their caches, and hold no lock while waiting for the disk."""

    def pin_blocks(
        self, table: "SpilledTable", positions: range
    ) -> AbstractAsyncContextManager[None]:
        """Hold the runs' blocks for these positions in memory, for an `async with` block."""


class SpilledTable(RowTable):
    """A sparse table on LSM stores. See `Table` for the contracts of the inherited methods."""

    in_memory_class: type[RowTable] = RowTable  # the same kind of table, without spilling

    def __init__(
        self,
        spec: Spec,
        optimizer: Optimizer,
        generation: str,
        place: ShardPlace,
        salt: int | None,
        backing: DiskBacking,
    ) -> None:
        super().__init__(
            spec, optimizer, generation, place, salt, partial(LsmStore, backing.folder)
        )
        self.caches = [
            segment.store for segment in self.segments if isinstance(segment.store, LsmStore)
        ]
        self.backing = backing

    def start(self, expected_rows: int, reserve_memory: ReserveMemory) -> None:
        """Ignore `expected_rows`, since the rows need not fit in memory."""
        super().start(0, reserve_memory)

    @property
    def damaged_files(self) -> list[str]:
        slices = (key_slice for cache in self.caches for key_slice in cache.lsm_version.slices)
        return sorted({run.file.name for _, runs in slices for run in runs if run.is_damaged})

    def describe(self) -> TablePart:
        part = super().describe()
        cold_bytes = sum(cache.cold_rows * cache.row_bytes for cache in self.caches)
        return part.model_copy(update={"bytes": part.bytes + cold_bytes})

    async def ensure_resident(self, keys: Keys) -> None:
        await self.backing.prefetch_keys(self, keys)

    def prefetched(self, positions: range) -> AbstractAsyncContextManager[None]:
        return self.backing.pin_blocks(self, positions)

    async def run_quick(self, work: Callable[[], R]) -> R:
        """Run the work on a thread, since even a short read may block on the disk."""
        return await in_thread(work)

    def misses(self, keys: Keys, *, counts_as_use: bool = False) -> list[CacheMiss]:
        """Return the keys whose rows may be only on disk.

        With `counts_as_use`, also mark the rows that are in memory as referenced, for eviction.
        """
        if not any(cache.lsm_version.files for cache in self.caches):
            return []
        for cache in reversed(self.caches):  # a key is in at most one segment
            rows = cache.find(keys).row_numbers
            if counts_as_use:
                mark_referenced(cache.descriptors, np.array([keys.size]), rows)
            if not (keys := keys[rows == ABSENT]).size:
                return []
        return [miss for cache in self.caches if (miss := cache.miss_of(keys)) is not None]

    def read(self, keys: Keys, select: Select, missing: Missing) -> Floats:
        rows = super().read(keys, select, missing)
        self.fill_cold_rows(rows, keys, select, missing)
        return rows

    def fill_cold_rows(self, rows: Floats, keys: Keys, select: Select, missing: Missing) -> None:
        """Overwrite the entries of `rows`, a result read from memory, whose keys are cold."""
        if not self.misses(keys):
            return
        batch_size = self.page_rows(STEP_ROWS)
        for start in range(0, keys.size, batch_size):
            batch = keys[start : start + batch_size]
            cold_table = self._cold_table(batch)
            row_numbers = [segment.store.find(batch).row_numbers for segment in cold_table.segments]
            is_cold = np.max(row_numbers, 0) != ABSENT
            cold_rows = cold_table.read(batch[is_cold], select, missing)
            rows[start : start + batch_size][is_cold] = cold_rows
            for cache, segment in zip(self.caches, cold_table.segments, strict=True):
                pulled_count, missing_count = segment.store.pulled
                cache.count_disk_hits(pulled_count - missing_count)

    def chunks_at(self, positions: range, *, state: bool) -> list[Chunk]:
        chunks = []
        for segment, cache in zip(self.segments, self.caches, strict=True):
            cold_rows = [rows for _, rows in cache.read_cold_rows(positions)]
            rows = np.concatenate([cache.slab.take(cache.rows_at(positions), axis=0), *cold_rows])
            chunks.append(
                segment.read(self._owned_rows(rows, np.arange(len(rows))), rows, state=state)
            )
        return chunks

    def chunks_of(self, keys: Keys) -> tuple[list[Chunk], Keys]:
        hot_chunks, absent_keys = super().chunks_of(keys)
        cold_chunks, absent_keys = self._cold_table(absent_keys).chunks_of(absent_keys)
        return list(map(_concatenate, hot_chunks, cold_chunks)), absent_keys

    def stored_steps(
        self, staged: bool, scratch_dir: Path | None
    ) -> Iterator[Callable[[], DiskRows]]:
        name = self.spec.name
        snapshots = [LsmSnapshot(cache, None, scratch_dir) for cache in self.caches]
        return (
            step
            for number, snapshot in enumerate(snapshots)
            for step in snapshot.disk_records(name, staged, number)
        )

    def prepare_push(
        self,
        keys: Keys,
        grads: Floats,
        counts: Floats | None,
        lr: float | None,
        reserve_memory: ReserveMemory,
    ) -> Apply:
        self._load_keys(keys)
        return super().prepare_push(keys, grads, counts, lr, reserve_memory)

    def prepare_set(self, keys: Keys, rows: Floats, reserve_memory: ReserveMemory) -> Apply:
        self._load_keys(keys)
        return super().prepare_set(keys, rows, reserve_memory)

    def prepare_restore(
        self, chunk: Chunk, shape: tuple[int, ...] | None, reserve_memory: ReserveMemory
    ) -> Apply:
        self._segment_for(chunk)  # rejects a malformed chunk before anything is read
        self._load_keys(chunk.keys)
        return super().prepare_restore(chunk, shape, reserve_memory)

    def prepare_delete(self, keys: Keys) -> Apply:
        """Prepare a delete without loading the rows, which could be far larger than the request."""
        if self.caches[0].live_table_snapshots:  # these pin no files, so they must copy the rows
            self._load_keys(keys)
        cold_keys_by_cache = [
            (miss.cache, miss.keys[miss.read(KEY_WORDS).has_row]) for miss in self.misses(keys)
        ]
        self.backing.reserve_memory(self.caches[0].tombstones.bytes_for(keys.size))
        delete_hot = super().prepare_delete(keys)

        def delete() -> int:
            deleted = delete_hot() or 0
            for cache, cold_keys in cold_keys_by_cache:
                cache.remove_cold(cold_keys)
                if not deleted:  # otherwise `delete_hot` has already recorded all the keys
                    self.feed.record_deleted(cold_keys)
            return deleted + sum(cold_keys.size for _, cold_keys in cold_keys_by_cache)

        return delete

    def prepare_drop_foreign(self, positions: range) -> Apply:
        self._load_range(positions)
        return super().prepare_drop_foreign(positions)

    def prepare_shrink(self, settings: Counts, positions: range) -> Apply:
        shrink = super().prepare_shrink(settings, positions)
        self._load_range(positions)
        return shrink

    def drop_range(self, positions: range) -> None:
        """Keep the rows: dropping them only serves to free memory, and eviction does that here."""

    def _with_existing_counts(self, chunk: Chunk) -> Chunk:
        self._load_keys(chunk.keys)
        return super()._with_existing_counts(chunk)

    def _snapshot_steps(
        self,
        read: Reader[R],
        scratch_dir: Path | None,
        after_epoch: int | None,
        batch_bytes: int = CHUNK_BYTES,
    ) -> Iterator[Callable[[], R]]:
        """Ignore `batch_bytes`: these batches are copies, so they stay small."""

        def step(segment: RowSegment, next_rows: Callable[[], NDArray[np.float32]]) -> R:
            rows = next_rows()
            return read(segment, np.arange(len(rows)), rows)

        def steps(snapshots: list[LsmSnapshot]) -> Iterator[Callable[[], R]]:
            for segment in self.segments:
                # Popping lets each snapshot unpin its files as soon as it has been read.
                for next_rows, needs_lock in snapshots.pop(0).steps():
                    if needs_lock:
                        yield partial(step, segment, next_rows)
                    else:
                        yield LockFreeStep(step, segment, next_rows)

        return steps([LsmSnapshot(cache, after_epoch, scratch_dir) for cache in self.caches])

    def _load_keys(self, keys: Keys) -> None:
        self.backing.load(self.misses(keys))

    def _load_range(self, positions: range) -> None:
        for cache in self.caches:
            cache.load_range(positions, self.backing.reserve_memory)

    def _new_in_memory(self) -> RowTable:
        return self.in_memory_class(
            self.spec, self.optimizer, self.generation, self.place, self.salt
        )

    def _cold_table(self, keys: Keys) -> RowTable:
        """Return a temporary in-memory table that holds the cold rows of these keys."""
        table = self._new_in_memory()
        for miss in self.misses(keys):
            disk_lookup, segment = miss.read(), table.segments[self.caches.index(miss.cache)]
            segment.store.put_rows(disk_lookup.rows[disk_lookup.has_row])
        return table


def _concatenate(first: Chunk, second: Chunk) -> Chunk:
    return Chunk._make(np.concatenate([first[n], second[n]]) for n in range(len(first)))


class _SpilledCountedTable(SpilledTable, CountedTable):
    in_memory_class = CountedTable


class _SpilledPaddleTable(SpilledTable, PaddleTable):
    in_memory_class = PaddleTable


class _SpilledGeoTable(SpilledTable, GeoTable):
    in_memory_class = GeoTable


class _SpilledQuantizedTable(SpilledTable, QuantizedTable):
    in_memory_class = QuantizedTable


# The spilling counterpart of each in-memory table class.
SPILLED = {
    kind.in_memory_class: kind
    for kind in (
        SpilledTable,
        _SpilledCountedTable,
        _SpilledPaddleTable,
        _SpilledGeoTable,
        _SpilledQuantizedTable,
    )
}
