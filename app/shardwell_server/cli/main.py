"""The command's entry point. Each subcommand imports what it needs, so that --help is quick."""

import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from shardwell_server.cli import (
    bench,
    checkpoints,
    data,
    exchange,
    inspect,
    predict,
    releases,
    resize,
    serve,
    status,
    tables,
    train,
    up,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(cls=train.Command)(train.train)
for command in (
    predict.predict,
    data.slots,
    up.up,
    serve.serve,
    status.status,
    resize.resize,
    tables.save,
    tables.load,
    tables.drop,
    inspect.inspect,
    releases.publish,
    releases.rollback,
    releases.releases,
    releases.prune,
    bench.bench,
):
    app.command()(command)
app.add_typer(checkpoints.app, name="checkpoints")
app.command("import")(exchange.import_table)
app.command("export")(exchange.export_table)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("shardwell"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """A parameter server for embedding tables that outgrow one machine."""


def main() -> None:
    # As an exception, so that shards started here are stopped on the way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="shardwell")
    except Exception as error:
        from shardwell import ShardwellError

        if not isinstance(error, ShardwellError):
            raise
        sys.exit(f"error: {error}")
