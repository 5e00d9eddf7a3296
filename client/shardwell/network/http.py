"""Requests as HTTP. This is the only place where httpx's errors become ours."""

import asyncio
import functools
import re
import ssl
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, cast

import httpx
import orjson
from pydantic import ValidationError

from shardwell.network.link import NoReplyError, NotSentError, replica_urls
from shardwell.network.transport import BufferStream, read_body
from shardwell.protocol import frames
from shardwell.protocol.arrays import for_transfer
from shardwell.protocol.errors import (
    AccessError,
    ClusterError,
    InvalidInputError,
    Problem,
    ShardwellError,
    UnavailableError,
    from_problem,
)
from shardwell.protocol.halves import Precision
from shardwell.protocol.limits import FRAME_BYTES_MAX
from shardwell.protocol.requests import (
    CarriesPushes,
    CreateTable,
    Pull,
    Pulls,
    Push,
    R,
    Request,
    array_bytes,
    fields_of,
)
from shardwell.protocol.routes import (
    REQUEST_ID_HEADER,
    ROUTES,
    TRANSFER_HEADER,
    WRITE_ID_HEADER,
    Route,
)
from shardwell.runtime.threads import by_size

_FRAME_TYPE = frames.MEDIA_TYPE.encode()
_SERVING = ("busy", "still_running")
_GATEWAY_STATUSES = (429, 502, 503, 504)

# Set on a shard while it serves a request, so that its calls to other shards carry the same id.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class HttpClient(httpx.AsyncClient):
    def __init__(
        self,
        transport: httpx.AsyncBaseTransport,
        token: Callable[[], str | None],
        transfer: Precision = "float32",
    ) -> None:
        super().__init__(transport=transport, timeout=None, trust_env=False)
        self.token = token
        self.transfer = transfer
        self._deliver = transport.handle_async_request

    async def send(self, request: httpx.Request, **_: Any) -> httpx.Response:
        """Shards set no cookies and never redirect, and looking for those is slow."""
        if self.is_closed:
            raise InvalidInputError("the client is closed")
        return await self._deliver(request)


def check_url(url: str) -> str:
    """A shard's URL, without trailing slashes."""
    if isinstance(url, str) and len(replicas := replica_urls(url)) > 1:
        return "|".join(map(check_url, replicas))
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
        self._replicas = replica_urls(self.url)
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
        route, transfer = ROUTES[type(request)], self._http.transfer
        if transfer == "float32" or not _moves_rows(request):
            sent = self._encode(request, route, replica)
        else:
            sent = await by_size(
                array_bytes(request), self._encode, request, route, replica, transfer
            )
        self.bytes_sent += cast(BufferStream, sent.stream).size_bytes
        try:
            response = await self._http.send(sent)
            body = await read_body(response)
        except httpx.ConnectError as error:
            if isinstance(error.__cause__, ssl.SSLCertVerificationError):
                detail = f"its certificate is not trusted: {error.__cause__.verify_message}"
                raise AccessError(f"{detail}. Name its CA in SHARDWELL_CA", "untrusted") from error
            raise NotSentError(f"cannot connect: {error}") from error
        except httpx.HTTPError as error:
            raise NoReplyError(str(error) or type(error).__name__) from error
        self.bytes_received += len(body)
        return cast(R, self._decode(response, body, route))

    async def close(self) -> None:
        await self._http.aclose()

    def _encode(
        self, request: Request[Any], route: Route, replica: str, transfer: str | None = None
    ) -> httpx.Request:
        fields = fields_of(request) if route.binary else _json_fields(request)
        name = fields.pop(route.parameter, "")
        url, host = _locate(replica, route.path, name)
        headers = [(b"host", host)]
        if token := self._http.token():
            headers.append((b"authorization", f"Bearer {token}".encode()))
        if own_id := request_id.get():
            headers.append((REQUEST_ID_HEADER, own_id.encode()))
        if write_id := vars(request).get("write_id"):
            headers.append((WRITE_ID_HEADER, "{}:{}:{}".format(*write_id).encode()))
        if transfer:
            headers.append((TRANSFER_HEADER, transfer.encode()))
            fields = {
                name: for_transfer(value, transfer) if name.endswith("values") else value
                for name, value in frames.flattened(fields).items()
            }
        if route.binary:
            body, media_type = BufferStream(frames.encode(fields)), _FRAME_TYPE
        else:
            parts = [memoryview(orjson.dumps(fields))] if route.has_body else []
            body, media_type = BufferStream(parts), b"application/json"
        if body.size_bytes > FRAME_BYTES_MAX:
            raise InvalidInputError(f"a request is limited to {FRAME_BYTES_MAX} bytes", "too_large")
        if body.size_bytes:
            headers += (b"content-type", media_type), (b"content-length", b"%d" % body.size_bytes)
        return httpx.Request(route.method, url, headers=headers, stream=body)

    def _decode(self, response: httpx.Response, body: memoryview, route: Route) -> object:
        status, validator = response.status_code, route.reply.__pydantic_validator__
        try:  # A newer shard may say more.
            if status == 200 and frames.is_frame(body):
                return validator.validate_python(frames.decode(body), extra="ignore")
            if status == 200:
                return validator.validate_json(bytes(body), extra="ignore")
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


def _moves_rows(request: Request[Any]) -> bool:
    if isinstance(request, Pull):
        return request.select == "weights"  # counts must stay exact
    return isinstance(request, (Push, Pulls, CarriesPushes))


def _json_fields(request: Request[Any]) -> dict[str, Any]:
    if isinstance(request, CreateTable):
        return {"table": request.table, **request.spec.model_dump(mode="json")}
    return request.model_dump(mode="json", exclude=vars(request).keys() - request.model_fields_set)


@functools.lru_cache(maxsize=16_384)
def _locate(replica: str, path: str, name: str) -> tuple[httpx.URL, bytes]:
    url = httpx.URL(replica + re.sub(r"\{\w+\}", name, path))
    return url, url.netloc
