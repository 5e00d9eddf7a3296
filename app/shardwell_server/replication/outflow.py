"""The journal's view of replication: whether it may write, and when a write may be answered."""

import asyncio

from shardwell.protocol.errors import UnavailableError
from shardwell_server.log import entries
from shardwell_server.replication.stream import Stream


class Outflow:
    """A write is answered once the backup has it, or the Lease says that there is none.

    The replica sets the fields, and then calls `changed`.
    """

    def __init__(self) -> None:
        self.is_primary = False
        self.is_alone = False  # only while the Lease is known to name no backup
        self.stream: Stream | None = None
        self._changed = asyncio.Event()

    @property
    def reads(self) -> int:
        return entries.VERSION if self.stream is None else self.stream.reads

    def changed(self) -> None:
        self._changed.set()
        self._changed.clear()

    def require_primary(self) -> None:
        if not self.is_primary:
            raise UnavailableError("this replica is not the shard's primary", "not_primary")

    def send(self, parts: list[memoryview], *, is_synced: bool = False) -> None:
        if self.stream is not None and self.stream.is_live:
            self.stream.queue(parts, is_synced=is_synced)

    async def until_sent(self) -> None:
        stream = self.stream
        queued = 0 if stream is None else stream.queued
        while stream is not None and stream is self.stream and stream.is_live:
            if stream.delivered >= queued and stream.is_in_step:
                return
            await self._changed.wait()
        while not self.is_alone:
            self.require_primary()
            await self._changed.wait()
