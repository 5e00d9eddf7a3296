"""How blocking work leaves the event loop, and how a large kernel call is shared out."""

import asyncio
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple

R = TypeVar("R")
Args = TypeVarTuple("Args")

# Work is sized as a copy that takes as long: 6 MB to the millisecond. With one core, a thread only
# keeps the loop responsive; with more, it also lets other requests go on meanwhile.
_INLINE_BYTES_MAX, _INLINE_BYTES_MAX_WITH_CORES = 16 << 20, 4 << 20
_PART_BYTES_MIN = 2 << 20

_threads = 1
_helpers = ThreadPoolExecutor(1)


async def in_thread(function: Callable[[*Args], R], *args: *Args) -> R:
    """Run `function` in a thread, which has let go of it and its arguments when this returns."""
    loop, work = asyncio.get_running_loop(), [lambda: function(*args)]
    return await uninterrupted(loop.run_in_executor(None, lambda: work.pop()()))


async def uninterrupted(work: Awaitable[R]) -> R:
    """A cancelled caller waits for the work to end, and so keeps its locks."""
    future = asyncio.ensure_future(work)
    if future.done():
        return future.result()
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # marks a failure as seen
        raise


def start_now(work: Coroutine[Any, Any, R]) -> asyncio.Future[R]:
    """As `create_task`, but it runs at once, and gets a task only if it has to wait.

    Until it first waits it has no task of its own, so it must not use `asyncio.timeout` there.
    """
    try:
        awaited = work.send(None)
    except StopIteration as end:
        future = asyncio.get_running_loop().create_future()
        future.set_result(end.value)
        return future
    return asyncio.ensure_future(resume(work, awaited))


async def resume(work: Coroutine[Any, Any, R], awaited: object) -> R:
    """Go on with a coroutine that was started by hand, and has yielded `awaited`."""

    @types.coroutine
    def relay(awaited: object) -> Generator[Any, None, R]:
        try:
            while True:
                try:
                    yield awaited
                except BaseException as error:
                    awaited = work.throw(error)
                else:
                    awaited = work.send(None)
        except StopIteration as end:
            result: R = end.value
            return result

    relaying = relay(awaited)
    del awaited  # or its result would last as long as the work
    return await relaying


async def by_size(work_bytes: int, function: Callable[[*Args], R], *args: *Args) -> R:
    """Run small work at once and large work in a thread."""
    inline_bytes_max = _INLINE_BYTES_MAX if _threads == 1 else _INLINE_BYTES_MAX_WITH_CORES
    return function(*args) if work_bytes <= inline_bytes_max else await in_thread(function, *args)


def use_threads(count: int) -> None:
    """How many threads of this process `in_parts` may keep busy."""
    global _threads, _helpers
    _threads, _helpers = count, ThreadPoolExecutor(max(1, count - 1), "kernels")


def in_parts(items: int, work_bytes: int, work: Callable[..., R], *args: object) -> list[R]:
    """Call `work(start, stop, *args)` on runs of the items, side by side.

    No item's outcome may depend on another's.
    """
    if _threads == 1 or (count := min(_threads, work_bytes // _PART_BYTES_MIN)) < 2:
        return [work(0, items, *args)]
    own, *rest = ((items * n // count, items * (n + 1) // count) for n in range(count))
    others = [_helpers.submit(work, *run, *args) for run in rest]
    try:
        return [work(*own, *args), *(each.result() for each in others)]
    finally:
        wait(others)
