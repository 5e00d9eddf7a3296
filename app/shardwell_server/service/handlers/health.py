"""Handles the requests with which `status` and `doctor` learn what is at risk."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Literal

from shardwell.cluster.state import ClusterState
from shardwell.protocol.admin_requests import CheckStore, GetHealth, ShardHealth, StoreHealth
from shardwell.protocol.model import EVERY_NAMESPACE, split_name
from shardwell.runtime.threads import in_thread
from shardwell_server.monitoring.settings import ProcessSettings
from shardwell_server.monitoring.store_check import check_store
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable
from shardwell_server.service.status import StatusReporter
from shardwell_server.stores.store import CheckpointStore

_STORE_WAIT_S = 5


class HealthHandlers:
    """`count_failed_saves` returns how many scheduled saves have failed since the start."""

    def __init__(
        self,
        status: StatusReporter,
        store: CheckpointStore | None,
        settings: ProcessSettings,
        count_failed_saves: Callable[[], int],
    ) -> None:
        self._status = status
        self._store = store
        self._settings = settings
        self._count_failed_saves = count_failed_saves
        self._started_at = time.monotonic()
        self._store_check: asyncio.Future[StoreHealth] | None = None

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._get_health, GetHealth)
        handlers.add(self._check_store, CheckStore)

    async def _get_health(self, _: object, context: RequestContext) -> ShardHealth:
        wal, settings = self._status.pipeline.wal, self._settings
        fsync: Literal["always", "second"] = "always" if wal and wal.syncs_always else "second"
        return ShardHealth(
            uptime_s=round(time.monotonic() - self._started_at, 1),
            fsync=fsync if wal else None,
            is_log_broken=wal is not None and wal.is_broken,
            has_tokens=settings.has_tokens,
            has_tls=settings.has_tls,
            is_exposed=settings.is_exposed,
            save_every_s=settings.save_every_s,
            failed_saves=self._count_failed_saves(),
            origins=self._origins(context.namespace),
        )

    async def _check_store(self, request: CheckStore, _: RequestContext) -> StoreHealth:
        """Answer within seconds. A store may hang for minutes, so callers share one check."""
        if self._store is None:
            return StoreHealth(problem="it was started without --checkpoints")
        if self._store_check is None or self._store_check.done():
            is_read_only = self._status.follower is not None
            check = partial(
                check_store,
                self._store,
                self._settings,
                request.checkpoints,
                is_read_only=is_read_only,
            )
            self._store_check = asyncio.ensure_future(in_thread(check))
        finished, _pending = await asyncio.wait([self._store_check], timeout=_STORE_WAIT_S)
        if not finished:
            return StoreHealth(problem=f"the store did not answer within {_STORE_WAIT_S} s")
        return finished.pop().result()

    def _origins(self, namespace: str) -> dict[str, str]:
        """Return the tables' origins, which only shard 0 records, by the caller's names."""
        if self._status.pipeline.shard.place.shard != 0:
            return {}
        cluster_state = ClusterState([self._status.describe(namespace=namespace)])
        origin_of = self._status.coordinator.origins.origin_of
        return {
            name if namespace == EVERY_NAMESPACE else split_name(name).bare: origin_of(
                name, cluster_state
            )
            for name in cluster_state.tables
        }
