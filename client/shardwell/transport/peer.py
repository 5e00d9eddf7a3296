"""Retries a request to one shard until a deadline, and makes writes idempotent.

Every write carries a write id: a session id and a sequence number. The shard remembers the outcome
of each id, so a retry of a write that was already applied only gets the stored outcome.
"""

import asyncio
import os
import random
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from math import inf
from typing import Generic

from pydantic import Field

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
    GetCheckpoint,
    ListCheckpoints,
    OpenSession,
    R,
    Request,
    VerifyCheckpoint,
    Write,
    WriteId,
)
from shardwell.transport.link import Link, NetworkLink, NoReplyError, TimedOutError, replica_urls
from shardwell.transport.submission import Cancel, OnDone

_BACKOFF_FIRST_S = 0.01
_BACKOFF_MAX_S = 1.0
_STARTUP_POLL_S = 0.1
# A call to a replicated shard begins with a shorter timeout and backoff, for as long as a failover
# can take. It then finds the new primary soon after the promotion.
_FAILOVER_WINDOW_S = 10.0
_FAILOVER_TIMEOUT_S = 3.0
_FAILOVER_BACKOFF_MAX_S = 0.1
# After an error with one of these codes, a write may or may not have been applied.
_UNCERTAIN_OUTCOME_CODES = ("still_running", "not_primary", "not_safe")
_ABOUT_CLUSTER = ClusterWrite, GetCheckpoint, ListCheckpoints, VerifyCheckpoint
# These codes blame the shard that was called, even if the request was about the whole cluster.
_SHARD_FAULT_CODES = {
    *UnavailableError.statuses,
    "unknown_client",
    "unauthorized",
    "untrusted",
    "internal",
}


class RetryPolicy(Model):
    """A retry policy. `timeout_s` limits one attempt, and `deadline_s` all attempts at a request.

    The deadline restarts whenever the shard replies that it is still running the request, as for a
    long save. With `waits_for_start`, it also restarts while the shard is starting up.
    """

    timeout_s: float = Field(default=10.0, gt=0)
    deadline_s: float = Field(default=30.0, gt=0)
    waits_for_start: bool = Field(default=True, repr=False)


def default_deadline_s() -> float:
    """Return SHARDWELL_DEADLINE, or the default. Deployments raise it to outlast a pod's move."""
    text = os.environ.get("SHARDWELL_DEADLINE")
    try:
        return (RetryPolicy(deadline_s=float(text)) if text else RetryPolicy()).deadline_s
    except ValueError:
        detail = f"SHARDWELL_DEADLINE must be a number of seconds, not {text!r}"
        raise InvalidInputError(detail) from None


@dataclass
class WriteSession:
    """Issues the write ids of one session, which must be opened on the shard before its first use.

    Each id also carries the lowest sequence number that is still pending. The shard can discard
    the outcomes below that low-water mark.
    """

    client_id: str = field(default_factory=lambda: secrets.token_hex(16))
    next_sequence: int = 0
    pending: dict[int, None] = field(default_factory=dict)  # a set in ascending order
    is_open: bool = False

    def next_id(self) -> WriteId:
        sequence = self.next_sequence
        self.next_sequence, self.pending[sequence] = sequence + 1, None
        return WriteId(self.client_id, sequence, next(iter(self.pending)))


class Peer:
    """One shard as a client sees it: a link, a retry policy and the write sessions.

    `relink` is called after an attempt gets no reply, and returns the link for the next attempt.
    """

    def __init__(
        self,
        link: Link,
        shard: int | None,
        retry_policy: RetryPolicy,
        relink: Callable[["Peer"], Awaitable[Link]] | None = None,
    ) -> None:
        self.link = link
        self.shard = shard
        self.retry_policy = retry_policy
        self.relink = relink
        is_replicated = len(replica_urls(link.url)) > 1
        self.failover_window_s = _FAILOVER_WINDOW_S if is_replicated else 0
        self.first_timeout_s = min(
            retry_policy.timeout_s,
            retry_policy.deadline_s,
            _FAILOVER_TIMEOUT_S if is_replicated else inf,
        )
        # Row writes have a separate session. Otherwise a long save would hold back their low-water
        # mark, and the shard would have to remember every push made during it.
        self.data_session, self.control_session = WriteSession(), WriteSession()

    async def call(self, request: Request[R]) -> R:
        """Send a request, retrying until it has a reply or the deadline passes."""
        return await RetryingCall(self, request).run()

    def replace_session(self, session: WriteSession) -> None:
        """Replace a session that the shard no longer knows, unless another call already has."""
        if self.data_session is session:
            self.data_session = WriteSession()
        elif self.control_session is session:
            self.control_session = WriteSession()


