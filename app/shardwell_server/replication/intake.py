"""The backup's side of replication: it cuts the primary's stream into entries for its journal."""

import asyncio
import logging

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import ConflictError, InvalidInputError, ShardwellError
from shardwell.protocol.replies import Progress
from shardwell.protocol.shard_requests import Replicate
from shardwell.runtime import buffers
from shardwell.runtime.threads import by_size, in_thread, uninterrupted
from shardwell_server.log import entries
from shardwell_server.log.journal import Journal
from shardwell_server.log.log import Log
from shardwell_server.log.snapshots import Snapshots

_LONE_WRITES = (
    "the backup's --data-dir took writes without --lease, which a copy of the primary would erase. "
    "To keep them and lose the primary's, stop the primary, move its folder away, delete the "
    "shard's Lease and start it again. To lose them, start the backup on an empty folder"
)
_log = logging.getLogger("shardwell")


class Intake:
    def __init__(self, journal: Journal, log: Log, snapshots: Snapshots) -> None:
        self.term = 0  # the lowest that it accepts
        self.stream: str | None = None
        self.refusal: str | None = None  # why it takes no stream
        self._journal = journal
        self._log = log
        self._snapshots = snapshots
        self._offset = 0
        self._begun = np.empty(0, np.uint8)  # an entry that is not all here
        self._begun_bytes = 0
        self._turn = asyncio.Lock()

    @property
    def progress(self) -> Progress:
        return Progress(
            self._log.folder.copy_id, self._journal.number, entries.VERSION, self._log.synced
        )

    async def fence(self, term: int) -> None:
        """Refuse every earlier term, and finish what was accepted."""
        self.term = max(self.term, term)
        async with self._turn:
            self.stream = self.refusal = None

    async def drop_half_a_copy(self) -> None:
        """As a restart would."""
        async with self._turn:
            if not self._log.folder.is_sealed:
                self.stream = None
                async with self._snapshots.turn:
                    await self._journal.reset()
                    await in_thread(self._log.folder.seal)

    async def receive(self, request: Replicate) -> Progress:
        async with self._turn:
            if request.term < self.term:
                raise ConflictError(f"term {request.term} is over", "stale_term")
            self.term = request.term
            if self._log.folder.has_lone_records(self._journal.number):
                if self.refusal is None:
                    _log.error("%s", _LONE_WRITES)
                self.refusal = _LONE_WRITES
                raise InvalidInputError(_LONE_WRITES)
            data = np.empty(0, np.uint8) if request.data is None else request.data.reshape(-1)
            if request.offset == 0 and not data.size:
                return self.progress
            if request.offset and (request.stream, request.offset) != (self.stream, self._offset):
                raise ConflictError("it is not at this place of this stream", "stale_term")
            try:
                await uninterrupted(self._take(request, data.view(np.uint8)))
            except BaseException as error:
                self.stream = None
                if isinstance(error, ShardwellError):
                    _log.error("it cannot keep in step: %s", error)
                raise
            return self.progress

    async def _take(self, request: Replicate, data: NDArray[np.uint8]) -> None:
        if request.offset == 0:
            self.stream = None
            async with self._snapshots.turn:
                await self._journal.reset()
            self.stream, self._offset, self._begun = request.stream, 0, data[:0].copy()
        self._offset += data.size
        while data.size:
            if not self._begun.size:
                # Entries and fragments are multiples of the prefix, so that is never cut.
                if (size := entries.size_of(data.data)) is None:
                    raise InvalidInputError("the stream is damaged")
                if size <= data.size:
                    await self._accept(data[:size].data)
                    data = data[size:]
                    continue
                self._begun, self._begun_bytes = buffers.flat(size, np.uint8), 0
            more, data = np.split(data, [self._begun.size - self._begun_bytes])
            self._begun[self._begun_bytes :][: more.size] = more
            self._begun_bytes += more.size
            if self._begun_bytes == self._begun.size:
                whole, self._begun = self._begun, data[:0].copy()
                await self._accept(whole.data)
        if request.is_synced or self._log.syncs_always:
            await self._log.sync()
        self._log.require_whole()  # or the Lease would go on naming a copy that a restart loses

    async def _accept(self, data: memoryview) -> None:
        if (entry := await by_size(len(data) // 2, entries.decode, data)) is None:
            raise InvalidInputError("the stream is damaged")
        folder = self._log.folder
        if folder.is_sealed:
            if entry.number != self._journal.number + 1:
                raise InvalidInputError(f"the stream lacks record {self._journal.number + 1}")
            await self._journal.accept(entry, data)
            return
        await self._journal.replay(entry)
        await in_thread(folder.add_to_snapshot, [data])
        if entry.ends_snapshot:
            await in_thread(folder.start_log, entry.number)
            await in_thread(folder.publish_snapshot, entry.number)
            self._log.start_at(entry.number)
            await in_thread(folder.seal)
