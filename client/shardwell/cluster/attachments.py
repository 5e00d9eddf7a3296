"""Carries a checkpoint's attachments to and from the store, in parts, through shard 0."""

from collections.abc import Mapping

import numpy as np

from shardwell.network.cluster import Cluster
from shardwell.protocol.chunks import CHUNK_BYTES
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import is_name, new_save_id
from shardwell.protocol.replies import Piece
from shardwell.protocol.requests import Attach, ReadAttachment


async def upload(
    cluster: Cluster, checkpoint: str, attachments: Mapping[str, bytes]
) -> dict[str, list[Piece]]:
    for name, content in attachments.items():
        if not (isinstance(name, str) and is_name(name) and isinstance(content, bytes | bytearray)):
            raise InvalidInputError(
                f"attachment {name!r} must have a name as a table's, and be bytes"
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
    """With `save_id`, the checkpoint must still be that save."""
    first = await cluster.peers[0].call(ReadAttachment(checkpoint, name, 0, save_id))
    rest = [
        await cluster.peers[0].call(ReadAttachment(checkpoint, name, part, first.save_id))
        for part in range(1, first.parts)
    ]
    return b"".join(each.data.data for each in (first, *rest))