class RetryingCall(Generic[R]):
    """All attempts at one request. They go to one shard, which alone can deduplicate them."""

    __slots__ = ("_may_be_applied", "_peer", "_request", "_session", "_write_id")

    def __init__(self, peer: Peer, request: Request[R]) -> None:
        self._peer = peer
        self._request = request
        self._write_id: WriteId | None = None
        self._may_be_applied = False

    def submit_first_attempt(self, on_done: OnDone[R]) -> Cancel | None:
        """Start the first attempt without a task, or return None if the call needs `run`.

        If the attempt fails, pass its error to `run`. If it succeeds or is cancelled, call `close`.
        """
        peer, request = self._peer, self._request
        if not isinstance(link := peer.link, NetworkLink):
            return None
        if isinstance(request, Write):
            self._session = self._current_session()
            if not self._session.is_open:
                return None
            self._write_id = self._session.next_id()
        return link.submit(request, self._write_id, peer.first_timeout_s, on_done)

    async def run(self, first_error: Exception | None = None, elapsed_s: float = 0) -> R:
        """Make attempts until one has a reply or the deadline passes, and then `close` the call.

        `first_error` is the outcome of `submit_first_attempt`, which began `elapsed_s` ago.
        """
        request, peer = self._request, self._peer
        try:
            if isinstance(request, Write):
                return await self._write(first_error, elapsed_s, may_reopen=True)
            return await self._retry(first_error, elapsed_s)
        except ShardwellError as error:
            about_cluster = isinstance(request, _ABOUT_CLUSTER) or isinstance(error, GroupError)
            if error.shard is None and (not about_cluster or error.code in _SHARD_FAULT_CODES):
                error.shard, error.url = peer.shard, peer.link.url
            raise
        finally:
            self.close()

    def close(self) -> None:
        """Release the write id, so that the shard can discard its outcome. Safe to repeat."""
        if self._write_id is not None:
            del self._session.pending[self._write_id.sequence]
            self._write_id = None

    def _current_session(self) -> WriteSession:
        peer = self._peer
        return peer.data_session if isinstance(self._request, DataWrite) else peer.control_session

    async def _write(self, first_error: Exception | None, elapsed_s: float, may_reopen: bool) -> R:
        """Retry a write under one write id, opening its session first if needed.

        If the shard no longer knows the session, the write is sent once more in a new session.
        That is only safe if no earlier attempt can have been applied.
        """
        peer = self._peer
        if self._write_id is None:
            self._session = self._current_session()
            if not self._session.is_open:
                await peer.call(OpenSession(self._session.client_id))
                self._session.is_open = True
            self._write_id = self._session.next_id()
        try:
            return await self._retry(first_error, elapsed_s)
        except ClusterError as error:
            if error.code != "unknown_client" or error.url is not None:
                raise
            peer.replace_session(self._session)
            if self._may_be_applied or not may_reopen:
                raise
        self.close()
        return await self._write(None, 0, may_reopen=False)

    async def _retry(self, first_error: Exception | None, elapsed_s: float) -> R:
        """Repeat attempts while the shard is unavailable, with exponential backoff and jitter."""
        peer, retry_policy, clock = (
            self._peer,
            self._peer.retry_policy,
            asyncio.get_running_loop().time,
        )
        started, backoff_s = clock() - elapsed_s, _BACKOFF_FIRST_S
        deadline, failover_end = started + retry_policy.deadline_s, started + peer.failover_window_s
        previous_error: UnavailableError | None = None
        while True:
            may_fail_over = (now := clock()) < failover_end
            try:
                if first_error is not None:
                    raise first_error
                if not isinstance(link := peer.link, NetworkLink):
                    return await link.send(self._request, self._write_id)
                limit_s = _FAILOVER_TIMEOUT_S if may_fail_over else inf
                timeout_s = min(retry_policy.timeout_s, deadline - now, limit_s)
                return await link.send(self._request, self._write_id, timeout_s)
            except UnavailableError as error:
                first_error = None
                if error.url is not None:  # it is about another shard, which this one has retried
                    raise
                was_sent = isinstance(error, NoReplyError) and error.sent
                self._may_be_applied |= was_sent or error.code in _UNCERTAIN_OUTCOME_CODES
                is_running = error.code == "still_running"
                is_starting = error.code == "not_ready" and retry_policy.waits_for_start
                if is_running or is_starting:
                    deadline = clock() + retry_policy.deadline_s
                    backoff_s = _BACKOFF_FIRST_S if is_running else _STARTUP_POLL_S
                if isinstance(error, NoReplyError) and peer.relink is not None:
                    peer.link = await peer.relink(peer)
                pause_s = (error.retry_after_s + backoff_s) * random.uniform(1, 1.5)
                if clock() + pause_s >= deadline:
                    raise self._deadline_error(previous_error or error, error) from error
                previous_error = None if is_running or is_starting else error
            await asyncio.sleep(pause_s)
            backoff_max_s = _FAILOVER_BACKOFF_MAX_S if may_fail_over else _BACKOFF_MAX_S
            backoff_s = min(2 * backoff_s, backoff_max_s)

    def _deadline_error(
        self, previous: UnavailableError, last: UnavailableError
    ) -> UnavailableError:
        """Name the causes of the last two attempts, which may have gone to different replicas.

        The deadline may have left the last attempt almost no time, so its timeout sets no code.
        """
        causes = "; then ".join(dict.fromkeys([previous.detail, last.detail]))
        detail = f"gave up within {self._peer.retry_policy.deadline_s:g} s: {causes}"
        if isinstance(self._request, Write):
            verdict = "may or may not have been" if self._may_be_applied else "was not"
            detail += f"; the write {verdict} applied there"
        code = previous.code if isinstance(last, TimedOutError) else last.code
        return UnavailableError(detail, code)
