"""The memory budget for requests in flight.

The budget is split into lanes. A request holds a claim in one lane, which grows as its body arrives
and again for its answer. A claim that does not fit waits in the lane's queue. These rules keep the
queue moving:

- A request never waits for one in its own lane: see `admission.traffic_of`.
- One request per lane may exceed the limit, and then never waits again. Requests that each hold
  part of the lane therefore cannot deadlock, and a request larger than the lane is still served.
- While any request waits, callers that hold memory and transfer too slowly are disconnected.
- A wait ends with `busy` after `WAIT_MAX_S`.

Everything here runs on the event loop. A wait needs no task.
"""

import asyncio
import heapq
import math
from dataclasses import dataclass, field
from typing import Protocol

from shardwell.protocol.errors import UnavailableError
from shardwell_server.shard.memory import MemoryBudget

WAIT_MAX_S = 5.0
# A request this small never waits, so that an overloaded shard still takes control requests. The
# lanes do not count it, because the budget for connections does.
ALWAYS_ADMITTED_BYTES = 16 << 10

# Requests of up to this share of a lane may fill it further than larger ones, and skip the queue.
_SMALL_SHARE = 1 / 32
_SMALL_CEILING = 1.25
# A slow caller loses its connection, so it always comes back on a new one. Requests on connections
# that have been answered before are queued as if they had arrived this much earlier.
_HEAD_START_S = 3.0
# A caller is slow if it does not transfer this share of its claim within this many checks. They are
# counted instead of seconds, because every caller looks slow after the shard itself was paused.
_PROGRESS_SHARE = 1 / 16
_SLOW_CHECKS = 4
_CHECK_EVERY_S = 0.25


class Caller(Protocol):
    """The connection on which a request arrived."""

    was_answered: bool

    @property
    def is_awaited(self) -> bool:
        """Whether the shard is waiting for the caller to send or to receive."""

    @property
    def transferred_bytes(self) -> int:
        """The bytes received and sent so far."""

    def drop(self) -> None:
        """Disconnect the caller, because others need what it holds."""


class Claim:
    """The memory that one request holds in a lane. `caller` is None within the process."""

    __slots__ = (
        "announced_bytes",
        "caller",
        "held_bytes",
        "lane",
        "progress_bytes",
        "queued_at",
        "slow_checks",
    )

    def __init__(self, lane: "Lane", caller: Caller | None = None) -> None:
        self.lane = lane
        self.caller = caller
        self.held_bytes = 0
        self.announced_bytes = 0  # the size of a body that is still arriving
        self.queued_at: float | None = None  # of its first wait, whose place later waits keep
        self.progress_bytes = 0  # what the caller had transferred when it last made progress
        self.slow_checks = 0

    def try_hold(self, total_bytes: int) -> bool:
        """Grow to `total_bytes` if that needs no wait, and return whether it holds that much."""
        if total_bytes <= self.held_bytes:
            return True
        if total_bytes > ALWAYS_ADMITTED_BYTES:
            return self.lane.try_grant(self, total_bytes)
        self.held_bytes = total_bytes
        return True

    async def hold(self, total_bytes: int) -> None:
        """Grow to `total_bytes`, waiting for room if need be. Raise `busy` after too long."""
        if not self.try_hold(total_bytes):
            await self.lane.wait_for_grant(self, total_bytes)

    def release(self) -> None:
        if self.held_bytes > ALWAYS_ADMITTED_BYTES:
            self.lane.resize(self, 0)


@dataclass(order=True)
class _Waiter:
    rank: float
    claim: Claim = field(compare=False)
    total_bytes: int = field(compare=False)
    deadline: float = field(compare=False)
    is_granted: asyncio.Future[bool] = field(compare=False)


