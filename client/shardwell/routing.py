"""Splits a batch of keys by shard, removes repeats, and puts answers back in the caller's order."""

import operator
import secrets
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import as_values, require_finite
from shardwell.protocol.placement import Place
from shardwell.runtime import buffers
from shardwell.runtime.jit import (
    Bits,
    Flag,
    Int,
    Ints,
    IntsOut,
    Keys,
    KeysOut,
    Matrix,
    MatrixOut,
    WordsOut,
    inlined,
    kernel,
    mix,
)
from shardwell.runtime.recent import RecentBatches
from shardwell.runtime.simd import (
    add_floats,
    address_of,
    copy_floats,
    prefetch,
    prefetch_row,
    row_address,
)

# Results do not depend on it, and without it chosen keys could make probing quadratic.
_SALT = np.uint64(secrets.randbits(64))
_SLOTS_PER_KEY = 4  # at least
_AHEAD = 16  # items whose cache misses overlap


class Share(NamedTuple):
    """Distinct keys in order of first sight. Batch item `positions[i]` is `keys[inverse[i]]`."""

    keys: NDArray[np.uint64]
    positions: NDArray[np.int64]
    inverse: NDArray[np.int64]

    def combine(self, values: NDArray[np.float32], *, add: bool) -> NDArray[np.float32]:
        """One finite row per key: the sum of its rows in the batch, in order, or the last one."""
        combined = buffers.empty((self.keys.size, values.shape[1]), np.float32)
        _combine(values, self.positions, self.inverse, add, combined)
        require_finite(combined)
        return combined

    def combine_counts(self, counts: NDArray[np.float32]) -> NDArray[np.float32]:
        """Shows and clicks are summed, and a key's last slot wins."""
        combined = self.combine(counts, add=True)
        if counts.shape[1] > 2:
            combined[:, 2] = self.combine(counts, add=False)[:, 2]
        return combined

    def spread(self, rows: NDArray[Any], out: NDArray[np.float32]) -> None:
        """Copy each key's row to all of its places in the batch."""
        _spread(as_values(rows), self.positions, self.inverse, out)


def split(keys: NDArray[np.uint64], shards: int) -> dict[int, Share]:
    """The share of each shard that owns any of `keys`."""
    found = buffers.empty(keys.shape, np.uint64)
    positions, inverse = buffers.empty((2, keys.size), np.int64)
    starts = np.zeros(shards + 1, np.int64)
    _sort_by_shard(keys, starts, inverse, found, positions)
    edges = starts.tolist()
    slots = buffers.empty((_slots_for(max(map(operator.sub, edges[1:], edges))),), np.uint32)
    counts = np.empty(shards, np.int64)
    _deduplicate(starts, _SALT, slots, found, inverse, counts)
    return {
        shard: Share(found[start : start + count], positions[start:stop], inverse[start:stop])
        for shard, (start, stop, count) in enumerate(
            zip(edges, edges[1:], counts.tolist(), strict=False)
        )
        if count
    }


class Router:
    def __init__(self, shards: int) -> None:
        self._shards = shards
        self._recent = RecentBatches[dict[int, Share]]()

    def split(self, keys: NDArray[np.uint64]) -> dict[int, Share]:
        shares = self._recent.get(keys)
        if shares is None:
            shares = split(keys, self._shards)
            self._recent.put(keys, shares)
        return shares


def distinct(keys: NDArray[np.uint64], _: object = None) -> Share:
    return split(keys, 1).get(0) or Share(keys, np.empty(0, np.int64), np.empty(0, np.int64))


def owned_by(keys: NDArray[np.uint64], place: Place) -> NDArray[np.bool_]:
    owners = buffers.empty(keys.shape, np.int64)
    _find_owners(keys, place.shards, owners)
    mine: NDArray[np.bool_] = owners == place.shard
    return mine


