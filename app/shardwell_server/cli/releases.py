"""The `publish`, `rollback`, `releases`, `prune` and `purge` commands."""

from typing import TYPE_CHECKING, Annotated

import typer

from shardwell_server.cli.channels import confirm_new_channel, require_channel, suggest_channel
from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Namespace,
    Store,
    Url,
    Yes,
    can_ask,
    confirm_loss,
    connect,
    print_json,
    stdout_console,
)

if TYPE_CHECKING:
    from shardwell.protocol.replies import Release

_TIME = "%Y-%m-%d %H:%M:%S UTC"

Channel = Annotated[str, typer.Option(help="The channel's name.")]


def publish(
    name: Annotated[str, typer.Argument(help="The checkpoint's name.")],
    channel: Channel = "prod",
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Accept non-finite weights, and missing tables or dense weights."
        ),
    ] = False,
    url: Url = DEFAULT_URL,
    store: Store = None,
    namespace: Namespace = "",
    yes: Yes = False,
) -> None:
    """Verify a checkpoint, and have every cluster that serves the channel serve it."""
    confirm_new_channel(url, store, namespace, channel, yes=yes)
    with connect(url, store) as ps:
        stdout_console.print(f"{channel} now has {ps.publish(name, channel, force=force).name}")


def rollback(
    channel: Channel = "prod",
    url: Url = DEFAULT_URL,
    store: Store = None,
    namespace: Namespace = "",
) -> None:
    """Return to the previous release. Scheduled saves stop publishing until the next `publish`."""
    require_channel(url, store, namespace, channel)
    with connect(url, store) as ps:
        stdout_console.print(f"{channel} is back at {ps.rollback(channel).name}")


def releases(
    channel: Channel = "prod",
    url: Url = DEFAULT_URL,
    store: Store = None,
    namespace: Namespace = "",
    as_json: Json = False,
) -> None:
    """Show a channel's history, oldest first, with its rollbacks and its current release."""
    with connect(url, store) as ps:
        history = ps.releases(channel)
    if as_json:
        print_json({"releases": [release.model_dump(mode="json") for release in history]})
    elif history:
        stdout_console.print("\n".join(_history_lines(history)))
    else:
        hint = suggest_channel(url, store, namespace, channel)
        stdout_console.print(f"nothing has been published to {channel}{hint}")


def prune(
    pattern: Annotated[str, typer.Argument(help="A quoted name pattern, such as 'day-*'.")],
    keep: Annotated[int, typer.Option(min=0, help="How many of the newest to keep.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be deleted, and delete nothing.")
    ] = False,
    yes: Yes = False,
    url: Url = DEFAULT_URL,
    store: Store = None,
    namespace: Namespace = "",
) -> None:
    """Delete older checkpoints, except recent releases and the previous model's last checkpoint."""
    from shardwell_server.cli.data_loss import last_copies
    from shardwell_server.cli.inventory import list_checkpoints, stored_name

    with connect(url, store) as ps:
        if not dry_run and can_ask(yes=yes):
            candidates = ps.prune(pattern, keep=keep, dry_run=True)
            stored = {stored_name(name, namespace) for name in candidates}
            if losses := last_copies(stored, list_checkpoints(url, store)):
                confirm_loss("\n".join([*losses, "Delete anyway?"]), yes=yes)
        names = ps.prune(pattern, keep=keep, dry_run=dry_run)
    verb = "would delete" if dry_run else "deleted"
    stdout_console.print(
        "\n".join(f"{verb} {name}" for name in names) or "there is nothing to delete"
    )


def purge(url: Url = DEFAULT_URL, store: Store = None) -> None:
    """Remove deleted rows from the shards' disks, and from the pieces of deleted checkpoints."""
    with connect(url, store) as ps:
        ps.purge()
    stdout_console.print("purged the store" if store else "purged")


def _history_lines(history: "list[Release]") -> list[str]:
    lines = []
    for release in history:
        mark = "  (current)" if release is history[-1] else ""
        lines.append(f"{release.published:{_TIME}}  {release.name}{mark}")
        lines += [
            f"{later.published:{_TIME}}  {later.name}  (rolled back {later.rolled_back:{_TIME}})"
            for later in release.withdrawn
        ]
    return lines
