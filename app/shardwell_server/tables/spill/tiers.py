"""All runs of one store at one instant. A change makes new `Tiers`, so a reader can keep the old.

The positions are cut into slices, and each slice has its own runs, the newest first. The newest
record of a key is the one that counts. After a slice is split, its halves share its runs.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import IntRows, Ints, IntsOut, Keys, inlined, kernel
from shardwell.runtime.simd import address_of, prefetch, uint64_at
from shardwell_server.tables.rows.index import POSITIONS
from shardwell_server.tables.spill import blocks
from shardwell_server.tables.spill.blocks import REST_BITS, TOMBSTONE, Orders, Records, Shape
from shardwell_server.tables.spill.filters import line_of, passes
from shardwell_server.tables.spill.folder import RunFolder
from shardwell_server.tables.spill.runs import WINDOW_BYTES, Facts, Run, merged

_FILTER, _FILTER_WORDS, _FIRSTS, _BLOCKS, _HANDLE, _SEAL, _ERA = range(7)  # of a run's card
_NO_RUN = -1
_AHEAD = 8  # keys whose cache misses overlap


class Slice(NamedTuple):
    positions: range
    runs: tuple[Run, ...]

    @property
    def is_shared(self) -> bool:
        return self.runs[-1].share_in(self.positions) < 1

    def records(self) -> list[float]:
        """About how many each run has here."""
        return [run.facts.records * run.share_in(self.positions) for run in self.runs]

    def size_bytes(self) -> float:
        return sum(run.file.size_bytes * run.share_in(self.positions) for run in self.runs)


class Looked(NamedTuple):
    """For each key, whether it has a row; and if so, its stamp and the row."""

    is_held: NDArray[np.bool_]
    stamps: NDArray[np.uint8]
    rows: NDArray[np.float32]


class Tiers:
    def __init__(self, folder: RunFolder, shape: Shape, slices: Sequence[Slice] = ()) -> None:
        self.folder = folder
        self.shape = shape
        self.slices = slices or [Slice(range(POSITIONS), ())]
        self._runs = [run for each in self.slices for run in each.runs]
        self._starts = [each.positions.start for each in self.slices]
        self._first_orders = np.array(self._starts, np.uint64) << np.uint64(REST_BITS)
        self._first_runs = np.cumsum([0, *(len(each.runs) for each in self.slices)])
        self._cards = np.array(list(map(_card_of, self._runs)), np.int64).reshape(-1, _ERA + 1)
        distinct = set(self._runs)
        self.files = frozenset(run.file for run in distinct)
        self.index_bytes = sum(run.facts.index_bytes for run in distinct)
        self.records = sum(run.facts.records for run in distinct)
        self.newer_runs = sum(len(each.runs[1:]) for each in self.slices)
        self.most_runs = int(np.diff(self._first_runs).max())
        # A shared run is freed only once all of it has been merged, so it counts whole.
        self.largest_bytes = max(sum(run.file.size_bytes for run in s.runs) for s in self.slices)

    @classmethod
    def reopen(cls, folder: RunFolder, shape: Shape, listed: NDArray[np.int64]) -> "Tiers":
        opened: dict[int, Run] = {}
        slices: dict[range, list[Run]] = {}
        for start, stop, *facts in listed.tolist():
            runs = slices.setdefault(range(start, stop), [])
            if number := facts[0]:
                runs.append(opened.get(number) or Run.reopen(folder, shape, Facts(*facts)))
                opened[number] = runs[-1]
        return cls(folder, shape, [Slice(each, tuple(runs)) for each, runs in slices.items()])

    def listed(self) -> NDArray[np.int64]:
        """For each run of each slice, the slice's edges and the run's facts. Zeros are no run."""
        none = [0] * len(Facts._fields)
        return np.array(
            [
                [positions.start, positions.stop, *facts]
                for positions, runs in self.slices
                for facts in [list(run.facts) for run in runs] or [none]
            ],
            np.int64,
        )

    def slice_at(self, position: int) -> Slice:
        return self.slices[bisect_right(self._starts, position) - 1]

    def split(self, whole: range) -> "Tiers":
        slices, middle = list[Slice](), len(whole) // 2
        for positions, runs in self.slices:
            parts = (whole[:middle], whole[middle:]) if positions == whole else (positions,)
            slices += [Slice(part, runs) for part in parts]
        return Tiers(self.folder, self.shape, slices)

    def replaced(self, within: range, old: Sequence[Run], new: Run | None) -> "Tiers":
        """`new` takes the place of `old`, which are neighbours. With no `old`, it goes first."""
        slices = []
        for positions, runs in self.slices:
            first = runs.index(old[0]) if old and positions.start in within else 0
            changed = (*runs[:first], *([new] if new else ()), *runs[first + len(old) :])
            slices.append(Slice(positions, changed if positions.start in within else runs))
        return Tiers(self.folder, self.shape, slices)

    def may_hold(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """It reads nothing. A key for which it says no has no record."""
        runs = np.full(keys.size, _NO_RUN)
        if self._runs:
            self._advance(self.shape.orders_of(keys), runs)
        return np.asarray(runs != _NO_RUN)

    def look_up(self, keys: NDArray[np.uint64], words: int, era: int) -> Looked:
        """Of each row, the first `words`."""
        orders, stamps = self.shape.orders_of(keys), np.zeros(keys.size, np.uint8)
        found = Looked(np.zeros(keys.size, np.bool_), stamps, np.empty((keys.size, words), "f4"))
        left = np.argsort(orders)  # so that keys of one block share a read
        runs, step = np.full(keys.size, _NO_RUN), max(1, WINDOW_BYTES // self.shape.block_bytes)
        while left.size:
            self._advance(orders[left], runs)
            left, runs = left[runs != _NO_RUN], runs[runs != _NO_RUN]
            by_run = np.argsort(runs, kind="stable")
            left, runs, is_settled = left[by_run], runs[by_run], np.zeros(left.size, np.bool_)
            for start in range(0, left.size, step):
                batch, own = left[start : start + step], runs[start : start + step]
                records = self._search(keys[batch], orders[batch], own)
                is_settled[start : start + step] = is_there = records.addresses != 0
                tags, found.rows[batch[is_there]] = records.take(is_there).copies(words)
                found.is_held[batch[is_there]] = tags < TOMBSTONE
                stamps[batch[is_there]] = tags * (self._cards[own[is_there], _ERA] == era)
            left, runs = left[~is_settled], runs[~is_settled]
        return found

    def held_at(self, positions: range, era: int, after: int | None = None) -> Iterator[Records]:
        """The rows there; perhaps only those with a stamp that is `after` an epoch."""
        for shared, runs in self._slices_within(positions):
            while (
                runs and after is not None and runs[-1].last_stamp * (runs[-1].era == era) <= after
            ):
                runs = runs[:-1]
            for records in merged(self.shape, runs, shared, era):
                tags = records.tags()
                yield records.take((tags < TOMBSTONE) & (after is None or tags > after))

    def spans_at(self, positions: range) -> list[tuple[Run, range]]:
        """The blocks that `held_at` reads."""
        slices = self._slices_within(positions)
        return [(run, run.span_at(shared)) for shared, runs in slices for run in runs]

    def _slices_within(self, positions: range) -> Iterator[Slice]:
        for own, runs in self.slices[bisect_right(self._starts, positions.start) - 1 :]:
            if not (
                shared := range(max(own.start, positions.start), min(own.stop, positions.stop))
            ):
                return
            yield Slice(shared, runs)

    def _advance(self, orders: Orders, runs: NDArray[np.int64]) -> None:
        _advance(self._first_orders, self._first_runs, self._cards, orders, runs)

    def _search(self, keys: NDArray[np.uint64], orders: Orders, runs: NDArray[np.int64]) -> Records:
        """Each key's record in its run, or else the address 0."""
        _blocks_of(self._cards, orders, runs, numbers := np.empty(keys.size, np.int64))
        is_new = (np.diff(runs, prepend=-1) != 0) | (np.diff(numbers, prepend=-1) != 0)
        runs, numbers, shape = runs[is_new], numbers[is_new], self.shape
        found, cards = shape.empty_blocks(runs.size), self._cards[runs]
        try:
            self.folder.disk.read_blocks(
                cards[:, _HANDLE], numbers * shape.block_bytes, found.view(np.uint8)
            )
            is_sound = blocks.first_damaged(found, cards[:, _SEAL] + numbers) is None
        except OSError:
            is_sound = False
        for at in range(0 if is_sound else runs.size):  # one by one, to name the block at fault
            found[at] = self._runs[runs[at]].read(range(numbers[at], numbers[at] + 1))
        self.folder.blocks_read += runs.size
        return Records(orders, blocks.search(shape, found, np.cumsum(is_new) - 1, keys), [found])


