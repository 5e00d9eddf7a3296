"""`predict`: score the rows of data files with a model that `train` made."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardwell_jobs.cli.data import (
    DataPaths,
    FileFormat,
    MoreDataPaths,
    ReaderFlags,
    SlotNames,
    expand_paths,
)
from shardwell_jobs.cli.options import (
    DEFAULT_URL,
    Json,
    Namespace,
    Store,
    default_store,
    is_folder,
    parse_target,
    print_json,
    stderr_console,
    stdout_console,
)

if TYPE_CHECKING:
    from shardwell_jobs.training.predictor import PredictReport


def predict(
    context: typer.Context,
    data: DataPaths = None,
    more_data: MoreDataPaths = None,
    output: Annotated[
        Path | None, typer.Option(help="The .csv or .parquet file to write the scores to.")
    ] = None,
    checkpoints: Store = None,
    url: Annotated[
        str | None,
        typer.Option(
            envvar="SHARDWELL_URL",
            help="Use the live tables of this cluster.",
            show_default=f"{DEFAULT_URL} if it has the model, or else the default store",
        ),
    ] = None,
    namespace: Namespace = "",
    name: Annotated[
        str | None,
        typer.Option(
            help="The model to use.",
            show_default="a store's latest finished run, or a cluster's only model",
        ),
    ] = None,
    id: Annotated[
        str | None, typer.Option(help="The column to write beside the score.", show_default="id")
    ] = None,
    spreadsheet: Annotated[
        bool, typer.Option("--spreadsheet", help="In CSV, put an apostrophe before every id.")
    ] = False,
    format: FileFormat = None,
    slots: SlotNames = None,
    label: Annotated[
        str | None, typer.Option(help="The label column.", show_default="the model's")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(help="Treat this column of the model as empty.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score files with a model in a store or a cluster. With labels, show the AUC and log loss."""
    import uvloop

    import shardwell as sw
    from shardwell_jobs.training.predictor import load_from_store, open_in_cluster, score_files
    from shardwell_jobs.training.scores_file import require_output_format

    if checkpoints and getattr(context.get_parameter_source("url"), "name", "") == "COMMANDLINE":
        raise typer.BadParameter("give --checkpoints or --url, not both")
    if output is not None:
        require_output_format(output)
    flags = ReaderFlags(format, slots, label, ignore=ignore, id_column=id)
    open_reader = partial(flags.open, expand_paths(data, more_data), scoring=True)

    async def run() -> "PredictReport":
        store = checkpoints or (None if url else await _fallback_store(name))
        if store:
            client, open_model = sw.connect("local", checkpoints=store), load_from_store
        else:
            client, open_model = sw.connect(parse_target(url or DEFAULT_URL)), open_in_cluster
        async with client as ps:
            predictor = await open_model(ps, name, stderr_console)
            return await score_files(predictor, open_reader, output, escape_all_ids=spreadsheet)

    report = uvloop.run(run())
    if output is None:
        stderr_console.print("the scores were not written: give --output FILE to keep them")
    if as_json:
        print_json(asdict(report))
    else:
        _print_report(report)


async def _fallback_store(name: str | None) -> str | None:
    """Return the default store if it exists and no cluster at the default URL has the model."""
    import asyncio
    from urllib.parse import urlsplit

    import shardwell as sw
    from shardwell_jobs.training.predictor import find_live_model

    store, address = default_store(), urlsplit(DEFAULT_URL)
    if "://" not in store and not is_folder(store):
        return None
    try:
        # The client would retry a refused connection until its deadline.
        _, connection = await asyncio.open_connection(address.hostname, address.port)
        connection.close()
        async with sw.connect(DEFAULT_URL) as ps:
            await find_live_model(ps, name)
    except (ConnectionRefusedError, sw.NotFoundError):
        stderr_console.print(f"using the checkpoint store {store}")
        return store
    return None


def _print_report(report: "PredictReport") -> None:
    from shardwell_jobs.training.job import format_auc

    destination = f" into {report.output}" if report.output else ""
    stdout_console.print(f"scored {report.examples:,} rows with {report.model}{destination}")
    stdout_console.print(f"{report.unseen:.1%} of their ids are new to the model")
    if report.log_loss is not None:
        stdout_console.print(
            f"auc {format_auc(report.auc)} on {report.labelled:,} rows with labels"
        )
        stdout_console.print(f"log_loss {report.log_loss:.4f}")
