"""Prints docs/api.md, from signatures and docstrings. It needs the `torch` extra.

Types are shown as the source writes them, since evaluated aliases such as `ArrayLike` run to pages.
"""

import ast
import dataclasses
import functools
import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel

import shardwell
from shardwell.cluster.options import _ClientLimits
from shardwell.communicators.delivery import CommunicatorSettings
from shardwell.communicators.handles import SharedDenseTable, SharedSparseTable
from shardwell.data import MergeReport
from shardwell.data.patching import Policy
from shardwell.exchange.options import Transfer
from shardwell.groups.group import Message
from shardwell.groups.stages import RemoteWorker
from shardwell.protocol.replies import Reply
from shardwell.tables.handles import Page
from shardwell.tables.ranking import Ranking
from shardwell.tables.retrieval import Sample

INTRODUCTION = """# API reference

<!-- Generated: python docs/write_api.py > docs/api.md -->

What is listed here is public, and keeps working in later versions. Other attributes, other modules
and the constructors of handles are internal. An `async` call blocks on the `Sync` twin of its
class, which is what `connect_sync` leads to. A default of `...` keeps the table's own setting.
[Type aliases](#type-aliases) are at the end."""
MODULES = ("shardwell", "shardwell.torch", "shardwell.data", "shardwell.paddle")
FRAMEWORKS = """## Frameworks

Each of these needs its framework, and is described under [Frameworks](frameworks.md).

- `shardwell.torch.lightning.TableCheckpoints`
- `shardwell.torch.accelerate.include_tables`
- `shardwell.torch.torchrec.EmbeddingBagCollection`"""
RETURNED = (SharedSparseTable, SharedDenseTable, RemoteWorker, Page, Message, Transfer)
RETURNED += (Ranking, Sample)
RECORDS = (Reply, Page, Message, Transfer, MergeReport, Ranking, Sample)  # users read their fields
HANDLES = ("Client", "SparseTable", "DenseTable", "Communicator", "RemoteWorker", "Batch", "Feed")
# A TypedDict of keyword arguments has no defaults. They are in the model that validates it, or else
# are None, False or one of these.
OPTION_MODELS = {
    "ConnectOptions": _ClientLimits,
    "CommunicatorOptions": CommunicatorSettings,
    "MergeOptions": Policy,
}
OPTION_DEFAULTS = {"missing": "initial", "rows": "all"}
TABLE_SETTINGS = ("OptimizerSettings", "EvictionSettings")
LINE_LENGTH_MAX = 88


@functools.cache
def definitions():
    """Return the package's top-level assignments and classes, as lists by name."""
    by_name = {}
    for path in sorted(Path(shardwell.__file__).parent.rglob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                by_name.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.Assign):
                by_name.setdefault(ast.unparse(node.targets[0]), []).append(node)
    return by_name


