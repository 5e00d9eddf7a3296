"""Recalls, with which a save or a change waits until trainers have written their cached rows back.

A holder learns of a recall from the reply to its renewal, and answers it in a later one. It then
writes nothing until the recall is no longer listed. A job that acquires its lease during a recall
finds it listed, and waits too.

Recalls are not logged. After a restart or a failover, the work that needed one is sent again, and
makes another. That has a new id, so no earlier answer can pass for the answer to it.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field

from shardwell.protocol.errors import UnavailableError
from shardwell.protocol.lease_requests import RecallKind
from shardwell_server.service.table_leases import JobLease, TableLeases
from shardwell_server.shard.throttle import WriteThrottle

# A change waits this long at a time, which is within one attempt's timeout. Its recall then stays
# listed until the client's retry.
_CHANGE_WAIT_S, _RETRY_WAIT_S = 1.0, 3.0
# A holder that renews its lease, but leaves a change waiting for this long, loses it.
_ANSWER_WAIT_S = 60.0
# A save or a revocation is safe without an answer. It waits only so long, and not at all for a
# holder that has missed its renewals.
_OPTIONAL_WAIT_S, _UNRESPONSIVE_S = 10.0, 2.5


@dataclass(eq=False)
class _Recall:
    id: str
    kind: RecallKind
    tables: frozenset[str]
    started_at: float
    answered_by: set[str] = field(default_factory=set)  # tokens


class RecallManager:
    """The recalls that are under way on this shard. All methods run on the event loop."""

    def __init__(self, leases: TableLeases, throttle: WriteThrottle) -> None:
        self._leases = leases
        self._throttle = throttle
        self._recalls: list[_Recall] = []
        self._awaiting_retry: dict[frozenset[str], tuple[_Recall, asyncio.TimerHandle]] = {}

    def listed_for(self, lease: JobLease) -> dict[str, RecallKind]:
        """Return the kinds of the recalls of a lease's tables, by id."""
        return {
            recall.id: recall.kind
            for recall in self._recalls
            if not recall.tables.isdisjoint(lease.tables)
        }

    def answer(self, token: str, recall_ids: Collection[str]) -> None:
        for recall in self._recalls:
            if recall.id in recall_ids:
                recall.answered_by.add(token)
        self._leases.changes.notify()

    def is_uncached(self, table: str) -> bool:
        """Return whether every holder has forgotten the table's rows, and waits for a change."""
        return any(
            recall.kind == "change" and table in recall.tables and not self._unanswered(recall)
            for recall in self._recalls
        )

    def for_save(self, tables: Iterable[str], save_id: str) -> AbstractAsyncContextManager[None]:
        """Return a block in which the tables have the rows of the end of one of a job's steps.

        The recall has the same id on all shards, by which the job makes that the same step on all.
        """
        return self._optional(tables, "save", save_id)

    def for_revocation(self, tables: Iterable[str]) -> AbstractAsyncContextManager[None]:
        """Return a block in which to replace or drop tables.

        A job that holds one has written back its other tables by then, and its next step raises.
        """
        return self._optional(tables, "revoke", secrets.token_hex(8))

    @asynccontextmanager
    async def for_change(self, tables: Iterable[str]) -> AsyncIterator[None]:
        """Enter a block in which no trainer has rows of these tables, or raise "busy"."""
        loop, names = asyncio.get_running_loop(), frozenset(tables)
        if names in self._awaiting_retry:
            recall, timer = self._awaiting_retry.pop(names)
            timer.cancel()
        else:
            recall = self._begin(names, "change", secrets.token_hex(8))
        is_kept = False
        try:
            if self._unanswered(recall):
                await self._leases.changes.wait_for(
                    lambda: not self._unanswered(recall), _CHANGE_WAIT_S
                )
                if self._throttle.is_blocked:  # the resize would miss a write from now on
                    raise UnavailableError("the shard is waiting for a resize", "not_ready")
            for lease in self._unanswered(recall):
                if loop.time() - recall.started_at > _ANSWER_WAIT_S:
                    await self._leases.end(lease, "it did not answer a recall")
                is_kept = self._keep_for_retry(recall)
                detail = f"{lease.holder} caches this table, and has not written its rows back yet"
                raise UnavailableError(detail, "busy")
            yield
        finally:
            if not is_kept:
                self._end(recall)

    @asynccontextmanager
    async def _optional(
        self, tables: Iterable[str], kind: RecallKind, recall_id: str
    ) -> AsyncIterator[None]:
        recall = self._begin(frozenset(tables), kind, recall_id)

        def needs_no_wait() -> bool:
            silences_s = map(self._leases.silence_s, self._unanswered(recall))
            return all(silence_s > _UNRESPONSIVE_S for silence_s in silences_s)

        try:
            await self._leases.changes.wait_for(needs_no_wait, _OPTIONAL_WAIT_S)
            yield
        finally:
            self._end(recall)

    def _unanswered(self, recall: _Recall) -> list[JobLease]:
        """Return the leases on the recall's tables of which some holder has not answered it."""
        leases = filter(None, map(self._leases.lease_of, recall.tables))
        return [lease for lease in leases if not recall.answered_by.issuperset(lease.tokens)]

    def _begin(self, tables: frozenset[str], kind: RecallKind, recall_id: str) -> _Recall:
        recall = _Recall(recall_id, kind, tables, asyncio.get_running_loop().time())
        self._recalls.append(recall)
        self._leases.changes.notify()
        return recall

    def _end(self, recall: _Recall) -> None:
        self._recalls.remove(recall)
        self._leases.changes.notify()

    def _keep_for_retry(self, recall: _Recall) -> bool:
        """Leave a recall listed for a while, unless one of these tables is, and say whether."""
        if recall.tables in self._awaiting_retry:
            return False
        timer = asyncio.get_running_loop().call_later(
            _RETRY_WAIT_S, lambda: self._end(self._awaiting_retry.pop(recall.tables)[0])
        )
        self._awaiting_retry[recall.tables] = recall, timer
        return True
