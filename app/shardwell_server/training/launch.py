"""The processes of `shardwell train`: its shards, its other trainers, and those of the reload."""

import asyncio
import tempfile
from collections.abc import Coroutine, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import uvloop
from rich.console import Console

import shardwell as sw
from shardwell.runtime.threads import in_thread
from shardwell_server.launcher import Process, children, local_cluster
from shardwell_server.training.job import Data, Job, Plan, Report
from shardwell_server.training.recipe import is_run
from shardwell_server.training.trainer import Settings

R = TypeVar("R")
_FIRST_CONTACT_S = 30  # so that a wrong URL is not waited for as a moved shard is
_GRACE_S = 5  # for this trainer to meet the error that ended another, which says more


def launch(
    data: Data,
    settings: Settings,
    plan: Plan,
    console: Console,
    *,
    target: str | Sequence[str] | None,
    shards: int,
    store: str | None,
    others: Sequence[Sequence[str]],
) -> Report:
    """Without a `target` it starts `shards`. The reload needs to know the `store`.

    `others` are the arguments of the other trainers that it is to start.
    """
    with ExitStack() as cleanup:
        if target is None and store is None:
            store = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shardwell-"))
        with ExitStack() as first:
            own: list[Process] = []
            if target is None:
                console.print(f"starting {shards} shards (the first time takes longer)")
                cluster = first.enter_context(local_cluster(shards, store))
                target, own = cluster.urls, cluster.processes
            elif plan.rank == 0:
                uvloop.run(_reach(target, min(plan.deadline_s, _FIRST_CONTACT_S)))
            if plan.resume and not plan.is_named:
                latest = uvloop.run(_unless_one_fails(_latest(target, plan.deadline_s), own))
                settings = replace(settings, name=latest or settings.name)
            url = target if isinstance(target, str) else ",".join(target)
            commands = [[*each, f"--url={url}", f"--name={settings.name}"] for each in others]
            started = first.enter_context(children(commands))
            job = Job(data, settings, plan, console)
            report = uvloop.run(_unless_one_fails(job.train(target), own, started))
        if report.checkpoint is not None and plan.rank == 0:
            own = []
            if store is not None:
                cluster = cleanup.enter_context(
                    local_cluster(2 if report.shards == 3 else 3, store)
                )
                target, own = cluster.urls, cluster.processes
            uvloop.run(_unless_one_fails(job.reload(target), own))
    return report


async def _reach(target: str | Sequence[str], deadline_s: float) -> None:
    async with sw.connect(target, deadline_s=deadline_s):
        pass


async def _latest(target: str | Sequence[str], deadline_s: float) -> str | None:
    async with sw.connect(target, deadline_s=deadline_s) as ps:
        runs = [each.name for each in await ps.checkpoints() if is_run(each)]
    return runs[-1] if runs else None


async def _unless_one_fails(
    work: Coroutine[Any, Any, R], shards: Sequence[Process], trainers: Sequence[Process] = ()
) -> R:
    """A process that was started here does not come back, so it is not waited for."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=0.5))[0]:
            if ended := [shard for shard, each in enumerate(shards) if each.poll() is not None]:
                raise sw.UnavailableError(f"the processes of shards {ended} have ended")
            failed = [rank for rank, each in enumerate(trainers, 1) if each.poll()]
            if failed and not (await asyncio.wait([task], timeout=_GRACE_S))[0]:
                raise sw.GroupError(f"the trainers of ranks {failed} have failed")
    finally:
        task.cancel()
        await asyncio.wait([task])
    result = task.result()
    for each in trainers:  # they are still leaving the group
        await in_thread(each.wait)
    return result
