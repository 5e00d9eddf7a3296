"""Prints docs/api.md, from signatures and docstrings. It needs the `torch` extra.

Types are shown as the source writes them, since evaluated aliases such as `ArrayLike` run to pages.
The page ends with every other type of ours that a signature mentions.
"""

import ast
import dataclasses
import functools
import inspect
import re
import textwrap
from importlib import import_module

from pydantic import BaseModel

from shardwell import sync
from shardwell.cluster.options import _ClientLimits
from shardwell.communicators.delivery import CommunicatorSettings
from shardwell.data.patching import Policy
from shardwell.protocol.replies import Reply

INTRODUCTION = """# API reference

<!-- Generated: python docs/write_api.py > docs/api.md -->

What is listed here is public, and keeps working in later versions. Everything else is internal.
In signatures, `**SGD` stands for the keyword-only arguments of `SGD`. An argument that defaults to
`None` also takes `None`, and a default of `...` keeps the table's own setting.

`connect_sync` leads to classes with the same methods, which block instead of being `async`:
{twins}."""
MODULES = ("shardwell", "shardwell.torch", "shardwell.data", "shardwell.paddle")
# The sections of `shardwell`, with the modules or names in each. Other modules have one section.
SECTIONS = {
    "`connect`": ("connect", "connect_sync"),
    "`launch`": ("launch",),
    "`Client`": ("Client",),
    "Tables": ("tables.handles", "tables.hashing"),
    "Specs": ("protocol.specs", "protocol.counts"),
    "Optimizers": ("protocol.optimizers",),
    "Groups": ("member", "communicators.communicator", "groups.scores"),
    "Reports": ("protocol.replies", "protocol.description"),
    "Errors": ("protocol.errors",),
}
# These start their sections. The rest follow by file.
LEADING = ("SparseSpec", "DenseSpec", "offload", "TableOptimizer", "Reader", "Dataset")
FRAMEWORKS = """[Frameworks](frameworks.md) describes `shardwell.torch.lightning.TableCheckpoints`,
`shardwell.torch.accelerate.include_tables` and
`shardwell.torch.torchrec.EmbeddingBagCollection`."""
OTHER_TYPES = """## Other types

These are not exported. A shard's `/docs` page has the fields of the parts of `ShardInfo`."""
SHARD_INFO_PARTS = ("DiskUse", "ReplicaStatus", "ResizeProgress", "TablePart")
# Calls return these. Users read the fields of a record, and call the methods of a handle.
RECORDS = ("CacheStats", "MergeReport", "Message", "Page", "Ranking", "Sample", "StageProfile")
RECORDS += ("Transfer",)
HANDLES = ("Batch", "Client", "Communicator", "DenseTable", "Feed", "RemoteWorker", "SparseTable")
HANDLES += ("SharedDenseTable", "SharedSparseTable")
PUBLIC_FORMS = {"Source": "Reader", "TableModule": "Embedding | EmbeddingBag"}
# A TypedDict of keyword arguments has no defaults. They are in the model that validates it, or else
# are None, False or one of these.
OPTION_MODELS = {
    "ConnectOptions": _ClientLimits,
    "CommunicatorOptions": CommunicatorSettings,
    "MergeOptions": Policy,
}
OPTION_DEFAULTS = {"missing": "initial", "rows": "all"}
TABLE_SETTINGS = ("OptimizerSettings", "EvictionSettings")
LINE_LENGTH_MAX = 96
INDENT = "    "


@functools.cache
def module_syntax(module_name):
    return ast.parse(inspect.getsource(import_module(module_name)))


