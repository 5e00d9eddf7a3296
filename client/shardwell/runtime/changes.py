"""`ChangeSignal`, with which coroutines wait for a condition on state that others change."""

import asyncio
import math
from collections.abc import Callable


class ChangeSignal:
    """Like `asyncio.Condition`, but it has no lock, and a waiter needs no task of its own."""

    def __init__(self) -> None:
        self._changed: asyncio.Future[None] | None = None

    def notify(self) -> None:
        """Have all waiters test their conditions again."""
        changed, self._changed = self._changed, None
        if changed is not None:
            changed.set_result(None)

    async def wait_for(self, condition: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Wait until the condition holds or the time is up, and return whether it holds."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        while not condition():
            if (left_s := deadline - loop.time()) <= 0:
                return False
            self._changed = self._changed or loop.create_future()
            await asyncio.wait([self._changed], timeout=None if left_s == math.inf else left_s)
        return True
