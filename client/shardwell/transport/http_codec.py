"""Encodes requests as HTTP bodies and headers, and decodes responses into replies or errors.

This is the only place where httpx's errors are translated into Shardwell's.
"""

import ssl
from dataclasses import dataclass
from typing import Any, cast

import httpx
import orjson
from pydantic import ValidationError

from shardwell.protocol import bundle_frames, frames
from shardwell.protocol.bundles import BundleRequest, Floats, PullBundle, PushBundle, SetBundle
from shardwell.protocol.errors import (
    AccessError,
    ClusterError,
    InvalidInputError,
    Problem,
    ShardwellError,
    from_problem,
)
from shardwell.protocol.half_precision import Precision
from shardwell.protocol.limits import FRAME_BYTES_MAX
from shardwell.protocol.model import EVERY_NAMESPACE, Model, split_name
from shardwell.protocol.requests import CreateTable, R, Request, WriteId, fields_of
from shardwell.protocol.routes import (
    REQUEST_ID_HEADER,
    ROUTES,
    TRANSFER_HEADER,
    VERSION_HEADER,
    WRITE_ID_HEADER,
    Route,
)
from shardwell.protocol.version import PROTOCOL_HEADER, PROTOCOL_VALUE, protocol_mismatch
from shardwell.transport.connection_pool import HttpResponse
from shardwell.transport.link import NoReplyError, NotSentError, TimedOutError

Headers = list[tuple[bytes, bytes]]

_ROWS_MEDIA_TYPE = bundle_frames.ROWS_MEDIA_TYPE.encode()
_ANSWERED_WITH_ROWS = PullBundle, PushBundle, SetBundle
_REPLY_MEDIA_TYPES = b"application/json", frames.MEDIA_TYPE.encode()
_RETRYABLE_PROXY_STATUSES = (408, 429, 502, 503, 504)
# OpenSSL's X509_V_ERR codes for the checks of VERIFY_X509_STRICT, which Python 3.13 turns on.
_STRICT_CODES = range(78, 95)
_CA_ADVICE = "Name its CA in SHARDWELL_CA"
_STRICT_CA_ADVICE = (
    "Issue it again with the extensions of RFC 5280: the CA needs critical basicConstraints and "
    "keyUsage=keyCertSign, and the certificate an authorityKeyIdentifier"
)


@dataclass(slots=True)
class EncodedRequest:
    """The parts of an HTTP request that do not depend on the shard that it is sent to."""

    path_parameter: str  # fills the placeholder in the route's path, such as a table's name
    headers: Headers
    body: list[memoryview]
    size_bytes: int  # of the body


def encode_request(
    request: Request[Any], write_id: WriteId | None, transfer: Precision
) -> EncodedRequest:
    path_parameter = ""
    headers: Headers = []
    if isinstance(request, BundleRequest):
        if transfer == "float32":
            body = bundle_frames.encode(request, write_id)
        else:
            body = bundle_frames.encode(request, write_id, transfer)
            headers.append((TRANSFER_HEADER, transfer.encode()))
        if isinstance(request, PullBundle) and request.version:
            headers.append((VERSION_HEADER, request.version.encode("latin-1")))
    else:
        assert isinstance(request, Model)
        route = ROUTES[type(request)]
        fields = fields_of(request) if route.binary else _json_fields(request)
        path_parameter = fields.pop(route.parameter, "")
        if write_id:
            headers.append((WRITE_ID_HEADER, "{}:{}:{}".format(*write_id).encode()))
        if route.binary:
            body = frames.encode(fields)
        else:
            body = [memoryview(orjson.dumps(fields))] if route.has_body else []
    if (size_bytes := sum(map(len, body))) > FRAME_BYTES_MAX:
        raise InvalidInputError(f"a request is limited to {FRAME_BYTES_MAX} bytes", "too_large")
    return EncodedRequest(path_parameter, headers, body, size_bytes)


def decode_reply(request: Request[R], response: HttpResponse, transfer: Precision, url: str) -> R:
    """Decode a 200 response from the shard at `url`."""
    if not isinstance(request, _ANSWERED_WITH_ROWS):
        return cast(R, _decode_model(ROUTES[type(request)], response, url))
    if response.headers.get(b"content-type") != _ROWS_MEDIA_TYPE:
        raise not_a_shard(200, url)
    if (version := response.headers.get(VERSION_HEADER)) and isinstance(request, PullBundle):
        request.version = version.decode("latin-1")
    if isinstance(request, SetBundle) or request.into is None:
        return None  # type: ignore[return-value]
    body_owner: object = response.body.obj
    if body_owner is not request.into:  # usually the transport has read the rows in place
        _copy_rows(request, request.into, response, transfer, url)
    return request.into  # type: ignore[return-value]


