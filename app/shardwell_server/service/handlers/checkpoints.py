"""Handles the requests that need only the checkpoint store, which every shard can reach."""

from collections.abc import Callable

from shardwell.protocol import replies, requests
from shardwell.protocol.model import EVERY_NAMESPACE, split_name
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import attachments, channels, repository
from shardwell_server.checkpoints.manifest_cache import CheckpointLister
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable
from shardwell_server.stores.store import CheckpointStore


class CheckpointHandlers:
    """`get_store` raises if the shard was started without a store."""

    def __init__(self, get_store: Callable[[], CheckpointStore]) -> None:
        self._get_store = get_store
        self._lister = CheckpointLister()

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._list_checkpoints, requests.ListCheckpoints, runs_on_backup=True)
        handlers.add(self._get_checkpoint, requests.GetCheckpoint, runs_on_backup=True)
        handlers.add(self._list_releases, requests.ListReleases, runs_on_backup=True)
        handlers.add(self._read_attachment, requests.ReadAttachment, runs_on_backup=True)
        handlers.add(self._attach, requests.Attach)
        handlers.add(self._verify, requests.VerifyCheckpoint)

    async def _list_checkpoints(self, _: object, context: RequestContext) -> replies.Checkpoints:
        def is_visible(name: str) -> bool:
            return context.namespace in (EVERY_NAMESPACE, split_name(name).namespace)

        return await in_thread(self._lister.list, self._get_store(), is_visible)

    async def _get_checkpoint(
        self, request: requests.GetCheckpoint, _: RequestContext
    ) -> replies.Checkpoint:
        manifest = await in_thread(repository.read, self._get_store(), request.name)
        return manifest.summary(request.name)

    async def _list_releases(
        self, request: requests.ListReleases, _: RequestContext
    ) -> replies.Releases:
        channel = await in_thread(channels.read, self._get_store(), request.channel)
        return replies.Releases(channel.releases, channel.is_held)

    async def _read_attachment(
        self, request: requests.ReadAttachment, _: RequestContext
    ) -> replies.AttachmentPart:
        reader = await in_thread(
            CheckpointReader.of, self._get_store(), request.name, request.save_id
        )
        return await in_thread(attachments.read, reader, request)

    async def _attach(self, request: requests.Attach, _: RequestContext) -> replies.Piece:
        return await in_thread(attachments.put, self._get_store(), request)

    async def _verify(
        self, request: requests.VerifyCheckpoint, _: RequestContext
    ) -> replies.Checkpoint:
        store, verify = self._get_store(), CheckpointReader.verify
        reader = await in_thread(CheckpointReader.checked, store, request.name, verify)
        return reader.manifest.summary(request.name)
