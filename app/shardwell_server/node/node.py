"""A running shard: takes any request, from HTTP or from this process, to what answers it."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from shardwell.cluster.catalog import settled_survey
from shardwell.network.cluster import Cluster
from shardwell.network.http import HttpClient, HttpLink
from shardwell.network.link import Link, replica_urls
from shardwell.network.peer import Patience
from shardwell.protocol import replies, requests, shard_requests
from shardwell.protocol.chunks import CHUNK_BYTES
from shardwell.protocol.errors import (
    CheckpointError,
    ConflictError,
    InvalidInputError,
    UnavailableError,
)
from shardwell.protocol.group_requests import FromMember, Send, Step
from shardwell.protocol.layout import Place
from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.protocol.requests import R
from shardwell.protocol.routes import READ, ROUTES
from shardwell.runtime.jit import warm_kernels
from shardwell.runtime.threads import in_thread
from shardwell_server.checkpoints import library, pieces
from shardwell_server.cluster import table_jobs
from shardwell_server.cluster.coordinator import Coordinator
from shardwell_server.cluster.follower import Follower
from shardwell_server.cluster.schedule import Schedule
from shardwell_server.groups.registry import Groups
from shardwell_server.log.journal import Durability, Journal
from shardwell_server.replication.replica import Replica
from shardwell_server.shard.memory import Memory, resident_bytes
from shardwell_server.shard.sessions import Sessions
from shardwell_server.shard.shard import Shard
from shardwell_server.stores.store import Store

if TYPE_CHECKING:
    from shardwell_server.replication.lease import ShardLease

_DONE = replies.Done()
_FOR_ANY_REPLICA = (
    requests.GetCluster,
    shard_requests.GetStanding,
    shard_requests.Replicate,
    shard_requests.Nudge,
    shard_requests.StopShard,
    requests.ListTables,
    requests.GetTable,
    requests.ListCheckpoints,
)


@dataclass(frozen=True)
class Duties:
    """What a shard does beyond holding rows in memory."""

    durability: Durability | None = None
    lease: "ShardLease | None" = None
    replica: int = 0
    schedule: Schedule | None = None
    follows: str | None = None


class Node:
    """It is also the Link through which it, or a local client, reaches itself."""

    lossy = False
    bytes_sent = bytes_received = 0

    def __init__(
        self,
        shard: int,
        peers: Sequence[str],
        store: Store | None,
        memory: Memory,
        http: HttpClient,
        duties: Duties = Duties(),
    ) -> None:
        self.url = peers[shard]
        self.is_ready = False
        self.memory = memory
        self._shard = Shard(Place(shard, len(peers)), memory)
        self._peers = list(peers)
        self._store = store
        self._boot = secrets.token_hex(8)
        self._sessions = Sessions()
        self._journal = Journal(self._shard, self._sessions, duties.durability)
        self._groups = Groups(self._journal)
        self._schedule = duties.schedule if shard == 0 else None
        self._follower = (
            Follower(self._journal, self._require_store(), duties.follows)
            if duties.follows
            else None
        )
        self._replica: Replica | None = None
        if duties.lease is not None and duties.durability is not None:
            other = HttpLink(http, replica_urls(self.url)[1 - duties.replica])
            self._replica = Replica(
                duties.replica,
                self._journal,
                duties.durability.folder,
                duties.lease,
                other,
                self._groups.forget_all,
            )
        self.on_stop: Callable[[], None] = _cannot_stop
        self._http = http
        links: list[Link] = [
            self if number == shard and self._replica is None else HttpLink(self._http, url)
            for number, url in enumerate(peers)
        ]
        self._cluster = Cluster(links, Patience())
        self._coordinator = Coordinator(self._cluster, self._require_store, self._own_term)
        self._long_job = asyncio.Lock()  # a new coordinator may ask for one that is still running
        self._coordinator_term = 0  # the latest that an order has had

    async def warm(self) -> None:
        await in_thread(warm_kernels)
        for kind in (requests.Pull, requests.Push, replies.Rows):  # or the first step would wait
            kind.model_rebuild()
        self.memory.set_baseline()
        await self._journal.recover()
        if self._follower is not None:
            await self._follower.catch_up()
        self.is_ready = True

    async def do_duties(self) -> None:
        """Until it is cancelled."""
        duties = [
            self.memory.keep_lean(),
            self._journal.keep_up(),
            *(each.run() for each in (self._replica, self._follower) if each),
        ]
        if self._schedule is not None:
            duties.append(
                self._schedule.run(self._cluster.peers[0], lambda: self.standing.role != "backup")
            )
        await asyncio.gather(*duties)

    @property
    def standing(self) -> replies.Standing:
        duty, folder = self._replica or self._follower, self._journal.folder
        log = {"records": self._journal.number, "log_bytes": folder.log_bytes if folder else None}
        return (duty.standing if duty else replies.Standing()).changed(log)

    def require_caught_up(self) -> None:
        self.require_ready()
        if (standing := self.standing).role == "backup" and not standing.in_step:
            raise UnavailableError("it is neither the primary nor in step with it", "not_ready")

    async def hand_over(self) -> None:
        if self._replica is not None:
            await self._replica.hand_over()

    @property
    def checkpointed_at(self) -> float:
        return self._coordinator.checkpointed_at

    def describe(self) -> replies.ShardInfo:
        return replies.ShardInfo(
            shard=self._shard.place.shard,
            shards=self._shard.place.shards,
            peers=self._peers,
            boot=self._boot,
            resident_bytes=resident_bytes(),
            limit_bytes=self.memory.rows_limit_bytes,
            keys_pulled=self._shard.keys_pulled,
            keys_pushed=self._shard.keys_pushed,
            tables=self._shard.describe(),
            standing=self.standing,
        )

    def size_up(self, request: requests.Request[Any]) -> tuple[int, int]:
        """A request's keys and its answer's bytes. One over the limits of the wire is refused."""
        self._require_able(request)  # or a backup might say that it lacks the table
        keys = requests.keys_in(request)
        if keys > KEYS_PER_REQUEST_MAX and not isinstance(request, Step):
            detail = f"a request is limited to {KEYS_PER_REQUEST_MAX} keys"
            raise InvalidInputError(detail, "too_large")
        if isinstance(request, requests.Scan):
            return keys, min(CHUNK_BYTES, 1024 * request.rows)
        return keys, self._shard.answer_bytes(requests.pulls_in(request))

    async def finish_slow_writes(self) -> None:
        await self._sessions.finish_slow_writes()

    async def close(self) -> None:
        await self._sessions.finish()
        if self._journal.folder is not None:
            await in_thread(self._journal.folder.sync)
        if self._replica is not None:
            await self._replica.close()
        await self._http.aclose()

    def require_ready(self) -> None:
        if not self.is_ready:
            raise UnavailableError("it is compiling its kernels, or reading its rows", "not_ready")

    def _require_able(self, request: requests.Request[Any]) -> None:
        self.require_ready()
        if self._replica is not None and not isinstance(request, _FOR_ANY_REPLICA):
            self._replica.require_primary()
        if (
            self._follower is not None
            and ROUTES[type(request)].scope > READ
            and not isinstance(request, shard_requests.StopShard)
        ):
            raise ConflictError("this cluster only serves: it takes no writes", "read_only")

    async def send(self, request: requests.Request[R]) -> R:
        self._require_able(request)
        if isinstance(request, requests.Pull):
            return cast(R, await self._shard.pull(request))
        if not isinstance(request, requests.Write):
            return cast(R, await self._answer(request))
        slow = not isinstance(request, requests.DataWrite | Send)
        work = partial(self._answer, request)
        reply = await self._sessions.once(request.write_id, work, slow=slow)
        if isinstance(request, requests.Pushes):  # rows are too large to remember for a retry
            reply = await self._shard.pull_all(requests.pulls_in(request), patient=True)
        return cast(R, reply)

    async def _answer(self, request: requests.Request[Any]) -> replies.Reply:
        place = self._shard.place
        if isinstance(request, shard_requests.Order) and request.term is not None:
            if request.term < self._coordinator_term:
                raise ConflictError(f"shard 0's term {request.term} is over", "stale_term")
            self._coordinator_term = request.term
        match request:
            case requests.Pulls():
                return await self._shard.pull_all(requests.pulls_in(request))
            case requests.Record():
                return await self._journal.apply(request)
            case shard_requests.Replicate() | shard_requests.Nudge():
                if self._replica is None:
                    raise InvalidInputError("this shard has no replicas")
                return await self._replica.answer(request)
            case shard_requests.GetStanding():
                return self.standing
            case shard_requests.ShrinkPart():
                async with self._long_job:
                    return await table_jobs.shrink(self._journal, request)
            case requests.VerifyCheckpoint():
                return await in_thread(pieces.verify, self._require_store(), request.name)
            case FromMember():
                return await self._groups.answer(request)
            case requests.Changes():
                return await self._shard.changes(request)
            case requests.Scan():
                return await self._shard.scan(request)
            case shard_requests.StopShard():
                self.on_stop()
            case requests.OpenSession():
                self._sessions.open(request.client)
            case requests.GetCluster():
                return replies.ClusterInfo(*place, self._peers)
            case shard_requests.DescribeShard():
                return self.describe()
            case shard_requests.DigestPart():
                return await table_jobs.digest(self._journal, request)
            case requests.ListTables():
                return replies.Tables((await settled_survey(self._cluster)).tables)
            case requests.GetTable():
                return (await settled_survey(self._cluster)).known(request.table)
            case requests.ListCheckpoints():
                return await in_thread(library.list_all, self._require_store())
            case requests.ClusterWrite() if place.shard == 0:
                return await self._coordinator.carry_out(request)
            case requests.ClusterWrite():
                return cast(replies.Reply, await self._cluster.peers[0].call(request))
            case shard_requests.SavePart():
                return await pieces.save(self._journal, self._require_store(), request)
            case shard_requests.StageLoad():
                async with self._long_job:
                    await pieces.stage(self._journal, self._require_store(), request)
            case _:
                raise NotImplementedError(type(request))
        return _DONE

    async def _own_term(self) -> int | None:
        await self._journal.confirm_primary()
        return self._replica.standing.term if self._replica else None

    def _require_store(self) -> Store:
        if self._store is None:
            raise CheckpointError(
                "there is no checkpoint store: start every shard with --checkpoints",
                "no_checkpoint_store",
            )
        return self._store


def _cannot_stop() -> None:
    raise InvalidInputError("a local shard stops when its client is closed")
