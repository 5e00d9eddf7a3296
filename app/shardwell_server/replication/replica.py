"""One of a shard's two processes: it keeps the Lease, and as the primary also a backup.

`failover` decides when it takes over. docs/recovery.md has the rules that it follows.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from shardwell.network.link import Link
from shardwell.protocol import replies
from shardwell.protocol.errors import ConflictError, ShardwellError, UnavailableError
from shardwell.protocol.shard_requests import GetStanding, Nudge, Replicate
from shardwell_server.log.journal import Journal
from shardwell_server.log.log import Log
from shardwell_server.log.snapshots import Snapshots
from shardwell_server.replication.failover import (
    HEAD_START_S,
    Decision,
    Standby,
    decide,
    founds_the_lease,
)
from shardwell_server.replication.intake import Intake
from shardwell_server.replication.lease_state import Lease, LeaseState
from shardwell_server.replication.outflow import Outflow
from shardwell_server.replication.stream import Stream

_POLL_S = 0.5
_COPY_AGAIN_S_MAX = 60
_TERMS_EPOCH_S = 1_735_689_600  # 2025, since a Lease holds its term in 31 bits
_NO_PRIMARY = (
    "there is no primary, and this replica may lack answered writes. Start the other one; if its "
    "data folder is gone for good, or is an old copy too, delete the shard's Lease"
)
_OTHER_LEASE = "its Lease does not exist, and the other replica serves: has that the same --lease?"
_log = logging.getLogger("shardwell")


class Replica:
    def __init__(
        self,
        number: int,
        *,
        journal: Journal,
        log: Log,
        snapshots: Snapshots,
        outflow: Outflow,
        lease: Lease,
        other: Link,
        on_promotion: Callable[[], None],
    ) -> None:
        self._number = number
        self._journal = journal
        self._own_log = log
        self._folder = log.folder
        self._snapshots = snapshots
        self._outflow = outflow
        self._lease = lease
        self._other = other
        self._on_promotion = on_promotion
        self._intake = Intake(journal, log, snapshots)
        self._seen: LeaseState | None = None
        self._unchanged_since = 0.0
        self._is_stopping = False
        self._swapping = asyncio.Lock()
        self._nudged = asyncio.Event()
        self._complaints: dict[str, str] = {}

    @property
    def term(self) -> int | None:
        """While it is the primary."""
        return self._seen.term if self._outflow.is_primary and self._seen else None

    @property
    def standing(self) -> replies.Standing:
        seen, stream = self._seen or LeaseState("", "", 0), self._outflow.stream
        if self._outflow.is_primary:
            in_step = bool(stream and stream.is_in_step and seen.in_step == stream.copy_id)
            lag = 0 if in_step else self._journal.number - (stream.records if stream else 0)
            return replies.Standing("primary", self._number, seen.term, in_step, max(0, lag))
        in_step = self._intake.stream is not None and seen.in_step == self._folder.copy_id
        problem = self._intake.refusal
        return replies.Standing("backup", self._number, seen.term, in_step, problem=problem)

    def require_term(self, term: int | None) -> None:
        if self.term != term:
            raise UnavailableError("this replica is no longer the shard's primary", "not_primary")

    def nudge(self) -> replies.Progress:
        self._nudged.set()
        return self._intake.progress

    async def receive(self, request: Replicate) -> replies.Progress:
        if self._seen is None or request.term > self._seen.term:
            # Only the Lease can make it give up what it has.
            self._nudged.set()
            raise ConflictError(f"it has not seen term {request.term} yet", "stale_term")
        if self._outflow.is_primary or request.term < self._seen.term:
            raise ConflictError(f"term {request.term} is over", "stale_term")
        return await self._intake.receive(request)

    async def run(self) -> None:
        self._unchanged_since = _now()
        await asyncio.gather(self._keep_lease(), self._keep_backup())

    async def hand_over(self) -> None:
        """Before it stops. Without a backup in step it stays the holder, for its next start."""
        self._is_stopping = True
        with suppress(ShardwellError, TimeoutError):
            if self.standing.role != "primary" or not self.standing.in_step:
                return
            async with asyncio.timeout(5), self._journal.frozen():
                await self._journal.confirm_primary()
                async with self._swapping:
                    if self.standing.role != "primary" or not self.standing.in_step:
                        return
                    self._step_down()
            async with self._swapping, asyncio.timeout(3):
                assert self._seen is not None
                offer = replace(self._seen, holder="", handed_over_by=self._folder.copy_id)
                if await self._lease.swap(offer):
                    await self._other.send(Nudge())

    async def close(self) -> None:
        await self._lease.close()

    async def _keep_backup(self) -> None:
        outflow, pause_s = self._outflow, _POLL_S
        while True:
            if outflow.is_primary and outflow.is_alone and self._seen is not None:
                outflow.stream = stream = Stream(self._other, self._seen.term)
                is_refused = False
                try:
                    await stream.catch_up(self._journal, self._snapshots, self._folder)
                    pause_s = _POLL_S
                    self._complain("backup", "")
                    self._nudged.set()  # to have the Lease name it
                    outflow.changed()
                    await stream.carry(outflow.changed)
                except ShardwellError as error:
                    self._complain("backup", f"the backup is out of step: {error}")
                    # Only a backup that has answered once has cost a copy.
                    is_refused = bool(stream.copy_id) and not isinstance(error, UnavailableError)
                if stream.is_live:
                    self._nudged.set()  # writes wait until the Lease says so
                outflow.stream = None
                outflow.changed()
                if is_refused:
                    await self._until_backup_restarts(pause_s)
                    pause_s = min(2 * pause_s, _COPY_AGAIN_S_MAX)
            await asyncio.sleep(_POLL_S)

    async def _until_backup_restarts(self, timeout_s: float) -> None:
        """It may then have the memory or the disk that it lacked."""
        with suppress(ShardwellError, TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._outflow.is_primary:
                    await asyncio.sleep(_POLL_S)
                    await self._other.send(GetStanding())

    async def _keep_lease(self) -> None:
        while True:
            self._nudged.clear()
            try:
                await (self._renew() if self._outflow.is_primary else self._watch())
                self._complain("lease", "")
            except (ShardwellError, TimeoutError) as error:
                self._unchanged_since = _now()  # its holder may have been renewing it
                self._complain("lease", str(error))
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_S):
                    await self._nudged.wait()

    async def _renew(self) -> None:
        """Also records whether the backup is in step, and finds out if another has taken over."""
        outflow, is_news = self._outflow, False
        async with self._swapping:
            while outflow.is_primary and (held := self._seen) is not None:
                stream = outflow.stream
                in_step = stream.copy_id if stream is not None and stream.is_in_step else ""
                outflow.is_alone &= not in_step  # even if the swap's answer is lost
                records = self._own_log.synced
                if stream is not None and in_step:
                    records = min(records, stream.synced)
                renewed = replace(held, in_step=in_step, records=records)
                if swapped := await self._lease.swap(renewed):
                    is_news = in_step not in ("", held.in_step)
                    self._seen, outflow.is_alone = swapped, not in_step
                    outflow.changed()
                    break
                self._seen = seen = await self._lease.read() or replace(held, version=None)
                if (seen.holder, seen.term) != (held.holder, held.term):
                    _log.warning("it is no longer the primary: term %d is over", held.term)
                    self._step_down()
        if is_news:
            with suppress(ShardwellError, TimeoutError):
                await asyncio.wait_for(self._other.send(Nudge()), _POLL_S)

    def _step_down(self) -> None:
        outflow = self._outflow
        if outflow.stream is not None:
            outflow.stream.is_live = False
        outflow.is_primary = outflow.is_alone = False
        outflow.stream, self._unchanged_since = None, _now()
        outflow.changed()

    async def _watch(self) -> None:
        if (lease := await self._lease.read()) != self._seen:
            self._seen, self._unchanged_since = lease, _now()
        state = Standby(
            copy_id=self._folder.copy_id,
            is_whole=self._folder.is_sealed,
            is_stopping=self._is_stopping,
            unchanged_since=self._unchanged_since,
            lease_s=self._lease.duration_s,
            records=self._journal.number,
            has_lone_records=self._folder.has_lone_records(self._journal.number),
        )
        decision = decide(state, lease, _now())
        is_overdue = _now() > state.unchanged_since + 3 * state.lease_s + HEAD_START_S
        self._complain("primary", _NO_PRIMARY if decision is Decision.WAIT and is_overdue else "")
        match decision, lease:
            case Decision.FOLLOW, LeaseState(term=term):
                self._intake.term = term  # a takeover that failed must not shut it out for good
            case Decision.TAKE_OVER, LeaseState() as held:
                await self._take_over(held)
            case Decision.START_EMPTY, _:
                await self._intake.drop_half_a_copy()
            case Decision.COMPARE, _:
                other = await asyncio.wait_for(self._other.send(GetStanding()), 2)
                if other.role != "backup":
                    raise UnavailableError(_OTHER_LEASE)
                if founds_the_lease(self._journal.number, self._number, other.records):
                    # Other shards remember the terms of a deleted Lease, which this may not.
                    term = max(self._intake.term, int(time.time()) - _TERMS_EPOCH_S)
                    await self._take_over(LeaseState("", "", term))

    async def _take_over(self, lease: LeaseState) -> None:
        own, outflow = self._folder.copy_id, self._outflow
        await self._intake.fence(lease.term + 1)
        if own != self._folder.copy_id or not self._folder.is_sealed:
            return
        async with self._swapping:
            records = min(lease.records, self._own_log.synced)
            claim = LeaseState(own, "", lease.term + 1, lease.version, records=records)
            swapped = await self._lease.swap(claim)
            if swapped is None:
                return
            self._seen, outflow.is_alone, outflow.is_primary = swapped, True, True
            self._on_promotion()
        _log.warning("it is the primary of term %d", swapped.term)

    def _complain(self, subject: str, complaint: str) -> None:
        if complaint and not self._complaints.get(subject):
            _log.warning("%s", complaint)
        self._complaints[subject] = complaint


def _now() -> float:
    return asyncio.get_running_loop().time()
