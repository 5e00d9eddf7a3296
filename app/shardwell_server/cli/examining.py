"""Connects to a cluster of which some shards may be down, for `status` and `doctor`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from shardwell.cluster.options import Dialer
from shardwell.protocol.errors import UnavailableError
from shardwell.transport.cluster import Cluster
from shardwell_server.cli.common import parse_target, split_urls
from shardwell_server.monitoring.survey import DEADLINE_S, Survey, Surveyor


@asynccontextmanager
async def reach_cluster(url: str, namespace: str) -> AsyncIterator[Cluster]:
    """Connect to the shards at `url`. If only some of a list answer, one names the rest."""
    try:
        cluster = await _dial(parse_target(url), namespace)
    except UnavailableError:
        if len(urls := split_urls(url)) < 2:
            raise
        attempts = [_dial(shard_url, namespace) for shard_url in urls]
        outcomes = await asyncio.gather(*attempts, return_exceptions=True)
        if not (clusters := [outcome for outcome in outcomes if isinstance(outcome, Cluster)]):
            raise
        cluster, *unused = clusters
        await asyncio.gather(*(other.close() for other in unused))
    try:
        yield cluster
    finally:
        await cluster.close()


async def current_survey(cluster: Cluster, surveyor: Surveyor) -> Survey:
    """Take a survey, and repeat it if a resize has changed the layout."""
    while True:
        survey = await surveyor.survey()
        if 0 in survey.shards and survey.shards[0].epoch > survey.layout.epoch:
            await cluster.refresh_layout()
        if survey.layout is cluster.layout:
            return survey


async def _dial(target: str | list[str], namespace: str) -> Cluster:
    dialer = Dialer(target, {"deadline_s": DEADLINE_S, "namespace": namespace})
    dialer.limits = dialer.limits.with_changes({"waits_for_start": False})
    return await dialer.dial()
