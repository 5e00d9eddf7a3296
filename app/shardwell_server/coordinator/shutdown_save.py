"""The scheduled save that an in-memory shard requests before an orderly stop.

A stopping shard refuses writes, asks shard 0 for a save, and keeps serving until that has ended.
The shards of a cluster are usually stopped together, so their requests share one save.
"""

import asyncio
import logging

from shardwell.cluster.state import describe_cluster
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.shard_requests import SaveBeforeStop
from shardwell.transport.cluster import Cluster
from shardwell_server.coordinator.schedule import SaveSchedule

_COALESCE_S = 0.3  # for the other shards' stop signals to arrive
_REACH_PEERS_S = 10
_log = logging.getLogger("shardwell")


class ShutdownSave:
    """Both ends of the last save: any shard calls `request`, which runs `take` on shard 0."""

    def __init__(self, schedule: SaveSchedule | None, cluster: Cluster) -> None:
        self._schedule = schedule
        self._cluster = cluster
        self._is_requested = False
        self._saving: asyncio.Task[None] | None = None

    async def request(self) -> None:
        """Have shard 0 save the cluster. A failure is logged, and does not prevent the stop."""
        try:
            # A save needs every shard. Waiting for one that has stopped would only delay this one.
            async with asyncio.timeout(_REACH_PEERS_S):
                await describe_cluster(self._cluster)
            await self._cluster.peers[0].call(SaveBeforeStop())
        except (ShardwellError, TimeoutError) as error:
            cause = str(error) or "another shard is unreachable"
            _log.error("stopping without a last save, so unsaved writes are lost: %s", cause)

    async def take(self) -> None:
        """On shard 0, save every namespace, and wait for the saves of other stopping shards too.

        A shard that left earlier would make those saves fail.
        """
        self._is_requested = True
        if self._saving is None or self._saving.done():
            self._saving = asyncio.create_task(self._save_while_requested())
        await asyncio.shield(self._saving)

    async def _save_while_requested(self) -> None:
        errors: list[ShardwellError] = []
        while self._is_requested and self._schedule is not None:
            await asyncio.sleep(_COALESCE_S)
            self._is_requested = False
            errors = await self._schedule.save_all(self._cluster)
        if errors:
            raise errors[0]
