"""Collective operations and point-to-point messages between the ranks of a group."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.groups.membership import Deadline, Membership
from shardwell.groups.scores import Scores
from shardwell.protocol import group_requests as requests
from shardwell.protocol.errors import InvalidInputError, ShardwellError
from shardwell.protocol.replies import BarrierResult

_DATA = "_data"  # the name of the array that carries a message's bytes


class Message(NamedTuple):
    """A message returned by `receive`."""

    sender: int
    data: bytes
    arrays: dict[str, NDArray[Any]]


class Group:
    """One rank's handle to its group, used with `async with`.

    After a normal exit, the other ranks continue without this one. After an exception, those that
    wait for it get an error.
    """

    def __init__(self, membership: Membership, rank: int, size: int, timeout_s: float) -> None:
        self.rank = rank
        self.size = size
        self.timeout_s = timeout_s
        self.membership = membership
        self._tickets = itertools.count()
        # One call at a time uses a mailbox, which keeps its messages in order.
        self._mailbox_locks: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def __aenter__(self) -> Self:
        await self.membership.join()
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        await self.membership.leave(failed=kind is not None)

    async def barrier(self, name: str = "barrier", *, timeout_s: float | None = None) -> list[int]:
        """Wait for every rank that has not left, and return those ranks. A name can be reused."""
        return (await self.reduce_at_barrier(name, {}, timeout_s)).ranks

    async def sum(
        self, values: ArrayLike, name: str = "sum", *, timeout_s: float | None = None
    ) -> NDArray[Any]:
        """A barrier that adds up every rank's values, in rank order, as int64 or float64."""
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise InvalidInputError(f"only numbers can be summed, not {array.dtype}")
        wide = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
        return (
            (await self.reduce_at_barrier(name, {"values": wide}, timeout_s))
            .arrays["values"]
            .copy()
        )

    async def merge(self, scores: Scores, *, timeout_s: float | None = None) -> Scores:
        """A barrier that returns exactly the scores of all ranks' examples together."""
        return Scores.from_totals(await self.sum(scores.totals, "scores", timeout_s=timeout_s))

    async def send(
        self,
        to: int,
        type: str,
        data: bytes = b"",
        *,
        arrays: Mapping[str, ArrayLike] | None = None,
        timeout_s: float | None = None,
    ) -> None:
        """Put a message in the mailbox of rank `to`, waiting while that is full."""
        if not isinstance(data, bytes) or _DATA in (arrays or ()):
            raise InvalidInputError(f"data must be bytes, and no array may be named {_DATA}")
        content: dict[str, Any] = {**(arrays or {}), _DATA: np.frombuffer(data, np.uint8)}
        request = requests.Send(**self.membership.address, to=to, type=type, arrays=content)
        deadline = self._deadline(timeout_s)
        async with self._mailbox_locks[to, type]:
            while not (await self.membership.ask_mailbox_shard(to, request)).accepted:
                if deadline.has_passed:
                    raise deadline.error(f"rank {to} to make room for a {type!r} message")

    async def receive(
        self, type: str, *, watch: Sequence[int] | None = None, timeout_s: float | None = None
    ) -> Message:
        """Return the oldest message of a type. While waiting for one, raise if any rank is dead.

        With `watch`, raise only if one of those ranks has died or left. With an empty `watch`,
        raise only if no other rank remains.
        """
        deadline = self._deadline(timeout_s)
        fields: dict[str, Any] = self.membership.address | {"type": type, "watch": watch}
        async with self._mailbox_locks[type]:
            request = requests.Receive(**fields, after=self.membership.received.get(type, 0))
            while (
                reply := await self.membership.ask_mailbox_shard(self.rank, request)
            ).sender is None:
                if deadline.has_passed:
                    raise deadline.error(f"a {type!r} message")
            self.membership.received[type] = reply.number
        arrays = dict(reply.arrays)
        return Message(reply.sender, bytes(arrays.pop(_DATA, b"")), arrays)

    # `gather_failures` and `reduce_at_barrier` are internal to the package.

    async def gather_failures(
        self, has_failed: bool, timeout_s: float | None = None, *, stepping: bool = False
    ) -> list[int]:
        """Internal: on all ranks, report whether this one failed, and return those that did."""
        flags = np.zeros(self.size, np.int64)
        flags[self.rank] = has_failed
        result = await self.reduce_at_barrier(
            "failed", {"flags": flags}, timeout_s, stepping=stepping
        )
        return np.flatnonzero(result.arrays["flags"]).tolist()

    async def reduce_at_barrier(
        self, name: str, arrays: dict[str, Any], timeout_s: float | None, *, stepping: bool = False
    ) -> BarrierResult:
        """Internal: wait at a barrier on shard 0, which sums the ranks' `arrays` by name.

        With `stepping`, wait only for the ranks that have not closed their communicator.
        """
        peer, deadline = self.membership.cluster.peers[0], self._deadline(timeout_s)
        fields: dict[str, Any] = {"name": name, "ticket": next(self._tickets), "stepping": stepping}
        request = partial(requests.Meet, **self.membership.address, **fields)
        try:
            reply = await peer.call(request(arrays=arrays))
            while reply.missing and not deadline.has_passed:
                is_lost = self.rank in reply.missing  # shard 0 restarted and lost our arrival
                reply = await peer.call(
                    request(arrays=arrays) if is_lost else request(is_poll=True)
                )
        except asyncio.CancelledError:
            # Withdraw, or the other ranks would pass the barrier as if this one were there.
            with suppress(ShardwellError, TimeoutError):
                await asyncio.wait_for(peer.call(request(give_up=True)), 1)
            raise
        if reply.missing and (reply := await peer.call(request(give_up=True))).missing:
            raise deadline.error(f"ranks {reply.missing} at barrier {name!r}")
        return reply

    def _deadline(self, timeout_s: float | None) -> Deadline:
        return Deadline(self.timeout_s if timeout_s is None else timeout_s)
