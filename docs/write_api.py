"""Prints docs/api.md, from signatures and docstrings. It needs the `torch` extra."""

import inspect
import typing
from importlib import import_module

from pydantic import BaseModel

from shardwell.communicators.handles import SharedDenseTable, SharedSparseTable
from shardwell.data import MergeReport
from shardwell.data.patching import MergeOptions
from shardwell.exchange.options import Transfer
from shardwell.groups.group import Message
from shardwell.groups.stages import RemoteWorker
from shardwell.protocol.replies import Reply
from shardwell.tables.handles import Page

INTRODUCTION = """# API reference

<!-- Generated: python docs/write_api.py > docs/api.md -->

What is listed here is public, and keeps working in later releases. Other attributes, other modules
and the constructors of handles are internal. The calls marked `async` block on the `Sync` twin of
their class, which is what `connect_sync` leads to."""
MODULES = ("shardwell", "shardwell.torch", "shardwell.data", "shardwell.paddle")
FRAMEWORKS = """
## Frameworks

Each of these needs its framework, and is described under [Frameworks](frameworks.md).

- `shardwell.torch.lightning.TableCheckpoints`
- `shardwell.torch.accelerate.include_tables`
- `shardwell.torch.torchrec.EmbeddingBagCollection`"""
RETURNED = (SharedSparseTable, SharedDenseTable, RemoteWorker, Page, Message, Transfer)
HANDLES = ("Client", "SparseTable", "DenseTable", "Communicator", "RemoteWorker", "Batch", "Feed")


def literal(value):
    return f"{type(value).__name__}()" if isinstance(value, BaseModel) else repr(value)


def arguments(function):
    shown = []
    for each in inspect.signature(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            (options,) = typing.get_args(each.annotation)
            if isinstance(options, typing.ForwardRef):
                options = {"MergeOptions": MergeOptions}[options.__forward_arg__]
            shown += [f"{name}=" for name in options.__annotations__]
        elif each.name not in ("self", "cls"):
            stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
            if each.kind is each.KEYWORD_ONLY and not any(text[0] == "*" for text in shown):
                shown.append("*")
            default = "" if each.default is each.empty else f"={literal(each.default)}"
            shown.append(stars + each.name + default)
    return ", ".join(shown)


def settings(model):
    by_position, by_name = [], []
    for name, field in model.model_fields.items():
        if name != "kind":
            text = name if field.is_required() else f"{name}={literal(field.default)}"
            (by_name if field.kw_only else by_position).append(text)
    return ", ".join([*by_position, *(["*", *by_name] if by_name else [])])


def summary(thing):
    text = thing.__doc__ or ""
    return "" if text.startswith(f"{getattr(thing, '__name__', '')}(") else " ".join(text.split())


def heading(name, thing):
    if not inspect.isclass(thing):
        return f"`{name}({arguments(thing)})`"
    if issubclass(thing, Reply) or thing in (Page, Message, Transfer, MergeReport):
        names = getattr(thing, "model_fields", None) or thing.__annotations__
        return f"`{name}`, with `{'`, `'.join(names)}`"
    if issubclass(thing, BaseModel):
        return f"`{name}({settings(thing)})`"
    if issubclass(thing, Exception) or name in HANDLES or name.startswith(("Shared", "Sync")):
        return f"`{name}`"
    return f"`{name}({arguments(thing)})`"


def members(kind):
    """List the members that have a docstring of ours, unless it starts with "Internal:"."""
    if not inspect.isclass(kind) or issubclass(kind, BaseModel | Exception):
        return
    own = [vars(base) for base in kind.__mro__ if base.__module__.startswith("shardwell")]
    for name, member in {name: each for base in own[::-1] for name, each in base.items()}.items():
        if name[0] != "_" and isinstance(member, property) and member.__doc__:
            yield f"  - `{name}`: {summary(member)}"
        elif (
            name[0] != "_"
            and inspect.isfunction(member := getattr(member, "__func__", member))
            and member.__doc__
            and not member.__doc__.startswith("Internal:")
        ):
            waits = inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member)
            yield f"  - `{'async ' * waits}{name}({arguments(member)})`: {summary(member)}"


def section(title, things):
    def order(item):
        name, thing = item
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        is_model = inspect.isclass(thing) and issubclass(thing, BaseModel)
        return is_error, is_model, inspect.isclass(thing), thing.__module__, name

    yield f"\n## {title}\n"
    for name, thing in sorted(things.items(), key=order):
        if not name.startswith("Sync"):
            yield f"- {heading(name, thing)}. {summary(thing)}".rstrip()
            yield from members(thing)


if __name__ == "__main__":
    print(INTRODUCTION)
    for module in map(import_module, MODULES):
        exported = {name: getattr(module, name) for name in module.__all__}
        print(*section(module.__name__, exported), sep="\n")
    print(FRAMEWORKS)
    print(*section("What calls return", {kind.__name__: kind for kind in RETURNED}), sep="\n")
