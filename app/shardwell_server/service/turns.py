"""Limits how many long reads, and how many calls to the checkpoint store, run at once.

Each takes a thread and pages of memory, and a digest also keeps a snapshot. Most outlast the
request that polls for them, so the budget for requests in flight cannot limit them.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from shardwell.protocol import admin_requests, requests, shard_requests
from shardwell.protocol.errors import UnavailableError
from shardwell_server.service.context import RequestContext
from shardwell_server.service.in_flight import WAIT_MAX_S
from shardwell_server.shard.dedup import POLL_S

HandlerFunction = Callable[[Any, RequestContext], Awaitable[Any]]


class _Turns(NamedTuple):
    """A polling client sees `still_running` during the wait, and so keeps trying after `busy`."""

    at_once: int
    wait_max_s: float = WAIT_MAX_S


# Each kind has its own limit, so that a store which hangs holds up no read of rows.
_TURNS: dict[type, _Turns] = {
    requests.Scan: _Turns(2),
    requests.Changes: _Turns(2),
    requests.DescribeRows: _Turns(2),
    shard_requests.DigestPart: _Turns(1),
    requests.VerifyCheckpoint: _Turns(1),
    requests.GetCheckpoint: _Turns(2),
    requests.ListCheckpoints: _Turns(2),
    requests.ListReleases: _Turns(2),
    requests.ReadAttachment: _Turns(4),
    admin_requests.ListChannels: _Turns(2),
    admin_requests.ReadManifest: _Turns(2),
    admin_requests.ReadSavedFile: _Turns(4),
    requests.Attach: _Turns(4, 2 * POLL_S),  # a short wait, because it holds its body meanwhile
}
# These kinds take their turns in a `PolledReads`.
SEARCHES_AT_ONCE, SAMPLES_AT_ONCE, CHANGE_LISTS_AT_ONCE = 4, 4, 2
THREADS_MAX = (
    sum(turns.at_once for turns in _TURNS.values())
    + SEARCHES_AT_ONCE
    + SAMPLES_AT_ONCE
    + CHANGE_LISTS_AT_ONCE
)


def in_turns(kind: type, handle: HandlerFunction) -> HandlerFunction:
    """Return `handle`, limited to the number of requests of this class that may run at once."""
    if (turns := _TURNS.get(kind)) is None:
        return handle
    free_turns = asyncio.Semaphore(turns.at_once)

    async def handle_in_turn(request: object, context: RequestContext) -> object:
        try:
            async with asyncio.timeout(turns.wait_max_s):
                await free_turns.acquire()
        except TimeoutError:
            detail = f"the shard runs {turns.at_once} such requests at once, and others are ahead"
            raise UnavailableError(detail, "busy") from None
        try:
            return await handle(request, context)
        finally:
            free_turns.release()

    return handle_in_turn
