"""Collects the state of a shard's parts for `GET /v1/shard`, `/v1/standing` and `/readyz`."""

import secrets
from dataclasses import dataclass, field
from importlib.metadata import version

from shardwell.protocol import replies
from shardwell.protocol.errors import UnavailableError
from shardwell.protocol.model import EVERY_NAMESPACE
from shardwell_server.coordinator import table_jobs
from shardwell_server.coordinator.coordinator import Coordinator
from shardwell_server.replication.replica import Replica
from shardwell_server.resizing.participant import ResizeParticipant
from shardwell_server.service.availability import Availability
from shardwell_server.service.fencing import CoordinatorFence
from shardwell_server.service.table_leases import TableLeases
from shardwell_server.serving.follower import Follower
from shardwell_server.shard.memory import resident_bytes
from shardwell_server.wal.commit_pipeline import CommitPipeline

RELEASE = version("shardwell")


@dataclass(frozen=True, eq=False, kw_only=True)
class StatusReporter:
    pipeline: CommitPipeline
    availability: Availability
    fence: CoordinatorFence
    coordinator: Coordinator
    participant: ResizeParticipant
    replica: Replica | None
    follower: Follower | None
    table_leases: TableLeases
    store_id: str | None
    boot_id: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def replica_status(self) -> replies.ReplicaStatus:
        """This process's role in its shard, and how far its log has come."""
        role, wal = self.replica or self.follower, self.pipeline.wal
        progress = {
            "records": self.pipeline.last_lsn,
            "log_bytes": wal.data_dir.log_bytes if wal else None,
        }
        return (role.status if role else replies.ReplicaStatus()).with_changes(progress)

    def require_caught_up(self) -> None:
        """Raise unless a rolling restart may move on from this process, as `/readyz` reports."""
        self.availability.require_ready()
        status = self.replica_status
        if status.role == "backup" and not status.in_step:
            detail = "this replica is neither the primary nor in sync with it"
            raise UnavailableError(detail, "not_ready")
        # Otherwise a rolling restart would replace shards that serve by ones that have no model.
        if status.problem and not status.holds:
            raise UnavailableError(f"the shard has nothing to serve: {status.problem}", "not_ready")

    def describe(
        self, only: str | None = None, namespace: str = EVERY_NAMESPACE
    ) -> replies.ShardInfo:
        """Describe the shard, with the tables of a namespace, or `only` the one of this name."""
        shard = self.pipeline.shard
        (number, layout), placement = shard.place, shard.placement
        disk = shard.storage.describe_disk()
        is_retired = number < max(placement.counts) and placement.target is None
        spares = (placement.target or ())[layout.count :]
        return replies.ShardInfo(
            shard=number,
            shards=layout.count,
            peers=list(layout.peers),
            boot=self.boot_id,
            resident_bytes=resident_bytes(),
            limit_bytes=shard.memory.rows_limit_bytes,
            keys_pulled=shard.activity.keys_pulled,
            keys_pushed=shard.activity.keys_pushed,
            tables=self._describe_tables(only, namespace),
            standing=self.replica_status,
            epoch=layout.epoch,
            release=RELEASE,
            place="member" if shard.place.is_member else "retired" if is_retired else "spare",
            resizing=self.participant.progress,
            others=[*spares, *placement.retired],
            free_disk_bytes=shard.storage.free_disk_bytes(),
            spills=disk is not None,
            disk=disk,
            store_id=self.store_id,
            obeys=self.fence.term,
            staged=next((table.generation for table in shard.catalog.staged.values()), None),
        )

    def _describe_tables(self, only: str | None, namespace: str) -> dict[str, replies.TablePart]:
        """Add to the catalog's descriptions what the other parts know about each table."""
        if self.follower is not None:
            self.follower.versions.flush_timings()
        shard = self.pipeline.shard
        layout, tables = shard.place.layout, shard.catalog.describe(only, namespace)
        for name, part in tables.items():
            fields = self.follower.checkpoint_fields(name) if self.follower else {}
            if clear_id := table_jobs.last_clear_id(self.pipeline, name):
                fields["cleared"] = clear_id
            if fingerprint := self.coordinator.origins.loaded_fingerprint(name, part.generation):
                fields["loaded_stamp"] = fingerprint
            if lease := self.table_leases.lease_of(name):
                fields["leased_to"] = lease.holder
            if layout.epoch:
                fields["generation"] = layout.with_epoch(part.generation)
            tables[name] = part.model_copy(update=fields) if fields else part
        return tables
