"""Splits a batch of keys by shard, removes repeats, and puts answers back in the caller's order."""

import secrets
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import require_finite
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
    Words,
    WordsOut,
    copy_bytes,
    kernel,
    mix,
    prefetch,
    row_address,
)
from shardwell.runtime.recent import RecentBatches

# Results do not depend on it, and without it chosen keys could make probing quadratic.
_SALT = np.uint64(secrets.randbits(64))
_AHEAD = 16  # items whose cache misses overlap


@dataclass(frozen=True, slots=True)
class Share:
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

    def spread(self, rows: NDArray[np.float32], out: NDArray[np.float32]) -> None:
        """Copy each key's row to all of its places in the batch."""
        _spread(rows, self.positions, self.inverse, out)


def split(keys: NDArray[np.uint64], shards: int) -> dict[int, Share]:
    """The share of each shard that owns any of `keys`."""
    positions = buffers.empty(keys.shape, np.int64)
    ends = np.zeros(shards, np.int64)
    owners = buffers.empty(keys.shape, np.uint32)
    _find_owners(keys, shards, owners)
    _sort_by_shard(owners, ends, positions)
    edges = [0, *ends.tolist()]
    return {
        shard: distinct(keys, positions[edges[shard] : edges[shard + 1]])
        for shard in range(shards)
        if edges[shard] < edges[shard + 1]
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


def distinct(keys: NDArray[np.uint64], positions: NDArray[np.int64]) -> Share:
    slots = buffers.empty((1 << (3 * positions.size).bit_length(),), np.uint32)
    slots[:] = 0
    found = buffers.empty(positions.shape, np.uint64)
    inverse = buffers.empty(positions.shape, np.int64)
    count = _deduplicate(keys, positions, _SALT, slots, found, inverse)
    return Share(found[:count], positions, inverse)


def owned_by(keys: NDArray[np.uint64], place: Place) -> NDArray[np.bool_]:
    owners = buffers.empty(keys.shape, np.uint32)
    _find_owners(keys, place.shards, owners)
    mine: NDArray[np.bool_] = owners == place.shard
    return mine


@kernel
def _find_owners(keys: Keys, shards: Int, owners: WordsOut) -> None:
    if shards & (shards - 1):
        for i in range(keys.size):
            owners[i] = keys[i] % np.uint64(shards)
    else:  # a power of two needs no division
        for i in range(keys.size):
            owners[i] = keys[i] & np.uint64(shards - 1)


@kernel
def _sort_by_shard(owners: Words, ends: IntsOut, positions: IntsOut) -> None:
    for i in range(owners.size):
        ends[owners[i]] += 1
    start = 0
    for shard in range(ends.size):
        ends[shard], start = start, start + ends[shard]
    for i in range(owners.size):
        positions[ends[owners[i]]] = i
        ends[owners[i]] += 1


@kernel
def _deduplicate(
    keys: Keys, positions: Ints, salt: Bits, slots: WordsOut, distinct: KeysOut, inverse: IntsOut
) -> int:
    mask = np.uint64(slots.size - 1)
    for i in range(positions.size):  # until its turn, an item's own cells hold its key and slot
        distinct[i] = keys[positions[i]]
    for i in range(positions.size):
        inverse[i] = mix(distinct[i] ^ salt) & mask
    count = 0
    for i in range(positions.size):
        if i + _AHEAD < positions.size:
            prefetch(int(np.int64(slots.ctypes.data)) + 4 * inverse[i + _AHEAD])
        key, slot = distinct[i], np.uint64(inverse[i])
        while slots[slot] != 0 and distinct[slots[slot] - 1] != key:
            slot = (slot + np.uint64(1)) & mask
        if slots[slot] == 0:
            distinct[count] = key
            count += 1
            slots[slot] = count
        inverse[i] = slots[slot] - 1
    return count


@kernel
def _combine(values: Matrix, positions: Ints, inverse: Ints, add: Flag, out: MatrixOut) -> None:
    seen = 0
    for i in range(positions.size):
        source, target = positions[i], inverse[i]
        if add and target < seen:
            total, row = out[target], values[source]
            for j in range(row.size):
                total[j] += row[j]
        else:
            copy_bytes(row_address(out, target), row_address(values, source), 4 * out.shape[1])
            seen += 1


@kernel
def _spread(rows: Matrix, positions: Ints, inverse: Ints, out: MatrixOut) -> None:
    for i in range(positions.size):
        copy_bytes(row_address(out, positions[i]), row_address(rows, inverse[i]), 4 * out.shape[1])
