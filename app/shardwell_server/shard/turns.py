"""Gives work its turns at tables. Reads share a table, and work on different tables overlaps."""

import asyncio

from shardwell.protocol.errors import UnavailableError

Names = frozenset[str] | None  # None is every table
STAGED = frozenset(["/staged"])  # all tables of a load. No table can have such a name
_WAIT_MAX_S = 5.0


class Turn:
    """Use it with `async with`. Unless it is `patient`, a long wait ends in a refusal."""

    __slots__ = ("_queue", "is_patient", "names", "waiting", "writes")

    def __init__(self, queue: list["Turn"], names: Names, writes: bool, is_patient: bool) -> None:
        self._queue = queue
        self.names = names
        self.writes = writes
        self.is_patient = is_patient
        self.waiting: asyncio.Future[bool] | None = None

    async def __aenter__(self) -> None:
        self._queue.append(self)
        if len(self._queue) > 1 and self.is_blocked():
            try:
                await self._wait()
            except BaseException:
                self._leave()
                raise

    async def __aexit__(self, *_: object) -> None:
        self._leave()

    def is_blocked(self) -> bool:
        """By an earlier turn, even one that waits: so no write starves among reads."""
        for other in self._queue:
            if other is self:
                break
            if (self.writes or other.writes) and (
                self.names is None or other.names is None or not self.names.isdisjoint(other.names)
            ):
                return True
        return False

    def wake(self, is_granted: bool) -> None:
        if self.waiting is not None and not self.waiting.done():
            self.waiting.set_result(is_granted)

    async def _wait(self) -> None:
        loop = asyncio.get_running_loop()
        self.waiting = loop.create_future()
        timer = None if self.is_patient else loop.call_later(_WAIT_MAX_S, self.wake, False)
        try:
            if not await self.waiting:
                raise UnavailableError(f"a table has had a queue for {_WAIT_MAX_S:g} s", "busy")
        finally:
            self.waiting = None
            if timer is not None:
                timer.cancel()

    def _leave(self) -> None:
        self._queue.remove(self)
        for other in self._queue:
            if other.waiting is not None and not other.is_blocked():
                other.wake(True)


class Turns:
    def __init__(self) -> None:
        self._queue: list[Turn] = []  # in order of arrival

    def reading(self, names: Names, *, patient: bool = True) -> Turn:
        return Turn(self._queue, names, False, patient)

    def writing(self, names: Names, *, patient: bool = True) -> Turn:
        return Turn(self._queue, names, True, patient)

    @property
    def is_still(self) -> bool:
        """Whether somebody holds off all writes."""
        return any(turn.names is None and not turn.is_blocked() for turn in self._queue)
