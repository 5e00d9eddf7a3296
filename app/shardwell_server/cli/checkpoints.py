"""`checkpoints list`, `verify` and `delete`."""

from typing import Annotated

import typer
from rich import box
from rich.table import Table

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Namespace,
    Store,
    Url,
    connect,
    print_json,
    results,
    size,
)

app = typer.Typer(no_args_is_help=True, help="List, verify and delete checkpoints.")
Names = Annotated[list[str], typer.Argument(help="The checkpoints' names.")]


@app.command("list")
def list_all(
    url: Url = DEFAULT_URL, store: Store = None, namespace: Namespace = "", as_json: Json = False
) -> None:
    """Show the checkpoints, oldest first."""
    with connect(url, store) as ps:
        found = ps.checkpoints()
    if as_json:
        print_json({"checkpoints": [each.model_dump(mode="json") for each in found]})
        return
    view = Table("name", "created (UTC)", "rows", "added", "base", box=box.SIMPLE)
    for column in view.columns:
        column.overflow = "fold"
    for each in found:
        rows = f"{sum(each.tables.values()):,}"
        view.add_row(
            each.name, f"{each.created:%Y-%m-%d %H:%M:%S}", rows, size(each.bytes), each.base
        )
    results.print(view)


@app.command()
def verify(
    names: Names, url: Url = DEFAULT_URL, store: Store = None, namespace: Namespace = ""
) -> None:
    """Read every piece that they need, and check it."""
    with connect(url, store) as ps:
        for name in names:
            results.print(f"{ps.verify_checkpoint(name).name} is whole")


@app.command()
def delete(
    names: Names, url: Url = DEFAULT_URL, store: Store = None, namespace: Namespace = ""
) -> None:
    """Delete them. Pieces that another checkpoint needs stay until that one goes."""
    with connect(url, store) as ps:
        for name in names:
            ps.delete_checkpoint(name)
            results.print(f"deleted {name}")
