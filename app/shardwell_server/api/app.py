"""The FastAPI application of one shard. It declares every route, and runs under any ASGI server."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.routing import Route as HttpRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardwell.protocol import requests
from shardwell.protocol.errors import InvalidInputError, NotFoundError, ShardwellError
from shardwell.protocol.routes import ROUTES
from shardwell.runtime import buffers
from shardwell_server.api import problems
from shardwell_server.api.call import Call, cut_off, too_large
from shardwell_server.api.endpoint import Endpoint
from shardwell_server.api.gate import Gate
from shardwell_server.api.openapi import describe_api
from shardwell_server.node.node import Node

PROBES = ("/healthz", "/readyz")


def create_app(node: Node, gate: Gate) -> FastAPI:
    app = FastAPI(
        title="Shardwell", version=version("shardwell"), openapi_url=None, redirect_slashes=False
    )
    app.add_middleware(_Guarded, gate)
    app.router.routes += [
        HttpRoute(route.path, _Served(node, kind), methods=[route.method])
        for kind, route in ROUTES.items()
    ]

    @app.get("/healthz", tags=["probes"])
    async def healthz() -> dict[str, str]:
        """The process answers."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["probes"], response_model=dict[str, str])
    async def readyz() -> Response:
        """The kernels are compiled and the rows recovered; a backup is also in step."""
        try:
            node.require_caught_up()
        except ShardwellError as error:
            problem = error.to_problem().model_dump(exclude_none=True)
            return JSONResponse(problem, problem["status"], media_type=problems.MEDIA_TYPE)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", tags=["monitoring"], response_class=PlainTextResponse)
    async def show_metrics() -> Response:
        """Prometheus metrics."""
        content = prometheus_client.generate_latest(gate.metrics.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(404)
    async def no_route(*_: object) -> Response:
        raise NotFoundError("there is no such route: see /docs")

    @app.exception_handler(405)
    async def no_method(request: Request, error: HTTPException) -> Response:
        if (call := request.scope.get("call")) is None:  # a probe, which has no gate
            return Response(status_code=405, headers=error.headers)
        call.more_headers.append((b"allow", (error.headers or {}).get("Allow", "").encode()))
        raise InvalidInputError("this route takes another method", "method_not_allowed")

    describe_api(app, lambda: node.shard.place)
    return app


def endpoint_for(app: FastAPI, method: str, path: str) -> Endpoint | None:
    """What the app would end up calling, if that is a route of the table."""
    for route in app.router.routes:
        if isinstance(route, HttpRoute) and isinstance(served := route.app, _Served):
            match, scope = route.matches({"type": "http", "method": method, "path": path})
            if match is Match.FULL:
                return Endpoint(served.node, served.kind, scope["path_params"])
    return None


class _Served:
    def __init__(self, node: Node, kind: type[requests.Request[Any]]) -> None:
        self.node = node
        self.kind = kind

    async def __call__(self, scope: Scope, *_: object) -> None:
        await Endpoint(self.node, self.kind, scope["path_params"]).serve(scope["call"])


class _Guarded:
    def __init__(self, app: ASGIApp, gate: Gate) -> None:
        self._app = app
        self._gate = gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in PROBES:
            await self._app(scope, receive, send)
            return
        scope["call"] = call = _AsgiCall(scope, receive, send)
        try:
            await self._gate.guard(call, partial(self._serve, scope, receive))
        finally:
            del scope["call"]

    async def _serve(self, scope: Scope, receive: Receive, call: "_AsgiCall") -> None:
        await self._app(scope, receive, call.send)


class _AsgiCall(Call):
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, client = dict(scope["headers"]), scope.get("client")
        size = None if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
        super().__init__(scope["method"], headers, size, client[0] if client else None)
        self._receive = receive
        self._send = send

    async def read(self, size: int) -> memoryview:
        body, filled, more = buffers.flat(size, np.uint8).data, 0, size > 0
        while more:
            message = await self._receive()
            if message["type"] != "http.request":
                raise cut_off()
            chunk, more = message["body"], message.get("more_body", False)
            if filled + len(chunk) > size:
                raise too_large(size)
            body[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        # Some servers drop the body of a request that offers an upgrade.
        if filled != self.size and (
            self.size is not None or (b"upgrade" in self.headers and not filled)
        ):
            raise cut_off()
        return body[:filled]

    async def answer(self, status: int, media_type: bytes, parts: Sequence[memoryview]) -> None:
        length = b"%d" % sum(map(len, parts))
        headers = [(b"content-length", length), (b"content-type", media_type)]
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
        for part in parts:
            await self.send({"type": "http.response.body", "body": bytes(part), "more_body": True})
        await self.send({"type": "http.response.body"})

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] += self.more_headers
        await self._send(message)
