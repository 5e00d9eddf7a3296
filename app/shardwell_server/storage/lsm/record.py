"""The snapshot record that refers to sorted runs. It is the LSM tree's manifest."""

from shardwell.protocol import replies
from shardwell.protocol.arrays import PlainArray
from shardwell.protocol.model import Model, Name
from shardwell.protocol.requests import KeyArray, Record, UInt63


class DiskRows(Model, Record[replies.Done]):
    """Part of the snapshot of one table segment. No route accepts this record.

    A segment's first record lists its `runs` and gives its total key count in `held`. Later records
    carry what the runs lack: first the deleted keys, in `gone`, and then the dirty `rows`, in their
    in-memory layout.

    `shelf` is the segment's number, and `version` is that of the block format. The field names are
    stored in snapshots, so they cannot change.
    """

    table: Name
    staged: bool
    shelf: UInt63
    version: UInt63
    gone: KeyArray
    rows: PlainArray
    runs: PlainArray | None = None
    held: UInt63 = 0
