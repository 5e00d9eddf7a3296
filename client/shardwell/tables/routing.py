"""Removes the repeats from a plan's keys, groups them by shard, and moves rows to and fro.

The caller's keys are items. Their distinct keys are grouped by shard and then by table, and so are
the flat rows that are sent or received. One kernel call serves any number of tables.
"""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import COUNT_COLUMNS, Bundle, Floats
from shardwell.protocol.layout import ONE_SHARD, Layout, owner_of
from shardwell.protocol.plans import Plan, PlannedTable
from shardwell.runtime import buffers
from shardwell.runtime.jit import (
    Bits,
    Flag,
    Int,
    IntRows,
    IntRowsOut,
    Ints,
    IntsOut,
    Keys,
    KeysOut,
    Matrix,
    Vector,
    VectorOut,
    WordsOut,
    inlined,
    kernel,
    mix,
)
from shardwell.runtime.simd import (
    add_floats,
    address_of,
    copy_floats,
    prefetch,
    prefetch_bytes,
    start_of,
    zero_floats,
)

# Where the caller's rows are. For each run of items: how many, the width of their rows, the
# address of the first row, and the bytes from one to the next.
Runs = NDArray[np.int64]

LEFT_OUT = -1  # in `inverse`, for an item that has no key, such as padding
# Results do not depend on it, and without it chosen keys could make probing quadratic.
_SALT = np.uint64(secrets.randbits(64))
_AHEAD = 16  # items whose cache misses overlap; the hardware follows no long stride
_ONE_COLUMN = Plan([PlannedTable("keys", None, 1)])


@dataclass(slots=True)
class Routing:
    """Item `i` has the `inverse[i]`-th key to be seen.

    The `n`-th key to be seen is `keys[places[n]]`, and its row starts at word `offsets[n]`.
    `sizes` counts the keys by shard and table. `edges` has each shard's first key and first word.
    """

    plan: Plan
    layout: Layout
    keys: NDArray[np.uint64]
    sizes: NDArray[np.int64]
    edges: list[list[int]]
    inverse: NDArray[np.int64]
    places: NDArray[np.int64]
    offsets: NDArray[np.int64]
    _word_runs: list[list[slice]] | None = None

    @property
    def words(self) -> int:
        return self.edges[-1][1]

    def bundles(
        self,
        values: Floats | None = None,
        counts: Floats | None = None,
        rates: NDArray[np.float64] | None = None,
    ) -> Iterator[tuple[int, Bundle, slice]]:
        """For each shard that owns any key: its number, its bundle and its run of the words."""
        key = word = 0
        for shard, (key_end, word_end) in enumerate(self.edges[1:]):
            if key < key_end:
                words = slice(word, word_end)
                bundle = Bundle(
                    self.plan, self.sizes[shard], self.keys[key:key_end], word_end - word
                )
                if values is not None:
                    bundle.values, bundle.rates = values[words], rates
                    bundle.counts = None if counts is None else counts[key:key_end]
                yield shard, bundle, words
            key, word = key_end, word_end

    def by_table(self) -> list[tuple[NDArray[np.uint64], list[slice]]]:
        """Each table's distinct keys, and the runs of the flat rows that are theirs."""
        key_runs = _runs_by_table(self.sizes)
        keys = [
            np.concatenate([self.keys[:0], *(self.keys[run] for run in own)]) for own in key_runs
        ]
        return list(zip(keys, self.word_runs(), strict=True))

    def word_runs(self) -> list[list[slice]]:
        if self._word_runs is None:
            self._word_runs = _runs_by_table(self.sizes * self.plan.widths)
        return self._word_runs

    def spread(self, rows: Floats, runs: Runs) -> None:
        """Copy each item's row from the flat `rows` to where `runs` say."""
        assert rows.size == self.edges[-1][1], "the kernel would read beyond the rows"
        spread(rows, self.inverse, self.offsets, runs)

    def combine(self, runs: Runs, *, add: bool) -> tuple[Floats, bool]:
        """Flat rows, one for each key: the sum of its items' rows, in order, or the last one.

        It also says whether they, and all the items' rows, are finite.
        """
        rows = buffers.flat(self.edges[-1][1], np.float32)
        return rows, combine(runs, self.inverse, self.offsets, add, rows)

    def combine_counts(self, counts: Floats) -> Floats:
        """From a row for each item. Shows and clicks are summed, and a key's last slot wins."""
        assert counts.shape == (self.inverse.size, COUNT_COLUMNS)
        counts = np.ascontiguousarray(counts)  # NumPy may join broadcast rows column by column
        runs, offsets = runs_of([counts]), COUNT_COLUMNS * self.places[: self.keys.size]
        sums, last = np.empty((2, self.keys.size, COUNT_COLUMNS), np.float32)
        combine(runs, self.inverse, offsets, True, sums.reshape(-1))
        combine(runs, self.inverse, offsets, False, last.reshape(-1))
        sums[:, -1] = last[:, -1]
        return sums


