"""The commit pipeline's side of replication: whether it may write, and when it may acknowledge.

Replication is synchronous. A write is acknowledged once the backup has logged it, or once the Lease
is known to name no backup, since no replica can then take over without the write. All methods run
on the event loop.
"""

import asyncio

from shardwell.protocol.errors import UnavailableError
from shardwell_server.replication.stream import ReplicationStream


class ReplicationSender:
    """The `ReplicationSink` of a replica. `Replica` reports changes of role, Lease and stream."""

    def __init__(self) -> None:
        self.is_primary = False
        self.is_unreplicated = False  # True only while the Lease is known to name no backup
        self.stream: ReplicationStream | None = None
        self._changed = asyncio.Event()

    # Called by the commit pipeline.

    def require_primary(self) -> None:
        if not self.is_primary:
            raise UnavailableError("this replica is not the shard's primary", "not_primary")

    def send(self, parts: list[memoryview], *, is_synced: bool = False) -> None:
        """Queue an entry for the backup. Until the stream is live, catch-up reads it from disk."""
        if self.stream is not None and self.stream.is_live:
            self.stream.enqueue(parts, is_synced=is_synced)

    async def wait_replicated(self) -> None:
        """Wait until all that was sent may be acknowledged. Raise if this replica is demoted."""
        stream = self.stream
        queued_count = 0 if stream is None else stream.queued_count
        while stream is not None and stream is self.stream and stream.is_live:
            if stream.delivered_count >= queued_count and stream.is_in_sync:
                return
            await self._changed.wait()
        # No backup will confirm these writes, so they wait until the Lease no longer names one.
        while not self.is_unreplicated:
            self.require_primary()
            await self._changed.wait()

    # Called by the replica.

    def promote(self) -> None:
        """Start to take writes. A new term's Lease names no backup."""
        self.is_primary = self.is_unreplicated = True

    def demote(self) -> None:
        """Stop taking writes, and fail those that are waiting to be acknowledged."""
        if self.stream is not None:
            self.stream.stop()
        self.is_primary = self.is_unreplicated = False
        self.set_stream(None)

    def set_stream(self, stream: ReplicationStream | None) -> None:
        self.stream = stream
        self.notify_changed()

    def set_unreplicated(self, is_unreplicated: bool) -> None:
        self.is_unreplicated = is_unreplicated
        self.notify_changed()

    def notify_changed(self) -> None:
        """Make the waiting writers check again whether they may be acknowledged."""
        self._changed.set()
        self._changed.clear()
