"""Calls to many shards at once, and what it means when only some succeed."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from shardwell.network.peer import Call, Peer
from shardwell.protocol.errors import MOVED, PartialWriteError, ShardwellError
from shardwell.protocol.requests import Request, Write

T = TypeVar("T")
Failures = dict[int, ShardwellError]


async def settle(calls: Mapping[int, Awaitable[T]]) -> tuple[dict[int, T], Failures]:
    """Run one call per shard to its end, concurrently. Cancelling ends them all."""
    answered: dict[int, T] = {}
    failed: Failures = {}
    if len(calls) == 1:  # which needs no task
        ((shard, call),) = calls.items()
        try:
            return {shard: await call}, failed
        except ShardwellError as error:
            return answered, {shard: error}
    outcomes = await asyncio.gather(*calls.values(), return_exceptions=True)
    for shard, outcome in zip(calls, outcomes, strict=True):
        if isinstance(outcome, ShardwellError):
            failed[shard] = outcome
        elif isinstance(outcome, BaseException):
            raise outcome
        else:
            answered[shard] = outcome
    return answered, failed


async def read_all(calls: Mapping[int, Awaitable[T]]) -> dict[int, T]:
    answered, failed = await settle(calls)
    if failed:
        raise next(iter(failed.values()))
    return answered


def write_error(applied: list[int], failed: Failures) -> ShardwellError:
    if applied or any(isinstance(each, PartialWriteError) for each in failed.values()):
        return PartialWriteError.of(applied, failed)
    return next(iter(failed.values()))


class FanOut(Generic[T]):
    """Sends each shard its requests, in order. Each that is answered is taken off its list.

    A lone request whose first attempt succeeds needs no task, and all share one future.
    """

    __slots__ = ("_began", "_flying", "_landed", "_loop", "_queues", "_tasks", "replies")

    def __init__(self, queues: Mapping[int, list[Request[T]]]) -> None:
        self.replies: list[T] = []
        self._queues = queues
        self._loop = asyncio.get_running_loop()
        self._flying: dict[int, Call[T]] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}

    async def run(self, peers: Sequence[Peer]) -> Failures:
        self._began, self._landed = self._loop.time(), self._loop.create_future()
        try:
            for shard, queue in self._queues.items():
                peer = peers[shard]
                call = Call(peer, queue[0])
                if len(queue) == 1 and call.start(partial(self._on_end, shard, peer)):
                    self._flying[shard] = call
                elif len(self._queues) == 1:
                    return (await settle({shard: self._go_on(peer, call, queue)}))[1]
                else:
                    self._tasks[shard] = task = asyncio.create_task(self._go_on(peer, call, queue))
                    task.add_done_callback(lambda _, call=call: call.end())  # type: ignore[misc]
            if self._flying:
                await self._landed
            return dict(sorted((await settle(self._tasks))[1].items())) if self._tasks else {}
        except BaseException:
            await self._abandon()
            raise

    def _on_end(self, shard: int, peer: Peer, outcome: T | ShardwellError) -> None:
        call, queue = self._flying.pop(shard), self._queues[shard]
        if isinstance(outcome, ShardwellError):
            retrying = self._go_on(peer, call, queue, outcome, self._loop.time() - self._began)
            self._tasks[shard] = task = self._loop.create_task(retrying)
            task.add_done_callback(lambda _: call.end())  # even if it is cancelled unstarted
        else:
            call.end()
            queue.clear()
            self.replies.append(outcome)
        if not self._flying and not self._landed.done():
            self._landed.set_result(None)

    async def _go_on(
        self,
        peer: Peer,
        call: Call[T],
        queue: list[Request[T]],
        failure: ShardwellError | None = None,
        spent_s: float = 0,
    ) -> None:
        requests = list(queue)
        for done, request in enumerate(requests):
            try:
                finishing = peer.call(request) if done else call.finish(failure, spent_s)
                self.replies.append(await finishing)
            except ShardwellError as error:
                if not done or not isinstance(requests[0], Write) or error.code in MOVED:
                    raise
                raise _stopped_after(done, requests, error) from error
            del queue[0]

    async def _abandon(self) -> None:
        while self._flying:
            _, call = self._flying.popitem()
            assert call.give_up is not None
            call.give_up()
            call.end()
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)


def _stopped_after(
    done: int, requests: list[Request[Any]], cause: ShardwellError
) -> ShardwellError:
    writes = sum(isinstance(each, Write) for each in requests)
    detail = f"{cause}, after {min(done, writes)} of its {writes} requests were applied"
    return PartialWriteError(detail, None, cause.shard, cause.url)
