"""Requests between shards, and the records that exist only in a shard's write-ahead log.

A "part" is one shard's share of a table. A "staged" table is being loaded beside the live ones, and
serves no requests until the load commits. A "position" is a key's place in a table's hash order,
which long jobs use to work through a table in ranges.
"""

from typing import Annotated

from pydantic import Field

from shardwell.protocol import replies
from shardwell.protocol.arrays import PlainArray
from shardwell.protocol.counts import Counts
from shardwell.protocol.errors import Problem
from shardwell.protocol.limits import (
    ROWS_PER_SHARD_MAX,
    TABLES_MAX,
)
from shardwell.protocol.model import Model, Name, Namespace
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.requests import KeyArray, Record, Request, UInt63, ValueArray, Write
from shardwell.protocol.specs import Shape, Spec


class Command(Model):
    """A request from the coordinator, shard 0, to one shard.

    `term` is the term of the coordinator's Lease, and acts as a fencing token: a shard refuses a
    command from a primary that has since been replaced.
    """

    term: UInt63 | None = Field(default=None, kw_only=True)


class DescribeShard(Model, Request[replies.ShardInfo]):
    """Return this shard's memory use, and its share of each table."""


class DescribePart(Model, Request[replies.ShardInfo]):
    """Return what `GET /v1/shard` does, but list only this table, if the shard has it."""

    table: Name


class DescribeNamespace(Model, Request[replies.ShardInfo]):
    """Return what `GET /v1/shard` does, but list only the tables of one namespace."""

    namespace: Namespace = ""  # for a client, the shard sets the client's own


class DigestPart(Model, Write[replies.Digest]):
    """Return this shard's summand of a table's digest.

    The request changes nothing. It accepts a write id so that the client can poll for the result.
    """

    table: Name
    generation: Name | None = None


class StopShard(Model, Request[replies.Done]):
    """Stop this shard as SIGTERM does."""


class SaveBeforeStop(Model, Write[replies.Done]):
    """Have shard 0 take a scheduled save now, because an in-memory shard is stopping."""


class AddPart(Command, Record[replies.Done]):
    """Create this shard's share of a table: a live one, or if `staged`, one for a load to fill.

    `salt` seeds the hash order of the keys, and `expected_rows` sizes the index in advance.
    """

    spec: Spec
    generation: Name
    optimizer: Optimizer | None = None
    staged: bool = False
    salt: Annotated[int, Field(ge=0, lt=1 << 64)] | None = None
    expected_rows: Annotated[int, Field(ge=0, le=ROWS_PER_SHARD_MAX)] = 0


class LoadRows(Model, Record[replies.Done]):
    """Store rows from a checkpoint or a snapshot, bit for bit. This record has no route."""

    table: Name
    staged: bool
    keys: KeyArray
    weights: ValueArray
    state: ValueArray
    counts: PlainArray
    shape: Shape | None = None
    deleted: bool = False  # if so, the record has only keys, and their rows are deleted


class NoOpRecord(Model, Record[replies.Done]):
    """Change no table, so that a log entry can carry only metadata. This record has no route."""


class DropPart(Command, Record[replies.Done]):
    """Remove this shard's share of a table."""

    table: Name


class ConfigurePart(Command, Record[replies.Done]):
    """Change the optimizer's settings on this shard. A `spec` differs only in learning rates."""

    table: Name
    generation: Name
    optimizer: Optimizer
    spec: Spec | None = None


class ShrinkPart(Command, Write[replies.RowCountReply]):
    """Decay counts and evict rows on this shard.

    If `id` is that of an interrupted shrink, resume that one.
    """

    table: Name
    generation: Name
    counts: Counts
    id: Name


class ShrinkRange(Model, Record[replies.RowCountReply]):
    """Shrink the keys at positions `start` to `stop`. This record has no route."""

    table: Name
    generation: Name
    counts: Counts
    start: UInt63
    stop: UInt63
    staged: bool | None = None


class ClearPart(Command, Record[replies.RowCountReply]):
    """Empty this shard's share of a table. A repeat with the same `id` does nothing."""

    table: Name
    generation: Name
    id: Name | None = None


