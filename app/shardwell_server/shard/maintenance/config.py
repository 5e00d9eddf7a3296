"""The settings of a shard that spills rows to disk."""

from typing import NamedTuple


class SpillConfig(NamedTuple):
    """Size limits for spilling.

    `disk_bytes` is --max-disk. `cache_bytes` fixes the size of the caches, for tests. Without it,
    the caches get the memory that the rest of the shard leaves.
    """

    disk_bytes: int | None = None
    cache_bytes: int | None = None
