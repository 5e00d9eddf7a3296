"""The processes of `shardwell train`: its shards, its other trainers, and those of the reload."""

import asyncio
import tempfile
from collections.abc import Coroutine, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import uvloop
from rich.console import Console

import shardwell as sw
from shardwell.runtime.threads import in_thread
from shardwell_server.launcher import Process, children, local_cluster
from shardwell_server.training import resuming
from shardwell_server.training.features import Split
from shardwell_server.training.job import Job, Plan, Report
from shardwell_server.training.trainer import Settings


def launch(
    split: Split,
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
            if target is None:
                console.print(f"starting {shards} shards (the first time takes longer)")
                target = first.enter_context(local_cluster(shards, store)).urls
            if plan.resume and not plan.is_named:
                settings = replace(settings, name=uvloop.run(_latest(target)) or settings.name)
            url = target if isinstance(target, str) else ",".join(target)
            commands = [[*each, f"--url={url}", f"--name={settings.name}"] for each in others]
            started = first.enter_context(children(commands))
            job = Job(split, settings, plan, console)
            report = uvloop.run(_unless_one_fails(job.train(target), started))
        if report.checkpoint is not None and plan.rank == 0:
            if store is not None:
                count = 2 if report.shards == 3 else 3
                target = cleanup.enter_context(local_cluster(count, store)).urls
            uvloop.run(job.reload(target))
    return report


async def _latest(target: str | Sequence[str]) -> str | None:
    async with sw.connect(target) as ps:
        runs = [each.name for each in await ps.checkpoints() if resuming.is_run(each)]
    return runs[-1] if runs else None


async def _unless_one_fails(work: Coroutine[Any, Any, Report], others: Sequence[Process]) -> Report:
    """A trainer that dies before it has joined the group would otherwise be waited for."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=0.5))[0]:
            if failed := [rank for rank, each in enumerate(others, 1) if each.poll()]:
                raise sw.GroupError(f"the trainers of ranks {failed} have failed")
    finally:
        task.cancel()
        await asyncio.wait([task])
    report = task.result()
    for each in others:  # they are still leaving the group
        await in_thread(each.wait)
    return report
