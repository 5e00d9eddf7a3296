"""The effect of each kind of record on a shard's tables.

A record is handled in two phases, both under the write locks of its tables:

1. Prepare validates the record and reserves its memory. It changes nothing, so it may raise.
2. Apply makes the change, and must not fail, because the record is in the write-ahead log by then.

Only the commit pipeline runs handlers. Those of records that lock different tables may run
concurrently. A handler must be deterministic, so that replay and a backup get bit-identical rows.
"""

from typing import Any

from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.requests import Record
from shardwell_server.shard.record_handlers import loads, losses, rows, tables
from shardwell_server.shard.record_handlers.base import (
    DONE,
    RecordHandler,
    is_being_merged,
    staged_table,
)
from shardwell_server.shard.record_handlers.loads import tables_to_merge
from shardwell_server.shard.record_handlers.tables import drop_all_tables

__all__ = [
    "DONE",
    "drop_all_tables",
    "handler_for",
    "is_being_merged",
    "staged_table",
    "tables_to_merge",
]

_HANDLERS = rows.handlers | tables.handlers | loads.handlers | losses.handlers


def handler_for(record: Record[Any]) -> RecordHandler:
    """Return the handler for a record's class, or raise if there is none."""
    if (handler := _HANDLERS.get(type(record))) is None:
        raise ShardwellError(f"the shard has no handler for the record {type(record).__name__}")
    return handler
