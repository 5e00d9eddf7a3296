"""Where clients' requests wait while a resize falls behind, or switches."""

import asyncio

from shardwell.protocol.errors import UnavailableError

_WAIT_MAX_S = 2.0  # less than a client waits for a replica


class Valve:
    def __init__(self) -> None:
        self.is_closed = False  # to all that depends on where rows are
        self.is_narrow = False  # whether any request may have to wait
        self._is_slowed = False
        self._changed = asyncio.Event()

    def close(self) -> None:
        self._set(is_closed=True, is_slowed=self._is_slowed)

    def open(self) -> None:
        self._set(is_closed=False, is_slowed=False)

    def slow_down(self) -> None:
        self._set(is_closed=self.is_closed, is_slowed=True)

    def speed_up(self) -> None:
        self._set(is_closed=self.is_closed, is_slowed=False)

    async def pass_through(self, *, writes: bool) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _WAIT_MAX_S
        while self.is_closed or (writes and self._is_slowed):
            if loop.time() >= deadline:
                raise UnavailableError("it is waiting for a resize", "not_ready")
            timer = loop.call_at(deadline, self._wake)  # the caller may have no task to time out
            try:
                await self._changed.wait()
            finally:
                timer.cancel()

    def _set(self, *, is_closed: bool, is_slowed: bool) -> None:
        self.is_closed, self._is_slowed = is_closed, is_slowed
        self.is_narrow = is_closed or is_slowed
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