def _card_of(run: Run) -> tuple[int, ...]:
    return (
        *(run.filter.ctypes.data, run.filter.size, run.firsts.ctypes.data, run.firsts.size),
        *(run.file.handle, run.seal, run.era),
    )


@inlined
def _last_not_above(address: int, size: int, order: np.uint64) -> int:
    """In a sorted array; or else 0."""
    low = 0
    while size > 1:
        half = size // 2
        low += half * (uint64_at(address)[low + half] <= order)
        size -= half
    return low


@kernel
def _advance(
    first_orders: Keys, first_runs: Ints, cards: IntRows, orders: Keys, runs: IntsOut
) -> None:
    """Move each key on to its next older run whose filter it passes. It starts and ends at none."""
    for i in range(-_AHEAD, orders.size):
        if i + _AHEAD < orders.size:
            order = orders[i + _AHEAD]
            own = _last_not_above(address_of(first_orders), first_orders.size, order)
            for run in range(first_runs[own], first_runs[own + 1]):
                prefetch(line_of(cards[run, _FILTER], cards[run, _FILTER_WORDS], order))
        if i >= 0:
            order = orders[i]
            own = _last_not_above(address_of(first_orders), first_orders.size, order)
            first, runs[i] = max(runs[i] + 1, first_runs[own]), _NO_RUN
            for run in range(first, first_runs[own + 1]):
                if passes(line_of(cards[run, _FILTER], cards[run, _FILTER_WORDS], order), order):
                    runs[i] = run
                    break


@kernel
def _blocks_of(cards: IntRows, orders: Keys, runs: Ints, numbers: IntsOut) -> None:
    for i in range(orders.size):
        numbers[i] = _last_not_above(cards[runs[i], _FIRSTS], cards[runs[i], _BLOCKS], orders[i])
