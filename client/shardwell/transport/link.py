"""The interface to one shard. A link makes a single attempt at a request; `Peer` adds retries."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Protocol

from shardwell.protocol.bundles import PullBundle
from shardwell.protocol.errors import UnavailableError
from shardwell.protocol.requests import R, Request, WriteId
from shardwell.transport.submission import Cancel, OnDone, await_submission


class NoReplyError(UnavailableError):
    """An attempt got no reply. If `sent` is true, the shard may still have executed the request."""

    sent = True


class TimedOutError(NoReplyError):
    """An attempt got no reply within its timeout."""


class NotSentError(NoReplyError):
    """An attempt failed before the request was sent, so the shard cannot have executed it."""

    sent = False


class Link(Protocol):
    """Any route to a shard. A link to a shard in the same process needs nothing more than this."""

    url: str
    bytes_sent: int  # in request bodies
    bytes_received: int  # in response bodies

    async def send(self, request: Request[R], write_id: WriteId | None = None) -> R:
        """Make one attempt at a request, and return the reply."""

    async def close(self) -> None: ...


class NetworkLink:  # not an ABC, whose `isinstance` is slow
    """A `Link` to another process. Replies can be lost, so an attempt can have a timeout."""

    @abstractmethod
    def submit(
        self, request: Request[R], write_id: WriteId | None, timeout_s: float, on_done: OnDone[R]
    ) -> Cancel:
        """Start one attempt at a request, following the convention in `submission`."""

    async def send(
        self, request: Request[R], write_id: WriteId | None = None, timeout_s: float = math.inf
    ) -> R:
        """Submit a request and wait for the reply."""
        return await await_submission(partial(self.submit, request, write_id, timeout_s))

    @abstractmethod
    def start_blocking_pull(
        self, request: PullBundle, timeout_s: float
    ) -> Callable[[], bool] | None:
        """Send a pull from the calling thread, bypassing the event loop; see `blocking`.

        Return None if that is not possible now. Otherwise return a function that waits for the
        reply, and returns whether `request.into` was filled. Both calls may raise `OSError`.
        """


def replica_urls(url: str) -> list[str]:
    """Split a shard's URL into its replicas' URLs. A replicated shard's has the form `a|b`."""
    return [replica.strip() for replica in url.split("|")]
