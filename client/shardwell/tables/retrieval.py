"""Top-K search and sampling, as a scatter-gather over the shards."""

import time
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from shardwell.cluster.connection import ClusterConnection
from shardwell.protocol.errors import ClusterError, InvalidInputError
from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.protocol.model import Model, new_read_id
from shardwell.protocol.retrieval import (
    Power,
    SamplePart,
    SampleReply,
    SampleSize,
    Search,
    SearchPart,
)
from shardwell.runtime.threads import run_by_size
from shardwell.tables.planner import KEY_WORK_BYTES, Planner, Versions, pinned_version
from shardwell.tables.ranking import Ranking
from shardwell.tables.routing import distinct
from shardwell.transport.fan_out import gather_replies

_NO_KEYS = np.empty(0, np.uint64)


class Sample(NamedTuple):
    """Drawn keys, each with its probability in one draw."""

    keys: NDArray[np.uint64]
    probabilities: NDArray[np.float64]


class SampleOptions(Model):
    model_config = ConfigDict(title="sample")

    count: SampleSize
    power: Power
    seed: Annotated[int, Field(ge=0)] | None


async def search(
    planner: Planner, request: Search, generation: str, version: str | None = None
) -> tuple[Ranking, str | None]:
    """Return the best rows of all shards, and on a read-only cluster the id of their version."""
    connection, query_count = planner.connection, len(request.queries)
    cluster, best = connection.cluster, Ranking.empty(query_count, request.k)
    if not query_count:
        return best, None
    exclude = request.exclude or [_NO_KEYS] * query_count
    part = partial(
        SearchPart,
        *(request.table, request.queries, request.k, request.metric),
        excluded=np.concatenate(exclude),
        excluded_counts=np.array([keys.size for keys in exclude], np.int64),
    )
    allow_lists = await _allow_lists(request.among)

    async def search_version(version: str | None) -> Versions:
        nonlocal best
        layout, versions = cluster.layout, Versions()
        best = Ranking.empty(query_count, request.k)
        addressed = partial(part, generation=layout.with_epoch(generation), version=version)
        for keys in allow_lists:
            owners, calls = None if keys is None else layout.owners(keys), {}
            for shard in layout.shards:
                among = None if keys is None else keys[owners == shard]
                calls[shard] = connection.call(shard, addressed(among, read_id=new_read_id()))
            for reply in (await gather_replies(calls)).values():
                best = best.merged(Ranking(reply.keys, reply.scores))
                versions.add(reply.version)
        return versions

    read = partial(planner.read_one_version, search_version, lambda: cluster.peers, version)
    deadline = time.monotonic() + cluster.retry_policy.deadline_s
    while True:
        try:
            read_version = await cluster.retry_across_resizes(read)
            return best, read_version
        except ClusterError as error:  # a long search may outlast the version that it began with
            is_pinned = version or pinned_version.get()
            if error.code != "version_gone" or is_pinned or time.monotonic() > deadline:
                raise


async def _allow_lists(among: NDArray[np.uint64] | None) -> list[NDArray[np.uint64] | None]:
    """Split an allow-list into parts that fit one request, with no key twice."""
    if among is None:
        return [None]
    keys = (await run_by_size(KEY_WORK_BYTES * among.size, distinct, among)).keys
    starts = range(0, keys.size or 1, KEYS_PER_REQUEST_MAX)
    return [keys[start : start + KEYS_PER_REQUEST_MAX] for start in starts]


async def sample(connection: ClusterConnection, name: str, options: SampleOptions) -> Sample:
    """Divide the draws among the shards by their total weights, and then let each shard draw."""
    cluster = connection.cluster

    async def ask(counts: dict[int, int], seed: int) -> dict[int, SampleReply]:
        part = partial(
            SamplePart, name, connection.generation(name), power=options.power, seed=seed
        )
        calls = {
            shard: connection.call(shard, part(new_read_id(), count))
            for shard, count in counts.items()
        }
        return await gather_replies(calls)

    async def draw() -> Sample | None:
        generator, layout = np.random.default_rng(options.seed), cluster.layout
        replies = await ask(dict.fromkeys(layout.shards, 0), 0)
        totals = np.array([replies[shard].total for shard in layout.shards])
        if not totals.any():
            lacking = "no row has been shown" if options.power else "it has no rows"
            raise InvalidInputError(f"table {name!r} cannot be sampled: {lacking}")
        if layout is not cluster.layout:
            return None
        shares = totals / totals.sum()
        owners = generator.choice(layout.count, options.count, p=shares)
        counts = {shard: count for shard, count in enumerate(np.bincount(owners).tolist()) if count}
        drawn = Sample(np.empty(options.count, np.uint64), np.empty(options.count))
        for shard, reply in (await ask(counts, int(generator.integers(1 << 63)))).items():
            if not reply.total:  # its last rows were deleted meanwhile
                return None
            places = np.flatnonzero(owners == shard)
            drawn.keys[places] = reply.keys
            drawn.probabilities[places] = shares[shard] * reply.weights / reply.total
        return drawn

    drawn = None if options.count else Sample(_NO_KEYS, np.empty(0))
    while drawn is None:
        drawn = await cluster.retry_across_resizes(draw)
    return drawn
