"""Wraps every HTTP request with a request id, authentication, error handling, metrics and logs."""

import logging
import random
import re
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from shardwell.protocol import routes
from shardwell.protocol.bundles import BundleRequest
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.model import EVERY_NAMESPACE, Model, qualified
from shardwell.protocol.requests import CreateTable
from shardwell.protocol.version import PROTOCOL_HEADER, PROTOCOL_VALUE
from shardwell.transport.http import request_id
from shardwell_server.http import problems
from shardwell_server.http.access import TokenStore
from shardwell_server.http.call import HttpCall
from shardwell_server.http.hosts import HostPolicy
from shardwell_server.http.metrics import Metrics
from shardwell_server.node.node import Node

C = TypeVar("C", bound=HttpCall)

_VALID_REQUEST_ID = re.compile(rb"[A-Za-z0-9_.-]{1,36}")
_LOGGED_TABLES_MAX = 8
_log = logging.getLogger("shardwell.requests")


class RequestMiddleware:
    """Gives a request the scope of its token, and runs it.

    A shard without tokens gives every scope to a request whose `Host` and `Origin` are allowed.
    The host names in the URLs of `node` and its peers are always allowed.
    """

    def __init__(
        self,
        token_store: TokenStore | None,
        metrics: Metrics,
        node: Node | None = None,
        *,
        allowed_hosts: Collection[str] = (),
    ) -> None:
        self._hosts = HostPolicy(node, allowed_hosts)
        self.metrics = metrics
        self._token_store = token_store

    async def guard(self, call: C, serve: Callable[[C], Awaitable[None]]) -> None:
        """Authenticate a call and `serve` it. Any exception becomes an error response."""
        start = time.perf_counter()
        call_id = call.headers.get(routes.REQUEST_ID_HEADER)
        if not (call_id and _VALID_REQUEST_ID.fullmatch(call_id)):
            call_id = b"%016x" % random.getrandbits(64)
        request_id.set(call_id.decode())
        call.response_headers.append((routes.REQUEST_ID_HEADER, call_id))
        if PROTOCOL_HEADER in call.headers:
            call.response_headers.append((PROTOCOL_HEADER, PROTOCOL_VALUE))
        try:
            if self._token_store is None:
                self._hosts.check_without_token(call)
                call.scope = routes.ADMIN
            else:
                authorization = call.headers.get(b"authorization", b"")
                scope = self._token_store.scope_of(authorization.decode("latin-1"))
                self._hosts.check_with_token(call)
                call.scope = scope
            await serve(call)
        except Exception as error:
            if not isinstance(error, ShardwellError):
                _log.exception("the request failed")
                cause = type(error).__name__
                error = ShardwellError(f"the shard failed with {cause}: see its log")
            await problems.send_error(call, error)
        if call.status != 202:  # 202 only answers a poll of a write that is still running
            seconds = time.perf_counter() - start
            self.metrics.observe(call.operation, seconds, call.error.code if call.error else None)
            if call.error or not call.is_routine or _log.isEnabledFor(logging.DEBUG):
                _write_log(call, seconds)


def _write_log(call: HttpCall, seconds: float) -> None:
    """Log a finished request. Headers and the query are left out, as they may hold a token."""
    error = call.error
    if error is not None and (error.code == "not_ready" or call.status == 404):
        level = logging.INFO  # routine: clients wait for a start, or ask what exists
    elif error is not None and error.code != "not_primary":  # routine: clients try both replicas
        level = logging.ERROR if call.status == 500 else logging.WARNING
    else:
        level = logging.DEBUG if call.method == "GET" or call.is_routine else logging.INFO
    if _log.isEnabledFor(level):
        fields = {"operation": call.operation, "status": call.status, "ms": round(1e3 * seconds, 1)}
        fields["client"] = call.client
        fields |= {"code": error.code} if error else _subject_of(call)
        message = error.detail if error else f"{call.operation} succeeded"
        _log.log(level, "%s", message, extra={"fields": fields})


def _subject_of(call: HttpCall) -> dict[str, str]:
    """Return the log fields that name a request's table or checkpoint, with its namespace."""
    request, names = call.parsed_request, dict[str, list[str]]()
    if isinstance(request, CreateTable):
        names = {"table": [request.table]}
    elif isinstance(request, Model):
        names = {field: [value] for field, value in request if field in ("table", "name")}
    elif isinstance(request, BundleRequest):
        names = {"table": list(request.bundle.plan.order[:_LOGGED_TABLES_MAX])}
    namespace = "" if call.namespace == EVERY_NAMESPACE else call.namespace
    return {
        field: ",".join(name if "@" in name else qualified(name, namespace) for name in values)
        for field, values in names.items()
    }
