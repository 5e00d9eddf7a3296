"""The link that reaches a shard over HTTP, and fails over between the shard's replicas."""

import asyncio
import functools
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx

from shardwell.protocol import frames
from shardwell.protocol.bundles import BundleRequest, PullBundle, PushBundle, SetBundle
from shardwell.protocol.errors import InvalidInputError, UnavailableError
from shardwell.protocol.group_requests import Meet, Receive, Step
from shardwell.protocol.half_precision import Precision
from shardwell.protocol.lease_requests import RenewTables
from shardwell.protocol.model import EVERY_NAMESPACE
from shardwell.protocol.requests import R, Request, WriteId
from shardwell.protocol.retrieval import SearchPart
from shardwell.protocol.routes import (
    LOG_HEADER,
    NAMESPACE_HEADER,
    REQUEST_ID_HEADER,
    ROUTES,
    TERM_HEADER,
)
from shardwell.protocol.version import PROTOCOL_HEADER, PROTOCOL_VALUE
from shardwell.runtime.cache import BoundedCache
from shardwell.runtime.threads import in_thread, runs_inline
from shardwell.transport import http_codec
from shardwell.transport.connection_pool import (
    NO_BUFFER,
    BufferStream,
    ConnectionPool,
    DirectTransport,
    HttpResponse,
    Traffic,
    encode_head,
    encode_headers,
)
from shardwell.transport.http_codec import EncodedRequest, Headers
from shardwell.transport.link import NetworkLink, replica_urls
from shardwell.transport.log_watch import LogWatch
from shardwell.transport.submission import Cancel, OnDone, await_submission, submit_task

_PULL_OR_PUSH = PullBundle, PushBundle
_LONG_POLLS = Meet, Receive, RenewTables, Step
_UNVERSIONED = PullBundle, PushBundle, SetBundle  # see `protocol.version`
# Only a working primary replies with these codes, so they are no reason to try the other replica.
_PRIMARY_IS_ALIVE_CODES = ("busy", "still_running")
_TARGETS_MAX = 256

# A shard sets this while it serves a request, so that its calls to other shards carry the same id.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class HttpClient(httpx.AsyncClient):
    """The transport, credentials and settings that all of one client's links share."""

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
        self._handle_request = transport.handle_async_request

    async def send(self, request: httpx.Request, **_: Any) -> httpx.Response:
        """Send without httpx's slow handling of cookies and redirects, which shards never use."""
        self.require_open()
        return await self._handle_request(request)

    def require_open(self) -> None:
        if self.is_closed:
            raise InvalidInputError("the client is closed")


@dataclass(slots=True)
class _HttpTarget:
    """The parts of an HTTP request that are the same for all calls of one path on one replica."""

    method: str
    url: httpx.URL
    headers: Headers
    head: bytes  # the three fields above, encoded
    pool: ConnectionPool | None  # None if the user supplied an httpx transport


