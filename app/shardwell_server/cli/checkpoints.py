"""The `checkpoints` commands. `show` and `copy` have files of their own."""

from typing import TYPE_CHECKING, Annotated

import typer

from shardwell_server.cli import checkpoint_copy, checkpoint_show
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
    require_distinct,
    stderr_console,
    stdout_console,
)
from shardwell_server.cli.data_folders import describe_store

if TYPE_CHECKING:
    import shardwell as sw
    from shardwell.protocol.replies import Checkpoints

app = typer.Typer(no_args_is_help=True, help="List, show, verify, copy and delete checkpoints.")
Names = Annotated[list[str], typer.Argument(help="Names of the checkpoints.")]


@app.command("list")
def list_all(
    url: Url = DEFAULT_URL, store: Store = None, namespace: Namespace = "", as_json: Json = False
) -> None:
    """List the checkpoints, oldest first."""
    from shardwell.protocol.admin_requests import ListChannels
    from shardwell.protocol.requests import ListCheckpoints
    from shardwell_server.cli.columns import format_rows
    from shardwell_server.cli.inventory import call, require_namespace
    from shardwell_server.monitoring.views import channels_by_checkpoint, checkpoint_rows

    with connect(url, store) as ps:
        listing, channels = call(ps, ListCheckpoints()), call(ps, ListChannels())
    checkpoints = listing.checkpoints
    if not (checkpoints or listing.unreadable):
        require_namespace(url, store, namespace)
    for cause in listing.unreadable.values():
        stderr_console.print(cause)
    if as_json:
        published = channels_by_checkpoint(channels)
        summaries = [
            saved.model_dump(mode="json") | {"published": published[saved.name]}
            for saved in checkpoints
        ]
        print_json({"checkpoints": summaries, "unreadable": listing.unreadable})
        return
    source = describe_store(store) if store else f"the store of {url}"
    where = f"namespace {namespace!r}" if namespace else "the default namespace"
    stdout_console.print(
        format_rows(checkpoint_rows(checkpoints, channels))
        or f"{where} has no {'readable ' * bool(listing.unreadable)}checkpoints in {source}"
    )


app.command()(checkpoint_show.show)
app.command()(checkpoint_copy.copy)


@app.command()
def verify(
    names: Names, url: Url = DEFAULT_URL, store: Store = None, namespace: Namespace = ""
) -> None:
    """Read every file that the checkpoints need, and verify its checksum."""
    from shardwell_server.cli.inventory import list_checkpoints, stored_name

    require_distinct(names, "checkpoint")
    if len(names) > 1:
        # Verifying can take hours, so names that cannot be listed go first and fail at once.
        readable = {saved.name for saved in list_checkpoints(url, store).checkpoints}
        names = sorted(names, key=lambda name: stored_name(name, namespace) in readable)
    with connect(url, store) as ps:
        for name in names:
            stdout_console.print(f"{ps.verify_checkpoint(name).name} is intact")


@app.command()
def delete(
    names: Names,
    url: Url = DEFAULT_URL,
    store: Store = None,
    namespace: Namespace = "",
    yes: Yes = False,
) -> None:
    """Delete checkpoints. Files that another checkpoint builds on stay until it is deleted too."""
    from shardwell_server.cli.data_loss import last_copies
    from shardwell_server.cli.inventory import list_checkpoints, stored_name

    require_distinct(names, "checkpoint")
    with connect(url, store) as ps:
        if len(names) > 1:
            names = _checked_for_deletion(ps, names, list_checkpoints(url, store))
        if can_ask(yes=yes):
            deleted = {stored_name(name, namespace) for name in names}
            if losses := last_copies(deleted, list_checkpoints(url, store)):
                confirm_loss("\n".join([*losses, "Delete anyway?"]), yes=yes)
        for name in names:
            ps.delete_checkpoint(name)
            stdout_console.print(f"deleted {name}")


def _checked_for_deletion(
    ps: "sw.SyncClient", names: list[str], listing: "Checkpoints"
) -> list[str]:
    """Raise if a checkpoint is missing or published. Return the names in the order to delete."""
    import shardwell as sw
    from shardwell.protocol.model import qualified
    from shardwell_server.cli.inventory import checkpoint_not_found

    readable = {saved.name for saved in listing.checkpoints}
    # A dry run lists the readable checkpoints that no channel protects. `*` leaves out those that
    # a save kept, so a name that it does not return is tried again as its own pattern.
    unprotected = ps.prune("*", keep=0, dry_run=True)
    for name in names:
        if "@" in name:
            raise sw.InvalidInputError(f"{name!r} is not a name: use --namespace to choose one")
        if qualified(name, ps.namespace) in listing.unreadable:
            continue
        if qualified(name, ps.namespace) not in readable:
            raise checkpoint_not_found(qualified(name, ps.namespace), listing)
        if name not in unprotected and not ps.prune(name, keep=0, dry_run=True):
            raise sw.ConflictError(
                f"checkpoint {name!r} cannot be deleted: it is one of the last two releases of a "
                "channel. Publish others first",
                "published",
            )
    # Only a real delete tells whether a channel protects an unreadable one, so those go first.
    return sorted(names, key=lambda name: qualified(name, ps.namespace) in readable)
