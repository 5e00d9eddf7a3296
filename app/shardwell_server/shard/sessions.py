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
from shardwell.protocol.replies import Done, Removed, Reply
from shardwell.protocol.requests import WriteId

SESSIONS_MAX = 16_384  # beyond this, the least recently used is forgotten
_OUTCOMES_MAX = 16_384
# A slow write says this often that it is still at work, so that silence always means a fault.
POLL_S = 0.25

# A refusal is kept as a document: the exception would keep the request's arrays alive.
Outcome = asyncio.Task[Reply | Problem]


@dataclass
class _Session:
    floor: int = 0
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    logged: dict[int, Reply | Problem] = field(default_factory=dict)

    def raise_floor(self, floor: int) -> None:
        if floor > self.floor:
            self.floor = floor
            for kept in (self.outcomes, self.logged):
                for sequence in [each for each in kept if each < floor]:
                    del kept[sequence]


class Sessions:
    def __init__(self) -> None:
        self._sessions: OrderedDict[str, _Session] = OrderedDict()
        self._running: dict[Outcome, bool] = {}  # whether each is slow
        self.is_complete = False  # whether every client that has written is known

    def open(self, client: str) -> None:
        self._sessions.setdefault(client, _Session())
        if len(self._sessions) > SESSIONS_MAX:
            self._sessions.popitem(last=False)
            self.is_complete = False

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

    def recall(self, client: str, saved: dict[str, Any]) -> None:
        if not client:
            self.is_complete = saved["is_complete"]
            return
        self.open(client)
        self._sessions[client].floor = saved["floor"]
        for sequence, result in saved["logged"]:
            kind = Problem if "code" in result else Removed if result else Done
            self._sessions[client].logged[sequence] = kind(**result)

    def forget_all(self) -> None:
        self._sessions.clear()

    async def once(
        self, write_id: WriteId | None, work: Callable[[], Awaitable[Reply]], *, slow: bool
    ) -> Reply:
        """Start `work` unless it has been, and wait for it. It goes on if the caller leaves."""
        if write_id is None:
            outcome, outcomes = self._start(work, slow), {}
        else:
            outcomes = self._outcomes(write_id)
            if write_id.sequence not in outcomes:
                if (
                    logged := self._sessions[write_id.client].logged.get(write_id.sequence)
                ) is not None:
                    return unwrap(logged)
                outcomes[write_id.sequence] = self._start(work, slow)
            outcome = outcomes[write_id.sequence]
        if slow and write_id:
            await asyncio.wait([outcome], timeout=POLL_S)
        else:
            await asyncio.shield(outcome)
        if not outcome.done():
            raise UnavailableError("still at work: send it again for the result", "still_running")
        result = outcome.result()
        is_busy = isinstance(result, Problem) and result.code in ("busy", "not_primary")
        if write_id and is_busy and outcomes.get(write_id.sequence) is outcome:
            del outcomes[write_id.sequence]  # it never had its turn, so a retry may
        return unwrap(result)

    async def finish_slow_writes(self) -> None:
        """Wait until none is under way, and their callers have had time to collect results."""
        while running := [outcome for outcome, slow in self._running.items() if slow]:
            await asyncio.wait(running)
            await asyncio.sleep(POLL_S)

    async def finish(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)

    def _start(self, work: Callable[[], Awaitable[Reply]], slow: bool) -> Outcome:
        outcome = start(work)
        self._running[outcome] = slow
        outcome.add_done_callback(self._running.pop)
        return outcome

    def _outcomes(self, write_id: WriteId) -> dict[int, Outcome]:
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
        return session.outcomes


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
