"""Waits for a file in a store to change, without reading it.

Neither a bucket nor a network file system announces another machine's writes, so this compares the
file's signature as often as the store allows.
"""

import asyncio
import threading
import time
from contextlib import suppress

from shardwell.protocol.errors import CheckpointError
from shardwell_server.stores.store import CheckpointStore


class FileWatch:
    def __init__(self, store: CheckpointStore, key: str) -> None:
        self._store = store
        self._key = key
        self._signature: str | None = None

    async def wait(self, timeout_s: float) -> None:
        """Return once the file differs from what the last call saw, or after `timeout_s`."""
        is_cancelled = threading.Event()
        try:
            await asyncio.to_thread(self._wait, time.monotonic() + timeout_s, is_cancelled)
        finally:
            is_cancelled.set()

    def _wait(self, deadline: float, is_cancelled: threading.Event) -> None:
        while True:
            with suppress(CheckpointError):  # the caller's next read reports it
                if (signature := self._store.signature(self._key)) != self._signature:
                    self._signature = signature
                    return
            if is_cancelled.wait(self._store.watch_interval_s) or time.monotonic() > deadline:
                return
