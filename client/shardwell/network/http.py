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
from shardwell.network.transport import (
    Answer,
    BufferStream,
    Connection,
    DirectTransport,
    Pool,
    head_of,
    read_answer,
)
from shardwell.protocol import bundle_frames, frames
from shardwell.protocol.bundles import BundleRequest, PullBundle, PushBundle, SetBundle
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
from shardwell.protocol.model import EVERY_NAMESPACE, Model, split_name
from shardwell.protocol.requests import CreateTable, R, Request, WriteId, fields_of
from shardwell.protocol.routes import (
    NAMESPACE_HEADER,
    REQUEST_ID_HEADER,
    ROUTES,
    TERM_HEADER,
    TRANSFER_HEADER,
    VERSION_HEADER,
    WRITE_ID_HEADER,
    Route,
)
from shardwell.runtime.cache import Cache
from shardwell.runtime.threads import by_size

_FRAME_TYPE = frames.MEDIA_TYPE.encode()
_ROWS_TYPE = bundle_frames.ROWS_MEDIA_TYPE.encode()
_NOTHING = memoryview(b"")
_ANSWERED_WITH_ROWS = PullBundle, PushBundle, SetBundle
_SINCE_2 = ("id", "is_merged")  # fields that the first release would refuse, even as null
_SERVING = ("busy", "still_running")
_GATEWAY_STATUSES = (408, 429, 502, 503, 504)

