"""Calls to one shard that end within a deadline and apply each write once."""

import asyncio
import os
import random
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from math import inf
from typing import Generic

from pydantic import Field

from shardwell.network.link import NO_REPLY_IN_TIME, Link, NoReplyError, replica_urls
from shardwell.protocol.errors import (
    ClusterError,
    GroupError,
    InvalidInputError,
    ShardwellError,
    UnavailableError,
)
from shardwell.protocol.model import Model
from shardwell.protocol.requests import (
    ClusterWrite,
    DataWrite,
    ListCheckpoints,
    OpenSession,
    R,
    Request,
    VerifyCheckpoint,
    Write,
    WriteId,
)

_BACKOFF_FIRST_S = 0.01
_BACKOFF_MAX_S = 1.0
# For as long as a failover may take, a shard's other replica is tried sooner.
_FAILOVER_S, _HASTY_TIMEOUT_S, _HASTY_BACKOFF_S = 10.0, 3.0, 0.1
_MAY_BE_APPLIED = ("still_running", "not_primary", "not_safe")
_ALWAYS_THE_SHARD = {
    *UnavailableError.statuses,
    "unknown_client",
    "unauthorized",
    "untrusted",
    "internal",
}


class Patience(Model):
    """`timeout_s` bounds one attempt, and `deadline_s` all attempts at one request.

    A shard that says it is starting, or still at work on a save or load, renews the deadline.
    """

    timeout_s: float = Field(default=10.0, gt=0)
    deadline_s: float = Field(default=30.0, gt=0)
    waits_for_start: bool = Field(default=True, repr=False)


def default_deadline_s() -> float:
    """A pod that is moved may take minutes, so deployments set a longer one."""
    text = os.environ.get("SHARDWELL_DEADLINE")
    try:
        return (Patience(deadline_s=float(text)) if text else Patience()).deadline_s
    except ValueError:
        detail = f"SHARDWELL_DEADLINE must be a number of seconds, not {text!r}"
        raise InvalidInputError(detail) from None


@dataclass
class Session:
    """One run of write ids. A shard that has forgotten it gets a new one in its place."""

    client: str = field(default_factory=lambda: secrets.token_hex(16))
    next_sequence: int = 0
    unanswered: dict[int, None] = field(default_factory=dict)  # ordered, so the first is lowest
    is_open: bool = False

    def next_id(self) -> WriteId:
        sequence = self.next_sequence
        self.next_sequence, self.unanswered[sequence] = sequence + 1, None
        return WriteId(self.client, sequence, next(iter(self.unanswered)))


class Peer:
    def __init__(self, link: Link, shard: int | None, patience: Patience) -> None:
        self.link = link
        self.shard = shard
        self.patience = patience
        self.on_silence: Callable[[Peer], Awaitable[None]] | None = None  # may change the link
        self.hasty_s = _FAILOVER_S if len(replica_urls(link.url)) > 1 else 0
        self.first_timeout_s = min(
            patience.timeout_s, patience.deadline_s, _HASTY_TIMEOUT_S if self.hasty_s else inf
        )
        # Row writes are numbered apart, or a long save would hold their floor down.
        self.for_rows, self.for_others = Session(), Session()

    async def call(self, request: Request[R]) -> R:
        return await Call(self, request).finish()

    def forget(self, session: Session) -> None:
        if self.for_rows is session:
            self.for_rows = Session()
        elif self.for_others is session:
            self.for_others = Session()


