"""The byte stream of log entries from a primary to its backup.

A stream starts with the catch-up: a snapshot, and then the log that was written meanwhile. After
that it is *live*, and carries each new record as it is committed. It has one request in flight at a
time. All methods run on the event loop.
"""

import asyncio
import secrets
from collections.abc import Callable

import numpy as np

from shardwell.protocol.errors import UnavailableError
from shardwell.protocol.shard_requests import Replicate
from shardwell.runtime import buffers
from shardwell.runtime.threads import in_thread, run_by_size
from shardwell.transport.link import Link
from shardwell_server.wal import entries
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.data_dir import DataDir
from shardwell_server.wal.log_files import LogFiles
from shardwell_server.wal.snapshots import Snapshotter

_FRAGMENT_BYTES = 16 << 20  # the most that one request carries
_PROBE_TIMEOUT_S = 2
_CATCH_UP_TIMEOUT_S = 30
_HEARTBEAT_S = 0.5


class ReplicationStream:
    """One attempt to bring a backup in sync and keep it so.

    After any error the backup's state is unknown, so the primary starts again with a new stream.
    `live_timeout_s` is how long an unresponsive backup may hold up writes.
    """

    def __init__(self, link: Link, term: int, live_timeout_s: float) -> None:
        # What the backup reported in its last reply.
        self.backup_copy_id = ""
        self.backup_lsn = self.backup_synced_lsn = 0
        self.is_live = False  # whether new records are queued here, and their writers wait
        self.is_in_sync = False  # whether the backup also has every record from before that
        self.queued_count = self.delivered_count = 0  # of calls to `enqueue`
        self._link = link
        self._term = term
        self._id = secrets.token_hex(8)
        self._offset = 0
        self._live_timeout_s = live_timeout_s
        self._queued_parts: list[memoryview] = []
        self._is_sync_requested = False
        self._should_send = asyncio.Event()

    def enqueue(self, parts: list[memoryview], *, is_synced: bool = False) -> None:
        """Queue an entry. Empty `parts` only probe that the backup still accepts this term."""
        self._queued_parts += parts
        self._is_sync_requested |= is_synced
        self.queued_count += 1
        self._should_send.set()

    def stop(self) -> None:
        """Make `send_loop` return after its next request."""
        self.is_live = False

    async def catch_up(
        self, pipeline: CommitPipeline, snapshotter: Snapshotter, data_dir: DataDir
    ) -> None:
        """Bring the backup in sync from nothing. Writes wait only for the last part of the log."""
        await self._send([], _PROBE_TIMEOUT_S)  # take no snapshot for an unreachable backup
        log = data_dir.log
        async with snapshotter.lock:  # which keeps all new records in one segment
            await in_thread(data_dir.mark_records_replicated)
            snapshot_lsn, snapshot = await snapshotter.begin_snapshot()
            async for entry in snapshot:
                await self._send(await in_thread(entries.encode, entry), _CATCH_UP_TIMEOUT_S)
            sent_bytes, previous_lag_bytes = 0, None
            while (lag_bytes := log.segment_bytes - sent_bytes) > _FRAGMENT_BYTES:
                if previous_lag_bytes is not None and lag_bytes >= previous_lag_bytes:
                    break  # the lag is not shrinking, so writes have to wait for the backup
                span = range(sent_bytes, sent_bytes + lag_bytes)
                await self._send_log(log, snapshot_lsn, span, _CATCH_UP_TIMEOUT_S)
                sent_bytes, previous_lag_bytes = span.stop, lag_bytes
            async with pipeline.block_writes():  # so each record is either in this span or queued
                last_span, self.is_live = range(sent_bytes, log.segment_bytes), True
            await self._send_log(log, snapshot_lsn, last_span, self._live_timeout_s)
        self.is_in_sync = True

    async def send_loop(self, on_delivery: Callable[[], None]) -> None:
        """Send the queued entries, or else heartbeats, until a request fails or `stop` is called.

        All that is queued during one round trip is batched into the next.
        """
        loop = asyncio.get_running_loop()
        while self.is_live:
            heartbeat = loop.call_later(_HEARTBEAT_S, self._should_send.set)
            await self._should_send.wait()
            heartbeat.cancel()
            self._should_send.clear()
            parts, self._queued_parts = self._queued_parts, []
            is_synced, self._is_sync_requested = self._is_sync_requested, False
            queued_count = self.queued_count
            await self._send(parts, self._live_timeout_s, is_synced=is_synced)
            self.delivered_count = queued_count
            del parts  # or an idle stream would keep the last batch in memory
            on_delivery()

    async def _send(
        self, parts: list[memoryview], timeout_s: float, *, is_synced: bool = False
    ) -> None:
        """Send bytes in fragments, and return once the backup has logged them."""
        data = buffers.flat(sum(map(len, parts)), np.uint8)
        if parts:
            arrays = [np.frombuffer(part, np.uint8) for part in parts]
            await run_by_size(data.size, lambda: np.concatenate(arrays, out=data))
        for start in range(0, max(1, data.size), _FRAGMENT_BYTES):
            fragment = data[start : start + _FRAGMENT_BYTES]
            try:
                async with asyncio.timeout(timeout_s):
                    reply = await self._link.send(
                        Replicate(self._term, self._id, self._offset, fragment, is_synced)
                    )
            except TimeoutError:
                raise UnavailableError(f"the backup did not answer in {timeout_s:g} s") from None
            self._offset += fragment.size
            self.backup_copy_id = reply.copy_id
            self.backup_lsn, self.backup_synced_lsn = reply.records, reply.synced

    async def _send_log(
        self, log: LogFiles, segment_lsn: int, span: range, timeout_s: float
    ) -> None:
        """Send a byte range of a log segment, and have the backup fsync it.

        These records may have been acknowledged as durable, so they must be on the backup's disk
        before it can take over.
        """
        for start in span[::_FRAGMENT_BYTES]:
            size = min(_FRAGMENT_BYTES, span.stop - start)
            data = await in_thread(log.read, segment_lsn, start, size)
            await self._send([data], timeout_s, is_synced=True)
