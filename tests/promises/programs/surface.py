"""Prints what the installed release offers: calls, flags, routes, error codes and metrics."""

import inspect
import json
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

url, reference, *modules = sys.argv[1:]
offered = set()


def note_parameters(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if typing.get_origin(each.annotation) is typing.Unpack:
            options = getattr(typing.get_args(each.annotation)[0], "__annotations__", {})
            offered.update(f"{name}({option}=)" for option in options)
        elif each.name != "self":
            default = "" if each.default is each.empty else repr(each.default)
            offered.add(f"{name}({each.name}={default})")
            if each.kind is each.POSITIONAL_OR_KEYWORD:
                offered.add(f"{name}({each.name} at {position})")


def note(name, thing):
    offered.add(name)
    if not inspect.isclass(thing):
        note_parameters(name, thing)
    elif issubclass(thing, Exception):
        offered.update(f"{name} is a {base.__name__}" for base in thing.__mro__)
        offered.update(f"code {code} is {status}" for code, status in statuses_of(thing))
    elif issubclass(thing, BaseModel):
        fields = thing.model_fields
        offered.update(f"{name}.{field}" for field in fields)
        in_order = [field for field in fields if not fields[field].kw_only]
        offered.update(f"{name}({field} at {n})" for n, field in enumerate(in_order))
    else:
        if f"`{thing.__name__}(" in documented:
            note_parameters(name, thing)
        for member, value in inspect.getmembers(thing):
            if re.search(rf"`(async )?{member}[(`]", documented):
                offered.add(f"{name}.{member}")
                if inspect.isfunction(value):
                    note_parameters(f"{name}.{member}", value)


def statuses_of(kind):
    return (pair for each in (kind, *kind.__subclasses__()) for pair in each.statuses.items())


def note_command(name, command):
    offered.add(name)
    for each in command.params:
        for flag in [*each.opts, *each.secondary_opts]:
            offered.update([f"{name} {flag}={each.default}", f"{name} {flag} from {each.envvar}"])
    for inner, each in getattr(command, "commands", {}).items():
        note_command(f"{name} {inner}", each)


documented = Path(reference).read_text()
for module in map(import_module, modules):
    for name in module.__all__:
        note(f"{module.__name__}.{name}", getattr(module, name))
with (
    sw.connect_sync("local") as ps,
    sw.SyncMember(ps, "group", 0, 1) as member,
    member.communicator("sync") as communicator,
):
    note("shared sparse", type(communicator.create_table(sw.SparseSpec("s", 1))))
    note("shared dense", type(communicator.create_table(sw.DenseSpec("d", (1,)))))
    note("worker", type(member.worker(0)))
note_command("shardwell", typer.main.get_command(app))
for path, methods in httpx.get(f"{url}/openapi.json?all", trust_env=False).json()["paths"].items():
    for method, operation in methods.items():
        offered.add(f"{method} {path}")
        body = operation.get("requestBody", {}).get("content", {})
        offered.update(f"{method} {path} as {media_type}" for media_type in body)
        fields = body.get("application/json", {}).get("schema", {}).get("properties", {})
        offered.update(f"{method} {path} with {field}" for field in fields)
metrics = httpx.get(f"{url}/metrics", trust_env=False).text
offered.update(re.findall(r"^# TYPE (shardwell_.*)", metrics, re.MULTILINE))
print(json.dumps(sorted(offered)))
