"""Deduplicates keys and groups them by shard, and gathers and scatters the matching rows.

Terms: an *item* is one occurrence of a key in the caller's input. A *word* is one float32. *Flat
rows* are one array with a row for every distinct key, ordered by shard and then by table, so that
each shard's request or reply is a contiguous slice. One kernel call handles any number of tables.
"""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import COUNT_COLUMNS, Bundle, Floats
from shardwell.protocol.layout import ONE_SHARD, ShardLayout, owner_of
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
    rows_ahead,
    start_of,
    zero_floats,
)

# Locates the caller's rows in memory, so that kernels use them in place. Each row of this matrix
# describes a run of consecutive items: (item count, row width, first row's address, byte stride).
Runs = NDArray[np.int64]

NO_KEY = -1  # in `inverse`, for an item that has no key, such as padding
# Salts the hash table, so that crafted keys cannot make probing quadratic. Results are unaffected.
_SALT = np.uint64(secrets.randbits(64))
_AHEAD = 16  # the prefetch distance in a hash table, in items
_ONE_COLUMN = Plan([PlannedTable("keys", None, 1)])


@dataclass(slots=True)
class Routing:
    """The mapping between a batch's items and its distinct keys, which `keys` has in flat order.

    Distinct keys are numbered in order of first appearance, and item `i` has number `inverse[i]`.
    Key number `n` is `keys[places[n]]`, and its flat row starts at word `offsets[n]`.

    `sizes[shard, table]` counts distinct keys. `edges[shard]` is the index of that shard's first
    key and of its first word, and a final entry has the totals.
    """

    plan: Plan
    layout: ShardLayout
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
        """Yield (shard, bundle, slice of the flat rows) for every shard that owns a key."""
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
        """Return each table's distinct keys, and the slices of the flat rows that hold them."""
        key_runs = _runs_by_table(self.sizes)
        keys = [
            np.concatenate([self.keys[:0], *(self.keys[run] for run in runs)]) for runs in key_runs
        ]
        return list(zip(keys, self.word_runs(), strict=True))

    def word_runs(self) -> list[list[slice]]:
        """Return, for each table, the slices of the flat rows that belong to it."""
        if self._word_runs is None:
            self._word_runs = _runs_by_table(self.sizes * self.plan.widths)
        return self._word_runs

    def scatter_rows(self, rows: Floats, runs: Runs) -> None:
        """Copy each item's row from the flat `rows` to the memory that `runs` describes."""
        assert rows.size == self.edges[-1][1], "the kernel would read beyond the rows"
        scatter_rows(rows, self.inverse, self.offsets, runs)

    def combine(self, runs: Runs, *, add: bool) -> tuple[Floats, bool]:
        """Reduce the items' rows to flat rows: with `add` their sum in order, otherwise the last.

        Also return whether every input row and every result is finite.
        """
        rows = buffers.flat(self.edges[-1][1], np.float32)
        return rows, combine(runs, self.inverse, self.offsets, add, rows)

    def combine_counts(self, counts: Floats) -> Floats:
        """Reduce the items' counts to a row per key: sum shows and clicks, keep the last slot."""
        assert counts.shape == (self.inverse.size, COUNT_COLUMNS)
        counts = np.ascontiguousarray(counts)  # joined broadcast rows can be column-major
        runs, offsets = runs_of([counts]), COUNT_COLUMNS * self.places[: self.keys.size]
        sums, last = np.empty((2, self.keys.size, COUNT_COLUMNS), np.float32)
        combine(runs, self.inverse, offsets, True, sums.reshape(-1))
        combine(runs, self.inverse, offsets, False, last.reshape(-1))
        sums[:, -1] = last[:, -1]
        return sums


def route(
    plan: Plan, sizes: NDArray[np.int64], keys: NDArray[np.uint64], layout: ShardLayout
) -> Routing:
    """Route concatenated keys, of which table `n` has the next `sizes[n]`."""
    items, flat = keys.size, buffers.flat
    slots = flat(1 << (3 * items).bit_length(), np.uint32)
    seen, grouped = flat(items, np.uint64), flat(items, np.uint64)
    inverse, places, offsets = flat(items, np.int64), flat(items, np.int64), flat(items, np.int64)
    counts = np.zeros((layout.count, sizes.size), np.int64)
    edges = np.zeros((layout.count + 1, 2), np.int64)
    key_count = _route(
        keys, sizes, plan.widths, plan.blocks, _SALT, slots, seen,
        grouped, counts, edges, inverse, places, offsets,
    )  # fmt: skip
    assert key_count >= 0, "the sizes do not add up, or a block is beyond its table"
    return Routing(
        plan, layout, grouped[:key_count], counts, edges.tolist(), inverse, places, offsets
    )


