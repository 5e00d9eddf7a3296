"""`train`: a click model from a file, on real shards."""

import secrets
import signal
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from shardwell_server.cli.common import Json, Namespace, notes, print_json, results, target
from shardwell_server.cli.data import (
    Categorical,
    Data,
    Flags,
    Form,
    Ignore,
    Label,
    Lists,
    MoreData,
    Numeric,
    Slots,
    files_in,
)

if TYPE_CHECKING:
    from shardwell_server.training.job import Report

_Precision = Literal["float32", "float16", "bfloat16"]
# How long a silent trainer counts as alive. Those that are started here are watched anyway.
_LEASE_S, _WATCHED_LEASE_S = 30, 180


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """All the files that follow --test are held out, as when a shell has expanded a glob."""
        marked = list[str]()
        for word in args:
            follows_test = marked[-2:-1] == ["--test"] or "".join(marked[-1:]).startswith("--test=")
            marked += ["--test", word] if follows_test and not word.startswith("-") else [word]
        return super().parse_args(ctx, marked)


def train(
    context: typer.Context,
    data: Data = None,
    more_data: MoreData = None,
    test: Annotated[
        list[Path] | None, typer.Option(help="Files to score, in place of the last fifth.")
    ] = None,
    format: Form = None,
    slots: Slots = None,
    label: Label = None,
    numeric: Numeric = None,
    categorical: Categorical = None,
    ignore: Ignore = None,
    lists: Lists = None,
    url: Annotated[str | None, typer.Option(help="A cluster to use in place of a new one.")] = None,
    namespace: Namespace = "",
    deadline: Annotated[
        float,
        typer.Option(
            min=0.001, envvar="SHARDWELL_DEADLINE", help="Seconds to wait for a shard that is away."
        ),
    ] = 600,
    shards: Annotated[int, typer.Option(min=1, max=256, help="Shards to start.")] = 2,
    checkpoints: Annotated[
        str | None,
        typer.Option(help="Where to keep the model; with --url, the cluster's own store."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(help="Of the checkpoint and its tables.", show_default="new for each run"),
    ] = None,
    origin: Annotated[
        str | None, typer.Option("--from", help="A checkpoint whose model is to be trained on.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint --name, or the latest run.")
    ] = False,
    save_steps: Annotated[
        int, typer.Option(min=0, help="Steps between saves; 0 saves only at the end.")
    ] = 10_000,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training rows.")] = 3,
    batch: Annotated[int, typer.Option(min=1, help="Examples per step, of all trainers.")] = 256,
    factors: Annotated[int, typer.Option(min=0, max=1024, help="Factors per id.")] = 8,
    lr: Annotated[
        float | None,
        typer.Option(
            min=1e-9, help="AdaGrad's learning rate.", show_default="0.28 / sqrt(ids per row)"
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, help="For first weights and shuffling.")
    ] = 0,
    dtype: Annotated[_Precision, typer.Option(help="How embeddings are stored.")] = "float32",
    transfer: Annotated[_Precision, typer.Option(help="How they travel.")] = "float32",
    trainers: Annotated[int, typer.Option(min=1, max=4096, help="Trainer processes.")] = 1,
    mode: Annotated[
        Literal["sync", "half-async", "async", "geo"], typer.Option(help="How they share updates.")
    ] = "sync",
    rank: Annotated[
        int | None,
        typer.Option(min=0, help="Be only this trainer. All need the same --url and --name."),
    ] = None,
    geo_steps: Annotated[
        int | None, typer.Option(min=1, help="Steps between geo rounds.", show_default="40")
    ] = None,
    geo_deltas: Annotated[
        Literal["auto", "mean", "sum"] | None,
        typer.Option(help="Over trainers.", show_default="auto"),
    ] = None,
    launched: Annotated[str | None, typer.Option(hidden=True, help="Into this group.")] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Show the time in read, pull, compute and push.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train a factorization machine on the first 80% of the rows, and score the last 20%."""
    from shardwell_server.launcher import stop_with_parent
    from shardwell_server.training import job
    from shardwell_server.training.launch import launch
    from shardwell_server.training.synthetic import SyntheticLog
    from shardwell_server.training.trainer import Settings

    if origin and not ((url or checkpoints) and (name or not resume)):
        raise typer.BadParameter("--from needs --checkpoints or --url, and with --resume a --name")
    if resume and not (url or checkpoints):
        raise typer.BadParameter("--resume needs the --checkpoints or the --url of the run")
    if rank is not None and not (url and name and rank < trainers):
        raise typer.BadParameter("--rank needs --url, --name and a larger --trainers")
    if geo_deltas and mode != "geo":
        raise typer.BadParameter("--geo-deltas needs --mode geo")
    if test and not (data or more_data):
        raise typer.BadParameter("give --data too: every file that follows --test is held out")
    if launched:
        notes.quiet = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # it has started nothing to clean up
        stop_with_parent()
    if has_files := bool(data or more_data):
        files, tested = files_in(data, more_data), files_in(test) if test else {}
        if both := {*map(Path.resolve, files)} & {*map(Path.resolve, tested)}:
            raise typer.BadParameter(f"{min(both)} is among the files of both --data and --test")
        flags = Flags(format, slots, label, numeric, categorical, ignore, lists)
        source = job.Data(partial(flags.open, {**files, **tested}), len(tested))
    else:
        notes.print("no --data was given, so this is a seeded synthetic click log")
        source = job.Data(lambda _: SyntheticLog(seed))

    # A new group where possible: a killed run's ranks count as alive for a while.
    group = launched or (name if name and rank is not None else f"train-{secrets.token_hex(8)}")
    save_steps = save_steps if url or checkpoints else 0  # a temporary store resumes nothing
    sources = {each: context.get_parameter_source(each) for each in context.params}
    plan = job.Plan(
        group=group,
        rank=rank or 0,
        resume=resume,
        is_named=bool(name),
        origin=origin,
        given={each for each, found in sources.items() if found and found.name != "DEFAULT"},
        save_steps=save_steps,
        deadline_s=deadline,
        lease_s=_WATCHED_LEASE_S if launched or rank is None else _LEASE_S,
    )
    name = name or f"fm-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    given = {"steps_per_round": geo_steps if mode == "geo" else None, "deltas": geo_deltas}
    geo: Any = {option: value for option, value in given.items() if value is not None}
    settings = Settings(
        name, epochs, batch, factors, lr, seed, trainers, mode, geo, dtype, transfer
    )
    others = [
        [*sys.argv[1:], f"--rank={other}", f"--launched={group}", f"--save-steps={save_steps}"]
        for other in range(1, trainers if rank is None else 1)
    ]
    cluster = target(url) if url else None
    report = launch(
        source,
        settings,
        plan,
        notes,
        target=cluster,
        shards=shards,
        store=checkpoints,
        others=others,
    )
    if not (url or checkpoints):
        report.checkpoint = None
        notes.print("the checkpoint was temporary: --checkpoints DIR keeps it")
    if as_json:
        print_json(asdict(report) | {"synthetic": not has_files})
    else:
        _show(report, profile)


def _show(report: "Report", profile: bool) -> None:
    from shardwell_server.training.job import auc_text

    results.print(f"held-out AUC on {report.shards} shards: {auc_text(report.auc)}")
    if count := report.shards_after_reload:
        results.print(f"reloaded into {count} shards: {auc_text(report.auc_after_reload)}")
    results.print(f"{report.examples_per_second:,} examples per second")
    if profile:
        for phase, seconds in report.profile.items():
            share = seconds / sum(report.profile.values())
            results.print(f"{phase:>8} {seconds:8.2f} s {share:4.0%}")
