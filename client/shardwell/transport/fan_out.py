"""Calls many shards concurrently, and collects their replies and failures."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from shardwell.protocol.errors import RELOCATED_CODES, PartialWriteError, ShardwellError
from shardwell.protocol.requests import Request, Write
from shardwell.transport.peer import Peer, RetryingCall
from shardwell.transport.submission import Cancel

T = TypeVar("T")
Failures = dict[int, ShardwellError]  # by shard


async def gather_outcomes(calls: Mapping[int, Awaitable[T]]) -> tuple[dict[int, T], Failures]:
    """Await one call per shard concurrently, and return the replies and the errors by shard.

    A failure does not stop the other calls. Cancelling the caller cancels them all.
    """
    replies: dict[int, T] = {}
    failures: Failures = {}
    if len(calls) == 1:  # a single call needs no task
        ((shard, call),) = calls.items()
        try:
            return {shard: await call}, failures
        except ShardwellError as error:
            return replies, {shard: error}
    outcomes = await asyncio.gather(*calls.values(), return_exceptions=True)
    for shard, outcome in zip(calls, outcomes, strict=True):
        if isinstance(outcome, ShardwellError):
            failures[shard] = outcome
        elif isinstance(outcome, BaseException):
            raise outcome
        else:
            replies[shard] = outcome
    return replies, failures


async def gather_replies(calls: Mapping[int, Awaitable[T]]) -> dict[int, T]:
    """Await all calls and return the replies by shard. If any failed, raise the first's error."""
    replies, failures = await gather_outcomes(calls)
    if failures:
        raise next(iter(failures.values()))
    return replies


class FanOut(Generic[T]):
    """Sends a queue of requests to every shard: shards concurrently, and each queue in order.

    A request is removed from its queue when it succeeds, and a queue stops at its first failure.
    Afterwards the queues therefore hold exactly the requests that did not succeed.

    Usually a shard has one request, whose first attempt succeeds. That case uses only callbacks. A
    task is created for a shard that has several requests, or needs a retry.
    """

    __slots__ = ("_attempts", "_attempts_done", "_loop", "_queues", "_started", "_tasks", "replies")

    def __init__(self, queues: Mapping[int, list[Request[T]]]) -> None:
        self.replies: list[T] = []  # in order of arrival
        self._queues = queues
        self._loop = asyncio.get_running_loop()
        self._started = self._loop.time()
        self._attempts: dict[int, tuple[RetryingCall[T], Cancel]] = {}  # first attempts in flight
        self._attempts_done: asyncio.Future[None] = self._loop.create_future()
        self._tasks: dict[int, asyncio.Task[None]] = {}

    async def run(self, peers: Sequence[Peer]) -> Failures:
        """Send the queues, and return the error of every shard that did not finish its queue."""
        try:
            for shard, queue in self._queues.items():
                peer = peers[shard]
                call, on_done = RetryingCall(peer, queue[0]), partial(self._on_done, shard, peer)
                if len(queue) == 1 and (cancel := call.submit_first_attempt(on_done)):
                    self._attempts[shard] = call, cancel
                elif len(self._queues) == 1:
                    return (await gather_outcomes({shard: self._send_queue(shard, peer, call)}))[1]
                else:
                    self._start_task(shard, peer, call)
            if self._attempts:
                await self._attempts_done
            return (
                dict(sorted((await gather_outcomes(self._tasks))[1].items())) if self._tasks else {}
            )
        except BaseException:
            await self._cancel_all()
            raise

    def _on_done(self, shard: int, peer: Peer, outcome: T | Exception) -> None:
        call, _ = self._attempts.pop(shard)
        if isinstance(outcome, Exception):
            self._start_task(shard, peer, call, outcome)
        else:
            call.close()
            self._queues[shard].clear()
            self.replies.append(outcome)
        if not self._attempts and not self._attempts_done.done():
            self._attempts_done.set_result(None)

    def _start_task(
        self, shard: int, peer: Peer, call: RetryingCall[T], first_error: Exception | None = None
    ) -> None:
        task = self._loop.create_task(self._send_queue(shard, peer, call, first_error))
        task.add_done_callback(lambda _: call.close())  # in case it is cancelled before it starts
        self._tasks[shard] = task

    async def _send_queue(
        self, shard: int, peer: Peer, call: RetryingCall[T], first_error: Exception | None = None
    ) -> None:
        """Send a shard's requests in order. `call` is for the first, and may have failed once."""
        queue = self._queues[shard]
        requests, elapsed_s = list(queue), self._loop.time() - self._started
        for succeeded, request in enumerate(requests):
            try:
                reply = await (
                    peer.call(request) if succeeded else call.run(first_error, elapsed_s)
                )
            except ShardwellError as error:
                if (
                    not succeeded
                    or not isinstance(requests[0], Write)
                    or error.code in RELOCATED_CODES
                ):
                    raise
                raise _partial_write_error(succeeded, requests, error) from error
            self.replies.append(reply)
            del queue[0]

    async def _cancel_all(self) -> None:
        while self._attempts:
            _, (call, cancel) = self._attempts.popitem()
            cancel()
            call.close()
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)


def _partial_write_error(
    succeeded: int, requests: list[Request[Any]], cause: ShardwellError
) -> PartialWriteError:
    writes = sum(isinstance(request, Write) for request in requests)
    detail = f"{cause}, after {min(succeeded, writes)} of its {writes} requests were applied"
    return PartialWriteError(detail, None, cause.shard, cause.url)
