"""Finds what a command would discard for good, and asks the user about it.

It errs towards asking: after a resize or a restart, a saved table may count as changed until its
next save.
"""

from collections.abc import Collection, Iterable, Sequence

import shardwell as sw
from shardwell.cluster.state import ClusterState
from shardwell.protocol.model import split_name
from shardwell.protocol.replies import Checkpoint, Checkpoints
from shardwell_server.checkpoints.kept import is_kept
from shardwell_server.cli.common import can_ask, confirm_loss, connect
from shardwell_server.cli.inventory import list_checkpoints
from shardwell_server.monitoring.unsaved import saved_versions, unsaved_tables


def confirm_unsaved(
    url: str, namespace: str, tables: Iterable[str], question: str, *, yes: bool
) -> None:
    """Ask `question` on a terminal if any of these live tables has changes in no checkpoint."""
    if not can_ask(yes=yes):
        return
    try:
        checkpoints = list_checkpoints(url).checkpoints
    except sw.CheckpointError:  # without a working store, nothing is known to be saved
        checkpoints = []
    with connect(url, namespace=namespace) as ps:
        cluster_state = ClusterState(ps.shards())
    if unsaved := unsaved_tables(cluster_state, tables, checkpoints):
        lines = [f"Table {table!r} has changes that are in no checkpoint." for table in unsaved]
        confirm_loss("\n".join([*lines, question]), yes=yes)


def last_copies(deleted: Collection[str], listing: Checkpoints) -> list[str]:
    """Describe what only the `deleted` checkpoints hold, in one sentence per checkpoint.

    Names are qualified with their namespace, as in `listing`.
    """
    survivors = [saved for saved in listing.checkpoints if saved.name not in deleted]
    lines = [
        f"Checkpoint {name!r} cannot be read, so it may be the last copy of a model."
        for name in listing.unreadable
        if name in deleted
    ]
    for checkpoint in listing.checkpoints:
        if checkpoint.name not in deleted:
            continue
        if lost := _contents_only_in(checkpoint, survivors):
            lines.append(f"Checkpoint {checkpoint.name!r} has the last copy of {', '.join(lost)}.")
        elif is_kept(checkpoint.name):  # a listing does not show dense weights or divergence
            lines.append(
                f"Checkpoint {checkpoint.name!r} was kept because a save did not fully replace it, "
                "so it may be the last copy of a model."
            )
    return lines


def _contents_only_in(checkpoint: Checkpoint, survivors: Sequence[Checkpoint]) -> list[str]:
    """Name the tables and attachments of which no survivor has the same or a later version.

    A table's origin is its lineage id, which stays the same while it is trained, saved and loaded.
    A newer checkpoint with the same origin therefore has a later version of that table.
    """
    namespace = split_name(checkpoint.name).namespace
    # Another namespace's descendant is a fork, and does not replace this namespace's model.
    successors = [
        survivor
        for survivor in survivors
        if split_name(survivor.name).namespace == namespace
        and survivor.created >= checkpoint.created
        and not checkpoint.origins.items().isdisjoint(survivor.origins.items())
    ]
    versions = saved_versions(survivors)
    origins = {origin for successor in successors for origin in successor.origins.items()}
    attachments = {name for successor in successors for name in successor.attachments}
    return [
        f"table {table!r}"
        for table, rows in checkpoint.tables.items()
        if rows
        and (checkpoint.stamps.get(table), rows) not in versions
        and (table, checkpoint.origins.get(table)) not in origins
    ] + [f"attachment {name!r}" for name in checkpoint.attachments if name not in attachments]