class HttpLink(NetworkLink):
    """Sends requests to one shard. If it has two replicas, a failed attempt switches between them.

    Retrying is left to `Peer`.
    """

    def __init__(self, http: HttpClient, url: str) -> None:
        self._http = http
        self.url = check_url(url)
        self.transfer = http.transfer
        self.bytes_sent = self.bytes_received = 0
        self._replica_urls = replica_urls(self.url)
        self._replica = 0  # the index of the presumed primary
        self._term = 0  # the highest replication term seen in a response
        self._log_watch = LogWatch()
        self._targets = BoundedCache[object, _HttpTarget](_TARGETS_MAX)

    def submit(
        self, request: Request[R], write_id: WriteId | None, timeout_s: float, on_done: OnDone[R]
    ) -> Cancel:
        transfer = self._http.transfer
        if transfer != "float32" and not runs_inline(_bundle_bytes(request)):
            return submit_task(partial(self._send_large, request, write_id, timeout_s), on_done)
        try:
            encoded = http_codec.encode_request(request, write_id, transfer)
            return self._submit_encoded(request, encoded, timeout_s, on_done)
        except Exception as error:
            return asyncio.get_running_loop().call_soon(on_done, error).cancel

    def start_blocking_pull(
        self, request: PullBundle, timeout_s: float
    ) -> Callable[[], bool] | None:
        into, replica = request.into, self._replica
        if into is None or self._http.transfer != "float32":
            return None
        target = self._target(PullBundle, "", replica)
        if (pool := target.pool) is None or not (connection := pool.acquire_blocking(timeout_s)):
            return None
        encoded = http_codec.encode_request(request, None, "float32")
        self.bytes_sent += encoded.size_bytes
        connection.send(_wire_parts(target, encoded))

        def finish() -> bool:
            if not connection.receive(body := into.data.cast("B")):
                return False
            response = HttpResponse(200, connection.headers, body)
            pool.release_blocking(connection)
            return self._decode(request, replica, response) is into

        return finish

    async def close(self) -> None:
        await self._http.aclose()

    async def _send_large(
        self, request: Request[R], write_id: WriteId | None, timeout_s: float
    ) -> R:
        """Convert a large request to half precision in a thread, and then submit it."""
        encoded = await in_thread(http_codec.encode_request, request, write_id, self._http.transfer)
        return await await_submission(partial(self._submit_encoded, request, encoded, timeout_s))

    def _submit_encoded(
        self, request: Request[R], encoded: EncodedRequest, timeout_s: float, on_done: OnDone[R]
    ) -> Cancel:
        replica, into = self._replica, NO_BUFFER
        target = self._target(type(request), encoded.path_parameter, replica)
        # Pulls and pushes carry no request id: a shard caches parsed headers that repeat exactly.
        if isinstance(request, _PULL_OR_PUSH):
            if request.into is not None:
                into = request.into.data.cast("B")
        elif parent_id := request_id.get():
            encoded.headers.append((REQUEST_ID_HEADER, parent_id.encode()))
        if (evidence := self._log_watch.evidence) is not None:
            encoded.headers.append((LOG_HEADER, evidence))

        cancel_stage: Cancel  # cancels the HTTP exchange or, after it, the decoding

        def on_response(response: HttpResponse | Exception) -> None:
            nonlocal cancel_stage
            if (
                isinstance(response, Exception)
                or response.body is into
                or runs_inline(2 * len(response.body))
            ):
                on_done(self._decode(request, replica, response))
            else:
                decode = partial(self._decode, request, replica, response)
                cancel_stage = submit_task(partial(in_thread, decode), on_done)

        def cancel() -> None:
            cancel_stage()
            self._switch_replica(replica)  # the caller may have given up because it hangs

        self.bytes_sent += encoded.size_bytes
        if target.pool is None:
            send = partial(self._send_with_httpx, target, encoded)
            cancel_stage = submit_task(send, on_response, timeout_s)
        else:
            parts = _wire_parts(target, encoded)
            cancel_stage = target.pool.submit(
                parts, encoded.size_bytes, into, timeout_s, on_response
            )
        return cancel

    async def _send_with_httpx(self, target: _HttpTarget, encoded: EncodedRequest) -> HttpResponse:
        headers = target.headers + encoded.headers
        if encoded.size_bytes:
            headers.append((b"content-length", b"%d" % encoded.size_bytes))
        response = await self._http.send(
            httpx.Request(
                target.method, target.url, headers=headers, stream=BufferStream(encoded.body)
            )
        )
        stream = response.stream
        body = stream.parts[0] if isinstance(stream, BufferStream) else await response.aread()
        by_name = {name.lower(): value for name, value in response.headers.raw}
        return HttpResponse(response.status_code, by_name, memoryview(body))

    def _target(self, kind: type[Request[Any]], path_parameter: str, replica: int) -> _HttpTarget:
        http, token = self._http, self._http.token()
        if (target := self._targets.get(key := (kind, path_parameter, replica, token))) is not None:
            return target
        http.require_open()  # for a cached target, its pool or `HttpClient.send` checks
        route = ROUTES[kind]
        url = _route_url(self._replica_urls[replica], route.path, path_parameter)
        headers = [(b"host", url.netloc)]
        if token:
            headers.append((b"authorization", f"Bearer {token}".encode()))
        if http.namespace:
            headers.append((NAMESPACE_HEADER, http.namespace.encode()))
        if not issubclass(kind, _UNVERSIONED):
            headers.append((PROTOCOL_HEADER, PROTOCOL_VALUE))
        if route.binary or route.has_body:
            media_type = frames.MEDIA_TYPE if route.binary else "application/json"
            headers.append((b"content-type", media_type.encode()))
        head = encode_head(route.method, url, headers)
        pool = None if http.direct is None else http.direct.pool(url, _traffic(kind, http))
        return self._targets.put(key, _HttpTarget(route.method, url, headers, head, pool), 1)

    def _decode(
        self, request: Request[R], replica: int, response: HttpResponse | Exception
    ) -> R | Exception:
        """Return an attempt's reply or error. Switch replicas if this one is unavailable."""
        try:
            if isinstance(response, Exception):
                raise http_codec.translate_error(response)
            self.bytes_received += len(response.body)
            if not isinstance(request, _UNVERSIONED):
                http_codec.require_same_protocol(response, self._replica_urls[replica])
            if (term := response.headers.get(TERM_HEADER)) is not None:
                self._check_term(term)
            if (log := response.headers.get(LOG_HEADER)) is not None:
                self._log_watch.observe(log)
            if response.status != 200:
                raise http_codec.decode_error(response, self._http.namespace, self.url)
            return http_codec.decode_reply(request, response, self._http.transfer, self.url)
        except UnavailableError as error:
            # An error with a URL is about another shard, which this one failed to reach.
            if not error.url and error.code not in _PRIMARY_IS_ALIVE_CODES:
                self._switch_replica(replica)
            return error
        except Exception as error:
            return error

    def _check_term(self, term: bytes) -> None:
        """Reject a response from a deposed primary.

        A primary that was paused or partitioned may answer before it learns of the failover.
        """
        if not term.isdigit():
            raise http_codec.not_a_shard(200, self.url)
        if int(term) < self._term:
            raise UnavailableError("this replica is no longer the shard's primary", "not_primary")
        self._term = int(term)

    def _switch_replica(self, failed_replica: int) -> None:
        self._replica = (failed_replica + 1) % len(self._replica_urls)


