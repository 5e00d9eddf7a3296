"""Parts of a model that run on another rank, such as the dense half on an accelerator.

A call is a message with a JSON head and named arrays, and so is its answer.
"""

import asyncio
import cProfile
import io
import math
import pstats
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson
from numpy.typing import ArrayLike, NDArray

from shardwell.groups.group import Group, Message
from shardwell.protocol.errors import GroupError, InvalidInputError, ShardwellError
from shardwell.runtime.threads import in_thread

Stage = Callable[..., Mapping[str, ArrayLike]]

_CALLS = "stage-call"
_VERSION = 1  # of a call. Its `id` and `version`, and an answer's `id` and `error`, never change


@dataclass
class StageProfile:
    """`calls` and `seconds` are by stage; `report` is cProfile's, by cumulative time."""

    calls: dict[str, int] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)
    report: str = ""


class RemoteWorker:
    """A trainer's handle to the worker at one rank. Its calls take turns."""

    def __init__(self, group: Group, rank: int) -> None:
        self._group = group
        self._rank = rank
        self._turn = asyncio.Lock()

    async def call(self, stage: str, /, **arrays: ArrayLike) -> dict[str, NDArray[Any]]:
        """Run a stage there, and return its arrays."""
        return (await self._ask({"do": "call", "stage": stage}, arrays))[1].arrays

    async def start_profiler(self) -> None:
        """Have the worker profile its stages."""
        await self._ask({"do": "start_profiler"}, {})

    async def stop_profiler(self) -> StageProfile:
        """Their `calls` and `seconds` since then, and a `report`."""
        return StageProfile(**(await self._ask({"do": "stop_profiler"}, {}))[0]["profile"])

    async def stop(self) -> None:
        """The worker first answers the calls that it already has."""
        await self._ask({"do": "stop"}, {})

    async def _ask(
        self, head: dict[str, Any], arrays: Mapping[str, ArrayLike]
    ) -> tuple[dict[str, Any], Message]:
        group, head = self._group, head | {"id": secrets.token_hex(8), "version": _VERSION}
        async with self._turn:
            await group.send(self._rank, _CALLS, orjson.dumps(head), arrays=arrays)
            answer: dict[str, Any] = {}
            while answer.get("id") != head["id"]:  # an earlier call may have been cancelled
                message = await group.receive(_answers(self._rank), watch=[self._rank])
                answer = orjson.loads(message.data)
        if "error" in answer:
            raise GroupError(f"the worker at rank {self._rank}: {answer['error']}", "stage_failed")
        return answer, message


class StageServer:
    def __init__(self, group: Group, stages: Mapping[str, Stage]) -> None:
        self._group = group
        self._stages = stages
        self._profiling: tuple[cProfile.Profile, StageProfile] | None = None

    async def serve(self, stops: int) -> None:
        stopped: set[int] = set()
        while len(stopped) < stops:
            message = await self._group.receive(_CALLS, watch=[], timeout_s=math.inf)
            head = orjson.loads(message.data)
            try:
                if (version := head.get("version")) != _VERSION:
                    raise InvalidInputError(
                        f"it takes calls of version {_VERSION}, not {version}: use one release"
                    )
                if head["do"] == "stop":
                    stopped.add(message.sender)
                await self._answer(message.sender, *await self._handle(head, message))
            except InvalidInputError as error:
                await self._answer(message.sender, {"id": head["id"], "error": str(error)}, {})

    async def _answer(self, to: int, head: dict[str, Any], arrays: Mapping[str, ArrayLike]) -> None:
        try:
            await self._group.send(
                to, _answers(self._group.rank), orjson.dumps(head), arrays=arrays
            )
        except ShardwellError as error:
            if error.code not in ("member_left", "member_lost"):  # then nobody waits for it
                raise

    async def _handle(
        self, head: dict[str, Any], message: Message
    ) -> tuple[dict[str, Any], Mapping[str, ArrayLike]]:
        answer = {"id": head["id"]}
        match head["do"]:
            case "call":
                return answer, await in_thread(self._run, head["stage"], message.arrays)
            case "start_profiler":
                self._profiling = cProfile.Profile(), StageProfile()
            case "stop_profiler":
                answer["profile"] = self._finish_profile()
        return answer, {}

    def _run(self, name: str, arrays: dict[str, NDArray[Any]]) -> Mapping[str, ArrayLike]:
        if name not in self._stages:
            raise InvalidInputError(f"it has no stage {name!r}, only {list(self._stages)}")
        stage, start = self._stages[name], time.perf_counter()
        try:
            if self._profiling is None:
                return dict(stage(**arrays))
            profiler, profile = self._profiling
            outputs = dict(profiler.runcall(stage, **arrays))
        except Exception as error:
            raise InvalidInputError(f"stage {name!r} raised {error!r}") from error
        profile.calls[name] += 1
        profile.seconds[name] = profile.seconds.get(name, 0) + time.perf_counter() - start
        return outputs

    def _finish_profile(self) -> dict[str, Any]:
        if self._profiling is None:
            raise InvalidInputError("its profiler was not started")
        (profiler, profile), self._profiling = self._profiling, None
        if profile.calls:
            text = io.StringIO()
            pstats.Stats(profiler, stream=text).sort_stats("cumulative").print_stats(30)
            profile.report = text.getvalue()
        return vars(profile)


def _answers(worker: int) -> str:
    return f"stage-answer-{worker}"
