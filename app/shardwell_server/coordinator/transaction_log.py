"""The coordinator's durable state: pending transactions, and the outcomes of finished ones.

Both are metadata entries in shard 0's write-ahead log, so they survive a restart and reach its
backup. Reads may run at any time. The caller must serialize writes.
"""

from shardwell.protocol.shard_requests import NoOpRecord
from shardwell_server.coordinator.transaction import Transaction, TransactionOutcome
from shardwell_server.coordinator.transaction_format import (
    JsonObject,
    decode_transaction,
    encode_transaction,
)
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.entries import MetadataEntry

# These names are stored in data folders.
_PENDING_TOPIC, _PENDING_KEY = "intents", "all"
_OUTCOME_TOPIC_PREFIX, _OUTCOME_KEY = "outcome/", "outcome"


class TransactionLog:
    """Reads and writes transactions and their outcomes through shard 0's commit pipeline."""

    def __init__(self, pipeline: CommitPipeline) -> None:
        self._pipeline = pipeline

    def pending(self) -> list[Transaction]:
        """Return the transactions that have begun and not finished."""
        return [decode_transaction(stored) for stored in self._read_pending().values()]

    async def put(self, transaction: Transaction) -> None:
        """Durably store a new transaction, or the decision to commit or abort a pending one."""
        others = self._pending_except(transaction.id)
        await self._write_pending(others | {transaction.id: encode_transaction(transaction)})

    async def remove(self, transaction_id: str) -> None:
        """Durably mark a transaction as finished."""
        await self._write_pending(self._pending_except(transaction_id))

    async def wait_durable(self) -> None:
        """Return once all that the reads show is on disk, or raise if it cannot be synced."""
        await self._pipeline.wait_durable(is_synced=True)

    def outcome_of(self, transaction_id: str) -> TransactionOutcome | None:
        """Return a transaction's stored outcome, or None if it has none."""
        topic = self._pipeline.metadata_store.get_topic(_OUTCOME_TOPIC_PREFIX + transaction_id)
        stored = topic.get(_OUTCOME_KEY)
        return None if stored is None else TransactionOutcome.model_validate(stored)

    async def put_outcome(self, transaction_id: str, outcome: TransactionOutcome) -> None:
        """Store an outcome. The `remove` that follows syncs it to the disk."""
        topic = _OUTCOME_TOPIC_PREFIX + transaction_id
        entry = MetadataEntry(topic, _OUTCOME_KEY, outcome.model_dump(mode="json"))
        await self._pipeline.commit(NoOpRecord(), metadata=entry)

    def _read_pending(self) -> dict[str, JsonObject]:
        return self._pipeline.metadata_store.get_topic(_PENDING_TOPIC).get(_PENDING_KEY, {})

    def _pending_except(self, transaction_id: str) -> dict[str, JsonObject]:
        pending = dict(self._read_pending())
        pending.pop(transaction_id, None)
        return pending

    async def _write_pending(self, pending: dict[str, JsonObject]) -> None:
        entry = MetadataEntry(_PENDING_TOPIC, _PENDING_KEY, pending)
        await self._pipeline.commit(NoOpRecord(), metadata=entry, is_synced=True)
