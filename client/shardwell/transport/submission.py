"""The calling convention of `submit` methods, and its adapters to and from coroutines.

A `submit` method starts an operation and returns a function that cancels it. Unless cancelled, the
operation calls `on_done` exactly once, with its result or its exception. That call is made on the
event loop, and never before `submit` has returned.

Pulls and pushes use callbacks because a task for every shard's request costs measurably more.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

Cancel = Callable[[], object]
OnDone = Callable[[T | Exception], None]


async def await_submission(submit: Callable[[OnDone[T]], Cancel]) -> T:
    """Call `submit` and wait for its result. Cancelling the caller cancels the operation."""
    future: asyncio.Future[T | Exception] = asyncio.get_running_loop().create_future()

    def on_done(outcome: T | Exception) -> None:
        if not future.cancelled():
            future.set_result(outcome)

    cancel = submit(on_done)
    try:
        outcome = await future
    except BaseException:
        cancel()
        raise
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def submit_task(
    work: Callable[[], Awaitable[T]], on_done: OnDone[T], timeout_s: float = math.inf
) -> Cancel:
    """Run `work` in a new task. If it takes over `timeout_s`, its outcome is a `TimeoutError`."""

    async def run() -> None:
        try:
            async with asyncio.timeout(None if timeout_s == math.inf else timeout_s):
                result = await work()
        except Exception as error:
            on_done(error)
        else:
            on_done(result)

    return asyncio.create_task(run()).cancel
