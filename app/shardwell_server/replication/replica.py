"""The role of one of a shard's two processes: primary or backup.

A replica runs two loops on the event loop. The Lease loop renews the Lease on the primary. On the
backup it watches the Lease, and takes over when `failover.decide` says so. The replication loop,
on the primary, catches the backup up and streams to it. docs/recovery.md states the guarantees.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from shardwell.protocol import replies
from shardwell.protocol.errors import ConflictError, ShardwellError, UnavailableError
from shardwell.protocol.requests import Request
from shardwell.protocol.shard_requests import GetStanding, Nudge, Replicate
from shardwell.transport.link import Link
from shardwell_server.replication.failover import (
    HEAD_START_S,
    FailoverDecision,
    StandbyState,
    decide,
    should_create_lease,
)
from shardwell_server.replication.lease_state import Lease, LeaseState
from shardwell_server.replication.receiver import ReplicationReceiver
from shardwell_server.replication.sender import ReplicationSender
from shardwell_server.replication.stream import ReplicationStream
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.snapshots import Snapshotter
from shardwell_server.wal.write_ahead_log import WriteAheadLog

_ProblemArea = Literal["backup", "lease", "primary"]

_POLL_S = 0.5
_CATCH_UP_BACKOFF_S_MAX = 60
# A new Lease's first term counts seconds from here, the start of 2025, so that it fits in 31 bits.
_TERM_EPOCH_S = 1_735_689_600
_NO_PRIMARY = (
    "there is no primary, and this replica may lack acknowledged writes. Start the other one; if "
    "its data folder is gone for good, or is an old copy or damaged too, delete the shard's Lease"
)
_LEASES_DIFFER = (
    "this replica's Lease does not exist, but the other replica is serving. Give both the same "
    "--lease"
)
_log = logging.getLogger("shardwell")


class Replica:
    """Replica `number`, 0 or 1, which starts as a backup. `other` is the link to its peer.

    `on_promotion` is called as it becomes the primary, before it serves any request.
    """

    def __init__(
        self,
        number: int,
        *,
        pipeline: CommitPipeline,
        wal: WriteAheadLog,
        snapshotter: Snapshotter,
        sender: ReplicationSender,
        lease: Lease,
        other: Link,
        on_promotion: Callable[[], None],
    ) -> None:
        self._number = number
        self._pipeline = pipeline
        self._wal = wal
        self._data_dir = wal.data_dir
        self._snapshotter = snapshotter
        self._sender = sender
        self._lease = lease
        self._other = other
        self._on_promotion = on_promotion
        self._receiver = ReplicationReceiver(pipeline, wal, snapshotter)
        self._lease_state: LeaseState | None = None  # as last read or written
        self._unchanged_since = 0.0  # see `StandbyState`
        self._is_stopping = False
        self._lease_write_lock = asyncio.Lock()
        self._poll_now = asyncio.Event()  # wakes the Lease loop early
        self._problems: dict[_ProblemArea, str | None] = {}

    @property
    def term(self) -> int | None:
        """The term of which this replica is the primary, or None on a backup."""
        return self._lease_state.term if self._sender.is_primary and self._lease_state else None

    @property
    def status(self) -> replies.ReplicaStatus:
        """The role, the term, and whether the backup is in sync, as `/v1/standing` reports them."""
        lease, stream = self._lease_state or LeaseState("", "", 0), self._sender.stream
        if self._sender.is_primary:
            is_in_sync = bool(
                stream and stream.is_in_sync and lease.in_sync_backup == stream.backup_copy_id
            )
            backup_lsn = stream.backup_lsn if stream else 0
            lag = 0 if is_in_sync else max(0, self._pipeline.last_lsn - backup_lsn)
            return replies.ReplicaStatus("primary", self._number, lease.term, is_in_sync, lag)
        is_receiving = self._receiver.stream_id is not None
        is_in_sync = is_receiving and lease.in_sync_backup == self._data_dir.copy_id
        return replies.ReplicaStatus(
            "backup", self._number, lease.term, is_in_sync, problem=self._receiver.problem
        )

    def require_term(self, term: int | None) -> None:
        """Raise if this replica's role has changed since `self.term` was `term`."""
        if self.term != term:
            raise UnavailableError("this replica is no longer the shard's primary", "not_primary")

    def wake(self) -> replies.ReplicationProgress:
        """Poll the Lease at once, because the other replica has just changed it."""
        self._poll_now.set()
        return self._receiver.progress

    async def receive(self, request: Replicate) -> replies.ReplicationProgress:
        """Handle a fragment of a replication stream, if it is of the Lease's current term."""
        if self._lease_state is None or request.term > self._lease_state.term:
            # A new stream erases this replica, so the sender's word for its term is not enough.
            self._poll_now.set()
            raise ConflictError(f"the backup has not seen term {request.term} yet", "stale_term")
        if self._sender.is_primary or request.term < self._lease_state.term:
            raise ConflictError(f"term {request.term} has ended", "stale_term")
        return await self._receiver.receive(request)

    async def run_on_backup(self, request: Request[replies.Done]) -> None:
        """Have the backup run a request after all writes so far. Raise unless it stays in sync."""
        await self._pipeline.confirm_primary()
        stream = self._sender.stream

        def require_backup() -> None:
            if not (
                self._sender.is_primary and self.status.in_step and self._sender.stream is stream
            ):
                raise UnavailableError("the shard's backup replica is not in sync", "busy")

        require_backup()
        reply = asyncio.ensure_future(self._other.send(request))
        try:
            while not reply.done():
                await asyncio.wait([reply], timeout=_POLL_S)
                require_backup()
            reply.result()
        finally:
            reply.cancel()

    async def run(self) -> None:
        """Run both loops until cancelled."""
        self._unchanged_since = _now()
        await asyncio.gather(self._lease_loop(), self._replication_loop())

    async def hand_over(self) -> None:
        """Release the Lease to an in-sync backup before shutdown, so that it need not expire.

        Without such a backup, this replica remains the holder, and resumes when it restarts.
        """
        self._is_stopping = True
        with suppress(ShardwellError, TimeoutError):
            if not self._can_hand_over():
                return
            async with asyncio.timeout(5), self._pipeline.block_writes():
                await self._pipeline.confirm_primary()  # which also drains the stream
                async with self._lease_write_lock:
                    if not self._can_hand_over():
                        return
                    self._step_down()
            async with self._lease_write_lock, asyncio.timeout(3):
                assert self._lease_state is not None
                offer = replace(self._lease_state, holder="", handed_over_by=self._data_dir.copy_id)
                if await self._lease.compare_and_swap(offer):
                    await self._other.send(Nudge())

    async def close(self) -> None:
        await self._lease.close()

    def _can_hand_over(self) -> bool:
        return self._sender.is_primary and bool(self.status.in_step)

    async def _replication_loop(self) -> None:
        """Start a stream whenever this replica is the primary and the Lease names no backup.

        A stream erases the backup, so none may start while the Lease still names it.
        """
        sender, backoff_s = self._sender, _POLL_S
        while True:
            if sender.is_primary and sender.is_unreplicated and self._lease_state is not None:
                timeout_s = self._pipeline.shard.storage.write_timeout_s
                stream = ReplicationStream(self._other, self._lease_state.term, timeout_s)
                sender.set_stream(stream)
                should_back_off = False
                try:
                    await stream.catch_up(self._pipeline, self._snapshotter, self._data_dir)
                    backoff_s = _POLL_S
                    self._set_problem("backup", None)
                    self._poll_now.set()  # to enter the backup in the Lease
                    sender.notify_changed()
                    await stream.send_loop(sender.notify_changed)
                except ShardwellError as error:
                    self._set_problem("backup", f"the backup is out of sync: {error}")
                    # A backup that passes the probe and then rejects the data costs a snapshot per
                    # attempt. An unreachable one costs only the probe.
                    passed_probe = bool(stream.backup_copy_id)
                    should_back_off = passed_probe and not isinstance(error, UnavailableError)
                if stream.is_live:
                    self._poll_now.set()  # writes wait until the backup is removed from the Lease
                sender.set_stream(None)
                if should_back_off:
                    await self._wait_for_backup_restart(backoff_s)
                    backoff_s = min(2 * backoff_s, _CATCH_UP_BACKOFF_S_MAX)
            await asyncio.sleep(_POLL_S)

    async def _wait_for_backup_restart(self, timeout_s: float) -> None:
        """Sleep, but return early if the backup goes down: it may restart with more resources."""
        with suppress(ShardwellError, TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._sender.is_primary:
                    await asyncio.sleep(_POLL_S)
                    await self._other.send(GetStanding())

    async def _lease_loop(self) -> None:
        while True:
            self._poll_now.clear()
            try:
                await (self._renew_lease() if self._sender.is_primary else self._watch_lease())
                self._set_problem("lease", None)
            except ShardwellError as error:
                self._unchanged_since = _now()  # the holder may have renewed the Lease unseen
                self._set_problem("lease", str(error))
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_S):
                    await self._poll_now.wait()

    async def _renew_lease(self) -> None:
        """Renew the Lease and record the in-sync backup in it, or step down after a takeover."""
        sender, has_added_backup = self._sender, False
        async with self._lease_write_lock:
            while sender.is_primary and (previous := self._lease_state) is not None:
                stream, backup_id, synced_lsn = sender.stream, "", self._wal.synced_lsn
                if stream is not None and stream.is_in_sync:
                    backup_id = stream.backup_copy_id
                    synced_lsn = min(synced_lsn, stream.backup_synced_lsn)
                    # This comes first, because the swap may succeed although its reply is lost.
                    sender.set_unreplicated(False)
                renewal = replace(previous, in_sync_backup=backup_id, records=synced_lsn)
                if renewed := await self._lease.compare_and_swap(renewal):
                    has_added_backup = backup_id not in ("", previous.in_sync_backup)
                    self._lease_state = renewed
                    sender.set_unreplicated(not backup_id)
                    break
                # If the Lease has been deleted, the next swap creates it again.
                current = await self._lease.read() or replace(previous, version=None)
                self._lease_state = current
                if (current.holder, current.term) != (previous.holder, previous.term):
                    _log.warning(
                        "this replica is no longer the primary: term %d has ended", previous.term
                    )
                    self._step_down()
        if has_added_backup:  # so that the backup reports itself ready without delay
            with suppress(ShardwellError, TimeoutError):
                await asyncio.wait_for(self._other.send(Nudge()), _POLL_S)

    def _step_down(self) -> None:
        self._sender.demote()
        self._unchanged_since = _now()

    async def _watch_lease(self) -> None:
        """Read the Lease, and carry out the failover rule's decision."""
        if (lease := await self._lease.read()) != self._lease_state:
            self._lease_state, self._unchanged_since = lease, _now()
        last_lsn = self._pipeline.last_lsn
        state = StandbyState(
            copy_id=self._data_dir.copy_id,
            is_complete=self._data_dir.is_complete,
            is_stopping=self._is_stopping,
            unchanged_since=self._unchanged_since,
            lease_s=self._lease.duration_s,
            records=last_lsn,
            has_unreplicated_records=self._data_dir.has_unreplicated_records(last_lsn),
            is_damaged=self._data_dir.is_damaged,
        )
        decision = decide(state, lease, _now())
        is_overdue = _now() > state.unchanged_since + 3 * state.lease_s + HEAD_START_S
        is_stuck = decision is FailoverDecision.WAIT and is_overdue
        self._set_problem("primary", _NO_PRIMARY if is_stuck else None)
        match decision, lease:
            case FailoverDecision.FOLLOW, LeaseState(term=term):
                self._receiver.follow(term)
            case FailoverDecision.TAKE_OVER, LeaseState() as current:
                await self._take_over(current)
            case FailoverDecision.START_EMPTY, _:
                await self._receiver.discard_partial_copy()
            case FailoverDecision.COMPARE, _:
                await self._create_lease_if_ahead()

    async def _create_lease_if_ahead(self) -> None:
        """Become the first primary of a new Lease, unless the other replica has more records."""
        try:
            other = await asyncio.wait_for(self._other.send(GetStanding()), 2)
        except TimeoutError:
            raise UnavailableError("the other replica did not answer in time") from None
        if other.role != "backup":
            raise UnavailableError(_LEASES_DIFFER)
        if should_create_lease(self._pipeline.last_lsn, self._number, other.records):
            # Other shards still fence by the terms of a deleted Lease, which this replica may not
            # know. A term from the clock is higher than any of those.
            term = max(self._receiver.min_term, int(time.time()) - _TERM_EPOCH_S)
            await self._take_over(LeaseState("", "", term))

    async def _take_over(self, lease: LeaseState) -> None:
        """Fence the old primary and claim the next term. Give up if the Lease has changed."""
        copy_id = self._data_dir.copy_id
        await self._receiver.fence(lease.term + 1)
        if copy_id != self._data_dir.copy_id or not self._data_dir.is_complete:
            return  # a new stream has erased this replica since the decision
        async with self._lease_write_lock:
            synced_lsn = min(lease.records, self._wal.synced_lsn)
            claim = LeaseState(copy_id, "", lease.term + 1, lease.version, records=synced_lsn)
            claimed = await self._lease.compare_and_swap(claim)
            if claimed is None:
                return
            self._lease_state = claimed
            self._sender.promote()
            self._on_promotion()
        self._problems.clear()  # those of an earlier term are logged again if they recur
        _log.warning("this replica is the primary of term %d", claimed.term)

    def _set_problem(self, area: _ProblemArea, problem: str | None) -> None:
        """Record an area's current problem, and log it unless the last poll had the same one."""
        if problem is not None and problem != self._problems.get(area):
            _log.warning("%s", problem)
        self._problems[area] = problem


def _now() -> float:
    return asyncio.get_running_loop().time()
