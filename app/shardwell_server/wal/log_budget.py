"""The disk space that the write-ahead log may take.

Only a snapshot truncates the log, and it is written before anything is deleted. A log that took
the snapshot's space could therefore never be truncated. The budget keeps that space free: it asks
for a snapshot early on a small disk, and holds writes back until the snapshot has freed the log.

The *slack* is the free space beyond what the snapshot needs. All of this runs on the event loop.
"""

import asyncio
import math
from collections.abc import Callable

from shardwell.protocol.errors import DiskFullError, UnavailableError
from shardwell_server.wal.data_dir import DataDir

_CONTROL_BYTES = 1 << 20  # kept for the records that free space, such as a drop or a delete
_TRUNCATED_BYTES_MIN = 256 << 10  # to free less is not worth a snapshot
_GROWTH = 4  # the slack that a logged byte may take: itself, and a new row with optimizer state
_UNMEASURED_BYTES_MAX = 64 << 20  # other programs may fill the disk too
_POLL_INTERVAL_S = 0.02
_WAIT_MAX_S = 2.0  # shorter than a client's failover timeout, so that it does not switch replicas


class LogFullError(Exception):
    """Tells the commit pipeline that a record must wait for a snapshot. Clients never see it."""


class LogBudget:
    """Admits records to the log. `reserved_bytes` returns the space that a snapshot needs now.

    The snapshotter sets `expects_snapshots` while it runs and succeeds. Only then do writes wait.
    """

    def __init__(self, data_dir: DataDir, reserved_bytes: Callable[[], int]) -> None:
        self.expects_snapshots = False
        self._data_dir = data_dir
        self._measure_reserved_bytes = reserved_bytes
        self._reserved_bytes = 0  # as last measured, which takes a pass over the tables
        self._credit_bytes = 0.0  # what may be logged before the next measurement
        self._waiting_count = 0

    def admit(self, size_bytes: int, *, adds_rows: bool) -> None:
        """Count a record that is about to be appended, or raise if it has to wait or is refused."""
        self._credit_bytes -= size_bytes
        if self._credit_bytes >= 0:
            return
        slack_bytes = self._measure_slack()
        # A log that is smaller than the record is only worth waiting for if the record needs it.
        growth = _GROWTH if self._data_dir.log.disk_bytes > size_bytes else 1
        if adds_rows and slack_bytes < growth * size_bytes and self._can_truncate():
            raise LogFullError
        has_reserve_left = slack_bytes + self._reserved_bytes >= _CONTROL_BYTES  # to protect
        if adds_rows and slack_bytes < size_bytes and has_reserve_left:
            raise DiskFullError(
                "the shard has no disk space for more writes: it keeps "
                f"{math.ceil(self._reserved_bytes / 2**20):,} MiB of --data-dir free for its next "
                "snapshot. Pulls, saves and deletes still work. Delete rows, drop a table, or add "
                "disk space or shards"
            )
        self._credit_bytes = min(slack_bytes / (2 * _GROWTH), _UNMEASURED_BYTES_MAX) - size_bytes

    async def wait_for_snapshot(self, *, wait_forever: bool) -> None:
        """Wait until a snapshot has truncated the log or failed. A timeout is a retryable error."""
        snapshots, clock = self._data_dir.snapshots, asyncio.get_running_loop().time
        first_name, deadline = snapshots.current_name, clock() + _WAIT_MAX_S
        self._waiting_count += 1
        try:
            while True:
                await asyncio.sleep(_POLL_INTERVAL_S)
                if snapshots.current_name != first_name or not self._can_truncate():
                    return
                if not wait_forever and clock() > deadline:
                    detail = "the disk is nearly full, and writes wait for a snapshot to free it"
                    raise UnavailableError(detail, "busy")
        finally:
            self._waiting_count -= 1

    def wants_snapshot(self) -> bool:
        """Return whether a write waits, or the log has taken half of the space that it may take."""
        if not self._can_truncate():
            return False
        return self._waiting_count > 0 or self._data_dir.log.disk_bytes > self._slack()

    def spare_bytes_max(self) -> float:
        """Return how much of a truncated log may be kept for recycling."""
        slack_bytes = self._measure_slack()
        return 0 if self.wants_snapshot() else max(0, slack_bytes) / 4

    def _can_truncate(self) -> bool:
        log, freed_bytes = self._data_dir.log, self._data_dir.log.disk_bytes
        if log.total_bytes and self._reserved_bytes:
            # A drop or a delete logs little, but its rows take space until the next snapshot.
            freed_bytes += max(0, self._data_dir.snapshots.current_bytes - self._reserved_bytes)
        return freed_bytes > _TRUNCATED_BYTES_MIN and self.expects_snapshots

    def _measure_slack(self) -> float:
        self._reserved_bytes = self._measure_reserved_bytes() + _CONTROL_BYTES
        return self._slack()

    def _slack(self) -> float:
        draft_bytes = self._data_dir.snapshots.draft_bytes  # it fills the reserved space
        if not (free_bytes := self._data_dir.run_folder.disk.free_bytes()):
            return math.inf  # the file system does not say, or else the append itself will fail
        return free_bytes + draft_bytes - self._reserved_bytes
