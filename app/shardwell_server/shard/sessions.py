"""Remembers each client's recent writes, so that a retry is applied once.

A client numbers its writes and reports the lowest number that it still waits for, its floor.
Outcomes from the floor up are kept. A client must open its session first: otherwise the retry of
a forgotten client's first write could not be told from a new client's. With a log, what
was applied outlives the process, so a client that is unknown is new until one has been forgotten.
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
from shardwell.protocol.replies import Done, Removed, Reply, Sent
from shardwell.protocol.requests import WriteId
from shardwell.runtime.threads import start_now

SESSIONS_MAX = 16_384  # beyond this, the least recently used is forgotten
_OUTCOMES_MAX = 16_384
# A slow write says this often that it is still at work, so that silence always means a fault.
POLL_S = 0.25

# A refusal is kept as a document: the exception would keep the request's arrays alive.
Outcome = asyncio.Future[Reply | Problem]
# These are not kept, since a retry may fare better. One that was applied is found in `logged`.
_PASSING = ("busy", "not_primary", "not_ready", "not_safe")
_KINDS: dict[str, Any] = {"code": Problem, "rows": Removed, "accepted": Sent}  # by a field


@dataclass
class _Session:
    floor: int = 0
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    logged: dict[int, Reply | Problem] = field(default_factory=dict)

    def raise_floor(self, floor: int) -> None:
        if floor == self.floor + 1:  # as it is for a trainer that awaits each write
            self.outcomes.pop(self.floor, None)
            self.logged.pop(self.floor, None)
        elif floor > self.floor:
            for kept in (self.outcomes, self.logged):
                for sequence in [each for each in kept if each < floor]:
                    del kept[sequence]
        self.floor = max(self.floor, floor)


class Sessions:
    def __init__(self) -> None:
        self._sessions: OrderedDict[str, _Session] = OrderedDict()
        self._running: dict[Outcome, bool] = {}  # whether each is slow
        self.is_complete = False  # whether every client that has written is known

    def open(self, client: str) -> None:
        if client in self._sessions:
            return
        self._sessions[client] = _Session()
        if len(self._sessions) > SESSIONS_MAX:
            self._sessions.popitem(last=False)
            self.is_complete = False

    def has_seen(self, write_id: WriteId | None) -> bool:
        if write_id is None or (session := self._sessions.get(write_id.client)) is None:
            return False
        return write_id.sequence in session.outcomes or write_id.sequence in session.logged

    def remember(self, write_id: WriteId, result: Reply | Problem) -> None:
        self.open(write_id.client)
        self._sessions.move_to_end(write_id.client)
        session = self._sessions[write_id.client]
        session.logged[write_id.sequence] = result
        session.raise_floor(write_id.floor)

    def remembered(self) -> dict[str, dict[str, Any]]:
        """As JSON, by client. The client "" says whether they are all."""
        return {
            client: {
                "floor": each.floor,
                "logged": [[n, r.model_dump()] for n, r in each.logged.items()],
            }
            for client, each in self._sessions.items()
            if each.logged or each.floor
        } | {"": {"is_complete": self.is_complete}}

    def answered(self) -> dict[str, dict[str, Any]]:
        """As `remembered`, with every client, and with what no log has."""

        def results(session: _Session) -> dict[int, Reply | Problem]:
            done = {n: each.result() for n, each in session.outcomes.items() if each.done()}
            return {
                n: each for n, each in done.items() if isinstance(each, Done | Removed | Sent)
            } | session.logged

        return {
            client: {
                "floor": each.floor,
                "logged": [[n, r.model_dump()] for n, r in results(each).items()],
            }
            for client, each in self._sessions.items()
        }

    def recall(self, client: str, saved: dict[str, Any]) -> None:
        if not client:
            self.is_complete = saved["is_complete"]
            return
        self.open(client)
        self._sessions[client].floor = saved["floor"]
        for sequence, result in saved["logged"]:
            kind = next((each for field, each in _KINDS.items() if field in result), Done)
            self._sessions[client].logged[sequence] = kind(**result)

    def forget_all(self) -> None:
        self._sessions.clear()

    async def once(
        self,
        write_id: WriteId | None,
        work: Callable[[], Awaitable[Reply]],
        *,
        slow: bool,
        until_safe: Callable[[], Awaitable[None]] | None = None,
    ) -> Reply:
        """Start `work` unless it has been, and wait for it. It goes on if the caller leaves.

        A write that the log has already is answered after `until_safe`.
        """
        if write_id is None:
            outcome, outcomes = self._start(work, slow), {}
        else:
            session = self._session_of(write_id)
            outcomes, sequence = session.outcomes, write_id.sequence
            if sequence not in outcomes:
                if (logged := session.logged.get(sequence)) is not None:
                    if until_safe is not None:
                        await until_safe()
                    return unwrap(logged)
                outcomes[sequence] = self._start(work, slow)
            outcome = outcomes[sequence]
        if not outcome.done():
            await asyncio.wait([outcome], timeout=POLL_S if slow and write_id else None)
        if not outcome.done():
            raise UnavailableError("still at work: send it again for the result", "still_running")
        result = outcome.result()
        is_passing = isinstance(result, Problem) and result.code in _PASSING
        if is_passing and write_id and outcomes.get(write_id.sequence) is outcome:
            del outcomes[write_id.sequence]
        return unwrap(result)

    async def finish_slow_writes(self) -> None:
        """Wait until none is under way, and their callers have had time to collect results."""
        while running := [outcome for outcome, slow in self._running.items() if slow]:
            await asyncio.wait(running)
            await asyncio.sleep(POLL_S)

    async def finish_quick_writes(self) -> None:
        if running := [outcome for outcome, slow in self._running.items() if not slow]:
            await asyncio.wait(running)

    async def finish(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)

    def _start(self, work: Callable[[], Awaitable[Reply]], slow: bool) -> Outcome:
        outcome = start(work) if slow else start_now(_settle(work))
        if not outcome.done():
            self._running[outcome] = slow
            outcome.add_done_callback(self._running.pop)
        return outcome

    def _session_of(self, write_id: WriteId) -> _Session:
        if self.is_complete:
            self.open(write_id.client)
        session = self._sessions.get(write_id.client)
        if session is None:
            raise ClusterError(
                "it does not know this client: it restarted, perhaps empty, or forgot. "
                "An earlier try of this write may or may not have been applied",
                "unknown_client",
            )
        self._sessions.move_to_end(write_id.client)
        if write_id.sequence < max(session.floor, write_id.floor):
            raise ConflictError("the client no longer waits for this write", "write_abandoned")
        session.raise_floor(write_id.floor)
        if len(session.outcomes) >= _OUTCOMES_MAX and write_id.sequence not in session.outcomes:
            raise UnavailableError(f"this client has {_OUTCOMES_MAX} writes unanswered", "busy")
        return session


def start(work: Callable[[], Awaitable[Reply]]) -> Outcome:
    return asyncio.create_task(_settle(work))


def unwrap(result: Reply | Problem) -> Reply:
    if isinstance(result, Problem):
        raise from_problem(result)
    return result


async def _settle(work: Callable[[], Awaitable[Reply]]) -> Reply | Problem:
    try:
        return await work()
    except ShardwellError as error:
        return error.to_problem()
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        return MemoryLimitError("the system refused it more memory").to_problem()
