"""Saves and loads every namespace of a job's cluster, as the job's scheduled saves."""

from typing import NamedTuple

from shardwell.protocol.model import EVERY_NAMESPACE, is_temporary, split_name
from shardwell.protocol.requests import ListCheckpoints
from shardwell.sync import SyncClient, connect_sync
from shardwell_server.cli.inventory import call
from shardwell_server.cli.job.shards import RunningCluster
from shardwell_server.coordinator.schedule import SaveSchedule, is_scheduled

SAVES_KEPT = 2  # one of each incremental chain


class StoredSaves(NamedTuple):
    """One job's saves, by their names with the namespace."""

    readable: list[str]  # oldest first
    unreadable: dict[str, str]  # the cause for each

    def latest(self) -> dict[str, str]:
        """Return the newest readable save of each namespace that has one."""
        return {split_name(name).namespace: name for name in self.readable}

    def standing_for(self, final_saves: list[str]) -> list[str] | None:
        """Return the saves that hold the rows of `final_saves`, or None if any is lost.

        The schedule runs until the shards stop, so it may prune a final save for a later one, which
        has the same rows.
        """
        names = []
        for name in final_saves:
            latest = self.latest().get(split_name(name).namespace, "")
            if name not in self.readable and latest < name:
                return None
            names.append(name if name in self.readable else latest)
        return names


def list_saves(store: str, save_name: str) -> StoredSaves:
    with connect_sync("local", checkpoints=store, namespace=EVERY_NAMESPACE) as ps:
        return _list_saves(ps, save_name)


def save_all(cluster: RunningCluster, save_name: str) -> list[str]:
    """Save every namespace that has tables, and return the checkpoints' names."""
    with connect_sync(cluster.url, token=cluster.token, namespace=EVERY_NAMESPACE) as ps:
        shards = ps.wrapped.planner.connection.cluster
        for error in ps.thread.run(SaveSchedule(1, save_name, SAVES_KEPT).save_all(shards)):
            raise error
        in_use = {split_name(table).namespace for table in ps.tables() if not is_temporary(table)}
        latest = _list_saves(ps, save_name).latest()
    return [latest[namespace] for namespace in sorted(in_use & latest.keys())]


def load_all(cluster: RunningCluster, names: list[str]) -> None:
    for name, namespace in map(split_name, names):
        with connect_sync(cluster.url, token=cluster.token, namespace=namespace) as ps:
            ps.load(name)


def _list_saves(ps: SyncClient, save_name: str) -> StoredSaves:
    def is_own(name: str) -> bool:
        return is_scheduled(split_name(name).bare, save_name)

    listing = call(ps, ListCheckpoints())
    return StoredSaves(
        sorted(checkpoint.name for checkpoint in listing.checkpoints if is_own(checkpoint.name)),
        {name: cause for name, cause in listing.unreadable.items() if is_own(name)},
    )
