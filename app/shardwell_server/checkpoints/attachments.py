"""Attachments: opaque bytes that a client stores with a checkpoint. Every function blocks.

They are uploaded in parts, each of which goes straight to the store.
"""

import numpy as np

from shardwell.protocol.errors import NotFoundError
from shardwell.protocol.replies import AttachmentPart, Piece
from shardwell.protocol.requests import Attach, ReadAttachment
from shardwell_server.checkpoints.manifest import checksum
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.stores.store import CheckpointStore


def put(store: CheckpointStore, request: Attach) -> Piece:
    """Store one part. If no manifest refers to it within an hour, it is deleted as abandoned."""
    data = [request.data.reshape(-1).view(np.uint8).data]
    file, folder = f"attachment-{checksum(data)}", (request.name, request.upload)
    store.put("/".join([*folder, file]), data)
    return Piece(file, 0, 0, len(data[0]), checksum(data), folder=folder)


def read(reader: CheckpointReader, request: ReadAttachment) -> AttachmentPart:
    manifest, name = reader.manifest, reader.name
    pieces = manifest.attachments.get(request.attachment, [])
    if request.part >= len(pieces):
        raise NotFoundError(f"checkpoint {name!r} has no attachment {request.attachment!r}")
    data = reader.read(reader.folder, pieces[request.part])
    return AttachmentPart(manifest.save_id, len(pieces), np.frombuffer(data, np.uint8))
