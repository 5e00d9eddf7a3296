"""Removes a batch's repeats, splits it by shard, and puts answers back in the caller's order."""

import secrets
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import as_values, require_finite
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
    Vector,
    WordsOut,
    inlined,
    kernel,
    mix,
)
from shardwell.runtime.recent import RecentBatches
from shardwell.runtime.simd import add_floats, address_of, copy_floats, prefetch, row_address

# Results do not depend on it, and without it chosen keys could make probing quadratic.
_SALT = np.uint64(secrets.randbits(64))
_AHEAD = 16  # items whose cache misses overlap
_IN_PLACE = np.empty(0, np.int64)


class Routing(NamedTuple):
    """A batch's distinct keys: a run for each shard that owns any, in order of first sight.

    Item `i` of the batch is the `inverse[i]`-th key to be seen. With several shards, `places` has
    each such key's shard in its upper half, and its place in `keys` in the lower.
    """

    keys: NDArray[np.uint64]
    runs: dict[int, slice]
    inverse: NDArray[np.int64]
    places: NDArray[np.int64] = _IN_PLACE

    def combine(self, values: NDArray[np.float32], *, add: bool) -> NDArray[np.float32]:
        """One finite row per key: the sum of its rows in the batch, in order, or the last one."""
        combined = buffers.empty((self.keys.size, values.shape[1]), np.float32)
        nothing = np.full(values.shape[1], -0.0, np.float32)  # adding to it changes no bit
        _combine(values, self.inverse, self.places, add, nothing, combined)
        require_finite(combined)
        return combined

    def combine_counts(self, counts: NDArray[np.float32]) -> NDArray[np.float32]:
        """Shows and clicks are summed, and a key's last slot wins."""
        combined = self.combine(counts, add=True)
        if counts.shape[1] > 2:
            combined[:, 2] = self.combine(counts, add=False)[:, 2]
        return combined

    def spread(self, answers: Mapping[int, NDArray[Any]], dim: int) -> NDArray[np.float32]:
        """The batch's rows, from each shard's."""
        out = buffers.empty((self.inverse.size, dim), np.float32)
        rows = [as_values(answers[shard]) for shard in self.runs]
        origins = np.zeros(max(self.runs, default=0) + 1, np.int64)
        for (shard, run), each in zip(self.runs.items(), rows, strict=True):
            if each.shape != (run.stop - run.start, dim):  # the kernel would read beyond it
                raise ValueError(f"shard {shard}'s rows have shape {each.shape}")
            origins[shard] = _address(each) - 4 * dim * run.start
        _spread(origins, self.inverse, self.places, out)
        return out


def distinct(keys: NDArray[np.uint64]) -> Routing:
    """As for a single shard: item `i` of the batch is `keys[inverse[i]]`."""
    slots = buffers.empty((1 << (3 * keys.size).bit_length(),), np.uint32)
    found, inverse = buffers.empty(keys.shape, np.uint64), buffers.empty(keys.shape, np.int64)
    count = _deduplicate(keys, _SALT, slots, found, inverse)
    return Routing(found[:count], {0: slice(0, count)} if count else {}, inverse)


def split(keys: NDArray[np.uint64], shards: int) -> Routing:
    seen = distinct(keys)
    if shards == 1:
        return seen
    grouped, places = (
        buffers.empty(seen.keys.shape, np.uint64),
        buffers.empty(seen.keys.shape, np.int64),
    )
    starts = np.zeros(shards + 1, np.int64)
    _group_by_shard(seen.keys, starts, grouped, places)
    edges = enumerate(pairwise(starts.tolist()))
    runs = {shard: slice(start, stop) for shard, (start, stop) in edges if start < stop}
    return Routing(grouped, runs, seen.inverse, places)


class Router:
    def __init__(self, shards: int) -> None:
        self._shards = shards
        self._recent = RecentBatches[Routing]()

    def split(self, keys: NDArray[np.uint64]) -> Routing:
        name = self._recent.name(keys)
        if (routing := self._recent.get(name)) is None:
            self._recent.put(name, routing := split(keys, self._shards))
        return routing


def owners_of(keys: NDArray[np.uint64], shards: int) -> NDArray[np.int64]:
    owners = buffers.empty(keys.shape, np.int64)
    _find_owners(keys, shards, owners)
    return owners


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
def _address(rows: Matrix) -> int:
    return address_of(rows)


@kernel
def _deduplicate(keys: Keys, salt: Bits, slots: WordsOut, found: KeysOut, inverse: IntsOut) -> int:
    """Only a collision is a branch: whether a key is new cannot be predicted."""
    one, mask, count = np.uint64(1), np.uint64(slots.size - 1), np.uint64(0)
    for i in range(slots.size):
        slots[i] = 0
    for i in range(keys.size):  # until its turn, an item's own cell holds its slot
        inverse[i] = mix(keys[i] ^ salt) & mask
    for i in range(keys.size):
        prefetch(address_of(slots) + 4 * inverse[np.uint64(min(i + _AHEAD, keys.size - 1))])
        key, slot = keys[i], np.uint64(inverse[i])
        found[count] = key  # where an empty slot leads, so that it matches
        number = min(np.uint64(slots[slot]) - one, count)
        while found[number] != key:
            slot = (slot + one) & mask
            number = min(np.uint64(slots[slot]) - one, count)
        slots[slot], inverse[i] = number + one, number
        count = max(count, number + one)
    return int(np.int64(count))


@kernel
def _group_by_shard(keys: Keys, starts: IntsOut, grouped: KeysOut, places: IntsOut) -> None:
    _owners(keys, starts.size - 1, places)
    for i in range(keys.size):
        starts[np.uint64(places[i])] += 1
    for shard in range(1, starts.size):
        starts[shard] += starts[shard - 1]
    for back in range(keys.size):  # each run fills up from its end
        item = np.uint64(keys.size - 1 - back)
        owner = places[item]
        at = starts[np.uint64(owner)] - 1
        starts[np.uint64(owner)], grouped[np.uint64(at)] = at, keys[item]
        places[item] = owner << 32 | at


@inlined
def _place(places: Ints, number: int) -> int:
    return places[np.uint64(number)] if places.size else number


@kernel
def _combine(
    values: Matrix, inverse: Ints, places: Ints, add: Flag, nothing: Vector, out: MatrixOut
) -> None:
    seen = 0
    for i in range(inverse.size):
        target = row_address(out, _place(places, inverse[i]) & 0xFFFFFFFF)
        # Without a branch: all ones if the row is to be added to.
        keeps = -np.int64(add and inverse[i] < seen)
        before = int(target & keeps | address_of(nothing) & ~keeps)
        add_floats(target, before, row_address(values, i), out.shape[1], np.float32(1))
        seen = max(seen, inverse[i] + 1)


@kernel
def _spread(origins: Ints, inverse: Ints, places: Ints, out: MatrixOut) -> None:
    for i in range(inverse.size):
        place = _place(places, inverse[i])
        source = origins[np.uint64(place >> 32)] + (place & 0xFFFFFFFF) * 4 * out.shape[1]
        copy_floats(row_address(out, i), source, out.shape[1])
