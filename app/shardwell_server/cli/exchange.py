"""`import` and `export`: copy one table from or to another program's file format."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich import progress as rich_progress

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Namespace,
    Url,
    Yes,
    can_ask,
    confirm_loss,
    connect,
    print_json,
    stderr_console,
    stdout_console,
)

if TYPE_CHECKING:
    from shardwell.exchange.options import Progress, Transfer

Table = Annotated[str, typer.Option(help="Name of the table in the cluster.")]
Config = Annotated[Path | None, typer.Option(help="JSON file with the table's Paddle settings.")]


def import_table(
    path: Annotated[
        Path,
        typer.Argument(
            help="File, folder or glob: safetensors, Parquet, NumPy, word2vec, GloVe or Paddle."
        ),
    ],
    table: Table,
    config: Config = None,
    url: Url = DEFAULT_URL,
    namespace: Namespace = "",
    variable: Annotated[
        str | None,
        typer.Option(
            help="Name of the array that holds the weights.", show_default="the table's name"
        ),
    ] = None,
    keys: Annotated[
        str | None,
        typer.Option(help="Name of the array that holds the keys.", show_default="keys or id"),
    ] = None,
    slot: Annotated[
        str | None,
        typer.Option(help="Hash the ids into keys with this slot name, as hash_ids does."),
    ] = None,
    names: Annotated[
        str | None,
        typer.Option(help="Names of all variables in a combined Paddle file, separated by commas."),
    ] = None,
    kind: Annotated[
        Literal["sparse", "dense"] | None,
        typer.Option(help="Kind of table to create from an array without keys."),
    ] = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Keep live rows that are not in the file.")
    ] = False,
    resize: Annotated[
        bool, typer.Option("--resize", help="Fit the weights to the live dense table's shape.")
    ] = False,
    weights_only: Annotated[
        bool,
        typer.Option(
            "--weights-only",
            help="Ignore the file's optimizer state, and keep the live table's spec.",
        ),
    ] = False,
    skip_nonfinite: Annotated[
        bool, typer.Option("--skip-nonfinite", help="Skip rows that contain NaN or infinity.")
    ] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Replace or create one table from files on this machine."""
    from shardwell.protocol.paths import expand_home
    from shardwell_server.cli.data_loss import confirm_unsaved

    # Without files the import fails, and nothing is lost.
    if expand_home(path).exists() or glob.has_magic(str(path)):
        question = f"Merge {path} over them?" if merge else f"Discard them and import {path}?"
        confirm_unsaved(url, namespace, [table], question, yes=yes)
    with connect(url) as ps, _progress("importing") as progress:
        transfer = ps.import_table(
            table,
            path,
            config=config,
            variable=variable,
            keys=keys,
            slot=slot,
            weights_only=weights_only,
            names=[name.strip() for name in names.split(",")] if names else None,
            kind=kind,
            merge=merge,
            resize=resize,
            skip_nonfinite=skip_nonfinite,
            progress=progress,
        )
    _print_summary("imported", transfer, as_json)


def export_table(
    path: Annotated[Path, typer.Argument(help="File to write, or folder for the Paddle format.")],
    table: Table,
    url: Url = DEFAULT_URL,
    namespace: Namespace = "",
    format: Annotated[
        Literal["paddle", "safetensors", "parquet"] | None,
        typer.Option(
            help="Output format.", show_default="from the path's suffix, or paddle without one"
        ),
    ] = None,
    config: Config = None,
    rows: Annotated[
        Literal["all", "base", "delta"],
        typer.Option(help="Write all rows, or only those of a Paddle base or delta save."),
    ] = "all",
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Write one table to a file or folder on this machine."""
    if can_ask(yes=yes):
        from shardwell.exchange.array_files import is_export
        from shardwell.protocol.paths import expand_home

        if is_export(expand_home(path)):  # any other file is renamed, so nothing is lost
            confirm_loss(f"{path} holds an earlier export. Replace it?", yes=yes)
    with connect(url) as ps, _progress("exporting") as progress:
        transfer = ps.export_table(
            table, path, format=format, config=config, rows=rows, progress=progress
        )
    _print_summary("exported", transfer, as_json)


@contextmanager
def _progress(verb: str) -> Iterator["Progress"]:
    """Yield a progress callback that draws a bar on a terminal, or else prints every 10%."""
    tenths_reported = 0

    def report_progress(rows: int, fraction: float) -> None:
        nonlocal tenths_reported
        bar.update(task, completed=fraction, description=f"{verb}: {rows:,} rows")
        if not stderr_console.is_terminal and int(10 * fraction) > tenths_reported:
            tenths_reported = int(10 * fraction)
            stderr_console.print(f"{verb}: {fraction:.0%}, {rows:,} rows")

    with rich_progress.Progress(
        console=stderr_console, transient=True, disable=not stderr_console.is_terminal
    ) as bar:
        task = bar.add_task(verb, total=1)
        yield report_progress


def _print_summary(verb: str, transfer: "Transfer", as_json: bool) -> None:
    spec = transfer.spec
    if as_json:
        print_json(
            {"spec": spec.model_dump(mode="json"), "rows": transfer.rows, "notes": transfer.notes}
        )
        return
    unit = "values" if spec.kind == "dense" else "rows"
    stdout_console.print(
        f"{verb} {transfer.rows:,} {unit}: {spec.name} is {spec.layout}, {spec.optimizer!r}"
    )
    for note in transfer.notes:
        stdout_console.print(note)
