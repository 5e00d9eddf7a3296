"""Options and output streams that all subcommands of `shardwell` share."""

import os
from collections.abc import Callable
from typing import Annotated

import orjson
import typer
from rich.console import Console

from shardwell_jobs.processes import ProcessLauncher

DEFAULT_URL = "http://127.0.0.1:8470"
DEFAULT_STORE = "checkpoints"

_URL = typer.Option(
    envvar="SHARDWELL_URL", help="URL of any shard, or of all shards separated by commas."
)
Url = Annotated[str, _URL]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Store = Annotated[
    str | None,
    typer.Option("--checkpoints", help="Open this checkpoint store directly, without a cluster."),
]


def _export_namespace(namespace: str) -> str:
    """Export the namespace, so that every client of this command and its children uses it."""
    os.environ["SHARDWELL_NAMESPACE"] = namespace
    return namespace


Namespace = Annotated[
    str,
    typer.Option(
        envvar="SHARDWELL_NAMESPACE", callback=_export_namespace, help="Namespace to work in."
    ),
]

# Results go to stdout and notes to stderr. Names of files and tables are never read as markup.
stdout_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def split_urls(urls: str) -> list[str]:
    return [url.strip() for url in urls.split(",") if url.strip()]


def parse_target(url: str) -> str | list[str]:
    """Convert the value of --url into the target of `shardwell.connect`."""
    return split_urls(url) if "," in url else url


def print_json(content: object) -> None:
    print(orjson.dumps(content).decode(), flush=True)


def default_store() -> str:
    """Return the checkpoint store that `shardwell up` uses when it is given none."""
    return os.environ.get("SHARDWELL_CHECKPOINTS") or DEFAULT_STORE


def explicit_flags(context: typer.Context) -> set[str]:
    """Return the names of the parameters that the user set, by a flag or in the environment."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return {name for name, source in sources.items() if source and source.name != "DEFAULT"}


def process_launcher(context: typer.Context) -> ProcessLauncher:
    """Return the launcher. The entry point passes a function that imports it, as `context.obj`."""
    load_launcher: Callable[[], ProcessLauncher] = context.obj
    return load_launcher()
