"""A store whose rows in memory are only those in use. The others are in runs.

A key's row is the one in memory. Failing that, it has none if the key is among the tombstones in
memory. Failing that, its newest record in the runs decides. No result depends on which it is, so
rows move between memory and disk without a record in the log.

Rows are changed in memory only: whoever writes to a key has first brought it in. What changes the
store needs the table's turn to write. The slow halves, `Miss.read`, `Flush.write` and
`Merge.write`, need no turn.
"""

import copy
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import Ints, kernel
from shardwell.runtime.simd import int64_at, prefetch, uint8_at
from shardwell_server.tables.rows.card import CHANGES, HEAT, KEY_WORDS, MARKS, PULLED_MISSING
from shardwell_server.tables.rows.index import ABSENT, POSITIONS
from shardwell_server.tables.rows.row_store import Claim
from shardwell_server.tables.spill import filters, merges
from shardwell_server.tables.spill.blocks import PAGE_BYTES, TOMBSTONE, Records, Shape, keys_of
from shardwell_server.tables.spill.folder import RunFolder
from shardwell_server.tables.spill.merges import RUNS_MAX as RUNS_MAX
from shardwell_server.tables.spill.merges import Merge as Merge
from shardwell_server.tables.spill.runs import Run, write_run
from shardwell_server.tables.spill.scattered import ScatteredStore
from shardwell_server.tables.spill.tiers import Looked as Looked
from shardwell_server.tables.spill.tiers import Tiers

Keys = NDArray[np.uint64]

HOTTEST = HEAT
# A row's mark has its heat, and these bits, which any write clears.
_CLEAN = 1 << 6  # the runs have the row as it is
_LEAVING = 1 << 7  # a flush that is under way has it as it is
_EXTRA_BYTES = 10  # for each row: its mark, its stamp, and its key in a save that is under way
_EMPTY_BYTES = 256 << 10
_FLUSHES_REMEMBERED = 16
_MARKS_AHEAD = 64
_PARTITION = 1 << 32  # positions


class Backing(NamedTuple):
    """Where a shard's tables spill, and the claim for rows that no record has reserved."""

    folder: RunFolder
    claim: Claim


class Miss:
    """Distinct keys that may have rows on disk, and have none in memory."""

    def __init__(self, cache: "Cache", keys: Keys) -> None:
        self.cache = cache
        self.keys = keys
        self.flushes, self.era, self._tiers = cache.flushes, cache.era, cache.tiers

    @property
    def size_bytes(self) -> int:
        """Of its rows, and of two copies of them on their way in."""
        return 3 * self.cache.bytes_for(self.keys.size)

    def split(self, keys_max: int) -> list["Miss"]:
        """Keys of one block stay together, so that they still share a read."""
        keys = self.keys[np.argsort(self._tiers.shape.orders_of(self.keys))]
        parts = [copy.copy(self) for _ in range(0, keys.size, keys_max)]
        for part, own in zip(parts, np.array_split(keys, len(parts)), strict=True):
            part.keys = own
        return parts

    def read(self, words: int | None = None) -> Looked:
        return self._tiers.look_up(self.keys, words or self._tiers.shape.row_words, self.era)


class NotInMemoryError(Exception):
    """A pull has found that it needs the disk. It never leaves the shard."""

    def __init__(self, misses: list[Miss]) -> None:
        self.misses = misses


class Flush(NamedTuple):
    """Copies of changed `rows` that are to leave memory, and the keys that are `gone`."""

    positions: range
    rows: NDArray[np.float32]
    stamps: NDArray[np.uint8]
    gone: Keys
    era: int

    def write(self, tiers: Tiers) -> Run | None:
        shape, gone = tiers.shape, self.gone.view(np.float32).reshape(-1, KEY_WORDS)
        parts = [Records.of(shape, self.stamps, self.rows), Records.of(shape, TOMBSTONE, gone)]
        records = Records.newest_of(parts)
        words = filters.words_for(records.orders.size, merges.NEWER_BITS_PER_KEY)
        return write_run(tiers.folder, shape, self.positions, [records], words, self.era)


