"""The FastAPI application of one shard."""

from collections.abc import Callable
from functools import lru_cache, partial
from importlib.metadata import version
from typing import Any

import prometheus_client
from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from starlette.routing import Match
from starlette.routing import Route as HttpRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from shardwell.protocol import requests
from shardwell.protocol.routes import ROUTES, Route
from shardwell_server.api import access, codec, problems
from shardwell_server.api.gate import Gate
from shardwell_server.api.metrics import Metrics
from shardwell_server.api.openapi import describe_api
from shardwell_server.node.node import Node

_PATH_BYTES_MAX = 256  # of any route
_SCRATCH_BYTES_PER_KEY = 64


def create_app(node: Node, tokens: access.Keyring | None, metrics: Metrics) -> ASGIApp:
    app = FastAPI(
        title="Shardwell", version=version("shardwell"), redoc_url=None, redirect_slashes=False
    )
    app.add_middleware(Gate, tokens, metrics)
    problems.install(app)
    routes = [
        HttpRoute(route.path, _Endpoint(node, kind, route), methods=[route.method])
        for kind, route in ROUTES.items()
    ]
    app.router.routes += routes

    @app.get("/healthz", tags=["probes"])
    async def healthz() -> dict[str, str]:
        """The process answers."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["probes"])
    async def readyz() -> dict[str, str]:
        """The kernels are compiled and the rows recovered; a backup is also in step."""
        node.require_caught_up()
        return {"status": "ok"}

    @app.get("/metrics", tags=["monitoring"], response_class=PlainTextResponse)
    async def show_metrics() -> Response:
        """Prometheus metrics."""
        content = prometheus_client.generate_latest(metrics.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    describe_api(app)
    return _Shortcut(app, routes, partial(Gate, tokens=tokens, metrics=metrics))


class _Shortcut:
    """Remembers which route a path leads to: FastAPI's layers take as long as a small pull."""

    def __init__(self, app: FastAPI, routes: list[HttpRoute], gate: Callable[[ASGIApp], Gate]):
        self._app = app
        self._routes = routes
        self._gate = gate
        self._known = lru_cache(maxsize=4096)(self._match)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        found = self._known(scope["method"], path) if len(path) < _PATH_BYTES_MAX else None
        app, scope["path_params"] = found or (self._app, {})
        await app(scope, receive, send)

    def _match(self, method: str, path: str) -> tuple[ASGIApp, dict[str, str]] | None:
        for route in self._routes:
            match, scope = route.matches({"type": "http", "method": method, "path": path})
            if match is Match.FULL:
                return self._gate(route.app), scope["path_params"]
        return None


class _Endpoint:
    """Decodes, calls and encodes. Its bytes count as in flight until the answer has left."""

    def __init__(self, node: Node, kind: type[requests.Request[Any]], route: Route) -> None:
        self._node = node
        self._kind = kind
        self._route = route
        self._subjects = {"table", "name"} & {*kind.model_fields, route.parameter}  # for the log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["operation"] = self._kind.__name__
        access.require(self._route.scope, scope["held"])
        memory, binary = self._node.memory, codec.speaks_frames(scope, self._route)
        size_bytes = codec.body_bytes(scope, binary)
        held_bytes = codec.memory_for(size_bytes, binary)
        memory.admit(held_bytes)
        try:
            body = await codec.read_body(scope, receive, size_bytes)
            request = await codec.parse(scope, body, self._kind, binary)
            scope["subject"] = {name: getattr(request, name) for name in self._subjects}
            keys, answer_bytes = self._node.size_up(request)
            more_bytes = keys * _SCRATCH_BYTES_PER_KEY + codec.memory_for(answer_bytes, binary)
            memory.admit(more_bytes, held_bytes)
            held_bytes += more_bytes
            await codec.send_reply(scope, send, await self._node.send(request), binary)
        finally:
            memory.release(held_bytes)
