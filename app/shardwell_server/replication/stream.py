"""The primary's side of replication: one stream of a snapshot and then every record."""

import asyncio
import secrets

import numpy as np

from shardwell.network.link import Link
from shardwell.protocol.errors import UnavailableError
from shardwell.protocol.shard_requests import Replicate
from shardwell.runtime import buffers
from shardwell.runtime.threads import by_size, in_thread
from shardwell_server.log import entries
from shardwell_server.log.data_dir import DataDir
from shardwell_server.log.journal import Journal

_FRAGMENT_BYTES = 16 << 20
_LIVE_TIMEOUT_S = 2  # for which a silent backup may hold up writes
_COPYING_TIMEOUT_S = 30


class Stream:
    """After any error it is of no more use, since what the backup has is unknown."""

    def __init__(self, link: Link, term: int) -> None:
        self.copy_id = ""  # the backup's
        self.records = 0  # that the backup has
        self.is_live = False  # whether it has every record, and gets each new one
        self._link = link
        self._term = term
        self._stream = secrets.token_hex(8)
        self._offset = 0

    async def catch_up(self, journal: Journal, folder: DataDir) -> None:
        """Writes go on, but for the last few records."""
        await self.send([], _LIVE_TIMEOUT_S)
        async with journal.snapshot_turn:  # so the log stays in one file
            number, state = await journal.cut(folder)
            async for entry in state:
                await self.send(await in_thread(entries.encode, entry), _COPYING_TIMEOUT_S)
            sent, behind = 0, None
            while True:
                async with journal.turn:  # which no record that may be taken back outlasts
                    end = folder.last_file_bytes
                    # If it gains no ground, writes have to wait for it.
                    if end - sent <= _FRAGMENT_BYTES or (
                        behind is not None and end - sent >= behind
                    ):
                        await self._send_log(folder, number, range(sent, end), _LIVE_TIMEOUT_S)
                        self.is_live = True
                        return
                await self._send_log(folder, number, range(sent, end), _COPYING_TIMEOUT_S)
                sent, behind = end, end - sent

    async def send(self, parts: list[memoryview], timeout_s: float = _LIVE_TIMEOUT_S) -> None:
        """It returns once the backup has logged them. With no parts, it shows that it is there."""
        data = buffers.empty((sum(map(len, parts)),), np.uint8)
        if parts:
            await by_size(
                data.size,
                lambda: np.concatenate([np.frombuffer(p, np.uint8) for p in parts], out=data),
            )
        for start in range(0, max(1, data.size), _FRAGMENT_BYTES):
            fragment = data[start : start + _FRAGMENT_BYTES]
            try:
                async with asyncio.timeout(timeout_s):
                    reply = await self._link.send(
                        Replicate(self._term, self._stream, self._offset, fragment)
                    )
            except TimeoutError:
                raise UnavailableError("it did not answer in time") from None
            self._offset += fragment.size
            self.copy_id, self.records = reply.copy_id, reply.records

    async def _send_log(self, folder: DataDir, number: int, span: range, timeout_s: float) -> None:
        for start in span[::_FRAGMENT_BYTES]:
            size = min(_FRAGMENT_BYTES, span.stop - start)
            await self.send(
                [memoryview(await in_thread(folder.read_log, number, start, size))], timeout_s
            )
