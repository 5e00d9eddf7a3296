"""`predict`: scores for the rows of some files, from a model that `train` made."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Namespace,
    Store,
    Url,
    notes,
    print_json,
    results,
    target,
)
from shardwell_server.cli.data import Data, Flags, Form, MoreData, Slots, files_in

if TYPE_CHECKING:
    from shardwell_server.training.predicting import Outcome


def predict(
    context: typer.Context,
    data: Data = None,
    more_data: MoreData = None,
    output: Annotated[
        Path | None, typer.Option(help="The .csv or .parquet file for the scores.")
    ] = None,
    checkpoints: Store = None,
    url: Url = DEFAULT_URL,
    namespace: Namespace = "",
    name: Annotated[
        str | None,
        typer.Option(help="The model.", show_default="a store's latest, or a cluster's only one"),
    ] = None,
    id: Annotated[
        str | None, typer.Option(help="The column to write beside the score.", show_default="id")
    ] = None,
    spreadsheet: Annotated[
        bool, typer.Option("--spreadsheet", help="In CSV, put an apostrophe before every id.")
    ] = False,
    format: Form = None,
    slots: Slots = None,
    label: Annotated[
        str | None, typer.Option(help="The label column.", show_default="the model's")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(help="A column of the model's to take as empty.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score files with a model in a store or a cluster. With labels, show the AUC and log loss."""
    import uvloop

    import shardwell as sw
    from shardwell_server.training import predicting, scores_file

    if checkpoints and getattr(context.get_parameter_source("url"), "name", "") == "COMMANDLINE":
        raise typer.BadParameter("give --checkpoints or --url, not both")
    if output is not None:
        scores_file.require_format(output)
    flags = Flags(format, slots, label, ignore=ignore, ids=id)
    open_log = partial(flags.open, files_in(data, more_data))

    async def work() -> "Outcome":
        client = (
            sw.connect("local", checkpoints=checkpoints) if checkpoints else sw.connect(target(url))
        )
        async with client as ps:
            find = predicting.from_store if checkpoints else predicting.from_cluster
            predictor = await find(ps, name, notes)
            return await predicting.predict(predictor, open_log, output, marks_all=spreadsheet)

    outcome = uvloop.run(work())
    if output is None:
        notes.print("the scores were not kept: --output FILE writes them")
    if as_json:
        print_json(asdict(outcome))
    else:
        _show(outcome)


def _show(outcome: "Outcome") -> None:
    from shardwell_server.training.job import auc_text

    place = f" into {outcome.output}" if outcome.output else ""
    results.print(f"scored {outcome.examples:,} rows with {outcome.model}{place}")
    results.print(f"{outcome.unseen:.1%} of their ids are new to the model")
    if outcome.log_loss is not None:
        results.print(f"auc {auc_text(outcome.auc)} on {outcome.labelled:,} rows with labels")
        results.print(f"log_loss {outcome.log_loss:.4f}")
