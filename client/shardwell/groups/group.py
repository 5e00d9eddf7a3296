"""A rank's view of its group."""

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
from shardwell.protocol.replies import Met

_DATA = "_data"


class Message(NamedTuple):
    """What `receive` gives."""

    sender: int
    data: bytes
    arrays: dict[str, NDArray[Any]]


class Group:
    """Leaving the context lets the others go on; leaving it by an exception gives them an error."""

    def __init__(self, membership: Membership, rank: int, size: int, timeout_s: float) -> None:
        self.rank = rank
        self.size = size
        self.timeout_s = timeout_s
        self.membership = membership
        self._tickets = itertools.count()
        self._turns: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def __aenter__(self) -> Self:
        await self.membership.join()
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        await self.membership.leave(failed=kind is not None)

    async def barrier(self, name: str = "barrier", *, timeout_s: float | None = None) -> list[int]:
        """Wait for every rank that has not left, and return those ranks. A name can be reused."""
        return (await self.meet(name, {}, timeout_s)).ranks

    async def sum(
        self, values: ArrayLike, name: str = "sum", *, timeout_s: float | None = None
    ) -> NDArray[Any]:
        """A barrier that adds up every rank's values, in rank order, as int64 or float64."""
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise InvalidInputError(f"only numbers can be summed, not {array.dtype}")
        wide = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
        return (await self.meet(name, {"values": wide}, timeout_s)).arrays["values"].copy()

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
        """Return once the message is in its mailbox, which may have to wait for room."""
        if not isinstance(data, bytes) or _DATA in (arrays or ()):
            raise InvalidInputError(f"data must be bytes, and no array may be named {_DATA}")
        content: dict[str, Any] = {**(arrays or {}), _DATA: np.frombuffer(data, np.uint8)}
        request = requests.Send(**self.membership.address, to=to, type=type, arrays=content)
        deadline = self._deadline(timeout_s)
        async with self._turns[to, type]:
            while not (await self.membership.ask_home(to, request)).accepted:
                if deadline.has_passed:
                    raise deadline.error(f"rank {to} to make room for a {type!r} message")

    async def receive(
        self, type: str, *, watch: Sequence[int] | None = None, timeout_s: float | None = None
    ) -> Message:
        """The oldest message of a type. While there is none, a dead rank is an error.

        With `watch`, only those ranks count, and their leaving is an error too. With an empty
        one, the only error is that no other rank remains.
        """
        deadline = self._deadline(timeout_s)
        fields: dict[str, Any] = self.membership.address | {"type": type, "watch": watch}
        async with self._turns[type]:
            request = requests.Receive(**fields, after=self.membership.received.get(type, 0))
            while (reply := await self.membership.ask_home(self.rank, request)).sender is None:
                if deadline.has_passed:
                    raise deadline.error(f"a {type!r} message")
            self.membership.received[type] = reply.number
        arrays = dict(reply.arrays)
        return Message(reply.sender, bytes(arrays.pop(_DATA, b"")), arrays)

    # The next two serve the rest of the package, and are not public.

    async def who_failed(
        self, own: bool, timeout_s: float | None = None, *, stepping: bool = False
    ) -> list[int]:
        flags = np.zeros(self.size, np.int64)
        flags[self.rank] = own
        met = await self.meet("failed", {"flags": flags}, timeout_s, stepping=stepping)
        return np.flatnonzero(met.arrays["flags"]).tolist()

    async def meet(
        self, name: str, arrays: dict[str, Any], timeout_s: float | None, *, stepping: bool = False
    ) -> Met:
        peer, deadline = self.membership.cluster.peers[0], self._deadline(timeout_s)
        fields: dict[str, Any] = {"name": name, "ticket": next(self._tickets), "stepping": stepping}
        meet = partial(requests.Meet, **self.membership.address, **fields)
        try:
            reply = await peer.call(meet(arrays=arrays))
            while reply.missing and not deadline.has_passed:
                is_lost = self.rank in reply.missing  # in a restart
                reply = await peer.call(meet(arrays=arrays) if is_lost else meet(is_poll=True))
        except asyncio.CancelledError:
            with suppress(ShardwellError, TimeoutError):  # or the others would count this rank in
                await asyncio.wait_for(peer.call(meet(give_up=True)), 1)
            raise
        if reply.missing and (reply := await peer.call(meet(give_up=True))).missing:
            raise deadline.error(f"ranks {reply.missing} at barrier {name!r}")
        return reply

    def _deadline(self, timeout_s: float | None) -> Deadline:
        return Deadline(self.timeout_s if timeout_s is None else timeout_s)