class Call(Generic[R]):
    """All attempts at one request. They go to one shard, since only it knows the write id."""

    __slots__ = ("_may_have_arrived", "_peer", "_request", "_session", "_write_id", "give_up")

    def __init__(self, peer: Peer, request: Request[R]) -> None:
        self._peer = peer
        self._request = request
        self._write_id: WriteId | None = None
        self._may_have_arrived = False
        self.give_up: Callable[[], None] | None = None  # the attempt that `start` made

    def start(self, on_end: Callable[[R | ShardwellError], None]) -> bool:
        """Make the first attempt now, if that needs no wait. Then `finish` or `end` must follow."""
        peer = self._peer
        if isinstance(self._request, DataWrite):
            self._session = peer.for_rows
            if not self._session.is_open:
                return False
            self._write_id = self._session.next_id()
        self.give_up = peer.link.start(self._request, self._write_id, peer.first_timeout_s, on_end)
        return self.give_up is not None

    async def finish(self, failure: ShardwellError | None = None, spent_s: float = 0) -> R:
        """Try until there is an answer. `failure` is what came of `start`, `spent_s` ago."""
        request, peer = self._request, self._peer
        try:
            if isinstance(request, Write):
                return await self._write(failure, spent_s, may_reopen=True)
            return await self._retry(failure, spent_s)
        except ShardwellError as error:
            about_cluster = isinstance(request, ClusterWrite | ListCheckpoints | VerifyCheckpoint)
            about_cluster = about_cluster or isinstance(error, GroupError)
            if error.shard is None and (not about_cluster or error.code in _ALWAYS_THE_SHARD):
                error.shard, error.url = peer.shard, peer.link.url
            raise
        finally:
            self.end()

    def end(self) -> None:
        """The shard need no longer remember the outcome."""
        if self._write_id is not None:
            del self._session.unanswered[self._write_id.sequence]
            self._write_id = None

    async def _write(self, failure: ShardwellError | None, spent_s: float, may_reopen: bool) -> R:
        peer = self._peer
        if self._write_id is None:
            is_rows = isinstance(self._request, DataWrite)
            self._session = peer.for_rows if is_rows else peer.for_others
            if not self._session.is_open:
                await peer.call(OpenSession(self._session.client))
                self._session.is_open = True
            self._write_id = self._session.next_id()
        try:
            return await self._retry(failure, spent_s)
        except ClusterError as error:
            if error.code != "unknown_client" or error.url is not None:
                raise
            peer.forget(self._session)
            if self._may_have_arrived or not may_reopen:
                raise
        self.end()
        return await self._write(None, 0, may_reopen=False)

    async def _retry(self, failure: ShardwellError | None, spent_s: float) -> R:
        patience, clock = self._peer.patience, asyncio.get_running_loop().time
        began, backoff_s = clock() - spent_s, _BACKOFF_FIRST_S
        deadline, hasty_until = began + patience.deadline_s, began + self._peer.hasty_s
        while True:
            is_hasty = (now := clock()) < hasty_until
            try:
                if failure is not None:
                    raise failure
                return await self._attempt(
                    min(patience.timeout_s, deadline - now, _HASTY_TIMEOUT_S if is_hasty else inf)
                )
            except UnavailableError as error:
                failure = None
                if error.url is not None:  # the shard has already given up on one of its peers
                    raise
                is_sent = isinstance(error, NoReplyError) and error.sent
                self._may_have_arrived |= is_sent or error.code in _MAY_BE_APPLIED
                if error.code == "still_running" or (
                    error.code == "not_ready" and patience.waits_for_start
                ):
                    deadline = clock() + patience.deadline_s
                    backoff_s = _BACKOFF_FIRST_S if error.code == "still_running" else 0.1
                if isinstance(error, NoReplyError) and (ask := self._peer.on_silence) is not None:
                    await ask(self._peer)
                pause_s = (error.retry_after_s + backoff_s) * random.uniform(1, 1.5)
                if clock() + pause_s >= deadline:
                    raise self._given_up(error) from error
            await asyncio.sleep(pause_s)
            backoff_s = min(2 * backoff_s, _HASTY_BACKOFF_S if is_hasty else _BACKOFF_MAX_S)

    async def _attempt(self, timeout_s: float) -> R:
        link = self._peer.link
        if not link.lossy:
            return await link.send(self._request, self._write_id)
        try:
            async with asyncio.timeout(timeout_s):
                return await link.send(self._request, self._write_id)
        except TimeoutError:
            raise NoReplyError(NO_REPLY_IN_TIME) from None

    def _given_up(self, last: UnavailableError) -> UnavailableError:
        detail = f"gave up within {self._peer.patience.deadline_s:g} s: {last.detail}"
        if isinstance(self._request, Write):
            known = "may or may not have been" if self._may_have_arrived else "was not"
            detail += f"; the write {known} applied there"
        return UnavailableError(detail, last.code)
