"""`checkpoints list`, `verify` and `delete`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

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
    format_size,
    print_json,
    require_distinct,
    stdout_console,
)

if TYPE_CHECKING:
    import shardwell as sw
    from shardwell.protocol.replies import Checkpoints

app = typer.Typer(no_args_is_help=True, help="List, verify and delete checkpoints.")
Names = Annotated[list[str], typer.Argument(help="Names of the checkpoints.")]


@app.command("list")
def list_all(
    url: Url = DEFAULT_URL, store: Store = None, namespace: Namespace = "", as_json: Json = False
) -> None:
    """List the checkpoints, oldest first."""
    with connect(url, store) as ps:
        checkpoints = ps.checkpoints()
    if as_json:
        print_json({"checkpoints": [saved.model_dump(mode="json") for saved in checkpoints]})
        return
    view = Table("name", "created (UTC)", "rows", "added", "base", box=box.SIMPLE)
    for column in view.columns:
        column.overflow = "fold"
    for checkpoint in checkpoints:
        created = f"{checkpoint.created:%Y-%m-%d %H:%M:%S}"
        rows = f"{sum(checkpoint.tables.values()):,}"
        view.add_row(checkpoint.name, created, rows, format_size(checkpoint.bytes), checkpoint.base)
    stdout_console.print(view)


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
            raise sw.NotFoundError(f"there is no checkpoint {name!r}", "checkpoint_not_found")
        if name not in unprotected and not ps.prune(name, keep=0, dry_run=True):
            raise sw.ConflictError(
                f"checkpoint {name!r} cannot be deleted: it is one of the last two releases of a "
                "channel. Publish others first",
                "published",
            )
    # Only a real delete tells whether a channel protects an unreadable one, so those go first.
    return sorted(names, key=lambda name: qualified(name, ps.namespace) in readable)
