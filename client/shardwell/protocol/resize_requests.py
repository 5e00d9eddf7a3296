"""What is asked for a resize: by an operator, by shard 0 of the others, and between shards."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from shardwell.protocol import replies
from shardwell.protocol.arrays import NamedArrays, PlainArray
from shardwell.protocol.group_requests import Rank
from shardwell.protocol.layout import Layout
from shardwell.protocol.limits import SHARDS_MAX, TABLES_MAX
from shardwell.protocol.model import Model, Name
from shardwell.protocol.requests import (
    ClusterWrite,
    KeyArray,
    Position,
    Record,
    Request,
    ValueArray,
    Write,
)
from shardwell.protocol.shard_requests import AddPart, Order

Urls = Annotated[
    list[Annotated[str, Field(max_length=2048)]], Field(min_length=1, max_length=SHARDS_MAX)
]
Rate = Annotated[float, Field(ge=1)]


class Resize(ClusterWrite[replies.Resized]):
    """Move the rows to `peers`, or to this many `shards`, while training goes on."""

    peers: Urls | None = None
    shards: Annotated[int, Field(ge=1, le=SHARDS_MAX)] | None = None
    rows_per_second: Rate | None = None

    @model_validator(mode="after")
    def _check_form(self) -> Self:
        if (self.peers is None) == (self.shards is None):
            raise ValueError("give either peers or shards")
        return self


class CancelResize(Model, Request[replies.Done]):
    """End the resize that is under way, unless it has committed."""


class Placement(Model, Record[replies.Done]):
    """All that a shard knows of where rows are. As a record, it replaces that. No route takes it.

    `counts` are the numbers of shards that the cluster has had. While a `resize` copies, and then
    is fenced, rows are on their way to `target`. While it cleans, the shard holds others' rows.
    """

    epoch: Position
    peers: Urls
    counts: list[int]
    resize: Name | None = None
    stage: Literal["copying", "fenced", "cleaning"] | None = None
    target: Urls | None = None
    retired: list[str] = Field(default_factory=list)  # by the last resize

    @property
    def layout(self) -> Layout:
        return Layout(self.epoch, tuple(self.peers))

    @property
    def next_layout(self) -> Layout:
        assert self.target is not None
        return Layout(self.epoch + 1, tuple(self.target))


class CleanRange(Model, Record[replies.Done]):
    """Remove other shards' keys at these positions. No route takes it."""

    table: Name
    start: Position
    stop: Position


class TakeLayout(Model, Write[replies.Done]):
    """For a shard that has restarted empty, with the flags of before a resize."""

    placement: Placement


class ResizeOrder(Order, Write[replies.Done]):
    resize: Name


class PlanResize(ResizeOrder):
    """Get ready to send and take rows. A spare creates the `tables`."""

    placement: Placement
    tables: Annotated[list[AddPart], Field(max_length=2 * TABLES_MAX, fail_fast=True)]


class CopyRows(ResizeOrder):
    """Send every row that moves. From then on, the shard sends each again when it changes."""

    rows_per_second: Rate | None = None


class HoldSteps(Order, Write[replies.StepsReached]):
    """Apply no further sync step, but bring each of these groups to this one."""

    resize: Name
    steps: dict[Name, Position] = Field(default_factory=dict)


class FenceRows(ResizeOrder):
    """Stop serving, and hand over the last changes and all else that moves."""


class ConfirmResize(ResizeOrder):
    """Say that no restart has come between, and sync what has arrived."""


class EndResize(ResizeOrder):
    """Take the new layout, or keep the old one. Then remove what belongs to other shards."""

    is_committed: bool


class MoveRows(Model, Write[replies.Removed]):
    """Rows as their present owner has them, or keys that it no longer has.

    The answer is how many more rows this shard then holds.
    """

    resize: Name
    table: Name
    keys: KeyArray
    weights: ValueArray
    state: ValueArray
    counts: PlainArray
    deleted: bool


class MoveMemos(Model, Write[replies.Done]):
    """What a spare must know of groups and tables, or shard 0 of a retiring shard's clients."""

    resize: Name
    memos: list[Annotated[tuple[str, str, dict[str, Any]], WithJsonSchema({"type": "array"})]]


class MoveMessage(Model, Write[replies.Done]):
    """A message whose mailbox moves here; or with `is_lost`, the news that some may be missing."""

    resize: Name
    group: Name
    to: Rank
    type: Name
    sender: Rank
    number: Position
    arrays: NamedArrays = Field(default_factory=dict)
    is_lost: bool = False
