"""Asks every shard what it holds, and decides which tables they agree on."""

import asyncio
from collections.abc import Sequence

import xxhash

from shardwell.network.cluster import Cluster, check_one_cluster
from shardwell.network.fan_out import read_all
from shardwell.network.link import replica_urls
from shardwell.network.peer import Peer
from shardwell.protocol.errors import ClusterError, NotFoundError
from shardwell.protocol.layout import unstamped
from shardwell.protocol.replies import ShardInfo, TableStats
from shardwell.protocol.requests import OpenSession
from shardwell.protocol.shard_requests import DescribePart, DescribeShard, DigestPart

# Another client's create or load may have reached only some shards so far.
_SETTLING_PAUSES_S = (0.02, 0.1, 0.4)


def new_generation(token: str, *, loaded: bool) -> str:
    return f"{'loaded' if loaded else 'created'}-{token}"


def was_loaded(generation: str) -> bool:
    return generation.startswith("loaded-")


class Catalog:
    def __init__(self, shards: Sequence[ShardInfo]) -> None:
        self.shards = shards
        self.speaks = min((shard.speaks for shard in shards), default=0)  # what all of them know
        self.faults: dict[str, ClusterError] = {}  # of the tables that refuse service
        names = sorted({name for shard in shards for name in shard.tables})
        self.tables = {name: self._combine(name) for name in names}

    @property
    def boots(self) -> list[str]:
        return [shard.boot for shard in self.shards]

    def known(self, name: str) -> TableStats:
        if name not in self.tables:
            known = ", ".join(list(self.tables)[:20]) or "none"
            raise NotFoundError(f"there is no table {name!r} (tables: {known})", "table_not_found")
        return self.tables[name]

    def healthy(self, name: str) -> TableStats:
        if name in self.faults:
            raise self.faults[name]
        return self.known(name)

    def stamp_of(self, name: str) -> str:
        """It changes with the table's rows, and a save and a load bring it back with them."""
        self.healthy(name)
        parts = [shard.tables[name] for shard in self.shards]
        if parts[0].loaded_stamp and not any(part.changes or part.cleared for part in parts):
            return parts[0].loaded_stamp
        facts = parts[0].generation, parts[0].cleared, [part.changes for part in parts]
        return xxhash.xxh3_64_hexdigest(repr(facts).encode())

    def generations_of(self, name: str) -> list[str]:
        parts = filter(None, (shard.tables.get(name) for shard in self.shards))
        return sorted({unstamped(part.generation) for part in parts})

    def _combine(self, name: str) -> TableStats:
        parts = [shard.tables.get(name) for shard in self.shards]
        first = next(filter(None, parts))
        for shard, part in zip(self.shards, parts, strict=True):
            if part is None or part.generation != first.generation:
                cause = (
                    "is missing here: the shard restarted empty, or a create or drop was cut off"
                    if part is None
                    else "is not the same one as on other shards: a load was cut off"
                )
                self.faults[name] = ClusterError(
                    f"table {name!r} {cause}. Load it from a checkpoint, or drop it",
                    "shards_disagree",
                    shard.shard,
                    shard.peers[shard.shard],
                ).about(name)
                break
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
            problem=str(self.faults[name]) if name in self.faults else self._unlike(name),
        )

    def _unlike(self, name: str) -> str | None:
        """How shards that all have the table disagree about it."""
        first = self.shards[0].tables[name]
        for shard in self.shards:
            part, where = shard.tables[name], f"shard {shard.shard} ({shard.peers[shard.shard]})"
            if part.optimizer != first.optimizer:
                return f"{where} has other settings than shard 0: a `configure` is not finished"
            if part.cleared != first.cleared and self.speaks > 1:
                return f"{where} was last cleared at another time than shard 0"
        return None


async def survey(cluster: Cluster, only: str | None = None) -> Catalog:
    """What the shards hold now. It is quicker for `only` one table."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + cluster.patience.deadline_s
    while True:
        layout, shards = cluster.layout, await _describe_all(cluster, only)
        if any(shard.epoch > layout.epoch for shard in shards):
            await cluster.relocate(layout)
        elif (
            any(each.epoch < layout.epoch and each.resizing for each in shards)
            and clock() < deadline
        ):
            await asyncio.sleep(_SETTLING_PAUSES_S[0])  # some have yet to switch
        elif layout is cluster.layout:
            break
    urls = [peer.link.url for peer in cluster.peers]
    check_one_cluster(urls, shards)
    for expected, shard in enumerate(shards):
        if shard.shard != expected:
            raise ClusterError(
                f"it says that it is shard {shard.shard}", None, expected, urls[expected]
            )
    return Catalog(shards)


async def reach_primaries(peers: Sequence[Peer]) -> None:
    """A primary that was replaced may still answer reads, but it cannot open a session.

    The answer carries the present term, so from now on these peers pass such a one over.
    """
    paired = [peer for peer in peers if len(replica_urls(peer.link.url)) > 1]
    await read_all({n: p.call(OpenSession(p.for_others.client)) for n, p in enumerate(paired)})


async def _describe_all(cluster: Cluster, only: str | None) -> list[ShardInfo]:
    try:
        return await cluster.ask_all(DescribeShard() if only is None else DescribePart(only))
    except ClusterError as error:
        if error.code != "upgrade_needed":  # a shard of the first release has no such route
            raise
    return await cluster.ask_all(DescribeShard())


async def settled_survey(
    cluster: Cluster, only: str | None = None, *, explains: bool = True
) -> Catalog:
    """As `survey`, but a disagreement is given a moment to pass."""
    for pause_s in _SETTLING_PAUSES_S:
        catalog = await survey(cluster, only)
        if only is not None and only not in catalog.tables and explains:
            return await survey(cluster)  # whose error names those that there are
        if not any(table.problem for table in catalog.tables.values()):
            return catalog
        await reach_primaries(cluster.peers)
        await asyncio.sleep(pause_s)
    return await survey(cluster, only)


async def table_digest(cluster: Cluster, name: str, generation: str) -> str:
    parts = await cluster.across_resizes(
        lambda: cluster.ask_all(DigestPart(name, cluster.layout.stamped(generation)))
    )
    return f"{sum(int(part.term, 16) for part in parts) % 2**64:016x}"


def seconds_between(before: ShardInfo | None, after: ShardInfo) -> dict[str, dict[str, float]]:
    """By table and phase. A table that was created or loaded in between counts from then."""
    parts = before.tables.items() if before else ()
    earlier = {(name, unstamped(part.generation)): part.seconds for name, part in parts}
    return {
        name: {
            phase: spent
            for phase, seconds in part.seconds.items()
            if (
                spent := seconds - earlier.get((name, unstamped(part.generation)), {}).get(phase, 0)
            )
        }
        for name, part in after.tables.items()
    }
