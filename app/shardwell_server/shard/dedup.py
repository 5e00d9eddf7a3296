"""The deduplication table, which makes writes idempotent by remembering their outcomes.

A client numbers its writes, and sends its low-water mark (`floor`) with every one: the lowest
number whose answer it still waits for. The table keeps the outcomes from that mark up.

A client must open a session first. Otherwise a retry from a client that the table has forgotten
could not be told from a new client's first write. With a write-ahead log the table survives a
restart, so until it evicts a session, an unknown client must be new and needs no session.

All calls must be made on the event loop.
"""

import asyncio
import errno
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from shardwell.protocol.errors import (
    ClusterError,
    ConflictError,
    MemoryLimitError,
    Problem,
    ShardwellError,
    UnavailableError,
    from_problem,
)
from shardwell.protocol.replies import Done, Reply, RowCountReply, SendReply
from shardwell.protocol.requests import WriteId
from shardwell.runtime.threads import start_eagerly

SESSIONS_MAX = 16_384  # beyond this, the least recently used session is evicted
_OUTCOMES_MAX = 16_384
# A slow write answers `still_running` this often, so that silence always means a fault.
POLL_S = 0.25

# An error is stored as a `Problem`, because an exception would keep the request's arrays alive.
ResultFuture = asyncio.Future[Reply | Problem]
# These errors are not stored, as a retry may succeed. If the write was applied, it is in `logged`.
_TRANSIENT_CODES = ("busy", "not_primary", "not_ready", "not_safe")
# An exported result has no type name, so its class is recognized by one of its fields.
_RESULT_CLASSES: dict[str, Any] = {"code": Problem, "rows": RowCountReply, "accepted": SendReply}


@dataclass
class _ClientWrites:
    """One session's writes by sequence number.

    `outcomes` has those that this process has started. `logged` has the results of those that are
    in the log, including any that were recovered or replicated.
    """

    floor: int = 0
    outcomes: dict[int, ResultFuture] = field(default_factory=dict)
    logged: dict[int, Reply | Problem] = field(default_factory=dict)

    def raise_floor(self, floor: int) -> None:
        if floor == self.floor + 1:  # the usual case: a trainer that awaits every write
            self.outcomes.pop(self.floor, None)
            self.logged.pop(self.floor, None)
        elif floor > self.floor:
            for results in (self.outcomes, self.logged):
                for sequence in [number for number in results if number < floor]:
                    del results[sequence]
        self.floor = max(self.floor, floor)


