"""Fixed-width rows by key, in one slab that grows in place.

A row is its key followed by float32 columns. New rows are zeros, and go at the end. The last row
takes the place of one that is removed, so the slab has no gaps.
Any number of threads may read at once, but a write must be alone.

The functions that take `cards` do for several stores at once what a store's methods do for one.
"""

import mmap
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.limits import ROWS_PER_SHARD_MAX
from shardwell.runtime import buffers
from shardwell.runtime.jit import Int, Ints, IntsOut, Keys, Matrix, MatrixOut, kernel, mix
from shardwell.runtime.simd import (
    copy_floats,
    int64_at,
    prefetch_bytes,
    prefetch_row,
    row_address,
    uint8_at,
    uint64_at,
)
from shardwell.runtime.threads import in_parts
from shardwell_server.tables.rows import index
from shardwell_server.tables.rows.card import (
    CHANGES,
    COUNT,
    EPOCH,
    HEAT,
    KEY_WORDS,
    LENGTH,
    MARKS,
    NUMBERING,
    PULLED,
    PULLED_MISSING,
    RESIDENT,
    ROOM,
    SLAB,
    STAMPS,
    WORDS,
    Cards,
)
from shardwell_server.tables.rows.index import ABSENT, Index, count_absent, insert
from shardwell_server.tables.rows.walk import Walk, under_way

PREFETCH_ROWS = 16
NO_ROWS = np.empty(0, np.float32)
_INDEX_BYTES_PER_ROW = 16  # at most
# From here on, the unused end of a huge page costs a row under 3 bytes. Until then, rows move
# to one only once they fill it.
_LARGE_ROWS = 800_000

# Told how many bytes are about to be taken, and raises if they may not be.
Claim = Callable[[int], None]


class Found(NamedTuple):
    found: NDArray[np.int64]  # row numbers, or ABSENT
    absent: int
    values: NDArray[np.float32]  # zeros for an absent key


