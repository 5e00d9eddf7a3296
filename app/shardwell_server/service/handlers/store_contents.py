"""Handles the requests that list and delete channels, and that read a checkpoint's files."""

from collections.abc import Callable

import numpy as np

from shardwell.protocol import admin_requests, replies
from shardwell.protocol.admin_requests import Channels, CheckpointFile
from shardwell.protocol.errors import CheckpointError, NotFoundError
from shardwell.protocol.model import EVERY_NAMESPACE, split_name
from shardwell.protocol.routes import ADMIN
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import channels, repository
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable
from shardwell_server.stores.store import CheckpointStore


class StoreContentHandlers:
    """`get_store` raises if the shard was started without a store."""

    def __init__(self, get_store: Callable[[], CheckpointStore]) -> None:
        self._get_store = get_store

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._list_channels, admin_requests.ListChannels, runs_on_backup=True)
        handlers.add(self._read_manifest, admin_requests.ReadManifest, runs_on_backup=True)
        handlers.add(self._read_saved_file, admin_requests.ReadSavedFile, runs_on_backup=True)
        handlers.add(self._delete_channel, admin_requests.DeleteChannel)

    async def _list_channels(self, _: object, context: RequestContext) -> Channels:
        return await in_thread(_list_channels, self._get_store(), context.namespace)

    async def _delete_channel(
        self, request: admin_requests.DeleteChannel, _: RequestContext
    ) -> replies.Done:
        await in_thread(channels.delete, self._get_store(), request.channel)
        return replies.Done()

    async def _read_manifest(
        self, request: admin_requests.ReadManifest, _: RequestContext
    ) -> CheckpointFile:
        return await self._read(repository.manifest_key(request.name))

    async def _read_saved_file(
        self, request: admin_requests.ReadSavedFile, context: RequestContext
    ) -> CheckpointFile:
        if not request.file.endswith(".json"):  # an index only lists the other files
            context.require_scope(ADMIN)
        return await self._read(f"{request.name}/{request.save_id}/{request.file}")

    async def _read(self, key: str) -> CheckpointFile:
        if (content := await in_thread(self._get_store().get, key)) is None:
            raise NotFoundError(f"the store has no file {key}", "checkpoint_not_found")
        return CheckpointFile(np.frombuffer(content, np.uint8))


def _list_channels(store: CheckpointStore, namespace: str) -> Channels:
    readable, unreadable = {}, {}
    for name in channels.list_names(store):
        if namespace not in (EVERY_NAMESPACE, split_name(name).namespace):
            continue
        try:
            channel = channels.read(store, name)
        except CheckpointError as error:
            unreadable[name] = error.detail
        else:
            readable[name] = replies.Releases(channel.releases[-2:], channel.is_held)
    return Channels(readable, unreadable)
