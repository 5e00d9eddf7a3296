"""Lists the tables and checkpoints of all namespaces, for commands that check before they act."""

from collections import defaultdict

from shardwell.protocol.model import EVERY_NAMESPACE, qualified, split_name
from shardwell.protocol.replies import Checkpoints
from shardwell.protocol.requests import ListCheckpoints
from shardwell_server.cli.common import connect


def list_checkpoints(url: str, store: str | None = None) -> Checkpoints:
    """List every checkpoint, as `NAME` or `NAME@NAMESPACE`, including the unreadable ones."""
    with connect(url, store, namespace=EVERY_NAMESPACE) as ps:
        # `ps.checkpoints()` would log the unreadable ones and leave them out.
        shard = ps.wrapped.planner.connection.cluster.peers[0]
        return ps.thread.run(shard.call(ListCheckpoints()))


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
