"""`train`: a click model from a file, on real shards."""

import secrets
import signal
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from shardwell_server.cli.common import Json, Namespace, notes, print_json, results, target

if TYPE_CHECKING:
    from shardwell_server.training.job import Report

_Precision = Literal["float32", "float16", "bfloat16"]


def train(
    data: Annotated[
        list[Path] | None,
        typer.Option(help="A file, folder or glob: a table, Parquet, slot text, libsvm or libffm."),
    ] = None,
    more_data: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE...]", help="More files after --data.")
    ] = None,
    format: Annotated[
        Literal["table", "parquet", "multislot", "slot:value", "feasign:slot", "libsvm", "libffm"]
        | None,
        typer.Option(help="Of the data.", show_default="by its content"),
    ] = None,
    slots: Annotated[
        str | None, typer.Option(help="The slots' names, with commas; for MultiSlot, in order.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(help="The label column.", show_default="label or click")
    ] = None,
    numeric: Annotated[
        list[str] | None, typer.Option(help="A column that holds amounts, not ids.")
    ] = None,
    categorical: Annotated[
        list[str] | None,
        typer.Option(help="A column that holds ids, though they look like amounts."),
    ] = None,
    ignore: Annotated[list[str] | None, typer.Option(help="A column to leave out.")] = None,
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
        Literal["mean", "sum"] | None, typer.Option(help="Over trainers.", show_default="sum")
    ] = None,
    launched: Annotated[str | None, typer.Option(hidden=True, help="Into this group.")] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Show the time in read, pull, compute and push.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train a factorization machine on the first 80% of the rows, and score the last 20%."""
    from shardwell.data import Reader
    from shardwell_server.launcher import stop_with_parent
    from shardwell_server.training.features import Split
    from shardwell_server.training.job import Plan
    from shardwell_server.training.launch import launch
    from shardwell_server.training.synthetic import SyntheticLog
    from shardwell_server.training.trainer import Settings

    if resume and not (url or checkpoints):
        raise typer.BadParameter("--resume needs the --checkpoints or the --url of the run")
    if rank is not None and not (url and name and rank < trainers):
        raise typer.BadParameter("--rank needs --url, --name and a larger --trainers")
    if geo_deltas and mode != "geo":
        raise typer.BadParameter("--geo-deltas needs --mode geo")
    if launched:
        notes.quiet = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # it has started nothing to clean up
        stop_with_parent()
    if files := [*(data or []), *(more_data or [])]:
        names = [each.strip() for each in slots.split(",")] if slots else None
        roles: Any = {
            "numeric": numeric or (),
            "categorical": categorical or (),
            "ignore": ignore or (),
        }
        log = Reader(files, format, names, label=label, **roles)
        features = [slot for slot in log.slots if slot.name != log.label]
        amounts = ", ".join(slot.name for slot in features if slot.type == "float")
        notes.print(
            f"reading {log.description}: label {log.label or 'unknown'}, {len(features)} features, "
            f"of which numeric: {amounts or 'none'}"
        )
        split = Split(log)
    else:
        notes.print("no --data was given, so this is a seeded synthetic click log")
        split = Split(SyntheticLog(seed))
    notes.print(f"{split.examples:,} examples, {split.positives:,} positive")

    # A new group where possible: a killed run's ranks count as alive for a while.
    group = launched or (name if name and rank is not None else f"train-{secrets.token_hex(8)}")
    save_steps = save_steps if url or checkpoints else 0  # a temporary store resumes nothing
    plan = Plan(group, rank or 0, resume, bool(name), save_steps, deadline)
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
        split,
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
        print_json(asdict(report) | {"synthetic": not files})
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
