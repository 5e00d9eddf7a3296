"""One of a shard's two processes. docs/recovery.md has the rules that it follows."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from shardwell.network.link import Link
from shardwell.protocol import replies, shard_requests
from shardwell.protocol.errors import ConflictError, ShardwellError, UnavailableError
from shardwell_server.log.data_dir import DataDir
from shardwell_server.log.journal import Journal
from shardwell_server.replication.intake import Intake
from shardwell_server.replication.lease_state import LeaseState
from shardwell_server.replication.stream import Stream

if TYPE_CHECKING:  # it needs the k8s extra
    from shardwell_server.replication.lease import ShardLease

_POLL_S = 0.5
_TERMS_EPOCH_S = 1_735_689_600  # 2025, since a Lease holds its term in 31 bits
_log = logging.getLogger("shardwell")


class Replica:
    def __init__(
        self,
        number: int,
        journal: Journal,
        folder: DataDir,
        lease: "ShardLease",
        other: Link,
        on_promotion: Callable[[], None],
    ) -> None:
        self.is_primary = False
        self._number = number
        self._journal = journal
        self._folder = folder
        self._lease = lease
        self._other = other
        self._on_promotion = on_promotion
        self._intake = Intake(journal, folder)
        self._terms: LeaseState | None = None  # as last seen
        self._unchanged_since = time.monotonic()
        self._feed: Stream | None = None
        self._is_alone = False  # only while the Lease is known to say so
        self._is_stopping = False
        self._swapping = asyncio.Lock()
        self._nudged = asyncio.Event()
        self._complaints: dict[str, str] = {}
        journal.require_primary, journal.replicate = self.require_primary, self._replicate

    @property
    def standing(self) -> replies.Standing:
        terms, feed = self._terms or LeaseState("", "", 0), self._feed
        if self.is_primary:
            in_step = bool(feed and feed.is_live and terms.in_step == feed.copy_id)
            lag = 0 if in_step else self._journal.number - (feed.records if feed else 0)
            return replies.Standing("primary", self._number, terms.term, in_step, max(0, lag))
        in_step = self._intake.stream is not None and terms.in_step == self._folder.copy_id
        return replies.Standing("backup", self._number, terms.term, in_step)

    def require_primary(self) -> None:
        if not self.is_primary:
            raise UnavailableError("this replica is not the shard's primary", "not_primary")

    async def answer(
        self, request: shard_requests.Replicate | shard_requests.Nudge
    ) -> replies.Progress:
        if isinstance(request, shard_requests.Nudge):
            self._nudged.set()
            return replies.Progress(self._folder.copy_id, self._journal.number)
        if self._terms is None or request.term > self._terms.term:
            # Only the Lease can make it give up what it has.
            self._nudged.set()
            raise ConflictError(f"it has not seen term {request.term} yet", "stale_term")
        if self.is_primary or request.term < self._terms.term:
            raise ConflictError(f"term {request.term} is over", "stale_term")
        return await self._intake.receive(request)

    async def run(self) -> None:
        await asyncio.gather(self._keep_lease(), self._keep_backup())

    async def hand_over(self) -> None:
        """Before it stops. Without a backup in step it stays the holder, for its next start."""
        self._is_stopping = True
        if self.standing.role == "primary" and self.standing.in_step:
            async with self._journal.turn:
                if not self.standing.in_step:
                    return
                async with self._swapping:
                    self.is_primary = False
            with suppress(ShardwellError, TimeoutError):
                async with self._swapping, asyncio.timeout(3):
                    if self._terms and await self._lease.swap(replace(self._terms, holder="")):
                        await self._other.send(shard_requests.Nudge())

    async def close(self) -> None:
        await self._lease.close()

    async def _replicate(self, parts: list[memoryview]) -> None:
        """A write is answered once the backup has it, or the Lease says that there is none."""
        if (feed := self._feed) is not None and feed.is_live:
            try:
                await feed.send(parts)
                return
            except ShardwellError as error:
                self._lose(feed, error)
        while not self._is_alone:
            self.require_primary()
            with suppress(UnavailableError):
                await self._renew()
            await asyncio.sleep(0 if self._is_alone else _POLL_S)

    def _lose(self, feed: Stream, error: ShardwellError) -> None:
        feed.is_live = False
        self._complain("backup", f"the backup is out of step: {error}")

    async def _keep_backup(self) -> None:
        while True:
            feed = self._feed
            try:
                if self.is_primary and feed is not None and feed.is_live:
                    async with self._journal.turn:
                        if feed.is_live:
                            await feed.send([])
                elif self.is_primary and self._terms and self._is_alone:
                    self._feed = feed = Stream(self._other, self._terms.term)
                    await feed.catch_up(self._journal, self._folder)
                    self._complain("backup", "")
                    await self._renew()
                    await asyncio.wait_for(self._other.send(shard_requests.Nudge()), 1)
            except ShardwellError as error:
                if feed is not None:
                    self._lose(feed, error)
            except TimeoutError:
                pass
            await asyncio.sleep(_POLL_S)

    async def _keep_lease(self) -> None:
        while True:
            self._nudged.clear()
            try:
                await (self._renew() if self.is_primary else self._watch())
                self._complain("lease", "")
            except (ShardwellError, TimeoutError) as error:
                self._unchanged_since = time.monotonic()  # its holder may have been renewing it
                self._complain("lease", str(error))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._nudged.wait(), _POLL_S)

    async def _renew(self) -> None:
        """Also records whether the backup is in step, and finds out if another has taken over."""
        async with self._swapping:
            while self.is_primary and (terms := self._terms) is not None:
                feed = self._feed
                in_step = feed.copy_id if feed is not None and feed.is_live else ""
                self._is_alone = self._is_alone and not in_step  # even if the swap's answer is lost
                if swapped := await self._lease.swap(replace(terms, in_step=in_step)):
                    self._terms, self._is_alone = swapped, not in_step
                    return
                self._terms = seen = await self._lease.read() or replace(terms, version=None)
                if (seen.holder, seen.term) != (terms.holder, terms.term):
                    _log.warning("it is no longer the primary: term %d is over", terms.term)
                    self.is_primary = self._is_alone = False
                    self._feed, self._unchanged_since = None, time.monotonic()

    async def _watch(self) -> None:
        terms, own = await self._lease.read(), self._folder.copy_id
        if terms != self._terms:
            self._terms, self._unchanged_since = terms, time.monotonic()
        has_run_out = time.monotonic() - self._unchanged_since > self._lease.duration_s
        if terms is not None and terms.holder not in ("", own) and not has_run_out:
            self._intake.term = terms.term  # a takeover that failed must not shut it out for good
        if self._is_stopping or not self._intake.is_whole:
            return
        if terms is None:  # the replica that has more starts it
            other = await asyncio.wait_for(self._other.send(shard_requests.Nudge()), 2)
            if (self._journal.number, -self._number) > (other.records, self._number - 1):
                # Other shards remember the terms of a deleted Lease, which this process may not.
                term = max(self._intake.term, int(time.time()) - _TERMS_EPOCH_S)
                await self._take_over(LeaseState("", "", term))
        elif (own == terms.in_step and (has_run_out or not terms.holder)) or (
            own == terms.holder
            and (
                not terms.in_step
                or time.monotonic() - self._unchanged_since > self._lease.duration_s + 2
            )
        ):
            await self._take_over(terms)

    async def _take_over(self, terms: LeaseState) -> None:
        own = self._folder.copy_id
        await self._intake.fence(terms.term + 1)
        if own != self._folder.copy_id or not self._intake.is_whole:
            return
        async with self._swapping:
            if (
                swapped := await self._lease.swap(
                    LeaseState(own, "", terms.term + 1, terms.version)
                )
            ) is None:
                return
            self._on_promotion()
            self._terms, self._feed, self._is_alone, self.is_primary = swapped, None, True, True
        _log.warning("it is the primary of term %d", swapped.term)

    def _complain(self, subject: str, complaint: str) -> None:
        if complaint and not self._complaints.get(subject):
            _log.warning("%s", complaint)
        self._complaints[subject] = complaint
