"""Plans a `save` or `load` that covers several namespaces.

A cluster save writes one checkpoint per namespace, all with the same name. Those outside the
default namespace share an id in their metadata. A `load` restores only checkpoints with that id,
so it ignores any that a team saved on its own under the same name, and it restores them only
where they replace no live table. A `save` keeps such a team's checkpoint under another name.
"""

import logging
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from shardwell.protocol.model import is_temporary, qualified, split_name
from shardwell.protocol.replies import Checkpoint, Checkpoints
from shardwell.protocol.requests import CLUSTER_SAVE_KEY, Save
from shardwell_server.cli.common import connect, require_tables
from shardwell_server.cli.inventory import (
    checkpoint_not_found,
    list_checkpoints,
    tables_by_namespace,
)


@dataclass(frozen=True)
class NamespaceSave:
    """The arguments of one namespace's save. `tables` is None for all of them."""

    namespace: str
    tables: list[str] | None
    base: str | None
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ClusterLoad:
    """The tables to load in each namespace (None for all), and why others are skipped."""

    tables: dict[str, list[str] | None]
    skipped: dict[str, str] = field(default_factory=dict)


def plan_save(url: str, tables: list[str] | None, base: str | None) -> list[NamespaceSave]:
    """Plan a save of every namespace that has tables, or that has any of `tables`.

    A namespace that lacks `base` is saved in full. A table or base that no namespace has is an
    error.
    """
    selected = _select_tables(tables_by_namespace(url), tables)
    if set(selected) <= {""}:
        return [NamespaceSave("", tables, base)]
    with_base = set[str]()
    if base:
        listing = list_checkpoints(url)
        stored = {saved.name for saved in listing.checkpoints} | listing.unreadable.keys()
        with_base = {namespace for namespace in selected if qualified(base, namespace) in stored}
        if not with_base:
            raise checkpoint_not_found(base, listing)
    marker = {CLUSTER_SAVE_KEY: secrets.token_hex(8)}
    # The default namespace goes first: `_latest_cluster_save` relies on that order.
    return [
        NamespaceSave(
            namespace, names, base if namespace in with_base else None, marker if namespace else {}
        )
        for namespace, names in sorted(selected.items())
    ]


def run_save(url: str, name: str, step: NamespaceSave) -> Checkpoint:
    """Save one namespace as a manual save, which also keeps a checkpoint for its metadata."""
    request = Save(name, step.tables, {**step.metadata}, step.base, is_manual=True)
    with connect(url, namespace=step.namespace) as ps:
        saved = ps.thread.run(ps.wrapped.planner.connection.call_coordinator(request))
    if saved.warning is not None:
        logging.getLogger("shardwell").warning("%s", saved.warning)
    return saved


def plan_load(url: str, name: str, tables: list[str] | None) -> ClusterLoad:
    """Plan a load of the default namespace's `name`, and of what was saved together with it."""
    listing = list_checkpoints(url)
    together, skipped = saved_together(listing, name)
    # The server explains best what is wrong with a missing or unreadable checkpoint.
    if set(together) <= {""} or name in listing.unreadable:
        return ClusterLoad({"": tables}, skipped)

    available = {namespace: list(saved.tables) for namespace, saved in together.items()}
    live, selected = tables_by_namespace(url), _select_tables(available, tables)
    for namespace in filter(None, list(selected)):
        loaded = selected[namespace] or available[namespace]
        if replaced := [table for table in loaded if table in live.get(namespace, ())]:
            skipped[namespace] = f"that would replace its live tables ({', '.join(replaced)})"
            del selected[namespace]
    return ClusterLoad(selected, skipped)


def saved_together(listing: Checkpoints, name: str) -> tuple[dict[str, Checkpoint], dict[str, str]]:
    """Return the default namespace's `name` and those saved with it, and why others are not.

    Both results are by namespace, and the first has the default one first.
    """
    namesakes = _in_each_namespace(listing, name)
    members = {"", *_latest_cluster_save(namesakes)}
    skipped = {
        namespace: "its checkpoint of that name was saved separately"
        for namespace in namesakes
        if namespace not in members
    }
    for unreadable, cause in listing.unreadable.items():
        bare_name, namespace = split_name(unreadable)
        if bare_name == name and namespace:
            skipped[namespace] = cause
    return {
        namespace: namesakes[namespace] for namespace in sorted(members & {*namesakes})
    }, skipped


def _in_each_namespace(listing: Checkpoints, name: str) -> dict[str, Checkpoint]:
    return {
        split_name(saved.name).namespace: saved
        for saved in listing.checkpoints
        if split_name(saved.name).bare == name
    }


def _latest_cluster_save(namesakes: Mapping[str, Checkpoint]) -> set[str]:
    """Return the namespaces, other than the default one, that the latest cluster save covered.

    There are none if the default namespace has been saved under this name since then.
    """
    ids = {
        namespace: saved.metadata[CLUSTER_SAVE_KEY]
        for namespace, saved in namesakes.items()
        if namespace and CLUSTER_SAVE_KEY in saved.metadata
    }
    candidates = [namespace for namespace in namesakes if not namespace or namespace in ids]
    latest = max(candidates, key=lambda namespace: namesakes[namespace].created, default="")
    return {namespace for namespace in ids if latest and ids[namespace] == ids[latest]}


def _select_tables(
    available: Mapping[str, Collection[str]], wanted: Sequence[str] | None
) -> dict[str, list[str] | None]:
    """Map each namespace that has any wanted table to those tables, or to None for all."""
    if not wanted:
        return {
            namespace: None
            for namespace, tables in available.items()
            if not all(map(is_temporary, tables))
        }
    require_tables(wanted, {table for tables in available.values() for table in tables})
    return {
        namespace: matches
        for namespace, tables in available.items()
        if (matches := [table for table in wanted if table in tables])
    }
