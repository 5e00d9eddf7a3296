"""A transaction: one change to the whole cluster, described by the commands of two-phase commit."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import Field

from shardwell.protocol.errors import Problem
from shardwell.protocol.model import Model
from shardwell.protocol.requests import Write
from shardwell.protocol.shard_requests import DropPart

# The one subject that is not a table. No table's name starts with a slash.
LAYOUT_SUBJECT = "/layout"  # of a resize, which no other change may overlap


class TransactionOutcome(Model):
    """The reply's fields or the error for the client. It is stored, so that a retry gets it too."""

    reply: dict[str, Any] = Field(default_factory=dict)
    problem: Problem | None = None


@dataclass(frozen=True)
class Transaction:
    """A change that every shard applies, or that none does.

    The coordinator sends `prepare` to every shard. If all accept it, the coordinator sends
    `commit`, and otherwise the `abort` commands in order. `commit` is None if preparing is the
    entire change, as it is for a new table. Every command must be idempotent.

    `subjects` name what the transaction locks: tables or the layout. Two pending transactions never
    share a subject, unless one `can_be_superseded` and the other replaces the table.
    """

    id: str
    subjects: list[str]
    prepare: Write[Any] | None = None
    commit: Write[Any] | None = None
    abort: list[Write[Any]] = field(default_factory=list)
    phase: Literal["prepare", "commit", "abort"] = "prepare"
    # Whether recovery repeats an interrupted prepare phase. If not, it aborts the transaction.
    retries_prepare: bool = True
    # None if recovery aborted it. No outcome is stored then, so a client's retry starts afresh.
    outcome: TransactionOutcome | None = field(default_factory=TransactionOutcome)
    peers: list[str] | None = None  # the participants' URLs, if not just the cluster's shards

    @classmethod
    def single_phase(cls, transaction_id: str, table: str, command: Write[Any]) -> Self:
        """Build a transaction with nothing to prepare, which is committed once it is logged."""
        return cls(transaction_id, [table], commit=command, phase="commit")

    @property
    def can_be_superseded(self) -> bool:
        """Whether a drop or a load may replace its tables while it cannot finish.

        That holds for a commit that names a generation, as a shrink's or a merge's does. It has no
        effect on a table that has been replaced, and so ends at its next attempt.
        """
        return self.phase == "commit" and hasattr(self.commit, "generation")

    @property
    def droppable_tables(self) -> set[str]:
        """The tables that it drops on commit or abort, which may exist on only some shards."""
        commands = [self.commit, *self.abort]
        return {command.table for command in commands if isinstance(command, DropPart)}
