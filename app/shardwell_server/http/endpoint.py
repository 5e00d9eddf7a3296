"""Serves one route: decodes an HTTP request, passes it to the service, and encodes the reply."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from shardwell.protocol import bundles, requests
from shardwell.protocol.routes import LOG_HEADER, ROUTES, TERM_HEADER, VERSION_HEADER, WRITE
from shardwell.protocol.version import PROTOCOL_HEADER, PROTOCOL_VALUE, protocol_mismatch
from shardwell_server.http import codec, table_rows
from shardwell_server.http.call import HttpCall
from shardwell_server.service.admission import Traffic, body_too_large, traffic_of
from shardwell_server.service.context import JSON, RequestContext
from shardwell_server.service.in_flight import Claim
from shardwell_server.service.service import Service


class Endpoint:
    """The route of the request class `kind`, with the values of its path's parameters."""

    def __init__(
        self, service: Service, kind: type[requests.Request[Any]], path_params: dict[str, str]
    ) -> None:
        self._service = service
        self._kind = kind
        self._path_params = path_params
        self._route = ROUTES[kind]
        self._operation = kind.__name__.removesuffix("Bundle")
        self._has_bundles = issubclass(kind, bundles.BundleRequest)
        self._checks_protocol = not self._has_bundles or self._route.is_internal
        self._lane = service.lane_of(kind)
        adapter = table_rows.ADAPTERS.get(kind)
        self._handle: Callable[[Any, RequestContext], Awaitable[Any]] = (
            service.handle if adapter is None else partial(adapter, service)
        )
        self._is_relayed = traffic_of(kind) is Traffic.RELAYED
        # A pull, push or set uses nothing that needs a task, such as `asyncio.timeout`, before it
        # first waits. The connection can therefore start it without one.
        self.starts_eagerly = self._has_bundles and kind is not bundles.StepBundle

    async def serve(self, call: HttpCall) -> None:
        """Answer a call, or raise. Its memory counts as in flight until the answer has left."""
        call.claim = claim = Claim(self._lane, call.connection)
        service, route, context = self._service, self._route, RequestContext(claim, call.scope)
        call.operation, call.is_routine = self._operation, route.is_routine
        context.require_scope(route.scope)  # early, so that a forbidden body is never buffered
        if self._checks_protocol:
            self._require_same_protocol(call)
        if (term := service.term) is not None:
            call.response_headers.append((TERM_HEADER, b"%d" % term))
        is_binary = self._has_bundles or (route.binary and codec.is_frame(call))
        if not is_binary:
            context.encoding = JSON
        transfer = codec.transfer_of(call)
        bytes_max, memory_per_byte = context.encoding
        if call.size is not None and call.size > bytes_max:
            raise body_too_large(bytes_max)
        relay_budget = call.connection.budget if self._is_relayed and call.connection else None
        if relay_budget:
            relay_budget.begin_relay()
        try:
            body = await call.read(bytes_max if call.size is None else call.size)
            if not claim.try_hold(body_bytes := len(body) * memory_per_byte):
                await claim.hold(body_bytes)
            request, context.write_id = await codec.parse(
                call, body, self._kind, self._path_params, is_binary
            )
            call.parsed_request = request
            call.namespace = context.namespace = codec.namespace_of(call)
            if version := call.headers.get(VERSION_HEADER):
                context.version = version.decode("latin-1")
            if (witness := service.witness) and (mark := call.headers.get(LOG_HEADER)):
                context.require_scope(WRITE)
                await witness.check_header(mark)
            reply = await self._handle(request, context)
            if witness:
                log = witness.header(mark, is_write=route.scope >= WRITE)
                call.response_headers.append((LOG_HEADER, log))
            if context.served_version:
                call.response_headers.append((VERSION_HEADER, context.served_version.encode()))
            media_type, parts = await codec.encode(call, request, reply, is_binary, transfer)
            del reply  # while the answer leaves, only its encoded form takes memory
            if not self._has_bundles:  # the answer's size was only estimated
                self._lane.resize(claim, body_bytes + sum(map(len, parts)))
            await call.respond(200, media_type, parts)
        finally:
            claim.release()
            if relay_budget:
                relay_budget.end_relay()

    def _require_same_protocol(self, call: HttpCall) -> None:
        """Refuse a caller of another version. Only an internal route needs a version at all."""
        version = call.headers.get(PROTOCOL_HEADER)
        if version != PROTOCOL_VALUE and (version is not None or self._route.is_internal):
            raise protocol_mismatch(shard=PROTOCOL_VALUE, caller=version)
