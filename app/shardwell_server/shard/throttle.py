"""Backpressure on clients' requests during a resize.

Writes are paused while the copying of rows falls behind them. All requests that depend on the
layout are blocked while the shard switches to the new one. All methods run on the event loop.
"""

import asyncio

from shardwell.protocol.errors import UnavailableError

_WAIT_MAX_S = 2.0  # shorter than a client's failover timeout, so that it does not switch replicas


class WriteThrottle:
    """A gate at which requests wait. The request path checks `is_throttled` before it calls in."""

    def __init__(self) -> None:
        self.is_blocked = False  # whether reads wait as well as writes
        self.is_throttled = False  # whether any request has to wait
        self._are_writes_paused = False
        self._changed = asyncio.Event()

    def block_all(self) -> None:
        self._set(is_blocked=True, are_writes_paused=self._are_writes_paused)

    def unblock_all(self) -> None:
        """Admit all requests, which also ends a pause of writes."""
        self._set(is_blocked=False, are_writes_paused=False)

    def pause_writes(self) -> None:
        self._set(is_blocked=self.is_blocked, are_writes_paused=True)

    def resume_writes(self) -> None:
        self._set(is_blocked=self.is_blocked, are_writes_paused=False)

    def require_unblocked(self) -> None:
        """Refuse an admitted write that has since waited for the disk, if a resize has fenced."""
        if self.is_blocked:
            raise UnavailableError("the shard is waiting for a resize", "not_ready")

    async def wait_until_admitted(self, *, writes: bool) -> None:
        """Wait until a read or a write may proceed. After 2 s, raise a retryable error instead."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _WAIT_MAX_S
        while self.is_blocked or (writes and self._are_writes_paused):
            if loop.time() >= deadline:
                raise UnavailableError("the shard is waiting for a resize", "not_ready")
            # `asyncio.timeout` needs a task, and a request that was started eagerly may have none.
            timer = loop.call_at(deadline, self._wake_waiters)
            try:
                await self._changed.wait()
            finally:
                timer.cancel()

    def _set(self, *, is_blocked: bool, are_writes_paused: bool) -> None:
        self.is_blocked, self._are_writes_paused = is_blocked, are_writes_paused
        self.is_throttled = is_blocked or are_writes_paused
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()
