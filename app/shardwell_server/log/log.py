"""A shard's log as the journal uses it: appended to in order, and synced in groups.

After a sync has failed, nobody knows what is on the disk, and another sync would not say. The log
is then `broken`: it takes no record, and none is safe, until a new snapshot is.
"""

import asyncio
import logging
from collections.abc import Callable

from shardwell.protocol.errors import DiskFullError, ShardwellError, UnavailableError
from shardwell.runtime.threads import by_size, in_thread
from shardwell_server.log.data_dir import DataDir

_SYNC_EVERY_S = 1
_log = logging.getLogger("shardwell")


class Log:
    def __init__(self, folder: DataDir, *, syncs_always: bool) -> None:
        self.folder = folder
        self.syncs_always = syncs_always
        self.is_broken = False
        self.cannot_mend: ShardwellError | None = None  # why the last snapshot did not mend it
        self.on_failure: Callable[[str], None] = lambda code: None
        self._appended = self._synced = 0
        self._syncing = asyncio.Lock()

    @property
    def synced(self) -> int:
        """The number of the last record that a loss of power is known to leave."""
        return 0 if self.is_broken else self._synced

    def start_at(self, number: int) -> None:
        """All up to this record is safe."""
        self._appended = self._synced = number
        self.is_broken, self.cannot_mend = False, None

    async def reset(self) -> None:
        async with self._syncing:  # or a late sync would vouch for records of the new log
            await in_thread(self.folder.reset)
            self.start_at(0)

    def require_whole(self) -> None:
        if self.cannot_mend is not None:
            raise DiskFullError(self.cannot_mend.detail, self.cannot_mend.code)
        if self.is_broken:
            raise UnavailableError("its log failed, and it is writing a snapshot", "not_ready")

    async def append(self, number: int, parts: list[memoryview]) -> None:
        assert number == self._appended + 1, "records are appended in order, with no gap"
        self.require_whole()
        await by_size(sum(map(len, parts)), self.folder.append, parts)
        self._appended = number

    async def sync(self) -> None:
        """All that has been appended. Those who wait meanwhile share the next sync."""
        wanted = self._appended
        async with self._syncing:
            if self._synced < wanted and not self.is_broken:
                number = self._appended
                if await self._succeeds(lambda: self.folder.sync(number)):
                    self._synced = number
        if self._synced < wanted:
            # It may be applied, so this is no refusal. A retry is answered once it is safe.
            raise UnavailableError("its log could not be synced", "not_safe")

    async def keep_synced(self) -> None:
        """Until it is cancelled."""
        while True:
            await asyncio.sleep(_SYNC_EVERY_S)
            await self.check()

    async def check(self) -> None:
        """Sync, and see that the folder is still there. If either fails, the log is broken."""
        if self.folder.is_sealed and not self.is_broken:
            try:
                await self.sync()
            except UnavailableError:
                return
            await self._succeeds(self.folder.require_present)

    async def _succeeds(self, work: Callable[[], None]) -> bool:
        copy_id = self.folder.copy_id
        try:
            await in_thread(work)
        except DiskFullError as error:
            if copy_id == self.folder.copy_id:  # else it was emptied meanwhile
                _log.error("%s. It will take them again once a new snapshot is safe", error)
                self.is_broken = True
                self.on_failure(error.code)
            return False
        return True
