"""Point-in-time views of an `LsmStore`, for saves, digests and snapshots, and recovery from one.

A view pins the current version and captures the dirty rows by copy-on-write, so writes, flushes and
compactions continue while it is read.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.chunks import CHUNK_BYTES
from shardwell.protocol.errors import InvalidInputError
from shardwell_server.storage.lsm.blocks import VERSION, BlockFormat, keys_of
from shardwell_server.storage.lsm.cache import LsmStore
from shardwell_server.storage.lsm.folder import RunFolder
from shardwell_server.storage.lsm.record import DiskRows
from shardwell_server.storage.lsm.version import LsmVersion
from shardwell_server.storage.rows.index import POSITIONS
from shardwell_server.storage.rows.row_store import ReserveMemory, RowStore

Rows = NDArray[np.float32]  # complete rows in their in-memory layout, key first


class LsmSnapshot:
    """A store's rows at the instant of construction. Read it once, by `steps` or `disk_records`.

    With `after_epoch`, it has only the rows that changed in a later epoch.
    """

    def __init__(self, cache: LsmStore, after_epoch: int | None, scratch_dir: Path | None) -> None:
        self._cache = cache
        self._lsm_version = cache.lsm_version
        self._reset_count = cache.reset_count
        self._key_count = cache.key_count
        self._after_epoch = after_epoch
        self._tombstones = cache.tombstones.keys()
        is_dirty = cache.dirty_mask()
        self._shadowed_max = self._tombstones.size + np.count_nonzero(is_dirty)
        self._iterator = cache.snapshot_iterator(after_epoch, scratch_dir, among=is_dirty)

    def steps(self) -> Iterator[tuple[Callable[[], Rows], bool]]:
        """Yield functions that each read a batch of rows, and whether each needs the table's lock.

        The dirty rows come first, from memory. Their keys and the tombstones then shadow the older
        records in the runs. The caller must finish each step before it asks for the next.
        """
        block_format = self._lsm_version.block_format
        shadowed = np.empty(self._shadowed_max, np.uint64)  # sort keys
        shadowed_count, is_exhausted = 0, False

        def shadow(keys: NDArray[np.uint64]) -> None:
            nonlocal shadowed_count
            shadowed[shadowed_count : shadowed_count + keys.size] = block_format.sort_keys_of(keys)
            shadowed_count += keys.size

        def from_memory() -> Rows:
            rows = self._next_dirty_rows()
            shadow(keys_of(rows))
            return rows

        def scan_runs() -> Iterator[Rows]:
            shadow(self._tombstones)
            sort_keys = shadowed[:shadowed_count]
            sort_keys.sort()
            for records in self._lsm_version.live_records_at(
                range(POSITIONS), self._reset_count, self._after_epoch
            ):
                if sort_keys.size:
                    indices = np.searchsorted(sort_keys, records.sort_keys)
                    nearest = sort_keys[indices.clip(max=sort_keys.size - 1)]
                    records = records.take(nearest != records.sort_keys)
                yield records.copy_out(block_format.row_words)[1]

        def from_disk() -> Rows:
            nonlocal is_exhausted
            parts = [np.empty((0, block_format.row_words), np.float32)]
            while not is_exhausted and sum(part.nbytes for part in parts) < CHUNK_BYTES // 2:
                if (rows := next(disk_batches, None)) is None:
                    is_exhausted = True
                else:
                    parts.append(rows)
            return np.concatenate(parts)

        disk_batches = scan_runs()
        while not self._iterator.is_exhausted:
            yield from_memory, True
        del self._iterator  # this ends copy-on-write
        while self._lsm_version.files and not is_exhausted:
            yield from_disk, False

    def disk_records(
        self, table: str, staged: bool, segment: int
    ) -> Iterator[Callable[[], DiskRows]]:
        """Yield functions that build snapshot records: the manifest, tombstones and dirty rows."""
        no_keys = self._tombstones[:0]
        no_rows = np.empty((0, self._lsm_version.block_format.row_words), np.float32)

        def record(tombstones: NDArray[np.uint64], rows: Rows) -> DiskRows:
            return DiskRows(table, staged, segment, VERSION, tombstones, rows)

        manifest = {"runs": self._lsm_version.manifest(), "held": self._key_count}
        yield lambda: record(no_keys, no_rows).with_changes(manifest)
        keys_per_record = CHUNK_BYTES // 8
        for start in range(0, self._tombstones.size, keys_per_record):
            yield partial(record, self._tombstones[start : start + keys_per_record], no_rows)
        while not self._iterator.is_exhausted:
            yield lambda: record(no_keys, self._next_dirty_rows())

    def _next_dirty_rows(self) -> Rows:
        rows_max = max(1, CHUNK_BYTES // self._cache.row_bytes)
        slab, rows = self._iterator.next_batch(self._cache.slab, rows_max)
        return slab.take(rows, axis=0)


def recover(
    store: RowStore, salt: int, record: DiskRows, folder: RunFolder, reserve_memory: ReserveMemory
) -> None:
    """Apply one snapshot record to a store.

    An `LsmStore` only opens the runs. Any other store loads all their rows into memory, which is
    how a shard restarts without --spill.
    """
    if record.version > VERSION:
        detail = "the rows in --data-dir were written by a newer Shardwell. Start that release"
        raise InvalidInputError(detail, "unsupported_version")
    block_format, rows = BlockFormat.of(store.row_bytes // 4, salt), record.rows
    assert rows.shape[1] == block_format.row_words, "a row's layout is part of the format"
    lsm_version = None
    if record.runs is not None:
        lsm_version = LsmVersion.reopen(folder, block_format, record.runs)
    if isinstance(store, LsmStore):
        if lsm_version is not None:
            store.restore_version(lsm_version, key_count=record.held)
        reserve_memory(store.bytes_for(len(rows)))
        store.add_tombstones(record.gone)
        store.insert_cold(rows, dirty_epochs=0, flags=0)
        return
    if lsm_version is not None:
        store.preallocate(record.held, reserve_memory)
        for records in lsm_version.live_records_at(range(POSITIONS), 0):
            store.put_rows(records.copy_out(block_format.row_words)[1], reserve_memory)
    store.remove(record.gone)
    store.put_rows(rows, reserve_memory)