def distinct(keys: NDArray[np.uint64]) -> Routing:
    """Deduplicate keys. In the result, item `i` has the key `keys[inverse[i]]`."""
    return route(_ONE_COLUMN, np.array([keys.size]), keys, ONE_SHARD)


def deduplicate(
    sizes: list[int], keys: NDArray[np.uint64]
) -> tuple[NDArray[np.int64], NDArray[np.uint64], NDArray[np.int64]]:
    """Do the part of `route` that needs no shards.

    Return each table's number of distinct keys, those keys by number, and `inverse`.
    """
    assert sum(sizes) == keys.size and min(sizes) >= 0, "the kernel would read beyond the keys"
    slots = buffers.flat(1 << (3 * max(sizes)).bit_length(), np.uint32)
    seen, inverse = buffers.flat(keys.size, np.uint64), buffers.flat(keys.size, np.int64)
    counts = np.array(sizes, np.int64)
    return counts, seen[: _deduplicate_all(keys, counts, _SALT, slots, seen, inverse)], inverse


def take_runs(rows: Floats, runs: list[slice], width: int) -> Floats:
    """Copy one table's rows out of the flat rows. `runs` comes from `Routing.by_table`."""
    return np.concatenate([rows[:0], *(rows[run] for run in runs)]).reshape(-1, width)


def put_runs(rows: Floats, runs: list[slice], table_rows: Floats) -> None:
    """Copy one table's rows into the flat rows; the inverse of `take_runs`."""
    rest = table_rows.reshape(-1)
    for run in runs:
        rows[run], rest = np.split(rest, [run.stop - run.start])


def has_repeats(sizes: NDArray[np.int64], keys: NDArray[np.uint64]) -> bool:
    """Return whether any table has a key twice."""
    slots = buffers.flat(1 << (3 * keys.size).bit_length(), np.uint32)
    return _has_repeats(keys, sizes, _SALT, slots)


def runs_of(arrays: Sequence[Floats]) -> Runs:
    """Describe contiguous matrices with a row per item. The caller must keep them alive."""
    runs = np.empty((len(arrays), 4), np.int64)
    for number, matrix in enumerate(arrays):
        _describe_run(matrix, runs, number)
    return runs


def flat_runs(rows: Floats, sizes: NDArray[np.int64], widths: NDArray[np.int64]) -> Runs:
    """Describe one array that holds the tables' rows back to back, with a row per item."""
    words = sizes * widths
    return np.stack([sizes, widths, start_of(rows) + 4 * (words.cumsum() - words), 4 * widths], 1)


def _runs_by_table(lengths: NDArray[np.int64]) -> list[list[slice]]:
    """Turn `lengths[shard, table]` into each table's non-empty slices of the flat order."""
    ends = lengths.cumsum().reshape(lengths.shape)
    return [
        [slice(end - length, end) for end, length in zip(*column, strict=True) if length]
        for column in zip(ends.T.tolist(), lengths.T.tolist(), strict=True)
    ]


@kernel
def _describe_run(matrix: Matrix, runs: IntRowsOut, number: Int) -> None:
    count, width = matrix.shape
    runs[number, 0], runs[number, 1] = count, width
    runs[number, 2], runs[number, 3] = address_of(matrix), 4 * width


@inlined
def _clear_slots(slots: WordsOut, items: int) -> np.uint64:
    """Clear a hash table for `items` keys, no larger so that it stays cached. Return its mask."""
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
    """Append one table's distinct keys to `seen[:before]`, fill `inverse`, and return the count.

    `slots` is an open-addressing hash table of key numbers plus one, where 0 means empty. Whether a
    key is new is unpredictable, so the loop does not branch on that, but only on a collision.
    """
    one, mask, count = np.uint64(1), _clear_slots(slots, keys.size), np.uint64(before)
    for i in range(keys.size):  # `inverse` first holds each item's slot, for prefetching
        inverse[i] = mix(keys[i] ^ salt) & mask
    for i in range(keys.size):
        prefetch(address_of(slots) + 4 * inverse[np.uint64(min(i + _AHEAD, keys.size - 1))])
        key, slot = keys[i], np.uint64(inverse[i])
        seen[count] = key  # a sentinel: an empty slot maps to `count`, and so matches
        number = min(np.uint64(slots[slot]) - one, count)
        while seen[number] != key:
            slot = (slot + one) & mask
            number = min(np.uint64(slots[slot]) - one, count)
        slots[slot], inverse[i] = number + one, number
        count = max(count, number + one)
    return int(np.int64(count))


