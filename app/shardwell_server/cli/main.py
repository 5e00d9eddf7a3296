"""The command's entry point. Each subcommand imports what it needs, so that --help is quick."""

import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from shardwell_jobs.cli import bench, data, predict, train
from shardwell_jobs.processes import ProcessLauncher
from shardwell_server.cli import (
    channels,
    checkpoints,
    doctor,
    down,
    exchange,
    inspect,
    job,
    namespaces,
    releases,
    resize,
    serve,
    status,
    tables,
    up,
)
from shardwell_server.cli.help_groups import MainCommand

app = typer.Typer(
    cls=MainCommand,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
    epilog="Commands find the cluster at --url, or else at SHARDWELL_URL, and take their token "
    "from SHARDWELL_TOKEN. Start with `shardwell up`, or try `shardwell train`.",
)
_SERVE_EPILOG = "Each flag is also an environment variable: --max-memory is SHARDWELL_MAX_MEMORY."
_COMMANDS: dict[str, dict[str, Callable[..., None] | typer.Typer]] = {
    "Run a cluster": {
        "up": up.up,
        "down": down.down,
        "serve": serve.serve,
        "resize": resize.resize,
    },
    "Examine it": {
        "status": status.status,
        "doctor": doctor.doctor,
        "inspect": inspect.inspect,
        "bench": bench.bench,
    },
    "Tables": {
        "import": exchange.import_table,
        "export": exchange.export_table,
        "drop": tables.drop,
        "accept-loss": tables.accept_loss,
        "namespaces": namespaces.app,
    },
    "Checkpoints": {
        "save": tables.save,
        "load": tables.load,
        "prune": releases.prune,
        "purge": releases.purge,
        "checkpoints": checkpoints.app,
    },
    "Releases": {
        "publish": releases.publish,
        "rollback": releases.rollback,
        "releases": releases.releases,
        "channels": channels.app,
    },
    "Train from files": {"train": train.train, "predict": predict.predict, "slots": data.slots},
}
for panel, commands in _COMMANDS.items():
    for name, command in commands.items():
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=panel)
        else:
            parser = train.TrainCommand if command is train.train else None
            epilog = _SERVE_EPILOG if command is serve.serve else None
            app.command(name, cls=parser, epilog=epilog, rich_help_panel=panel)(command)
app.command(hidden=True)(job.job_agent)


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

        is_system_error = isinstance(error, OSError) and error.errno  # such as a full disk
        if not (is_system_error or isinstance(error, ShardwellError)):
            raise
        sys.exit(f"error: {error}")
