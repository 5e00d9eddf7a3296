"""The FastAPI application of one shard. It declares every route, and runs under any ASGI server."""

import asyncio
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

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
from shardwell_server.http import problems
from shardwell_server.http.call import StreamedCall, headers_by_name, truncated_body
from shardwell_server.http.connection_budget import timed_out
from shardwell_server.http.docs_page import add_docs_page
from shardwell_server.http.endpoint import Endpoint
from shardwell_server.http.home_page import add_home_page
from shardwell_server.http.middleware import RequestMiddleware
from shardwell_server.http.openapi import describe_api
from shardwell_server.http.stock_connection import StockConnection
from shardwell_server.node.node import Node
from shardwell_server.service.service import Service

PROBES = ("/healthz", "/readyz")
_SEND_BYTES = 128 << 10  # ASGI takes only copies of an answer, so it gets a slice at a time


def create_app(node: Node, middleware: RequestMiddleware) -> FastAPI:
    """Build the app: the routes in `ROUTES`, the probes, the metrics and the documentation."""
    app = FastAPI(
        title="Shardwell", version=version("shardwell"), openapi_url=None, redirect_slashes=False
    )
    app.add_middleware(_MiddlewareApp, middleware)
    app.router.routes += [
        HttpRoute(route.path, _EndpointApp(node.service, kind), methods=[route.method])
        for kind, route in ROUTES.items()
    ]

    @app.get("/healthz", tags=["probes"])
    async def healthz() -> dict[str, str]:
        """Liveness: the process is running."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["probes"], response_model=dict[str, str])
    async def readyz() -> Response:
        """Readiness: the kernels are compiled, the rows are recovered, and a backup is in sync."""
        try:
            node.status.require_caught_up()
        except ShardwellError as error:
            problem = error.to_problem().model_dump(exclude_none=True)
            return JSONResponse(problem, problem["status"], media_type=problems.MEDIA_TYPE)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", tags=["monitoring"], response_class=PlainTextResponse)
    async def show_metrics() -> Response:
        """Prometheus metrics."""
        content = prometheus_client.generate_latest(middleware.metrics.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(404)
    async def no_route(*_: object) -> Response:
        raise NotFoundError("there is no such route: see /docs")

    @app.exception_handler(405)
    async def no_method(request: Request, error: HTTPException) -> Response:
        if (call := request.scope.get("call")) is None:  # a probe, which skips the middleware
            return Response(status_code=405, headers=error.headers)
        call.response_headers.append((b"allow", (error.headers or {}).get("Allow", "").encode()))
        raise InvalidInputError("this route takes another method", "method_not_allowed")

    describe_api(app, lambda: node.shard.place)
    add_docs_page(app)
    add_home_page(app, node.cluster)
    return app


def endpoint_for(app: FastAPI, method: str, path: str) -> Endpoint | None:
    """Return the endpoint that the app would call, or None if `ROUTES` has no such route."""
    for route in app.router.routes:
        if isinstance(route, HttpRoute) and isinstance(endpoint_app := route.app, _EndpointApp):
            match, scope = route.matches({"type": "http", "method": method, "path": path})
            if match is Match.FULL:
                return Endpoint(endpoint_app.service, endpoint_app.kind, scope["path_params"])
    return None


class _EndpointApp:
    """Adapts an `Endpoint` to ASGI. `_MiddlewareApp` has put the call in the ASGI scope."""

    def __init__(self, service: Service, kind: type[requests.Request[Any]]) -> None:
        self.service = service
        self.kind = kind

    async def __call__(self, scope: Scope, *_: object) -> None:
        await Endpoint(self.service, self.kind, scope["path_params"]).serve(scope["call"])


class _MiddlewareApp:
    """Adapts `RequestMiddleware` to ASGI. The probes bypass it, and so need no token."""

    def __init__(self, app: ASGIApp, middleware: RequestMiddleware) -> None:
        self._app = app
        self._middleware = middleware

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in PROBES:
            await self._app(scope, receive, send)
            return
        scope["call"] = call = _AsgiCall(scope, receive, send)
        try:
            await self._middleware.guard(call, partial(self._serve, scope, receive))
        finally:
            del scope["call"]

    async def _serve(self, scope: Scope, receive: Receive, call: "_AsgiCall") -> None:
        await self._app(scope, receive, call.send)


class _AsgiCall(StreamedCall):
    """An `HttpCall` that arrived through an ASGI server."""

    connection: StockConnection | None

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, client = headers_by_name(scope["headers"]), scope.get("client")
        size = None if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
        super().__init__(scope["method"], headers, size, client[0] if client else None)
        self._receive = receive
        self._send = send
        self.connection = scope.get("state", {}).get("connection")
        self._unread = memoryview(b"")  # of the last message
        self._has_more = True

    async def read(self, size: int) -> memoryview:
        body = await self.read_growing(size)
        # Some servers drop the body of a request that offers an upgrade.
        if len(body) != self.size and (
            self.size is not None or (b"upgrade" in self.headers and not body)
        ):
            raise truncated_body()
        return body

    async def read_into(self, target: memoryview) -> int:
        filled = 0
        while filled < len(target) and (self._unread or self._has_more):
            if not self._unread:
                message = await self._receive_in_time()
                if message["type"] != "http.request":
                    raise truncated_body()
                self._unread = memoryview(message["body"])
                self._count_transfer(len(self._unread))
                self._has_more = message.get("more_body", False)
            part = self._unread[: len(target) - filled]
            target[filled : filled + len(part)] = part
            filled, self._unread = filled + len(part), self._unread[len(part) :]
        return filled

    async def _receive_in_time(self) -> Message:
        if self.connection is None:
            return await self._receive()
        timeout_s = self.connection.budget.request_timeout_s
        try:
            with self.connection.receiving():
                async with asyncio.timeout(timeout_s):
                    return await self._receive()
        except TimeoutError:
            self.response_headers.append((b"connection", b"close"))
            raise timed_out(timeout_s) from None

    def _count_transfer(self, size_bytes: int) -> None:
        if self.connection is not None:
            self.connection.count_transfer(size_bytes)

    async def respond(self, status: int, media_type: bytes, parts: Sequence[memoryview]) -> None:
        length = b"%d" % sum(map(len, parts))
        headers = [(b"content-length", length), (b"content-type", media_type)]
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
        for part in parts:
            for start in range(0, len(part), _SEND_BYTES):
                piece = bytes(part[start : start + _SEND_BYTES])
                await self.send({"type": "http.response.body", "body": piece, "more_body": True})
                self._count_transfer(len(piece))
        await self.send({"type": "http.response.body"})

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] += self.response_headers
        await self._send(message)
