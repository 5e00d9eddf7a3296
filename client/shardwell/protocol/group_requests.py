"""The requests that the members of a group of trainers send.

Waiting is done by long polling: a shard replies within a quarter of a second even if the wait is
not over, and the client then sends the request again.
"""

from typing import Annotated

from pydantic import Field

from shardwell.protocol import replies
from shardwell.protocol.arrays import NamedArrays
from shardwell.protocol.limits import GROUP_SIZE_MAX
from shardwell.protocol.model import Model, Name
from shardwell.protocol.requests import R, Request, UInt63, Write

Rank = Annotated[int, Field(ge=0, lt=GROUP_SIZE_MAX)]


class MemberRequest(Model, Request[R]):
    """A request from the process that holds `rank` in `group`.

    `member` is an id that is unique to that process. `epoch` is the epoch of the shard layout that
    the process is using.
    """

    group: Name
    rank: Rank
    member: Name
    epoch: UInt63 = Field(default=0, kw_only=True)


class Join(MemberRequest[replies.JoinReply]):
    """Take a rank in a group, replacing any member that held it."""

    size: Annotated[int, Field(ge=1, le=GROUP_SIZE_MAX)]
    lease_s: Annotated[float, Field(gt=0, le=86_400)]


class Heartbeat(MemberRequest[replies.Done]):
    """Renew the member's lease, and acknowledge messages.

    `received` maps each message type to the number of the last message that the member has read.
    """

    received: dict[Name, UInt63] = Field(default_factory=dict)


class Leave(MemberRequest[replies.LeaveReply]):
    """Leave the group. The other ranks continue, or get an error if this member `failed`."""

    failed: bool = False
    received: dict[Name, UInt63] = Field(default_factory=dict)


class Meet(MemberRequest[replies.BarrierResult]):
    """Arrive at a barrier, with arrays to be summed over all ranks.

    `ticket` identifies the arrival, so a repeat of the request only waits. `give_up` withdraws it.
    """

    name: Name
    ticket: UInt63
    stepping: bool = False  # wait only for the ranks that have not stopped stepping
    give_up: bool = False
    is_poll: bool = False  # only wait; an unknown ticket reports this rank as missing
    arrays: NamedArrays = Field(default_factory=dict)


class Step(MemberRequest[replies.BarrierResult]):
    """Take part in a numbered sync step. A repeat of the request only waits.

    A rank that has gradients for the shard sends this inside a `StepBundle`.
    """

    number: UInt63
    idle: bool = False
    is_poll: bool = False  # only wait; a rank that has not contributed is reported as missing


class StopStepping(MemberRequest[replies.Done]):
    """Let later sync steps complete without this member."""


class Send(MemberRequest[replies.SendReply], Write[replies.SendReply]):
    """Put a message in the mailbox of rank `to`, unless the mailbox is full."""

    to: Rank
    type: Name
    arrays: NamedArrays = Field(default_factory=dict)


class Receive(MemberRequest[replies.ReceiveReply]):
    """Acknowledge the messages up to number `after`, and return the next one.

    If there is none, the request fails when a rank in `watch` has died or left. Without `watch`, it
    fails when any rank has died. With an empty `watch`, it fails once no other rank remains.
    """

    type: Name
    after: UInt63 = 0
    watch: list[Rank] | None = None