def check_url(url: str) -> str:
    """Validate a shard's URL, and return it without trailing slashes."""
    if isinstance(url, str) and len(replicas := replica_urls(url)) > 1:
        return "|".join(map(check_url, replicas))
    if any(mark in str(url) for mark in "@?#"):  # the error omits the URL, which may hold a token
        raise InvalidInputError("a shard's URL takes no user, password, query or fragment")
    try:
        parsed = httpx.URL(url)
    except (httpx.InvalidURL, TypeError) as error:
        raise InvalidInputError(f"a shard's URL is not valid: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise InvalidInputError(f"{url!r} is not a URL such as http://127.0.0.1:8470")
    return url.rstrip("/")


def _traffic(kind: type[Request[Any]], http: HttpClient) -> Traffic:
    # A shard's reads for its callers may be waiting for a resize, so they must not take the
    # connections on which it sends that resize's commands and rows.
    if kind in (PullBundle, SearchPart) and http.namespace == EVERY_NAMESPACE:
        return "peer pulls"
    return "long polls" if issubclass(kind, _LONG_POLLS) else "default"


def _bundle_bytes(request: Request[Any]) -> int:
    return request.bundle.nbytes if isinstance(request, BundleRequest) else 0


def _wire_parts(target: _HttpTarget, encoded: EncodedRequest) -> list[memoryview]:
    """Return the buffers that make up a complete HTTP request."""
    head = target.head + encode_headers(encoded.headers) if encoded.headers else target.head
    if not encoded.size_bytes:
        return [memoryview(head + b"\r\n")]
    return [memoryview(b"%scontent-length: %d\r\n\r\n" % (head, encoded.size_bytes)), *encoded.body]


@functools.lru_cache(maxsize=16_384)
def _route_url(replica_url: str, path: str, path_parameter: str) -> httpx.URL:
    return httpx.URL(replica_url + re.sub(r"\{\w+\}", path_parameter, path))
