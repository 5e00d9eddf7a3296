"""This shard's table leases: which job is the only writer of which tables, and until when.

The leases are one document of the metadata store, so they are logged and replicated, and a resize
gives them to new shards. Time is not part of it. The primary measures in memory how long each
holder has been silent, and ends a lease by logging a document without it. After a restart or a
failover, the measurement starts again.

A lease names each table's generation and last clear. A load, clear or drop changes one of those,
and so revokes the lease on that table in the very record that replaces its rows.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from shardwell.protocol import full_rows
from shardwell.protocol.errors import (
    ConflictError,
    InvalidInputError,
    ShardwellError,
    UnavailableError,
)
from shardwell.protocol.lease_requests import AcquireTables, ReleaseTables
from shardwell.protocol.limits import GROUP_SIZE_MAX, TABLES_MAX
from shardwell.protocol.model import Model, split_name
from shardwell.protocol.requests import WriteId
from shardwell.protocol.shard_requests import NoOpRecord
from shardwell.runtime.changes import ChangeSignal
from shardwell.transport.cluster import Cluster
from shardwell_server.coordinator import table_jobs
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.entries import MetadataEntry

_TOPIC, _KEY = "table-leases/all", "by-job"
_TICK_S = 0.25
_log = logging.getLogger("shardwell")


class JobLease(Model):
    """One job's lease, as it is stored. It has a token for each of the job's processes."""

    job: str
    holder: str
    duration_s: float
    tables: dict[str, str]  # by name, what `TableLeases._contents_of` returned at the grant
    tokens: list[str]


class TableLeases:
    """Grants, renews and ends leases. All methods run on the event loop."""

    def __init__(self, pipeline: CommitPipeline, cluster: Cluster) -> None:
        self.changes = ChangeSignal()  # of leases, of their holders' silence, and of recalls
        self._pipeline = pipeline
        self._shard = pipeline.shard
        self._cluster = cluster
        self._write_lock = asyncio.Lock()
        self._document: dict[str, Any] | None = None
        self._leases: dict[str, JobLease] = {}  # the parsed `_document`
        # By token. It is counted in ticks, so that a pause of this process is no holder's silence.
        self._silence_s = defaultdict[str, float](float)
        self._renewals = defaultdict[str, int](int)

    @property
    def by_job(self) -> Mapping[str, JobLease]:
        document = self._pipeline.metadata_store.get_topic(_TOPIC).get(_KEY)
        if document is not self._document:
            self._document = document
            self._leases = {job: JobLease(**lease) for job, lease in (document or {}).items()}
        return self._leases

    def lease_of(self, table: str) -> JobLease | None:
        """Return the lease that is in force on a table, if there is one."""
        return next((lease for lease in self.by_job.values() if self._covers(lease, table)), None)

    def require_held(self, token: str | None) -> JobLease:
        """Return a token's lease. Raise if that has ended, or was revoked on any of its tables."""
        self._shard.ownership.require_epoch(None)  # a retired shard has handed its leases on
        if (lease := self._lease_with(token)) is None:
            raise ConflictError(
                "this job's lease on its tables has ended, so it can write no more: one of its "
                "processes was paused or cut off for too long, or the shard restarted empty",
                "lease_expired",
            )
        for table in lease.tables:
            if not self._covers(lease, table):
                raise ConflictError(
                    f"table {split_name(table).bare!r} was loaded, cleared or dropped, which has "
                    "revoked this job's lease",
                    "lease_revoked",
                )
        return lease

    def silence_s(self, lease: JobLease) -> float:
        """Return for how long the most silent of the job's processes has not renewed the lease."""
        return max(self._silence_s[token] for token in lease.tokens)

    def renew(self, token: str, epoch: int) -> JobLease:
        """Note that a holder is alive, and return its lease. This does not wait for a resize."""
        if epoch > self._shard.place.layout.epoch:  # other shards have switched already
            self._require_unfenced()
        self._shard.ownership.require_epoch(epoch)
        lease = self.require_held(token)
        self._silence_s[token] = 0
        self._renewals[token] += 1
        self.changes.notify()
        return lease

    async def acquire(self, request: AcquireTables, write_id: WriteId | None) -> None:
        """Grant a lease. If another job has one, wait until that ends, or raise if it is renewed.

        A job that is restarted after a crash therefore only waits for its predecessor's lease.
        """
        while True:
            async with self._write_lock:
                self._require_unfenced()
                wanted = self._lease_for(request)
                if (rival := self._rival_of(wanted)) is None:
                    return await self._store({**self.by_job, wanted.job: wanted}, write_id)
            await self._wait_for_end(rival, wanted)

    async def release(self, request: ReleaseTables) -> None:
        async with self._write_lock:
            self._require_unfenced()
            self._shard.ownership.require_epoch(request.epoch)
            if (lease := self._lease_with(request.token)) is None:
                return
            leases = {job: other for job, other in self.by_job.items() if job != lease.job}
            remaining = [token for token in lease.tokens if token != request.token]
            if remaining and not request.ends_job:
                leases[lease.job] = lease.with_changes({"tokens": remaining})
            await self._store(leases, None)

    async def expiry_loop(self, is_primary: Callable[[], bool]) -> None:
        """End the leases whose holders have been silent for their duration, until cancelled."""
        while True:
            await asyncio.sleep(_TICK_S)
            # No holder knows of a new shard until the resize that adds it has ended.
            is_in_service = self._shard.place.is_member and is_primary()
            leases = list(self.by_job.values()) if is_in_service else []
            tokens = {token for lease in leases for token in lease.tokens}
            for token in (self._silence_s.keys() | self._renewals.keys()) - tokens:
                self._silence_s.pop(token, None)
                self._renewals.pop(token, None)
            for token in tokens:
                self._silence_s[token] += _TICK_S
            self.changes.notify()
            for lease in leases:
                if self.silence_s(lease) > lease.duration_s:
                    with suppress(ShardwellError):  # the next tick tries again
                        await self.end(lease, f"it was silent for {lease.duration_s:g} s")

    async def end(self, lease: JobLease, cause: str) -> None:
        """End a lease against its holder's will, on shard 0 and then here.

        A resize gives shard 0's leases to new shards, so no lease may outlive its end there.
        """
        request = ReleaseTables(lease.tokens[0], self._shard.place.layout.epoch, ends_job=True)
        if self._shard.place.shard != 0:
            await self._cluster.peers[0].call(request)
        await self.release(request)
        _log.warning("the table lease of %s has ended: %s", lease.holder, cause)

    def _lease_with(self, token: str | None) -> JobLease | None:
        return next((lease for lease in self.by_job.values() if token in lease.tokens), None)

    def _covers(self, lease: JobLease, table: str) -> bool:
        return table in lease.tables and lease.tables[table] == self._contents_of(table)

    def _contents_of(self, name: str) -> str | None:
        """Return an id that changes whenever a table's rows are replaced."""
        if (table := self._shard.catalog.tables.get(name)) is None:
            return None
        return f"{table.generation}/{table_jobs.last_clear_id(self._pipeline, name)}"

    def _lease_for(self, request: AcquireTables) -> JobLease:
        """Return the job's lease as it would be after this request, or raise."""
        for name, generation in request.tables.items():
            full_rows.width(self._shard.catalog.find_for_client(name, generation).spec)
        joined = self.by_job.get(request.job)
        tokens = list(dict.fromkeys([*(joined.tokens if joined else ()), request.token]))
        if len(tokens) > GROUP_SIZE_MAX or (not joined and len(self.by_job) >= TABLES_MAX):
            raise InvalidInputError("there are too many table leases", "too_large")
        tables = {name: self._contents_of(name) or "" for name in request.tables}
        holder = joined.holder if joined else request.holder
        return JobLease(request.job, holder, request.duration_s, tables, tokens)

    def _rival_of(self, wanted: JobLease) -> JobLease | None:
        """Return a lease that stands in the way. The job's own does if it is on other tables."""
        if (joined := self.by_job.get(wanted.job)) is not None:
            return None if joined.tables == wanted.tables else joined
        return next(filter(None, map(self.lease_of, wanted.tables)), None)

    async def _wait_for_end(self, rival: JobLease, wanted: JobLease) -> None:
        """Return once `rival` is no longer in the way, or raise once all its holders renew it."""
        before = {token: self._renewals[token] for token in rival.tokens}

        def is_alive() -> bool:
            return all(self._renewals[token] > count for token, count in before.items())

        await self.changes.wait_for(
            lambda: self._rival_of(wanted) != rival or is_alive(), 2 * rival.duration_s
        )
        if self._rival_of(wanted) != rival:
            return
        if not is_alive():  # this replica was deposed, or cannot reach shard 0 to end the lease
            raise UnavailableError(f"the lease of {rival.holder} has not ended yet", "busy")
        shared = (name for name in rival.tables if name in wanted.tables)
        raise leased_error(next(shared, next(iter(rival.tables))), rival)

    def _require_unfenced(self) -> None:
        """Raise while a resize switches layouts. The new shards may have their copy by then."""
        if self._shard.ownership.throttle.is_blocked:
            raise UnavailableError("the shard is waiting for a resize", "not_ready")

    async def _store(self, leases: Mapping[str, JobLease], write_id: WriteId | None) -> None:
        document = {job: lease.model_dump() for job, lease in leases.items()}
        metadata = MetadataEntry(_TOPIC, _KEY, document) if document else MetadataEntry(_TOPIC)
        try:
            await self._pipeline.commit(NoOpRecord(), write_id, metadata, is_synced=True)
        finally:
            self.changes.notify()


def leased_error(table: str, lease: JobLease) -> ConflictError:
    return ConflictError(
        f"table {split_name(table).bare!r} is leased to {lease.holder}, which caches its rows and "
        "must be its only writer. Stop that job, or run it without a cache",
        "table_leased",
    )
