"""HTTP bodies to requests, and replies to HTTP bodies."""

import functools
from collections.abc import Awaitable
from typing import Any, cast

import numpy as np
import orjson
from pydantic import TypeAdapter, ValidationError

from shardwell.protocol import bundle_frames, frames, requests
from shardwell.protocol.arrays import EXACT_IN_DOUBLES, for_transfer, keys_from_the_wire
from shardwell.protocol.bundles import PullBundle, PushBundle
from shardwell.protocol.errors import InvalidInputError, explain
from shardwell.protocol.halves import HALVES
from shardwell.protocol.limits import JSON_BYTES_MAX
from shardwell.protocol.model import Model, checked_namespace
from shardwell.protocol.replies import ArrayReply, Pulled, Reply, Rows
from shardwell.protocol.requests import Request, WriteId
from shardwell.protocol.routes import NAMESPACE_HEADER, TRANSFER_HEADER, WRITE_ID_HEADER
from shardwell.runtime.threads import by_size
from shardwell_server.api.call import Call

_FRAME_TYPE = frames.MEDIA_TYPE.encode()
_FRAME_TYPES = (_FRAME_TYPE, b"application/octet-stream")
_ROWS_TYPE = bundle_frames.ROWS_MEDIA_TYPE.encode()
_JAVASCRIPT_AGENTS = (b"node", b"undici", b"axios", b"got", b"deno", b"bun", b"mozilla")
_JSON_COST = 64  # parsing a byte of JSON takes about as long as copying this many


def is_frame(call: Call) -> bool:
    """Any other body is JSON, whatever its type: `curl -d` claims to send a form."""
    return call.headers.get(b"content-type", b"").lower().startswith(_FRAME_TYPES)


def transfer_of(call: Call) -> str | None:
    if (asked := call.headers.get(TRANSFER_HEADER, b"float32")) == b"float32":
        return None
    if (precision := asked.decode("latin-1")) not in HALVES:
        raise InvalidInputError("Shardwell-Transfer must be float32, float16 or bfloat16")
    return precision


def namespace_of(call: Call) -> str:
    named = call.headers.get(NAMESPACE_HEADER)
    return _checked_namespace(named) if named else ""


@functools.lru_cache(maxsize=1024)
def _checked_namespace(named: bytes) -> str:
    return checked_namespace(named.decode("latin-1"))


def parse(
    call: Call, body: memoryview, kind: type[Request[Any]], params: dict[str, str], is_binary: bool
) -> Awaitable[tuple[Request[Any], WriteId | None]]:
    if not is_binary:
        work_bytes = _JSON_COST * len(body)
    else:  # a frame's arrays are used where they are, unless they are halves to be widened
        work_bytes = 2 * len(body) if TRANSFER_HEADER in call.headers else 0
    if issubclass(kind, Model):
        return by_size(work_bytes, _validated, call, body, kind, params, is_binary)
    if WRITE_ID_HEADER in call.headers:
        raise InvalidInputError("on this route, the write id goes in the frame")
    return by_size(work_bytes, bundle_frames.decode, body, cast(Any, kind))


async def encode(
    call: Call, request: Request[Any], reply: object, is_binary: bool, transfer: str | None
) -> tuple[bytes, list[memoryview]]:
    """The media type, and the body."""
    if isinstance(reply, np.ndarray):
        if transfer is None or not reply.size:
            return _ROWS_TYPE, [reply.data.cast("B")] if reply.size else []
        assert isinstance(request, PullBundle | PushBundle)
        pull = request.then_pull if isinstance(request, PushBundle) else request.bundle
        assert pull is not None
        halved = await by_size(reply.nbytes, bundle_frames.in_halves, reply, pull, transfer)
        return _ROWS_TYPE, [each.view(np.uint8).data for each in halved]
    assert isinstance(reply, Reply)
    if not isinstance(reply, ArrayReply):
        return b"application/json", [memoryview(reply.__pydantic_serializer__.to_json(reply))]
    content = {name: each for name, each in reply if each is not None or name != "version"}
    if not is_binary:
        return b"application/json", [memoryview(await _as_json(content, _is_javascript(call)))]
    parts = frames.encode(content)
    if transfer and isinstance(reply, Rows | Pulled):
        parts = await by_size(sum(map(len, parts)), _in_halves, content, transfer)
    return _FRAME_TYPE, parts


