"""The one entry point for requests to a shard.

`Service.handle` takes every request through these steps:

1. Authorization: the context must have the scope that the request needs.
2. Availability: the process must be ready, and have a role that allows the request.
3. Namespace: the names in the request are qualified, and those in the reply unqualified.
4. Admission: the request must be within the size limits, and waits for its memory.
5. Deduplication: a write runs once, however often it is sent with the same write id.
6. Dispatch to the request's handler.

Any number of requests may run concurrently, all on the event loop. A pull or push that never has
to wait runs to its end without a task.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.requests import DataWrite, R, Request
from shardwell.protocol.shard_requests import Command
from shardwell_server.coordinator.witness import LogWitness
from shardwell_server.replication.replica import Replica
from shardwell_server.replication.sender import ReplicationSender
from shardwell_server.service import namespaces
from shardwell_server.service.admission import AdmissionControl
from shardwell_server.service.availability import Availability
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import ExecutionMode, Handler, HandlerTable
from shardwell_server.service.fencing import CoordinatorFence
from shardwell_server.service.tables import TableFinder
from shardwell_server.storage.table import Table
from shardwell_server.wal.commit_pipeline import CommitPipeline

FindTable = Callable[[str, str | None], Table]  # by unqualified name and generation


class Service:
    """`replica` and `sender` are None unless the shard has two replicas."""

    def __init__(
        self,
        handlers: HandlerTable,
        *,
        availability: Availability,
        tables: TableFinder,
        fence: CoordinatorFence,
        pipeline: CommitPipeline,
        replica: Replica | None,
        sender: ReplicationSender | None,
        witness: LogWitness | None,
    ) -> None:
        self.witness = witness  # a transport passes marks of the log between it and clients
        self._handlers = handlers
        self._availability = availability
        self._tables = tables
        self._fence = fence
        self._pipeline = pipeline
        self._replica = replica
        self._sender = sender
        self._throttle = pipeline.shard.ownership.throttle
        self._admission = AdmissionControl(pipeline.shard.memory, tables)
        self.lanes = self._admission.lanes
        self.lane_of = self._admission.lane_of

    @property
    def term(self) -> int | None:
        """This replica's term, if the shard has two replicas and this is the primary."""
        return None if self._replica is None else self._replica.term

    async def handle(self, request: Request[R], context: RequestContext) -> R:
        """Run a request and return its reply. The caller must then release its claim."""
        handler = self._handlers.find(kind := type(request))
        context.require_scope(handler.scope)
        self._availability.require(kind, handler)
        request = namespaces.qualify_request(request, context.namespace)
        claim = context.claim
        total_bytes = claim.held_bytes + self._admission.working_bytes(request, context)
        if not claim.try_hold(total_bytes):
            await claim.hold(total_bytes)
            self._availability.require(kind, handler)  # the role may have changed meanwhile
        if self._replica is None or handler.runs_on_backup:
            reply = await self._execute(handler, request, context)
        else:
            reply = await self._execute_as_primary(self._replica, handler, request, context)
        unqualified: R = namespaces.unqualify_reply(reply, context.namespace)
        return unqualified

    async def tables_for(self, kind: type[Request[Any]], context: RequestContext) -> FindTable:
        """Return a lookup of the tables that a request of this class would find.

        It is for a transport that needs their specs to build that request. This makes the same
        checks as `handle`, and pins the context to the version that a read-only shard serves now.
        """
        handler = self._handlers.find(kind)
        context.require_scope(handler.scope)
        self._availability.require(kind, handler)  # or a backup might report a missing table
        if self._throttle.is_throttled:
            await self._throttle.wait_until_admitted(writes=False)
        context.version = context.version or self._tables.current_version

        def find_table(name: str, generation: str | None) -> Table:
            name = namespaces.qualify_name(name, context.namespace)
            return self._tables.find(name, generation, context.version)

        return find_table

    async def _execute_as_primary(
        self, replica: Replica, handler: Handler, request: Request[Any], context: RequestContext
    ) -> Any:
        """Execute a request, but answer only if this replica was the primary throughout.

        It may be deposed while the request waits, and then drops its tables to copy the new
        primary's.
        """
        term = replica.term
        try:
            reply = await self._execute(handler, request, context)
        except ShardwellError:
            if handler.writes:  # a new primary might accept the write that this one refuses
                await self._pipeline.confirm_primary()
            replica.require_term(term)
            raise
        if handler.writes and not isinstance(request, DataWrite) and self._sender is not None:
            # Confirm that this is still the primary. Otherwise some ranks of a group could wait
            # here, while the others wait at the new primary.
            await self._sender.wait_replicated()
        replica.require_term(term)
        return reply

    async def _execute(
        self, handler: Handler, request: Request[Any], context: RequestContext
    ) -> Any:
        if self._throttle.is_throttled and handler.depends_on_layout:
            await self._throttle.wait_until_admitted(writes=handler.writes_rows)
        if handler.mode is ExecutionMode.DIRECT:
            return await handler.handle(request, context)
        if handler.writes_rows:
            write: Callable[[], Awaitable[Any]] = partial(handler.handle, request, context)
        else:
            write = partial(self._execute_fenced, handler, request, context)
        reply = await self._pipeline.dedup.run_once(
            context.write_id,
            write,
            slow=handler.mode is ExecutionMode.POLLED,
            wait_durable=self._pipeline.wait_durable,
        )
        return reply if handler.follow_up is None else await handler.follow_up(request, context)

    async def _execute_fenced(
        self, handler: Handler, request: Request[Any], context: RequestContext
    ) -> Any:
        if isinstance(request, Command) and request.term is not None:
            self._fence.admit(request.term)
        return await handler.handle(request, context)
