"""HTTP bodies to requests, and replies to HTTP bodies."""

from functools import partial
from typing import Any, cast

import numpy as np
import orjson
from pydantic import ValidationError
from starlette.types import Receive, Scope, Send

from shardwell.protocol import frames, requests
from shardwell.protocol.arrays import for_transfer
from shardwell.protocol.errors import InvalidInputError, explain
from shardwell.protocol.halves import HALVES
from shardwell.protocol.limits import FRAME_BYTES_MAX, JSON_BYTES_MAX
from shardwell.protocol.replies import ArrayReply, Pulled, Reply, Rows
from shardwell.protocol.routes import TRANSFER_HEADER, WRITE_ID_HEADER, Route
from shardwell.runtime import buffers
from shardwell.runtime.threads import by_size

_FRAME_TYPE = frames.MEDIA_TYPE.encode()
_FRAME_TYPES = (_FRAME_TYPE, b"application/octet-stream")
_JOINED_BYTES_MAX = 128 << 10  # up to here a copy is cheaper than another system call
_JSON_MEMORY = 16  # as Python objects or as text, per byte of the other form
_JSON_COST = 64  # parsing a byte of JSON takes about as long as copying this many


def speaks_frames(scope: Scope, route: Route) -> bool:
    """Any other body is JSON, whatever its type: `curl -d` claims to send a form."""
    media_type: bytes = scope["named"].get(b"content-type", b"")
    return route.binary and media_type.lower().startswith(_FRAME_TYPES)


def memory_for(size_bytes: int, binary: bool) -> int:
    return size_bytes if binary else size_bytes * _JSON_MEMORY


def body_bytes(scope: Scope, binary: bool) -> int:
    """The body's size, or the limit if it comes in chunks."""
    limit_bytes = FRAME_BYTES_MAX if binary else JSON_BYTES_MAX
    if b"transfer-encoding" in scope["named"]:
        return limit_bytes
    if (size := int(scope["named"].get(b"content-length", 0))) > limit_bytes:
        raise _too_large(limit_bytes)
    return size


async def read_body(scope: Scope, receive: Receive, size: int) -> memoryview:
    # A web page could otherwise reach a shard on its reader's loopback.
    if scope["method"] != "GET" and scope["named"].get(b"sec-fetch-site") == b"cross-site":
        raise InvalidInputError("requests from other web sites are refused", "cross_site")
    body, filled, more = buffers.empty((size,), np.uint8).data, 0, size > 0
    while more:
        message = await receive()
        if message["type"] != "http.request":
            raise _cut_off()
        chunk, more = message["body"], message.get("more_body", False)
        if filled + len(chunk) > size:
            raise _too_large(size)
        body[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
        if more and filled < size and b"transfer-encoding" not in scope["named"]:
            if not await scope["extensions"]["shardwell"]["read_rest"](body[filled:]):
                raise _cut_off()
            return body
    return body[:filled]


async def parse(
    scope: Scope, body: memoryview, kind: type[requests.Request[Any]], binary: bool
) -> requests.Request[Any]:
    def validated() -> Any:
        fields = frames.decode(body) if binary else _parse_json(body)
        if kind is requests.CreateTable:
            fields = {"spec": _named(fields, "name", scope["path_params"]["table"])}
        else:
            for name, value in scope["path_params"].items():
                fields = _named(fields, name, value)
        if (write_id := scope["named"].get(WRITE_ID_HEADER)) and issubclass(kind, requests.Write):
            fields["write_id"] = write_id.decode("latin-1").split(":")
        try:
            return kind.__pydantic_validator__.validate_python(fields)
        except ValidationError as error:
            raise InvalidInputError(explain(error)) from None

    is_halved = _transfer(scope) is not None
    request: requests.Request[Any] = await by_size(
        len(body) * (2 * is_halved if binary else _JSON_COST), validated
    )
    return request


async def send_reply(scope: Scope, send: Send, reply: Reply, binary: bool) -> None:
    media_type, content = b"application/json", vars(reply)
    if not isinstance(reply, ArrayReply):
        parts = [memoryview(reply.__pydantic_serializer__.to_json(reply))]
    elif not binary:
        parts = [memoryview(await _as_json(content))]
    else:
        media_type, parts = _FRAME_TYPE, frames.encode(content)
        if (transfer := _transfer(scope)) and isinstance(reply, Rows | Pulled):
            parts = await by_size(sum(map(len, parts)), _in_halves, content, transfer)
    length = sum(map(len, parts))
    headers = [(b"content-length", b"%d" % length), (b"content-type", media_type)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if length <= _JOINED_BYTES_MAX:
        await send({"type": "http.response.body", "body": b"".join(parts)})
        return
    for part in parts:
        await send({"type": "http.response.body", "body": part, "more_body": True})
    await send({"type": "http.response.body"})  # waits until the socket has taken them


def _transfer(scope: Scope) -> str | None:
    if (asked := scope["named"].get(TRANSFER_HEADER, b"float32")) == b"float32":
        return None
    if (precision := asked.decode("latin-1")) not in HALVES:
        raise InvalidInputError("Shardwell-Transfer must be float32, float16 or bfloat16")
    return cast(str, precision)


def _in_halves(content: dict[str, Any], transfer: str) -> list[memoryview]:
    arrays = frames.flattened(content).items()
    return frames.encode({name: for_transfer(array, transfer) for name, array in arrays})


async def _as_json(content: dict[str, Any]) -> bytes:
    if (size_bytes := sum(map(len, frames.encode(content)[1:]))) > JSON_BYTES_MAX:
        detail = f"a JSON answer is limited to {JSON_BYTES_MAX} bytes of arrays: ask for less"
        raise InvalidInputError(detail, "too_large")
    # Arrays with no axes, or of bfloat16, are the ones that orjson leaves to `default`.
    dump = partial(orjson.dumps, content, np.ndarray.tolist, orjson.OPT_SERIALIZE_NUMPY)
    return await by_size(_JSON_COST * size_bytes, dump)


def _too_large(limit_bytes: int) -> InvalidInputError:
    return InvalidInputError(f"the body is over the limit of {limit_bytes} bytes", "too_large")


def _cut_off() -> InvalidInputError:
    return InvalidInputError("the body was cut off", "malformed_body")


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