def syntax(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


@functools.cache
def definition(module_name, name):
    """Return the module and the statement that define a name, or None unless it is ours."""
    tree = module_syntax(module_name)
    for node in tree.body:
        is_alias = isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name
        if is_alias or (isinstance(node, ast.ClassDef) and node.name == name):
            return module_name, node
    for node in ast.walk(tree):
        is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith("shardwell")
        if is_ours and name in [imported.name for imported in node.names]:
            return definition(node.module, name)
    return None


class PlainTypes(ast.NodeTransformer):
    """Simplifies one module's annotations, and notes which of our types they mention.

    It removes the quotes of forward references and the validators in `Annotated`, and replaces type
    variables and aliases of a single name by what they stand for.
    """

    def __init__(self, module_name, mentioned):
        self.module_name, self.mentioned = module_name, mentioned

    def text(self, node):
        return ast.unparse(self.visit(ast.parse(ast.unparse(node), mode="eval")))

    def visit_Constant(self, node):
        is_quoted = isinstance(node.value, str)
        return self.visit(ast.parse(node.value, mode="eval").body) if is_quoted else node

    def visit_Subscript(self, node):
        if (outer := ast.unparse(node.value)) == "Annotated":
            return self.visit(node.slice.elts[0])
        return node if outer == "Literal" else self.generic_visit(node)

    def visit_Call(self, node):  # of TypeVar
        choices = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
        return ast.Name(" | ".join(map(self.text, choices)) or "Any")

    def visit_Name(self, node):
        if node.id in PUBLIC_FORMS or not (source := definition(self.module_name, node.id)):
            return ast.Name(PUBLIC_FORMS.get(node.id, node.id))
        module_name, statement = source
        if isinstance(statement, ast.ClassDef):
            meaning = getattr(import_module(module_name), node.id)
        else:
            meaning = PlainTypes(module_name, self.mentioned).text(statement.value)
            if meaning.isidentifier() or isinstance(statement.value, ast.Call):
                return ast.Name(meaning)
        if self.mentioned.setdefault(node.id, meaning) != meaning:
            raise ValueError(f"two public types are named {node.id}")
        return node


def own_bases(kind):
    """Return a class and its bases of ours, but generic models, which have no source."""
    bases = [base for base in kind.__mro__[::-1] if base.__module__.startswith("shardwell")]
    return [base for base in bases if "[" not in base.__name__]


def fields_in(node):
    return {
        field.target.id: field.annotation for field in node.body if isinstance(field, ast.AnnAssign)
    }


def parameter_text(name, type_text, default=inspect.Parameter.empty):
    if default is inspect.Parameter.empty:
        return f"{name}: {type_text}"
    if default is None:
        return f"{name}: {type_text.removesuffix(' | None')} = None"
    if isinstance(default, BaseModel):
        return f"{name}: {type_text} = {type(default).__name__}()"
    return f"{name}: {type_text} = {'...' if default is ... else repr(default)}"


def option_default(options_name, name, type_text):
    if options_name in TABLE_SETTINGS:
        return ...
    if field := getattr(OPTION_MODELS.get(options_name), "model_fields", {}).get(name):
        return field.default
    if type_text.endswith("None"):
        return None
    return False if type_text == "bool" else OPTION_DEFAULTS[name]


def call(start, parameters, end):
    if len(line := f"{start}({', '.join(parameters)}){end}") <= LINE_LENGTH_MAX - len(INDENT):
        return line
    separator = ",\n" + " " * (len(start) + 1)
    return f"{start}({separator.join(parameters)}){end}"


def docstring(thing, is_summary=False):
    text = inspect.cleandoc(thing.__doc__ or "")
    if not text or text.startswith(f"{getattr(thing, '__name__', '')}("):  # a generated one
        return ""
    paragraphs = [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]
    lines = '"""{}"""'.format("\n".join(paragraphs[: 1 if is_summary else None])).splitlines()
    width = LINE_LENGTH_MAX - 2 * len(INDENT)
    return "\n".join(textwrap.fill(line, width, break_on_hyphens=False) for line in lines)


def block(head, *parts):
    return "\n".join([head, textwrap.indent("\n\n".join(filter(None, parts)), INDENT)]).rstrip()


class Stubs:
    """Writes stubs in the page's order, so that a later one can refer to an earlier one."""

    def __init__(self):
        self.mentioned = {}  # by name: a class, or the text of an alias
        self.first_with_keywords = {}
        self.first_with_member = {}

    def type_text(self, module_name, node):
        return PlainTypes(module_name, self.mentioned).text(node)

    def field_types(self, kind, names=None):
        fields = {
            name: (base.__module__, node)
            for base in own_bases(kind)
            for name, node in fields_in(syntax(base)).items()
        }
        return {name: self.type_text(*fields[name]) for name in names or fields}

    def options(self, module_name, name):
        """Yield the keyword arguments that `**options: Unpack[name]` stands for."""
        module_name, node = definition(module_name, name)
        for option, annotation in fields_in(node).items():
            text = self.type_text(module_name, annotation)
            yield parameter_text(option, text, option_default(name, option, text))

    def function_parameters(self, function):
        """Return the parameters that may be given by position, and the keyword-only ones."""
        nodes = [node for node in ast.walk(syntax(function).args) if isinstance(node, ast.arg)]
        annotations = {node.arg: node.annotation for node in nodes}
        positional, keywords = [], []
        for name, parameter in inspect.signature(function).parameters.items():
            if name in ("self", "cls"):
                continue
            if unpacked := re.fullmatch(r"Unpack\W+(\w+)\W+", ast.unparse(annotations[name])):
                keywords += self.options(function.__module__, unpacked[1])
                continue
            stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}
            text = self.type_text(function.__module__, annotations[name])
            text = parameter_text(stars.get(parameter.kind, "") + name, text, parameter.default)
            (keywords if parameter.kind >= parameter.KEYWORD_ONLY else positional).append(text)
        return positional, keywords

    def constructor_parameters(self, kind):
        if issubclass(kind, BaseModel):
            fields = {name: field for name, field in kind.model_fields.items() if name != "kind"}
            types, positional, keywords = self.field_types(kind, kind.model_fields), [], []
            for name, field in fields.items():
                default = inspect.Parameter.empty if field.is_required() else field.default
                text = parameter_text(name, types[name], default)
                (keywords if field.kw_only else positional).append(text)
            return positional, keywords
        if dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
            types, parameters = self.field_types(kind), inspect.signature(kind).parameters
            return [parameter_text(n, types[n], p.default) for n, p in parameters.items()], []
        return self.function_parameters(kind.__init__)

    def parameter_list(self, owner, positional, keywords):
        first = self.first_with_keywords.setdefault(tuple(keywords), owner)
        if len(keywords) > 1 and first != owner:
            return [*positional, f"**{first}"]
        needs_star = keywords and not any(text[0] == "*" for text in [*positional, keywords[0]])
        return [*positional, *(["*"] if needs_star else []), *keywords]

    def function(self, name, function):
        node = syntax(function)
        start = f"{'async ' * isinstance(node, ast.AsyncFunctionDef)}def {name.rpartition('.')[2]}"
        parameters = self.parameter_list(name, *self.function_parameters(function))
        returned = self.type_text(function.__module__, node.returns)
        if "contextmanager" in map(ast.unparse, node.decorator_list):
            returned = returned.replace("Iterator", "ContextManager", 1)
        end = ":" if returned == "None" else f" -> {returned}:"
        return block(call(start, parameters, end), docstring(function))

    def members(self, kind):
        """Yield the members that have a docstring of ours, unless it starts with "Internal:"."""
        by_name = {name: member for base in own_bases(kind) for name, member in vars(base).items()}
        shared = {}
        for name, member in by_name.items():
            member = getattr(member, "__func__", member)
            is_callable = isinstance(member, property) or inspect.isfunction(member)
            is_listed = (
                is_callable and member.__doc__ and not member.__doc__.startswith("Internal:")
            )
            if name[0] == "_" or not is_listed:
                continue
            if (first := self.first_with_member.setdefault(member, kind)) is not kind:
                shared.setdefault(first.__name__, []).append(name)
            elif isinstance(member, property):
                text = self.type_text(member.fget.__module__, syntax(member.fget).returns)
                yield block(f"{name}: {text}", docstring(member))
            else:
                yield self.function(f"{kind.__name__}.{name}", member)
        for owner, names in shared.items():
            yield f"# As in {owner}: {', '.join(names)}"

    def class_(self, name, kind):
        if name in SHARD_INFO_PARTS:
            return block(f"class {name}:", docstring(kind, is_summary=True))
        text = docstring(kind)
        if issubclass(kind, Exception):
            return block(call(f"class {name}", [b.__name__ for b in kind.__bases__], ":"), text)
        if name in RECORDS or issubclass(kind, Reply):
            types = self.field_types(kind, getattr(kind, "model_fields", None))
            fields = "\n".join(f"{field}: {type_text}" for field, type_text in types.items())
            members = self.members(kind) if name == "CacheStats" else []
            return block(f"class {name}:", text, fields, *members)
        if name in HANDLES:
            return block(f"class {name}:", text, *self.members(kind))
        parameters = self.parameter_list(name, *self.constructor_parameters(kind))
        members = [] if issubclass(kind, BaseModel) else self.members(kind)
        return block(call(f"class {name}", parameters, ":"), text, *members)

    def stub(self, name, thing):
        return self.class_(name, thing) if inspect.isclass(thing) else self.function(name, thing)

    def other_types(self, exported):
        """Yield the classes that were mentioned and are not exported, and then the aliases."""
        done = set(exported)
        while names := [name for name in self.mentioned if name not in done]:
            done.update(names)
            for name in names:
                if inspect.isclass(kind := self.mentioned[name]) and not name.startswith("Sync"):
                    yield self.class_(name, kind)
        aliases = sorted(item for item in self.mentioned.items() if isinstance(item[1], str))
        yield "\n".join(
            textwrap.fill(f"{name} = {text}", LINE_LENGTH_MAX, subsequent_indent=INDENT)
            for name, text in aliases
        )


