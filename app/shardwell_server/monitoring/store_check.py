"""Checks whether a shard can use its checkpoint store. Every function blocks."""

import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from shardwell.protocol.admin_requests import StoreHealth
from shardwell.protocol.errors import CheckpointError
from shardwell_server.checkpoints import change_log
from shardwell_server.checkpoints.manifest import checksum
from shardwell_server.monitoring.settings import ProcessSettings
from shardwell_server.stores.store import CheckpointStore


def check_store(
    store: CheckpointStore, settings: ProcessSettings, *, is_read_only: bool
) -> StoreHealth:
    try:
        store.folders("")
        if not is_read_only:
            store.put(probe := f".probe-{secrets.token_hex(6)}", [memoryview(b"probe")])
            store.delete(probe)
        marker = change_log.read(store)
    except CheckpointError as error:
        return StoreHealth(problem=error.detail)
    health = StoreHealth(marker=None if marker is None else checksum([marker]))
    location, data_dir = settings.store_location, settings.data_dir
    if location and "://" not in location:
        with suppress(FileNotFoundError):  # a read-only shard may start before the first save
            folder = Path(location).expanduser()
            is_beside_data = data_dir is not None and data_dir.stat().st_dev == folder.stat().st_dev
            free_bytes = shutil.disk_usage(folder).free
            return health.with_changes({"free_bytes": free_bytes, "is_beside_data": is_beside_data})
    return health
