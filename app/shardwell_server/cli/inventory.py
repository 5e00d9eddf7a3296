"""Lists what all namespaces hold, for commands that check names before they act."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import shardwell as sw
from shardwell.protocol.admin_requests import Channels, ListChannels
from shardwell.protocol.model import EVERY_NAMESPACE, qualified, split_name
from shardwell.protocol.replies import Checkpoint, Checkpoints, TableStats
from shardwell.protocol.requests import ListCheckpoints, R, Request
from shardwell.protocol.suggestions import did_you_mean, similar_names
from shardwell_server.cli.common import connect
from shardwell_server.monitoring.wording import format_names


@dataclass
class NamespaceContents:
    """What one namespace holds, by bare name. The lists include what cannot be read."""

    tables: dict[str, TableStats] = field(default_factory=dict)
    checkpoints: list[str] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)


def call(ps: sw.SyncClient, request: Request[R]) -> R:
    """Send shard 0 a request for which the client has no call, or returns only a part."""
    return ps.thread.run(ps.wrapped.planner.connection.cluster.peers[0].call(request))


def list_checkpoints(url: str, store: str | None = None) -> Checkpoints:
    """List every checkpoint, as `NAME` or `NAME@NAMESPACE`, including the unreadable ones."""
    with connect(url, store, namespace=EVERY_NAMESPACE) as ps:
        return call(ps, ListCheckpoints())


def list_channels(url: str, store: str | None, namespace: str) -> Channels:
    with connect(url, store, namespace=namespace) as ps:
        return call(ps, ListChannels())


def list_namespaces(url: str, store: str | None = None) -> dict[str, NamespaceContents]:
    """Return the namespaces that hold anything, the default one first."""
    namespaces = defaultdict[str, NamespaceContents](NamespaceContents)
    with connect(url, store, namespace=EVERY_NAMESPACE) as ps:
        for name, stats in ps.tables().items():
            namespaces[split_name(name).namespace].tables[split_name(name).bare] = stats
        try:
            checkpoints, channels = call(ps, ListCheckpoints()), call(ps, ListChannels())
        except sw.CheckpointError as error:
            if error.code != "no_checkpoint_store":
                raise
            checkpoints, channels = Checkpoints([], {}), Channels({}, {})
    for name, namespace in map(split_name, all_names(checkpoints)):
        namespaces[namespace].checkpoints.append(name)
    for name, namespace in map(split_name, [*channels.channels, *channels.unreadable]):
        namespaces[namespace].channels.append(name)
    return dict(sorted(namespaces.items()))


def all_names(listing: Checkpoints) -> list[str]:
    return [*(checkpoint.name for checkpoint in listing.checkpoints), *listing.unreadable]


def stored_name(name: str, namespace: str) -> str:
    """Return the name in the listing of the checkpoint that a user in `namespace` means."""
    return name.removesuffix("@") if "@" in name else qualified(name, namespace)


def tables_by_namespace(url: str) -> dict[str, list[str]]:
    """Return the live tables' names for each namespace that has any, the default one first."""
    with connect(url, namespace=EVERY_NAMESPACE) as ps:
        qualified_names = ps.tables()
    tables = defaultdict[str, list[str]](list)
    for table, namespace in map(split_name, qualified_names):
        tables[namespace].append(table)
    return dict(sorted(tables.items()))


def find_checkpoint(name: str, listing: Checkpoints) -> Checkpoint:
    """Return the checkpoint of this stored name, or raise an error that says why there is none."""
    for checkpoint in listing.checkpoints:
        if checkpoint.name == name:
            return checkpoint
    if name in listing.unreadable:
        raise sw.CheckpointError(listing.unreadable[name])
    raise checkpoint_not_found(name, listing)


def checkpoint_not_found(name: str, listing: Checkpoints) -> sw.NotFoundError:
    hint = did_you_mean(similar_names(name, all_names(listing)))
    return sw.NotFoundError(f"there is no checkpoint {name!r}{hint}", "checkpoint_not_found")


def require_known(kind: str, name: str, existing: Collection[str]) -> None:
    """Raise unless a channel or a namespace exists. The error names the likely ones."""
    if name not in existing:
        others = sorted(filter(None, existing))
        hint = did_you_mean(similar_names(name, others))
        known = f" ({kind}s: {format_names(others)})" if others and not hint else ""
        raise sw.NotFoundError(f"there is no {kind} {name!r}{known}{hint}")


def require_namespace(url: str, store: str | None, namespace: str) -> None:
    """Raise if a namespace holds nothing at all. Call this when a listing has come back empty."""
    if namespace not in ("", EVERY_NAMESPACE):
        require_known("namespace", namespace, list_namespaces(url, store))
