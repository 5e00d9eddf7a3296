"""HTTP bodies to requests, and replies to HTTP bodies."""

from functools import partial
from typing import Any

import numpy as np
import orjson
from fastapi import Request, Response
from pydantic import ValidationError
from starlette.types import Receive, Scope, Send

from shardwell.protocol import frames, requests
from shardwell.protocol.errors import InvalidInputError, explain
from shardwell.protocol.limits import FRAME_BYTES_MAX, JSON_BYTES_MAX
from shardwell.protocol.replies import ArrayReply, Reply
from shardwell.protocol.routes import WRITE_ID_HEADER, Route
from shardwell.runtime import buffers
from shardwell.runtime.threads import by_size

_FRAME_TYPES = (frames.MEDIA_TYPE, "application/octet-stream")
_JOINED_BYTES_MAX = 128 << 10  # up to here a copy is cheaper than another system call
_SCRATCH_BYTES_PER_KEY = 64
_JSON_MEMORY = 16  # as Python objects or as text, per byte of the other form
_JSON_COST = 64  # parsing a byte of JSON takes about as long as copying this many


def speaks_frames(http: Request, route: Route) -> bool:
    """Any other body is JSON, whatever its type: `curl -d` claims to send a form."""
    return route.binary and http.headers.get("content-type", "").lower().startswith(_FRAME_TYPES)


def cost_bytes(http: Request, binary: bool) -> int:
    """The memory that reading and parsing the body may take."""
    return _body_bytes(http, binary) * (1 if binary else _JSON_MEMORY)


def work_bytes(request: requests.Request[Any], answer_bytes: int, binary: bool) -> int:
    """The memory that a parsed request may take on top of its body."""
    scratch_bytes = requests.keys_in(request) * _SCRATCH_BYTES_PER_KEY
    return scratch_bytes + answer_bytes * (1 if binary else _JSON_MEMORY)


async def read_request(
    http: Request, kind: type[requests.Request[Any]], binary: bool
) -> requests.Request[Any]:
    # A web page could otherwise reach a shard on its reader's loopback.
    if http.method != "GET" and http.headers.get("sec-fetch-site") == "cross-site":
        raise InvalidInputError("requests from other web sites are refused", "cross_site")
    body = await _read_body(http, _body_bytes(http, binary))

    def parse() -> requests.Request[Any]:
        fields = frames.decode(body) if binary else _parse_json(body)
        if kind is requests.CreateTable:
            fields = {"spec": _named(fields, "name", http.path_params["table"])}
        else:
            for name, value in http.path_params.items():
                fields = _named(fields, name, value)
        if issubclass(kind, requests.Write) and WRITE_ID_HEADER in http.headers:
            fields["write_id"] = http.headers[WRITE_ID_HEADER].split(":")
        try:
            return kind.model_validate(fields)
        except ValidationError as error:
            raise InvalidInputError(explain(error)) from None

    return await by_size(0 if binary else _JSON_COST * len(body), parse)


async def write_reply(reply: Reply, binary: bool) -> Response:
    if not isinstance(reply, ArrayReply):
        return Response(reply.model_dump_json(), media_type="application/json")
    parts = frames.encode(vars(reply))
    if binary:
        return _FrameResponse(parts)
    if (size_bytes := sum(map(len, parts[1:]))) > JSON_BYTES_MAX:
        detail = f"a JSON answer is limited to {JSON_BYTES_MAX} bytes of arrays: ask for less"
        raise InvalidInputError(detail, "too_large")
    # Arrays with no axes are the ones that orjson leaves to `default`.
    dump = partial(orjson.dumps, vars(reply), np.ndarray.tolist, orjson.OPT_SERIALIZE_NUMPY)
    return Response(await by_size(_JSON_COST * size_bytes, dump), media_type="application/json")


class _FrameResponse(Response):
    """Sends a large frame's parts as they are, without joining them."""

    def __init__(self, parts: list[memoryview]) -> None:
        length = sum(map(len, parts))
        super().__init__(headers={"content-length": str(length)}, media_type=frames.MEDIA_TYPE)
        self._parts = parts if length > _JOINED_BYTES_MAX else [memoryview(b"".join(parts))]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for part in self._parts:
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})  # waits until the socket has taken them


def _body_bytes(http: Request, binary: bool) -> int:
    """The body's size, or the limit if it comes in chunks."""
    limit_bytes = FRAME_BYTES_MAX if binary else JSON_BYTES_MAX
    if "transfer-encoding" in http.headers:
        return limit_bytes
    if (size := int(http.headers.get("content-length", 0))) > limit_bytes:
        raise _too_large(limit_bytes)
    return size


def _too_large(limit_bytes: int) -> InvalidInputError:
    return InvalidInputError(f"the body is over the limit of {limit_bytes} bytes", "too_large")


async def _read_body(http: Request, size: int) -> memoryview:
    body, filled, more = buffers.empty((size,), np.uint8).data, 0, size > 0
    while more:
        message = await http.receive()
        if message["type"] != "http.request":
            raise InvalidInputError("the body was cut off", "malformed_body")
        chunk, more = message["body"], message.get("more_body", False)
        if filled + len(chunk) > size:
            raise _too_large(size)
        body[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return body[:filled]


def _parse_json(body: memoryview) -> dict[str, Any]:
    try:
        fields = orjson.loads(body) if body else {}
    except orjson.JSONDecodeError as error:
        raise InvalidInputError(f"the body is not JSON: {error}", "malformed_body") from None
    if not isinstance(fields, dict):
        raise InvalidInputError("the body must be a JSON object", "malformed_body")
    return fields


def _named(fields: dict[str, Any], field: str, from_path: str) -> dict[str, Any]:
    given = fields.setdefault(field, from_path)
    if not isinstance(given, str) or given != from_path:
        raise InvalidInputError(f"{field} in the body is not the one in the path")
    return fields
