"""Starts and watches the processes of `shardwell train`: its shards and its other trainers."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import uvloop
from rich.console import Console

import shardwell as sw
from shardwell_jobs.processes import Process, ProcessLauncher
from shardwell_jobs.training.job import DataSource, TrainJob, TrainReport
from shardwell_jobs.training.model_store import (
    STAGING_SUFFIX,
    list_checkpoints,
    list_runs,
    run_name,
)
from shardwell_jobs.training.settings import RunOptions, TrainSettings

Result = TypeVar("Result")
# Shorter than --deadline, which allows for a shard's restart, so that a mistyped URL fails soon.
_FIRST_CONTACT_S = 30
# After another trainer has failed, this one may raise the same error, which says more than an exit
# status does.
_FAILURE_GRACE_S = 5


def run_training(
    launcher: ProcessLauncher,
    data: DataSource,
    settings: TrainSettings,
    options: RunOptions,
    console: Console,
    *,
    target: str | Sequence[str] | None,
    shards: int,
    store: str | None,
    trainer_commands: Sequence[Sequence[str]],
) -> TrainReport:
    """Train on the cluster `target`, or on `shards` new shards, and verify the saved model.

    With a `store`, the model is verified on a new cluster of another size, and otherwise on
    `target`. `trainer_commands` has the arguments of each further trainer process to start.
    """
    with ExitStack() as processes:
        shard_processes: list[Process] = []
        if target is None:
            console.print(f"starting {shards} shards (the first time takes longer)")
            cluster = processes.enter_context(launcher.local_cluster(shards, store))
            target, shard_processes = cluster.urls, cluster.processes
        elif options.rank == 0:
            uvloop.run(_require_reachable(target, min(options.deadline_s, _FIRST_CONTACT_S)))
        if options.resume and "name" not in options.explicit_flags:
            lookup = _latest_run_name(target, options.deadline_s)
            latest = uvloop.run(_supervise(lookup, shard_processes))
            settings = replace(settings, name=latest or settings.name)
        url = target if isinstance(target, str) else ",".join(target)
        shared_flags = [f"--url={url}", f"--name={settings.name}"]
        commands = [[*command, *shared_flags] for command in trainer_commands]
        trainers = processes.enter_context(launcher.child_processes(commands))
        job = TrainJob(data, settings, options, console)
        report = uvloop.run(_supervise(job.train(target), shard_processes, trainers))
    if report.checkpoint is None or options.rank != 0:
        return report
    console.print(f"saved checkpoint {report.checkpoint} in {_describe_store(store)}")
    if store is None:
        uvloop.run(job.verify_reload(target))
    else:
        with launcher.local_cluster(2 if report.shards == 3 else 3, store) as cluster:
            uvloop.run(_supervise(job.verify_reload(cluster.urls), cluster.processes))
    return report


def _describe_store(store: str | None) -> str:
    if store is None:
        return "the cluster's store"
    return store if "://" in store else str(Path(store).expanduser().absolute())


async def _require_reachable(target: str | Sequence[str], deadline_s: float) -> None:
    async with sw.connect(target, deadline_s=deadline_s):
        pass


async def _latest_run_name(target: str | Sequence[str], deadline_s: float) -> str | None:
    async with sw.connect(target, deadline_s=deadline_s) as ps:
        runs = list_runs(await list_checkpoints(ps))
    return run_name(runs[-1]).removesuffix(STAGING_SUFFIX) if runs else None


async def _supervise(
    work: Coroutine[Any, Any, Result], shards: Sequence[Process], trainers: Sequence[Process] = ()
) -> Result:
    """Await `work`, but fail as soon as a child process dies, since nothing will restart it."""
    task = asyncio.create_task(work)
    try:
        while not await _finishes_within(task, 0.5):
            if exited := [n for n, shard in enumerate(shards) if shard.poll() is not None]:
                raise sw.UnavailableError(f"the processes of shards {exited} have ended")
            failed = [rank for rank, trainer in enumerate(trainers, 1) if trainer.poll()]
            if failed and not await _finishes_within(task, _FAILURE_GRACE_S):
                raise sw.GroupError(f"the trainers of ranks {failed} have failed")
    finally:
        task.cancel()
        await asyncio.wait([task])
    result = task.result()
    for trainer in trainers:  # they need the shards until they have left the group
        await asyncio.to_thread(trainer.wait)
    return result


async def _finishes_within(task: asyncio.Task[Any], timeout_s: float) -> bool:
    await asyncio.wait([task], timeout=timeout_s)
    return task.done()
