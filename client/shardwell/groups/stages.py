"""Remote calls to stages: parts of a model, such as its dense layers, that run on another rank.

A call and its reply are both group messages, made of a JSON header and named arrays.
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

_CALL_MESSAGE_TYPE = "stage-call"
# The version of the call format. A call's `id` and `version`, and a reply's `id` and `error`, must
# stay the same in every version, so that a mismatch can be reported.
_VERSION = 1


@dataclass
class StageProfile:
    """A worker's `calls` and `seconds` by stage, and cProfile's `report`, by cumulative time."""

    calls: dict[str, int] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)
    report: str = ""


class RemoteWorker:
    """A trainer's handle to the worker at one rank. It makes one call at a time."""

    def __init__(self, group: Group, rank: int) -> None:
        self._group = group
        self._rank = rank
        self._lock = asyncio.Lock()

    async def call(self, stage: str, /, **arrays: ArrayLike) -> dict[str, NDArray[Any]]:
        """Run a stage on the worker, and return its output arrays."""
        return (await self._request({"do": "call", "stage": stage}, arrays))[1].arrays

    async def start_profiler(self) -> None:
        """Start profiling the worker's stages."""
        await self._request({"do": "start_profiler"}, {})

    async def stop_profiler(self) -> StageProfile:
        """Stop profiling, and return the `calls` and `seconds` by stage, and a `report`."""
        return StageProfile(**(await self._request({"do": "stop_profiler"}, {}))[0]["profile"])

    async def stop(self) -> None:
        """Ask the worker to stop, after it has answered the calls that it has received."""
        await self._request({"do": "stop"}, {})

    async def _request(
        self, header: dict[str, Any], arrays: Mapping[str, ArrayLike]
    ) -> tuple[dict[str, Any], Message]:
        group, header = self._group, header | {"id": secrets.token_hex(8), "version": _VERSION}
        async with self._lock:
            await group.send(self._rank, _CALL_MESSAGE_TYPE, orjson.dumps(header), arrays=arrays)
            reply: dict[str, Any] = {}
            while reply.get("id") != header["id"]:  # skip replies to cancelled calls
                message = await group.receive(_reply_message_type(self._rank), watch=[self._rank])
                reply = orjson.loads(message.data)
        if "error" in reply:
            raise GroupError(f"the worker at rank {self._rank}: {reply['error']}", "stage_failed")
        return reply, message


class StageServer:
    """Runs stages for other ranks, one call at a time."""

    def __init__(self, group: Group, stages: Mapping[str, Stage]) -> None:
        self._group = group
        self._stages = stages
        self._profiling: tuple[cProfile.Profile, StageProfile] | None = None

    async def serve(self, stops: int) -> None:
        """Answer calls until `stops` different ranks have asked this worker to stop."""
        stopped: set[int] = set()
        while len(stopped) < stops:
            message = await self._group.receive(_CALL_MESSAGE_TYPE, watch=[], timeout_s=math.inf)
            header = orjson.loads(message.data)
            try:
                if (version := header.get("version")) != _VERSION:
                    raise InvalidInputError(
                        f"it takes calls of version {_VERSION}, not {version}: use one release"
                    )
                if header["do"] == "stop":
                    stopped.add(message.sender)
                await self._send_reply(message.sender, *await self._handle(header, message))
            except InvalidInputError as error:
                await self._send_reply(
                    message.sender, {"id": header["id"], "error": str(error)}, {}
                )

    async def _send_reply(
        self, to: int, header: dict[str, Any], arrays: Mapping[str, ArrayLike]
    ) -> None:
        try:
            await self._group.send(
                to, _reply_message_type(self._group.rank), orjson.dumps(header), arrays=arrays
            )
        except ShardwellError as error:
            if error.code not in ("member_left", "member_lost"):  # a caller that is gone is fine
                raise

    async def _handle(
        self, header: dict[str, Any], message: Message
    ) -> tuple[dict[str, Any], Mapping[str, ArrayLike]]:
        reply = {"id": header["id"]}
        match header["do"]:
            case "call":
                return reply, await in_thread(self._run, header["stage"], message.arrays)
            case "start_profiler":
                self._profiling = cProfile.Profile(), StageProfile()
            case "stop_profiler":
                reply["profile"] = self._finish_profile()
        return reply, {}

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


def _reply_message_type(worker: int) -> str:
    return f"stage-answer-{worker}"
