"""Decodes HTTP headers and bodies into requests, and encodes replies as HTTP bodies."""

import functools
from collections.abc import Awaitable
from itertools import chain
from typing import Any, cast

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from shardwell.protocol import bundle_frames, frames, requests
from shardwell.protocol.arrays import EXACT_IN_DOUBLES, for_transfer, keys_from_the_wire
from shardwell.protocol.bundles import PullBundle, PushBundle
from shardwell.protocol.errors import InvalidInputError, describe_errors
from shardwell.protocol.half_precision import HALVES
from shardwell.protocol.limits import JSON_BYTES_MAX
from shardwell.protocol.model import Model, checked_namespace
from shardwell.protocol.replies import ArrayReply, MultiPullReply, PullReply, Reply
from shardwell.protocol.requests import Request, WriteId
from shardwell.protocol.retrieval import SearchReply
from shardwell.protocol.routes import NAMESPACE_HEADER, TRANSFER_HEADER, WRITE_ID_HEADER
from shardwell.runtime.threads import run_by_size
from shardwell_server.http.call import HttpCall

_FRAME_TYPE = frames.MEDIA_TYPE.encode()
_FRAME_TYPES = (_FRAME_TYPE, b"application/octet-stream")
_ROWS_TYPE = bundle_frames.ROWS_MEDIA_TYPE.encode()
_OPTIONAL = ("version", "deleted")  # fields that a reply leaves out if they are None
_KEY_FIELDS = ("keys", "deleted")
_JSON_COST = 64  # parsing a byte of JSON takes about as long as copying this many


def is_frame(call: HttpCall) -> bool:
    """Return whether the body is a frame. Any other type is read as JSON, for `curl -d`'s sake."""
    return call.headers.get(b"content-type", b"").lower().startswith(_FRAME_TYPES)


def transfer_of(call: HttpCall) -> str | None:
    """Return the half-precision type in which the caller wants rows, or None for float32."""
    if (requested := call.headers.get(TRANSFER_HEADER, b"float32")) == b"float32":
        return None
    if (precision := requested.decode("latin-1")) not in HALVES:
        raise InvalidInputError("Shardwell-Transfer must be float32, float16 or bfloat16")
    return precision


def namespace_of(call: HttpCall) -> str:
    header = call.headers.get(NAMESPACE_HEADER)
    return _checked_namespace(header) if header else ""


@functools.lru_cache(maxsize=1024)
def _checked_namespace(header: bytes) -> str:
    return checked_namespace(header.decode("latin-1"))


def parse(
    call: HttpCall,
    body: memoryview,
    kind: type[Request[Any]],
    params: dict[str, str],
    is_binary: bool,
) -> Awaitable[tuple[Request[Any], WriteId | None]]:
    """Decode a request and its write id, in a thread if the body is large."""
    if not is_binary:
        work_bytes = _JSON_COST * len(body)
    else:  # a frame's arrays are used in place, unless they must be widened from half precision
        work_bytes = 2 * len(body) if TRANSFER_HEADER in call.headers else 0
    if issubclass(kind, Model):
        return run_by_size(work_bytes, _parse_model, call, body, kind, params, is_binary)
    if WRITE_ID_HEADER in call.headers:
        raise InvalidInputError("on this route, the write id goes in the frame")
    return run_by_size(work_bytes, bundle_frames.decode, body, cast(Any, kind))


async def encode(
    call: HttpCall, request: Request[Any], reply: object, is_binary: bool, transfer: str | None
) -> tuple[bytes, list[memoryview]]:
    """Return the media type and the body of a reply, in the encoding that its request had."""
    if isinstance(reply, np.ndarray):
        if transfer is None or not reply.size:
            return _ROWS_TYPE, [reply.data.cast("B")] if reply.size else []
        assert isinstance(request, PullBundle | PushBundle)
        pull = request.then_pull if isinstance(request, PushBundle) else request.bundle
        assert pull is not None
        halved = await run_by_size(reply.nbytes, bundle_frames.in_halves, reply, pull, transfer)
        return _ROWS_TYPE, [part.view(np.uint8).data for part in halved]
    assert isinstance(reply, Reply)
    if not isinstance(reply, ArrayReply):
        return b"application/json", [memoryview(reply.__pydantic_serializer__.to_json(reply))]
    content = {name: value for name, value in reply if value is not None or name not in _OPTIONAL}
    if not is_binary:
        if isinstance(reply, SearchReply):
            keys = reply.keys
            content["keys"] = await run_by_size(_JSON_COST * 4 * keys.nbytes, _as_strings, keys)
        return b"application/json", [memoryview(await _as_json(content, _rounds_numbers(call)))]
    parts = frames.encode(content)
    if transfer and isinstance(reply, PullReply | MultiPullReply):
        parts = await run_by_size(sum(map(len, parts)), _frame_in_half_precision, content, transfer)
    return _FRAME_TYPE, parts


def _parse_model(
    call: HttpCall, body: memoryview, kind: type[Model], params: dict[str, str], is_binary: bool
) -> tuple[Any, WriteId | None]:
    fields = frames.decode(body) if is_binary else _parse_json(body)
    if not is_binary and _is_javascript(call):
        _refuse_rounded_numbers(fields)
    if not is_binary and issubclass(kind, requests.Pulls | requests.Pushes):
        _convert_numbered_keys(fields)
    if kind is requests.CreateTable:
        fields = {"spec": _with_path_param(fields, "name", params["table"])}
    else:
        for name, value in params.items():
            fields = _with_path_param(fields, name, value)
    header = call.headers.get(WRITE_ID_HEADER) if issubclass(kind, requests.Write) else None
    try:
        write_id = (
            _write_id_adapter().validate_python(header.decode("latin-1").split(":"))
            if header
            else None
        )
    except ValidationError as error:
        raise InvalidInputError(f"write_id: {describe_errors(error)}") from None
    try:
        return kind.__pydantic_validator__.validate_python(fields), write_id
    except ValidationError as error:
        raise InvalidInputError(describe_errors(error)) from None


