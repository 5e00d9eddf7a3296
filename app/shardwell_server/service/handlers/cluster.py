"""Handles requests about the whole cluster. Any shard takes them; writes go to shard 0."""

from collections.abc import Awaitable
from typing import Any

from shardwell.cluster.state import describe_stable_cluster
from shardwell.protocol import replies, requests, resize_requests, shard_requests
from shardwell.protocol.model import split_name
from shardwell.transport.cluster import Cluster
from shardwell_server.coordinator.coordinator import Coordinator
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable
from shardwell_server.shard.shard import Shard

_CLUSTER_WRITES = (
    requests.CreateTable,
    requests.DropTable,
    requests.AcceptLoss,
    requests.Configure,
    requests.Clear,
    requests.Shrink,
    requests.Adopt,
    requests.AdoptIfNew,
    requests.Save,
    requests.Load,
    requests.DeleteCheckpoint,
    requests.Prune,
    requests.Purge,
    requests.Publish,
    requests.Rollback,
    resize_requests.Resize,
)


class ClusterHandlers:
    def __init__(self, shard: Shard, cluster: Cluster, coordinator: Coordinator) -> None:
        self._shard = shard
        self._cluster = cluster
        self._coordinator = coordinator

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._coordinate, *_CLUSTER_WRITES)
        handlers.add(self._cancel_resize, resize_requests.CancelResize)
        handlers.add(self._reconcile, shard_requests.Reconcile)
        handlers.add(self._get_cluster, requests.GetCluster, runs_on_backup=True)
        handlers.add(self._list_tables, requests.ListTables, runs_on_backup=True)
        handlers.add(self._get_table, requests.GetTable, runs_on_backup=True)

    def _coordinate(
        self, request: requests.ClusterWrite[Any], context: RequestContext
    ) -> Awaitable[Any]:
        if self._shard.place.shard != 0:
            return self._cluster.peers[0].call(request)
        return self._coordinator.execute(request, context.write_id)

    async def _cancel_resize(
        self, request: resize_requests.CancelResize, _: RequestContext
    ) -> replies.Done:
        if self._shard.place.shard != 0:
            return await self._cluster.peers[0].call(request)
        self._coordinator.resizer.cancel()
        return replies.Done()

    async def _reconcile(self, *_: object) -> replies.Done:
        self._coordinator.request_reconcile()
        return replies.Done()

    async def _get_cluster(self, *_: object) -> replies.ClusterInfo:
        number, layout = self._shard.place
        return replies.ClusterInfo(number, layout.count, list(layout.peers), epoch=layout.epoch)

    async def _list_tables(self, _: requests.ListTables, context: RequestContext) -> replies.Tables:
        cluster_state = await describe_stable_cluster(self._cluster, namespace=context.namespace)
        return replies.Tables(cluster_state.tables)

    async def _get_table(self, request: requests.GetTable, _: RequestContext) -> replies.TableStats:
        namespace = split_name(request.table).namespace
        cluster_state = await describe_stable_cluster(
            self._cluster, request.table, namespace=namespace
        )
        return cluster_state.table(request.table)