def route(
    plan: Plan, sizes: NDArray[np.int64], keys: NDArray[np.uint64], layout: Layout
) -> Routing:
    """Table `n` has the next `sizes[n]` of the flat keys."""
    items, flat = keys.size, buffers.flat
    slots = flat(1 << (3 * items).bit_length(), np.uint32)
    seen, grouped = flat(items, np.uint64), flat(items, np.uint64)
    inverse, places, offsets = flat(items, np.int64), flat(items, np.int64), flat(items, np.int64)
    counts = np.zeros((layout.count, sizes.size), np.int64)
    edges = np.zeros((layout.count + 1, 2), np.int64)
    found = _route(
        keys, sizes, plan.widths, plan.blocks, _SALT, slots, seen,
        grouped, counts, edges, inverse, places, offsets,
    )  # fmt: skip
    assert found >= 0, "the sizes do not add up, or a block is beyond its table"
    return Routing(plan, layout, grouped[:found], counts, edges.tolist(), inverse, places, offsets)


def distinct(keys: NDArray[np.uint64]) -> Routing:
    """As for one table on one shard: item `i` is `keys[inverse[i]]`."""
    return route(_ONE_COLUMN, np.array([keys.size]), keys, ONE_SHARD)


def take_runs(rows: Floats, runs: list[slice], width: int) -> Floats:
    """One table's rows, by what `by_table` gives."""
    return np.concatenate([rows[:0], *(rows[run] for run in runs)]).reshape(-1, width)


def put_runs(rows: Floats, runs: list[slice], own: Floats) -> None:
    rest = own.reshape(-1)
    for run in runs:
        rows[run], rest = np.split(rest, [run.stop - run.start])


def has_repeats(sizes: NDArray[np.int64], keys: NDArray[np.uint64]) -> bool:
    """Whether any table has a key twice."""
    slots = buffers.flat(1 << (3 * keys.size).bit_length(), np.uint32)
    return _has_repeats(keys, sizes, _SALT, slots)


def runs_of(arrays: Sequence[Floats]) -> Runs:
    """For plain matrices with a row for each item. They must outlive the runs' use."""
    runs = np.empty((len(arrays), 4), np.int64)
    for number, matrix in enumerate(arrays):
        _describe_run(matrix, runs, number)
    return runs


def flat_runs(rows: Floats, sizes: NDArray[np.int64], widths: NDArray[np.int64]) -> Runs:
    """For tables whose rows follow each other."""
    words = sizes * widths
    return np.stack([sizes, widths, start_of(rows) + 4 * (words.cumsum() - words), 4 * widths], 1)


def _runs_by_table(lengths: NDArray[np.int64]) -> list[list[slice]]:
    """From the lengths of runs that are in order of shard, and then of table."""
    ends = lengths.cumsum().reshape(lengths.shape)
    return [
        [slice(end - length, end) for end, length in zip(*own, strict=True) if length]
        for own in zip(ends.T.tolist(), lengths.T.tolist(), strict=True)
    ]


@kernel
def _describe_run(matrix: Matrix, runs: IntRowsOut, number: Int) -> None:
    count, width = matrix.shape
    runs[number, 0], runs[number, 1] = count, width
    runs[number, 2], runs[number, 3] = address_of(matrix), 4 * width


@inlined
def _cleared(slots: WordsOut, items: int) -> np.uint64:
    """Empty enough slots for one table's items, and give their mask. Few stay in cache."""
    size = 1
    while size <= 3 * items:
        size *= 2
    for slot in range(size):
        slots[slot] = 0
    return np.uint64(size - 1)


@inlined
def _deduplicate(
    keys: Keys, salt: np.uint64, slots: WordsOut, seen: KeysOut, before: int, inverse: IntsOut
) -> int:
    """Only a collision is a branch: whether a key is new cannot be predicted."""
    one, mask, count = np.uint64(1), _cleared(slots, keys.size), np.uint64(before)
    for i in range(keys.size):  # until its turn, an item's own cell holds its slot
        inverse[i] = mix(keys[i] ^ salt) & mask
    for i in range(keys.size):
        prefetch(address_of(slots) + 4 * inverse[np.uint64(min(i + _AHEAD, keys.size - 1))])
        key, slot = keys[i], np.uint64(inverse[i])
        seen[count] = key  # where an empty slot leads, so that it matches
        number = min(np.uint64(slots[slot]) - one, count)
        while seen[number] != key:
            slot = (slot + one) & mask
            number = min(np.uint64(slots[slot]) - one, count)
        slots[slot], inverse[i] = number + one, number
        count = max(count, number + one)
    return int(np.int64(count))