@kernel
def _deduplicate_all(
    keys: Keys, sizes: IntsOut, salt: Bits, slots: WordsOut, seen: KeysOut, inverse: IntsOut
) -> int:
    """Replace each table's number of items in `sizes` by that of its keys. Return their sum."""
    item = key_count = 0
    for table in range(sizes.size):
        before, end = key_count, item + sizes[table]
        key_count = _deduplicate(keys[item:end], salt, slots, seen, before, inverse[item:end])
        sizes[table], item = key_count - before, end
    return key_count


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
    """Fill the arrays of a `Routing`. Return the number of distinct keys, or -1 for bad input."""
    shards, item, key_count = counts.shape[0], 0, 0
    for table in range(sizes.size):
        before, end = key_count, item + sizes[table]
        if not item <= end <= keys.size:
            return -1
        key_count = _deduplicate(keys[item:end], salt, slots, seen, before, inverse[item:end])
        for n in range(np.uint64(before), np.uint64(key_count)):
            places[n] = owner = owner_of(seen[n], shards, blocks[table])
            if owner == shards:
                return -1
            counts[np.uint64(owner), table] += 1
        item = end
    # A counting sort by shard follows. `edges[shard + 1]` starts at the shard's beginning and is
    # its write cursor, so it finishes at the beginning of the next shard.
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
    return key_count if item == keys.size else -1


@kernel
def _has_repeats(keys: Keys, sizes: Ints, salt: Bits, slots: WordsOut) -> bool:
    one, start = np.uint64(1), 0
    for table in range(sizes.size):
        mask = _clear_slots(slots, sizes[table])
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
def prefetch_key_row(rows: Vector, inverse: Ints, offsets: Ints, item: int, width: int) -> None:
    """Prefetch the flat row of an item that comes well after `item`."""
    number = inverse[np.uint64(min(int(np.int64(item)) + rows_ahead(width), inverse.size - 1))]
    if number != NO_KEY:
        prefetch_bytes(address_of(rows) + 4 * offsets[np.uint64(number)], 4 * width)


@kernel
def combine(runs: IntRows, inverse: Ints, offsets: Ints, add: Flag, rows: VectorOut) -> bool:
    """The kernel of `Routing.combine`. It checks finiteness while the rows are still in cache."""
    item, seen, is_finite = 0, 0, True
    for run in range(runs.shape[0]):
        count, width, source, stride = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        for i in range(np.uint64(item), np.uint64(item + count)):
            number = inverse[i]
            prefetch_bytes(source + rows_ahead(width) * stride, 4 * width)
            prefetch_key_row(rows, inverse, offsets, i, width)
            if number != NO_KEY:
                target = address_of(rows) + 4 * offsets[np.uint64(number)]
                # Whether a key is new is unpredictable, so a mask selects instead of a branch. To
                # accumulate: target = target + 1 * source. To overwrite: target = source + 0 *
                # source, which is bit-identical to source.
                add_mask = -np.int64(add and number < seen)
                first = int(target & add_mask | source & ~add_mask)
                is_finite &= add_floats(target, first, source, width, np.float32(-add_mask))
                seen = max(seen, number + 1)
            source += stride
        item += count
    return is_finite


@kernel
def scatter_rows(rows: Vector, inverse: Ints, offsets: Ints, runs: IntRows) -> None:
    item = 0
    for run in range(runs.shape[0]):
        count, width, target, stride = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        for i in range(np.uint64(item), np.uint64(item + count)):
            number = inverse[i]
            prefetch_bytes(target + rows_ahead(width) * stride, 4 * width)
            prefetch_key_row(rows, inverse, offsets, i, width)
            if number == NO_KEY:
                zero_floats(target, width)
            else:
                copy_floats(target, address_of(rows) + 4 * offsets[np.uint64(number)], width)
            target += stride
        item += count
