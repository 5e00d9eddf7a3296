"""Reader-writer locks on a shard's tables, by name.

One lock covers a set of tables and is granted all at once, so requests cannot deadlock by taking
tables in different orders. Conflicting locks are granted first come, first served, so readers
cannot starve a writer. The locks are not reentrant, and belong to the event loop.
"""

import asyncio

from shardwell.protocol.errors import UnavailableError

LockedTables = frozenset[str] | None  # None means every table
STAGED = frozenset(["/staged"])  # covers all staged tables. No table's name has a slash
_WAIT_MAX_S = 5.0


class TableLock:
    """One request for a lock, used with `async with`.

    Unless it `waits_forever`, a wait of more than 5 s raises a retryable "busy" error.
    """

    __slots__ = ("_queue", "granted", "is_exclusive", "names", "waits_forever")

    def __init__(
        self, queue: list["TableLock"], names: LockedTables, is_exclusive: bool, waits_forever: bool
    ) -> None:
        self.names = names
        self.is_exclusive = is_exclusive
        self.waits_forever = waits_forever
        self._queue = queue
        self.granted: asyncio.Future[bool] | None = None  # set only during a wait

    async def __aenter__(self) -> None:
        self._queue.append(self)
        if len(self._queue) > 1 and self.is_blocked():
            try:
                await self._wait()
            except BaseException:
                self._release()
                raise

    async def __aexit__(self, *_: object) -> None:
        self._release()

    def is_blocked(self) -> bool:
        """Return whether an earlier lock conflicts with this one, be it granted or waiting."""
        for other in self._queue:
            if other is self:
                break
            if (self.is_exclusive or other.is_exclusive) and (
                self.names is None or other.names is None or not self.names.isdisjoint(other.names)
            ):
                return True
        return False

    def end_wait(self, is_granted: bool) -> None:
        """Wake the waiter, which either has the lock now or has timed out."""
        if self.granted is not None and not self.granted.done():
            self.granted.set_result(is_granted)

    async def _wait(self) -> None:
        loop = asyncio.get_running_loop()
        self.granted = loop.create_future()
        timer = None if self.waits_forever else loop.call_later(_WAIT_MAX_S, self.end_wait, False)
        try:
            if not await self.granted:
                raise UnavailableError(f"a table's lock was not free for {_WAIT_MAX_S:g} s", "busy")
        finally:
            self.granted = None
            if timer is not None:
                timer.cancel()

    def _release(self) -> None:
        self._queue.remove(self)
        for other in self._queue:
            if other.granted is not None and not other.is_blocked():
                other.end_wait(True)


class TableLocks:
    """The lock manager of one shard."""

    def __init__(self) -> None:
        self._queue: list[TableLock] = []  # granted and waiting locks, in order of arrival

    def read_lock(self, names: LockedTables, *, wait_forever: bool = True) -> TableLock:
        return TableLock(self._queue, names, False, wait_forever)

    def write_lock(self, names: LockedTables, *, wait_forever: bool = True) -> TableLock:
        return TableLock(self._queue, names, True, wait_forever)

    @property
    def writes_are_blocked(self) -> bool:
        """Whether a lock on all tables has been granted."""
        return any(lock.names is None and not lock.is_blocked() for lock in self._queue)