@kernel
def _route(
    keys: Keys,
    sizes: Ints,
    widths: Ints,
    blocks: Ints,
    salt: Bits,
    slots: WordsOut,
    seen: KeysOut,
    grouped: KeysOut,
    counts: IntRowsOut,
    edges: IntRowsOut,
    inverse: IntsOut,
    places: IntsOut,
    offsets: IntsOut,
) -> int:
    """Returns the number of distinct keys, or -1 for input that it cannot place."""
    shards, item, found = counts.shape[0], 0, 0
    for table in range(sizes.size):
        before, end = found, item + sizes[table]
        if not item <= end <= keys.size:
            return -1
        found = _deduplicate(keys[item:end], salt, slots, seen, before, inverse[item:end])
        for n in range(np.uint64(before), np.uint64(found)):
            places[n] = owner = owner_of(seen[n], shards, blocks[table])
            if owner == shards:
                return -1
            counts[np.uint64(owner), table] += 1
        item = end
    # Until the keys are placed, a shard's edge is one row down, and serves as its cursor.
    key = word = 0
    for shard in range(shards):
        edges[shard + 1, 0], edges[shard + 1, 1] = key, word
        for table in range(sizes.size):
            key, word = key + counts[shard, table], word + counts[shard, table] * widths[table]
    before = 0
    for table in range(sizes.size):
        end, width = before, widths[table]
        for shard in range(shards):
            end += counts[shard, table]
        for n in range(np.uint64(before), np.uint64(end)):
            cursor = np.uint64(places[n] + 1)
            key, word = edges[cursor, 0], edges[cursor, 1]
            grouped[np.uint64(key)], places[n], offsets[n] = seen[n], key, word
            edges[cursor, 0], edges[cursor, 1] = key + 1, word + width
        before = end
    return found if item == keys.size else -1


@kernel
def _has_repeats(keys: Keys, sizes: Ints, salt: Bits, slots: WordsOut) -> bool:
    one, start = np.uint64(1), 0
    for table in range(sizes.size):
        mask = _cleared(slots, sizes[table])
        for i in range(np.uint64(start), np.uint64(start + sizes[table])):
            slot = mix(keys[i] ^ salt) & mask
            while slots[slot]:
                if keys[np.uint64(slots[slot]) - one] == keys[i]:
                    return True
                slot = (slot + one) & mask
            slots[slot] = i + one
        start += sizes[table]
    return False


@inlined
def _prefetch_key_row(rows: Vector, inverse: Ints, offsets: Ints, item: int, width: int) -> None:
    """That of an item some way ahead of this one."""
    number = inverse[np.uint64(min(int(np.int64(item)) + _AHEAD, inverse.size - 1))]
    if number != LEFT_OUT:
        prefetch_bytes(address_of(rows) + 4 * offsets[np.uint64(number)], 4 * width)


@kernel
def combine(runs: IntRows, inverse: Ints, offsets: Ints, add: Flag, rows: VectorOut) -> bool:
    """Whether all that it wrote was finite: a second pass would find the rows out of cache."""
    item, seen, is_finite = 0, 0, True
    for run in range(runs.shape[0]):
        count, width, source, stride = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        for i in range(np.uint64(item), np.uint64(item + count)):
            number = inverse[i]
            prefetch_bytes(source + _AHEAD * stride, 4 * width)
            _prefetch_key_row(rows, inverse, offsets, i, width)
            if number != LEFT_OUT:
                target = address_of(rows) + 4 * offsets[np.uint64(number)]
                # Whether a key is new cannot be predicted, so that is no branch. A new one's row
                # is its item's plus nought times the same, which has the item's bits.
                keeps = -np.int64(add and number < seen)
                first = int(target & keeps | source & ~keeps)
                is_finite &= add_floats(target, first, source, width, np.float32(-keeps))
                seen = max(seen, number + 1)
            source += stride
        item += count
    return is_finite


@kernel
def spread(rows: Vector, inverse: Ints, offsets: Ints, runs: IntRows) -> None:
    item = 0
    for run in range(runs.shape[0]):
        count, width, target, stride = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        for i in range(np.uint64(item), np.uint64(item + count)):
            number = inverse[i]
            prefetch_bytes(target + _AHEAD * stride, 4 * width)
            _prefetch_key_row(rows, inverse, offsets, i, width)
            if number == LEFT_OUT:
                zero_floats(target, width)
            else:
                copy_floats(target, address_of(rows) + 4 * offsets[np.uint64(number)], width)
            target += stride
        item += count
