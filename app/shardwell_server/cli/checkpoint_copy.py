"""`checkpoints copy`: back up a checkpoint to another store, or restore it from one."""

import re
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import Progress

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    OnlyNamespace,
    Store,
    Url,
    connect,
    format_size,
    is_namespace_chosen,
    print_json,
    stderr_console,
    stdout_console,
)
from shardwell_server.cli.data_folders import describe_store

if TYPE_CHECKING:
    from shardwell.protocol.replies import Checkpoints
    from shardwell_server.checkpoints.copying import CheckpointCopy

# As a folder, `s3:/bucket` or `host:backups` would give a backup that is not where it was meant.
_MISTYPED_REMOTE = re.compile(r"[\w.@-]+:(?!//)")


def copy(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="Name of the checkpoint.")],
    destination: Annotated[
        str,
        typer.Argument(
            metavar="DEST", help="The store to copy to: a folder here, or s3://bucket/prefix."
        ),
    ],
    new_name: Annotated[
        str | None, typer.Option("--name", help="The copy's name.", show_default="the same")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace a checkpoint of that name in DEST.")
    ] = False,
    url: Url = DEFAULT_URL,
    store: Store = None,
    namespace: OnlyNamespace = "",
    as_json: Json = False,
) -> None:
    """Make a verified copy of a checkpoint that stands alone, also if it is incremental.

    The other namespaces that the same `save` covered are copied too. If DEST has
    the same checkpoint already, it is only verified. --replace spares a channel's
    last two releases. With --checkpoints, the source is read directly, and both
    stores share one set of AWS_ variables.
    """
    from shardwell.protocol.model import EVERY_NAMESPACE, is_name, qualified, split_name
    from shardwell.protocol.requests import ListCheckpoints
    from shardwell_server.checkpoints.copying import is_copied, plan_copy
    from shardwell_server.checkpoints.reader import CheckpointReader
    from shardwell_server.cli.cluster_store import ClusterStore
    from shardwell_server.cli.inventory import call
    from shardwell_server.stores.locations import open_store, require_writable

    if not destination or _MISTYPED_REMOTE.match(destination):
        raise typer.BadParameter(
            "DEST must be a folder or s3://bucket/prefix. Start a folder that has a colon with ./"
        )
    if new_name is not None and (not is_name(new_name) or "@" in new_name):
        raise typer.BadParameter(
            "--name must be up to 128 of A-Z a-z 0-9 _.-, with no . or - first"
        )
    chosen = namespace if is_namespace_chosen(context) or "@" in name else None
    target_store, location = open_store(destination), describe_store(destination)
    with connect(url, store, namespace=EVERY_NAMESPACE) as ps:
        source_store = open_store(store) if store else ClusterStore(ps)
        copies = [
            plan_copy(
                CheckpointReader.of(source_store, stored),
                target_store,
                qualified(new_name, split_name(stored).namespace) if new_name else stored,
            )
            for stored in _select(name, chosen, call(ps, ListCheckpoints()))
        ]
        require_writable(destination)
        # Every name is checked before the first is copied.
        are_there = [is_copied(planned, may_replace=replace) for planned in copies]
        for planned, is_there in zip(copies, are_there, strict=True):
            if not is_there:
                _run(planned)
            if not as_json:
                stdout_console.print(_describe(planned, location, was_there=is_there))
    if as_json:
        summaries = [
            {"name": planned.target.name, "bytes": planned.size_bytes, "was_there": is_there}
            for planned, is_there in zip(copies, are_there, strict=True)
        ]
        print_json({"destination": location, "copies": summaries})


def _select(name: str, namespace: str | None, listing: "Checkpoints") -> list[str]:
    """Return the stored names to copy: one namespace's, or else all that `load` would restore."""
    from shardwell.protocol.model import qualified
    from shardwell_server.cli.cluster_saves import saved_together
    from shardwell_server.cli.inventory import find_checkpoint, stored_name

    if namespace is not None:
        return [find_checkpoint(stored_name(name, namespace), listing).name]
    together, skipped = saved_together(listing, name)
    if not together or name in listing.unreadable:
        find_checkpoint(name, listing)  # raises
    for other, cause in skipped.items():
        if qualified(name, other) in listing.unreadable:  # it may be a part of this backup
            find_checkpoint(qualified(name, other), listing)
        stderr_console.print(
            f"namespace {other!r} is not copied: {cause}. To copy it, use --namespace {other}"
        )
    return [checkpoint.name for checkpoint in together.values()]


def _run(planned: "CheckpointCopy") -> None:
    is_shown = stderr_console.is_terminal
    with Progress(console=stderr_console, transient=True, disable=not is_shown) as bar:
        task = bar.add_task(f"copying {planned.source.name}", total=planned.size_bytes)
        planned.run(lambda size_bytes: bar.advance(task, size_bytes))


def _describe(planned: "CheckpointCopy", location: str, *, was_there: bool) -> str:
    name, new_name = planned.source.name, planned.target.name
    where = location + (f" as {new_name}" if new_name != name else "")
    if was_there:
        return f"{name} is already in {where}, and is intact"
    return f"copied {name} to {where}, and verified it ({format_size(planned.size_bytes)})"
