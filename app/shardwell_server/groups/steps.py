"""Sync steps on one shard: every rank's gradients, merged in rank order and applied once."""

from functools import partial
from typing import NamedTuple

from shardwell.protocol.errors import GroupError
from shardwell.protocol.group_requests import Step
from shardwell.protocol.replies import Met
from shardwell.protocol.requests import Push, Pushes
from shardwell.runtime.threads import by_size
from shardwell_server.groups.roster import Roster
from shardwell_server.groups.rounds import Round
from shardwell_server.log.entries import Memo
from shardwell_server.log.journal import Journal


class _Contribution(NamedTuple):
    pushes: list[Push]
    idle: bool


class Steps:
    def __init__(self, roster: Roster, journal: Journal, topic: str) -> None:
        last = journal.memos.get(topic, {}).get("step", {"number": -1})
        self.number: int = last["number"] + 1  # of the open step
        self._recalled = last
        self._roster = roster
        self._journal = journal
        self._topic = topic
        self._rounds = {self.number: self._new_round()}  # the open one, and the one before

    async def contribute(self, request: Step) -> Met:
        if request.number == self._recalled["number"]:
            return Met(ranks=self._recalled["ranks"], idle=self._recalled["idle"])
        round = self._rounds.get(request.number)
        if round is None:
            detail = f"this shard is at sync step {self.number}, not {request.number}"
            raise GroupError(detail, "member_replaced")
        if round.is_open and request.rank not in round.brought:
            if request.is_poll:
                return Met(missing=[request.rank])
            # One rank's bad gradient is that rank's error, and spoils no step.
            pushes = await self._journal.shard.checked(request)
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
            self._rounds = {self.number - 1: current, self.number: self._new_round()}

    def _new_round(self) -> Round[_Contribution]:
        return Round(partial(self._apply, self.number))

    async def _apply(self, number: int, brought: dict[int, _Contribution]) -> Met:
        """As one record, which also says that the step is over."""
        by_table: dict[str, list[Push]] = {}
        for contribution in brought.values():
            for push in contribution.pushes:
                by_table.setdefault(push.table, []).append(push)
        merged = []
        for name, pushes in by_table.items():
            (table,) = {self._journal.shard.find(name, push.generation).table for push in pushes}
            merged.append(
                await by_size(sum(push.values.nbytes for push in pushes), table.merge, pushes)
            )
        met = Met(ranks=list(brought), idle=all(each.idle for each in brought.values()))
        memo = Memo(self._topic, "step", {"number": number, "ranks": met.ranks, "idle": met.idle})
        await self._journal.apply(Pushes.of(merged), patient=True, memo=memo)
        return met
