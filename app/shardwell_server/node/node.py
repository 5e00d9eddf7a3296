"""A running shard: its parts put together. `handlers` says what it does with each request."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any, cast

from shardwell.cluster.connection import Connection
from shardwell.network.cluster import Cluster
from shardwell.network.link import Link, replica_urls
from shardwell.network.peer import Patience
from shardwell.protocol import replies
from shardwell.protocol.bundles import StepBundle
from shardwell.protocol.errors import (
    CheckpointError,
    ConflictError,
    InvalidInputError,
    ShardwellError,
    UnavailableError,
)
from shardwell.protocol.layout import Place
from shardwell.protocol.requests import DataWrite, R, Request, WriteId
from shardwell.protocol.resize_requests import Resize
from shardwell.protocol.shard_requests import SPEAKS, Order, Reconcile
from shardwell.tables.planner import Planner
from shardwell_server.cluster import table_jobs
from shardwell_server.cluster.coordinator import Coordinator
from shardwell_server.cluster.orders import Orders
from shardwell_server.cluster.schedule import Schedule
from shardwell_server.groups.registry import Groups
from shardwell_server.log.journal import Journal
from shardwell_server.log.log import Log
from shardwell_server.log.recovery import recover
from shardwell_server.log.snapshots import Snapshots
from shardwell_server.node.handlers import HANDLERS, Handler, Pace
from shardwell_server.replication.lease_state import Lease
from shardwell_server.replication.outflow import Outflow
from shardwell_server.replication.replica import Replica
from shardwell_server.resizing.participant import Participant
from shardwell_server.serving.follower import Follower
from shardwell_server.serving.targets import Targets
from shardwell_server.shard.memory import Memory, resident_bytes
from shardwell_server.shard.sessions import Sessions
from shardwell_server.shard.shard import Shard
from shardwell_server.shard.spill import Spill
from shardwell_server.shard.upkeep import Spilling
from shardwell_server.stores.store import Store
from shardwell_server.tables.spill.folder import RunFolder

RELEASE = version("shardwell")
_LOOK_EVERY_S = 0.2
_LOOKUP_BYTES_MAX = 16 << 20  # in one request to another shard
_REPORT_EVERY_S, _REPORT_AGAIN_S = 10, 1
_INSTEAD_OF_A_RESIZE = (
    ", and cannot be resized. Start another with the shard count that you want: it reads the same "
    "checkpoints. Then send the clients there"
)
_log = logging.getLogger("shardwell")


@dataclass(frozen=True)
class Duties:
    """What a shard does beyond holding rows in memory."""

    log: Log | None = None
    log_bytes_min: int = 1 << 30  # before a snapshot
    spill: Spilling | None = None
    rows: RunFolder | None = None  # where a shard with no log spills
    lease: Lease | None = None
    replica: int = 0
    schedule: Schedule | None = None
    store_id: str | None = None  # the same on shards that were given the same store
    serves: Targets | None = None  # if it is read-only
    namespace: str = ""  # of what it serves
    url: str | None = None  # its own, which a spare's layout lacks
    url_of: Callable[[int], str] | None = None  # any shard's, by its number
    patience: Patience = field(default_factory=Patience)  # with the other shards


class Node:
    """It is also the Link through which it reaches itself."""

    lossy = False
    bytes_sent = bytes_received = 0

    def __init__(
        self,
        place: Place,
        store: Store | None,
        memory: Memory,
        dial: Callable[[str], Link],
        duties: Duties = Duties(),
    ) -> None:
        self.url = duties.url or place.layout.peers[place.shard]
        self.is_ready = False
        self.memory = memory
        self.failures = Counter[str]()  # of its own work, by code
        self.failed_saves = 0  # that were scheduled
        self.on_stop: Callable[[], None] = _cannot_stop
        self.long_job = asyncio.Lock()  # a new coordinator may ask for one that is still running
        self.shard = Shard(place, memory)
        self._store = store
        self._boot = secrets.token_hex(8)
        self._coordinator_term = 0  # the latest that an order has had
        self._duties = duties
        self._outflow = Outflow() if duties.lease is not None else None
        self.journal = Journal(self.shard, Sessions(), duties.log, self._outflow)
        self.groups = Groups(self.journal)
        self.replica: Replica | None = None
        self.snapshots: Snapshots | None = None
        self.shard.rows_folder = rows = duties.log.folder.rows if duties.log else duties.rows
        if duties.spill is not None and rows is not None:
            self.shard.spill = Spill(self.shard, rows, duties.spill)
            self.shard.spill.upkeep.on_failure = self.count_failure
        if duties.log is not None:
            duties.log.on_failure = self.count_failure
            self.snapshots = Snapshots(self.journal, duties.log, duties.log_bytes_min)
            if duties.lease is not None and self._outflow is not None:
                self.replica = Replica(
                    duties.replica,
                    journal=self.journal,
                    log=duties.log,
                    snapshots=self.snapshots,
                    outflow=self._outflow,
                    lease=duties.lease,
                    other=dial(replica_urls(self.url)[1 - duties.replica]),
                    on_promotion=self._on_promotion,
                )
        self._dial, self._links = dial, list[Link]()
        self.cluster = Cluster(
            list(map(self._link_to, place.layout.peers)), duties.patience, self._link_to
        )
        self.follower = (
            Follower(self.journal, self.cluster, duties.serves, duties.namespace)
            if duties.serves
            else None
        )
        self.participant = Participant(self.journal, self.groups, self.cluster, self._term)
        self.shard.on_placement = self._follow_placement
        self.planner = Planner(Connection(self.cluster, _LOOKUP_BYTES_MAX))
        orders = Orders(self.cluster, self._own_term)
        self.coordinator = Coordinator(self.journal, orders, lambda: self.store, duties.url_of)

    @property
    def store(self) -> Store:
        if self._store is None:
            raise CheckpointError(
                "there is no checkpoint store: start every shard with --checkpoints",
                "no_checkpoint_store",
            )
        return self._store

    @property
    def is_primary(self) -> bool:
        """Whether it is the process that takes its shard's writes."""
        return self._outflow is None or self._outflow.is_primary

    @property
    def standing(self) -> replies.Standing:
        duty, log = self.replica or self.follower, self._duties.log
        own = {"records": self.journal.number, "log_bytes": log.folder.log_bytes if log else None}
        return (duty.standing if duty else replies.Standing()).changed(own)

    async def recover(self) -> None:
        self.memory.set_baseline()
        if self._duties.log is not None:
            await recover(self.journal, self._duties.log)
        if self.shard.spill is not None:
            await self.shard.spill.start()
        if self.follower is not None:
            await self.follower.catch_up()
        self.is_ready = True

    async def do_duties(self) -> None:
        """Until it is cancelled."""
        duties = [self.memory.keep_lean(), self.journal.watch(), self._tidy_up(), self._report()]
        if self._duties.log is not None and self.snapshots is not None:
            duties += self._duties.log.keep_synced(), self.snapshots.keep_log_short()
        duties += (each.run() for each in (self.replica, self.follower) if each)
        if self.shard.spill is not None:
            duties.append(self.shard.spill.upkeep.run())
        if self.shard.place.shard == 0 and self.follower is None:
            duties += self._coordinate()
        await asyncio.gather(*duties)

    def _coordinate(self) -> list[Coroutine[Any, Any, None]]:
        def is_primary() -> bool:
            return self.is_primary

        def on_failed_save(code: str) -> None:
            self.failed_saves += 1
            self.count_failure(code)

        coordinator, schedule = self.coordinator, self._duties.schedule
        duties = [
            coordinator.keep_whole(is_primary),
            coordinator.saves.keep_checking(self.count_failure),
        ]
        if schedule is not None:
            duties.append(schedule.run(self.cluster, is_primary, on_failed_save))
        return duties

    def count_failure(self, code: str) -> None:
        self.failures[code] += 1

    def describe(self, only: str | None = None) -> replies.ShardInfo:
        if self.follower is not None:
            self.follower.versions.pass_on_seconds()
        (shard, layout), tables = self.shard.place, self.shard.describe(only)
        for name, part in tables.items():
            known = self.follower.facts_of(name) if self.follower else {}
            if cleared := table_jobs.last_clear(self.journal, name):
                known["cleared"] = cleared
            if stamp := self.coordinator.origins.loaded_stamp(name, part.generation):
                known["loaded_stamp"] = stamp
            if layout.epoch:
                known["generation"] = layout.stamped(part.generation)
            tables[name] = part.model_copy(update=known) if known else part
        placement = self.shard.placement
        is_retired = shard < max(placement.counts) and placement.target is None
        return replies.ShardInfo(
            shard=shard,
            shards=layout.count,
            peers=list(layout.peers),
            boot=self._boot,
            resident_bytes=resident_bytes(),
            limit_bytes=self.memory.rows_limit_bytes,
            keys_pulled=self.shard.keys_pulled,
            keys_pushed=self.shard.keys_pushed,
            tables=tables,
            standing=self.standing,
            epoch=layout.epoch,
            release=RELEASE,
            place="member" if self.shard.place.is_member else "retired" if is_retired else "spare",
            resizing=self.participant.progress,
            others=[*(placement.target or ())[layout.count :], *placement.retired],
            free_disk_bytes=self.shard.rows_folder.room_bytes() if self.shard.rows_folder else None,
            spills=self.shard.spill is not None,
            disk=self.shard.spill.describe() if self.shard.spill else None,
            store_id=self._duties.store_id,
            speaks=SPEAKS,
            obeys=self._coordinator_term,
            staged=next((table.generation for table in self.shard.staged.values()), None),
        )

    def require_caught_up(self) -> None:
        self._require_ready()
        if (standing := self.standing).role == "backup" and not standing.in_step:
            raise UnavailableError("it is neither the primary nor in step with it", "not_ready")
        # Or a rolling restart would replace shards that serve by ones that have nothing.
        if standing.problem and not standing.holds:
            raise UnavailableError(f"it has nothing to serve: {standing.problem}", "not_ready")

    def handler_for(self, request: Request[Any]) -> Handler:
        """It refuses what this process cannot do now."""
        if (handler := HANDLERS.get(type(request))) is None:
            raise ShardwellError(f"it has no handler for {type(request).__name__}")
        if not self.is_ready:
            self._require_ready()
        if self._outflow is not None and not handler.is_for_any_replica:
            self._outflow.require_primary()
        if self.follower is not None and handler.writes:
            advice = _INSTEAD_OF_A_RESIZE if isinstance(request, Resize) else ""
            raise ConflictError(
                f"this cluster only serves: it takes no writes{advice}", "read_only"
            )
        return handler

    async def send(self, request: Request[R], write_id: WriteId | None = None) -> R:
        handler = self.handler_for(request)
        if self.replica is None or handler.is_for_any_replica:
            return await self._answer(handler, request, write_id)
        # It may lose its role, and then its tables, while the request waits.
        term = self.replica.term
        try:
            reply = await self._answer(handler, request, write_id)
        except ShardwellError:
            if handler.writes:  # a successor may have no cause to refuse, or to keep it waiting
                await self.journal.confirm_primary()
            self.replica.require_term(term)
            raise
        if handler.writes and not isinstance(request, DataWrite) and self._outflow is not None:
            await self._outflow.until_sent()  # or ranks could wait here for those at a successor
        self.replica.require_term(term)
        return reply

    async def _answer(self, handler: Handler, request: Request[R], write_id: WriteId | None) -> R:
        if self.shard.valve.is_narrow and handler.is_placed:
            await self.shard.valve.pass_through(writes=isinstance(request, DataWrite | StepBundle))
        if handler.pace is Pace.AT_ONCE:
            return cast(R, await handler.answer(self, request, write_id))
        work = partial(self._obey, handler, request, write_id)
        return cast(R, await self.once(write_id, work, slow=handler.pace is Pace.SLOW))

    def start(self, *_: object) -> None:
        """As a link, it has no quicker way than `send`."""

    pull_here = start

    def once(
        self, write_id: WriteId | None, work: Callable[[], Awaitable[Any]], *, slow: bool
    ) -> Awaitable[replies.Reply]:
        journal = self.journal
        return journal.sessions.once(write_id, work, slow=slow, until_safe=journal.until_safe)

    async def close(self) -> None:
        self.participant.give_up()
        await self.journal.sessions.finish()
        if (log := self._duties.log) is not None and self.is_ready:
            await log.check()
            if log.is_broken and self.snapshots is not None and self.replica is None:
                try:
                    await self.snapshots.take()  # its rows may be in memory alone
                except ShardwellError as error:
                    _log.error("it stops, though its data folder may lack its rows: %s", error)
        if self.replica is not None:
            await self.replica.close()
        for link in self._links:
            await link.close()

    def _link_to(self, url: str) -> Link:
        if url == self.url and self.replica is None:
            return self
        self._links.append(link := self._dial(url))
        return link

    def _follow_placement(self) -> None:
        layout = self.shard.place.layout
        if layout != self.cluster.layout and all(layout.peers):  # a recovery may lack the URLs
            self.cluster.adopt(layout)
        self.groups.follow_placement()

    def _on_promotion(self) -> None:
        self.groups.forget_all()
        self.participant.give_up()

    def _term(self) -> int | None:
        return self.replica.term if self.replica else None

    async def _obey(self, handler: Handler, request: Request[Any], write_id: WriteId | None) -> Any:
        if isinstance(request, Order) and request.term is not None:
            if request.term < self._coordinator_term:
                raise ConflictError(f"shard 0's term {request.term} is over", "stale_term")
            self._coordinator_term = request.term
        return await handler.answer(self, request, write_id)

    async def _tidy_up(self) -> None:
        """Finish what a restart or a failover has cut off."""
        while True:
            self.groups.release_deserted()
            try:
                if self.is_primary and self.shard.staged and not self.long_job.locked():
                    async with self.long_job:
                        await table_jobs.finish_merge(self.journal)
            except ShardwellError as error:
                _log.error("a merge that was cut off cannot be finished yet: %s", error)
                await asyncio.sleep(1)
            await asyncio.sleep(_LOOK_EVERY_S)

    async def _report(self) -> None:
        """Ask shard 0 to look, after a start and for as long as a staged load lies idle."""
        is_due = True
        while self.follower is None:
            (number, layout), resize = self.shard.place, self.shard.placement.resize
            try:
                if self.is_primary and number and (is_due or layout.epoch or resize):
                    await self.participant.agree_with_shard_0()
                if self.is_primary and is_due:
                    await self.cluster.peers[0].call(Reconcile())
                is_due = not self.is_primary
            except ShardwellError as error:
                is_due = error.code != "upgrade_needed"
            if not self.is_primary:
                self.participant.give_up()
            # With no log, shard 0 forgets a resize, and one shard must soon tell it.
            is_witness = number == 1 and layout.epoch and self._duties.log is None
            is_urgent = is_due or resize or is_witness
            await asyncio.sleep(_REPORT_AGAIN_S if is_urgent else _REPORT_EVERY_S)
            is_due |= bool(self.shard.staged) and not self.long_job.locked()

    async def _own_term(self) -> int | None:
        await self.journal.confirm_primary()
        return self._term()

    def _require_ready(self) -> None:
        if not self.is_ready:
            raise UnavailableError("it is compiling its kernels, or reading its rows", "not_ready")


def _cannot_stop() -> None:
    raise InvalidInputError("a local shard stops when its client is closed")
