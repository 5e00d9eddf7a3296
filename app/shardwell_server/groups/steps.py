"""Sync steps on one shard: every rank's gradients, merged in rank order and applied once."""

import math
from functools import partial
from typing import NamedTuple

from shardwell.protocol.bundles import Bundle, PushBundle, StepBundle
from shardwell.protocol.errors import GroupError
from shardwell.protocol.group_requests import Step
from shardwell.protocol.layout import ONE_SHARD
from shardwell.protocol.plans import plan_of, plan_table
from shardwell.protocol.replies import BarrierResult
from shardwell.protocol.requests import Record
from shardwell.protocol.shard_requests import NoOpRecord
from shardwell.runtime.threads import run_by_size
from shardwell.tables.routed_push import merge, tables_in
from shardwell_server.groups.roster import Roster
from shardwell_server.groups.rounds import Round
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.entries import MetadataEntry


class _RankGradients(NamedTuple):
    bundles: list[Bundle]
    idle: bool


class SyncSteps:
    """One group's numbered sync steps. Exactly one step is open for contributions at a time."""

    def __init__(self, roster: Roster, pipeline: CommitPipeline, topic: str) -> None:
        last = pipeline.metadata_store.get_topic(topic).get("step", {"number": -1})
        self.number: int = last["number"] + 1  # of the open step
        self.limit: float = math.inf  # a resize pauses the steps from this number on
        self._last_logged_step = last
        self._roster = roster
        self._pipeline = pipeline
        self._topic = topic
        self._rounds = {self.number: self._new_round()}  # the open one, and the one before
        self._pieces: dict[int, dict[int, Bundle]] = {}  # incomplete contributions, by rank

    async def contribute(self, request: Step, piece: StepBundle | None) -> BarrierResult:
        """Add a rank's gradients to a step, and wait one poll interval for it to be applied."""
        if request.number == self._last_logged_step["number"]:
            return BarrierResult(
                ranks=self._last_logged_step["ranks"], idle=self._last_logged_step["idle"]
            )
        round = self._rounds.get(request.number)
        if round is None:
            detail = f"this shard is at sync step {self.number}, not {request.number}"
            raise GroupError(detail, "member_replaced")
        if round.is_open and request.rank not in round.contributions:
            if request.is_poll:
                return BarrierResult(missing=[request.rank])
            bundles: list[Bundle] = []
            if piece is not None:
                # Validate now, so that a bad gradient fails this rank's request and not the step.
                await self._validate(piece.bundle)
            self._roster.renew_lease(request)  # it may have been replaced meanwhile
            self._pipeline.shard.ownership.require_epoch(request.epoch)
            if piece is not None and round.is_open:
                received = self._pieces.setdefault(request.rank, {})
                received[piece.piece] = piece.bundle
                if not all(number in received for number in range(piece.pieces)):
                    return BarrierResult(missing=[request.rank])
                bundles = [received[number] for number in range(piece.pieces)]
            if round.is_open:
                self._pieces.pop(request.rank, None)
                round.contributions.setdefault(request.rank, _RankGradients(bundles, request.idle))
                self.advance()
        await round.wait_one_poll()
        if not round.is_open:
            return await round.result()
        missing = round.missing(self._roster.expected_ranks(stepping=True))
        self._roster.require_alive(missing)
        # While a resize pauses the step no rank is missing, but an empty list means "applied".
        return BarrierResult(missing=missing or [request.rank])

    @property
    def is_applying(self) -> bool:
        return any(round.is_completing for round in self._rounds.values())

    def forget(self, rank: int) -> None:
        """Drop a rank's contribution to the open step."""
        self._rounds[self.number].contributions.pop(rank, None)
        self._pieces.pop(rank, None)

    def advance(self) -> None:
        """Apply the open step and open the next, if all stepping ranks have contributed."""
        current = self._rounds[self.number]
        if self.number < self.limit and current.close_if_full(
            self._roster.expected_ranks(stepping=True)
        ):
            self.number += 1
            self._pieces.clear()
            self._rounds = {self.number - 1: current, self.number: self._new_round()}

    def _new_round(self) -> Round[_RankGradients]:
        return Round(partial(self._apply, self.number))

    async def _validate(self, bundle: Bundle) -> None:
        tables = self._pipeline.shard.catalog.table_set_for(bundle.plan)
        await run_by_size(bundle.nbytes, tables.check_write, bundle)

    async def _apply(self, number: int, contributions: dict[int, _RankGradients]) -> BarrierResult:
        """Commit the merged gradients and the step's completion atomically, as one log entry."""
        result = BarrierResult(
            ranks=list(contributions),
            idle=all(gradients.idle for gradients in contributions.values()),
        )
        metadata = MetadataEntry(
            self._topic, "step", {"number": number, "ranks": result.ranks, "idle": result.idle}
        )
        bundles = [bundle for gradients in contributions.values() for bundle in gradients.bundles]
        await self._pipeline.commit(await self._merged(bundles), metadata=metadata)
        return result

    async def _merged(self, bundles: list[Bundle]) -> Record[object]:
        """Merge the bundles into one push. A bundle without keys can still set learning rates."""
        if not any(bundle.keys.size for bundle in bundles):
            return NoOpRecord()
        if len(bundles) == 1:
            return PushBundle(bundles[0])
        shard = self._pipeline.shard
        for plan in {bundle.plan for bundle in bundles}:
            shard.catalog.table_set_for(plan)  # raises if a table was replaced during the wait
        tables = [shard.catalog.tables[name] for name in tables_in(bundles)]
        plan = plan_of(tuple(plan_table(table.spec, table.generation) for table in tables))
        counted = any(table.spec.count_columns for table in tables)
        merging = partial(merge, bundles, plan, ONE_SHARD, first_rate=True, counted=counted)
        merged = await run_by_size(2 * sum(bundle.nbytes for bundle in bundles), merging)
        ((_, bundle, _),) = merged.bundles()
        return PushBundle(bundle)