def exports(module_name):
    """Return a module's public names in the page's order, without the blocking twins."""
    module = import_module(module_name)
    things = {name: getattr(module, name) for name in module.__all__ if not name.startswith("Sync")}

    def order(item):
        name, thing = item
        return (
            (*LEADING, name).index(name),
            thing.__module__,
            definition_line(thing.__module__, name),
        )

    return dict(sorted(things.items(), key=order))


def definition_line(module_name, name):
    body = module_syntax(module_name).body
    return next(node.lineno for node in body if getattr(node, "name", "") == name)


def sections(module_name):
    """Yield the heading of each of a module's sections, with its names."""
    things = exports(module_name)
    if module_name != "shardwell":
        yield f"## {module_name}", things
        return
    heading = "## shardwell\n\n"
    for title, sources in SECTIONS.items():
        names = [
            name
            for source in sources
            for name, thing in things.items()
            if source in (name, thing.__module__.removeprefix("shardwell."))
        ]
        yield f"{heading}### {title}", {name: things.pop(name) for name in names}
        heading = ""
    if things:
        raise ValueError(f"SECTIONS has no place for {', '.join(things)}")


def code(stubs):
    return "```py\n" + "\n\n".join(stubs) + "\n```"


def reference():
    twins = ", ".join(f"`{name}`" for name in vars(sync) if name.startswith("Sync"))
    parts, stubs, exported = [INTRODUCTION.format(twins=textwrap.fill(twins, 100))], Stubs(), []
    for module_name in MODULES:
        for heading, things in sections(module_name):
            parts += [heading, code([stubs.stub(*item) for item in things.items()])]
            exported += things
        parts += [FRAMEWORKS] * (module_name == "shardwell.torch")
    return "\n\n".join([*parts, OTHER_TYPES, code(stubs.other_types(exported))])


if __name__ == "__main__":
    print(reference())