class MarkLoss(Model, Record[replies.Done]):
    """Mark these live and staged parts as having lost writes. This record has no route."""

    cause: str
    tables: list[Name] = Field(default_factory=list)
    staged: list[Name] = Field(default_factory=list)
    discards_rows: bool = False


class AcceptPart(Command, Record[replies.Done]):
    """Serve this shard's share of a table again, although it has lost writes."""

    table: Name
    generation: Name


class CompareMarks(Model, Request[replies.Marks]):
    """Exchange with the shard `shard` how far each knows that the other's log had come."""

    shard: UInt63
    marks: replies.Marks


class Fence(Command, Write[replies.Done]):
    """Quarantine these tables, which other shards have lost, until the next such command.

    By table name, `problems` has the error to reply with, and `generations` the generations to
    which it applies.
    """

    problems: dict[Name, Problem]
    generations: dict[Name, list[Name]]


class Reconcile(Model, Request[replies.Done]):
    """Have shard 0 inspect all shards soon, and finish or undo any incomplete change."""


class SavePart(Command, Write[replies.SavedPieces]):
    """Write this shard's pieces of a checkpoint.

    `tables` maps names to generations. `bases` maps a table to the id of an earlier save, to write
    only the changes since then. `rebased` does the same for a table that is to be written in full,
    with those changes beside it for serving shards.
    """

    name: Name
    save_id: Name
    tables: dict[Name, Name]
    bases: dict[Name, Name] = Field(default_factory=dict)
    rebased: dict[Name, Name] = Field(default_factory=dict)


class PurgePart(Command, Write[replies.Done]):
    """Rewrite the data folders of this shard and its backup, without the deleted rows."""


class PurgeBackup(Command, Write[replies.Done]):
    """Rewrite this replica's data folder. Its primary sends this."""


class TableLoad(Model):
    """The settings with which one saved table, `source`, is loaded."""

    source: Name
    spec: Spec
    optimizer: Optimizer
    weights_only: bool


class StageLoad(Command, Write[replies.Done]):
    """Prepare a load: read and verify this shard's rows of a checkpoint, into staged tables."""

    name: Name
    save_id: Name
    generation: Name
    merge: bool
    tables: Annotated[list[TableLoad], Field(max_length=TABLES_MAX, fail_fast=True)]


class StageImport(Command, Record[replies.Done]):
    """Take the table that an import filled out of service, and hold it as a staged load."""

    table: Name
    generation: Name
    into: Name
    new_generation: Name
    merge: bool


class MergeRange(Model, Record[replies.Done]):
    """Move the staged rows at positions `start` to `stop` into the live table.

    This record is one step of a merging load, and has no route.
    """

    table: Name
    weights_only: bool
    start: UInt63
    stop: UInt63


class CommitLoad(Command, Record[replies.Done]):
    """Commit a load: its staged tables replace the live ones, or are merged into them."""

    generation: Name
    merge: bool
    weights_only: bool = False  # a merge then keeps the live rows' counts
    is_merged: bool | None = None  # whether `MergeRange` records have already moved the rows
    held_back: list[Name] | None = None  # tables that stay staged, as their merge has failed


class DiscardLoad(Command, Record[replies.Done]):
    """Abort a load, and free these staged `tables`, or by default all."""

    tables: list[Name] | None = None


# Requests between the two replicas of a shard.


class Replicate(Model, Request[replies.ReplicationProgress]):
    """Send the backup the bytes at `offset` of the primary's stream of log entries.

    Offset 0 starts a new stream. With `is_synced`, the backup replies only once everything that it
    has received is synced to disk.
    """

    term: UInt63
    stream: Name
    offset: UInt63
    data: PlainArray | None = None
    is_synced: bool | None = None


class GetStanding(Model, Request[replies.ReplicaStatus]):
    """Return this process's role and replication progress. A backup answers too."""


class Nudge(Model, Request[replies.ReplicationProgress]):
    """Have this replica re-read the Lease now, and return its replication progress."""
