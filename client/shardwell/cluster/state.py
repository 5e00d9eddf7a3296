"""Collects every shard's description of its tables, and checks that the shards agree."""

import asyncio
from collections.abc import Sequence

import xxhash

from shardwell.protocol.errors import ClusterError, NotFoundError, loss_error
from shardwell.protocol.layout import without_epoch
from shardwell.protocol.model import EVERY_NAMESPACE, split_name
from shardwell.protocol.replies import ShardInfo, TableStats
from shardwell.protocol.requests import OpenSession, Request
from shardwell.protocol.shard_requests import (
    DescribeNamespace,
    DescribePart,
    DescribeShard,
    DigestPart,
)
from shardwell.transport.cluster import Cluster, check_one_cluster
from shardwell.transport.fan_out import gather_replies
from shardwell.transport.link import replica_urls
from shardwell.transport.peer import Peer

# Shards disagree briefly while another client's create or load has reached only some of them.
_RETRY_PAUSES_S = (0.02, 0.1, 0.4)


def new_generation(token: str, *, loaded: bool) -> str:
    """Return a generation: the id of one incarnation of a table, from its create or load."""
    return f"{'loaded' if loaded else 'created'}-{token}"


def was_loaded(generation: str) -> bool:
    return generation.startswith("loaded-")


class ClusterState:
    """A snapshot of the cluster's state: the shards' descriptions, and table totals over them."""

    def __init__(self, shards: Sequence[ShardInfo]) -> None:
        self.shards = shards
        self.faults: dict[str, ClusterError] = {}  # by table, for those that are unusable
        self.has_disagreement = False
        names = sorted({name for shard in shards for name in shard.tables})
        self.tables = {name: self._combine(name) for name in names}

    @property
    def boot_ids(self) -> list[str]:
        """Each shard's boot id, which changes when its process restarts."""
        return [shard.boot for shard in self.shards]

    def table(self, name: str) -> TableStats:
        """Return a table's statistics, or raise `NotFoundError`."""
        if name not in self.tables:
            # A shard sees the tables of all namespaces, but must list only the caller's.
            bare_name, namespace = split_name(name)
            others = [bare for bare, owner in map(split_name, self.tables) if owner == namespace]
            detail = f"there is no table {bare_name!r} (tables: {', '.join(others[:20]) or 'none'})"
            raise NotFoundError(detail, "table_not_found")
        return self.tables[name]

    def healthy_table(self, name: str) -> TableStats:
        """Like `table`, but also raise if the shards disagree about it, or it has lost writes."""
        if name in self.faults:
            raise self.faults[name]
        return self.table(name)

    def fingerprint_of(self, name: str) -> str:
        """Return a fingerprint that changes on every write to the table.

        A checkpoint stores it, so a table that has just been loaded has the one it was saved with.
        """
        self.healthy_table(name)
        parts = [shard.tables[name] for shard in self.shards]
        if parts[0].loaded_stamp and not any(part.changes or part.cleared for part in parts):
            return parts[0].loaded_stamp
        state = parts[0].generation, parts[0].cleared, [part.changes for part in parts]
        return xxhash.xxh3_64_hexdigest(repr(state).encode())

    def generations_of(self, name: str) -> list[str]:
        """Return the table's distinct generations on the shards. A healthy table has one."""
        parts = filter(None, (shard.tables.get(name) for shard in self.shards))
        return sorted({without_epoch(part.generation) for part in parts})

    def _combine(self, name: str) -> TableStats:
        """Sum a table's statistics over the shards, and record any fault."""
        parts = [shard.tables.get(name) for shard in self.shards]
        first = next(filter(None, parts))
        disagreement = self._disagreement(name, first.generation)
        problem = None if disagreement else self._inconsistency(name)
        self.has_disagreement |= bool(disagreement or problem)
        if (fault := disagreement or self._loss(name)) is not None:
            self.faults[name], problem = fault, str(fault)
        rows = [part.rows if part else 0 for part in parts]
        return TableStats(
            spec=first.spec,
            optimizer=first.optimizer,
            generation=first.generation,
            rows=sum(rows),
            bytes=sum(part.bytes for part in parts if part),
            rows_per_shard=rows,
            waiting=sum(part.waiting for part in parts if part),
            short_rows=sum(part.short_rows for part in parts if part),
            leased_to=next((part.leased_to for part in parts if part and part.leased_to), None),
            problem=problem or self._damage(name),
        )

    def _disagreement(self, name: str, generation: str) -> ClusterError | None:
        """Return the error for a table that some shard lacks, or has in another generation."""
        parts = [shard.tables.get(name) for shard in self.shards]
        losses = [part.loss for part in parts if part and part.loss]
        for shard, part in zip(self.shards, parts, strict=True):
            if part is None:
                state = "is missing here"
                cause = "the shard restarted empty or on old data, or a create or drop was cut off"
            elif part.generation != generation:
                state, cause = "is not the same one as on other shards", "a load was cut off"
            else:
                continue
            cause = losses[0] if losses else cause
            detail = f"table {name!r} {state}: {cause}. Load it from a checkpoint, or drop it"
            url = shard.peers[shard.shard]
            return ClusterError(detail, "shards_disagree", shard.shard, url).with_table(name)
        return None

    def _loss(self, name: str) -> ClusterError | None:
        for shard in self.shards:
            if cause := shard.tables[name].loss:
                return loss_error(name, cause, shard.shard, shard.peers[shard.shard])
        return None

    def _damage(self, name: str) -> str | None:
        """Describe the first damaged file of a table. Its other rows are still served."""
        for shard in self.shards:
            for file in shard.tables[name].damaged_files:
                return (
                    f"shard {shard.shard} ({shard.peers[shard.shard]}): the file {file} of table "
                    f"{name!r} is damaged. Load the table from a checkpoint, or drop it"
                )
        return None

    def _inconsistency(self, name: str) -> str | None:
        """Describe a `configure` or `clear` that has reached only some shards, if there is one."""
        first = self.shards[0].tables[name]
        for shard in self.shards:
            part, where = shard.tables[name], f"shard {shard.shard} ({shard.peers[shard.shard]})"
            if part.optimizer != first.optimizer:
                return f"{where} has other settings than shard 0: a `configure` is not finished"
            if part.cleared != first.cleared:
                return f"{where} was last cleared at another time than shard 0"
        return None


