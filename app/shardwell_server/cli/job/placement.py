"""Decides which node runs each shard of a job."""

from collections import Counter
from collections.abc import Collection, Sequence


def spread_evenly(nodes: int, shards_per_node: int) -> list[int]:
    """Return each shard's node, for a cluster that starts on empty folders."""
    return [node for node in range(nodes) for _ in range(shards_per_node)]


def follow_folders(shards: int, visible: Sequence[Collection[int]]) -> list[int] | None:
    """Return a node for each shard that sees its data folder, or None if some shard has none.

    `visible` has the shards whose folders each node sees: its own on a local disk, or all of them
    on a shared file system.
    """
    placement: list[int] = []
    for shard in range(shards):
        candidates = [node for node, folders in enumerate(visible) if shard in folders]
        if not candidates:
            return None
        placement.append(min(candidates, key=Counter(placement).__getitem__))
    return placement
