"""Handles the requests with which a job holds its table lease on this shard."""

from shardwell.protocol import lease_requests as requests
from shardwell.protocol.replies import Done
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable
from shardwell_server.service.recalls import RecallManager
from shardwell_server.service.table_leases import TableLeases

_POLL_S = 1.0  # the longest that a reply is held, and so about the time between two renewals


class TableLeaseHandlers:
    def __init__(self, leases: TableLeases, recalls: RecallManager) -> None:
        self._leases = leases
        self._recalls = recalls

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._acquire, requests.AcquireTables)
        handlers.add(self._renew, requests.RenewTables)
        handlers.add(self._release, requests.ReleaseTables)

    async def _acquire(self, request: requests.AcquireTables, context: RequestContext) -> Done:
        await self._leases.acquire(request, context.write_id)
        return Done()

    async def _renew(self, request: requests.RenewTables, _: RequestContext) -> requests.Recalls:
        lease, answered = self._leases.renew(request.token, request.epoch), set(request.answered)
        self._recalls.answer(request.token, answered)

        def has_news() -> bool:
            # A poll that outlived its lease would delay the shard's stop.
            has_ended = lease.job not in self._leases.by_job
            return has_ended or self._recalls.listed_for(lease).keys() != answered

        if request.waits:
            await self._leases.changes.wait_for(has_news, _POLL_S)
        return requests.Recalls(self._recalls.listed_for(lease))

    async def _release(self, request: requests.ReleaseTables, _: RequestContext) -> Done:
        await self._leases.release(request)
        return Done()