class Cache(ScatteredStore):
    def __init__(self, folder: RunFolder, columns: int, salt: int) -> None:
        self._marks = np.zeros(0, np.uint8)
        super().__init__(columns, salt)
        self.tiers = Tiers(folder, Shape.of(KEY_WORDS + columns, salt))
        self.merges_due: list[Merge] = []
        self.gone = ScatteredStore(0, salt)  # tombstones, and keys that a read did not find
        self.cold_rows = 0  # that are only on disk
        self.era = 0  # it grows whenever the stamps are forgotten
        self.flushes = 0
        self.hand = 0  # the position that this lap of sweeps has reached
        self._flushed = deque[NDArray[np.uint64]](maxlen=_FLUSHES_REMEMBERED)  # their filters

    @property
    def held(self) -> int:
        return self.count + self.cold_rows

    @property
    def cached_bytes(self) -> int:
        """The memory that sweeps can free."""
        return self.grown_bytes + _EXTRA_BYTES * self.count + self.gone.grown_bytes

    @property
    def fixed_bytes(self) -> int:
        """The memory that they cannot."""
        return self.tiers.index_bytes + _EMPTY_BYTES

    @property
    def stale_bytes(self) -> int:
        """At least about so much of the disk can be freed: old records, and the runs' padding."""
        old_records = max(0, self.tiers.records - self.held)
        return old_records * self.row_bytes + self.tiers.newer_runs * PAGE_BYTES

    @property
    def merged_bytes(self) -> int:
        """Of disk, if all its rows left memory and were merged."""
        shape = self.tiers.shape
        return int(
            self.held * (shape.block_bytes / shape.block_rows + merges.OLDEST_BITS_PER_KEY / 8)
        )

    def forget_stamps(self) -> None:
        super().forget_stamps()
        self.era += 1

    def remove(self, keys: Keys) -> int:
        """Those that are in memory."""
        keys = keys[self.find(keys).found != ABSENT]
        self.note_gone(keys[self.tiers.may_hold(keys)])
        return super().remove(keys)

    def remove_cold(self, keys: Keys) -> None:
        """They are distinct, and each has a row on disk and none in memory."""
        self.note_gone(keys)
        self.cold_rows -= keys.size
        self._card[CHANGES] += bool(keys.size)

    def note_gone(self, keys: Keys) -> None:
        if keys.size:
            self.gone.put_rows(np.ascontiguousarray(keys).view(np.float32).reshape(-1, KEY_WORDS))

    def note_pulled_cold(self, count: int) -> None:
        self._card[PULLED_MISSING] -= count

    # From the disk.

    def miss_of(self, absent: Keys) -> Miss | None:
        keys = absent[self.tiers.may_hold(absent)]
        if keys.size and self.gone.count:
            keys = keys[self.gone.find(keys).found == ABSENT]
        if not keys.size:
            return None
        keys.sort()
        return Miss(self, keys[np.append(True, keys[1:] != keys[:-1])])

    def take_in(self, miss: Miss, looked: Looked) -> None:
        """What was read, but for any key that has been written since the miss."""
        if (since := self.flushes - miss.flushes) > len(self._flushed):
            return
        is_current, orders = self._is_unknown(miss.keys), self.tiers.shape.orders_of(miss.keys)
        for words in list(self._flushed)[len(self._flushed) - since :]:
            is_current &= ~filters.may_hold(words, orders)
        self.note_gone(miss.keys[is_current & ~looked.is_held])
        wanted = is_current & looked.is_held
        self.put(looked.rows[wanted], looked.stamps[wanted] * (miss.era == self.era), _CLEAN | 1)

    def cold_at(self, positions: range) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.float32]]]:
        """The stamps and rows of the keys there that are only on disk. It blocks."""
        for records in self.tiers.held_at(positions, self.era):
            tags, rows = records.copies(self.tiers.shape.row_words)
            wanted = self._is_unknown(keys_of(rows))
            yield tags[wanted].astype(np.uint8), rows[wanted]

    def bring_in_all(self, positions: range, claim: Claim) -> None:
        """They are the first to leave again."""
        for stamps, rows in self.cold_at(positions):
            claim(self.bytes_for(len(rows)))
            self.put(rows, stamps, _CLEAN)

    def put(self, rows: NDArray[np.float32], stamps: NDArray[np.uint8] | int, mark: int) -> None:
        """Rows that have so far counted as cold."""
        found = self.put_rows(rows)
        self._marks[found] = mark
        if self.epoch:
            self._stamps[found] = stamps
        self.cold_rows -= len(rows)

    def changed_rows(self) -> NDArray[np.bool_]:
        """By row number, whether the runs lack it as it is."""
        return np.asarray(self._marks[: self.count] & _CLEAN == 0)

    # To the disk. One flush at a time, and beside it one merge.

    def sweep(self, step_bytes: int, heat_max: int) -> Flush | None:
        """Cool the next slice's rows, and let those go that were no hotter than `heat_max`.

        With a heat below 0, only tombstones are written.
        """
        positions, most = self._next_slice(step_bytes), max(1, step_bytes // self.row_bytes)
        self.hand, rows = positions.stop, self.rows_at(positions)
        marks = self._marks[rows]
        heat = marks & HEAT
        if heat_max >= 0:
            self._marks[rows] = marks - heat + (heat >> 1)
        leaves = heat.astype(np.int8) <= heat_max
        changed = rows[leaves & (marks & _CLEAN == 0)][:most]
        self._marks[changed] |= _LEAVING
        stamps = self._stamps[changed] if self.epoch else np.zeros(changed.size, np.uint8)
        gone = keys_of(self.gone.slab[self.gone.rows_at(positions)])
        flush = Flush(positions, self.slab.take(changed, axis=0), stamps, gone, self.era)
        self._evict(rows[leaves & (marks & _CLEAN != 0)][:most])
        return flush if changed.size or gone.size else None

    def finish_flush(self, flush: Flush, run: Run | None) -> None:
        assert run is not None, "a flush has records"
        self.take_tiers(self.tiers.replaced(flush.positions, (), run))
        self.flushes += 1
        self._flushed.append(run.filter)
        keys = keys_of(flush.rows)
        found = self.find(keys).found
        self.gone.drop(np.concatenate([flush.gone, keys]))
        self.note_gone(keys[found == ABSENT])  # deleted meanwhile
        rows = found[found != ABSENT]
        rows = rows[self._marks[rows] & _LEAVING != 0]
        self._marks[rows] ^= _LEAVING | _CLEAN
        self._evict(rows[self._marks[rows] == _CLEAN])

    def take_tiers(self, tiers: Tiers) -> None:
        self.tiers = tiers
        self.plan_merges()

    def plan_merges(self) -> None:
        self.merges_due = merges.due(self.tiers, is_pressed=False)

    def merges_under_pressure(self) -> list[Merge]:
        return merges.due(self.tiers, is_pressed=True)

    def split(self, positions: range) -> None:
        self.take_tiers(self.tiers.split(positions))

    def write_merge(self, merge: Merge) -> Run | None:
        tiers = self.tiers
        return merge.write(tiers, self.era, min(1, self.held / max(1, tiers.records)))

    def finish_merge(self, merge: Merge, run: Run | None) -> None:
        self.take_tiers(self.tiers.replaced(merge.part.positions, merge.part.runs, run))

    def _next_slice(self, step_bytes: int) -> range:
        """It is split until its rows in memory make one step."""
        while True:
            positions = self.tiers.slice_at(self.hand % POSITIONS).positions
            size_bytes = sum(
                each.count_near(positions) * each.row_bytes for each in (self, self.gone)
            )
            if size_bytes > step_bytes and len(positions) > _PARTITION:
                self.split(positions)
            elif size_bytes or positions.stop == POSITIONS:
                return positions
            else:
                self.hand = positions.stop

    def _evict(self, rows: NDArray[np.int64]) -> None:
        if rows.size:
            changes = self.changes
            self.drop(keys_of(self.slab[rows, :KEY_WORDS]))
            self._card[CHANGES] = changes
            self.cold_rows += rows.size

    def _is_unknown(self, keys: Keys) -> NDArray[np.bool_]:
        """Whether memory has neither a row nor a tombstone."""
        return np.asarray(
            (self.find(keys).found == ABSENT) & (self.gone.find(keys).found == ABSENT)
        )

    def _view(self) -> None:
        super()._view()
        marks = np.zeros(len(self.slab) + 1, np.uint8)  # resident only where they are written
        marks[: self.count] = self._marks[: self.count]
        self._marks, self._card[MARKS] = marks, marks.ctypes.data


def bring_in(misses: list[Miss], claim: Claim) -> None:
    """Within the turn that found them. It blocks."""
    for miss in misses:
        claim(miss.size_bytes)
        miss.cache.take_in(miss, miss.read())


@kernel
def touch(cards: Ints, sizes: Ints, found: Ints) -> None:
    """Heat the rows that were found. Reads that overlap may lose a step, and nothing else."""
    start = 0
    for table in range(cards.size):
        if cards[table] and int64_at(cards[table])[MARKS]:
            marks = uint8_at(int64_at(cards[table])[MARKS])
            for i in range(start, start + sizes[table]):
                ahead = found[min(i + _MARKS_AHEAD, found.size - 1)]
                prefetch(int64_at(cards[table])[MARKS] + ahead)
                if found[i] != ABSENT:
                    marks[found[i]] += marks[found[i]] & HEAT != HEAT
        start += sizes[table]
