"""From what --checkpoints says to a store."""

import os
import secrets
from pathlib import Path

from shardwell.protocol.errors import CheckpointError, InvalidInputError
from shardwell_server.stores.folder import FolderStore
from shardwell_server.stores.store import Store


def open_store(location: str | os.PathLike[str]) -> Store:
    url = os.fspath(location)
    if url.startswith("s3://"):
        try:
            from shardwell_server.stores.s3 import S3Store
        except ModuleNotFoundError:
            raise InvalidInputError("an s3:// store needs Shardwell's s3 extra") from None
        return S3Store(url)
    if "://" in url:
        raise InvalidInputError("the checkpoint store must be a folder or s3://bucket/prefix")
    return FolderStore(Path(location))


def open_writable_store(location: str) -> Store:
    """Finds a fault now: at the first save, a restart to mend it would lose the rows."""
    store, probe = open_store(location), f".probe-{secrets.token_hex(6)}"
    try:
        store.put(probe, [memoryview(b"probe")])
        store.delete(probe)
    except CheckpointError as error:
        raise CheckpointError(f"{location} is not usable: {error}", "store_failed") from error
    return store
