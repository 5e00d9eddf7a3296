"""Opens the store that --checkpoints names."""

import os
import secrets
from pathlib import Path

import xxhash

from shardwell.protocol.errors import CheckpointError, InvalidInputError
from shardwell.protocol.paths import expand_home
from shardwell_server.stores.folder import FolderStore
from shardwell_server.stores.store import CheckpointStore

# A retry reuses its signature. S3 accepts that for 15 minutes, but temporary credentials may
# expire after 5.
DEADLINE_S = 270.0
_PROBE_DEADLINE_S = 10


def open_store(location: str | os.PathLike[str], deadline_s: float = DEADLINE_S) -> CheckpointStore:
    url = os.fspath(location)
    if url.startswith("s3://"):
        try:
            from shardwell_server.stores.s3 import S3Store
        except ModuleNotFoundError:
            raise InvalidInputError("an s3:// store needs Shardwell's s3 extra") from None
        return S3Store(url, deadline_s)
    if "://" in url:
        raise InvalidInputError("the checkpoint store must be a folder or s3://bucket/prefix")
    return FolderStore(Path(location))


def store_id(location: str) -> str:
    """Hash a store's location, so that shards can compare stores without revealing the path."""
    normalized = (
        location.rstrip("/") if "://" in location else str(expand_home(location).absolute())
    )
    return xxhash.xxh3_64_hexdigest(os.fsencode(normalized))


def require_writable(location: str) -> None:
    """Write and delete a probe file, so that a bad store fails at start-up, not at a save."""
    store, probe = open_store(location, _PROBE_DEADLINE_S), f".probe-{secrets.token_hex(6)}"
    try:
        store.put(probe, [memoryview(b"probe")])
        store.delete(probe)
    except CheckpointError as error:
        raise CheckpointError(f"{location} is not usable: {error}", "store_failed") from error