def decode_error(response: HttpResponse, namespace: str, url: str) -> ShardwellError:
    """Decode any other response. It is a shard's problem document, or comes from a proxy."""
    try:
        error = from_problem(Problem.model_validate_json(bytes(response.body)))
    except ValidationError:
        error = _proxy_error(response.status, url)
    if error.table is not None and namespace != EVERY_NAMESPACE:
        error.table = split_name(error.table).bare
    if (seconds := response.headers.get(b"retry-after", b"")).isdigit():
        error.retry_after_s = float(seconds)
    return error


def require_same_protocol(response: HttpResponse, url: str) -> None:
    """Raise if the response is from a shard of another protocol version, without decoding it."""
    if (version := response.headers.get(PROTOCOL_HEADER)) == PROTOCOL_VALUE:
        return
    if version is not None or _is_from_shard(response):
        error = protocol_mismatch(shard=version, caller=PROTOCOL_VALUE)
        error.url = url
        raise error


def translate_error(error: Exception) -> Exception:
    """Convert a transport's error into a `ShardwellError`. Return any other error unchanged."""
    translated: ShardwellError
    if isinstance(error, TimeoutError):
        translated = TimedOutError("no reply in time")
    elif not isinstance(error, httpx.HTTPError):
        return error
    elif not isinstance(error, httpx.ConnectError):
        translated = NoReplyError(str(error) or type(error).__name__)
    elif isinstance(error.__cause__, ssl.SSLCertVerificationError):
        cause = error.__cause__
        advice = _STRICT_CA_ADVICE if cause.verify_code in _STRICT_CODES else _CA_ADVICE
        detail = f"the shard's certificate is not trusted: {cause.verify_message}. {advice}"
        translated = AccessError(detail, "untrusted")
    else:
        translated = NotSentError(f"cannot connect: {error}")
    translated.__cause__ = error
    return translated


def not_a_shard(status: int, url: str) -> ClusterError:
    return ClusterError(f"the response (status {status}) is not from a Shardwell shard", url=url)


def _is_from_shard(response: HttpResponse) -> bool:
    """Tell a response of a release before 0.3 from a proxy's error, which has no version either."""
    if response.status == 200:
        media_type = response.headers.get(b"content-type")
        return REQUEST_ID_HEADER in response.headers and media_type in _REPLY_MEDIA_TYPES
    try:
        return Problem.model_validate_json(bytes(response.body)).request_id is not None
    except ValidationError:
        return False


def _json_fields(request: Model) -> dict[str, Any]:
    if isinstance(request, CreateTable):
        return {"table": request.table, **request.spec.model_dump(mode="json")}
    return request.model_dump(mode="json", include=request.model_fields_set)


def _copy_rows(
    request: PullBundle | PushBundle,
    into: Floats,
    response: HttpResponse,
    transfer: Precision,
    url: str,
) -> None:
    """Copy the response's rows to `into`, widening those that are in half precision."""
    body = response.body
    pulled = request.then_pull if isinstance(request, PushBundle) else request.bundle
    half_words = bundle_frames.halvable_words(pulled) if pulled and transfer != "float32" else 0
    if len(body) not in (into.nbytes, into.nbytes - 2 * half_words):
        detail = f"the response has {len(body)} bytes of rows, not {into.nbytes}"
        raise _truncation_error(response) or ClusterError(detail, url=url)
    bundle_frames.widen_into(into, body, transfer)


def _decode_model(route: Route, response: HttpResponse, url: str) -> object:
    assert route.reply is not None
    validator, body = route.reply.__pydantic_validator__, response.body
    try:  # Unknown fields are ignored, because a newer shard may add some.
        if frames.is_frame(body):
            return validator.validate_python(frames.decode(body), extra="ignore")
        return validator.validate_json(bytes(body), extra="ignore")
    except (ValidationError, ShardwellError):
        raise _truncation_error(response) or not_a_shard(200, url) from None


def _truncation_error(response: HttpResponse) -> NoReplyError | None:
    """Return a retryable error if an undecodable body may simply have been truncated.

    That is possible when the body has no declared length, and so ends when the connection closes.
    """
    if response.headers.keys() & {b"content-length", b"transfer-encoding"}:
        return None
    return NoReplyError("the response was truncated, or is not from a Shardwell shard")


def _proxy_error(status: int, url: str) -> ShardwellError:
    if status == 413:
        return InvalidInputError(
            "a proxy refused the request as too large: raise its limit on bodies (nginx's is "
            "client_max_body_size), or connect with a lower request_bytes_max",
            "too_large",
        )
    if status in _RETRYABLE_PROXY_STATUSES:
        return NoReplyError(f"a proxy answered with status {status}")
    return not_a_shard(status, url)
