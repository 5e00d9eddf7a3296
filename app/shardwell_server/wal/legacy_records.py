"""Converts the records that only earlier versions logged to today's, as recovery reads them.

No other module knows these forms. A log keeps them until the next snapshot, even after its folder
has been upgraded, so they are recognized by their kind and not by the folder's format version.
"""

from typing import Any

from shardwell.protocol.requests import Pushes, Record, RowWrite
from shardwell.protocol.shard_requests import CommitLoad, MergeRange
from shardwell_server.shard.record_handlers import tables_to_merge
from shardwell_server.shard.records import PushSequence
from shardwell_server.shard.shard import Shard
from shardwell_server.shard.table_writes import as_bundle, as_record
from shardwell_server.storage.table import STEP_ROWS, ranges_from
from shardwell_server.wal.entries import LogEntry


def upgrade_entry(shard: Shard, entry: LogEntry) -> list[LogEntry]:
    """Return the entries to replay in place of `entry`. The last has its LSN and write id.

    A conversion reads the shard's tables, so all earlier entries must have been replayed. It raises
    if the record is invalid, which only the last record in a log of 0.1 can be.
    """
    *steps, last = _upgrade_record(shard, entry.record)
    return [*(LogEntry(0, step) for step in steps), entry._replace(record=last)]


def _upgrade_record(shard: Shard, record: Record[Any]) -> list[Record[Any]]:
    match record:
        case RowWrite():  # 0.1 and 0.2 logged a JSON push or set as they received it
            return [as_record(shard.catalog, record)]
        case Pushes():
            return [PushSequence([as_bundle(shard.catalog, push) for push in record.unpacked()])]
        case CommitLoad(merge=True) if not record.is_merged:  # 0.1 merged within the commit
            return [*_merge_steps(shard, record), record.with_changes({"is_merged": True})]
    return [record]


def _merge_steps(shard: Shard, commit: CommitLoad) -> list[MergeRange]:
    steps = []
    for name in tables_to_merge(shard, commit):
        step_length = len(shard.catalog.staged[name].page(0, STEP_ROWS))
        for positions in ranges_from(0, step_length):
            steps.append(MergeRange(name, commit.weights_only, positions.start, positions.stop))
    return steps