# Set on a shard while it serves a request, so that its calls to other shards carry the same id.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class HttpClient(httpx.AsyncClient):
    def __init__(
        self,
        transport: httpx.AsyncBaseTransport,
        token: Callable[[], str | None],
        transfer: Precision = "float32",
        namespace: str = "",
    ) -> None:
        super().__init__(transport=transport, timeout=None, trust_env=False)
        self.token = token
        self.transfer = transfer
        self.namespace = namespace
        self.direct = transport if isinstance(transport, DirectTransport) else None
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
        self._term = 0  # the latest that a primary has answered in
        self._templates = Cache[object, tuple[Pool, bytes]](16)

    async def send(self, request: Request[R], write_id: WriteId | None = None) -> R:
        tried, route = self._current, ROUTES[type(request)]
        if isinstance(request, BundleRequest) and (transfer := self._http.transfer) != "float32":
            work_bytes = request.bundle.nbytes
            parts = await by_size(work_bytes, bundle_frames.encode, request, write_id, transfer)
            sent = self._wrapped(
                route, "", parts, [(TRANSFER_HEADER, transfer.encode()), *_asking(request)]
            )
        elif isinstance(request, BundleRequest):
            sent = self._wrapped(
                route, "", bundle_frames.encode(request, write_id), _asking(request)
            )
        else:
            assert isinstance(request, Model)
            sent = self._encode(request, route, write_id)
        try:
            outcome: Answer | httpx.HTTPError = await read_answer(await self._http.send(sent))
        except httpx.HTTPError as error:
            outcome = error
        except asyncio.CancelledError:
            self._pass_over(tried)
            raise
        work_bytes = 2 * len(outcome.body) if isinstance(outcome, Answer) else 0
        reply = await by_size(work_bytes, self._conclude, request, tried, outcome)
        if isinstance(reply, ShardwellError):
            raise reply
        return reply

    def start(
        self,
        request: Request[R],
        write_id: WriteId | None,
        timeout_s: float,
        on_end: Callable[[R | ShardwellError], None],
    ) -> Callable[[], None] | None:
        """The lane for rows: a ready-made head goes out on an open connection."""
        http, tried = self._http, self._current
        if not isinstance(request, (PullBundle, PushBundle)) or http.transfer != "float32":
            return None
        pool, head = self._template_for(request)
        if pool is None or (connection := pool.take_idle()) is None:
            return None
        parts = bundle_frames.encode(request, write_id)
        self.bytes_sent += (size := sum(map(len, parts)))
        connection.start(
            [memoryview(head % size), *parts],
            size,
            _NOTHING if request.into is None else request.into.data.cast("B"),
            lambda outcome: on_end(self._conclude(cast("Request[R]", request), tried, outcome)),
        )
        connection.fail_after(timeout_s)
        return functools.partial(self._give_up, connection, tried)

    def pull_here(self, request: PullBundle, timeout_s: float) -> Callable[[], bool] | None:
        http, into = self._http, request.into
        tried, (pool, head) = self._current, self._template_for(request)
        if pool is None or into is None or http.transfer != "float32":
            return None
        if (connection := pool.take_blocking(timeout_s)) is None:
            return None
        parts = bundle_frames.encode(request)
        self.bytes_sent += (size := sum(map(len, parts)))
        connection.send([memoryview(head % size), *parts])

        def finish() -> bool:
            if not connection.receive(body := into.data.cast("B")):
                return False
            pool.blocking.append(connection)
            return self._conclude(request, tried, Answer(200, connection.headers, body)) is into

        return finish

    async def close(self) -> None:
        await self._http.aclose()

    def _give_up(self, connection: Connection, tried: int) -> None:
        connection.abandon()
        self._pass_over(tried)

    def _pass_over(self, tried: int) -> None:
        """After a replica has failed to serve, the next attempt goes to the other."""
        self._current = (tried + 1) % len(self._replicas)

    def _template_for(self, request: PullBundle | PushBundle) -> tuple[Pool | None, bytes]:
        version = request.version if isinstance(request, PullBundle) else None
        key = type(request), self._current, self._http.token(), version
        if (known := self._templates.get(key)) is not None:
            return known
        if self._http.direct is None:
            return None, b""
        route = ROUTES[type(request)]
        url, headers = self._address(route, "")
        head = head_of(
            route.method, url, [*headers, *_asking(request), (b"content-type", _FRAME_TYPE)]
        )
        template = head[:-2].replace(b"%", b"%%") + b"content-length: %d\r\n\r\n"
        return self._templates.keep(key, (self._http.direct.pool(url), template), 1)

    def _address(self, route: Route, name: str) -> tuple[httpx.URL, list[tuple[bytes, bytes]]]:
        url, host = _locate(self._replicas[self._current], route.path, name)
        headers = [(b"host", host)]
        if token := self._http.token():
            headers.append((b"authorization", f"Bearer {token}".encode()))
        if self._http.namespace:
            headers.append((NAMESPACE_HEADER, self._http.namespace.encode()))
        return url, headers

    def _encode(self, request: Model, route: Route, write_id: WriteId | None) -> httpx.Request:
        fields = fields_of(request) if route.binary else _json_fields(request)
        name = fields.pop(route.parameter, "")
        headers = [(WRITE_ID_HEADER, "{}:{}:{}".format(*write_id).encode())] if write_id else []
        if route.binary:
            return self._wrapped(route, name, frames.encode(fields), headers)
        parts = [memoryview(orjson.dumps(fields))] if route.has_body else []
        return self._wrapped(route, name, parts, headers)

    def _wrapped(
        self, route: Route, name: str, parts: list[memoryview], more: list[tuple[bytes, bytes]]
    ) -> httpx.Request:
        body, (url, headers) = BufferStream(parts), self._address(route, name)
        if body.size_bytes > FRAME_BYTES_MAX:
            raise InvalidInputError(f"a request is limited to {FRAME_BYTES_MAX} bytes", "too_large")
        headers += more
        if own_id := request_id.get():
            headers.append((REQUEST_ID_HEADER, own_id.encode()))
        if body.size_bytes:
            media_type = _FRAME_TYPE if route.binary else b"application/json"
            headers += (b"content-type", media_type), (b"content-length", b"%d" % body.size_bytes)
        self.bytes_sent += body.size_bytes
        return httpx.Request(route.method, url, headers=headers, stream=body)

    def _conclude(
        self, request: Request[R], tried: int, outcome: Answer | httpx.HTTPError
    ) -> R | ShardwellError:
        """The reply, or the error to raise."""
        try:
            if not isinstance(outcome, Answer):
                raise _translated(outcome) from outcome
            self.bytes_received += len(outcome.body)
            if (term := outcome.headers.get(TERM_HEADER)) is not None:
                self._require_current(term)
            if outcome.status != 200:
                raise self._refusal(outcome)
            if isinstance(request, _ANSWERED_WITH_ROWS):
                return cast(R, self._rows(request, outcome))
            return cast(R, self._reply(ROUTES[type(request)], outcome))
        except ShardwellError as error:
            if isinstance(error, UnavailableError) and not (error.url or error.code in _SERVING):
                self._pass_over(tried)
            return error

    def _require_current(self, term: bytes) -> None:
        """A primary that was paused or cut off may answer before it learns that it was replaced."""
        if not term.isdigit():
            raise self._not_a_shard(200)
        if int(term) < self._term:
            raise UnavailableError("this replica is no longer the shard's primary", "not_primary")
        self._term = int(term)

    def _rows(self, request: PullBundle | PushBundle | SetBundle, answer: Answer) -> object:
        into, body = None if isinstance(request, SetBundle) else request.into, answer.body
        if answer.headers.get(b"content-type") != _ROWS_TYPE:
            raise self._not_a_shard(200)
        if (version := answer.headers.get(VERSION_HEADER)) and isinstance(request, PullBundle):
            request.version = version.decode("latin-1")
        if into is None or cast(object, body.obj) is into:
            return into
        transfer = self._http.transfer
        pulled = request.then_pull if isinstance(request, PushBundle) else request.bundle
        halved = bundle_frames.halvable_words(pulled) if pulled and transfer != "float32" else 0
        if len(body) not in (into.nbytes, into.nbytes - 2 * halved):
            detail = f"it answered with {len(body)} bytes of rows, not {into.nbytes}"
            raise _cut_off(answer) or ClusterError(detail, url=self.url)
        bundle_frames.widen_into(into, body, transfer)
        return into

    def _reply(self, route: Route, answer: Answer) -> object:
        assert route.reply is not None
        validator, body = route.reply.__pydantic_validator__, answer.body
        try:  # A newer shard may say more.
            if frames.is_frame(body):
                return validator.validate_python(frames.decode(body), extra="ignore")
            return validator.validate_json(bytes(body), extra="ignore")
        except (ValidationError, ShardwellError):
            raise _cut_off(answer) or self._not_a_shard(200) from None

    def _refusal(self, answer: Answer) -> ShardwellError:
        try:
            error = from_problem(Problem.model_validate_json(bytes(answer.body)))
        except ValidationError:
            error = self._from_a_proxy(answer.status)
        if error.table is not None and self._http.namespace != EVERY_NAMESPACE:
            error.table = split_name(error.table)[0]
        if error.code == "not_found" and error.detail.startswith("there is no such route"):
            detail = "it runs an older Shardwell than this client: upgrade the shards first"
            return ClusterError(detail, "upgrade_needed")
        if (seconds := answer.headers.get(b"retry-after", b"")).isdigit():
            error.retry_after_s = float(seconds)
        return error

    def _from_a_proxy(self, status: int) -> ShardwellError:
        if status == 413:
            return InvalidInputError(
                "a proxy refused the request as too large: raise its limit on bodies (nginx's is "
                "client_max_body_size), or connect with a lower request_bytes_max",
                "too_large",
            )
        if status in _GATEWAY_STATUSES:
            return NoReplyError(f"a proxy answered with status {status}")
        return self._not_a_shard(status)

    def _not_a_shard(self, status: int) -> ClusterError:
        return ClusterError(
            f"the answer (status {status}) is not a Shardwell shard's", url=self.url
        )


