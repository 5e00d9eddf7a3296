"""A table's snapshot with an index by key, from which a serving shard answers for an old version.

It is the copy-on-write snapshot of `rows/snapshot.py`, whose preserved rows go into a second table
in memory. A key that has been written since the snapshot is read from that table, and has no row
if it is not there. Any other key is read from the live table, so this snapshot pins no files.

Reads need the live table's read lock, or the knowledge that nobody is writing to it.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.requests import Missing, Select
from shardwell_server.storage.rows.index import ABSENT
from shardwell_server.storage.rows.row_segment import RowSegment
from shardwell_server.storage.rows.row_store import ReserveMemory, RowStore, no_limit, read_keys
from shardwell_server.storage.rows.snapshot import StoreSnapshot

Keys = NDArray[np.uint64]


class PreservedRows(Protocol):
    """An empty table of the live one's kind. It decodes preserved rows exactly as that would."""

    salt: int
    segments: list[RowSegment]

    def read(self, keys: Keys, select: Select, missing: Missing) -> Floats: ...

    def chunks_of(self, keys: Keys) -> tuple[list[Chunk], Keys]: ...


class IndexedSnapshot:
    """A snapshot of a table's `segments` that can be read by key, any number of times.

    Its indexes start at the size for `expected_keys` writes, since growing them would delay pulls.
    """

    def __init__(
        self,
        segments: Sequence[RowSegment],
        preserved: PreservedRows,
        expected_keys: int,
        reserve_memory: ReserveMemory,
    ) -> None:
        self._preserved = preserved
        self._indexes = [
            _SnapshotIndex(live.store.count, copy.store, preserved.salt)
            for live, copy in zip(segments, preserved.segments, strict=True)
        ]
        for store in self._indexes[-1].stores:  # most rows are in the widest segment
            store.preallocate(expected_keys, reserve_memory)
        for segment, index in zip(segments, self._indexes, strict=True):
            segment.store.attach(index)

    @property
    def changed_key_count(self) -> int:
        return sum(index.changed_keys.count for index in self._indexes)

    def changed_keys(self) -> Keys:
        """Return the distinct keys that were written or deleted since the snapshot, sorted."""
        stores = [index.changed_keys for index in self._indexes]
        keys = [read_keys(store.slab, np.arange(store.count)) for store in stores]
        return np.unique(np.concatenate(keys)) if len(keys) > 1 else np.sort(keys[0])

    def bytes_for(self, key_count: int) -> int:
        """Return how much it may grow if this many keys are written or deleted.

        A delete can preserve two rows: the deleted one, and the one that fills its place.
        """
        return sum(store.bytes_for(2 * key_count) for store in self._indexes[-1].stores)

    def roll_back(self, keys: Keys, select: Select, missing: Missing, rows: Floats) -> None:
        """Turn `rows`, which the live table has just returned for `keys`, into the snapshot's."""
        lookups = [index.changed_keys.find(keys).row_numbers for index in self._indexes]
        is_changed = reduce(np.maximum, lookups) != ABSENT
        old_rows = self._preserved.read(keys[is_changed], select, missing)
        rows[is_changed] = old_rows.reshape(-1, *rows.shape[1:])

    def reverting_changes(self, page_rows: int) -> Iterator[Chunk]:
        """Yield the writes that return the live table to the snapshot.

        Each is a chunk to restore, or, if it has no weights and no counts, keys to delete. The
        caller may apply one before it asks for the next.
        """
        for index in self._indexes:
            key_count = index.changed_keys.count  # keys are only ever appended
            for start in range(0, key_count, page_rows):
                page = np.arange(start, min(start + page_rows, key_count))
                keys = read_keys(index.changed_keys.slab, page)
                chunks, absent = self._preserved.chunks_of(keys)
                yield from chunks
                yield Chunk.of(absent, np.empty((absent.size, 0), np.float32))


class _SnapshotIndex(StoreSnapshot):
    """The snapshot of one store: the keys that changed, and the old rows of those that had one."""

    reads_live_table = True

    def __init__(self, row_count: int, old_rows: RowStore, salt: int) -> None:
        super().__init__(row_count)
        self.changed_keys = RowStore(0, salt)
        self._old_rows = old_rows
        self.stores = self.changed_keys, old_rows
        for store in self.stores:
            store.takes_huge_pages = False  # gathering a huge page pauses the whole process

    def copy_on_write(self, slab: NDArray[np.float32], rows: NDArray[np.int64]) -> None:
        super().copy_on_write(slab, rows)
        keys = read_keys(slab, rows)  # including those of new rows, which are not preserved
        self.changed_keys.add(keys, self.changed_keys.reserve(keys, no_limit))

    def _preserve(self, copies: NDArray[np.float32]) -> None:
        # After a cache has renumbered its rows, one that already changed may be offered again.
        keys = read_keys(copies, np.arange(len(copies)))
        self._old_rows.put_rows(copies[self.changed_keys.find(keys).row_numbers == ABSENT])
