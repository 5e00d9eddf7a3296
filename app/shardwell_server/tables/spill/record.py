"""The record by which a snapshot refers to rows on disk."""

from shardwell.protocol import replies
from shardwell.protocol.arrays import PlainArray
from shardwell.protocol.model import Model, Name
from shardwell.protocol.requests import KeyArray, Position, Record


class DiskRows(Model, Record[replies.Done]):
    """Only a snapshot has these, and no route takes them.

    A shelf's first lists its `runs`, and says how many keys it `held` in all. Those that follow
    have what the runs lack: the keys that are `gone`, and then `rows` as a store keeps them.
    """

    table: Name
    staged: bool
    shelf: Position
    version: Position
    gone: KeyArray
    rows: PlainArray
    runs: PlainArray | None = None
    held: Position = 0
