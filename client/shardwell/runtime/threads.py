"""Moves blocking work off the event loop, and splits large kernel calls across threads."""

import asyncio
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple

R = TypeVar("R")
Args = TypeVarTuple("Args")

# `work_bytes` estimates the cost of some work as the size of a memory copy that takes equally long,
# at about 6 MB per millisecond. On one core a thread only keeps the event loop responsive. On
# several it also runs in parallel with other requests, so it pays off for smaller work.
_INLINE_BYTES_MAX = 16 << 20
_INLINE_BYTES_MAX_MULTICORE = 4 << 20
_PART_BYTES_MIN = 2 << 20

_threads = 1
_inline_bytes_max = _INLINE_BYTES_MAX
_kernel_pool = ThreadPoolExecutor(1)


async def in_thread(function: Callable[[*Args], R], *args: *Args) -> R:
    """Run `function` in a thread. Cancellation is deferred until it ends, as in
    `run_to_completion`.

    The thread holds no reference to the function or its arguments once this returns, so large
    arrays are freed promptly.
    """
    loop, work = asyncio.get_running_loop(), [lambda: function(*args)]
    return await run_to_completion(loop.run_in_executor(None, lambda: work.pop()()))


async def run_to_completion(work: Awaitable[R]) -> R:
    """Await `work`, deferring any cancellation of the caller until the work has ended.

    The caller therefore holds its locks for as long as the work runs.
    """
    future = asyncio.ensure_future(work)
    if future.done():
        return future.result()
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # prevents the "exception was never retrieved" warning
        raise


def start_eagerly(work: Coroutine[Any, Any, R]) -> asyncio.Future[R]:
    """Start a coroutine eagerly, and create a task for it only if it suspends.

    Until it first suspends, the coroutine runs in the caller's task, so that part of it must not
    use `asyncio.timeout`.
    """
    try:
        awaited = work.send(None)
    except StopIteration as end:
        future = asyncio.get_running_loop().create_future()
        future.set_result(end.value)
        return future
    return asyncio.ensure_future(resume(work, awaited))


async def resume(work: Coroutine[Any, Any, R], awaited: object) -> R:
    """Finish a coroutine that was started with `send(None)` and has yielded `awaited`."""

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
    del awaited  # otherwise this frame would keep that future's result alive until the end
    return await relaying


async def run_by_size(work_bytes: int, function: Callable[[*Args], R], *args: *Args) -> R:
    """Run `function` on the event loop if `work_bytes` is small, and otherwise in a thread."""
    return function(*args) if work_bytes <= _inline_bytes_max else await in_thread(function, *args)


def runs_inline(work_bytes: int) -> bool:
    """Return whether this much work is short enough to run on the event loop."""
    return work_bytes <= _inline_bytes_max


def use_threads(count: int) -> None:
    """Set how many threads `run_in_parallel` may use, for the whole process."""
    global _threads, _kernel_pool, _inline_bytes_max
    _inline_bytes_max = _INLINE_BYTES_MAX if count == 1 else _INLINE_BYTES_MAX_MULTICORE
    _threads, _kernel_pool = count, ThreadPoolExecutor(max(1, count - 1), "kernels")


def run_in_parallel(items: int, work_bytes: int, work: Callable[..., R], *args: object) -> list[R]:
    """Split `range(items)` into parts, and call `work(start, stop, *args)` on them in parallel.

    The items must be independent of each other. Return the parts' results, in order.
    """
    if _threads == 1 or (count := min(_threads, work_bytes // _PART_BYTES_MIN)) < 2:
        return [work(0, items, *args)]
    first, *rest = ((items * n // count, items * (n + 1) // count) for n in range(count))
    futures = [_kernel_pool.submit(work, *part, *args) for part in rest]
    try:
        return [work(*first, *args), *(future.result() for future in futures)]
    finally:
        wait(futures)
