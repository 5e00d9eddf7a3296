"""Changes to the cluster that are never left half done.

Shard 0 records an intent before it sends the first order. From then on it is finished or undone on
every shard, by this process or whichever comes after it. Every order is safe to repeat.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from pydantic import Field

from shardwell.protocol.errors import (
    AccessError,
    PartialWriteError,
    Problem,
    ShardwellError,
    UnavailableError,
    from_problem,
)
from shardwell.protocol.model import Model
from shardwell.protocol.replies import Removed
from shardwell.protocol.requests import Write
from shardwell.protocol.routes import ROUTES
from shardwell.protocol.shard_requests import Note, Order, ShrinkPart
from shardwell_server.cluster.orders import Orders
from shardwell_server.log.entries import Memo
from shardwell_server.log.journal import Journal

Stored = tuple[str, dict[str, Any]]  # an order's path, and its fields
Prepare = Callable[[], Awaitable[None]]
_KINDS = {route.path: kind for kind, route in ROUTES.items() if issubclass(kind, Order)}
LAYOUT = "/layout"  # the subject of a resize, which no other change may overlap
_PENDING = "intents"
_WORTH_REPEATING = ("stale_term", "unknown_client", "write_abandoned")
_log = logging.getLogger("shardwell")


class Outcome(Model):
    """What the client is told, also if it asks again after a restart."""

    reply: dict[str, Any] = Field(default_factory=dict)
    problem: Problem | None = None


class Intent(Model):
    """If all shards take the `trial`, the `last` order follows. If one does not, `undo` does.

    A trial that was cut off is tried again if it `resumes`, and is otherwise undone unanswered.
    No two intents that share one of their `subjects` are ever pending, but for a shrink and what
    replaces its rows. `peers` are the shards that it goes to, if those are not the cluster's.
    """

    id: str
    subjects: list[str]
    last: Stored | None = None
    trial: Stored | None = None
    undo: Stored | None = None
    after_undo: Stored | None = None
    resumes: bool = True
    outcome: Outcome | None = Outcome()
    peers: list[str] | None = None

    @property
    def is_shrink(self) -> bool:
        return self.last is not None and self.last[0] == ROUTES[ShrinkPart].path


def stored(order: Write[Any]) -> Stored:
    assert isinstance(order, Order)
    return ROUTES[type(order)].path, order.model_dump(mode="json")


def order_in(kept: Stored) -> Any:
    path, fields = kept
    return _KINDS[path](**{name: value for name, value in fields.items() if value is not None})


class Intents:
    """Its callers take turns."""

    def __init__(self, journal: Journal, orders: Orders) -> None:
        self._journal = journal
        self._orders = orders

    @property
    def pending(self) -> list[Intent]:
        kept = self._journal.memos.of(_PENDING).get("all", {})
        return [Intent.model_validate(each) for each in kept.values()]

    def reply_to(self, intent_id: str) -> dict[str, Any] | None:
        """If that one has ended. It raises what it ended with."""
        if (kept := self._journal.memos.of(f"outcome/{intent_id}").get("outcome")) is None:
            return None
        if (outcome := Outcome.model_validate(kept)).problem is not None:
            raise from_problem(outcome.problem)
        return outcome.reply

    def answer_despite(self, intent_id: str, error: ShardwellError) -> dict[str, Any]:
        """Or it raises. A refusal says that nothing changed, which a recorded intent may belie."""
        if isinstance(error, UnavailableError):
            raise error
        if (reply := self.reply_to(intent_id)) is not None:
            return reply
        intent = next((each for each in self.pending if each.id == intent_id), None)
        may_take_effect = intent and intent.outcome and intent.outcome.problem is None
        if not may_take_effect or isinstance(error, PartialWriteError):
            raise error
        raise PartialWriteError(
            f"{error}. Shard 0 has recorded the change, and finishes or undoes it as soon as it can"
        ) from error

    async def carry_out(
        self, intent: Intent, prepare: Prepare = lambda: asyncio.sleep(0)
    ) -> dict[str, Any]:
        """`prepare` is the beginning of the trial."""
        others = [each for each in self.pending if not each.is_shrink]
        assert all(set(each.subjects).isdisjoint(intent.subjects) for each in others)
        await self._keep(intent.id, intent)
        await self._finish(intent, prepare)
        reply = self.reply_to(intent.id)
        assert reply is not None
        return reply

    async def finish(
        self, subjects: Collection[str] | None = None, *, may_leave_shrinks: bool = False
    ) -> None:
        """Those that are pending and have any of these subjects, or all. It raises at the end.

        A shrink needs sound rows and room, so it must not block the drop or load that mends those.
        It then ends of itself, as its table's generation is gone.
        """
        failures = []
        for intent in self.pending:
            if subjects is None or not set(subjects).isdisjoint(intent.subjects):
                try:
                    await self._finish(intent, None)
                    _log.info("a change to %s that was cut off has ended", intent.subjects[0])
                except ShardwellError as error:
                    if not (may_leave_shrinks and intent.is_shrink):
                        failures.append(error)
        if failures:
            raise failures[0]

    async def _finish(self, intent: Intent, prepare: Prepare | None) -> None:
        topic = f"outcome/{intent.id}"
        if not self._journal.memos.of(topic):
            if intent.trial is not None:
                intent = await self._after_trial(intent, intent.trial, prepare)
                if intent.last is not None:
                    await self._keep(intent.id, intent)
            outcome = intent.outcome if intent.last is None else await self._send_last(intent)
            if intent.after_undo is not None:
                await self._send_last(intent.changed({"last": intent.after_undo}))
            if outcome is not None:
                memo = Memo(topic, "outcome", outcome.model_dump(mode="json"))
                await self._journal.commit(Note(), memo=memo)
        await self._keep(intent.id, None)

    async def _after_trial(self, intent: Intent, trial: Stored, prepare: Prepare | None) -> Intent:
        outcome = None
        if prepare is not None or intent.resumes:
            try:
                if prepare is not None:
                    await prepare()
                await self._orders.to_all(order_in(trial), intent.peers)
                return intent.changed({"trial": None, "after_undo": None})
            except ShardwellError as error:
                outcome = Outcome(problem=error.to_problem())
        return intent.changed({"trial": None, "last": intent.undo, "outcome": outcome})

    async def _send_last(self, intent: Intent) -> Outcome | None:
        assert intent.last is not None
        replies, failed = await self._orders.settle(order_in(intent.last), intent.peers)
        # A spare or a retired shard may be gone for good. If it is not, it asks shard 0 itself.
        failed = {
            n: error for n, error in failed.items() if n in self._orders.cluster.layout.shards
        }
        outcome = intent.outcome
        if any(map(_may_pass, failed.values())):
            if outcome is not None and outcome.problem is not None:
                raise from_problem(outcome.problem)
            error = PartialWriteError.of(list(replies), failed)
            error.detail += ". Shard 0 has recorded the change, and finishes it as soon as it can"
            raise error
        if outcome is None or outcome.problem is not None:
            return outcome
        if failed:  # such as a shard that restarted empty, which no repeat can mend
            return Outcome(problem=next(iter(failed.values())).to_problem())
        removed = [each.rows for each in replies.values() if isinstance(each, Removed)]
        return Outcome({"rows": sum(removed)}) if removed else outcome

    async def _keep(self, intent_id: str, intent: Intent | None) -> None:
        kept = dict(self._journal.memos.of(_PENDING).get("all", {}))
        kept.pop(intent_id, None)
        kept |= {} if intent is None else {intent_id: intent.model_dump(mode="json")}
        await self._journal.commit(Note(), memo=Memo(_PENDING, "all", kept), is_synced=True)


def _may_pass(error: ShardwellError) -> bool:
    is_refusal = 400 <= error.to_problem().status < 500 and error.code != "request_timeout"
    return not is_refusal or isinstance(error, AccessError) or error.code in _WORTH_REPEATING
