"""How blocking work leaves the event loop, and how a large kernel call is shared out."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

R = TypeVar("R")
Args = TypeVarTuple("Args")

# Work is sized as a copy that takes as long: 6 MB to the millisecond. With one core, a thread only
# keeps the loop responsive; with more, it also lets other requests go on meanwhile.
_INLINE_BYTES_MAX, _INLINE_BYTES_MAX_WITH_CORES = 16 << 20, 4 << 20
_PART_BYTES_MIN = 2 << 20

_threads = 1
_helpers = ThreadPoolExecutor(1)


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
    """Run small work at once and large work in a thread."""
    return function(*args) if is_small(work_bytes) else await in_thread(function, *args)


def is_small(work_bytes: int) -> bool:
    return work_bytes <= (_INLINE_BYTES_MAX if _threads == 1 else _INLINE_BYTES_MAX_WITH_CORES)


def use_threads(count: int) -> None:
    """How many threads of this process `in_parts` may keep busy."""
    global _threads, _helpers
    _threads, _helpers = count, ThreadPoolExecutor(max(1, count - 1), "kernels")


def in_parts(items: int, item_bytes: int, work: Callable[[slice], R]) -> list[R]:
    """Run `work` on runs of the items side by side. No item's outcome may depend on another's."""
    count = min(_threads, items * item_bytes // _PART_BYTES_MIN)
    if count < 2:
        return [work(slice(None))]
    own, *rest = (slice(items * n // count, items * (n + 1) // count) for n in range(count))
    others = [_helpers.submit(work, part) for part in rest]
    try:
        return [work(own), *(each.result() for each in others)]
    finally:
        wait(others)
