"""One stream from a primary to its backup: a snapshot, the log since then, and each new record."""

import asyncio
import secrets
from collections.abc import Callable

import numpy as np

from shardwell.network.link import Link
from shardwell.protocol.errors import ClusterError, UnavailableError
from shardwell.protocol.shard_requests import Replicate
from shardwell.runtime import buffers
from shardwell.runtime.threads import by_size, in_thread
from shardwell_server.log import entries
from shardwell_server.log.data_dir import DataDir
from shardwell_server.log.journal import Journal
from shardwell_server.log.snapshots import Snapshots

_FRAGMENT_BYTES = 16 << 20
_LIVE_TIMEOUT_S = 2  # for which a silent backup may hold up writes
_SPILLING_TIMEOUT_S = 10  # instead, since a write may first have to read all of its rows
_COPYING_TIMEOUT_S = 30
_HEARTBEAT_S = 0.5


class Stream:
    """After any error it is of no more use, since what the backup has is unknown."""

    def __init__(self, link: Link, term: int) -> None:
        self.copy_id = ""  # the backup's
        self.records = self.synced = 0  # that the backup has, and of those on its disk
        self.reads = entries.VERSION  # the newest version of entries that it can read
        self.is_live = False  # whether each new record is queued, and its writer waits for it
        self.is_in_step = False  # whether the backup also has all that came before those
        self.queued = self.delivered = 0  # counts of calls to `queue`
        self._link = link
        self._term = term
        self._name = secrets.token_hex(8)
        self._offset = 0
        self._live_timeout_s = _LIVE_TIMEOUT_S
        self._waiting: list[memoryview] = []
        self._is_sync_due = False
        self._is_due = asyncio.Event()

    def queue(self, parts: list[memoryview], *, is_synced: bool = False) -> None:
        """With no parts, the backup only shows that it is there."""
        self._waiting += parts
        self._is_sync_due |= is_synced
        self.queued += 1
        self._is_due.set()

    async def catch_up(self, journal: Journal, snapshots: Snapshots, folder: DataDir) -> None:
        """Writes go on, but for the last few records."""
        await self._send([], _LIVE_TIMEOUT_S)
        if journal.shard.spill is not None:
            self._live_timeout_s = _SPILLING_TIMEOUT_S
        async with snapshots.turn:
            await in_thread(folder.share_lone_records)
            number, state = await snapshots.cut()
            async for entry in state:
                if self.reads < entries.VERSION and not entries.fits_version_1(entry):
                    detail = "it runs an older Shardwell, which cannot hold this shard's tables"
                    raise ClusterError(detail, "upgrade_needed")
                await self._send(await in_thread(entries.encode, entry), _COPYING_TIMEOUT_S)
            sent, was_behind = 0, None
            while (behind := folder.last_file_bytes - sent) > _FRAGMENT_BYTES:
                if was_behind is not None and behind >= was_behind:
                    break  # it gains no ground, so writes have to wait for it
                await self._send_log(folder, number, range(sent, sent + behind), _COPYING_TIMEOUT_S)
                sent, was_behind = sent + behind, behind
            async with journal.frozen():
                rest, self.is_live = range(sent, folder.last_file_bytes), True
            await self._send_log(folder, number, rest, self._live_timeout_s)
        self.is_in_step = True

    async def carry(self, on_delivery: Callable[[], None]) -> None:
        """Until it fails. All that was queued during one exchange goes in the next."""
        loop = asyncio.get_running_loop()
        while self.is_live:
            heartbeat = loop.call_later(_HEARTBEAT_S, self._is_due.set)
            await self._is_due.wait()
            heartbeat.cancel()
            self._is_due.clear()
            parts, queued, self._waiting = self._waiting, self.queued, []
            is_synced, self._is_sync_due = self._is_sync_due, False
            await self._send(parts, self._live_timeout_s, is_synced=is_synced)
            self.delivered = queued
            del parts
            on_delivery()

    async def _send(
        self, parts: list[memoryview], timeout_s: float, *, is_synced: bool = False
    ) -> None:
        """It returns once the backup has logged them."""
        syncs = True if is_synced and self.reads > 1 else None  # the first release cannot be asked
        data = buffers.flat(sum(map(len, parts)), np.uint8)
        if parts:
            arrays = [np.frombuffer(part, np.uint8) for part in parts]
            await by_size(data.size, lambda: np.concatenate(arrays, out=data))
        for start in range(0, max(1, data.size), _FRAGMENT_BYTES):
            fragment = data[start : start + _FRAGMENT_BYTES]
            try:
                async with asyncio.timeout(timeout_s):
                    reply = await self._link.send(
                        Replicate(self._term, self._name, self._offset, fragment, syncs)
                    )
            except TimeoutError:
                raise UnavailableError("it did not answer in time") from None
            self._offset += fragment.size
            self.copy_id, self.records, self.synced = reply.copy_id, reply.records, reply.synced
            self.reads = min(self.reads, reply.reads)

    async def _send_log(self, folder: DataDir, number: int, span: range, timeout_s: float) -> None:
        """These records may be long synced here, so they must be there before it takes over."""
        for start in span[::_FRAGMENT_BYTES]:
            size = min(_FRAGMENT_BYTES, span.stop - start)
            data = await in_thread(folder.read_log, number, start, size)
            await self._send([data], timeout_s, is_synced=True)
