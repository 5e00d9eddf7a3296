"""The command's entry point. Each subcommand imports what it needs, so that --help is quick."""

import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from shardwell_jobs.cli import bench, data, predict, train
from shardwell_jobs.processes import ProcessLauncher
from shardwell_server.cli import (
    checkpoints,
    doctor,
    exchange,
    inspect,
    job,
    releases,
    resize,
    serve,
    status,
    tables,
    up,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(cls=train.TrainCommand)(train.train)
for command in (
    predict.predict,
    data.slots,
    up.up,
    serve.serve,
    status.status,
    doctor.doctor,
    resize.resize,
    tables.save,
    tables.load,
    tables.drop,
    tables.accept_loss,
    inspect.inspect,
    releases.publish,
    releases.rollback,
    releases.releases,
    releases.prune,
    bench.bench,
):
    app.command()(command)
app.add_typer(checkpoints.app, name="checkpoints")
app.command(hidden=True)(job.job_agent)
app.command("import")(exchange.import_table)
app.command("export")(exchange.export_table)


def _show_version(requested: bool) -> None:
    if requested:
        print(version("shardwell"))
        raise typer.Exit


def _load_launcher() -> ProcessLauncher:
    """Give the jobs, which may not import the server, a way to start shards and trainers."""
    from shardwell_server import launcher

    return launcher


@app.callback()
def _options(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """A parameter server for embedding tables that outgrow one machine."""
    context.obj = _load_launcher


def main() -> None:
    # Turn SIGTERM into an exception, so that child processes are stopped during unwinding.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # A closed terminal is an orderly stop too, unless nohup has asked to ignore it.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        app(prog_name="shardwell")
    except Exception as error:
        from shardwell import ShardwellError

        if not isinstance(error, ShardwellError):
            raise
        sys.exit(f"error: {error}")
