"""What the members of a group ask of shards.

A request that has to wait answers within a quarter of a second all the same, and is sent again.
"""

from typing import Annotated

from pydantic import Field

from shardwell.protocol import replies
from shardwell.protocol.arrays import NamedArrays
from shardwell.protocol.limits import GROUP_SIZE_MAX
from shardwell.protocol.model import Model, Name
from shardwell.protocol.requests import CarriesPushes, Position, R, Request, Write

Rank = Annotated[int, Field(ge=0, lt=GROUP_SIZE_MAX)]


class FromMember(Model, Request[R]):
    """`member` is new for each process that takes the rank. `epoch` is that of its layout."""

    group: Name
    rank: Rank
    member: Name
    epoch: Position | None = Field(default=None, kw_only=True)


class Join(FromMember[replies.Joined]):
    """Take a rank in a group, in place of whoever had it."""

    size: Annotated[int, Field(ge=1, le=GROUP_SIZE_MAX)]
    lease_s: Annotated[float, Field(gt=0, le=86_400)]


class Heartbeat(FromMember[replies.Done]):
    """Renew the member's lease, and drop the messages that it has `received`, by type."""

    received: dict[Name, Position] = Field(default_factory=dict)


class Leave(FromMember[replies.Left]):
    """Let the others go on without this member, or if it `failed`, give them an error."""

    failed: bool = False
    received: dict[Name, Position] = Field(default_factory=dict)


class Meet(FromMember[replies.Met]):
    """Arrive at a barrier, with arrays to be summed. Sent again, a `ticket` only waits."""

    name: Name
    ticket: Position
    stepping: bool = False  # wait only for the ranks that have not stopped stepping
    give_up: bool = False
    is_poll: bool = False  # if the shard lacks the ticket, it says that this rank is missing
    arrays: NamedArrays = Field(default_factory=dict)


class Step(FromMember[replies.Met], CarriesPushes):
    """Contribute gradients to a numbered sync step. Sent again, it only waits."""

    number: Position
    idle: bool = False
    is_poll: bool = False  # if the shard lacks the contribution, it says that this rank is missing


class StopStepping(FromMember[replies.Done]):
    """Let sync steps go on without this member."""


class Send(FromMember[replies.Sent], Write[replies.Sent]):
    """Put a message in a mailbox, if it has room."""

    to: Rank
    type: Name
    arrays: NamedArrays = Field(default_factory=dict)


class Receive(FromMember[replies.Received]):
    """Drop the messages up to number `after`, and show the next.

    It fails if a rank in `watch` has died or left; by default, if any has died.
    With an empty `watch`, it fails once no other rank remains.
    """

    type: Name
    after: Position = 0
    watch: list[Rank] | None = None
