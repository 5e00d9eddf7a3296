"""The checks that shard 0 makes before a resize changes anything. They do no I/O."""

import math
from collections.abc import Sequence

from pydantic import ByteSize

from shardwell.cluster.state import ClusterState
from shardwell.protocol.errors import ConflictError, DiskFullError, MemoryLimitError
from shardwell.protocol.layout import ShardLayout, ShardPlace
from shardwell.protocol.limits import SHARDS_MAX
from shardwell.protocol.replies import ShardInfo

_SIZE_MARGIN = 1.1  # keys are not spread exactly evenly, and tables grow during the copy
_COPIES_ON_DISK = 3  # the log, and a snapshot beside the one that it replaces
_SUGGESTED_GROWTH_MAX = 8  # the factor up to which an error looks for a shard count that fits


def require_same_prefix(layout: ShardLayout, target: ShardLayout) -> None:
    """Raise unless `target` only adds distinct shards at the end, or removes some from the end."""
    if len(set(target.peers)) < target.count:
        raise resize_refused("a URL is given twice")
    for shard, (old, new) in enumerate(zip(layout.peers, target.peers, strict=False)):
        if old != new:
            raise resize_refused(
                f"shard {shard} is {old}, not {new}: shards are added or removed at the end"
            )


def require_ready(
    cluster_state: ClusterState, spares: Sequence[ShardInfo], target: ShardLayout
) -> None:
    """Raise unless all tables are healthy, and all shards are idle, compatible and big enough."""
    for table in cluster_state.tables.values():
        if table.problem is not None:
            raise resize_refused(table.problem)
    participants = [*cluster_state.shards, *spares]
    for shard, info in enumerate(participants):
        _require_compatible(shard, info, participants[0], target)
    _require_same_store(cluster_state.shards, spares, target)
    _require_capacity(cluster_state, participants, target)


def resize_refused(cause: str) -> ConflictError:
    """Build the error for a resize that is rejected with nothing changed."""
    return ConflictError(f"the cluster was not resized: {cause}", "resize_refused")


def _require_compatible(
    shard: int, info: ShardInfo, coordinator: ShardInfo, target: ShardLayout
) -> None:
    """Raise unless the process that reported `info` can take part as number `shard`."""
    is_new = shard >= coordinator.shards
    url = target.peers[shard] if is_new else coordinator.peers[shard]
    remedy = (
        f"start it with --shard {shard} --shards {coordinator.shards} and the cluster's --peers"
    )
    if info.release != coordinator.release:
        raise resize_refused(
            f"{url} runs Shardwell {info.release}, but shard 0 runs {coordinator.release}"
        )
    has_prepared_load = info.staged is not None
    if info.resizing is not None or has_prepared_load:
        raise resize_refused(f"{url} has not finished an earlier resize or load")
    if is_new and (info.shard < info.shards or info.peers[0] != coordinator.peers[0]):
        raise resize_refused(f"{url} is not a spare of this cluster: {remedy}")
    if info.shard != shard:
        raise resize_refused(f"{url} is shard {info.shard}, not {shard}: {remedy}")
    if _has_data_dir(coordinator) and not _has_data_dir(info):
        raise resize_refused(f"{url} runs with --in-memory, but shard 0 has a --data-dir")


def _has_data_dir(info: ShardInfo) -> bool:
    return info.standing.log_bytes is not None


def _require_same_store(
    members: Sequence[ShardInfo], spares: Sequence[ShardInfo], target: ShardLayout
) -> None:
    """Raise if a spare would save its rows to another checkpoint store than the members."""
    store_id = members[0].store_id
    if not store_id:
        return
    # If the members' ids differ, they mount one store at different paths, and ids prove nothing.
    are_ids_comparable = all(member.store_id == store_id for member in members)
    for spare in spares:
        if not spare.store_id or (are_ids_comparable and spare.store_id != store_id):
            raise resize_refused(
                f"{target.peers[spare.shard]} lacks the --checkpoints that shard 0 has. Start it "
                "with the same path, using a symlink if it mounts that store elsewhere"
            )


def _require_capacity(
    cluster_state: ClusterState, participants: Sequence[ShardInfo], target: ShardLayout
) -> None:
    """Raise if a shard cannot hold the rows that it would gain, and suggest a count that fits."""
    error = _first_shortage(cluster_state, participants, target.count)
    if error is None:
        return
    count_max = _SUGGESTED_GROWTH_MAX * max(target.count, cluster_state.shards[0].shards)
    advice = "Give the shards more memory or disk space"
    for count in range(target.count + 1, min(SHARDS_MAX, count_max) + 1):
        if _first_shortage(cluster_state, participants, count) is None:
            advice = f"{count} shards would fit"
            break
    raise type(error)(f"the cluster was not resized: {error}. {advice}")


def _first_shortage(
    cluster_state: ClusterState, participants: Sequence[ShardInfo], count: int
) -> MemoryLimitError | None:
    """Return the error of the first shard that is too small for a resize to `count`, if any.

    The rows that leave a shard free no space, because it keeps them until the resize commits.
    """
    layout, target = ShardLayout.of_size(cluster_state.shards[0].shards), ShardLayout.of_size(count)
    total_bytes = _SIZE_MARGIN * sum(table.bytes for table in cluster_state.tables.values())
    for shard in range(count):
        gained_bytes = total_bytes * ShardPlace(shard, target).share_gained_from(layout)
        info = participants[min(shard, len(participants) - 1)]
        free_memory = info.limit_bytes - info.resident_bytes
        if shard >= len(participants):  # assume a shard like the last one, but empty
            free_memory += sum(part.bytes for part in info.tables.values())
        free_disk = math.inf if info.free_disk_bytes is None else info.free_disk_bytes
        if not info.spills and gained_bytes > max(0, free_memory):
            return MemoryLimitError(_describe_shortage(shard, "memory", gained_bytes, free_memory))
        if (disk_bytes := _COPIES_ON_DISK * gained_bytes) > free_disk:
            return DiskFullError(_describe_shortage(shard, "disk", disk_bytes, free_disk))
    return None


def _describe_shortage(shard: int, resource: str, needed_bytes: float, free_bytes: float) -> str:
    needed, free = (
        ByteSize(max(0, size)).human_readable(separator=" ") for size in (needed_bytes, free_bytes)
    )
    return f"shard {shard} would need {needed} more {resource}, and has {free}"
