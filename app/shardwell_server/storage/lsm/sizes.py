"""The memory and disk space of many LSM stores together.

A shard's budgets ask for these totals after most writes, and many times a second. With up to a
thousand tables, they must not take a Python loop over the stores.
"""

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import Int, Ints, IntsOut, kernel
from shardwell.runtime.simd import int64_at
from shardwell_server.storage.lsm.blocks import PAGE_BYTES
from shardwell_server.storage.lsm.cache import LsmStore
from shardwell_server.storage.lsm.compaction import OLDEST_BITS_PER_KEY
from shardwell_server.storage.rows.descriptor import COLD_ROWS, COUNT, GROWN_INDEX_BYTES, KEY_WORDS

_ROW_OVERHEAD_BYTES = 10  # its flags, its dirty epoch, and its sort key during a save
# What is copied from each store. All but the first five change with its version.
_FIELDS = (
    _DESCRIPTOR,
    _TOMBSTONE_DESCRIPTOR,
    _ROW_BYTES,
    _BLOCK_BYTES,
    _BLOCK_ROWS,
    _RECORDS,
    _NEWER_RUNS,
    _FILE_BYTES,
    _INDEX_BYTES,
    _SLICE_BYTES_MAX,
    _RUNS_PER_SLICE_MAX,
    _DUE_COMPACTIONS,
) = range(12)


class StoreSizes:
    """Totals over a set of stores. After a store's version has changed, call `refresh`.

    It refers to no version, so it keeps no obsolete file on disk.
    """

    def __init__(self) -> None:
        self.stores: list[LsmStore] = []
        self.file_numbers: set[int] = set()  # of all the stores' current versions
        self._columns: dict[int, int] = {}  # by a store's id: its place in `stores` and `_fields`
        self._fields = np.empty((len(_FIELDS), 0), np.int64)
        self._file_numbers_by_id: dict[int, set[int]] = {}

    def add(self, store: LsmStore) -> None:
        self._columns[id(store)] = len(self.stores)
        self._fields = np.hstack([self._fields, np.empty((len(_FIELDS), 1), np.int64)])
        self.stores.append(store)
        self.refresh(id(store))

    def remove(self, store: LsmStore) -> None:
        """Forget a store. The last one takes its place."""
        column, last = self._columns[id(store)], self.stores[-1]
        self.stores[column], self._columns[id(last)] = last, column
        self._fields[:, column] = self._fields[:, -1]
        self._fields = self._fields[:, :-1]
        del self.stores[-1], self._columns[id(store)]
        self.file_numbers -= self._file_numbers_by_id.pop(id(store))

    def refresh(self, store_id: int) -> None:
        """Read the version of the store that has this `id`, if it is in the set."""
        if (column := self._columns.get(store_id)) is None:
            return
        store = self.stores[column]
        version = store.lsm_version
        self._fields[:, column] = (
            store.descriptors[0],
            store.tombstones.descriptors[0],
            store.row_bytes,
            version.block_format.block_bytes,
            version.block_format.block_rows,
            version.record_count,
            version.newer_run_count,
            sum(file.size_bytes for file in version.files),
            version.index_bytes,
            version.slice_bytes_max,
            version.runs_per_slice_max,
            len(store.due_compactions),
        )
        self.file_numbers -= self._file_numbers_by_id.get(store_id, set())
        self._file_numbers_by_id[store_id] = numbers = {file.number for file in version.files}
        self.file_numbers |= numbers

    def occupied_stores(self) -> list[LsmStore]:
        """Return the stores that have a row or a tombstone in memory."""
        return self._stores_where(self._read(COUNT) + self._read(COUNT, _TOMBSTONE_DESCRIPTOR))

    def due_stores(self) -> list[LsmStore]:
        """Return the stores in which a compaction is due."""
        return self._stores_where(self._fields[_DUE_COMPACTIONS])

    def rows_in_memory(self) -> int:
        return int(self._read(COUNT).sum())

    def rows_on_disk(self) -> int:
        return int(self._read(COLD_ROWS).sum())

    def cached_bytes(self) -> int:
        """Return the memory that eviction can free."""
        rows_bytes = self._read(COUNT) * (self._fields[_ROW_BYTES] + _ROW_OVERHEAD_BYTES)
        tombstone_bytes = 4 * KEY_WORDS * self._read(COUNT, _TOMBSTONE_DESCRIPTOR)
        index_bytes = self._read(GROWN_INDEX_BYTES)
        index_bytes += self._read(GROWN_INDEX_BYTES, _TOMBSTONE_DESCRIPTOR)
        return int((rows_bytes + tombstone_bytes + index_bytes).sum())

    def run_index_bytes(self) -> int:
        """Return the memory of the runs' indexes, which eviction cannot free."""
        return int(self._fields[_INDEX_BYTES].sum())

    def file_bytes(self) -> int:
        return int(self._fields[_FILE_BYTES].sum())

    def slice_bytes_max(self) -> int:
        return int(self._fields[_SLICE_BYTES_MAX].max(initial=0))

    def runs_per_slice_max(self) -> int:
        return int(self._fields[_RUNS_PER_SLICE_MAX].max(initial=0))

    def reclaimable_bytes(self) -> int:
        """Return a low estimate of the disk space that compaction can free."""
        fields = self._fields
        obsolete_bytes = np.maximum(0, fields[_RECORDS] - self._keys()) * fields[_ROW_BYTES]
        return int((obsolete_bytes + fields[_NEWER_RUNS] * PAGE_BYTES).sum())

    def compacted_bytes(self) -> int:
        """Return the disk space that the stores would take if fully flushed and compacted."""
        keys = self._keys()
        blocks_bytes = -(-keys // self._fields[_BLOCK_ROWS]) * self._fields[_BLOCK_BYTES]
        index_bytes = keys * OLDEST_BITS_PER_KEY // 8 + PAGE_BYTES * (keys > 0)
        return int((blocks_bytes + index_bytes).sum())

    def _stores_where(self, values: NDArray[np.int64]) -> list[LsmStore]:
        return [self.stores[column] for column in np.flatnonzero(values).tolist()]

    def _keys(self) -> NDArray[np.int64]:
        return self._read(COUNT) + self._read(COLD_ROWS)

    def _read(self, field: int, descriptors: int = _DESCRIPTOR) -> NDArray[np.int64]:
        """Return a field of each store's descriptor, which kernels keep up to date."""
        values = np.empty(len(self.stores), np.int64)
        _gather(self._fields[descriptors], field, values)
        return values


@kernel
def _gather(descriptors: Ints, field: Int, values: IntsOut) -> None:
    for i in range(descriptors.size):
        values[i] = int64_at(descriptors[i])[field]
