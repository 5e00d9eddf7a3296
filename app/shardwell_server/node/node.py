"""Builds the parts of one shard process, and wires them together."""

import asyncio
from collections.abc import Callable

from shardwell.cluster.connection import ClusterConnection
from shardwell.protocol.errors import CheckpointError
from shardwell.protocol.layout import ShardPlace
from shardwell.tables.planner import Planner
from shardwell.transport.cluster import Cluster
from shardwell.transport.link import Link, replica_urls
from shardwell_server.coordinator.commands import CommandBroadcaster
from shardwell_server.coordinator.coordinator import Coordinator
from shardwell_server.coordinator.shutdown_save import ShutdownSave
from shardwell_server.coordinator.witness import LogWitness
from shardwell_server.groups.registry import GroupRegistry
from shardwell_server.node.config import NodeConfig
from shardwell_server.node.failures import FailureCounts
from shardwell_server.node.lifecycle import Lifecycle
from shardwell_server.node.repair import RepairLoops
from shardwell_server.replication.replica import Replica
from shardwell_server.replication.sender import ReplicationSender
from shardwell_server.resizing.participant import ResizeParticipant
from shardwell_server.service.availability import Availability
from shardwell_server.service.dispatch import HandlerTable
from shardwell_server.service.fencing import CoordinatorFence
from shardwell_server.service.handlers.checkpoints import CheckpointHandlers
from shardwell_server.service.handlers.cluster import ClusterHandlers
from shardwell_server.service.handlers.commands import CommandHandlers
from shardwell_server.service.handlers.groups import GroupHandlers
from shardwell_server.service.handlers.health import HealthHandlers
from shardwell_server.service.handlers.lookups import LookupHandler
from shardwell_server.service.handlers.marks import MarkHandlers
from shardwell_server.service.handlers.process import ProcessHandlers
from shardwell_server.service.handlers.purges import PurgeHandlers
from shardwell_server.service.handlers.replication import ReplicationHandlers
from shardwell_server.service.handlers.resizing import ResizeHandlers
from shardwell_server.service.handlers.rows import RowHandlers
from shardwell_server.service.handlers.sampling import SampleHandler
from shardwell_server.service.handlers.scans import ScanHandler
from shardwell_server.service.handlers.search import SearchHandlers
from shardwell_server.service.handlers.store_contents import StoreContentHandlers
from shardwell_server.service.handlers.table_leases import TableLeaseHandlers
from shardwell_server.service.link import ServiceLink
from shardwell_server.service.recalls import RecallManager
from shardwell_server.service.service import Service
from shardwell_server.service.status import StatusReporter
from shardwell_server.service.table_leases import TableLeases
from shardwell_server.service.tables import TableFinder
from shardwell_server.service.writer_check import WriterCheck
from shardwell_server.serving.follower import Follower
from shardwell_server.shard.dedup import DedupTable
from shardwell_server.shard.memory import MemoryBudget
from shardwell_server.shard.wiring import make_shard
from shardwell_server.stores.store import CheckpointStore
from shardwell_server.wal.commit_pipeline import CommitPipeline
from shardwell_server.wal.snapshots import Snapshotter

_LOOKUP_BYTES_MAX = 16 << 20  # in one request that a lookup sends to another shard