class RowStore:
    _spare_bytes_max = 4 << 20  # of freed rows, kept resident for the next new ones

    def __init__(self, columns: int, salt: int) -> None:
        self.row_bytes = 4 * (KEY_WORDS + columns)
        self._card = np.zeros(LENGTH, np.int64)
        self._card[WORDS], self._card[NUMBERING] = KEY_WORDS + columns, secrets.randbits(62)
        self.cards = np.array([self._card.ctypes.data])
        self.takes_huge_pages = True
        self._is_large = False
        self._gathered_bytes = 0
        self._index = Index(self._card, salt)
        self._walks = weakref.WeakSet[Walk]()
        self._stamps = np.zeros(0, np.uint8)
        self._memory = buffers.map_memory(mmap.PAGESIZE)
        self._view()

    @property
    def count(self) -> int:
        return int(self._card[COUNT])

    @property
    def held(self) -> int:
        """With any rows that it keeps elsewhere."""
        return self.count

    @property
    def nbytes(self) -> int:
        return self.row_bytes * self.count + self._index.nbytes

    @property
    def changes(self) -> int:
        """It grows whenever any row is written or removed."""
        return int(self._card[CHANGES])

    @property
    def pulled(self) -> tuple[int, int]:
        """How many keys' weights were asked for, and how many of those it lacked."""
        return int(self._card[PULLED]), int(self._card[PULLED_MISSING])

    @property
    def epoch(self) -> int:
        """While it is above 0, each row that changes is stamped with it."""
        return int(self._card[EPOCH])

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._card[EPOCH] = epoch
        self._fit_stamps()

    def forget_stamps(self) -> None:
        self.epoch = 0

    @contextmanager
    def unstamped(self) -> Iterator[None]:
        """For changes to stored rows that the next incremental save learns of otherwise."""
        epoch, self._card[EPOCH] = self.epoch, 0
        try:
            yield
        finally:
            self._card[EPOCH] = epoch

    def find(self, keys: NDArray[np.uint64], columns: int = 0) -> Found:
        """Each key's row number, and a copy of the row's first `columns`."""
        values = buffers.flat(keys.size * columns, np.float32)
        found, absent = find(self.cards, np.array([keys.size]), np.array([columns]), keys, values)
        if columns:
            self._card[PULLED] += keys.size
            self._card[PULLED_MISSING] += absent
        return Found(found, absent, values.reshape(keys.size, columns))

    def reserve(self, keys: NDArray[np.uint64], claim: Claim) -> Found:
        """Find the keys, and the memory for those that are absent. It adds no row."""
        if (lookup := self.find(keys)).absent:
            reserve([self], self.cards, np.array([keys.size]), keys, lookup.found, claim)
        return lookup

    def spread_for(self, keys: NDArray[np.uint64], reserved: Found) -> None:
        if reserved.absent:
            self._index.spread_for(keys[reserved.found == ABSENT])

    def add(self, keys: NDArray[np.uint64], reserved: Found) -> NDArray[np.int64]:
        """Each key's row number. This cannot fail."""
        if reserved.absent:
            add(self.cards, np.array([keys.size]), keys, reserved.found)
            self._grow(self.count)  # to huge pages now: a table set whole may get no more rows
        return reserved.found

    def put_rows(
        self, rows: NDArray[np.float32], claim: Claim = lambda _: None
    ) -> NDArray[np.int64]:
        """Whole rows that were kept elsewhere, so it is no change. Returns their numbers."""
        keys = read_keys(rows, np.arange(len(rows)))
        found = self.add(keys, self.reserve(keys, claim))
        _scatter(self.slab, found, 0, rows)
        return found

    def bytes_for(self, new_rows: int) -> int:
        return new_rows * (self.row_bytes + _INDEX_BYTES_PER_ROW)

    def make_room(self, new_rows: int) -> None:
        """For the absent keys that were counted last."""
        self._grow(self.count + new_rows)
        self._index.make_room()

    def remove(self, keys: NDArray[np.uint64]) -> int:
        """Returns how many of the keys had a row."""
        found, before = self.find(keys).found, self.count  # which also brings them into cache
        held = found != ABSENT
        if not held.any():
            return 0
        last = np.arange(max(0, before - held.sum()), before)
        self.set_aside(np.concatenate([found[held], last]))
        moving = (read_keys(self.slab, last), self._stamps[last]) if self.epoch else None
        self._card[NUMBERING] += 1
        self._card[CHANGES] += 1
        self._index.remove(keys[held])
        if moving is not None:
            places = self.find(moving[0]).found
            self._stamps[places[places != ABSENT]] = moving[1][places != ABSENT]
        if (self._card[RESIDENT] - self.count) * self.row_bytes > self._spare_bytes_max:
            used_bytes = self.count * self.row_bytes
            self._memory.madvise(mmap.MADV_DONTNEED, used_bytes + -used_bytes % mmap.PAGESIZE)
            self._card[RESIDENT] = self.count
        return before - self.count

    def rows_at(self, positions: range) -> NDArray[np.int64]:
        return self._index.rows_at(positions)

    def walk(
        self,
        after_epoch: int | None = None,
        scratch: Path | None = None,
        among: NDArray[np.bool_] | None = None,
    ) -> Walk:
        """The rows as they are now, or some of them; perhaps only those changed after an epoch."""
        wanted = None if after_epoch is None else self._stamps[: self.count] > after_epoch
        if among is not None:
            wanted = among if wanted is None else wanted & among
        self._walks.add(walk := Walk(self.count, wanted, scratch))
        return walk

    def set_aside(self, found: NDArray[np.int64]) -> None:
        """Let walks keep these rows as they are now."""
        for walk in self._walks:
            walk.set_aside(self.slab, found)

    def writable(self, found: NDArray[np.int64]) -> NDArray[np.float32]:
        """The slab, for changing these rows."""
        about_to_change([self], self.cards, np.array([found.size]), found)
        return self.slab

    def expect(self, rows: int, claim: Claim) -> None:
        """Prepare an empty store for about this many rows, or refuse at once."""
        claim(rows * self.row_bytes)
        self._index.expect(rows)
        self._is_large = self.takes_huge_pages and rows >= _LARGE_ROWS

    def write(self, found: NDArray[np.int64], column: int, values: NDArray[np.float32]) -> None:
        if values.size:
            _scatter(self.writable(found), found, KEY_WORDS + column, values)

    def _grow(self, rows: int) -> None:
        if rows > ROWS_PER_SHARD_MAX:
            raise InvalidInputError(
                f"a table is limited to {ROWS_PER_SHARD_MAX} rows per shard", "too_large"
            )
        attention = self._move_to_huge_pages(rows) if self.takes_huge_pages else ROWS_PER_SHARD_MAX
        if rows > len(self.slab):
            self._enlarge(rows)
        self._card[ROOM] = min(len(self.slab), attention)

    def _move_to_huge_pages(self, rows: int) -> int:
        """Returns at how many rows there will be more to move."""
        written = self.count * self.row_bytes // buffers.HUGE_PAGE_BYTES * buffers.HUGE_PAGE_BYTES
        if self._gathered_bytes < written and not self._is_large:
            buffers.gather_huge_pages(self._memory, self._gathered_bytes, written)
            self._gathered_bytes = written
        if rows >= _LARGE_ROWS and not self._is_large:
            self._is_large = True
            buffers.prefer_huge_pages(self._memory)
        next_page = (self._gathered_bytes + buffers.HUGE_PAGE_BYTES) // self.row_bytes
        return ROWS_PER_SHARD_MAX if self._is_large else min(next_page, _LARGE_ROWS)

    def _enlarge(self, rows: int) -> None:
        # Pages beyond the last row are never touched, so the slack is not resident.
        size_bytes = max(self.row_bytes * rows, len(self._memory) * 5 // 4)
        size_bytes += -size_bytes % buffers.HUGE_PAGE_BYTES
        del self.slab
        try:
            self._memory.resize(size_bytes)  # moves page tables, not rows
            if self._is_large:
                buffers.prefer_huge_pages(self._memory)
        except (BufferError, SystemError):  # a view is still held, or the system has no mremap
            larger = buffers.map_memory(size_bytes)
            larger.write(memoryview(self._memory)[: self.row_bytes * self.count])
            self._memory = larger
        finally:
            self._view()

    def _view(self) -> None:
        rows = len(self._memory) // self.row_bytes
        cells = np.frombuffer(self._memory, np.float32, rows * self.row_bytes // 4)
        self.slab: NDArray[np.float32] = cells.reshape(rows, self.row_bytes // 4)
        self._card[SLAB] = cells.ctypes.data
        self._fit_stamps()

    def _fit_stamps(self) -> None:
        if self._stamps.size != (size := len(self.slab) if self.epoch else 0):
            stamps = np.zeros(size, np.uint8)  # resident only where they are written
            kept = min(size, self._stamps.size, self.count)
            stamps[:kept] = self._stamps[:kept]
            self._stamps, self._card[STAMPS] = stamps, stamps.ctypes.data


Stores = Sequence[RowStore | None]


def find(
    cards: Cards,
    sizes: NDArray[np.int64],
    widths: NDArray[np.int64],
    keys: NDArray[np.uint64],
    out: NDArray[np.float32],
) -> tuple[NDArray[np.int64], int]:
    """Each key's row number or ABSENT, and how many are absent. `out` may be empty."""
    found, work_bytes = buffers.flat(keys.size, np.int64), 128 * keys.size + out.nbytes
    runs = in_parts(keys.size, work_bytes, index.find, cards, sizes, widths, keys, found, out)
    return found, sum(runs)


def reserve(
    stores: Stores,
    cards: Cards,
    sizes: NDArray[np.int64],
    keys: NDArray[np.uint64],
    found: NDArray[np.int64],
    claim: Claim,
) -> None:
    lacking = np.zeros(cards.size, np.int64)
    if size_bytes := _measure(cards, sizes, keys, found, lacking):
        claim(size_bytes)
    for number in lacking.nonzero()[0].tolist():
        store = stores[number]
        assert store is not None, "a store that is passed over lacks nothing"
        store.make_room(int(lacking[number]))


def add(
    cards: Cards, sizes: NDArray[np.int64], keys: NDArray[np.uint64], found: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Give the reserved keys their rows, in `found`. Returns each store's first new row."""
    firsts = np.zeros(cards.size, np.int64)
    _add(cards, sizes, keys, found, firsts)
    return firsts


def about_to_change(
    stores: Stores, cards: Cards, sizes: NDArray[np.int64], found: NDArray[np.int64]
) -> None:
    if under_way:  # else no store need be asked for its own
        for store, rows in zip(stores, np.split(found, sizes.cumsum()), strict=False):
            if store is not None:
                store.set_aside(rows)
    _stamp(cards, sizes, found)


def read(
    slab: NDArray[np.float32], found: NDArray[np.int64], columns: range
) -> NDArray[np.float32]:
    """A copy of some columns of some rows."""
    out = buffers.empty((found.size, len(columns)), np.float32)
    if out.size:
        in_parts(found.size, out.nbytes, _gather, slab, found, KEY_WORDS + columns.start, out)
    return out


def read_keys(slab: NDArray[np.float32], found: NDArray[np.int64]) -> NDArray[np.uint64]:
    return read(slab, found, range(-KEY_WORDS, 0)).view(np.uint64).reshape(-1)


@kernel
def numbering_of(cards: Ints) -> np.uint64:
    """It stays the same for as long as these stores' rows keep their numbers."""
    total = np.uint64(0)
    for card in cards:
        total = mix(total + (uint64_at(card)[NUMBERING] if card else np.uint64(1)))
    return total


@kernel
def _measure(cards: Ints, sizes: Ints, keys: Keys, found: Ints, lacking: IntsOut) -> int:
    """The bytes that the absent keys need. `lacking` gets their number, where a store must grow."""
    size_bytes = start = 0
    for table in range(cards.size):
        stop = start + sizes[table]
        if cards[table]:
            facts = int64_at(cards[table])
            absent, is_crowded = count_absent(cards[table], keys[start:stop], found[start:stop])
            fresh = max(0, facts[COUNT] + absent - facts[RESIDENT])
            size_bytes += fresh * (4 * facts[WORDS] + _INDEX_BYTES_PER_ROW)
            if is_crowded or facts[COUNT] + absent > facts[ROOM]:
                lacking[table] = absent
        start = stop
    return size_bytes


@kernel
def _add(cards: Ints, sizes: Ints, keys: Keys, found: IntsOut, firsts: IntsOut) -> None:
    start = 0
    for table in range(cards.size):
        stop = start + sizes[table]
        if cards[table]:
            facts = int64_at(cards[table])
            firsts[table] = facts[COUNT]
            insert(cards[table], keys[start:stop], found[start:stop])
            facts[RESIDENT] = max(facts[RESIDENT], facts[COUNT])
        start = stop


@kernel
def _stamp(cards: Ints, sizes: Ints, found: Ints) -> None:
    start = 0
    for table in range(cards.size):
        epoch = int64_at(cards[table])[EPOCH] if cards[table] else 0
        if cards[table]:
            int64_at(cards[table])[CHANGES] += sizes[table]
        if epoch:
            stamps = uint8_at(int64_at(cards[table])[STAMPS])
            for i in range(start, start + sizes[table]):
                stamps[found[i]] = epoch
        if cards[table] and int64_at(cards[table])[MARKS]:
            marks = uint8_at(int64_at(cards[table])[MARKS])
            for row in found[start : start + sizes[table]]:
                marks[row] &= HEAT
        start += sizes[table]


@kernel
def _gather(start: Int, stop: Int, slab: Matrix, found: Ints, column: Int, out: MatrixOut) -> None:
    size = 4 * out.shape[1]
    for i in range(start, stop):
        if i + PREFETCH_ROWS < found.size:
            prefetch_bytes(row_address(slab, found[i + PREFETCH_ROWS]) + 4 * column, size)
        copy_floats(row_address(out, i), row_address(slab, found[i]) + 4 * column, out.shape[1])


@kernel
def _scatter(slab: MatrixOut, found: Ints, column: Int, values: Matrix) -> None:
    for i in range(found.size):
        if i + PREFETCH_ROWS < found.size:
            prefetch_row(slab, found[i + PREFETCH_ROWS])
        target = row_address(slab, found[i]) + 4 * column
        copy_floats(target, row_address(values, i), values.shape[1])
