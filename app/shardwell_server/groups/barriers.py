"""Named barriers that can sum arrays. Shard 0 keeps them."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import GroupError, InvalidInputError
from shardwell.protocol.group_requests import Meet
from shardwell.protocol.replies import Met
from shardwell.runtime.threads import by_size
from shardwell_server.groups.roster import Roster
from shardwell_server.groups.rounds import Remember, Round

Arrays = dict[str, NDArray[Any]]

_TICKETS_PER_RANK = 16  # barriers at which one rank may wait at once


class _Arrival(NamedTuple):
    member: str
    ticket: int
    arrays: Arrays


class Barriers:
    """A result is remembered before any rank gets it, so that all get the same after a restart."""

    def __init__(
        self, roster: Roster, remember: Remember, memos: Mapping[str, dict[str, Any]]
    ) -> None:
        self._remember = remember
        earlier = [memo for key, memo in memos.items() if key.startswith("barrier/")]
        self._count = max((memo["count"] for memo in earlier), default=0)
        self._recalled = {
            (member, ticket): Met(ranks=memo["ranks"], arrays=memo.get("arrays", {}))
            for memo in earlier
            for member, ticket in memo["tickets"]
        }
        self._roster = roster
        self._open: dict[tuple[str, bool], Round[_Arrival]] = {}  # by name and `stepping`
        self._tickets: defaultdict[int, OrderedDict[int, Round[_Arrival] | None]]
        self._tickets = defaultdict(OrderedDict)  # None once the ticket is withdrawn

    async def meet(self, request: Meet) -> Met:
        if met := self._recalled.get((request.member, request.ticket)):
            return met
        tickets = self._tickets[request.rank]
        if request.ticket not in tickets and not request.give_up:
            if request.is_poll:
                return Met(missing=[request.rank])
            self._arrive(request)
        tickets.setdefault(request.ticket)  # a give-up may overtake its arrival
        if len(tickets) > _TICKETS_PER_RANK:
            self._withdraw(
                request.rank, oldest := next(each for each in tickets if each != request.ticket)
            )
            del tickets[oldest]
        tickets.move_to_end(request.ticket)
        round = tickets[request.ticket]
        if round is None:
            raise GroupError(f"this wait at barrier {request.name!r} has ended", "group_timeout")
        if not request.give_up:
            await round.wait_briefly()
        if not round.is_open:
            return await round.result()
        missing = round.missing(self._roster.expected(stepping=request.stepping))
        try:
            self._roster.require_alive(missing)
        except GroupError:
            self._withdraw(request.rank, request.ticket)
            raise
        if request.give_up:
            self._withdraw(request.rank, request.ticket)
        return Met(missing=missing or [request.rank])

    def forget(self, rank: int) -> None:
        for ticket in list(self._tickets[rank]):
            self._withdraw(rank, ticket)
        del self._tickets[rank]

    def forget_waits(self, rank: int) -> None:
        """Unlike `forget`, it keeps the results that the rank may still ask for."""
        tickets = self._tickets[rank]
        for ticket in [ticket for ticket, round in tickets.items() if round and round.is_open]:
            self._withdraw(rank, ticket)
            del tickets[ticket]

    def advance(self) -> None:
        for (name, stepping), round in list(self._open.items()):
            if round.close_if_full(self._roster.expected(stepping=stepping)):
                del self._open[name, stepping]

    def _arrive(self, request: Meet) -> None:
        rank, tickets = request.rank, self._tickets[request.rank]
        round = self._open.get((request.name, request.stepping)) or Round(self._conclude)
        for other, (_, _, arrays) in round.brought.items():
            if other != rank and _layout(arrays) != _layout(request.arrays):
                raise InvalidInputError(
                    f"rank {other} brought {_layout(arrays)} to barrier {request.name!r}, "
                    f"and this rank {_layout(request.arrays)}"
                )
        for ticket in [ticket for ticket, each in tickets.items() if each is round]:
            tickets[ticket] = None  # a wait that was cancelled
        round.brought[rank] = _Arrival(request.member, request.ticket, request.arrays)
        self._open[request.name, request.stepping] = tickets[request.ticket] = round
        self.advance()

    async def _conclude(self, brought: dict[int, _Arrival]) -> Met:
        met = await _add_up({rank: each.arrays for rank, each in brought.items()})
        self._count += 1
        memo = {"count": self._count, "tickets": [each[:2] for each in brought.values()]}
        slot = f"barrier/{self._count % _TICKETS_PER_RANK}"
        await self._remember(slot, memo | {"ranks": met.ranks, "arrays": met.arrays})
        return met

    def _withdraw(self, rank: int, ticket: int) -> None:
        if (round := self._tickets[rank].get(ticket)) is not None:
            round.brought.pop(rank, None)
            self._tickets[rank][ticket] = None
        self._open = {name: each for name, each in self._open.items() if each.brought}


def _layout(arrays: Arrays) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}


async def _add_up(brought: dict[int, Arrays]) -> Met:
    def add() -> Arrays:
        parts = list(brought.values())
        with np.errstate(all="ignore"):
            return {name: reduce(np.add, [each[name] for each in parts]) for name in parts[0]}

    size_bytes = sum(array.nbytes for arrays in brought.values() for array in arrays.values())
    return Met(ranks=list(brought), arrays=await by_size(size_bytes, add))
