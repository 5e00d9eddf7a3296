"""Refuses every write to a leased table but its holder's, and a former holder's write-back."""

from typing import Any

from shardwell.protocol.bundles import PushBundle, SetBundle
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.plans import Plan
from shardwell.protocol.requests import Record, Restore
from shardwell_server.service.recalls import RecallManager
from shardwell_server.service.table_leases import TableLeases, leased_error
from shardwell_server.shard.records import PushSequence


class WriterCheck:
    """The commit pipeline's `check_record`.

    It runs under the record's write locks, so a write that passes is applied before a job that
    acquires the table meanwhile can read it. Replay and a backup skip it, as they do every check.
    """

    def __init__(self, leases: TableLeases, recalls: RecallManager) -> None:
        self._leases = leases
        self._recalls = recalls

    def __call__(self, record: Record[Any]) -> None:
        if isinstance(record, SetBundle) and record.bundle.plan.is_full:
            self._check_write_back(record.bundle.plan)
        elif not self._leases.by_job:
            return
        elif isinstance(record, Restore):
            self._check_write(record.table, None)
        elif isinstance(record, PushBundle | SetBundle | PushSequence):
            for bundle in record.bundles if isinstance(record, PushSequence) else [record.bundle]:
                for planned in bundle.plan.tables:
                    self._check_write(planned.table, planned.token)

    def _check_write_back(self, plan: Plan) -> None:
        held = {token: self._leases.require_held(token) for token in {t.token for t in plan.tables}}
        for planned in plan.tables:
            if planned.table not in held[planned.token].tables:
                raise InvalidInputError(f"table {planned.table!r} is not in this token's lease")

    def _check_write(self, table: str, token: str | None) -> None:
        """Allow a push or set of a leased table only from a holder, and only during a recall."""
        if (lease := self._leases.lease_of(table)) is None:
            return
        if token not in lease.tokens or not self._recalls.is_uncached(table):
            raise leased_error(table, lease)
