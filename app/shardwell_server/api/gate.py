"""What wraps every request: its id, its token, its metrics and its line in the log."""

import logging
import random
import re
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardwell.network.http import request_id
from shardwell.protocol import routes
from shardwell.protocol.errors import ShardwellError
from shardwell_server.api.access import Keyring
from shardwell_server.api.metrics import Metrics
from shardwell_server.api.problems import problem_response

PROBES = ("/healthz", "/readyz")

_CALLERS_ID = re.compile(rb"[A-Za-z0-9_.-]{1,36}")
_ROUTINE = {"Pull", "Push", "Pulls", "Pushes", "Set", "Changes", "Scan", "Restore", "OpenSession"}
_ROUTINE |= {"Step", "Meet", "Send", "Receive", "Heartbeat", "Replicate", "Nudge"}
_log = logging.getLogger("shardwell.requests")


class Gate:
    """Sets `held` and `named` headers in the scope. Routes set `operation`, refusals `error`."""

    def __init__(self, app: ASGIApp, tokens: Keyring | None, metrics: Metrics) -> None:
        self._app = app
        self._tokens = tokens
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in PROBES:
            await self._app(scope, receive, send)
            return
        start, status = time.perf_counter(), 500
        scope["named"] = headers = dict(scope["headers"])
        own_id = headers.get(routes.REQUEST_ID_HEADER)
        if not (own_id and _CALLERS_ID.fullmatch(own_id)):
            own_id = b"%016x" % random.getrandbits(64)
        request_id.set(own_id.decode())

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"].append((routes.REQUEST_ID_HEADER, own_id))
            await send(message)

        try:
            scope["held"] = routes.Scope.ADMIN
            if self._tokens is not None:
                authorization = headers.get(b"authorization", b"").decode("latin-1")
                scope["held"] = self._tokens.scope_of(authorization)
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            if not isinstance(error, ShardwellError):
                _log.exception("the request failed")
                error = ShardwellError(f"it failed with {type(error).__name__}: see its log")
            await problem_response(error, scope)(scope, receive, send_with_id)
        if status != 202:  # a poll of a slow write
            self._record(scope, status, time.perf_counter() - start)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        operation, error = scope.get("operation", "other"), scope.get("error")
        self._metrics.observe(operation, seconds, error and error.code)
        if error is not None and error.code in ("not_ready", "table_not_found"):
            level = logging.INFO  # as clients wait for a start, or clear away what may be left
        elif error is not None and error.code != "not_primary":  # which is how clients find it
            level = logging.ERROR if status == 500 else logging.WARNING
        else:
            routine = scope["method"] == "GET" or operation in _ROUTINE
            level = logging.DEBUG if routine else logging.INFO
        if _log.isEnabledFor(level):
            # No header or query is logged: either may hold a token.
            fields = {"operation": operation, "status": status, "ms": round(1000 * seconds, 1)}
            fields["client"] = (scope.get("client") or [None])[0]
            if error is None:
                fields |= scope.get("subject", {})
            else:
                fields["code"] = error.code
            _log.log(level, "%s", error.detail if error else "done", extra={"fields": fields})
