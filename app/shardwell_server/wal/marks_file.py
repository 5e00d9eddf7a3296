"""The file `marks.json`, which says how far other shards had synced their logs.

It is checksummed JSON, whose `marks` has a `LogMark` for each shard's number.
"""

import logging
import threading
from collections.abc import Mapping

from shardwell.protocol.replies import LogMark
from shardwell.runtime import checksummed_json
from shardwell_server.wal.disk import Disk
from shardwell_server.wal.entry_file import read_small_file, replace_small_file

_NAME = "marks.json"
_log = logging.getLogger("shardwell")


class MarksFile:
    """Its methods block. They may run beside any other use of the folder."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._lock = threading.Lock()

    def read(self) -> dict[int, LogMark]:
        """Return the marks by shard. Damage only costs those, since the shards send them again."""
        try:
            if _NAME not in self._disk.list_files():
                return {}
            fields = checksummed_json.decode(read_small_file(self._disk, _NAME), required_since=1)
            return {int(shard): LogMark(**mark) for shard, mark in fields["marks"].items()}
        except (OSError, ValueError):
            _log.warning("%s in --data-dir is damaged, and will be written again", _NAME)
            return {}

    def write(self, marks: Mapping[int, LogMark]) -> None:
        """Replace the file. A failure raises OSError."""
        by_shard = {str(shard): mark.model_dump() for shard, mark in marks.items()}
        content = checksummed_json.encode({"version": 1, "marks": by_shard})
        with self._lock:
            replace_small_file(self._disk, _NAME, content)
