"""The requests of a resize: from the operator, from the coordinator, and between shards.

The coordinator sends its commands in this order: `PlanResize`, `CopyRows`, `HoldSteps`,
`FenceRows`, `ConfirmResize`, `EndResize` and `CleanResize`.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from shardwell.protocol import replies
from shardwell.protocol.arrays import NamedArrays, PlainArray
from shardwell.protocol.group_requests import Rank
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.limits import SHARDS_MAX, TABLES_MAX
from shardwell.protocol.model import Model, Name
from shardwell.protocol.requests import (
    ClusterWrite,
    KeyArray,
    Record,
    Request,
    UInt63,
    ValueArray,
    Write,
)
from shardwell.protocol.shard_requests import AddPart, Command

Urls = Annotated[
    list[Annotated[str, Field(max_length=2048)]], Field(min_length=1, max_length=SHARDS_MAX)
]
Rate = Annotated[float, Field(ge=1)]


class Resize(ClusterWrite[replies.ResizeReply]):
    """Move the rows to `peers`, or to this many `shards`, while training continues."""

    peers: Urls | None = None
    shards: Annotated[int, Field(ge=1, le=SHARDS_MAX)] | None = None
    rows_per_second: Rate | None = None

    @model_validator(mode="after")
    def _check_form(self) -> Self:
        if (self.peers is None) == (self.shards is None):
            raise ValueError("give either peers or shards")
        return self


class CancelResize(Model, Request[replies.Done]):
    """Cancel the resize that is in progress, unless it has committed."""


class Placement(Model, Record[replies.Done]):
    """A shard's view of where rows live. As a log record, which has no route, it replaces the view.

    `counts` lists the numbers of shards that the cluster has had. During a `resize`, rows move to
    `target` in the stages "copying" and "fenced". In "cleaning", the shard is deleting the rows
    that now belong to other shards.
    """

    epoch: UInt63
    peers: Urls
    counts: list[int]
    resize: Name | None = None
    stage: Literal["copying", "fenced", "cleaning"] | None = None
    target: Urls | None = None
    retired: list[str] = Field(default_factory=list)  # URLs that the last resize removed

    @property
    def layout(self) -> ShardLayout:
        return ShardLayout(self.epoch, tuple(self.peers))

    @property
    def next_layout(self) -> ShardLayout:
        assert self.target is not None
        return ShardLayout(self.epoch + 1, tuple(self.target))


class DropForeignRange(Model, Record[replies.Done]):
    """Delete the rows at positions `start` to `stop` that belong to other shards.

    This record has no route.
    """

    table: Name
    start: UInt63
    stop: UInt63


class TakeLayout(Model, Write[replies.Done]):
    """Give the current layout to a shard that restarted empty, with flags from before a resize."""

    placement: Placement


class ResizeCommand(Command, Write[replies.Done]):
    """A command that belongs to the resize with the id `resize`."""

    resize: Name


class PlanResize(ResizeCommand):
    """Prepare to send and receive rows. A spare creates the `tables`."""

    placement: Placement
    tables: Annotated[list[AddPart], Field(max_length=2 * TABLES_MAX, fail_fast=True)]


class CopyRows(ResizeCommand):
    """Send every row that moves to its new shard, and from then on resend the rows that change."""

    rows_per_second: Rate | None = None


class HoldSteps(Command, Write[replies.StepsReached]):
    """Pause sync steps, after letting each group in `steps` reach the given step number."""

    resize: Name
    steps: dict[Name, UInt63] = Field(default_factory=dict)


class FenceRows(ResizeCommand):
    """Stop serving, and send the last changed rows and all other state that moves."""


class ConfirmResize(ResizeCommand):
    """Confirm that this shard has not restarted during the resize, and sync the received rows."""


class EndResize(ResizeCommand):
    """Adopt the new layout or keep the old one. A shard that is outside it empties itself."""

    is_committed: bool


class CleanResize(Command, Write[replies.Done]):
    """Delete the rows that the last resize has left on this shard, and that others own."""


class MoveRows(Model, Write[replies.RowCountReply]):
    """Store rows sent by their current owner or, if `deleted` is true, delete these keys.

    The reply is the net number of rows that this shard gained.
    """

    resize: Name
    table: Name
    keys: KeyArray
    weights: ValueArray
    state: ValueArray
    counts: PlainArray
    deleted: bool


class MoveMemos(Model, Write[replies.Done]):
    """Store log metadata from another shard.

    A spare receives the metadata of groups and tables. Shard 0 receives the deduplication state of
    a retiring shard's clients. Each of `memos` is a topic, a key and the content.
    """

    resize: Name
    memos: list[Annotated[tuple[str, str, dict[str, Any]], WithJsonSchema({"type": "array"})]]


class MoveMessage(Model, Write[replies.Done]):
    """Store a message whose mailbox moves to this shard.

    With `is_lost`, there is no message: the request reports that some may have been lost.
    """

    resize: Name
    group: Name
    to: Rank
    type: Name
    sender: Rank
    number: UInt63
    arrays: NamedArrays = Field(default_factory=dict)
    is_lost: bool = False
