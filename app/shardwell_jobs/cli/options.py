"""Options and output streams that all subcommands of `shardwell` share."""

import os
from collections.abc import Callable
from pathlib import Path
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


def _yield_to_flags(context: typer.Context, url: str | None) -> str | None:
    """Ignore SHARDWELL_URL if the command line asks for shards or a store of the command's own."""
    flags = {name for name in ("url", "shards", "checkpoints") if is_on_command_line(context, name)}
    return None if flags and "url" not in flags else url


# For the commands that start shards of their own unless they are given a cluster.
OptionalUrl = Annotated[
    str | None,
    typer.Option(
        envvar="SHARDWELL_URL",
        callback=_yield_to_flags,
        help="Use this running cluster instead of starting shards.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]


def is_folder(location: str) -> bool:
    # `Path.expanduser` would raise for a user who does not exist.
    return Path(os.path.expanduser(location)).is_dir()  # noqa: PTH111


def _require_store(location: str | None) -> str | None:
    """Refuse a folder that does not exist, which would otherwise look like an empty store."""
    if location == "":  # as an unset shell variable gives: the command would act on a cluster
        raise typer.BadParameter("it is empty. Give a folder or s3://bucket/prefix")
    if location and "://" not in location and not is_folder(location):
        from shardwell import NotFoundError

        raise NotFoundError(f"there is no checkpoint store at {location}: it is not a folder")
    return location


Store = Annotated[
    str | None,
    typer.Option(
        "--checkpoints",
        callback=_require_store,
        help="Open this checkpoint store directly, without a cluster.",
    ),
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


def is_on_command_line(context: typer.Context, parameter: str) -> bool:
    """Tell a flag from an environment variable or a default. Flags are parsed before those."""
    source = context.get_parameter_source(parameter)
    return source is not None and source.name == "COMMANDLINE"


def process_launcher(context: typer.Context) -> ProcessLauncher:
    """Return the launcher. The entry point passes a function that imports it, as `context.obj`."""
    load_launcher: Callable[[], ProcessLauncher] = context.obj
    return load_launcher()
