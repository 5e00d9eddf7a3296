"""The OpenAPI document, derived from the route table and the request classes."""

import functools
import inspect
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import models_json_schema

from shardwell.protocol import bundle_frames, frames, requests
from shardwell.protocol.errors import Problem
from shardwell.protocol.model import Name
from shardwell.protocol.replies import ArrayReply
from shardwell.protocol.routes import ROUTES, WRITE_ID_HEADER, Route
from shardwell_server.api import problems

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
_WRITE_ID = {
    "name": WRITE_ID_HEADER.decode(),
    "in": "header",
    "description": "`client:sequence:floor`. With it, a retry is applied once.",
    "schema": {"type": "string"},
}


def describe_api(app: FastAPI) -> None:
    probes = app.openapi

    @functools.cache
    def document() -> Schema:
        described = probes()
        kinds: set[type | None] = {Problem, *ROUTES, *(each.reply for each in ROUTES.values())}
        models: list[type[BaseModel]] = [
            each for each in kinds if each is not None and issubclass(each, BaseModel)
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

    app.openapi = document  # type: ignore[method-assign]


def _operation(kind: type[requests.Request[Any]], route: Route, schemas: Schema) -> Schema:
    failure = {problems.MEDIA_TYPE: {"schema": _reference(Problem)}}
    success: Schema = {bundle_frames.ROWS_MEDIA_TYPE: _ROWS}
    if route.reply is not None:
        success = {"application/json": {"schema": _reference(route.reply)}}
        success |= {frames.MEDIA_TYPE: _FRAME} if issubclass(route.reply, ArrayReply) else {}
    slow = issubclass(kind, requests.Write) and not route.binary
    operation: Schema = {
        "operationId": kind.__name__,
        "summary": inspect.cleandoc(kind.__doc__ or ""),
        "description": f"With --tokens, it needs the {route.scope.name.lower()} scope.",
        "security": [{"token": []}],
        "tags": ["between shards" if "/shard/" in route.path else route.path.split("/")[2]],
        "parameters": [_WRITE_ID] if issubclass(kind, requests.Write) else [],
        "responses": {
            "200": {"description": "Done.", "content": success},
            **({"202": {"description": "Still at work.", "content": failure}} if slow else {}),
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
    """The schema of a body whose `field` is in the path."""
    return schema | {
        "properties": {name: each for name, each in schema["properties"].items() if name != field},
        "required": [name for name in (*schema["required"], require) if name not in (field, None)],
    }
