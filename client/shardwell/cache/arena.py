"""`RowArena`: the full rows of several tables in one block of memory, within a byte budget."""

import secrets
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.cache import slots
from shardwell.protocol.bundles import Floats
from shardwell.runtime import buffers
from shardwell.runtime.jit import Ints, Keys
from shardwell.runtime.simd import LANES

_LOAD_MAX = 0.7  # the load factor above which the index grows


class SlotBatch(NamedTuple):
    """Slots in the order of their tables. Table number `n` has the next `sizes[n]`."""

    sizes: NDArray[np.int64]
    keys: NDArray[np.uint64]
    offsets: NDArray[np.int64]


class Placement(NamedTuple):
    """The result of `RowArena.reserve`. If there was no room for every key, `offsets` is None."""

    stamp: int
    offsets: NDArray[np.int64] | None
    admitted: NDArray[np.int64]  # the offsets of the new slots, which the caller must load
    is_loading: bool  # whether any of the rows, new or not, has yet to arrive


class RowArena:
    """Full rows by table and key. Table number `n` has rows of `row_words[n]` words.

    A row never moves, so kernels use it in place, at its offset in `values`. It is not evicted
    while it is dirty, is being loaded or written, or was used since the oldest stamp in `pins`.
    Offset 0 is a row of zeros, and `scratch_offset` is a row that anyone may overwrite.

    `index_lock` guards which key has which slot, and `rows_lock` what the rows hold. They are
    separate so that one thread can look ahead while another updates. Take `index_lock` first.
    """

    def __init__(self, row_words: NDArray[np.int64], size_bytes: int) -> None:
        self.row_words = row_words
        self.row_bytes: NDArray[np.int64] = (
            4 * slots.slot_words(row_words) + slots.INDEX_BYTES_PER_ROW
        )
        self.scratch_offset = widest = 16 * -(-int(row_words.max()) // 16)
        self.size_bytes = size_bytes - size_bytes // (32 * slots.ALIGNMENT)  # less the dirty bits
        self.pins: set[int] = set()
        self.index_lock, self.rows_lock = threading.Lock(), threading.Lock()
        first = 2 * widest + slots.HEADER_WORDS
        words = first + self.size_bytes // 4
        memory = buffers.map_memory(4 * words)
        buffers.withhold_from_children(memory)  # such as a DataLoader's workers
        self.values: Floats = np.frombuffer(memory, np.float32)
        self.address: int = self.values.ctypes.data
        self._dirty = np.zeros(words // (64 * slots.ALIGNMENT) + 1, np.uint64)
        self._overshoot_words = 64 * slots.ALIGNMENT + widest  # of `take_dirty`, at most
        self._smallest_row_bytes = int(self.row_bytes.min())
        self._fields = fields = np.zeros(slots.FIELD_COUNT, np.int64)
        fields[[slots.FIRST, slots.END, slots.HAND]] = first
        fields[slots.BASE], fields[slots.DIRTY] = self.address, self._dirty.ctypes.data
        fields[slots.ROW_WORDS], fields[slots.FREE_BYTES] = row_words.ctypes.data, self.size_bytes
        fields[slots.SALT] = secrets.randbits(62)  # so that chosen keys cannot slow probing
        self._rebuild_index(0)

    @property
    def row_count(self) -> int:
        return int(self._fields[slots.COUNT])

    @property
    def used_bytes(self) -> int:
        return self.size_bytes - int(self._fields[slots.FREE_BYTES])

    def reserve(self, tables: Ints, sizes: Ints, keys: Keys) -> Placement:
        """Find or make a slot for each key, and add a stamp to `pins` that keeps them all.

        Table number `tables[n]` has the next `sizes[n]` keys, which must be distinct.
        """
        offsets, admitted = buffers.flat(keys.size, np.int64), buffers.flat(keys.size, np.int64)
        fields = self._fields
        with self.index_lock:
            room = int(fields[slots.FREE_BYTES]) // self._smallest_row_bytes
            if (rows := self.row_count + min(room, keys.size)) > self._index_capacity:
                self._rebuild_index(rows)
            fields[slots.STAMP] = stamp = int(fields[slots.STAMP]) + 1
            self.pins.add(stamp)
            fields[slots.OLDEST_STAMP] = min(self.pins.copy())  # any thread may discard a pin
            fits = slots.reserve(fields, tables, sizes, keys, offsets, admitted)
            count, is_loading = fields[slots.ADMITTED], bool(fields[slots.IS_LOADING])
        return Placement(stamp, offsets if fits else None, admitted[:count].copy(), is_loading)

    def batch_of(self, offsets: NDArray[np.int64]) -> SlotBatch:
        """Group slots that are being loaded or written."""
        sizes, ends = np.zeros((2, self.row_words.size), np.int64)
        grouped, keys = buffers.flat(offsets.size, np.int64), buffers.flat(offsets.size, np.uint64)
        slots.group_by_table(self._fields, offsets, sizes, ends, grouped, keys)
        return SlotBatch(sizes, keys, grouped)

    def load(self, batch: SlotBatch, rows: Floats) -> None:
        """Fill new slots with their rows."""
        assert rows.size == batch.sizes @ self.row_words, "the kernel would read beyond the rows"
        slots.copy_in(self.address, batch.sizes, self.row_words, batch.offsets, rows)
        with self.index_lock:
            slots.mark_idle(self._fields, batch.offsets)

    def mark_dirty(self, offsets: NDArray[np.int64]) -> None:
        """Record a change to these rows. The caller holds `rows_lock`."""
        slots.mark_dirty(self._fields, offsets)

    def take_dirty(
        self, start: int, size_bytes: int, *, is_cold_only: bool
    ) -> tuple[NDArray[np.int64], int | None]:
        """List up to `size_bytes` of dirty rows, to be written and then given to `finish_write`.

        Also return the `start` of the next call, or None at the end. The first `start` is 0.
        With `is_cold_only`, take only the rows that are next to be evicted.
        """
        offsets = buffers.flat(size_bytes // (4 * int(self.row_words.min())) + 64, np.int64)
        with self.index_lock, self.rows_lock:
            count, stop = slots.take_dirty(
                self._fields,
                start,
                max(1, size_bytes // 4 - self._overshoot_words),
                is_cold_only,
                offsets,
            )
        return offsets[:count], stop if stop >= 0 else None

    def copy_rows(self, batch: SlotBatch) -> Floats:
        rows = buffers.flat(int(batch.sizes @ self.row_words), np.float32)
        with self.rows_lock:
            slots.copy_out(self.address, batch.sizes, self.row_words, batch.offsets, rows)
        return rows

    def finish_write(self, offsets: NDArray[np.int64], *, has_failed: bool) -> None:
        if has_failed:
            with self.index_lock, self.rows_lock:
                self.mark_dirty(offsets)
        slots.mark_idle(self._fields, offsets)

    def hide_unstored(
        self, tables: Ints, sizes: Ints, hides: Ints, offsets: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Return the offsets, but with the row of zeros for unstored keys where `hides[n]`."""
        offsets = offsets.copy()
        with self.rows_lock:
            slots.hide_unstored(self._fields, tables, sizes, hides, offsets)
        return offsets

    def _rebuild_index(self, rows: int) -> None:
        """Size the index for this many rows. The old one is unmapped before the new is touched."""
        size = LANES * (rows * slots.INDEX_BYTES_PER_ROW // (8 * LANES) + 2)  # whole cache lines
        self._index = np.frombuffer(buffers.map_memory(8 * (size + 3 * LANES)), np.uint64)
        self._index_capacity = _LOAD_MAX * size
        self._fields[[slots.INDEX, slots.INDEX_SIZE]] = self._index.ctypes.data, size
        slots.fill_index(self._fields)
