"""What wraps every request: its id, its token, its refusal, its metrics and its line in the log."""

import logging
import random
import re
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from shardwell.network.http import request_id
from shardwell.protocol import routes
from shardwell.protocol.bundles import BundleRequest
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.model import Model
from shardwell.protocol.requests import CreateTable
from shardwell_server.api import problems
from shardwell_server.api.access import Keyring
from shardwell_server.api.call import Call
from shardwell_server.api.metrics import Metrics

C = TypeVar("C", bound=Call)

_CALLERS_ID = re.compile(rb"[A-Za-z0-9_.-]{1,36}")
_log = logging.getLogger("shardwell.requests")


class Gate:
    def __init__(self, keyring: Keyring | None, metrics: Metrics) -> None:
        self.metrics = metrics
        self._keyring = keyring

    async def guard(self, call: C, serve: Callable[[C], Awaitable[None]]) -> None:
        start = time.perf_counter()
        own_id = call.headers.get(routes.REQUEST_ID_HEADER)
        if not (own_id and _CALLERS_ID.fullmatch(own_id)):
            own_id = b"%016x" % random.getrandbits(64)
        request_id.set(own_id.decode())
        call.more_headers.append((routes.REQUEST_ID_HEADER, own_id))
        try:
            if self._keyring is not None:
                authorization = call.headers.get(b"authorization", b"")
                call.held = self._keyring.scope_of(authorization.decode("latin-1"))
            await serve(call)
        except Exception as error:
            if not isinstance(error, ShardwellError):
                _log.exception("the request failed")
                error = ShardwellError(f"it failed with {type(error).__name__}: see its log")
            await problems.refuse(call, error)
        if call.status != 202:  # a poll of a slow write
            seconds = time.perf_counter() - start
            self.metrics.observe(call.operation, seconds, call.error.code if call.error else None)
            if call.error or not call.is_routine or _log.isEnabledFor(logging.DEBUG):
                _write_log(call, seconds)


def _write_log(call: Call, seconds: float) -> None:
    """No header or query is logged: either may hold a token."""
    error = call.error
    if error is not None and error.code in ("not_ready", "table_not_found"):
        level = logging.INFO  # as clients wait for a start, or clear away what may be left
    elif error is not None and error.code != "not_primary":  # which is how clients find it
        level = logging.ERROR if call.status == 500 else logging.WARNING
    else:
        level = logging.DEBUG if call.method == "GET" or call.is_routine else logging.INFO
    if _log.isEnabledFor(level):
        fields = {"operation": call.operation, "status": call.status, "ms": round(1e3 * seconds, 1)}
        fields["client"] = call.client
        fields |= {"code": error.code} if error else _subject_of(call.subject)
        _log.log(level, "%s", error.detail if error else "done", extra={"fields": fields})


def _subject_of(request: object) -> dict[str, object]:
    if isinstance(request, CreateTable):
        return {"table": request.table}
    if isinstance(request, Model):
        return {name: value for name, value in request if name in ("table", "name")}
    if isinstance(request, BundleRequest):
        return {"table": ",".join(each.table for each in request.bundle.plan.tables[:8])}
    return {}
