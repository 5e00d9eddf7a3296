"""`publish`, `rollback`, `releases` and `prune`: what production serves, and what is kept."""

from typing import Annotated

import typer

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Namespace,
    Store,
    Url,
    connect,
    print_json,
    results,
)

Channel = Annotated[str, typer.Option(help="The channel's name.")]


def publish(
    name: Annotated[str, typer.Argument(help="The checkpoint's name.")],
    channel: Channel = "prod",
    url: Url = DEFAULT_URL,
    store: Store = None,
    namespace: Namespace = "",
) -> None:
    """Verify a checkpoint, and have every cluster that serves the channel serve it."""
    with connect(url, store) as ps:
        results.print(f"{channel} now has {ps.publish(name, channel).name}")


def rollback(
    channel: Channel = "prod",
    url: Url = DEFAULT_URL,
    store: Store = None,
    namespace: Namespace = "",
) -> None:
    """Go back to the release before. Scheduled saves stop publishing until the next `publish`."""
    with connect(url, store) as ps:
        results.print(f"{channel} is back at {ps.rollback(channel).name}")


def releases(
    channel: Channel = "prod",
    url: Url = DEFAULT_URL,
    store: Store = None,
    namespace: Namespace = "",
    as_json: Json = False,
) -> None:
    """Show a channel's releases, oldest first. The last is in force."""
    with connect(url, store) as ps:
        found = ps.releases(channel)
    if as_json:
        print_json({"releases": [each.model_dump(mode="json") for each in found]})
        return
    lines = [f"{each.published:%Y-%m-%d %H:%M:%S} UTC  {each.name}" for each in found]
    results.print("\n".join(lines) or f"nothing has been published to {channel}")


def prune(
    pattern: Annotated[str, typer.Argument(help="Such as 'day-*', in quotes.")],
    keep: Annotated[int, typer.Option(min=0, help="How many of the newest stay.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    url: Url = DEFAULT_URL,
    store: Store = None,
    namespace: Namespace = "",
) -> None:
    """Delete older checkpoints, but no recent release, and not the last of the model before."""
    with connect(url, store) as ps:
        names = ps.prune(pattern, keep=keep, dry_run=dry_run)
    verb = "would delete" if dry_run else "deleted"
    results.print("\n".join(f"{verb} {name}" for name in names) or "there is nothing to delete")
