"""Bytes that a checkpoint carries for its client. They go straight to the store, in parts."""

import numpy as np

from shardwell.protocol.errors import CheckpointError, NotFoundError
from shardwell.protocol.replies import Attached, Piece
from shardwell.protocol.requests import Attach, ReadAttachment
from shardwell_server.checkpoints.contents import Contents
from shardwell_server.checkpoints.manifest import checksum
from shardwell_server.stores.store import Store


def put(store: Store, request: Attach) -> Piece:
    """Unless a save names it within the hour, a sweep deletes it."""
    data = [request.data.reshape(-1).view(np.uint8).data]
    file, folder = f"attachment-{checksum(data)}", (request.name, request.upload)
    store.put("/".join([*folder, file]), data)
    return Piece(file, 0, 0, len(data[0]), checksum(data), folder=folder)


def read(contents: Contents, request: ReadAttachment) -> Attached:
    manifest, name = contents.manifest, contents.name
    if request.save_id not in (None, manifest.save_id):
        raise CheckpointError(f"checkpoint {name!r} was replaced meanwhile", "store_failed")
    pieces = manifest.attachments.get(request.attachment, [])
    if request.part >= len(pieces):
        raise NotFoundError(f"checkpoint {name!r} has no attachment {request.attachment!r}")
    data = contents.read(contents.folder, pieces[request.part])
    return Attached(manifest.save_id, len(pieces), np.frombuffer(data, np.uint8))
