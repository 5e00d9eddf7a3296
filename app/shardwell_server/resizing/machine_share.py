"""How the shards that one launcher runs divide the machine between them, also across resizes.

Each shard works out its share from its own placement. That is logged, so a replay has the memory
limits that the writes had.
"""

from collections.abc import Sequence

from pydantic import ByteSize

from shardwell.protocol.errors import MemoryLimitError
from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.protocol.replies import ShardInfo
from shardwell.protocol.resize_requests import Placement
from shardwell.runtime.threads import use_threads
from shardwell_server.shard.memory import MemoryBudget

_USABLE_BYTES_MIN = 64 << 20  # of a shard, beyond its idle size


class MachineShare:
    """Keeps one shard at its share of `machine_bytes`, and of `cores` unless that is None."""

    def __init__(
        self, memory: MemoryBudget, machine_bytes: int, cores: int | None, *, spills: bool
    ) -> None:
        self._memory = memory
        self._machine_bytes = machine_bytes
        self._cores = cores
        self._spills = spills

    def follow(self, shard: int, placement: Placement) -> None:
        """Set this process's limits for a new placement."""
        self._memory.set_limit(self._limit_bytes(shard, placement))
        if self._cores is not None:
            use_threads(max(1, placement.layout.share_of(self._cores)))

    def require_space_for_shards(self, count: int) -> None:
        """Raise unless the machine can run this many shards. Call it before they are started."""
        count_max = self._machine_bytes // (self._memory.idle_bytes + _USABLE_BYTES_MIN)
        if count > count_max:
            raise _refusal(f"this machine has the memory for at most {count_max} shards")

    def require_space_for_copy(self, shards: Sequence[ShardInfo], target: ShardLayout) -> None:
        """Raise unless the machine can hold the rows that move twice, as it must until the end."""
        layout = ShardLayout.of_size(shards[0].shards)
        moved_share = sum(ShardPlace(n, target).share_gained_from(layout) for n in target.shards)
        rows_bytes = sum(part.bytes for info in shards for part in info.tables.values())
        free_bytes = self._memory.rows_limit_at(self._machine_bytes)
        free_bytes -= sum(info.resident_bytes for info in shards)
        if not self._spills and moved_share * rows_bytes > max(0, free_bytes):
            needed, free = (
                ByteSize(max(0, size)).human_readable(separator=" ")
                for size in (moved_share * rows_bytes, free_bytes)
            )
            raise _refusal(
                f"copies of the rows that move take {needed}, and this machine has {free} left. "
                "Save, start on empty folders with the new count, and load"
            )

    def during_resize(self, info: ShardInfo, placement: Placement) -> ShardInfo:
        """Return a shard's description with the limit that it will have under `placement`."""
        limit_bytes = self._memory.rows_limit_at(self._limit_bytes(info.shard, placement))
        if info.shard >= placement.layout.count:  # a spare that the user started has its own limit
            limit_bytes = min(limit_bytes, info.limit_bytes)
        return info.with_changes({"limit_bytes": limit_bytes})

    def _limit_bytes(self, shard: int, placement: Placement) -> int:
        count = placement.layout.count
        target_count = placement.next_layout.count if placement.target else count
        # Until a resize ends, a member holds the rows that it loses as well as those that it gains.
        # A cache instead makes way for the new shards at once.
        if placement.resize is not None and shard < count and not self._spills:
            return self._machine_bytes // min(*placement.counts, target_count)
        return self._machine_bytes // max(count, target_count, shard + 1)


def _refusal(cause: str) -> MemoryLimitError:
    return MemoryLimitError(f"the cluster was not resized: {cause}")
