"""Prints the documented surface of the code that it imports, one fact on each line.

    python surface.py core|torch DOCS_FOLDER URL

`core` has the Python names that need no PyTorch, the commands, and the routes, error codes and
metrics of the shard at URL. `torch` has the other Python names.
"""

import inspect
import re
import sys
import typing
from importlib import import_module
from pathlib import Path

import httpx
import typer
from pydantic import BaseModel

import shardwell as sw
from shardwell_server.cli.main import app

part, docs, url = sys.argv[1:]
REFERENCE, WIRE = (Path(docs, page).read_text() for page in ("api.md", "wire.md"))
HAS_STUBS = "\n```py\n" in REFERENCE  # since 0.3


def literal(value):
    return f"{type(value).__name__}()" if isinstance(value, BaseModel) else repr(value)


def parameter_facts(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            options = getattr(typing.get_args(parameter.annotation)[0], "__annotations__", {})
            yield from (f"{name} takes {option}" for option in options)
            continue
        yield f"{name} takes {parameter.name}"
        if parameter.default is not parameter.empty:
            yield f"{name} defaults {parameter.name} to {literal(parameter.default)}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} at {position}"


def is_constructed(class_name):
    """Return whether the reference shows a constructor, in a list (to 0.2) or in a stub."""
    if HAS_STUBS:
        return f"\nclass {class_name}(" in REFERENCE
    return f"`{class_name}(" in REFERENCE


def field_facts(name, model):
    fields = {field: info for field, info in model.model_fields.items() if field != "kind"}
    yield from (f"{name} has {field}" for field in fields)
    if is_constructed(model.__name__):
        in_order = [field for field, info in fields.items() if not info.kw_only]
        yield from (f"{name} takes {field} at {n}" for n, field in enumerate(in_order))
        for field, info in fields.items():
            if not info.is_required():
                yield f"{name} defaults {field} to {literal(info.default)}"


def documented_members(class_name):
    """Return the members and fields that the reference lists for a class or its async twin."""
    class_name = class_name.removeprefix("Sync")
    if HAS_STUBS:
        stub = re.search(rf"^class {class_name}\b.*(?:\n(?: .*)?)*", REFERENCE, re.MULTILINE)
        code = re.sub(r'""".*?"""', "", stub[0] if stub else "", flags=re.DOTALL)
        members = re.findall(r"^    (?:async )?(?:def )?(\w+)[(:]", code, re.MULTILINE)
        return members + re.findall(r"\w+", " ".join(re.findall(r"# As in \w+: (.*)", code)))
    entry = rf"^- `{class_name}[(`].*(?:\n  - .*)*"
    text = match[0] if (match := re.search(entry, REFERENCE, re.MULTILINE)) else ""
    fields = re.match(r"- `\w+`, with ([^.]*)", text)
    members = re.findall(r"^  - `(?:async )?(\w+)", text, re.MULTILINE)
    return members + (re.findall(r"\w+", fields[1]) if fields else [])


def python_facts(name, thing, class_name=None):
    yield f"{name} exists"
    if not inspect.isclass(thing):
        yield from parameter_facts(name, thing)
    elif issubclass(thing, Exception):
        bases = [base for base in thing.__mro__[1:] if issubclass(base, Exception)]
        public = [b for b in bases if b.__name__ in sw.__all__ or b.__module__ == "builtins"]
        yield from (f"{name} subclasses {base.__name__}" for base in public)
    elif issubclass(thing, BaseModel):
        yield from field_facts(name, thing)
    else:
        class_name = class_name or name.rpartition(".")[2]
        if is_constructed(class_name):
            yield from parameter_facts(name, thing)
        for member in documented_members(class_name):
            if hasattr(thing, member) or member in getattr(thing, "__annotations__", {}):
                yield f"{name} has {member}"
            if inspect.isroutine(method := getattr(thing, member, None)):
                yield from parameter_facts(f"{name}.{member}", method)


def module_facts(*modules):
    for module in map(import_module, modules):
        for name in module.__all__:
            yield from python_facts(f"{module.__name__}.{name}", getattr(module, name))


def returned_facts():
    """Yield the facts of classes that users get from calls, and never import."""
    with (
        sw.connect_sync("local") as ps,
        sw.SyncMember(ps, "group", 0, 1) as member,
        member.communicator("sync") as communicator,
    ):
        table = ps.create_table(sw.SparseSpec("rows", 1))
        table.set([1], [[1]])
        member.send(0, "note")
        returned = {
            "SharedSparseTable": communicator.create_table(sw.SparseSpec("sparse", 1)),
            "SharedDenseTable": communicator.create_table(sw.DenseSpec("dense", (1,))),
            "RemoteWorker": member.worker(0),
            "Page": next(iter(table.scan())),
            "Message": member.receive("note"),
        }
    for name, value in returned.items():
        yield from python_facts(f"returned {name}", type(value), name)


def command_facts(name, command):
    yield f"{name} exists"
    for parameter in command.params:
        if not getattr(parameter, "hidden", False):
            for flag in [*parameter.opts, *parameter.secondary_opts]:
                yield f"{name} takes {flag}"
            if parameter.default not in (None, "") and not callable(parameter.default):
                yield f"{name} defaults {parameter.opts[0]} to {parameter.default}"
            if parameter.envvar:
                yield f"{name} reads {parameter.opts[0]} from {parameter.envvar}"
    for inner_name, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from command_facts(f"{name} {inner_name}", inner)


def fields_in(schema, document):
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    yield from schema.get("properties", {})
    for choice in [*schema.get("oneOf", []), *schema.get("anyOf", [])]:
        yield from fields_in(choice, document)


def route_facts():
    public_paths = httpx.get(f"{url}/openapi.json", trust_env=False).json()["paths"]
    document = httpx.get(f"{url}/openapi.json?all", trust_env=False).json()
    for path, methods in document["paths"].items():
        if path not in public_paths and not re.search(f"[` ]{re.escape(path)}`", WIRE):
            continue
        for method, operation in methods.items():
            route = f"{method.upper()} {re.sub(r'{[a-z]+}', '{}', path)}"
            yield f"{route} exists"
            accepted = operation.get("requestBody", {}).get("content", {})
            answered = operation["responses"].get("200", {}).get("content", {})
            yield from (f"{route} accepts {media_type}" for media_type in accepted)
            for verb, content in (("takes", accepted), ("answers", answered)):
                schema = content.get("application/json", {}).get("schema", {})
                yield from (f"{route} {verb} {field}" for field in fields_in(schema, document))
    # tests/project/test_docs.py holds this table against the code.
    for status, codes in re.findall(r"^\| (\d{3}) \| (.*)", WIRE, re.MULTILINE):
        yield from (f"error {code} is {status}" for code in re.findall(r"`(\w+)`", codes))
    metrics = httpx.get(f"{url}/metrics", trust_env=False).text
    for name, kind in re.findall(r"^# TYPE (shardwell_\w+) (\w+)", metrics, re.MULTILINE):
        yield f"metric {name} is a {kind}"


if part == "torch":
    frameworks = [f"shardwell.torch.{name}" for name in ("lightning", "accelerate", "torchrec")]
    facts = {*module_facts("shardwell.torch", *frameworks)}
else:
    facts = {*module_facts("shardwell", "shardwell.data", "shardwell.paddle"), *returned_facts()}
    facts |= {*command_facts("shardwell", typer.main.get_command(app)), *route_facts()}
print(*sorted(facts), sep="\n")
