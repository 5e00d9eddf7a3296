"""Finds the live tables whose present rows are in no checkpoint."""

from collections.abc import Iterable

from shardwell.cluster.state import ClusterState
from shardwell.protocol.model import is_temporary, qualified, split_name
from shardwell.protocol.replies import Checkpoint
from shardwell_server.monitoring.survey import Survey


def unsaved_tables(
    cluster_state: ClusterState, tables: Iterable[str], checkpoints: Iterable[Checkpoint]
) -> list[str]:
    """Return those of `tables` that are live, are not empty, and match no checkpoint."""
    saved = saved_versions(checkpoints)
    return [
        table
        for table in tables
        if (stats := cluster_state.tables.get(table))
        and (stats.rows or stats.waiting)  # keys that wait for admission have counts to lose
        and not is_temporary(table)
        # A table that some shard has lost cannot be compared, and the others still hold rows.
        and (
            table in cluster_state.faults
            or (cluster_state.fingerprint_of(table), stats.rows) not in saved
        )
    ]


def saved_versions(checkpoints: Iterable[Checkpoint]) -> set[tuple[str, int]]:
    """Return the fingerprint and row count of every saved table, which identify its contents."""
    return {
        (fingerprint, checkpoint.tables[table])
        for checkpoint in checkpoints
        for table, fingerprint in checkpoint.stamps.items()
    }


def last_checkpoints(survey: Survey) -> dict[str, Checkpoint | None] | None:
    """Map each table with unsaved changes to the newest checkpoint of its model, if it has one.

    A checkpoint of an unrelated table with the same name does not count. Return None if there is
    no telling, because a shard or the store does not answer.
    """
    error = survey.store.error
    if survey.failures or (error and error.code != "no_checkpoint_store"):
        return None
    if survey.is_read_only:
        return {}
    checkpoints, newest = survey.store.checkpoints.checkpoints, newest_checkpoints(survey)
    return {
        table: newest.get(table)
        for table in unsaved_tables(survey.state, survey.state.tables, checkpoints)
    }


def newest_checkpoints(survey: Survey) -> dict[str, Checkpoint]:
    """Map each live table that has any to the newest checkpoint of its model."""
    origins = survey.health[0].origins if 0 in survey.health else {}
    return {  # the listing is oldest first
        name: checkpoint
        for checkpoint in survey.store.checkpoints.checkpoints
        for table, origin in checkpoint.origins.items()
        if origins.get(name := qualified(table, split_name(checkpoint.name).namespace)) == origin
    }
