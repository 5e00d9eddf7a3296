"""A shard's write-ahead log: records are appended in LSN order, and synced by group commit.

With `--fsync second`, a write is acknowledged first and synced within a second. A large one still
waits for the device, because it bypasses the page cache (see `direct_disk`).

After a failed fsync the contents of the file are unknown, and a later fsync may succeed without
having written the lost pages. The log is therefore *broken* from then on: it accepts no record and
reports none as durable, until a new snapshot has been written from memory.

All methods run on the event loop. Calls to `append` must not overlap, which the commit pipeline
ensures. Any number of tasks may call `sync` concurrently, also during an append.
"""

import asyncio
import logging
from collections.abc import Callable

from shardwell.protocol.errors import DiskFullError, ShardwellError, UnavailableError
from shardwell.runtime.threads import in_thread, start_eagerly
from shardwell_server.wal.data_dir import DataDir
from shardwell_server.wal.direct_disk import DIRECT_WRITE_BYTES_MIN

_SYNC_INTERVAL_S = 1
_log = logging.getLogger("shardwell")


class WriteAheadLog:
    """The asynchronous interface to a data folder's log, which tracks what is durable.

    With `syncs_always`, a write is acknowledged only after an fsync. Without it, `sync_loop` syncs
    once a second. `on_failure` gets the error code of every disk failure that breaks the log, or
    that prevents its repair.
    """

    def __init__(
        self,
        data_dir: DataDir,
        *,
        syncs_always: bool,
        on_failure: Callable[[str], None] = lambda code: None,
    ) -> None:
        self.data_dir = data_dir
        self.syncs_always = syncs_always
        self.is_broken = False
        self._on_failure = on_failure
        self._repair_error: ShardwellError | None = None  # why the last repair failed
        self._appended_lsn = self._synced_lsn = 0
        self._sync_lock = asyncio.Lock()
        self._early_sync: asyncio.Future[None] | None = None  # asyncio holds tasks only weakly

    @property
    def synced_lsn(self) -> int:
        """The LSN of the last record that is known to survive a power loss."""
        return 0 if self.is_broken else self._synced_lsn

    def start_at(self, lsn: int) -> None:
        """Declare all records up to `lsn` durable, after a recovery or a snapshot."""
        self._appended_lsn = self._synced_lsn = lsn
        self.is_broken, self._repair_error = False, None

    def mark_broken(self) -> None:
        """Accept no more records until a snapshot has been written."""
        self.is_broken = True

    def record_failed_repair(self, error: ShardwellError) -> None:
        """Give writers this error from now on, since the snapshot for a broken log has failed."""
        self._repair_error = error
        self._on_failure(error.code)

    async def reset(self) -> None:
        """Empty the data folder, and start again from LSN 0."""
        # A sync of the old log that finished later would mark records of the new log as durable.
        async with self._sync_lock:
            await in_thread(self.data_dir.reset)
            self.start_at(0)

    def require_healthy(self) -> None:
        """Raise if the log is broken. The error is retryable unless a repair has failed too."""
        if self._repair_error is not None:
            raise DiskFullError(self._repair_error.detail, self._repair_error.code)
        if self.is_broken:
            raise UnavailableError(
                "the shard's write-ahead log failed, and writes resume after a new snapshot",
                "not_ready",
            )

    async def append(self, lsn: int, parts: list[memoryview]) -> None:
        """Write an encoded entry. It then survives a crash of the process, but not a power loss."""
        assert lsn == self._appended_lsn + 1, "records are appended in order, with no gap"
        self.require_healthy()
        if sum(map(len, parts)) < DIRECT_WRITE_BYTES_MIN:
            self.data_dir.log.append(parts)
        else:
            await in_thread(self.data_dir.log.append, parts)
        self._appended_lsn = lsn
        if self.syncs_always and not self._sync_lock.locked():
            # Start the fsync now, so that it overlaps with applying the record.
            self._early_sync = start_eagerly(self._sync_up_to(lsn))

    async def sync(self) -> None:
        """Make every appended record durable. Concurrent callers share one fsync."""
        target_lsn = self._appended_lsn
        await self._sync_up_to(target_lsn)
        if self._synced_lsn < target_lsn:
            # The record may have been applied, so the error must not say that nothing changed. A
            # retry of the write succeeds once the record is durable.
            raise UnavailableError("the shard's write-ahead log could not be synced", "not_safe")

    async def sync_erasure(self) -> None:
        """Make the truncation and the deletion of log files durable."""
        async with self._sync_lock:
            if self.is_broken or not await self._succeeds(self.data_dir.log.sync_erasure):
                raise UnavailableError("the shard's data folder could not be synced", "not_safe")

    async def _sync_up_to(self, target_lsn: int) -> None:
        async with self._sync_lock:
            if self._synced_lsn < target_lsn and not self.is_broken:
                lsn = self._appended_lsn  # the group includes all that came during the wait
                if await self._succeeds(lambda: self.data_dir.log.sync(lsn)):
                    self._synced_lsn = lsn

    async def sync_loop(self) -> None:
        """Call `check` once a second, until cancelled."""
        while True:
            await asyncio.sleep(_SYNC_INTERVAL_S)
            await self.check()

    async def check(self) -> None:
        """Sync, and verify that the folder's files still exist. A failure breaks the log."""
        if self.data_dir.is_complete and not self.is_broken:
            try:
                await self.sync()
            except UnavailableError:
                return
            await self._succeeds(self.data_dir.require_present)

    async def _succeeds(self, disk_operation: Callable[[], None]) -> bool:
        """Run a disk operation in a thread. If it fails, break the log and return False."""
        copy_id = self.data_dir.copy_id
        try:
            await in_thread(disk_operation)
        except DiskFullError as error:
            if copy_id == self.data_dir.copy_id:  # otherwise a reset has replaced the failed log
                _log.error("%s. Writes resume once a new snapshot is durable", error)
                self.mark_broken()
                self._on_failure(error.code)
            return False
        return True