def _asking(request: BundleRequest) -> list[tuple[bytes, bytes]]:
    version = request.version if isinstance(request, PullBundle) else None
    return [(VERSION_HEADER, version.encode("latin-1"))] if version else []


def _cut_off(answer: Answer) -> NoReplyError | None:
    """For a body that cannot be read. One that ends by closing may only have ended early."""
    if answer.headers.keys() & {b"content-length", b"transfer-encoding"}:
        return None
    return NoReplyError("the answer was cut off, or is not a Shardwell shard's")


def _translated(error: httpx.HTTPError) -> ShardwellError:
    if not isinstance(error, httpx.ConnectError):
        return NoReplyError(str(error) or type(error).__name__)
    if isinstance(error.__cause__, ssl.SSLCertVerificationError):
        detail = f"its certificate is not trusted: {error.__cause__.verify_message}"
        return AccessError(f"{detail}. Name its CA in SHARDWELL_CA", "untrusted")
    return NotSentError(f"cannot connect: {error}")


def _json_fields(request: Model) -> dict[str, Any]:
    if isinstance(request, CreateTable):
        return {"table": request.table, **request.spec.model_dump(mode="json")}
    return request.model_dump(
        mode="json",
        exclude={
            name
            for name, value in request
            if name not in request.model_fields_set or (value is None and name in _SINCE_2)
        },
    )


@functools.lru_cache(maxsize=16_384)
def _locate(replica: str, path: str, name: str) -> tuple[httpx.URL, bytes]:
    url = httpx.URL(replica + re.sub(r"\{\w+\}", name, path))
    return url, url.netloc
