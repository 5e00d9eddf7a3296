"""`channels list` and `delete`, and the check of a channel's name for the release commands."""

from typing import Annotated

import typer

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Namespace,
    Store,
    Url,
    Yes,
    confirm_loss,
    connect,
    print_json,
    require_distinct,
    stderr_console,
    stdout_console,
)

app = typer.Typer(no_args_is_help=True, help="List and delete release channels.")


@app.command("list")
def list_all(
    url: Url = DEFAULT_URL, store: Store = None, namespace: Namespace = "", as_json: Json = False
) -> None:
    """List the channels, each with its current release and the one before."""
    from shardwell_server.cli.columns import format_rows
    from shardwell_server.cli.inventory import list_channels, require_namespace
    from shardwell_server.monitoring.views import channel_rows

    listing = list_channels(url, store, namespace)
    if not (listing.channels or listing.unreadable):
        require_namespace(url, store, namespace)
    for cause in listing.unreadable.values():
        stderr_console.print(cause)
    if as_json:
        print_json(listing.model_dump(mode="json"))
    else:
        stdout_console.print(format_rows(channel_rows(listing)) or "nothing has been published")


@app.command()
def delete(
    names: Annotated[list[str], typer.Argument(help="Names of the channels.")],
    url: Url = DEFAULT_URL,
    store: Store = None,
    namespace: Namespace = "",
    yes: Yes = False,
) -> None:
    """Delete channels with their history. Their checkpoints stay, but may then be pruned."""
    from shardwell.protocol.admin_requests import DeleteChannel
    from shardwell_server.cli.inventory import call, require_known

    require_distinct(names, "channel")
    existing = _channel_names(url, store, namespace)
    for name in names:
        require_known("channel", name, existing)
    confirm_loss(
        f"A cluster that serves {' or '.join(names)} has nothing to serve after its next restart.\n"
        "Delete anyway?",
        yes=yes,
    )
    with connect(url, store) as ps:
        for name in names:
            call(ps, DeleteChannel(name))
            stdout_console.print(f"deleted channel {name}")


def confirm_new_channel(
    url: str, store: str | None, namespace: str, channel: str, *, yes: bool
) -> None:
    """Before a first release, say that its channel is new if that looks like a typing error.

    On a terminal, also ask whether to create it.
    """
    if hint := suggest_channel(url, store, namespace, channel):
        stderr_console.print(f"channel {channel!r} is new, so no cluster may be serving it{hint}")
        confirm_loss(f"Create {channel!r}?", yes=yes)


def require_channel(url: str, store: str | None, namespace: str, channel: str) -> None:
    from shardwell_server.cli.inventory import require_known

    require_known("channel", channel, _channel_names(url, store, namespace))


def suggest_channel(url: str, store: str | None, namespace: str, channel: str) -> str:
    """Return the sentence that names similar channels, or "" if `channel` exists or none is."""
    from shardwell.protocol.suggestions import did_you_mean, similar_names

    existing = _channel_names(url, store, namespace)
    return "" if channel in existing else did_you_mean(similar_names(channel, existing))


def _channel_names(url: str, store: str | None, namespace: str) -> list[str]:
    from shardwell_server.cli.inventory import list_channels

    listing = list_channels(url, store, namespace)
    return [*listing.channels, *listing.unreadable]
