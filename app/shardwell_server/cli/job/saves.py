"""Saves and loads every namespace of a job's cluster, as the job's scheduled saves."""

from shardwell.protocol.model import EVERY_NAMESPACE, split_name
from shardwell.sync import connect_sync
from shardwell_server.cli.job.shards import RunningCluster
from shardwell_server.coordinator.schedule import SaveSchedule, is_scheduled

SAVES_KEPT = 2  # one of each incremental chain


def latest_saves(store: str, save_name: str) -> list[str]:
    """Return the name of each namespace's newest readable save."""
    with connect_sync("local", checkpoints=store, namespace=EVERY_NAMESPACE) as ps:
        return _latest([checkpoint.name for checkpoint in ps.checkpoints()], save_name)


def save_all(cluster: RunningCluster, save_name: str) -> list[str]:
    """Save every namespace that has tables, and return the checkpoints' names."""
    with connect_sync(cluster.url, token=cluster.token, namespace=EVERY_NAMESPACE) as ps:
        shards = ps.wrapped.planner.connection.cluster
        for error in ps.thread.run(SaveSchedule(1, save_name, SAVES_KEPT).save_all(shards)):
            raise error
        namespaces = {split_name(table).namespace for table in ps.tables()}
        names = _latest([checkpoint.name for checkpoint in ps.checkpoints()], save_name)
        return [name for name in names if split_name(name).namespace in namespaces]


def load_all(cluster: RunningCluster, names: list[str]) -> None:
    for name, namespace in map(split_name, names):
        with connect_sync(cluster.url, token=cluster.token, namespace=namespace) as ps:
            ps.load(name)


def _latest(oldest_first: list[str], save_name: str) -> list[str]:
    by_namespace = {
        split_name(name).namespace: name
        for name in oldest_first
        if is_scheduled(split_name(name).bare, save_name)
    }
    return list(by_namespace.values())
