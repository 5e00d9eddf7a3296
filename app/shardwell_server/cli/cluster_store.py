"""Reads a checkpoint's files through a shard, so that a command needs no access to the store."""

import math
from collections.abc import Sequence
from typing import NoReturn

import shardwell as sw
from shardwell.protocol.admin_requests import ReadManifest, ReadSavedFile
from shardwell_server.checkpoints import repository
from shardwell_server.cli.inventory import call
from shardwell_server.stores.store import FileInfo


class ClusterStore:
    """The store of the cluster that `ps` is connected to, in every namespace. It has only `get`."""

    watch_interval_s = math.inf

    def __init__(self, ps: sw.SyncClient) -> None:
        self._ps = ps

    def get(self, key: str) -> memoryview | None:
        name, *path = key.split("/")
        is_manifest = key == repository.manifest_key(name)
        try:
            reply = call(
                self._ps, ReadManifest(name) if is_manifest else ReadSavedFile(name, *path)
            )
        except sw.NotFoundError:
            return None
        return reply.data.data

    def signature(self, key: str) -> NoReturn:
        _refuse()

    def put(self, key: str, parts: Sequence[memoryview]) -> None:
        _refuse()

    def files(self, folder: str) -> dict[str, FileInfo]:
        _refuse()

    def folders(self, folder: str) -> list[str]:
        _refuse()

    def delete(self, key: str) -> None:
        _refuse()


def _refuse() -> NoReturn:
    raise sw.CheckpointError("through a shard, a store's files can only be read", "store_failed")
