"""Requests a resize, and reports its progress."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.resize_requests import Resize
from shardwell.protocol.shard_requests import DescribePart
from shardwell.transport.cluster import Cluster

ResizeCallback = Callable[[float, float | None], object]  # takes the fraction copied, seconds left
_POLL_S = 0.5


async def resize(cluster: Cluster, request: Resize, progress: ResizeCallback | None) -> None:
    """Run a resize to completion, and then switch this client to the new layout."""
    reporter = asyncio.create_task(_report_progress(cluster, progress)) if progress else None
    try:
        await cluster.peers[0].call(request)
    finally:
        if reporter is not None:
            reporter.cancel()
            await asyncio.wait([reporter])
    await cluster.refresh_layout()
    if progress and reporter:
        if not reporter.cancelled():
            reporter.result()  # propagates an exception from the callback
        progress(1.0, 0.0)


async def _report_progress(cluster: Cluster, progress: ResizeCallback) -> None:
    clock, first_sample = asyncio.get_running_loop().time, None
    while True:
        await asyncio.sleep(_POLL_S)
        with suppress(ShardwellError):  # the resize request reports any failure
            # No table is named "_", so the shards describe none.
            states = [info.resizing for info in await cluster.call_all(DescribePart("_"))]
            if all(states):
                fraction = min(state.share_copied for state in states if state)
                first_sample = first_sample or (clock(), fraction)
                first_at, first_fraction = first_sample
                rate = (fraction - first_fraction) / (clock() - first_at or 1)
                progress(fraction, (1 - fraction) / rate if rate else None)