class Lane:
    """A share of the shard's headroom, and the queue of the requests that wait for it."""

    def __init__(self, memory: MemoryBudget, share_of_headroom: float) -> None:
        self.used_bytes = 0
        self._memory = memory
        self._share_of_headroom = share_of_headroom
        self._holders: dict[Claim, int] = {}  # the bytes of each claim that the lane counts
        self._over_limit: Claim | None = None  # the one claim that the limit does not count
        self._queue: list[_Waiter] = []  # a heap
        self._check_timer: asyncio.TimerHandle | None = None

    @property
    def limit_bytes(self) -> float:
        return self._memory.headroom_bytes * self._share_of_headroom

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def is_ample_for(self, size_bytes: int) -> bool:
        """Return whether the lane would still be mostly empty with this much more in it."""
        return self.used_bytes + size_bytes <= self.limit_bytes / 4

    def try_grant(self, claim: Claim, total_bytes: int, *, is_next: bool = False) -> bool:
        """Grow a claim if its turn has come. `is_next` says that it is first in the queue."""
        more_bytes = total_bytes - self._holders.get(claim, 0)
        is_tight = self._queue or self.used_bytes + more_bytes > self.limit_bytes
        if is_tight and not self._may_grow(claim, total_bytes, is_next):
            return False
        self.used_bytes += more_bytes
        self._holders[claim] = claim.held_bytes = total_bytes
        self._memory.note_large_request()
        return True

    async def wait_for_grant(self, claim: Claim, total_bytes: int) -> None:
        loop = asyncio.get_running_loop()
        if claim.queued_at is None:
            claim.queued_at = loop.time()
        if claim.caller is None or claim.caller.was_answered:
            rank, deadline = claim.queued_at - _HEAD_START_S, loop.time() + WAIT_MAX_S
        else:  # a newcomer's waits share one deadline, or slow ones would gather at the front
            rank, deadline = claim.queued_at, claim.queued_at + WAIT_MAX_S
        waiter = _Waiter(rank, claim, total_bytes, deadline, loop.create_future())
        heapq.heappush(self._queue, waiter)
        self._advance()
        if not await waiter.is_granted:
            in_flight_mib = math.ceil(self.used_bytes / 2**20)
            detail = f"the shard is overloaded: {in_flight_mib:,} MiB are in flight"
            raise UnavailableError(detail, "busy")

    def resize(self, claim: Claim, total_bytes: int) -> None:
        """Set a claim to what its request is known to hold already, whether or not that fits."""
        self.used_bytes -= self._holders.pop(claim, 0)
        claim.held_bytes = total_bytes
        if total_bytes > ALWAYS_ADMITTED_BYTES:
            self.used_bytes += total_bytes
            self._holders[claim] = total_bytes
        if claim is self._over_limit and (
            claim not in self._holders or self.used_bytes <= self.limit_bytes
        ):
            self._over_limit = None
        if self._queue or total_bytes:
            self._advance()

    def _may_grow(self, claim: Claim, total_bytes: int, is_next: bool) -> bool:
        """Return whether a claim may grow in a full lane. Let it exceed the limit if it must."""
        if claim is self._over_limit:
            return True
        has_turn = is_next or not self._queue
        is_small = max(total_bytes, claim.announced_bytes) <= self.limit_bytes * _SMALL_SHARE
        ceiling = self.limit_bytes * (_SMALL_CEILING if is_small else 1)
        if self._counted_bytes() + total_bytes - self._holders.get(claim, 0) <= ceiling:
            return has_turn or is_small
        if has_turn and self._over_limit is None:
            self._over_limit = claim
        return claim is self._over_limit

    def _counted_bytes(self) -> int:
        over_limit = self._over_limit
        return self.used_bytes if over_limit is None else self.used_bytes - over_limit.held_bytes

    def _is_contended(self) -> bool:
        return bool(self._queue) or self._counted_bytes() > self.limit_bytes * _SMALL_CEILING

    def _advance(self) -> None:
        """Grant the claims at the front of the queue, and keep watch if some must wait on."""
        while self._queue:
            first = self._queue[0]
            if not first.is_granted.cancelled():
                if not self.try_grant(first.claim, first.total_bytes, is_next=True):
                    break
                first.is_granted.set_result(True)
            heapq.heappop(self._queue)
        if self._check_timer is None and self._is_contended():
            self._check_timer = asyncio.get_running_loop().call_later(_CHECK_EVERY_S, self._check)

    def _check(self) -> None:
        """End the waits that have lasted too long, and disconnect slow callers."""
        self._check_timer, now = None, asyncio.get_running_loop().time()
        for waiter in self._queue:
            if waiter.deadline <= now and not waiter.is_granted.done():
                waiter.is_granted.set_result(False)
        self._queue = sorted(waiter for waiter in self._queue if not waiter.is_granted.done())
        if self._is_contended():
            for claim in list(self._holders):
                if claim.caller is not None and _is_slow(claim, claim.caller):
                    claim.caller.drop()
        self._advance()


def _is_slow(claim: Claim, caller: Caller) -> bool:
    """Record one check of a caller's progress, and return whether it has failed too many."""
    transferred_bytes = caller.transferred_bytes
    has_progressed = transferred_bytes - claim.progress_bytes >= claim.held_bytes * _PROGRESS_SHARE
    if has_progressed or not caller.is_awaited:
        claim.progress_bytes, claim.slow_checks = transferred_bytes, 0
    else:
        claim.slow_checks += 1
    return claim.slow_checks >= _SLOW_CHECKS