@kernel
def first_stray(keys: Keys, shard: Int, shards: Int) -> int:
    """Where the first key of another shard is, or -1."""
    strays = np.uint64(0)
    if shards & (shards - 1) == 0:  # the usual case, at the speed of vectors
        for i in range(keys.size):
            strays |= (keys[i] & np.uint64(shards - 1)) ^ np.uint64(shard)
        if strays == 0:
            return -1
    for i in range(keys.size):
        if keys[i] % np.uint64(shards) != np.uint64(shard):
            return i
    return -1


@inlined
def _slots_for(keys: int) -> int:
    slots = 8
    while slots < _SLOTS_PER_KEY * keys:
        slots *= 2
    return slots


@inlined
def _owners(keys: Keys, shards: int, owners: IntsOut) -> None:
    if shards & (shards - 1):
        for i in range(keys.size):
            owners[i] = keys[i] % np.uint64(shards)
    else:  # a power of two needs no division
        for i in range(keys.size):
            owners[i] = keys[i] & np.uint64(shards - 1)


@kernel
def _find_owners(keys: Keys, shards: Int, owners: IntsOut) -> None:
    _owners(keys, shards, owners)


@kernel
def _sort_by_shard(
    keys: Keys, starts: IntsOut, owners: IntsOut, sorted_keys: KeysOut, positions: IntsOut
) -> None:
    shards = starts.size - 1
    starts[shards] = keys.size
    if shards == 1:
        for i in range(keys.size):
            sorted_keys[i], positions[i] = keys[i], i
        return
    _owners(keys, shards, owners)
    for i in range(keys.size):
        starts[np.uint64(owners[i])] += 1
    for shard in range(1, shards):
        starts[shard] += starts[shard - 1]
    for back in range(keys.size):  # each shard's run fills up from its end
        item = np.uint64(keys.size - 1 - back)
        owner = np.uint64(owners[item])
        at = np.uint64(starts[owner] - 1)
        starts[owner], sorted_keys[at], positions[at] = at, keys[item], item


@kernel
def _deduplicate(
    starts: Ints, salt: Bits, slots: WordsOut, all_keys: KeysOut, places: IntsOut, counts: IntsOut
) -> None:
    """Move each shard's distinct keys to the front of its run. Only a collision is a branch."""
    one = np.uint64(1)
    for shard in range(counts.size):
        keys, inverse = all_keys[starts[shard] : starts[shard + 1]], places[starts[shard] :]
        mask, count = np.uint64(_slots_for(keys.size) - 1), np.uint64(0)
        for i in range(_slots_for(keys.size)):
            slots[i] = 0
        for i in range(keys.size):  # until its turn, an item's own cell holds its slot
            inverse[i] = mix(keys[i] ^ salt) & mask
        for i in range(keys.size):
            prefetch(address_of(slots) + 4 * inverse[np.uint64(min(i + _AHEAD, keys.size - 1))])
            key, slot = keys[i], np.uint64(inverse[i])
            keys[count] = key  # where an empty slot leads, so that it matches
            number = min(np.uint64(slots[slot]) - one, count)
            while keys[number] != key:
                slot = (slot + one) & mask
                number = min(np.uint64(slots[slot]) - one, count)
            slots[slot], inverse[i] = number + one, number
            count = max(count, number + one)
        counts[shard] = count


@kernel
def _combine(values: Matrix, positions: Ints, inverse: Ints, add: Flag, out: MatrixOut) -> None:
    seen, dim = 0, out.shape[1]
    for i in range(positions.size):
        prefetch_row(values, positions[np.uint64(min(i + _AHEAD, positions.size - 1))])
        source, target = row_address(values, positions[i]), row_address(out, inverse[i])
        if add and inverse[i] < seen:
            add_floats(target, source, dim, np.float32(1))
        else:
            copy_floats(target, source, dim)
            seen += 1


@kernel
def _spread(rows: Matrix, positions: Ints, inverse: Ints, out: MatrixOut) -> None:
    for i in range(positions.size):
        prefetch_row(out, positions[np.uint64(min(i + _AHEAD, positions.size - 1))])
        copy_floats(row_address(out, positions[i]), row_address(rows, inverse[i]), out.shape[1])
