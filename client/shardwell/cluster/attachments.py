"""Uploads and downloads a checkpoint's attachments in chunks, through shard 0."""

from collections.abc import Mapping

import numpy as np

from shardwell.protocol.chunks import CHUNK_BYTES
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import is_name, new_save_id
from shardwell.protocol.replies import Piece
from shardwell.protocol.requests import Attach, ReadAttachment
from shardwell.transport.cluster import Cluster


async def upload(
    cluster: Cluster, checkpoint: str, attachments: Mapping[str, bytes]
) -> dict[str, list[Piece]]:
    """Write attachments to the store, and return the pieces that the `Save` request must list."""
    for name, content in attachments.items():
        if not (isinstance(name, str) and is_name(name) and isinstance(content, bytes | bytearray)):
            raise InvalidInputError(
                f"attachment {name!r} must be bytes, with a name that would be valid for a table"
            )
    folder, uploaded = new_save_id(), {}
    for name, content in attachments.items():
        data = np.frombuffer(content, np.uint8)
        uploaded[name] = [
            await cluster.peers[0].call(Attach(checkpoint, folder, data[start:][:CHUNK_BYTES]))
            for start in range(0, max(1, data.size), CHUNK_BYTES)
        ]
    return uploaded


async def download(
    cluster: Cluster, checkpoint: str, name: str, save_id: str | None = None
) -> bytes:
    """Read one attachment. With `save_id`, fail if another save has replaced that one."""
    first = await cluster.peers[0].call(ReadAttachment(checkpoint, name, 0, save_id))
    rest = [
        await cluster.peers[0].call(ReadAttachment(checkpoint, name, part, first.save_id))
        for part in range(1, first.parts)
    ]
    return b"".join(reply.data.data for reply in (first, *rest))