def _validated(
    call: Call, body: memoryview, kind: type[Model], params: dict[str, str], is_binary: bool
) -> tuple[Any, WriteId | None]:
    fields = frames.decode(body) if is_binary else _parse_json(body)
    if not is_binary and _is_javascript(call):
        _refuse_rounded_numbers(fields)
    if not is_binary and issubclass(kind, requests.Pulls | requests.CarriesPushes):
        _read_keys_of_parts(fields)
    if kind is requests.CreateTable:
        fields = {"spec": _named(fields, "name", params["table"])}
    else:
        for name, value in params.items():
            fields = _named(fields, name, value)
    header = call.headers.get(WRITE_ID_HEADER) if issubclass(kind, requests.Write) else None
    try:
        write_id = (
            _write_ids().validate_python(header.decode("latin-1").split(":")) if header else None
        )
    except ValidationError as error:
        raise InvalidInputError(f"write_id: {explain(error)}") from None
    try:
        return kind.__pydantic_validator__.validate_python(fields), write_id
    except ValidationError as error:
        raise InvalidInputError(explain(error)) from None


@functools.cache
def _write_ids() -> TypeAdapter[WriteId]:
    return TypeAdapter(WriteId)


def _in_halves(content: dict[str, Any], transfer: str) -> list[memoryview]:
    arrays = frames.flattened(content).items()
    return frames.encode(
        {
            name: for_transfer(each, transfer) if isinstance(each, np.ndarray) else each
            for name, each in arrays
        }
    )


async def _as_json(content: dict[str, Any], quotes_keys: bool) -> bytes:
    arrays = [each for each in frames.flattened(content).values() if isinstance(each, np.ndarray)]
    if (size_bytes := sum(each.nbytes for each in arrays)) > JSON_BYTES_MAX:
        detail = f"a JSON answer is limited to {JSON_BYTES_MAX} bytes of arrays: ask for less"
        raise InvalidInputError(detail, "too_large")
    if not all(np.isfinite(each).all() for each in arrays):
        content = await by_size(_JSON_COST * 16 * size_bytes, _with_words, content)
    if quotes_keys:
        content = await by_size(_JSON_COST * 4 * size_bytes, _with_quoted_keys, content)
    # Arrays with no axes, or of bfloat16, are the ones that orjson leaves to `default`.
    dump = functools.partial(orjson.dumps, content, np.ndarray.tolist, orjson.OPT_SERIALIZE_NUMPY)
    return await by_size(_JSON_COST * size_bytes, dump)


def _with_words(content: Any) -> Any:
    """JSON has no number for these, and `null` would pass for zero in many languages."""
    if isinstance(content, dict):
        return {name: _with_words(each) for name, each in content.items()}
    if not isinstance(content, np.ndarray) or np.isfinite(content).all():
        return content
    words = content.astype(object)
    for word, where in (("NaN", np.isnan), ("Infinity", np.isposinf), ("-Infinity", np.isneginf)):
        words[where(content)] = word
    return words.tolist()


def _parse_json(body: memoryview) -> dict[str, Any]:
    try:
        fields = orjson.loads(body) if body else {}
    except orjson.JSONDecodeError as error:
        raise InvalidInputError(f"the body is not JSON: {error}", "malformed_body") from None
    if not isinstance(fields, dict):
        raise InvalidInputError("the body must be a JSON object", "malformed_body")
    return fields


def _read_keys_of_parts(fields: dict[str, Any]) -> None:
    """As plain arrays, strings would be refused, and large numbers beside small ones rounded."""
    if isinstance(arrays := fields.get("arrays"), dict):
        arrays |= {
            name: keys_from_the_wire(arrays[name]) for name in arrays if name.endswith(".keys")
        }


def _is_javascript(call: Call) -> bool:
    """Every `fetch` sends this header, and the usual libraries of Node say who they are."""
    agent = call.headers.get(b"user-agent", b"").lower()
    return b"sec-fetch-mode" in call.headers or agent.startswith(_JAVASCRIPT_AGENTS)


def _refuse_rounded_numbers(fields: dict[str, Any]) -> None:
    arrays = fields.get("arrays")
    for name, listed in (fields | (arrays if isinstance(arrays, dict) else {})).items():
        if isinstance(listed, list) and name.endswith(("keys", "ids")):
            numbers = filter(int.__instancecheck__, listed)
            if max(map(abs, numbers), default=0) >= EXACT_IN_DOUBLES:
                raise InvalidInputError(
                    f"JavaScript rounds numbers from 2**53 on: send such {name} as strings"
                )


def _with_quoted_keys(content: dict[str, Any]) -> dict[str, Any]:
    """Those that JavaScript would round."""
    quoted = dict(content)
    for name, each in content.items():
        if isinstance(each, dict):
            quoted[name] = _with_quoted_keys(each)
        elif name.endswith("keys") and isinstance(each, np.ndarray) and each.dtype == np.uint64:
            quoted[name] = np.where(
                each < EXACT_IN_DOUBLES, each.astype(object), each.astype(str).astype(object)
            ).tolist()
    return quoted


def _named(fields: dict[str, Any], field: str, from_path: str) -> dict[str, Any]:
    given = fields.setdefault(field, from_path)
    if not isinstance(given, str) or given != from_path:
        raise InvalidInputError(f"{field} in the body is not the one in the path")
    return fields