async def describe_cluster(
    cluster: Cluster, only: str | None = None, *, namespace: str = EVERY_NAMESPACE
) -> ClusterState:
    """Describe all shards, in one consistent layout.

    `only` limits the work to one table, and `namespace` to the tables of one namespace.
    """
    request: Request[ShardInfo] = DescribeShard()
    if only is not None:
        request = DescribePart(only)
    elif namespace != EVERY_NAMESPACE:
        request = DescribeNamespace(namespace)
    clock = asyncio.get_running_loop().time
    deadline = clock() + cluster.retry_policy.deadline_s
    while True:
        layout, shards = cluster.layout, await cluster.call_all(request)
        if any(shard.epoch > layout.epoch for shard in shards):
            await cluster.wait_for_new_layout(layout)
        elif (
            any(shard.epoch < layout.epoch and shard.resizing for shard in shards)
            and clock() < deadline
        ):
            await asyncio.sleep(_RETRY_PAUSES_S[0])  # some shards are still in the old layout
        elif layout is cluster.layout:
            break
    urls = [peer.link.url for peer in cluster.peers]
    check_one_cluster(urls, shards)
    for expected, shard in enumerate(shards):
        if shard.shard != expected:
            raise ClusterError(
                f"the process at this URL is shard {shard.shard}", None, expected, urls[expected]
            )
    return ClusterState(shards)


async def reach_primaries(peers: Sequence[Peer]) -> None:
    """Make sure that the link to every replicated shard leads to its current primary.

    A deposed primary may still answer reads, but it cannot open a session. The reply to
    `OpenSession` carries the current term, after which the link rejects replies of earlier terms.
    """
    replicated = [peer for peer in peers if len(replica_urls(peer.link.url)) > 1]
    calls = [peer.call(OpenSession(peer.control_session.client_id)) for peer in replicated]
    await gather_replies(dict(enumerate(calls)))


async def describe_stable_cluster(
    cluster: Cluster,
    only: str | None = None,
    *,
    list_if_missing: bool = True,
    namespace: str = EVERY_NAMESPACE,
) -> ClusterState:
    """Like `describe_cluster`, but retry briefly while the shards disagree about a table.

    If the table `only` does not exist and `list_if_missing` is set, return the namespace's tables,
    so that its `NotFoundError` can list them.
    """
    for pause_s in _RETRY_PAUSES_S:
        cluster_state = await describe_cluster(cluster, only, namespace=namespace)
        if only is not None and only not in cluster_state.tables and list_if_missing:
            return await describe_cluster(cluster, namespace=namespace)
        if not cluster_state.has_disagreement:
            return cluster_state
        await reach_primaries(cluster.peers)
        await asyncio.sleep(pause_s)
    return await describe_cluster(cluster, only, namespace=namespace)


async def table_digest(cluster: Cluster, name: str, generation: str) -> str:
    """Return a table's digest. The shards' terms are summed, so their number does not matter."""
    parts = await cluster.retry_across_resizes(
        lambda: cluster.call_all(DigestPart(name, cluster.layout.with_epoch(generation)))
    )
    return f"{sum(int(part.term, 16) for part in parts) % 2**64:016x}"


def seconds_between(before: ShardInfo | None, after: ShardInfo) -> dict[str, dict[str, float]]:
    """Return the time that a shard spent between two descriptions, by table and phase.

    A table that was created or loaded in between is counted from that moment.
    """
    parts = before.tables.items() if before else ()
    earlier = {(name, without_epoch(part.generation)): part.seconds for name, part in parts}
    return {
        name: {
            phase: spent
            for phase, seconds in part.seconds.items()
            if (
                spent := seconds
                - earlier.get((name, without_epoch(part.generation)), {}).get(phase, 0)
            )
        }
        for name, part in after.tables.items()
    }
