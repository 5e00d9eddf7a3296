"""`import` and `export`: one table in from, or out to, other programs' files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich import progress as bars

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Namespace,
    Url,
    notes,
    print_json,
    results,
    target,
)

if TYPE_CHECKING:
    from shardwell.exchange.options import Progress, Transfer

Table = Annotated[str, typer.Option(help="The table's name in the cluster.")]
Config = Annotated[Path | None, typer.Option(help="Paddle's settings for the table, as JSON.")]


def import_table(
    path: Annotated[
        Path,
        typer.Argument(
            help="Safetensors, Parquet, NumPy, word2vec or GloVe text, or Paddle's files."
        ),
    ],
    table: Table,
    config: Config = None,
    url: Url = DEFAULT_URL,
    namespace: Namespace = "",
    variable: Annotated[
        str | None, typer.Option(help="Which array to take.", show_default="the table's name")
    ] = None,
    keys: Annotated[
        str | None, typer.Option(help="Which array has the keys.", show_default="keys or id")
    ] = None,
    slot: Annotated[
        str | None, typer.Option(help="Hash the ids with this name, as hash_ids does.")
    ] = None,
    names: Annotated[
        str | None, typer.Option(help="Every variable in a combined file, with commas.")
    ] = None,
    kind: Annotated[
        Literal["sparse", "dense"] | None, typer.Option(help="What an array with no keys becomes.")
    ] = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Keep live rows that the file lacks, as for a delta.")
    ] = False,
    resize: Annotated[
        bool, typer.Option("--resize", help="Fit the weights to the live dense table's shape.")
    ] = False,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Keep the live spec; start its state afresh.")
    ] = False,
    skip_nonfinite: Annotated[
        bool, typer.Option("--skip-nonfinite", help="Leave out rows that hold NaN or infinity.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Replace or create one table from files on this machine."""
    import shardwell as sw

    with sw.connect_sync(target(url)) as ps, _progress("importing") as progress:
        done = ps.import_table(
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
    _report("imported", done, as_json)


def export_table(
    path: Annotated[Path, typer.Argument(help="The file, or for Paddle the folder, to write.")],
    table: Table,
    url: Url = DEFAULT_URL,
    namespace: Namespace = "",
    format: Annotated[
        Literal["paddle", "safetensors", "parquet"] | None,
        typer.Option(help="What to write.", show_default="by the suffix; with none, paddle"),
    ] = None,
    config: Config = None,
    rows: Annotated[
        Literal["all", "base", "delta"], typer.Option(help="As in which of Paddle's saves.")
    ] = "all",
    as_json: Json = False,
) -> None:
    """Write one table to this machine."""
    import shardwell as sw

    with sw.connect_sync(target(url)) as ps, _progress("exporting") as progress:
        done = ps.export_table(
            table, path, format=format, config=config, rows=rows, progress=progress
        )
    _report("exported", done, as_json)


@contextmanager
def _progress(verb: str) -> Iterator["Progress"]:
    """A bar on a terminal, and elsewhere a line for each tenth."""
    tenths = 0

    def show(rows: int, share: float) -> None:
        nonlocal tenths
        bar.update(task, completed=share, description=f"{verb}: {rows:,} rows")
        if not notes.is_terminal and int(10 * share) > tenths:
            tenths = int(10 * share)
            notes.print(f"{verb}: {share:.0%}, {rows:,} rows")

    with bars.Progress(console=notes, transient=True, disable=not notes.is_terminal) as bar:
        task = bar.add_task(verb, total=1)
        yield show


def _report(verb: str, done: "Transfer", as_json: bool) -> None:
    spec = done.spec
    if as_json:
        print_json({"spec": spec.model_dump(mode="json"), "rows": done.rows, "notes": done.notes})
        return
    unit = "values" if spec.kind == "dense" else "rows"
    results.print(f"{verb} {done.rows:,} {unit}: {spec.name} is {spec.layout}, {spec.optimizer!r}")
    for note in done.notes:
        results.print(note)
