"""Named barriers, which can also sum arrays over all ranks. They live on shard 0.

A rank identifies each arrival by a ticket number, and polls with that ticket until the barrier
completes.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import GroupError, InvalidInputError
from shardwell.protocol.group_requests import Meet
from shardwell.protocol.replies import BarrierResult
from shardwell.runtime.threads import run_by_size
from shardwell_server.groups.roster import Roster
from shardwell_server.groups.rounds import Persist, Round

Arrays = dict[str, NDArray[Any]]

_TICKETS_PER_RANK = 16  # barriers at which one rank may wait at once


class _Arrival(NamedTuple):
    member: str
    ticket: int
    arrays: Arrays


class Barriers:
    """One group's barriers.

    A result is logged before any rank receives it, so all ranks get the same one across a restart.
    """

    def __init__(
        self, roster: Roster, persist: Persist, group_metadata: Mapping[str, dict[str, Any]]
    ) -> None:
        self._persist = persist
        logged = [
            metadata for key, metadata in group_metadata.items() if key.startswith("barrier/")
        ]
        self._completed_count = max((metadata["count"] for metadata in logged), default=0)
        self._recovered_results = {
            (member, ticket): BarrierResult(
                ranks=metadata["ranks"], arrays=metadata.get("arrays", {})
            )
            for metadata in logged
            for member, ticket in metadata["tickets"]
        }
        self._roster = roster
        self._open: dict[tuple[str, bool], Round[_Arrival]] = {}  # by name and `stepping`
        self._tickets: defaultdict[int, OrderedDict[int, Round[_Arrival] | None]]
        self._tickets = defaultdict(OrderedDict)  # None once the ticket is withdrawn

    async def arrive(self, request: Meet) -> BarrierResult:
        """Register or withdraw an arrival, and wait one poll interval for the barrier."""
        if result := self._recovered_results.get((request.member, request.ticket)):
            return result
        tickets = self._tickets[request.rank]
        if request.ticket not in tickets and not request.give_up:
            if request.is_poll:
                return BarrierResult(missing=[request.rank])
            self._arrive(request)
        tickets.setdefault(request.ticket)  # a give-up may overtake its arrival
        if len(tickets) > _TICKETS_PER_RANK:
            oldest = next(ticket for ticket in tickets if ticket != request.ticket)
            self._withdraw(request.rank, oldest)
            del tickets[oldest]
        tickets.move_to_end(request.ticket)
        round = tickets[request.ticket]
        if round is None:
            raise GroupError(f"this wait at barrier {request.name!r} has ended", "group_timeout")
        if not request.give_up:
            await round.wait_one_poll()
        if not round.is_open:
            return await round.result()
        missing = round.missing(self._roster.expected_ranks(stepping=request.stepping))
        try:
            self._roster.require_alive(missing)
        except GroupError:
            self._withdraw(request.rank, request.ticket)
            raise
        if request.give_up:
            self._withdraw(request.rank, request.ticket)
        return BarrierResult(missing=missing or [request.rank])

    def forget(self, rank: int) -> None:
        """Withdraw a rank from every barrier, and drop the results that were kept for it."""
        for ticket in list(self._tickets[rank]):
            self._withdraw(rank, ticket)
        del self._tickets[rank]

    def cancel_waits(self, rank: int) -> None:
        """Withdraw a rank from open barriers, but keep the results that it may still poll for."""
        tickets = self._tickets[rank]
        for ticket in [ticket for ticket, round in tickets.items() if round and round.is_open]:
            self._withdraw(rank, ticket)
            del tickets[ticket]

    def advance(self) -> None:
        """Complete every barrier at which all expected ranks have arrived."""
        for (name, stepping), round in list(self._open.items()):
            if round.close_if_full(self._roster.expected_ranks(stepping=stepping)):
                del self._open[name, stepping]

    def _arrive(self, request: Meet) -> None:
        rank, tickets = request.rank, self._tickets[request.rank]
        round = self._open.get((request.name, request.stepping)) or Round(self._complete)
        for other, (_, _, arrays) in round.contributions.items():
            if other != rank and _array_types(arrays) != _array_types(request.arrays):
                raise InvalidInputError(
                    f"rank {other} passed {_array_types(arrays)} to barrier {request.name!r}, "
                    f"and this rank {_array_types(request.arrays)}"
                )
        for ticket in [ticket for ticket, joined in tickets.items() if joined is round]:
            tickets[ticket] = None  # a wait that was cancelled
        round.contributions[rank] = _Arrival(request.member, request.ticket, request.arrays)
        self._open[request.name, request.stepping] = tickets[request.ticket] = round
        self.advance()

    async def _complete(self, contributions: dict[int, _Arrival]) -> BarrierResult:
        result = await _sum_arrays(
            {rank: arrival.arrays for rank, arrival in contributions.items()}
        )
        self._completed_count += 1
        tickets = [(arrival.member, arrival.ticket) for arrival in contributions.values()]
        metadata = {"count": self._completed_count, "tickets": tickets}
        # The keys are reused in rotation, so that only the latest results stay in the log.
        slot = f"barrier/{self._completed_count % _TICKETS_PER_RANK}"
        await self._persist(slot, metadata | {"ranks": result.ranks, "arrays": result.arrays})
        return result

    def _withdraw(self, rank: int, ticket: int) -> None:
        if (round := self._tickets[rank].get(ticket)) is not None:
            round.contributions.pop(rank, None)
            self._tickets[rank][ticket] = None
        self._open = {
            name: barrier for name, barrier in self._open.items() if barrier.contributions
        }


def _array_types(arrays: Arrays) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}


async def _sum_arrays(contributions: dict[int, Arrays]) -> BarrierResult:
    def add() -> Arrays:
        parts = list(contributions.values())
        with np.errstate(all="ignore"):
            return {name: reduce(np.add, [part[name] for part in parts]) for name in parts[0]}

    size_bytes = sum(array.nbytes for arrays in contributions.values() for array in arrays.values())
    return BarrierResult(ranks=list(contributions), arrays=await run_by_size(size_bytes, add))
