"""`namespaces list` and `drop`. A namespace exists for as long as it holds anything."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Store,
    Url,
    Yes,
    confirm_loss,
    connect,
    format_size,
    print_json,
    stdout_console,
)
from shardwell_server.monitoring.wording import format_count

if TYPE_CHECKING:
    from shardwell_server.cli.inventory import NamespaceContents

app = typer.Typer(no_args_is_help=True, help="List and drop namespaces.")


@app.command("list")
def list_all(url: Url = DEFAULT_URL, store: Store = None, as_json: Json = False) -> None:
    """List the namespaces that have a table, a checkpoint or a channel."""
    from shardwell_server.cli.columns import format_rows
    from shardwell_server.cli.inventory import list_namespaces

    summaries: dict[str, dict[str, Any]] = {
        name: {
            "tables": list(contents.tables),
            "rows": sum(table.rows for table in contents.tables.values()),
            "bytes": sum(table.bytes for table in contents.tables.values()),
            "checkpoints": contents.checkpoints,
            "channels": contents.channels,
        }
        for name, contents in list_namespaces(url, store).items()
    }
    if as_json:
        print_json({"namespaces": summaries})
        return
    rows = [
        {"namespace": name or "(default)"}
        | ({} if store else _live_cells(summary))  # a store alone does not know the live tables
        | {
            "checkpoints": f"{len(summary['checkpoints']):,}",
            "channels": ", ".join(summary["channels"]),
        }
        for name, summary in summaries.items()
    ]
    stdout_console.print(format_rows(rows) or "no namespace has anything")


@app.command()
def drop(
    name: Annotated[str, typer.Argument(help="Name of the namespace.")],
    force: Annotated[
        bool, typer.Option("--force", help="Drop it even if it has published releases.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be deleted, and delete nothing.")
    ] = False,
    url: Url = DEFAULT_URL,
    store: Store = None,
    yes: Yes = False,
) -> None:
    """Delete a namespace's tables, checkpoints and channels. Stop its trainers first.

    If the command is interrupted, run it again.
    """
    import shardwell as sw
    from shardwell_server.cli.inventory import list_namespaces, require_known

    if not name:  # as an unset shell variable gives
        raise typer.BadParameter("the default namespace cannot be dropped")
    namespaces = list_namespaces(url, store)
    require_known("namespace", name, namespaces)
    contents = namespaces[name]
    if dry_run:
        for kind, names in _by_kind(contents).items():
            for item in names:
                stdout_console.print(f"would delete {kind} {item}")
        return
    if contents.channels and not force:
        raise sw.ConflictError(
            f"namespace {name!r} has published to {', '.join(contents.channels)}, which a cluster "
            "may be serving. To drop it anyway, use --force",
            "published",
        )
    counts = ", ".join(format_count(len(names), kind) for kind, names in _by_kind(contents).items())
    confirm_loss(f"Namespace {name!r} has {counts}. Delete them for good?", yes=yes)
    _delete_contents(url, store, name, contents)
    stdout_console.print(f"dropped namespace {name}: {counts}")


def _delete_contents(url: str, store: str | None, name: str, contents: "NamespaceContents") -> None:
    """Drop the tables first, so that no scheduled save or release can follow the deletes."""
    from shardwell.protocol.admin_requests import DeleteChannel, ListChannels
    from shardwell.protocol.requests import ListCheckpoints
    from shardwell_server.checkpoints.kept import PREFIX
    from shardwell_server.cli.inventory import all_names, call

    with connect(url, store, namespace=name) as ps:
        for table in contents.tables:
            ps.drop_table(table)
        if not (contents.channels or contents.checkpoints):  # there may be no store
            return
        channels = call(ps, ListChannels())
        for channel in [*channels.channels, *channels.unreadable]:
            call(ps, DeleteChannel(channel))
        for pattern in ("*", f"{PREFIX}*"):  # many deletes at the cost of one
            ps.prune(pattern, keep=0)
        for unreadable in all_names(call(ps, ListCheckpoints())):
            ps.delete_checkpoint(unreadable)


def _by_kind(contents: "NamespaceContents") -> dict[str, list[str]]:
    return {
        "table": list(contents.tables),
        "checkpoint": contents.checkpoints,
        "channel": contents.channels,
    }


def _live_cells(summary: dict[str, Any]) -> dict[str, str]:
    return {
        "tables": f"{len(summary['tables']):,}",
        "rows": f"{summary['rows']:,}",
        "size": format_size(summary["bytes"]),
    }