class DedupTable:
    """`is_logged` says that a write-ahead log will restore the sessions of earlier processes."""

    def __init__(self, *, is_logged: bool = False) -> None:
        self._sessions: OrderedDict[str, _ClientWrites] = OrderedDict()
        self._running: dict[ResultFuture, bool] = {}  # the value says whether the write is slow
        self.is_complete = is_logged  # True if every client that has ever written has a session

    def open(self, client: str) -> None:
        """Open a client's session, unless it has one."""
        if client in self._sessions:
            return
        self._sessions[client] = _ClientWrites()
        if len(self._sessions) > SESSIONS_MAX:
            self._sessions.popitem(last=False)
            self.is_complete = False

    def record_result(self, write_id: WriteId, result: Reply | Problem) -> None:
        """Remember the result of a write that is in the log."""
        self.open(write_id.client)
        self._sessions.move_to_end(write_id.client)
        session = self._sessions[write_id.client]
        session.logged[write_id.sequence] = result
        session.raise_floor(write_id.floor)

    def export_logged(self) -> dict[str, dict[str, Any]]:
        """Return the logged results as JSON by client, for a snapshot. "" holds `is_complete`."""
        return {
            client: {
                "floor": session.floor,
                "logged": [[n, r.model_dump()] for n, r in session.logged.items()],
            }
            for client, session in self._sessions.items()
            if session.logged or session.floor
        } | {"": {"is_complete": self.is_complete}}

    def export_completed(self) -> dict[str, dict[str, Any]]:
        """Like `export_logged`, but with every session and also unlogged results, for a resize."""

        def results(session: _ClientWrites) -> dict[int, Reply | Problem]:
            done = {n: future.result() for n, future in session.outcomes.items() if future.done()}
            return {
                n: result
                for n, result in done.items()
                if isinstance(result, Done | RowCountReply | SendReply)
            } | session.logged

        return {
            client: {
                "floor": session.floor,
                "logged": [[n, r.model_dump()] for n, r in results(session).items()],
            }
            for client, session in self._sessions.items()
        }

    def restore(self, client: str, saved: dict[str, Any]) -> None:
        """Import one entry of an export."""
        if not client:
            self.is_complete = saved["is_complete"]
            return
        self.open(client)
        self._sessions[client].floor = saved["floor"]
        for sequence, result in saved["logged"]:
            kind = next((_RESULT_CLASSES[name] for name in _RESULT_CLASSES if name in result), Done)
            self._sessions[client].logged[sequence] = kind(**result)

    def clear(self) -> None:
        self._sessions.clear()

    async def run_once(
        self,
        write_id: WriteId | None,
        work: Callable[[], Awaitable[Reply]],
        *,
        slow: bool,
        wait_durable: Callable[[], Awaitable[None]] | None = None,
    ) -> Reply:
        """Start `work` unless this write id has been seen, and return or raise its outcome.

        The work continues if the caller is cancelled. A `slow` write with an id raises
        `still_running` after `POLL_S`. A write that is already in the log is answered only after
        `wait_durable`.
        """
        if write_id is None:
            outcome, outcomes = self._start(work, slow), {}
        else:
            session = self._session_of(write_id)
            outcomes, sequence = session.outcomes, write_id.sequence
            if sequence not in outcomes:
                if (logged := session.logged.get(sequence)) is not None:
                    if wait_durable is not None:
                        await wait_durable()
                    return unwrap(logged)
                outcomes[sequence] = self._start(work, slow)
            outcome = outcomes[sequence]
        if not outcome.done():
            await asyncio.wait([outcome], timeout=POLL_S if slow and write_id else None)
        if not outcome.done():
            raise UnavailableError(
                "the write is still running: send it again for the result", "still_running"
            )
        result = outcome.result()
        is_transient = isinstance(result, Problem) and result.code in _TRANSIENT_CODES
        if is_transient and write_id and outcomes.get(write_id.sequence) is outcome:
            del outcomes[write_id.sequence]
        return unwrap(result)

    async def finish_slow_writes(self) -> None:
        """Wait until no slow write is running, and their callers have had time to poll."""
        while running := [outcome for outcome, slow in self._running.items() if slow]:
            await asyncio.wait(running)
            await asyncio.sleep(POLL_S)

    async def finish_quick_writes(self) -> None:
        if running := [outcome for outcome, slow in self._running.items() if not slow]:
            await asyncio.wait(running)

    async def finish(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)

    def _start(self, work: Callable[[], Awaitable[Reply]], slow: bool) -> ResultFuture:
        outcome = start_capturing_errors(work) if slow else start_eagerly(_capture_errors(work))
        if not outcome.done():
            self._running[outcome] = slow
            outcome.add_done_callback(self._running.pop)
        return outcome

    def _session_of(self, write_id: WriteId) -> _ClientWrites:
        if self.is_complete:
            self.open(write_id.client)
        session = self._sessions.get(write_id.client)
        if session is None:
            raise ClusterError(
                "the shard does not know this client: it restarted, perhaps empty, or has evicted "
                "the session. An earlier try of this write may or may not have been applied",
                "unknown_client",
            )
        self._sessions.move_to_end(write_id.client)
        if write_id.sequence < max(session.floor, write_id.floor):
            raise ConflictError("the client no longer waits for this write", "write_abandoned")
        session.raise_floor(write_id.floor)
        if len(session.outcomes) >= _OUTCOMES_MAX and write_id.sequence not in session.outcomes:
            raise UnavailableError(f"this client has {_OUTCOMES_MAX} writes unanswered", "busy")
        return session


def start_capturing_errors(work: Callable[[], Awaitable[Reply]]) -> ResultFuture:
    """Run `work` in a task whose result is its reply, or its error as a `Problem`."""
    return asyncio.create_task(_capture_errors(work))


def unwrap(result: Reply | Problem) -> Reply:
    if isinstance(result, Problem):
        raise from_problem(result)
    return result


async def _capture_errors(work: Callable[[], Awaitable[Reply]]) -> Reply | Problem:
    try:
        return await work()
    except ShardwellError as error:
        return error.to_problem()
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        return MemoryLimitError("the operating system refused the shard more memory").to_problem()
