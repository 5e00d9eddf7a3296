"""Whether a resize can work, before anything is changed."""

import math
from collections.abc import Sequence

from pydantic import ByteSize

from shardwell.cluster.catalog import Catalog
from shardwell.protocol.errors import ConflictError, DiskFullError, MemoryLimitError
from shardwell.protocol.layout import Layout, Place
from shardwell.protocol.limits import SHARDS_MAX
from shardwell.protocol.replies import ShardInfo

_MARGIN = 1.1
_COPIES_ON_DISK = 3  # the log, and a snapshot beside the one that it replaces


def require_same_start(layout: Layout, target: Layout) -> None:
    if len(set(target.peers)) < target.count:
        raise refused("a URL is given twice")
    for shard, (old, new) in enumerate(zip(layout.peers, target.peers, strict=False)):
        if old != new:
            raise refused(
                f"shard {shard} is {old}, not {new}: shards are added or removed at the end"
            )


def require_ready(catalog: Catalog, spares: Sequence[ShardInfo], target: Layout) -> None:
    first = catalog.shards[0]
    for table in catalog.tables.values():
        if table.problem is not None:
            raise refused(table.problem)
    for number, info in enumerate([*catalog.shards, *spares]):
        url = (first.peers if number < first.shards else target.peers)[number]
        if info.release != first.release:
            raise refused(f"{url} runs release {info.release}, and shard 0 {first.release}")
        if info.resizing is not None or info.staged is not None:
            raise refused(f"{url} has not finished an earlier resize or load")
        if number >= first.shards and (info.shard < info.shards or info.peers[0] != first.peers[0]):
            raise refused(f"{url} is not a spare of this cluster: {_how_to_start(number, first)}")
        if info.shard != number:
            raise refused(
                f"{url} is shard {info.shard}, not {number}: {_how_to_start(number, first)}"
            )
        if info.standing.log_bytes is None and first.standing.log_bytes is not None:
            raise refused(f"{url} has no --data-dir, as shard 0 has")
    # Shards that mount one store in different places show that the ids prove nothing.
    stores = {info.store_id for info in catalog.shards}
    for info in spares if first.store_id else ():
        if not info.store_id or (len(stores) == 1 and info.store_id not in stores):
            raise refused(
                f"{target.peers[info.shard]} lacks the --checkpoints that shard 0 has. If it "
                "mounts that store elsewhere, give it a link at the same path"
            )
    _require_room(catalog, [*catalog.shards, *spares], target)


def refused(cause: str) -> ConflictError:
    return ConflictError(f"the cluster was not resized: {cause}", "resize_refused")


def _how_to_start(number: int, first: ShardInfo) -> str:
    return f"start it with --shard {number} --shards {first.shards} and the cluster's --peers"


def _require_room(catalog: Catalog, infos: Sequence[ShardInfo], target: Layout) -> None:
    """A shard keeps the rows that leave it until the resize has committed."""
    layout = Layout.of_size(catalog.shards[0].shards)
    total_bytes = _MARGIN * sum(table.bytes for table in catalog.tables.values())

    def lack(count: int) -> MemoryLimitError | None:
        for shard in range(count):
            info = infos[min(shard, len(infos) - 1)]
            needed = total_bytes * Place(shard, Layout.of_size(count)).share_gained_from(layout)
            # A further spare would be like the last shard, but empty.
            own_bytes = sum(part.bytes for part in info.tables.values()) * (shard >= len(infos))
            memory = info.limit_bytes - info.resident_bytes + own_bytes
            disk = math.inf if info.free_disk_bytes is None else info.free_disk_bytes
            if not info.spills and needed > max(0, memory):
                return MemoryLimitError(_lacks(shard, "memory", needed, memory))
            if _COPIES_ON_DISK * needed > disk:
                return DiskFullError(_lacks(shard, "disk", _COPIES_ON_DISK * needed, disk))
        return None

    if (error := lack(target.count)) is not None:
        counts = range(target.count + 1, min(SHARDS_MAX, 8 * max(target.count, layout.count)) + 1)
        fitting = next((count for count in counts if lack(count) is None), None)
        advice = f"{fitting} shards would fit" if fitting else "Give the shards more room"
        raise type(error)(f"the cluster was not resized: {error}. {advice}")


def _lacks(shard: int, what: str, needed: float, free: float) -> str:
    sizes = [ByteSize(max(0, each)).human_readable(separator=" ") for each in (needed, free)]
    return f"shard {shard} would need {sizes[0]} more {what}, and has {sizes[1]}"
