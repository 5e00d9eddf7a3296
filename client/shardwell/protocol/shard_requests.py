"""What is asked of one shard for the cluster's sake, and what only its journal takes."""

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
from shardwell.protocol.model import Model, Name
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.requests import KeyArray, Position, Record, Request, ValueArray, Write
from shardwell.protocol.specs import Shape, Spec

SPEAKS = 2  # a shard that speaks 1 knows none of what is marked "since 2" here


class Order(Model):
    """From shard 0, in this term of its Lease. A primary that was replaced is not obeyed."""

    term: Position | None = Field(default=None, kw_only=True)


class DescribeShard(Model, Request[replies.ShardInfo]):
    """This shard's memory, and its share of each table."""


class DescribePart(Model, Request[replies.ShardInfo]):
    """As `GET /v1/shard`, but of its tables only this one, if it has it."""

    table: Name


class DigestPart(Model, Write[replies.Digest]):
    """This shard's term of a table's digest. It changes nothing; a write id lets it be polled."""

    table: Name
    generation: Name | None = None


class StopShard(Model, Request[replies.Done]):
    """Stop this shard as SIGTERM does. It does not save."""


class AddPart(Order, Record[replies.Done]):
    """Create this shard's share of a table, or if `staged`, that of a load."""

    spec: Spec
    generation: Name
    optimizer: Optimizer | None = None
    staged: bool = False
    salt: Annotated[int, Field(ge=0, lt=1 << 64)] | None = None
    expected_rows: Annotated[int, Field(ge=0, le=ROWS_PER_SHARD_MAX)] = 0


class LoadRows(Model, Record[replies.Done]):
    """Rows of a checkpoint or a snapshot, bit for bit. No route takes it."""

    table: Name
    staged: bool
    keys: KeyArray
    weights: ValueArray
    state: ValueArray
    counts: PlainArray
    shape: Shape | None = None
    deleted: bool = False  # then it is only keys, which go


class Note(Model, Record[replies.Done]):
    """It changes no table: it only carries what a shard is to remember. No route takes it."""


class DropPart(Order, Record[replies.Done]):
    """Remove this shard's share of a table."""

    table: Name


class ConfigurePart(Order, Record[replies.Done]):
    """Change the optimizer's settings on this shard."""

    table: Name
    generation: Name
    optimizer: Optimizer


class ShrinkPart(Order, Write[replies.Removed]):
    """Decay and evict on this shard. With the `id` of one that was cut off, it finishes that."""

    table: Name
    generation: Name
    counts: Counts
    id: Name


class ShrinkRange(Model, Record[replies.Removed]):
    """One step of a shrink: the keys at these positions. No route takes it."""

    table: Name
    generation: Name
    counts: Counts
    start: Position
    stop: Position
    staged: bool | None = None  # since 2


class ClearPart(Order, Record[replies.Removed]):
    """Empty this shard's share of a table. With an `id`, it is done only once."""

    table: Name
    generation: Name
    id: Name | None = None  # since 2


class Fence(Order, Write[replies.Done]):
    """Until the next such order, refuse to serve these tables, which other shards have lost.

    `problems` has the answer for each, and `generations` says which of that name are meant.
    """

    problems: dict[Name, Problem]
    generations: dict[Name, list[Name]]


class Reconcile(Model, Request[replies.Done]):
    """Have shard 0 look at all shards soon, and finish or undo what is half done."""


class SavePart(Order, Write[replies.SavedPieces]):
    """Write this shard's pieces of a checkpoint. `tables` maps names to generations."""

    name: Name
    save_id: Name
    tables: dict[Name, Name]
    bases: dict[Name, Name] = Field(default_factory=dict)  # save ids; only changes since are wanted
    takes_decays: bool = False  # since 2; without it, a table that was shrunk is written whole


class TableLoad(Model):
    """How one saved table, `source`, becomes a live one."""

    source: Name
    spec: Spec
    optimizer: Optimizer
    weights_only: bool


class StageLoad(Order, Write[replies.Done]):
    """Read and verify this shard's rows of a checkpoint, beside the live tables."""

    name: Name
    save_id: Name
    generation: Name
    merge: bool
    tables: Annotated[list[TableLoad], Field(max_length=TABLES_MAX, fail_fast=True)]


class StageImport(Order, Record[replies.Done]):
    """Take the table that an import filled out of service, and hold it as a staged load."""

    table: Name
    generation: Name
    into: Name
    new_generation: Name
    merge: bool


class MergeRange(Model, Record[replies.Done]):
    """One step of a merge: the staged keys at these positions move to the live table.

    No route takes it.
    """

    table: Name
    weights_only: bool
    start: Position
    stop: Position


class CommitLoad(Order, Record[replies.Done]):
    """Put the staged tables in service."""

    generation: Name
    merge: bool
    weights_only: bool = False  # a merge then keeps the live rows' counts
    is_merged: bool | None = None  # whether steps have done that already


class DiscardLoad(Order, Record[replies.Done]):
    """Free the staged tables."""


# Between the two replicas of a shard.


class Replicate(Model, Request[replies.Progress]):
    """The bytes at `offset` of the primary's stream of log entries. Offset 0 starts it anew.

    If it `is_synced`, the answer waits until all of the stream so far is on the disk.
    """

    term: Position
    stream: Name
    offset: Position
    data: PlainArray | None = None
    is_synced: bool | None = None


class GetStanding(Model, Request[replies.Standing]):
    """This process's role, and how far it is. A backup answers too."""


class Nudge(Model, Request[replies.Progress]):
    """Say how far this replica is, and look at the Lease now."""
