"""Tracks which model each table belongs to, so that a new model is not mistaken for an old one.

A table's origin is an id that it keeps while it is trained, saved, loaded and merged into. A table
that is created or cleared starts from nothing, and so gets a new origin. Pruning and scheduled
publishing compare the origins of checkpoints.
"""

from collections.abc import Mapping, Sequence

from shardwell.cluster.state import ClusterState
from shardwell.protocol.layout import without_epoch
from shardwell.protocol.replies import Checkpoint
from shardwell.protocol.shard_requests import NoOpRecord
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.entries import MetadataEntry

_TOPIC, _KEY = "origins", "all"  # these names are stored in data folders


class OriginRegistry:
    """The origin and fingerprint that each loaded table came with, kept in shard 0's log."""

    def __init__(self, pipeline: CommitPipeline) -> None:
        self._pipeline = pipeline

    def origin_of(self, table: str, cluster_state: ClusterState) -> str:
        """Return the id of the table's last clear, or its loaded origin, or else its generation."""
        part = cluster_state.shards[0].tables[table]
        if part.cleared:
            return part.cleared
        generation = without_epoch(part.generation)
        entry = self._entries.get(f"{table}/{generation}")
        return generation if entry is None else entry[0]

    def loaded_fingerprint(self, table: str, generation: str) -> str:
        """Return the fingerprint that a table was loaded with, or "" if it has none."""
        entry = self._entries.get(f"{table}/{generation}")
        return "" if entry is None else entry[-1]

    async def record(
        self, generation: str, origins: Mapping[str, tuple[str, str]], cluster_state: ClusterState
    ) -> None:
        """Log the (origin, fingerprint) of tables that a load is about to give `generation`.

        Entries for generations that are no longer live are dropped at the same time.
        """
        live_keys = {
            f"{table}/{without_epoch(stats.generation)}"
            for table, stats in cluster_state.tables.items()
        }
        entries = {key: entry for key, entry in self._entries.items() if key in live_keys}
        entries |= {f"{table}/{generation}": entry for table, entry in origins.items()}
        await self._pipeline.commit(NoOpRecord(), metadata=MetadataEntry(_TOPIC, _KEY, entries))

    @property
    def _entries(self) -> Mapping[str, Sequence[str]]:
        """Maps "table/generation" to [origin, fingerprint]."""
        return self._pipeline.metadata_store.get_topic(_TOPIC).get(_KEY, {})


def supersedes(newer: Checkpoint, older: Checkpoint) -> bool:
    """Return whether `newer` continues the model of `older`.

    It does if at least half of the older checkpoint's rows are in tables whose origin it shares.
    """
    origins = set(newer.origins.values())
    shared_rows = sum(
        rows for table, rows in older.tables.items() if older.origins[table] in origins
    )
    return 2 * shared_rows >= sum(older.tables.values())
