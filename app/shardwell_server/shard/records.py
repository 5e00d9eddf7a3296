"""Records that exist only inside the server. Those that a request can carry are in `protocol`."""

from dataclasses import dataclass
from typing import Any

from shardwell.protocol.bundles import Bundle, PushBundle, SetBundle
from shardwell.protocol.replies import Done
from shardwell.protocol.requests import DataWrite, Record, Restore
from shardwell.protocol.shard_requests import LoadRows
from shardwell_server.storage.table import Table


@dataclass(slots=True)
class PushSequence(DataWrite[Done]):
    """Apply several bundles of gradients in order, atomically.

    This is the internal form of a multi-table JSON push. Such a push may name a table more than
    once, which a single bundle cannot express.
    """

    bundles: list[Bundle]


@dataclass(frozen=True)
class ReinstateTables(Record[Done]):
    """Make these tables, which were live before, the only live ones.

    This record cannot be logged. Only a read-only shard, which has no write-ahead log, uses it to
    return to an earlier version.
    """

    tables: list[Table]


def adds_rows(record: Record[Any]) -> bool:
    """Return whether a record may add rows, so that a full shard has to refuse it."""
    if isinstance(record, LoadRows):
        return not record.deleted
    return isinstance(record, PushBundle | SetBundle | PushSequence | Restore)
