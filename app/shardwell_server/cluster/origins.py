"""Which model a table is of. Its origin stays while it is trained, saved, loaded and merged into.

A table that is created or cleared starts from nothing, and so has a new one.
"""

from collections.abc import Mapping, Sequence

from shardwell.cluster.catalog import Catalog
from shardwell.protocol.layout import unstamped
from shardwell.protocol.replies import Checkpoint
from shardwell.protocol.shard_requests import Note
from shardwell_server.log.entries import Memo
from shardwell_server.log.journal import Journal

_TOPIC = "origins"


class Origins:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def of(self, table: str, catalog: Catalog) -> str:
        part = catalog.shards[0].tables[table]
        generation = unstamped(part.generation)
        return part.cleared or self._known.get(f"{table}/{generation}", [generation])[0]

    def loaded_stamp(self, table: str, generation: str) -> str:
        return self._known.get(f"{table}/{generation}", [""])[-1]

    async def note(
        self, generation: str, origins: Mapping[str, tuple[str, str]], catalog: Catalog
    ) -> None:
        """For tables that are about to get this generation: each one's origin, and its stamp."""
        live = {f"{table}/{unstamped(stats.generation)}" for table, stats in catalog.tables.items()}
        kept = {key: origin for key, origin in self._known.items() if key in live}
        kept |= {f"{table}/{generation}": origin for table, origin in origins.items()}
        await self._journal.commit(Note(), memo=Memo(_TOPIC, "all", kept))

    @property
    def _known(self) -> Mapping[str, Sequence[str]]:
        return self._journal.memos.of(_TOPIC).get("all", {})


def supersedes(newer: Checkpoint, older: Checkpoint) -> bool:
    """Whether the tables that hold most of the older one's rows were trained on into the newer."""
    origins = set(newer.origins.values())
    carried = sum(rows for table, rows in older.tables.items() if older.origins[table] in origins)
    return 2 * carried >= sum(older.tables.values())
