"""Options and output that the subcommands share."""

import os
from typing import TYPE_CHECKING, Annotated

import orjson
import typer
from pydantic import ByteSize
from rich.console import Console

if TYPE_CHECKING:
    import shardwell as sw

DEFAULT_URL = "http://127.0.0.1:8470"

_URL = typer.Option(envvar="SHARDWELL_URL", help="Any one shard's URL, or all, with commas.")
Url = Annotated[str, _URL]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Store = Annotated[
    str | None, typer.Option("--checkpoints", help="A store to open here, in place of a cluster's.")
]


def _use_namespace(namespace: str) -> str:
    """Every client that the command or its children open reads this."""
    os.environ["SHARDWELL_NAMESPACE"] = namespace
    return namespace


Namespace = Annotated[
    str,
    typer.Option(envvar="SHARDWELL_NAMESPACE", callback=_use_namespace, help="The one to work in."),
]

# Names of files and tables are shown as they are, never read as markup.
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
notes = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def split_urls(urls: str) -> list[str]:
    return [url.strip() for url in urls.split(",") if url.strip()]


def target(url: str) -> str | list[str]:
    return split_urls(url) if "," in url else url


def connect(url: str, store: str | None = None) -> "sw.SyncClient":
    import shardwell as sw

    return sw.connect_sync("local", checkpoints=store) if store else sw.connect_sync(target(url))


def print_json(content: object) -> None:
    print(orjson.dumps(content).decode(), flush=True)


def size(size_bytes: int) -> str:
    return ByteSize(size_bytes).human_readable(separator=" ")
