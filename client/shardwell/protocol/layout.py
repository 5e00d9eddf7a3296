"""Which shard holds what. Nothing else counts shards or places a key, a block or a mailbox.

Key `k` of a sparse table lives on shard `k % N`. A dense table is cut into blocks, which are rows
keyed by their number, and each shard holds one run of them.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime import buffers
from shardwell.runtime.jit import Int, Ints, IntsOut, Keys, inlined, kernel

DENSE_BLOCK = 64  # values that are stored, placed and saved together


@dataclass(frozen=True)
class Layout:
    """`peers` are the shards' URLs, in order. `epoch` grows each time that they change.

    Where a method takes `blocks`, that is a dense table's number of them, or 0 for a sparse one.
    """

    epoch: int
    peers: tuple[str, ...]

    @classmethod
    def of_size(cls, count: int) -> Self:
        """For placing rows where the URLs do not matter, as in a checkpoint."""
        return cls(0, ("",) * count)

    @cached_property
    def count(self) -> int:
        return len(self.peers)

    @property
    def shards(self) -> range:
        return range(self.count)

    def owners(self, keys: NDArray[np.uint64], blocks: int = 0) -> NDArray[np.int64]:
        owners = buffers.flat(keys.size, np.int64)
        _find_owners(keys, self.count, blocks, owners)
        return owners

    def home_of(self, rank: int) -> int:
        """The shard that has a rank's mailboxes."""
        return rank % self.count

    def stamped(self, generation: str) -> str:
        """As clients see it. A resize renews it, so that one on the old count gets an error."""
        return f"{unstamped(generation)}.{self.epoch}" if self.epoch else unstamped(generation)

    def share_of(self, rows: int) -> int:
        """About how many of a table's rows one shard holds."""
        return rows // self.count


class Place(NamedTuple):
    """One shard of a layout."""

    shard: int
    layout: Layout

    @property
    def is_member(self) -> bool:
        """Else it is a spare, or retired."""
        return self.shard < self.layout.count

    def share_gained_from(self, before: Layout) -> float:
        """Of all keys, the share that is here now and was on other shards before."""
        count = self.layout.count
        return 1 / count - (self.shard < before.count) / math.lcm(count, before.count)

    def blocks_of(self, blocks: int) -> range:
        """The run of a dense table's blocks that is here. It may be empty."""
        count = self.layout.count
        if not self.is_member:
            return range(0)
        return range(-(-blocks * self.shard // count), -(-blocks * (self.shard + 1) // count))

    def owns(self, keys: NDArray[np.uint64], blocks: int = 0) -> NDArray[np.bool_]:
        return np.asarray((self.layout.owners(keys, blocks) == self.shard) & self.is_member)

    def overlaps(self, other: "Place", blocks: int = 0) -> bool:
        """Whether a shard of another layout may have rows of a table that belong here."""
        if not blocks:
            return (other.shard - self.shard) % math.gcd(other.layout.count, self.layout.count) == 0
        ours, theirs = self.blocks_of(blocks), other.blocks_of(blocks)
        return max(ours.start, theirs.start) < min(ours.stop, theirs.stop)

    def first_stray(
        self, keys: NDArray[np.uint64], sizes: NDArray[np.int64], blocks: NDArray[np.int64]
    ) -> int:
        """Among the keys of several tables, where the first that is not this shard's is, or -1."""
        return _first_stray(keys, sizes, blocks, self.shard, self.layout.count)


ONE_SHARD = Layout.of_size(1)


def unstamped(generation: str) -> str:
    return generation.partition(".")[0]


@inlined
def owner_of(key: np.uint64, count: int, blocks: int) -> int:
    """A block beyond a dense table's last has the owner `count`, which is no shard."""
    if blocks:
        return int(np.int64(min(key, np.uint64(blocks))) * count // blocks)
    if count & (count - 1):
        return int(np.int64(key % np.uint64(count)))
    return int(np.int64(key & np.uint64(count - 1)))  # a power of two needs no division


@kernel
def _find_owners(keys: Keys, count: Int, blocks: Int, owners: IntsOut) -> None:
    for i in range(keys.size):
        owners[i] = owner_of(keys[i], count, blocks)


@kernel
def _first_stray(keys: Keys, sizes: Ints, blocks: Ints, shard: Int, count: Int) -> int:
    start = 0
    for table in range(sizes.size):
        for i in range(start, start + sizes[table]):
            if owner_of(keys[np.uint64(i)], count, blocks[table]) != shard:
                return i
        start += sizes[table]
    return -1