def syntax(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


class _PlainTypes(ast.NodeTransformer):
    """Removes the quotes of forward references, and the validators in `Annotated`."""

    def visit_Constant(self, node):
        return ast.parse(node.value, mode="eval").body if isinstance(node.value, str) else node

    def visit_Subscript(self, node):
        if (outer := ast.unparse(node.value)) == "Annotated":
            return self.visit(node.slice.elts[0])
        return node if outer == "Literal" else self.generic_visit(node)


def type_text(node):
    copy = ast.parse(ast.unparse(node), mode="eval")
    return ast.unparse(_PlainTypes().visit(copy))


def declared_types(node):
    """Return the type of each field in a class's body."""
    fields = [field for field in node.body if isinstance(field, ast.AnnAssign)]
    return {field.target.id: type_text(field.annotation) for field in fields}


def own_bases(kind):
    return [base for base in kind.__mro__[::-1] if base.__module__.startswith("shardwell")]


def field_types(kind):
    return {
        name: text
        for base in own_bases(kind)
        if "[" not in base.__name__  # a generic model with its arguments has no source
        for name, text in declared_types(syntax(base)).items()
    }


def literal(value):
    if isinstance(value, BaseModel):
        return f"{type(value).__name__}()"
    return repr(value)


def options(class_name):
    """Yield the keyword arguments that `**options: Unpack[class_name]` stands for."""
    (node,) = definitions()[class_name]
    validated = getattr(OPTION_MODELS.get(class_name), "model_fields", {})
    for name, text in declared_types(node).items():
        if class_name in TABLE_SETTINGS:
            default = "..."
        elif name in validated:
            default = literal(validated[name].default)
        elif text == "bool" or text.endswith("None"):
            default = "False" if text == "bool" else "None"
        else:
            default = literal(OPTION_DEFAULTS[name])
        yield f"{name}: {text} = {default}"


def parameters(function, types):
    shown = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name in ("self", "cls"):
            continue
        unpacked = re.fullmatch(r"Unpack\[(\w+)\]", types[name])
        is_keyword = unpacked or parameter.kind is parameter.KEYWORD_ONLY
        if is_keyword and not any(text[0] == "*" for text in shown):
            shown.append("*")
        if unpacked:
            shown += options(unpacked[1])
            continue
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f" = {literal(parameter.default)}"
        shown.append(f"{stars}{name}: {types[name]}{default}")
    return shown


def argument_types(node):
    arguments = [each for each in ast.walk(node.args) if isinstance(each, ast.arg)]
    return {each.arg: type_text(each.annotation) for each in arguments if each.annotation}


def model_parameters(model):
    types, by_position, by_name = field_types(model), [], []
    for name, field in model.model_fields.items():
        if name != "kind":
            default = "" if field.is_required() else f" = {literal(field.default)}"
            (by_name if field.kw_only else by_position).append(f"{name}: {types[name]}{default}")
    return [*by_position, *(["*", *by_name] if by_name else [])]


def call(start, arguments, end=""):
    if len(line := f"{start}({', '.join(arguments)}){end}") <= LINE_LENGTH_MAX:
        return line
    return "\n".join([f"{start}(", *(f"    {argument}," for argument in arguments), f"){end}"])


def function_signature(name, function):
    node = syntax(function)
    start = f"{'async ' * isinstance(node, ast.AsyncFunctionDef)}def {name}"
    returned = type_text(node.returns)
    if "contextmanager" in map(ast.unparse, node.decorator_list):
        returned = returned.replace("Iterator", "ContextManager", 1)
    return call(start, parameters(function, argument_types(node)), f" -> {returned}")


def class_signature(name, kind):
    """Return a record's fields, an error's bases or a constructor. A handle has none of them."""
    if issubclass(kind, RECORDS):
        types = field_types(kind)
        names = getattr(kind, "model_fields", types)
        return "\n".join([f"class {name}:", *(f"    {field}: {types[field]}" for field in names)])
    if issubclass(kind, Exception):
        return call(f"class {name}", [base.__name__ for base in kind.__bases__])
    if name in HANDLES or name.startswith("Shared"):
        return None
    if issubclass(kind, BaseModel):
        return call(name, model_parameters(kind))
    has_fields = dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
    types = field_types(kind) if has_fields else argument_types(syntax(kind.__init__))
    return call(name, parameters(kind, types))


def entry(heading, signature, thing):
    text = inspect.cleandoc(thing.__doc__ or "")
    is_generated = text.startswith(f"{getattr(thing, '__name__', '')}(")
    code = f"```py\n{signature}\n```" if signature else ""
    return "\n\n".join(filter(None, [heading, code, "" if is_generated else text]))


def members(class_name, kind):
    """Yield the members that have a docstring of ours, unless it starts with "Internal:"."""
    if issubclass(kind, BaseModel | Exception | Ranking):
        return
    by_name = {name: member for base in own_bases(kind) for name, member in vars(base).items()}
    for name, member in by_name.items():
        member, heading = getattr(member, "__func__", member), f"#### `{class_name}.{name}`"
        if name[0] == "_" or not member.__doc__ or member.__doc__.startswith("Internal:"):
            continue
        if isinstance(member, property):
            yield entry(heading, f"{name}: {type_text(syntax(member.fget).returns)}", member)
        elif inspect.isfunction(member):
            yield entry(heading, function_signature(name, member), member)


def section(title, things):
    def order(item):
        name, thing = item
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        is_model = inspect.isclass(thing) and issubclass(thing, BaseModel)
        return is_error, is_model, inspect.isclass(thing), thing.__module__, name

    yield f"## {title}"
    for name, thing in sorted(things.items(), key=order):
        if not inspect.isclass(thing):
            yield entry(f"### `{name}`", function_signature(name, thing), thing)
        elif not name.startswith("Sync"):
            yield entry(f"### `{name}`", class_signature(name, thing), thing)
            yield from members(name, thing)


def aliases(text):
    """Return the definitions of the package's type aliases that `text` uses, or that those use."""
    found, pending = {}, set(re.findall(r"\b[A-Z][a-z]\w*", text))
    while pending:
        name = pending.pop()
        nodes = definitions().get(name, [])
        if name not in found and len(nodes) == 1 and isinstance(nodes[0], ast.Assign):
            found[name] = type_text(nodes[0].value)
            pending |= set(re.findall(r"\b[A-Z][a-z]\w*", found[name]))
    return [f"- `{name}` is `{found[name]}`" for name in sorted(found)]


def reference():
    parts = [INTRODUCTION]
    for module in map(import_module, MODULES):
        parts += section(module.__name__, {name: getattr(module, name) for name in module.__all__})
    parts += [FRAMEWORKS, *section("What calls return", {kind.__name__: kind for kind in RETURNED})]
    signatures = re.findall(r"^```py\n(.*?)^```", "\n".join(parts), re.MULTILINE | re.DOTALL)
    return "\n\n".join([*parts, "## Type aliases", "\n".join(aliases("".join(signatures)))])


if __name__ == "__main__":
    print(reference())
