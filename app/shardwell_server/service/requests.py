"""Requests that have no route, because a transport builds them from the requests that it gets."""

from dataclasses import dataclass

from shardwell.protocol.bundles import Bundle, Floats
from shardwell.protocol.errors import Problem
from shardwell.protocol.replies import Done
from shardwell.protocol.requests import DataWrite


@dataclass(slots=True)
class MultiPush(DataWrite[Floats]):
    """Like `PushBundle`, but applies several bundles in order, so a table may repeat."""

    bundles: list[Bundle]
    then_pull: Bundle | None = None


@dataclass(slots=True)
class InvalidWrite(DataWrite[Done]):
    """Stands in for a write that could not be converted to bundles. Its handler raises `problem`.

    The write must still be deduplicated: an earlier attempt may have been applied before its table
    was dropped or resized, and then the answer is that attempt's outcome.
    """

    problem: Problem