class Node:
    """Holds a shard process's parts. `dial` opens a link to another shard, given its URL.

    Transports pass requests to `service`, `lifecycle` starts and stops the node, and `status`
    describes it. `link` reaches the service from within the process.
    """

    def __init__(
        self,
        place: ShardPlace,
        store: CheckpointStore | None,
        memory: MemoryBudget,
        dial: Callable[[str], Link],
        config: NodeConfig | None = None,
    ) -> None:
        config = config or NodeConfig()
        self.url = config.url or place.layout.peers[place.shard]
        self.store = store
        self.failures = FailureCounts() if config.failures is None else config.failures
        self.link: ServiceLink = ServiceLink(self.url, lambda: self.service)
        self._config = config
        self._dial = dial
        self._dialed_links: list[Link] = []
        self._sender = ReplicationSender() if config.lease is not None else None
        self._fence = CoordinatorFence()
        self._long_job_lock = asyncio.Lock()
        self.availability = Availability(self._sender, is_read_only=config.serves is not None)

        # The parts that hold the rows, and make them durable.
        self.shard = make_shard(
            place,
            memory,
            config.wal.data_dir.run_folder if config.wal else config.rows,
            config.spill,
            quantizes=config.quantizes,
            on_placement=self._on_placement_changed,
            on_failure=self.failures.record,
        )
        dedup = DedupTable(is_logged=config.wal is not None)
        self.pipeline = CommitPipeline(self.shard, dedup, config.wal, self._sender)
        self.groups = GroupRegistry(self.pipeline)
        self.snapshotter = (
            Snapshotter(self.pipeline, config.wal, config.log_bytes_min) if config.wal else None
        )
        self.replica = self._make_replica()

        # The parts that call other shards.
        links = [self._link_to(url) for url in place.layout.peers]
        self.cluster = Cluster(links, config.retry_policy, self._link_to)
        self.follower = (
            Follower(self.pipeline, self.cluster, config.serves, config.namespace)
            if config.serves
            else None
        )
        self.participant = ResizeParticipant(self.pipeline, self.groups, self.cluster, self._term)
        self.witness = (
            LogWitness(self.pipeline, config.wal, self.cluster, self.participant)
            if config.wal and self.replica is None
            else None
        )
        self.coordinator = Coordinator(
            self.pipeline,
            CommandBroadcaster(self.cluster, self._confirmed_term),
            self._require_store,
            config.url_of,
            request_shards=config.request_shards,
            machine_share=config.machine_share,
        )
        self.table_leases = TableLeases(self.pipeline, self.cluster)
        self._recalls = RecallManager(self.table_leases, self.shard.ownership.throttle)
        self.pipeline.check_record = WriterCheck(self.table_leases, self._recalls)
        self._shutdown_save = ShutdownSave(config.schedule, self.cluster)

        self.status = self._make_status()
        self.service: Service = self._make_service()
        self.lifecycle = self._make_lifecycle()

    def _make_replica(self) -> Replica | None:
        config = self._config
        if config.lease is None:
            return None
        assert config.wal and self.snapshotter and self._sender, "a replica has a log"
        return Replica(
            config.replica,
            pipeline=self.pipeline,
            wal=config.wal,
            snapshotter=self.snapshotter,
            sender=self._sender,
            lease=config.lease,
            other=self._dial(replica_urls(self.url)[1 - config.replica]),
            on_promotion=self._on_promotion,
        )

    def _make_status(self) -> StatusReporter:
        return StatusReporter(
            pipeline=self.pipeline,
            availability=self.availability,
            fence=self._fence,
            coordinator=self.coordinator,
            participant=self.participant,
            replica=self.replica,
            follower=self.follower,
            table_leases=self.table_leases,
            store_id=self._config.store_id,
        )

    def _make_service(self) -> Service:
        pipeline, handlers = self.pipeline, HandlerTable()
        versions = self.follower.versions if self.follower else None
        tables = TableFinder(self.shard.catalog, versions)
        planner = Planner(ClusterConnection(self.cluster, _LOOKUP_BYTES_MAX))
        for subject in (
            RowHandlers(pipeline, versions, self._recalls),
            TableLeaseHandlers(self.table_leases, self._recalls),
            LookupHandler(tables, planner),
            ScanHandler(pipeline, self._require_store),
            SearchHandlers(pipeline, tables, planner),
            SampleHandler(pipeline),
            GroupHandlers(self.groups),
            ClusterHandlers(self.shard, self.cluster, self.coordinator),
            CheckpointHandlers(self._require_store),
            StoreContentHandlers(self._require_store),
            HealthHandlers(
                self.status, self.store, self._config.reported, lambda: self.failures.failed_saves
            ),
            CommandHandlers(
                pipeline, self._require_store, self.snapshotter, self._long_job_lock, self._recalls
            ),
            PurgeHandlers(self.shard, self.snapshotter, self.replica),
            ResizeHandlers(self.participant),
            ReplicationHandlers(self.replica),
            MarkHandlers(self.witness),
            ProcessHandlers(pipeline, self.status, self._shutdown_save, self._config.request_stop),
        ):
            subject.register(handlers)
        return Service(
            handlers,
            availability=self.availability,
            tables=tables,
            fence=self._fence,
            pipeline=pipeline,
            replica=self.replica,
            sender=self._sender,
            witness=self.witness,
        )

    def _make_lifecycle(self) -> Lifecycle:
        repair = RepairLoops(
            self.pipeline,
            self.availability,
            self.cluster,
            self.groups,
            self.participant,
            self._long_job_lock,
        )
        return Lifecycle(
            pipeline=self.pipeline,
            availability=self.availability,
            cluster=self.cluster,
            links=self._dialed_links,
            coordinator=self.coordinator,
            participant=self.participant,
            repair=repair,
            witness=self.witness,
            table_leases=self.table_leases,
            recalls=self._recalls,
            shutdown_save=self._shutdown_save,
            failures=self.failures,
            schedule=self._config.schedule,
            snapshotter=self.snapshotter,
            replica=self.replica,
            follower=self.follower,
        )

    # The callbacks that are given to the parts.

    def _link_to(self, url: str) -> Link:
        # With two replicas, this shard's URL means its primary, which may be the other process.
        if url == self.url and self.replica is None:
            return self.link
        self._dialed_links.append(link := self._dial(url))
        return link

    def _require_store(self) -> CheckpointStore:
        if self.store is None:
            raise CheckpointError(
                "there is no checkpoint store: start every shard with --checkpoints",
                "no_checkpoint_store",
            )
        return self.store

    def _term(self) -> int | None:
        return self.replica.term if self.replica else None

    async def _confirmed_term(self) -> int | None:
        await self.pipeline.confirm_primary()
        return self._term()

    def _on_placement_changed(self) -> None:
        layout = self.shard.place.layout
        if layout != self.cluster.layout and all(layout.peers):  # a recovery may lack the URLs
            self.cluster.set_layout(layout)
        self.groups.on_placement_changed()
        if (machine_share := self._config.machine_share) is not None:
            machine_share.follow(self.shard.place.shard, self.shard.placement)

    def _on_promotion(self) -> None:
        self.shard.catalog.set_serving(True)
        self.groups.clear()
        self.participant.abort_copy()
