"""The FastAPI application of one shard."""

from importlib.metadata import version
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.routing import Route as HttpRoute
from starlette.types import Receive, Scope, Send

from shardwell.protocol import requests
from shardwell.protocol.routes import ROUTES, Route
from shardwell_server.api import access, codec, problems
from shardwell_server.api.gate import Gate
from shardwell_server.api.metrics import Metrics
from shardwell_server.api.openapi import describe_api
from shardwell_server.node import Node


def create_app(node: Node, tokens: access.Tokens | None, metrics: Metrics) -> FastAPI:
    app = FastAPI(
        title="Shardwell", version=version("shardwell"), redoc_url=None, redirect_slashes=False
    )
    app.add_middleware(Gate, tokens, metrics)
    problems.install(app)
    for kind, route in ROUTES.items():
        app.router.routes.append(
            HttpRoute(route.path, _Endpoint(node, kind, route), methods=[route.method])
        )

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
    return app


class _Endpoint:
    """Decodes, calls and encodes. Its bytes count as in flight until the answer has left."""

    def __init__(self, node: Node, kind: type[requests.Request[Any]], route: Route) -> None:
        self._node = node
        self._kind = kind
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["operation"] = self._kind.__name__
        access.require(self._route.scope, scope["held"])
        http, memory = Request(scope, receive), self._node.memory
        binary = codec.speaks_frames(http, self._route)
        held_bytes = codec.cost_bytes(http, binary)
        memory.admit(held_bytes)
        try:
            request = await codec.read_request(http, self._kind, binary)
            scope["subject"] = {
                name: getattr(request, name) for name in ("table", "name") if hasattr(request, name)
            }
            more_bytes = codec.work_bytes(request, self._node.answer_bytes(request), binary)
            memory.admit(more_bytes, held_bytes)
            held_bytes += more_bytes
            response = await codec.write_reply(await self._node.send(request), binary)
            await response(scope, receive, send)
        finally:
            memory.release(held_bytes)
