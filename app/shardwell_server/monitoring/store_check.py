"""Checks whether a shard can use its checkpoint store. Every function blocks."""

import secrets
import shutil
import time
from contextlib import suppress

from shardwell.protocol.admin_requests import StoreHealth
from shardwell.protocol.errors import CheckpointError, NotFoundError
from shardwell.protocol.paths import expand_home
from shardwell_server.checkpoints import change_log
from shardwell_server.checkpoints.manifest import checksum, damaged
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.monitoring.settings import ProcessSettings
from shardwell_server.stores.store import CheckpointStore

_SEARCH_S = 2  # for missing files: a long chain in S3 takes thousands of requests


def check_store(
    store: CheckpointStore, settings: ProcessSettings, checkpoints: list[str], *, is_read_only: bool
) -> StoreHealth:
    try:
        store.folders("")
        if not is_read_only:
            store.put(probe := f".probe-{secrets.token_hex(6)}", [memoryview(b"probe")])
            store.delete(probe)
        marker = change_log.read(store)
    except CheckpointError as error:
        return StoreHealth(problem=error.detail)
    health = StoreHealth(
        marker=None if marker is None else checksum([marker]),
        incomplete=_find_incomplete(store, checkpoints),
    )
    location, data_dir = settings.store_location, settings.data_dir
    if location and "://" not in location:
        with suppress(FileNotFoundError):  # a read-only shard may start before the first save
            folder = expand_home(location)
            is_beside_data = data_dir is not None and data_dir.stat().st_dev == folder.stat().st_dev
            free_bytes = shutil.disk_usage(folder).free
            return health.with_changes({"free_bytes": free_bytes, "is_beside_data": is_beside_data})
    return health


def _find_incomplete(store: CheckpointStore, names: list[str]) -> list[str]:
    """Describe the checkpoints that lack a file, as far as listings show that in `_SEARCH_S`."""
    deadline, causes = time.monotonic() + _SEARCH_S, []

    def require_files(reader: CheckpointReader) -> None:
        for folder, pieces in reader.needed_pieces():
            if time.monotonic() > deadline:
                return
            if missing := reader.first_missing_piece(folder, pieces):
                raise damaged(reader.name, f"{missing} is missing or truncated")

    for name in names:
        if time.monotonic() > deadline:
            break
        try:
            CheckpointReader.checked(store, name, require_files)
        except NotFoundError:  # pruned since it was listed
            continue
        except CheckpointError as error:
            causes.append(error.detail)
    return causes
