"""Sync steps on one shard: every rank's gradients, merged in rank order and applied once."""

import math
from functools import partial
from typing import NamedTuple

from shardwell.protocol.bundles import Bundle, PushBundle, StepBundle
from shardwell.protocol.errors import GroupError
from shardwell.protocol.group_requests import Step
from shardwell.protocol.layout import ONE_SHARD
from shardwell.protocol.plans import plan_of, planned
from shardwell.protocol.replies import Met
from shardwell.protocol.requests import Record
from shardwell.protocol.shard_requests import Note
from shardwell.runtime.threads import by_size
from shardwell.tables.outgoing import merge, tables_in
from shardwell_server.groups.roster import Roster
from shardwell_server.groups.rounds import Round
from shardwell_server.log.entries import Memo
from shardwell_server.log.journal import Journal
from shardwell_server.shard import version_1


class _Contribution(NamedTuple):
    bundles: list[Bundle]
    idle: bool


class Steps:
    def __init__(self, roster: Roster, journal: Journal, topic: str) -> None:
        last = journal.memos.of(topic).get("step", {"number": -1})
        self.number: int = last["number"] + 1  # of the open step
        self.limit: float = math.inf  # a step that is not applied, while a resize switches
        self._recalled = last
        self._roster = roster
        self._journal = journal
        self._topic = topic
        self._rounds = {self.number: self._new_round()}  # the open one, and the one before
        self._pieces: dict[int, dict[int, Bundle]] = {}  # by rank, of what has not all come

    async def contribute(self, request: Step, piece: StepBundle | None) -> Met:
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
            bundles = await self._checked(request, piece)
            self._roster.seat_of(request)  # it may have been replaced meanwhile
            self._journal.shard.require_epoch(request.epoch)
            if piece is not None and round.is_open:
                held = self._pieces.setdefault(request.rank, {})
                held[piece.piece] = piece.bundle
                if not all(number in held for number in range(piece.pieces)):
                    return Met(missing=[request.rank])
                bundles = [held[number] for number in range(piece.pieces)]
            if round.is_open:
                self._pieces.pop(request.rank, None)
                round.brought.setdefault(request.rank, _Contribution(bundles, request.idle))
                self.advance()
        await round.wait_briefly()
        if not round.is_open:
            return await round.result()
        missing = round.missing(self._roster.expected(stepping=True))
        self._roster.require_alive(missing)
        # While a resize holds the step, nobody is missing, but an empty list would mean applied.
        return Met(missing=missing or [request.rank])

    @property
    def is_applying(self) -> bool:
        return any(each.is_concluding for each in self._rounds.values())

    def forget(self, rank: int) -> None:
        self._rounds[self.number].brought.pop(rank, None)
        self._pieces.pop(rank, None)

    def advance(self) -> None:
        current = self._rounds[self.number]
        if self.number < self.limit and current.close_if_full(self._roster.expected(stepping=True)):
            self.number += 1
            self._pieces.clear()
            self._rounds = {self.number - 1: current, self.number: self._new_round()}

    def _new_round(self) -> Round[_Contribution]:
        return Round(partial(self._apply, self.number))

    async def _checked(self, request: Step, piece: StepBundle | None) -> list[Bundle]:
        shard = self._journal.shard
        if piece is None:
            bundles = [version_1.as_bundle(shard, push) for push in request.unpacked()]
        else:
            bundles = [piece.bundle]
        for bundle in bundles:
            await by_size(bundle.nbytes, shard.set_for(bundle.plan).check_write, bundle)
        return bundles

    async def _apply(self, number: int, brought: dict[int, _Contribution]) -> Met:
        """As one record, which also says that the step is over."""
        met = Met(ranks=list(brought), idle=all(each.idle for each in brought.values()))
        memo = Memo(self._topic, "step", {"number": number, "ranks": met.ranks, "idle": met.idle})
        bundles = [each for own in brought.values() for each in own.bundles]
        await self._journal.commit(await self._merged(bundles), memo=memo)
        return met

    async def _merged(self, bundles: list[Bundle]) -> Record[object]:
        """A bundle with no keys still has a say in the rates."""
        if not any(bundle.keys.size for bundle in bundles):
            return Note()
        if len(bundles) == 1:
            return PushBundle(bundles[0])
        shard = self._journal.shard
        for plan in {bundle.plan for bundle in bundles}:
            shard.set_for(plan)  # its tables may have been replaced while it waited
        tables = [shard.tables[name] for name in tables_in(bundles)]
        plan = plan_of(tuple(planned(table.spec, table.generation) for table in tables))
        counted = any(table.spec.count_columns for table in tables)
        merging = partial(merge, bundles, plan, ONE_SHARD, first_rate=True, counted=counted)
        merged = await by_size(2 * sum(bundle.nbytes for bundle in bundles), merging)
        ((_, bundle, _),) = merged.bundles()
        return PushBundle(bundle)
