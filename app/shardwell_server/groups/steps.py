"""Sync steps on one shard: every rank's gradients, merged in rank order and applied once."""

from typing import NamedTuple

from shardwell.protocol.errors import GroupError
from shardwell.protocol.group_requests import Step
from shardwell.protocol.replies import Met
from shardwell.protocol.requests import Push
from shardwell.runtime.threads import by_size
from shardwell_server.groups.roster import Roster
from shardwell_server.groups.rounds import Round
from shardwell_server.shard import Shard


class _Contribution(NamedTuple):
    pushes: list[Push]
    idle: bool


class Steps:
    def __init__(self, roster: Roster, shard: Shard) -> None:
        self.number = 0  # of the open step
        self._roster = roster
        self._shard = shard
        self._rounds = {0: Round(self._apply)}  # the open one, and the one before

    async def contribute(self, request: Step) -> Met:
        round = self._rounds.get(request.number)
        if round is None:
            detail = f"this shard is at sync step {self.number}, not {request.number}"
            raise GroupError(detail, "member_replaced")
        if round.is_open and request.rank not in round.brought:
            # One rank's bad gradient is that rank's error, and spoils no step.
            pushes = await self._shard.checked(request)
            self._roster.seat_of(request)  # it may have been replaced meanwhile
            if round.is_open:
                round.brought.setdefault(request.rank, _Contribution(pushes, request.idle))
                self.advance()
        await round.wait_briefly()
        if not round.is_open:
            return await round.result()
        missing = round.missing(self._roster.expected(stepping=True))
        self._roster.require_alive(missing)
        return Met(missing=missing)

    def forget(self, rank: int) -> None:
        self._rounds[self.number].brought.pop(rank, None)

    def advance(self) -> None:
        current = self._rounds[self.number]
        if current.close_if_full(self._roster.expected(stepping=True)):
            self.number += 1
            self._rounds = {self.number - 1: current, self.number: Round(self._apply)}

    async def _apply(self, brought: dict[int, _Contribution]) -> Met:
        by_table: dict[str, list[Push]] = {}
        for contribution in brought.values():
            for push in contribution.pushes:
                by_table.setdefault(push.table, []).append(push)
        for name, pushes in by_table.items():
            (table,) = {self._shard.find(name, push.generation).table for push in pushes}
            size_bytes = sum(push.values.nbytes for push in pushes)
            await self._shard.apply(await by_size(size_bytes, table.merge, pushes), patient=True)
        return Met(ranks=list(brought), idle=all(each.idle for each in brought.values()))
