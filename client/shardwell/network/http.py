"""Requests as HTTP. This is the only place where httpx's errors become ours."""

import asyncio
import functools
import ssl
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, cast

import httpx
import orjson
from pydantic import ValidationError

from shardwell.network.link import NoReplyError, NotSentError
from shardwell.network.transport import BufferStream
from shardwell.protocol import frames
from shardwell.protocol.errors import (
    AccessError,
    ClusterError,
    InvalidInputError,
    Problem,
    ShardwellError,
    UnavailableError,
    from_problem,
)
from shardwell.protocol.limits import FRAME_BYTES_MAX
from shardwell.protocol.requests import CreateTable, R, Request, Write
from shardwell.protocol.routes import REQUEST_ID_HEADER, ROUTES, WRITE_ID_HEADER, Route

_SERVING = ("busy", "still_running")
_GATEWAY_STATUSES = (429, 502, 503, 504)

# Set on a shard while it serves a request, so that its calls to other shards carry the same id.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class _NoCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        """Shards set none, and looking for them takes a third of a small request's time."""


class HttpClient(httpx.AsyncClient):
    cookies = _NoCookies()  # type: ignore[override]

    def __init__(self, transport: httpx.AsyncBaseTransport, token: Callable[[], str | None]):
        super().__init__(transport=transport, timeout=None, trust_env=False)
        self.token = token


def check_url(url: str) -> str:
    """`url`, or a shard's replicas with bars between them, without trailing slashes."""
    if isinstance(url, str) and "|" in url:
        return "|".join(check_url(each.strip()) for each in url.split("|"))
    if any(mark in str(url) for mark in "@?#"):  # not repeated, since it may hold a token
        raise InvalidInputError("a shard's URL takes no user, password, query or fragment")
    try:
        parsed = httpx.URL(url)
    except (httpx.InvalidURL, TypeError) as error:
        raise InvalidInputError(f"a shard's URL is not valid: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise InvalidInputError(f"{url!r} is not a URL such as http://127.0.0.1:8470")
    return url.rstrip("/")


class HttpLink:
    lossy = True

    def __init__(self, http: HttpClient, url: str) -> None:
        self._http = http
        self.url = check_url(url)
        self.bytes_sent = self.bytes_received = 0
        self._replicas = self.url.split("|")
        self._current = 0

    async def send(self, request: Request[R]) -> R:
        """After a replica has failed to serve, the next attempt goes to the other."""
        tried = self._current
        try:
            return await self._send(request, self._replicas[tried])
        except (UnavailableError, asyncio.CancelledError) as error:
            is_serving = getattr(error, "url", None) or getattr(error, "code", "") in _SERVING
            if not is_serving:
                self._current = (tried + 1) % len(self._replicas)
            raise

    async def _send(self, request: Request[R], replica: str) -> R:
        route = ROUTES[type(request)]
        if self._http.is_closed:
            raise InvalidInputError("the client is closed")
        try:
            response = await self._http.send(self._encode(request, route, replica), stream=True)
            try:
                parts = [part async for part in cast(httpx.AsyncByteStream, response.stream)]
            finally:
                await response.aclose()
        except httpx.ConnectError as error:
            if isinstance(error.__cause__, ssl.SSLCertVerificationError):
                detail = f"its certificate is not trusted: {error.__cause__.verify_message}"
                raise AccessError(f"{detail}. Name its CA in SHARDWELL_CA", "untrusted") from error
            raise NotSentError(f"cannot connect: {error}") from error
        except httpx.HTTPError as error:
            raise NoReplyError(str(error) or type(error).__name__) from error
        body = memoryview(parts[0] if len(parts) == 1 else b"".join(parts))
        self.bytes_received += len(body)
        return cast(R, self._decode(response, body, route))

    async def close(self) -> None:
        await self._http.aclose()

    def _encode(self, request: Request[Any], route: Route, replica: str) -> httpx.Request:
        if route.binary:
            fields = {name: value for name, value in vars(request).items() if value is not None}
            fields.pop("write_id", None)
        elif isinstance(request, CreateTable):
            fields = {"table": request.table, **request.spec.model_dump(mode="json")}
        else:
            fields = request.model_dump(mode="json", exclude=_unset(request))
        path = route.path
        if parameter := route.parameter:
            path = path.format_map({parameter: fields.pop(parameter)})
        url = _parse_url(replica + path)
        headers = [("host", url.netloc.decode())]
        if token := self._http.token():
            headers.append(("authorization", f"Bearer {token}"))
        if own_id := request_id.get():
            headers.append((REQUEST_ID_HEADER, own_id))
        if isinstance(request, Write) and request.write_id:
            headers.append((WRITE_ID_HEADER, ":".join(map(str, request.write_id))))
        parts = []
        if route.has_body:
            parts = frames.encode(fields) if route.binary else [memoryview(orjson.dumps(fields))]
            headers.append(
                ("content-type", frames.MEDIA_TYPE if route.binary else "application/json")
            )
            headers.append(("content-length", str(sum(map(len, parts)))))
        size_bytes = sum(map(len, parts))
        if size_bytes > FRAME_BYTES_MAX:
            raise InvalidInputError(f"a request is limited to {FRAME_BYTES_MAX} bytes", "too_large")
        self.bytes_sent += size_bytes
        return httpx.Request(route.method, url, headers=headers, stream=BufferStream(parts))

    def _decode(self, response: httpx.Response, body: memoryview, route: Route) -> object:
        status, media_type = response.status_code, response.headers.get("content-type", "")
        try:
            if status == 200 and media_type == frames.MEDIA_TYPE:
                return route.reply.model_validate(frames.decode(body))
            if status == 200:
                return route.reply.model_validate_json(bytes(body))
            error = from_problem(Problem.model_validate_json(bytes(body)))
        except (ValidationError, ShardwellError):
            if status not in _GATEWAY_STATUSES:
                raise ClusterError(
                    f"the answer (status {status}) is not a Shardwell shard's", url=self.url
                ) from None
            error = NoReplyError(f"a proxy answered with status {status}")
        if (seconds := response.headers.get("retry-after", "")).isdecimal():
            error.retry_after_s = float(seconds)
        raise error


def _unset(request: Request[Any]) -> set[str]:
    return vars(request).keys() - request.model_fields_set


@functools.lru_cache(maxsize=16_384)
def _parse_url(url: str) -> httpx.URL:
    return httpx.URL(url)
