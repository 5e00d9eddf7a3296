"""A cache's rows as they were at one instant: for saves and digests, and for snapshots."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.chunks import CHUNK_BYTES
from shardwell.protocol.errors import InvalidInputError
from shardwell_server.tables.rows.index import POSITIONS
from shardwell_server.tables.rows.row_store import Claim, RowStore
from shardwell_server.tables.spill.blocks import VERSION, Shape, keys_of
from shardwell_server.tables.spill.cache import Cache
from shardwell_server.tables.spill.folder import RunFolder
from shardwell_server.tables.spill.record import DiskRows
from shardwell_server.tables.spill.tiers import Tiers

Rows = NDArray[np.float32]  # whole, with their keys


class FrozenCache:
    """The rows that the runs lack come first, from memory. Their keys then hide older records."""

    def __init__(self, cache: Cache, after_epoch: int | None, scratch: Path | None) -> None:
        self._cache, self._tiers, self._era = cache, cache.tiers, cache.era
        self._held, self._after = cache.held, after_epoch
        self._gone = cache.gone.keys()
        changed = cache.changed_rows()
        self._most_hidden = self._gone.size + np.count_nonzero(changed)
        self._walk = cache.walk(after_epoch, scratch, among=changed)

    def steps(self) -> Iterator[tuple[Callable[[], Rows], bool]]:
        """Each with whether it needs the table's turn. They must be taken one by one."""
        shape, hidden = self._tiers.shape, np.empty(self._most_hidden, np.uint64)
        count, is_over = 0, False

        def hide(keys: NDArray[np.uint64]) -> None:
            nonlocal count
            hidden[count : count + keys.size], count = shape.orders_of(keys), count + keys.size

        def from_memory() -> Rows:
            hide(keys_of(rows := self._changed_rows()))
            return rows

        def windows() -> Iterator[Rows]:
            hide(self._gone)
            (known := hidden[:count]).sort()
            for records in self._tiers.held_at(range(POSITIONS), self._era, self._after):
                if count:
                    nearest = known[np.searchsorted(known, records.orders).clip(max=count - 1)]
                    records = records.take(nearest != records.orders)
                yield records.copies(shape.row_words)[1]

        def from_disk() -> Rows:
            nonlocal is_over
            parts = [np.empty((0, shape.row_words), np.float32)]
            while not is_over and sum(part.nbytes for part in parts) < CHUNK_BYTES // 2:
                is_over = (rows := next(cold, None)) is None
                parts += [] if rows is None else [rows]
            return np.concatenate(parts)

        cold = windows()
        while not self._walk.is_over:
            yield from_memory, True
        del self._walk  # so that writes need no longer tell it
        while self._tiers.files and not is_over:
            yield from_disk, False

    def stored(self, table: str, staged: bool, shelf: int) -> Iterator[Callable[[], DiskRows]]:
        """Records that name the runs, and have only what those lack."""
        no_keys, no_rows = self._gone[:0], np.empty((0, self._tiers.shape.row_words), np.float32)

        def record(gone: NDArray[np.uint64], rows: Rows) -> DiskRows:
            return DiskRows(table, staged, shelf, VERSION, gone, rows)

        listed = {"runs": self._tiers.listed(), "held": self._held}
        yield lambda: record(no_keys, no_rows).changed(listed)
        for start in range(0, self._gone.size, CHUNK_BYTES // 8):
            yield lambda: record(self._gone[start : start + CHUNK_BYTES // 8], no_rows)  # noqa: B023
        while not self._walk.is_over:
            yield lambda: record(no_keys, self._changed_rows())

    def _changed_rows(self) -> Rows:
        slab, rows = self._walk.take(self._cache.slab, max(1, CHUNK_BYTES // self._cache.row_bytes))
        return slab.take(rows, axis=0)


def recover(store: RowStore, salt: int, record: DiskRows, folder: RunFolder, claim: Claim) -> None:
    """Take in one of a snapshot's records. A store that does not spill reads all its runs."""
    if record.version > VERSION:
        detail = "its rows on disk were written by a newer Shardwell. Start that release"
        raise InvalidInputError(detail, "unsupported_version")
    shape, rows = Shape.of(store.row_bytes // 4, salt), record.rows
    assert rows.shape[1] == shape.row_words, "a row's layout is part of the format"
    tiers = None if record.runs is None else Tiers.reopen(folder, shape, record.runs)
    if isinstance(store, Cache):
        if tiers is not None:
            store.cold_rows = record.held
            store.take_tiers(tiers)
        claim(store.bytes_for(len(rows)))
        store.note_gone(record.gone)
        store.put(rows, 0, 0)
        return
    if tiers is not None:
        store.expect(record.held, claim)
        for records in tiers.held_at(range(POSITIONS), 0):
            store.put_rows(records.copies(shape.row_words)[1], claim)
    store.remove(record.gone)
    store.put_rows(rows, claim)
