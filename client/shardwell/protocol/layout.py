"""The placement of keys, dense blocks and mailboxes on shards. No other module decides it.

Key `k` of a sparse table lives on shard `k % N`. A dense table is split into blocks, which are
stored as rows keyed by their number, and each shard holds one contiguous range of them.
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
class ShardLayout:
    """The shards of a cluster: `peers` are their URLs in order, and `epoch` counts the resizes.

    A `blocks` parameter is the number of blocks of a dense table, or 0 for a sparse table.
    """

    epoch: int
    peers: tuple[str, ...]

    @classmethod
    def of_size(cls, count: int) -> Self:
        """Return a layout without URLs, which is enough to place rows, as in a checkpoint."""
        return cls(0, ("",) * count)

    @cached_property
    def count(self) -> int:
        return len(self.peers)

    @property
    def shards(self) -> range:
        return range(self.count)

    def owners(self, keys: NDArray[np.uint64], blocks: int = 0) -> NDArray[np.int64]:
        """Return the number of the shard that owns each key."""
        owners = buffers.flat(keys.size, np.int64)
        _find_owners(keys, self.count, blocks, owners)
        return owners

    def mailbox_shard(self, rank: int) -> int:
        """Return the shard that has a rank's mailboxes."""
        return rank % self.count

    def with_epoch(self, generation: str) -> str:
        """Return a table's generation as clients see it, with this layout's epoch appended.

        A resize thus changes it, and a client that still uses the old layout gets an error.
        """
        return (
            f"{without_epoch(generation)}.{self.epoch}" if self.epoch else without_epoch(generation)
        )

    def share_of(self, rows: int) -> int:
        """Estimate how many of a table's rows one shard holds."""
        return rows // self.count


class ShardPlace(NamedTuple):
    """One shard of a layout."""

    shard: int
    layout: ShardLayout

    @property
    def is_member(self) -> bool:
        """Whether the shard is in the layout, and so neither a spare nor retired."""
        return self.shard < self.layout.count

    def share_gained_from(self, before: ShardLayout) -> float:
        """Return the fraction of all keys that this shard owns now but did not own in `before`."""
        count = self.layout.count
        return 1 / count - (self.shard < before.count) / math.lcm(count, before.count)

    def blocks_of(self, blocks: int) -> range:
        """Return the range of a dense table's blocks that this shard owns. It may be empty."""
        count = self.layout.count
        if not self.is_member:
            return range(0)
        return range(-(-blocks * self.shard // count), -(-blocks * (self.shard + 1) // count))

    def owns(self, keys: NDArray[np.uint64], blocks: int = 0) -> NDArray[np.bool_]:
        return np.asarray((self.layout.owners(keys, blocks) == self.shard) & self.is_member)

    def overlaps(self, other: "ShardPlace", blocks: int = 0) -> bool:
        """Return whether a shard of another layout may have rows of a table that belong here."""
        if not blocks:
            return (other.shard - self.shard) % math.gcd(other.layout.count, self.layout.count) == 0
        ours, theirs = self.blocks_of(blocks), other.blocks_of(blocks)
        return max(ours.start, theirs.start) < min(ours.stop, theirs.stop)

    def first_foreign_key(
        self, keys: NDArray[np.uint64], sizes: NDArray[np.int64], blocks: NDArray[np.int64]
    ) -> int:
        """Return the index of the first key that belongs to another shard, or -1.

        `keys` has the keys of several tables in sequence; `sizes` and `blocks` have an item per
        table.
        """
        return _first_foreign_key(keys, sizes, blocks, self.shard, self.layout.count)


ONE_SHARD = ShardLayout.of_size(1)


def without_epoch(generation: str) -> str:
    return generation.partition(".")[0]


@inlined
def owner_of(key: np.uint64, count: int, blocks: int) -> int:
    """Return a key's shard.

    A block past the end of a dense table gets `count`, an invalid shard.
    """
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
def _first_foreign_key(keys: Keys, sizes: Ints, blocks: Ints, shard: Int, count: Int) -> int:
    start = 0
    for table in range(sizes.size):
        for i in range(start, start + sizes[table]):
            if owner_of(keys[np.uint64(i)], count, blocks[table]) != shard:
                return i
        start += sizes[table]
    return -1