@functools.cache
def _write_id_adapter() -> TypeAdapter[WriteId]:
    return TypeAdapter(WriteId)


def _frame_in_half_precision(content: dict[str, Any], transfer: str) -> list[memoryview]:
    arrays = frames.flattened(content).items()
    return frames.encode(
        {
            name: for_transfer(value, transfer) if isinstance(value, np.ndarray) else value
            for name, value in arrays
        }
    )


async def _as_json(content: dict[str, Any], quotes_keys: bool) -> bytes:
    values = frames.flattened(content).values()
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    if (size_bytes := sum(array.nbytes for array in arrays)) > JSON_BYTES_MAX:
        detail = f"a JSON answer is limited to {JSON_BYTES_MAX} bytes of arrays: ask for less"
        raise InvalidInputError(detail, "too_large")
    if not all(np.isfinite(array).all() for array in arrays):
        content = await run_by_size(_JSON_COST * 16 * size_bytes, _with_non_finite_as_text, content)
    if quotes_keys:
        content = await run_by_size(_JSON_COST * 4 * size_bytes, _with_quoted_keys, content)
    # orjson passes arrays that have no axes, or are of bfloat16, to its `default` argument.
    dump = functools.partial(orjson.dumps, content, np.ndarray.tolist, orjson.OPT_SERIALIZE_NUMPY)
    return await run_by_size(_JSON_COST * size_bytes, dump)


def _with_non_finite_as_text(content: Any) -> Any:
    """Replace NaN and the infinities by strings.

    JSON has no number for them, and many languages would read `null` as zero.
    """
    if isinstance(content, dict):
        return {name: _with_non_finite_as_text(value) for name, value in content.items()}
    if not isinstance(content, np.ndarray) or np.isfinite(content).all():
        return content
    texts = content.astype(object)
    for text, where in (("NaN", np.isnan), ("Infinity", np.isposinf), ("-Infinity", np.isneginf)):
        texts[where(content)] = text
    return texts.tolist()


def _parse_json(body: memoryview) -> dict[str, Any]:
    try:
        fields = orjson.loads(body) if body else {}
    except orjson.JSONDecodeError as error:
        raise InvalidInputError(f"the body is not JSON: {error}", "malformed_body") from None
    if not isinstance(fields, dict):
        raise InvalidInputError("the body must be a JSON object", "malformed_body")
    return fields


def _convert_numbered_keys(fields: dict[str, Any]) -> None:
    """Convert the `n.keys` of a multi-table request to uint64, in place.

    NumPy's own conversion would refuse strings, and round a list of large and small numbers.
    """
    if isinstance(arrays := fields.get("arrays"), dict):
        arrays |= {
            name: keys_from_the_wire(arrays[name]) for name in arrays if name.endswith(".keys")
        }


def _is_javascript(call: HttpCall) -> bool:
    """Return whether the caller declares, as `fetch` does, that its numbers are doubles.

    The body cannot tell: JavaScript writes a rounded key as an integer, which is a valid key.
    """
    return b"sec-fetch-mode" in call.headers


def _rounds_numbers(call: HttpCall) -> bool:
    """Return whether the caller would round a large key in a JSON answer.

    In Node, axios declares nothing but its User-Agent. That is only a hint, so it may change how
    keys are written in an answer, but never whether a request is valid.
    """
    return _is_javascript(call) or call.headers.get(b"user-agent", b"").startswith(b"axios/")


def _refuse_rounded_numbers(fields: dict[str, Any]) -> None:
    arrays = fields.get("arrays")
    for name, values in (fields | (arrays if isinstance(arrays, dict) else {})).items():
        if name == "exclude" and isinstance(values, list):
            values = list(chain.from_iterable(filter(list.__instancecheck__, values)))
        if isinstance(values, list) and name.endswith(("keys", "ids", "among", "exclude")):
            numbers = filter(int.__instancecheck__, values)
            if max(map(abs, numbers), default=0) >= EXACT_IN_DOUBLES:
                raise InvalidInputError(
                    f"JavaScript rounds numbers from 2**53 on: send such {name} as strings"
                )


def _as_strings(keys: NDArray[np.uint64]) -> Any:
    return keys.astype(str).tolist()


def _with_quoted_keys(content: dict[str, Any]) -> dict[str, Any]:
    """Replace the keys that JavaScript would round by strings."""
    quoted = dict(content)
    for name, value in content.items():
        if isinstance(value, dict):
            quoted[name] = _with_quoted_keys(value)
        elif (
            isinstance(value, np.ndarray)
            and value.dtype == np.uint64
            and name.endswith(_KEY_FIELDS)
        ):
            quoted[name] = np.where(
                value < EXACT_IN_DOUBLES, value.astype(object), value.astype(str).astype(object)
            ).tolist()
    return quoted


def _with_path_param(fields: dict[str, Any], field: str, from_path: str) -> dict[str, Any]:
    """Add a parameter of the path to the body's fields, which may repeat but not contradict it."""
    given = fields.setdefault(field, from_path)
    if not isinstance(given, str) or given != from_path:
        raise InvalidInputError(f"{field} in the body is not the one in the path")
    return fields
