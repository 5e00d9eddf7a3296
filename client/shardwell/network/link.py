"""The narrow interface to one shard: one attempt at one request."""

from collections.abc import Callable
from typing import Protocol

from shardwell.protocol.bundles import PullBundle
from shardwell.protocol.errors import ShardwellError, UnavailableError
from shardwell.protocol.requests import R, Request, WriteId

NO_REPLY_IN_TIME = "no reply in time"


class NoReplyError(UnavailableError):
    """The attempt got no answer. Unless `sent` is false, the shard may have acted on it."""

    sent = True


class NotSentError(NoReplyError):
    sent = False


class Link(Protocol):
    url: str
    bytes_sent: int  # of bodies
    bytes_received: int
    lossy: bool  # whether an answer can fail to arrive, so that waiting needs a limit

    async def send(self, request: Request[R], write_id: WriteId | None = None) -> R: ...

    def start(
        self,
        request: Request[R],
        write_id: WriteId | None,
        timeout_s: float,
        on_end: Callable[[R | ShardwellError], None],
    ) -> Callable[[], None] | None:
        """As `send`, with no task. It gives a way to give up, or None if it cannot send at once."""

    def pull_here(self, request: PullBundle, timeout_s: float) -> Callable[[], bool] | None:
        """Send it from a thread that has no event loop, if that can be done.

        It gives a call that waits, and says whether the rows came. Both may raise OSError.
        """

    async def close(self) -> None: ...


def replica_urls(url: str) -> list[str]:
    """A shard's URL is that of its one process, or its two replicas' with a bar between them."""
    return [each.strip() for each in url.split("|")]
