"""Asks for a resize, and follows it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from shardwell.network.cluster import Cluster
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.resize_requests import Resize
from shardwell.protocol.shard_requests import DescribePart

Progress = Callable[[float, float | None], object]  # the share that is copied, and seconds left
_LOOK_EVERY_S = 0.5


async def resize(cluster: Cluster, request: Resize, progress: Progress | None) -> None:
    watching = asyncio.create_task(_watch(cluster, progress)) if progress else None
    try:
        await cluster.peers[0].call(request)
    finally:
        if watching is not None:
            watching.cancel()
            await asyncio.wait([watching])
    await cluster.catch_up()
    if progress and watching:
        if not watching.cancelled():
            watching.result()  # which raises what the callback has raised
        progress(1.0, 0.0)


async def _watch(cluster: Cluster, progress: Progress) -> None:
    clock, first = asyncio.get_running_loop().time, None
    while True:
        await asyncio.sleep(_LOOK_EVERY_S)
        with suppress(ShardwellError):  # the resize itself will say what is wrong
            states = [info.resizing for info in await cluster.ask_all(DescribePart("_"))]
            if all(states):
                share = min(state.share_copied for state in states if state)
                first = first or (clock(), share)
                first_at, first_share = first
                rate = (share - first_share) / (clock() - first_at or 1)
                progress(share, (1 - share) / rate if rate else None)
