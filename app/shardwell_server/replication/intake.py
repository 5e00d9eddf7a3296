"""The backup's side of replication: it logs what the primary sends, answers, then applies it."""

import asyncio
import logging

import numpy as np

from shardwell.protocol.errors import ConflictError, InvalidInputError
from shardwell.protocol.replies import Progress
from shardwell.protocol.shard_requests import Replicate
from shardwell.runtime.threads import by_size, in_thread, uninterrupted
from shardwell_server.log import entries
from shardwell_server.log.data_dir import DataDir
from shardwell_server.log.journal import Journal

_log = logging.getLogger("shardwell")


class Intake:
    def __init__(self, journal: Journal, folder: DataDir) -> None:
        self.term = 0  # the lowest that it accepts
        self.stream: str | None = None
        self.is_whole = True  # whether the tables are all that the folder has
        self._journal = journal
        self._folder = folder
        self._offset = self._records = 0
        self._rest = np.empty(0, np.uint8)  # the start of an entry
        self._is_in_snapshot = False
        self._turn = asyncio.Lock()
        self._applying: asyncio.Task[None] | None = None

    async def fence(self, term: int) -> None:
        """Refuse every earlier term, and finish what was accepted."""
        self.term = max(self.term, term)
        async with self._turn:
            self.stream = None
            await self._settle()

    async def receive(self, request: Replicate) -> Progress:
        async with self._turn:
            await self._settle()
            if request.term < self.term:
                raise ConflictError(f"term {request.term} is over", "stale_term")
            self.term = request.term
            if request.offset == 0 and request.data is not None and request.data.size:
                await uninterrupted(self._start(request.stream))
            elif request.offset == 0:
                return Progress(self._folder.copy_id, 0)
            if (request.stream, request.offset) != (
                self.stream,
                self._offset,
            ) or request.data is None:
                raise ConflictError("it is not at this place of this stream", "stale_term")
            try:
                await uninterrupted(self._log(request.data.reshape(-1).view(np.uint8)))
            except BaseException:
                self.stream = None
                raise
            return Progress(self._folder.copy_id, self._records)

    async def _start(self, stream: str) -> None:
        self.is_whole = False
        async with self._journal.snapshot_turn, self._journal.turn:
            await in_thread(self._folder.drop_draft)
            await in_thread(self._folder.reset)
            await self._journal.empty()
        self.stream, self._offset, self._records = stream, 0, 0
        self._rest, self._is_in_snapshot = np.empty(0, np.uint8), True

    async def _log(self, data: np.ndarray) -> None:
        self._offset += data.size
        data = np.concatenate([self._rest, data]) if self._rest.size else data
        while data.size >= 64:
            if (size := entries.size_of(data.data)) is None:
                raise InvalidInputError("the stream is damaged")
            if size > data.size:
                break
            if (entry := await by_size(size // 2, entries.decode, data[:size].data)) is None:
                raise InvalidInputError("the stream is damaged")
            await self._settle()
            await self._journal.turn.acquire()  # until it is applied, so no snapshot falls between
            try:
                await self._store(entry, data[:size].data)
            except BaseException:
                self._journal.turn.release()
                raise
            self._applying, data = asyncio.create_task(self._apply(entry)), data[size:]
        self._rest = data.copy()

    async def _store(self, entry: entries.Entry, data: memoryview) -> None:
        folder = self._folder
        if not self._is_in_snapshot:
            await self._journal.log(folder, [data])
        else:
            await in_thread(folder.add_to_snapshot, [data])
        if self._is_in_snapshot and entry.ends_snapshot:
            await in_thread(folder.start_log, entry.number)
            await in_thread(folder.publish_snapshot, entry.number)
            await in_thread(folder.seal)
            self._is_in_snapshot, self.is_whole = False, True
        self._records = entry.number

    async def _apply(self, entry: entries.Entry) -> None:
        try:
            await self._journal.copy(entry)
        finally:
            self._journal.turn.release()

    async def _settle(self) -> None:
        applying, self._applying = self._applying, None
        try:
            if applying is not None:
                await uninterrupted(applying)
        except Exception as error:
            _log.error("it cannot keep in step: %s", error)
            self.stream, self.is_whole = None, False
            raise ConflictError(f"it could not apply a record: {error}", "stale_term") from None
