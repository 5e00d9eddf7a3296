"""Two-phase commit, which applies a change on every shard or on none.

The coordinator logs a transaction before it sends the first command, and logs its decision before
it sends the commit or abort. After a crash or a failover, the next coordinator therefore finishes
the transaction from the log. Commands are idempotent, so it simply sends the phase's again.

The caller must serialize `execute`, and likewise the methods that finish pending transactions.
Those pass over a transaction that `execute` is running. The other methods only read.
"""

import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from shardwell.protocol.errors import (
    AccessError,
    PartialWriteError,
    ShardwellError,
    UnavailableError,
    from_problem,
)
from shardwell.protocol.replies import RowCountReply
from shardwell.protocol.requests import Write
from shardwell.transport.fan_out import Failures
from shardwell_server.coordinator.commands import CommandBroadcaster
from shardwell_server.coordinator.transaction import Transaction, TransactionOutcome
from shardwell_server.coordinator.transaction_log import TransactionLog

_RETRYABLE_CODES = ("request_timeout", "stale_term", "unknown_client", "write_abandoned")
_log = logging.getLogger("shardwell")


class StuckTransaction(NamedTuple):
    """A pending transaction, and the error of the attempt to finish it that was just made."""

    transaction: Transaction
    error: ShardwellError


class TransactionManager:
    """Drives new and interrupted transactions to their commit or abort."""

    def __init__(self, log: TransactionLog, commands: CommandBroadcaster) -> None:
        self._log = log
        self._commands = commands
        self._running_id: str | None = None

    @property
    def pending(self) -> list[Transaction]:
        """The transactions that have begun and not finished."""
        return self._log.pending()

    async def execute(
        self, transaction: Transaction, early_rounds: Callable[[], Awaitable[None]] | None = None
    ) -> dict[str, Any]:
        """Run a new transaction, and return the fields of its reply or raise its error.

        A prepare phase of several rounds passes all but the last as `early_rounds`. They are not
        logged, so such a transaction must not set `retries_prepare`.
        """
        for other in self.pending:
            assert other.can_be_superseded or set(other.subjects).isdisjoint(transaction.subjects)
        self._running_id = transaction.id
        try:
            await self._log.put(transaction)
            if transaction.phase == "prepare":
                transaction = await self._prepare(transaction, early_rounds)
            await self._commit_or_abort(transaction)
        finally:
            self._running_id = None
        reply = self.stored_reply(transaction.id)
        assert reply is not None
        return reply

    async def finish_pending(self, subjects: Collection[str] | None = None) -> None:
        """Call `try_pending`, and raise the error of the first transaction that is stuck."""
        for stuck in await self.try_pending(subjects):
            raise stuck.error

    async def try_pending(self, subjects: Collection[str] | None = None) -> list[StuckTransaction]:
        """Try to finish the pending transactions that have any of `subjects`, or by default all."""
        stuck = []
        for transaction in self.pending:
            is_unrelated = subjects is not None and set(subjects).isdisjoint(transaction.subjects)
            if is_unrelated or transaction.id == self._running_id:
                continue
            try:
                await self._recover(transaction)
                _log.info("an interrupted change to %s has ended", transaction.subjects[0])
            except ShardwellError as error:
                stuck.append(StuckTransaction(transaction, error))
        return stuck

    def stored_reply(self, transaction_id: str) -> dict[str, Any] | None:
        """Return a finished transaction's reply, or raise its error. Return None for any other."""
        outcome = self._log.outcome_of(transaction_id)
        if outcome is None:
            return None
        if outcome.problem is not None:
            raise from_problem(outcome.problem)
        return outcome.reply

    def reply_after_error(self, transaction_id: str, error: ShardwellError) -> dict[str, Any]:
        """Return the stored reply of a transaction whose request met `error`, or raise.

        If the transaction may still commit, raise `PartialWriteError`, because a plain error
        promises the client that nothing changed.
        """
        if isinstance(error, UnavailableError):
            raise error
        if (reply := self.stored_reply(transaction_id)) is not None:
            return reply
        may_commit = any(
            transaction.id == transaction_id and transaction.phase != "abort"
            for transaction in self.pending
        )
        if not may_commit or isinstance(error, PartialWriteError):
            raise error
        raise PartialWriteError(
            f"{error}. Shard 0 has recorded the change, and finishes or undoes it as soon as it can"
        ) from error

    async def _recover(self, transaction: Transaction) -> None:
        """Continue an interrupted transaction from the last step that was logged."""
        # That step's sync may have failed. If a shard acted on it, a power loss here could then
        # erase the only record of a change that is half done.
        await self._log.wait_durable()
        if self._log.outcome_of(transaction.id) is not None:
            await self._log.remove(transaction.id)
            return
        if transaction.phase == "prepare" and transaction.retries_prepare:
            transaction = await self._prepare(transaction)
        elif transaction.phase == "prepare":
            transaction = replace(transaction, phase="abort", outcome=None)
            await self._log.put(transaction)
        await self._commit_or_abort(transaction)

    async def _prepare(
        self, transaction: Transaction, early_rounds: Callable[[], Awaitable[None]] | None = None
    ) -> Transaction:
        """Run phase one, log the decision, and return the transaction in its second phase."""
        assert transaction.prepare is not None
        try:
            if early_rounds is not None:
                await early_rounds()
            await self._commands.broadcast(transaction.prepare, transaction.peers)
        except ShardwellError as error:
            outcome = TransactionOutcome(problem=error.to_problem())
            decided = replace(transaction, phase="abort", outcome=outcome)
        else:
            decided = replace(transaction, phase="commit")
        # With no commit command to send, the outcome that is logged next records the decision.
        if decided.phase == "abort" or decided.commit is not None:
            await self._log.put(decided)
        return decided

    async def _commit_or_abort(self, transaction: Transaction) -> None:
        """Run phase two and store the outcome. If this raises, the transaction stays pending."""
        outcome = transaction.outcome
        if transaction.phase == "abort":
            for command in transaction.abort:
                await self._send_decision(transaction, command)
        elif transaction.commit is not None:
            replies, failures = await self._send_decision(transaction, transaction.commit)
            row_counts = [reply.rows for reply in replies if isinstance(reply, RowCountReply)]
            if failures:  # which no retry can fix, as when a shard has restarted empty
                outcome = TransactionOutcome(problem=next(iter(failures.values())).to_problem())
            elif row_counts:
                outcome = TransactionOutcome({"rows": sum(row_counts)})
        if outcome is not None:
            await self._log.put_outcome(transaction.id, outcome)
        await self._log.remove(transaction.id)

    async def _send_decision(
        self, transaction: Transaction, command: Write[Any]
    ) -> tuple[list[Any], Failures]:
        """Send a commit or abort command, and return the replies and the permanent failures.

        Raise if any failure is retryable, so that the command is sent again later.
        """
        replies, all_failures = await self._commands.broadcast_collecting_errors(
            command, transaction.peers
        )
        # Only members count, because a spare or a retired shard may be gone for good. If it comes
        # back, it works out the decision from shard 0's layout (resizing/outcome.py).
        members = self._commands.cluster.layout.shards
        failures = {shard: error for shard, error in all_failures.items() if shard in members}
        if not any(map(_is_retryable, failures.values())):
            return list(replies.values()), failures
        if transaction.outcome is not None and transaction.outcome.problem is not None:
            raise from_problem(transaction.outcome.problem)  # the cause of the abort
        error = PartialWriteError.of(list(replies), failures)
        error.detail += ". Shard 0 has recorded the change, and finishes it as soon as it can"
        raise error


def _is_retryable(error: ShardwellError) -> bool:
    """Return whether a shard that failed a command with `error` may accept it later."""
    is_rejection = 400 <= error.to_problem().status < 500
    return not is_rejection or isinstance(error, AccessError) or error.code in _RETRYABLE_CODES
