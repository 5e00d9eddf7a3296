"""The one way in which blocking work leaves the event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

R = TypeVar("R")
Args = TypeVarTuple("Args")

# Copying this much takes about a millisecond; going to a thread and back, half of one.
INLINE_BYTES_MAX = 4 << 20


async def in_thread(function: Callable[[*Args], R], *args: *Args) -> R:
    """Run `function` in a thread."""
    return await uninterrupted(asyncio.get_running_loop().run_in_executor(None, function, *args))


async def uninterrupted(work: Awaitable[R]) -> R:
    """A cancelled caller waits for the work to end, and so keeps its locks."""
    future = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # marks a failure as seen
        raise


async def by_size(work_bytes: int, function: Callable[[*Args], R], *args: *Args) -> R:
    """Run small work at once and large work in a thread. Its size is that of as slow a copy."""
    if work_bytes <= INLINE_BYTES_MAX:
        return function(*args)
    return await in_thread(function, *args)
