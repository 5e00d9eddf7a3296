"""The OpenAPI document, derived from the route table and the request classes."""

import copy
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import models_json_schema

from shardwell.protocol import bundle_frames, frames, requests
from shardwell.protocol.errors import Problem
from shardwell.protocol.layout import ShardPlace
from shardwell.protocol.model import Name
from shardwell.protocol.replies import ArrayReply
from shardwell.protocol.routes import (
    NAMESPACE_HEADER,
    ROUTES,
    VERSION_HEADER,
    WRITE_ID_HEADER,
    Route,
)
from shardwell.protocol.version import PROTOCOL_VERSION
from shardwell_server.http import examples, problems

Schema = dict[str, Any]

_FRAME = {
    "schema": {
        "type": "string",
        "format": "binary",
        "description": (
            "A frame: `SHWL`, a version and a header length (little-endian uint32 each), a JSON "
            "header with `fields` and `arrays`, then each array at the next multiple of 64 bytes. "
            "It holds the fields of the JSON form, with `keys` as uint64 and `values` as float32."
        ),
    }
}
_BUNDLES = {
    "schema": {
        "type": "string",
        "format": "binary",
        "description": "A frame of version 2, with a plan and flat arrays. docs/wire.md has it.",
    }
}
_ROWS = {"schema": {"type": "string", "format": "binary", "description": "Flat float32 rows."}}
_INTRODUCTION = (
    "The examples work in order, from top to bottom: where a route has several, send each. "
    "They use the name `example`, and those of checkpoints need a store. "
    "The manual's page on HTTP also has the binary routes under `/v2`."
)
_INTERNAL_NOTE = f" It is internal, and needs the header `Shardwell-Protocol: {PROTOCOL_VERSION}`."


def _header(name: bytes, meaning: str) -> Schema:
    text = {"type": "string"}
    return {"name": name.decode(), "in": "header", "description": meaning, "schema": text}


_WRITE_ID = _header(WRITE_ID_HEADER, "`client:sequence:floor`. With it, a retry is applied once.")
_NAMESPACE = _header(NAMESPACE_HEADER, "The namespace to work in.")
_VERSION = _header(
    VERSION_HEADER,
    "On a read-only shard, the version to read, from the header of an earlier answer.",
)


def describe_api(app: FastAPI, place: Callable[[], ShardPlace]) -> None:
    """Serve the public routes at `/openapi.json`, and every route at `/openapi.json?all`."""
    complete = functools.cache(lambda: _with_routes(app.openapi()))

    @app.get("/openapi.json", include_in_schema=False)
    async def document(request: Request) -> Response:
        return JSONResponse(
            complete() if "all" in request.query_params else _public(complete(), place())
        )


