"""The narrow interface to one shard: one attempt at one request."""

from typing import Protocol

from shardwell.protocol.errors import UnavailableError
from shardwell.protocol.requests import R, Request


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

    async def send(self, request: Request[R]) -> R: ...

    async def close(self) -> None: ...


def replica_urls(url: str) -> list[str]:
    """A shard's URL is that of its one process, or its two replicas' with a bar between them."""
    return [each.strip() for each in url.split("|")]
