"""Calls to one shard that end within a deadline and apply each write once."""

import asyncio
import random
import secrets
import time
from dataclasses import dataclass, field
from math import inf
from typing import cast

from pydantic import Field

from shardwell.network.link import Link, NoReplyError, replica_urls
from shardwell.protocol.errors import ClusterError, GroupError, ShardwellError, UnavailableError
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


class Patience(Model):
    """`timeout_s` bounds one attempt, and `deadline_s` all attempts at one request.

    A shard that says it is starting, or still at work on a save or load, renews the deadline.
    """

    timeout_s: float = Field(default=10.0, gt=0)
    deadline_s: float = Field(default=30.0, gt=0)
    waits_for_start: bool = Field(default=True, repr=False)


@dataclass
class _Session:
    client: str = field(default_factory=lambda: secrets.token_hex(16))
    next_sequence: int = 0
    unanswered: dict[int, None] = field(default_factory=dict)  # ordered, so the first is lowest
    is_open: bool = False


@dataclass
class _Attempts:
    may_have_arrived: bool = False


class Peer:
    def __init__(self, link: Link, shard: int | None, patience: Patience) -> None:
        self.link = link
        self.shard = shard
        self._patience = patience
        self._hasty_s = _FAILOVER_S if len(replica_urls(link.url)) > 1 else 0
        # Row writes are numbered apart, or a long save would hold their floor down.
        self._sessions = {True: _Session(), False: _Session()}

    async def call(self, request: Request[R]) -> R:
        try:
            if isinstance(request, Write):
                return cast(R, await self._write(request))
            return await self._retry(request, _Attempts())
        except ShardwellError as error:
            about_cluster = isinstance(request, ClusterWrite | ListCheckpoints | VerifyCheckpoint)
            about_cluster = about_cluster or isinstance(error, GroupError)
            if error.shard is None and (not about_cluster or error.code in _ALWAYS_THE_SHARD):
                error.shard, error.url = self.shard, self.link.url
            raise

    async def _write(self, request: Write[R], *, may_reopen: bool = True) -> R:
        lane = isinstance(request, DataWrite)
        session = self._sessions[lane]
        if not session.is_open:
            await self._retry(OpenSession(session.client), _Attempts())
            session.is_open = True
        sequence = session.next_sequence
        session.next_sequence += 1
        session.unanswered[sequence] = None
        write_id = WriteId(session.client, sequence, floor=next(iter(session.unanswered)))
        attempts = _Attempts()
        try:
            return await self._retry(request.model_copy(update={"write_id": write_id}), attempts)
        except ClusterError as error:
            if error.code != "unknown_client" or error.url is not None:
                raise
            if self._sessions[lane] is session:
                self._sessions[lane] = _Session()
            if attempts.may_have_arrived or not may_reopen:
                raise
        finally:
            del session.unanswered[sequence]
        return await self._write(request, may_reopen=False)

    async def _retry(self, request: Request[R], attempts: _Attempts) -> R:
        patience, now, backoff_s = self._patience, time.monotonic(), _BACKOFF_FIRST_S
        deadline, hasty_until = now + patience.deadline_s, now + self._hasty_s
        while True:
            is_hasty = now < hasty_until
            timeout_s = min(
                patience.timeout_s, deadline - now, _HASTY_TIMEOUT_S if is_hasty else inf
            )
            try:
                return await self._attempt(request, timeout_s)
            except UnavailableError as error:
                if error.url is not None:  # the shard has already given up on one of its peers
                    raise
                if error.code in ("still_running", "not_primary") or getattr(error, "sent", False):
                    attempts.may_have_arrived = True
                if error.code == "still_running" or (
                    error.code == "not_ready" and patience.waits_for_start
                ):
                    deadline = time.monotonic() + patience.deadline_s
                    backoff_s = _BACKOFF_FIRST_S if error.code == "still_running" else 0.1
                pause_s = (error.retry_after_s + backoff_s) * random.uniform(1, 1.5)
                if time.monotonic() + pause_s >= deadline:
                    raise self._given_up(error, request, attempts) from error
            await asyncio.sleep(pause_s)
            now = time.monotonic()
            backoff_s = min(2 * backoff_s, _HASTY_BACKOFF_S if is_hasty else _BACKOFF_MAX_S)

    async def _attempt(self, request: Request[R], timeout_s: float) -> R:
        if not self.link.lossy:
            return await self.link.send(request)
        try:
            async with asyncio.timeout(timeout_s):
                return await self.link.send(request)
        except TimeoutError:
            raise NoReplyError("no reply in time") from None

    def _given_up(
        self, last: UnavailableError, request: Request[R], attempts: _Attempts
    ) -> UnavailableError:
        detail = f"gave up within {self._patience.deadline_s:g} s: {last.detail}"
        if isinstance(request, Write):
            known = "may or may not have been" if attempts.may_have_arrived else "was not"
            detail += f"; the write {known} applied there"
        return UnavailableError(detail, last.code)


_ALWAYS_THE_SHARD = {
    *UnavailableError.statuses,
    "unknown_client",
    "unauthorized",
    "untrusted",
    "internal",
}
