"""`train`: train a click model from files, on real shards."""

import math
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

from shardwell_jobs.cli.data import (
    CategoricalColumns,
    DataPaths,
    FileFormat,
    IgnoredColumns,
    LabelColumn,
    ListColumns,
    MoreDataPaths,
    NumericColumns,
    ReaderFlags,
    SlotNames,
    expand_paths,
)
from shardwell_jobs.cli.options import (
    DEFAULT_STORE,
    Json,
    Namespace,
    OptionalUrl,
    default_store,
    explicit_flags,
    parse_target,
    print_json,
    process_launcher,
    stderr_console,
    stdout_console,
)

if TYPE_CHECKING:
    from shardwell_jobs.training.job import TrainReport

_Precision = Literal["float32", "float16", "bfloat16"]
# A trainer that sends no heartbeat for this long counts as dead. The lease of child processes is
# longer, because their parent notices their exit anyway.
_LEASE_S, _CHILD_LEASE_S = 30, 180


class TrainCommand(TyperCommand):
    """Lets --test take several files in a row, as a shell produces when it expands a glob."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rewritten = list[str]()
        for argument in args:
            previous = "".join(rewritten[-1:])
            follows_test_file = rewritten[-2:-1] == ["--test"] or previous.startswith("--test=")
            if follows_test_file and not argument.startswith("-"):
                rewritten.append("--test")
            rewritten.append(argument)
        return super().parse_args(ctx, rewritten)


def train(
    context: typer.Context,
    data: DataPaths = None,
    more_data: MoreDataPaths = None,
    test: Annotated[
        list[Path] | None,
        typer.Option(help="Files to hold out, instead of the last fifth of the rows."),
    ] = None,
    format: FileFormat = None,
    slots: SlotNames = None,
    label: LabelColumn = None,
    numeric: NumericColumns = None,
    categorical: CategoricalColumns = None,
    ignore: IgnoredColumns = None,
    lists: ListColumns = None,
    url: OptionalUrl = None,
    namespace: Namespace = "",
    deadline: Annotated[
        float,
        typer.Option(
            min=0.001, envvar="SHARDWELL_DEADLINE", help="Seconds to wait for an unreachable shard."
        ),
    ] = 600,
    shards: Annotated[int, typer.Option(min=1, max=256, help="Shards to start.")] = 2,
    checkpoints: Annotated[
        str | None,
        typer.Option(
            help="The checkpoint store to save in. With --url, it must be the cluster's store.",
            show_default=DEFAULT_STORE,
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            help="The name of the checkpoint and its tables.", show_default="new for each run"
        ),
    ] = None,
    source: Annotated[
        str | None, typer.Option("--from", help="Start from the model in this checkpoint.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume the run --name, or the store's latest run.")
    ] = False,
    replace: Annotated[
        bool,
        typer.Option("--replace", help="Replace the model --name, once training has finished."),
    ] = False,
    save_steps: Annotated[
        int, typer.Option(min=0, help="Steps between saves; 0 saves only at the end.")
    ] = 10_000,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training rows.")] = 3,
    batch: Annotated[int, typer.Option(min=1, help="Examples per step, over all trainers.")] = 256,
    factors: Annotated[int, typer.Option(min=0, max=1024, help="Factors per id.")] = 8,
    lr: Annotated[
        float | None,
        typer.Option(
            min=1e-9, help="AdaGrad's learning rate.", show_default="0.28 / sqrt(ids per row)"
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, help="Seeds the initial weights and the shuffling.")
    ] = 0,
    dtype: Annotated[
        _Precision, typer.Option(help="The precision in which embeddings are stored.")
    ] = "float32",
    transfer: Annotated[
        _Precision, typer.Option(help="The precision in which embeddings are sent.")
    ] = "float32",
    cache: Annotated[
        str, typer.Option(metavar="SIZE", help="Memory for a single trainer's row cache, or 0.")
    ] = "1Gi",
    trainers: Annotated[int, typer.Option(min=1, max=4096, help="Trainer processes.")] = 1,
    mode: Annotated[
        Literal["sync", "half-async", "async", "geo"],
        typer.Option(help="How the trainers synchronize their updates."),
    ] = "sync",
    rank: Annotated[
        int | None,
        typer.Option(min=0, help="Run only this trainer. All ranks need one --url and --name."),
    ] = None,
    geo_steps: Annotated[
        int | None, typer.Option(min=1, help="Steps between geo rounds.", show_default="40")
    ] = None,
    geo_deltas: Annotated[
        Literal["auto", "mean", "sum"] | None,
        typer.Option(help="How geo mode combines the trainers' deltas.", show_default="auto"),
    ] = None,
    launched: Annotated[
        str | None, typer.Option(hidden=True, help="The group that a child trainer joins.")
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Show the time spent to read, pull, compute and push.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train a factorization machine on the first 80% of the rows, and score the last 20%."""
    from shardwell_jobs.training.job import DataSource
    from shardwell_jobs.training.launch import run_training
    from shardwell_jobs.training.model_store import STAGING_SUFFIX
    from shardwell_jobs.training.settings import GeoOptions, RunOptions, TrainSettings
    from shardwell_jobs.training.synthetic import SyntheticLog

    if source and resume and not name:
        raise typer.BadParameter("--from with --resume needs the --name of the run")
    if replace and not name:
        raise typer.BadParameter("--replace needs the --name of the model to replace")
    if name and name.endswith(STAGING_SUFFIX):
        raise typer.BadParameter(f"--name cannot end in {STAGING_SUFFIX}, which --replace uses")
    if rank is not None and not (url and name):
        raise typer.BadParameter("--rank needs --url and --name")
    if rank is not None and rank >= trainers:
        raise typer.BadParameter("--rank must be less than --trainers")
    if geo_deltas and mode != "geo":
        raise typer.BadParameter("--geo-deltas needs --mode geo")
    if lr is not None and not math.isfinite(lr):
        raise typer.BadParameter("--lr must be a finite number")
    if test and not (data or more_data):
        raise typer.BadParameter("give --data too: every file that follows --test is held out")
    launcher = process_launcher(context)
    if launched:
        stderr_console.quiet = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a child trainer has no children to stop
        launcher.stop_with_parent()
    if has_files := bool(data or more_data):
        train_files, test_files = expand_paths(data, more_data), expand_paths(test) if test else {}
        if overlap := {*map(Path.resolve, train_files)} & {*map(Path.resolve, test_files)}:
            raise typer.BadParameter(f"{min(overlap)} is among the files of both --data and --test")
        flags = ReaderFlags(format, slots, label, numeric, categorical, ignore, lists)
        dataset = DataSource(partial(flags.open, {**train_files, **test_files}), len(test_files))
    else:
        stderr_console.print("no --data was given, so this run uses a seeded synthetic click log")
        dataset = DataSource(partial(SyntheticLog, seed))

    # Use a new group name where possible, since a killed run's ranks hold their leases for a while.
    group = launched or (name if name and rank is not None else f"train-{secrets.token_hex(8)}")
    options = RunOptions(
        group=group,
        rank=rank or 0,
        resume=resume,
        replace=replace,
        source=source,
        explicit_flags=explicit_flags(context),
        save_steps=save_steps,
        cache=None if cache == "0" else cache,
        deadline_s=deadline,
        lease_s=_CHILD_LEASE_S if launched or rank is None else _LEASE_S,
    )
    geo = GeoOptions()
    if geo_steps and mode == "geo":
        geo["steps_per_round"] = geo_steps
    if geo_deltas:
        geo["deltas"] = geo_deltas
    name = name or f"fm-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    settings = TrainSettings(
        name, epochs, batch, factors, lr, seed, trainers, mode, geo, dtype, transfer
    )
    child_ranks = range(1, trainers) if rank is None else ()
    report = run_training(
        launcher,
        dataset,
        settings,
        options,
        stderr_console,
        target=parse_target(url) if url else None,
        shards=shards,
        store=checkpoints or (None if url else default_store()),
        trainer_commands=[
            [*sys.argv[1:], f"--rank={child}", f"--launched={group}"] for child in child_ranks
        ],
    )
    if as_json:
        print_json(asdict(report) | {"synthetic": not has_files})
    else:
        _print_report(report, profile)


def _print_report(report: "TrainReport", profile: bool) -> None:
    from shardwell_jobs.training.job import format_auc

    stdout_console.print(f"held-out AUC on {report.shards} shards: {format_auc(report.auc)}")
    if count := report.shards_after_reload:
        stdout_console.print(f"reloaded into {count} shards: {format_auc(report.auc_after_reload)}")
    stdout_console.print(f"{report.examples_per_second:,} examples per second")
    if profile:
        for phase, seconds in report.profile.items():
            share = seconds / sum(report.profile.values())
            stdout_console.print(f"{phase:>8} {seconds:8.2f} s {share:4.0%}")
