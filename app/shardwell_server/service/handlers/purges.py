"""Handles a shard's part of a purge: it rewrites the data folder without the deleted rows."""

from shardwell.protocol import replies, shard_requests
from shardwell.protocol.errors import UnavailableError
from shardwell_server.replication.replica import Replica
from shardwell_server.service.dispatch import HandlerTable
from shardwell_server.shard.shard import Shard
from shardwell_server.wal.snapshots import Snapshotter


class PurgeHandlers:
    """A purge changes no table, so it needs no record, and each replica does its own."""

    def __init__(
        self, shard: Shard, snapshotter: Snapshotter | None, replica: Replica | None
    ) -> None:
        self._shard = shard
        self._snapshotter = snapshotter
        self._replica = replica

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._purge_replicas, shard_requests.PurgePart)
        handlers.add(self._purge_folder, shard_requests.PurgeBackup, runs_on_backup=True)

    async def _purge_replicas(self, *_: object) -> replies.Done:
        if self._shard.placement.resize is not None:  # a delete does not reach those copies
            raise UnavailableError("the shard still has rows that a resize has moved", "busy")
        if self._replica is not None:
            await self._replica.run_on_backup(shard_requests.PurgeBackup())
        return await self._purge_folder()

    async def _purge_folder(self, *_: object) -> replies.Done:
        storage = self._shard.storage
        await storage.rewrite_runs()
        if self._snapshotter is not None:
            await self._snapshotter.take_snapshot(erases_log=True)
        if storage.folder is not None:
            await storage.folder.wait_until_deleted(storage.run_files)
        return replies.Done()
