"""The FastAPI application of one shard."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response

from shardwell.protocol import requests
from shardwell.protocol.routes import ROUTES, Route
from shardwell_server.api import codec, problems
from shardwell_server.api.openapi import describe_api
from shardwell_server.node import Node


def create_app(node: Node) -> FastAPI:
    app = FastAPI(
        title="Shardwell", version=version("shardwell"), redoc_url=None, redirect_slashes=False
    )
    problems.install(app)
    for kind, route in ROUTES.items():
        app.add_route(route.path, _endpoint(node, kind, route), [route.method])

    @app.get("/healthz", tags=["probes"])
    async def healthz() -> dict[str, str]:
        """The process answers."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["probes"])
    async def readyz() -> dict[str, str]:
        """The kernels are compiled, so requests are served."""
        node.require_ready()
        return {"status": "ok"}

    describe_api(app)
    return app


def _endpoint(
    node: Node, kind: type[requests.Request[Any]], route: Route
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(http: Request) -> Response:
        binary = codec.speaks_frames(http, route)
        request = await codec.read_request(http, kind, route, binary)
        return await codec.write_reply(await node.send(request), binary)

    return endpoint