def _with_routes(described: Schema) -> Schema:
    """Add every route in `ROUTES` to FastAPI's document, which has only the app's own routes."""
    kinds: set[type | None] = {Problem, *ROUTES, *(route.reply for route in ROUTES.values())}
    models: list[type[BaseModel]] = [
        kind for kind in kinds if kind is not None and issubclass(kind, BaseModel)
    ]
    _, definitions = models_json_schema(
        [(model, "validation") for model in sorted(models, key=str)],
        ref_template="#/components/schemas/{model}",
    )
    schemas = described.setdefault("components", {})["schemas"] = definitions["$defs"]
    described["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    described["paths"]["/metrics"]["get"]["security"] = [{"token": []}]
    for kind, route in ROUTES.items():
        operation = _operation(kind, route, schemas)
        described["paths"].setdefault(route.path, {})[route.method.lower()] = operation
    return described


def _public(complete: Schema, place: ShardPlace) -> Schema:
    """Return the document with only the routes that have examples, grouped in sections."""
    public, paths, by_section = copy.deepcopy(complete), Schema(), examples.sections(place)
    for section, section_examples in by_section.items():
        for example in section_examples:
            route = ROUTES[example.kind]
            operation = public["paths"][route.path][method := route.method.lower()]
            _add_example(operation, example)
            paths.setdefault(route.path, {})[method] = operation | {"tags": [section]}
    paths |= {path: item for path, item in public["paths"].items() if not path.startswith("/v")}
    schemas = public["components"]["schemas"]
    public["components"]["schemas"] = {
        name: schemas[name] for name in _referenced_schemas(paths, schemas)
    }
    public["info"]["description"] = _INTRODUCTION
    return public | {"paths": paths, "tags": [{"name": section} for section in by_section]}


def _add_example(operation: Schema, example: examples.Example) -> None:
    for parameter in operation["parameters"]:
        if parameter["in"] == "path":
            parameter["example"] = example.name
    operation["parameters"].append(_NAMESPACE)
    if example.kind in (requests.Lookup, requests.Pull, requests.Pulls):
        operation["parameters"].append(_VERSION)
    if example.bodies:
        operation["requestBody"]["content"]["application/json"]["examples"] = {
            f"example {number}": {"value": body} for number, body in enumerate(example.bodies, 1)
        }


def _referenced_schemas(paths: Schema, schemas: Schema) -> list[str]:
    """Return the names of the schemas that these paths refer to, directly or indirectly."""
    used, pending = set[str](), [paths]
    while pending:
        named = set(re.findall(r"#/components/schemas/(\w+)", str(pending.pop()))) - used
        used, pending = used | named, pending + [schemas[name] for name in named]
    return sorted(used)


def _operation(kind: type[requests.Request[Any]], route: Route, schemas: Schema) -> Schema:
    failure = {problems.MEDIA_TYPE: {"schema": _reference(Problem)}}
    success: Schema = {bundle_frames.ROWS_MEDIA_TYPE: _ROWS}
    if route.reply is not None:
        success = {"application/json": {"schema": _reference(route.reply)}}
        success |= {frames.MEDIA_TYPE: _FRAME} if issubclass(route.reply, ArrayReply) else {}
    is_polled = issubclass(kind, requests.Write) and not route.binary
    operation: Schema = {
        "operationId": kind.__name__,
        "summary": inspect.cleandoc(kind.__doc__ or ""),
        "description": f"With --tokens, this needs the {route.scope.name.lower()} scope."
        + (_INTERNAL_NOTE if route.is_internal else ""),
        "security": [{"token": []}],
        "tags": ["between shards" if "/shard/" in route.path else route.path.split("/")[2]],
        "parameters": [_WRITE_ID] if issubclass(kind, requests.Write) else [],
        "responses": {
            "200": {"description": "Done.", "content": success},
            **(
                {
                    "202": {
                        "description": "Still running: send it again for the result.",
                        "content": failure,
                    }
                }
                if is_polled
                else {}
            ),
            "default": {"description": "Not done: `code` says why.", "content": failure},
        },
    }
    if route.parameter:
        name = TypeAdapter(Name).json_schema()
        operation["parameters"].append(
            {"name": route.parameter, "in": "path", "required": True, "schema": name}
        )
    if not issubclass(kind, BaseModel):
        return operation | {
            "parameters": [],
            "requestBody": {"content": {frames.MEDIA_TYPE: _BUNDLES}},
        }
    body = schemas.pop(kind.__name__)
    if issubclass(kind, requests.CreateTable):
        specs = ("SparseSpec", "GeoSpec", "PaddleSpec", "DenseSpec")
        body = {"oneOf": [_without(schemas[spec], "name", require="kind") for spec in specs]}
    elif route.parameter:
        body = _without(body, route.parameter)
    if route.has_body:
        content = {"application/json": {"schema": body}}
        operation["requestBody"] = {
            "content": content | ({frames.MEDIA_TYPE: _FRAME} if route.binary else {})
        }
    return operation


def _reference(model: type) -> Schema:
    return {"$ref": f"#/components/schemas/{model.__name__}"}


def _without(schema: Schema, field: str, require: str | None = None) -> Schema:
    """Return a body's schema without `field`, which is sent in the path."""
    return schema | {
        "properties": {
            name: value for name, value in schema["properties"].items() if name != field
        },
        "required": [name for name in (*schema["required"], require) if name not in (field, None)],
    }
